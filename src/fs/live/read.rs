//! Reading: a settled file through the caches, and any other straight from the source.

use std::path::Path;
use std::sync::Arc;

use rustix::fs::{OFlags, SeekFrom};

use super::handles::FileHandle;
use super::node::Pages;
use super::open::open_as;
use super::{Caller, Fs, HandleId, NodeId, Result};
use crate::fs::live::fetch::{CachedFile, FetchError, Served};
use crate::source::{Attrs, Errno, SourceFile, User};
use crate::stats::{Op, Tier};
use crate::trace::Task;

/// Gets the bytes, and the size of the file.
type Done = Box<dyn FnOnce(Result<(Served, u64)>) + Send>;

#[derive(Clone)]
struct Reader {
    fs: Arc<Fs>,
    node: NodeId,
    caller: Caller,
    flags: OFlags,
    handle: Option<Arc<FileHandle>>,
    offset: u64,
    length: u32,
}

impl Fs {
    /// Never waits for the source or the network: `done` is called at once on a hit, and otherwise later.
    pub fn read(
        self: &Arc<Self>,
        caller: Caller,
        node: NodeId,
        handle: HandleId,
        flags: OFlags,
        range: (u64, u32),
        done: Done,
    ) {
        let handle = (handle != HandleId::NONE).then(|| self.handles.files.get(handle).ok()).flatten();
        let reader = Reader { fs: self.clone(), node, caller, flags, handle, offset: range.0, length: range.1 };
        match self.try_stat(node).and_then(|_| reader.cached_file()) {
            Some(file) => reader.read_cached(file, done),
            None => reader.offload(|reader| reader.check_and_read(done)),
        }
    }

    /// Finds the next data or hole. Only the source knows them, and an immutable mount does not ask.
    pub fn seek(&self, caller: Caller, node: NodeId, to: SeekFrom) -> Result<u64> {
        let attrs = self.stat(caller, node)?.attrs;
        let has_holes = attrs.blocks.saturating_mul(512) < attrs.size;
        match to {
            _ if has_holes || !self.config.immutable => self.reader(&self.user(caller), node)?.seek(to),
            SeekFrom::Data(offset) if offset < attrs.size => Ok(offset),
            SeekFrom::Hole(offset) if offset < attrs.size => Ok(attrs.size),
            _ => Err(Errno::NXIO),
        }
    }

    /// On an immutable mount, retires a node whose file is not what its listing says.
    fn retire(self: &Arc<Self>, user: &User, id: NodeId) -> Errno {
        let mut nodes = self.nodes.lock();
        let links: Vec<_> =
            nodes.links(id).filter_map(|link| Some((link.clone(), nodes.path(link.parent).ok()?))).collect();
        let Ok(node) = nodes.get_mut(id) else { return Errno::STALE };
        node.is_gone = true;
        let attrs = node.attrs;
        drop(nodes);
        for (link, parent_path) in links {
            log::warn!("{} changed under an immutable mount", parent_path.join(&*link.name).display());
            self.listings.correct(user, &parent_path, &link.name, &attrs);
            self.forget_name_soon(link.parent, &link.name);
        }
        // So that the very next open asks, gets ESTALE, and looks the name up again.
        self.tell_kernel(|kernel| kernel.expire_attrs(id));
        Errno::STALE
    }
}

impl Reader {
    fn user(&self) -> User {
        self.handle.as_ref().map_or_else(|| self.fs.user(self.caller), |handle| handle.user.clone())
    }

    fn offload(self, step: impl FnOnce(Self) + Send + 'static) {
        let (fetcher, queued) = (self.fs.fetcher.clone(), Task::start(Op::FetchQueue));
        fetcher.source_readers.run(move || {
            drop(queued);
            step(self);
        });
    }

    /// `None` if the file cannot be cached as it is.
    fn cached_file(&self) -> Option<Arc<CachedFile>> {
        let fs = &self.fs;
        let mut nodes = fs.nodes.lock();
        let attrs = nodes.get(self.node).ok().filter(|node| fs.is_settled(&nodes, self.node, node))?.attrs;
        let (path, is_public): (Arc<Path>, _) = match nodes.path(self.node) {
            Ok(path) => (path.into(), nodes.is_public(self.node)),
            Err(_) => (nodes.open.get(&self.node)?.cached_as.as_deref()?.into(), false),
        };
        if let Some(handle) = &self.handle {
            Fs::note_use(&mut nodes, handle);
        }
        drop(nodes);
        let (reader, same_path) = (self.clone(), path.clone());
        let key = fs.config.keys.of_file(&fs.source, &path, &attrs);
        let open = Box::new(move || reader.open_to_fetch(&same_path, &attrs));
        Some(Arc::new(CachedFile { key, version: fs.source.version(&attrs), path, is_public, open }))
    }

    fn open_to_fetch(&self, path: &Arc<Path>, attrs: &Attrs) -> Result<Arc<SourceFile>> {
        if self.fs.config.immutable && attrs.size <= crate::cache::BLOCK_SIZE && !attrs.is_hard_linked() {
            // Read once and checked afterwards, so it needs neither the pool nor a stat beforehand.
            return open_as(&self.user(), self.flags, |user| self.fs.source.open_file(user, path, OFlags::RDONLY))
                .map(Arc::new);
        }
        self.open()
    }

    fn open(&self) -> Result<Arc<SourceFile>> {
        match self.handle.as_ref().filter(|handle| handle.is_readable).and_then(|handle| handle.writer.clone()) {
            Some(own) => Ok(own),
            None => open_as(&self.user(), self.flags, |user| self.fs.reader(user, self.node)),
        }
    }

    fn read_cached(self, file: Arc<CachedFile>, done: Done) {
        let (fetcher, offset, length, size) = (self.fs.fetcher.clone(), self.offset, self.length, file.version.size);
        let small_file = (self.fs.config.immutable && offset == 0 && file.blocks() == 1).then(|| file.clone());
        let then = move |result: std::result::Result<Served, _>| match result {
            Ok(served) => {
                let fetched = small_file.filter(|_| served.tier == Tier::Source).map(|file| (file, self.user()));
                done(Ok((served, size)));
                fetched.and_then(|(file, user)| self.fs.read_siblings_ahead(&user, self.node, &file));
            }
            // The direct read finds out what became of the file.
            Err(FetchError::Changed | FetchError::Source(Errno::STALE | Errno::NOENT | Errno::NOTDIR)) => {
                self.offload(move |reader| reader.answer_directly(size, done));
            }
            Err(FetchError::Source(errno)) => done(Err(errno)),
        };
        fetcher.read(file, offset, length.into(), Box::new(then));
    }

    fn check_and_read(self, done: Done) {
        let fs = &self.fs;
        let known_size = fs.nodes.lock().get(self.node).map_or(0, |node| node.attrs.size);
        let could_be_cached = {
            let nodes = fs.nodes.lock();
            fs.fresh(&nodes, self.node).is_none()
                && nodes.open.get(&self.node).is_none_or(|open| open.dirty_handles == 0)
        };
        if could_be_cached {
            match fs.check(&self.user(), self.node) {
                Ok(found) if found.size < known_size => return self.answer_directly(known_size, done),
                Ok(_) => {}
                Err(errno) => return done(Err(errno)),
            }
            fs.drop_stale_pages_soon(self.node);
            if let Some(file) = self.cached_file() {
                return self.read_cached(file, done);
            }
        }
        self.answer_directly(known_size, done);
    }

    fn answer_directly(&self, known_size: u64, done: Done) {
        let result = match self.read_direct() {
            Err(Errno::STALE) if self.fs.config.immutable => Err(self.fs.retire(&self.user(), self.node)),
            result => result,
        };
        let is_cut_short = |(_, size): &(Served, u64)| *size < known_size.min(self.offset + u64::from(self.length));
        if result.as_ref().is_ok_and(is_cut_short) {
            // Notified first, the kernel would pad the short reply with zeros instead of ending the file there.
            done(result);
            self.fs.drop_stale_pages_soon(self.node);
        } else {
            self.fs.drop_stale_pages_soon(self.node);
            done(result);
        }
    }

    fn read_direct(&self) -> Result<(Served, u64)> {
        let fs = &self.fs;
        let file = self.open()?;
        let mut data = file.read(self.offset, self.length as usize)?;
        let found = fs.or_as_last_seen(self.node, file.stat_uncached())?;

        let mut nodes = fs.nodes.lock();
        let is_ours = nodes.open.get(&self.node).is_some_and(|open| open.dirty_handles > 0);
        let node = nodes.get_mut(self.node)?;
        let is_changed = fs.source.version(&node.attrs) != fs.source.version(&found);
        if is_changed && fs.config.immutable {
            return Err(Errno::STALE);
        }
        if is_changed && !is_ours {
            // The reader is about to see new bytes, and must never see old ones after them.
            node.pages = Pages::Stale;
            nodes.expire(self.node);
            // A client that had not heard of a truncation has padded the file to its old size.
            data.truncate(found.size.saturating_sub(self.offset) as usize);
        } else if node.pages != Pages::Stale && !fs.config.immutable {
            node.pages = Pages::Young;
        }
        Ok((Served { parts: vec![data.into()], tier: Tier::Source }, found.size))
    }
}
