//! Reading: a settled file through the caches, and any other straight from the source.

use std::sync::Arc;

use super::Live;
use crate::fetch::scheduler::Lane;
use crate::fetch::{CachedFile, FetchError, Served};
use crate::fs::{HandleId, NodeId, Opener, ReadDone, Result};
use crate::source::access::{Reason, or_as_daemon};
use crate::source::{Attrs, Errno, SourceFile, User};
use crate::stats::{Op, Tier};
use crate::trace::Task;

/// One request's way to a file. Read-ahead may keep it after the handle is closed, so it holds no descriptor.
#[derive(Clone)]
struct Reader {
    live: Arc<Live>,
    node: NodeId,
    handle: HandleId,
    user: User,
    settled_version: Option<u64>,
    offset: u64,
    length: u32,
}

impl Live {
    pub(super) fn start_read(&self, handle: HandleId, (offset, length): (u64, u32), done: ReadDone) {
        let (node, user, settled_version) = match self.handles.get(handle) {
            Ok(handle) => (handle.node, handle.user.clone(), handle.settled_version),
            Err(errno) => return done(Err(errno)),
        };
        let reader = Reader { live: self.shared(), node, handle, user, settled_version, offset, length };
        match self.fresh_stat(node).and_then(|_| reader.cached_file()) {
            Some(file) => reader.read_cached(file, done),
            None => reader.offload(|reader| reader.check_and_read(done)),
        }
    }
}

impl Opener for Reader {
    fn open(&self) -> Result<Arc<SourceFile>> {
        let handle = self.live.handles.get(self.handle).ok();
        if let Some(own) = handle.as_ref().filter(|handle| handle.is_readable).and_then(|handle| handle.writer.clone())
        {
            return Ok(own);
        }
        let open = |user: &User| self.live.reader(user, self.node);
        if handle.is_none() {
            return open(&self.user);
        }
        let attrs = self.live.nodes.lock().get(self.node)?.attrs;
        or_as_daemon(&self.user, Reason::RunsProgram(&attrs), open)
    }

    fn changed(&self) {
        self.live.nodes.lock().note_foreign_change(self.node);
        self.live.drop_stale_pages_soon(self.node);
    }
}

impl Reader {
    fn offload(self, step: impl FnOnce(Self) + Send + 'static) {
        let (scheduler, queued) = (self.live.context.fetcher.scheduler.clone(), Task::start(Op::FetchQueue));
        scheduler.run(Lane::Source, move || {
            drop(queued);
            step(self);
        });
    }

    /// `None` if the file cannot be cached as it is.
    fn cached_file(&self) -> Option<Arc<CachedFile>> {
        let mut nodes = self.live.nodes.lock();
        let attrs = nodes.get(self.node).ok().filter(|node| self.live.is_settled(&nodes, self.node, node))?.attrs;
        let is_current = |old: &Attrs| (old.size, old.mtime, old.ctime) == (attrs.size, attrs.mtime, attrs.ctime);
        let ((path, attrs), is_reachable) = match nodes.path(self.node) {
            Ok(path) => ((path.into(), attrs), nodes.is_reachable(self.node)),
            Err(_) => (nodes.open_state(self.node)?.cached_as.clone().filter(|(_, old)| is_current(old))?, false),
        };
        nodes.note_use(self.node, self.settled_version);
        nodes.get_mut(self.node).ok()?.may_be_cached = true;
        drop(nodes);
        Some(self.live.context.cached_file(path, &attrs, is_reachable, self.clone()))
    }

    fn read_cached(self, file: Arc<CachedFile>, done: ReadDone) {
        let (live, user, size) = (self.live.clone(), self.user.clone(), file.size);
        let (offset, length) = (self.offset, self.length.into());
        let then = move |result| match result {
            Ok(served) => done(Ok((served, size))),
            // The direct read finds out what became of the file.
            Err(FetchError::Changed | FetchError::Source(Errno::STALE | Errno::NOENT | Errno::NOTDIR)) => {
                self.offload(move |reader| reader.answer_directly(size, done));
            }
            Err(FetchError::Source(errno)) => done(Err(errno)),
        };
        live.context.read_ahead.read(file, &user, offset, length, Box::new(then));
    }

    fn check_and_read(self, done: ReadDone) {
        let live = &self.live;
        let (known_size, could_be_cached) = {
            let nodes = live.nodes.lock();
            let size = nodes.get(self.node).map_or(0, |node| node.attrs.size);
            (size, live.fresh(&nodes, self.node).is_none() && !nodes.is_dirty(self.node))
        };
        if could_be_cached {
            match live.check(&self.user, self.node) {
                Ok(found) if found.size < known_size => return self.answer_directly(known_size, done),
                Ok(_) => {}
                Err(errno) => return done(Err(errno)),
            }
            live.drop_stale_pages_soon(self.node);
            if let Some(file) = self.cached_file() {
                return self.read_cached(file, done);
            }
        }
        self.answer_directly(known_size, done);
    }

    fn answer_directly(&self, known_size: u64, done: ReadDone) {
        let result = self.open().and_then(|file| match self.read_from(&file) {
            // The source has been mounted again since that descriptor was opened.
            Err(_) if file.is_disconnected() => self.read_from(&*self.open()?),
            read => read,
        });
        let is_cut_short = |(_, size): &(Served, u64)| *size < known_size.min(self.offset + u64::from(self.length));
        if result.as_ref().is_ok_and(is_cut_short) {
            // Notified first, the kernel would pad the short reply with zeros instead of ending the file there.
            done(result);
            self.live.drop_stale_pages_soon(self.node);
        } else {
            self.live.drop_stale_pages_soon(self.node);
            done(result);
        }
    }

    fn read_from(&self, file: &SourceFile) -> Result<(Served, u64)> {
        let (live, source) = (&self.live, &self.live.context.source);
        let mut data = file.read(self.offset, self.length as usize)?;
        let found = live.or_as_last_seen(self.node, file.stat_uncached())?;

        let mut nodes = live.nodes.lock();
        if source.version(&nodes.get(self.node)?.attrs) != source.version(&found) && !nodes.is_dirty(self.node) {
            // The reader is about to see new bytes, and must never see old ones after them.
            nodes.note_foreign_change(self.node);
            // A client that had not heard of a truncation has padded the file to its old size.
            data.truncate(found.size.saturating_sub(self.offset) as usize);
        } else {
            nodes.get_mut(self.node)?.pages.note_uncached_read();
        }
        Ok((Served { parts: vec![data.into()], tier: Tier::Source }, found.size))
    }
}
