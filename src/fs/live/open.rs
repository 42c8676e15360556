//! Opening and closing files.
//!
//! A reader gets one whole version. So a live open skips the source only if this machine holds every
//! byte of the version that it knows, and the TTL has long to run. With a part of it the rest might
//! come from a newer one, and so might whatever is read after the TTL.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::fs::OFlags;

use super::handles::FileHandle;
use super::node::{Node, Pages};
use super::nodes::Nodes;
use super::reach::Intent;
use super::{Caller, Fs, HandleId, NodeId, Opened, Result, Stat};
use crate::cache::{BLOCK_SIZE, Key};
use crate::clock::{self, monotonic_ns};
use crate::source::{Attrs, Errno, SourceFile, User};

/// With less of the TTL left than this, or than a quarter, an open checks the version.
const TIME_TO_READ: Duration = Duration::from_secs(3);
/// Set by the kernel when it opens a program, which needs the right to execute and not to read.
const FOR_EXEC: OFlags = OFlags::from_bits_retain(0x20);
/// The flags that mean something to the source. `O_APPEND` comes again with each write.
pub(super) const SOURCE_FLAGS: OFlags = OFlags::ACCMODE.union(OFlags::SYNC).union(OFlags::DSYNC);

pub(super) fn is_writing(flags: OFlags) -> bool {
    flags.intersects(OFlags::WRONLY | OFlags::RDWR)
}

/// Runs `open` as `user`. A program that they may run but not read is opened by the daemon instead.
pub(super) fn open_as<T>(user: &User, flags: OFlags, open: impl Fn(&User) -> Result<T>) -> Result<T> {
    match open(user) {
        Err(Errno::ACCESS) if flags.contains(FOR_EXEC) => open(&User::default()),
        opened => opened,
    }
}

impl Fs {
    /// Whether the node's version stands for its bytes.
    pub(super) fn is_settled(&self, nodes: &Nodes, id: NodeId, node: &Node) -> bool {
        !node.is_expired
            && self.config.keys.has_version(&node.attrs)
            && (node.is_vouched_for || self.source.is_settled(&node.attrs, clock::since(node.changed)))
            && nodes.open.get(&id).is_none_or(|open| open.dirty_handles == 0)
    }

    fn key_if_settled(&self, id: NodeId) -> Option<(Key, u64, PathBuf)> {
        let nodes = self.nodes.lock();
        let attrs = nodes.get(id).ok().filter(|node| self.is_settled(&nodes, id, node))?.attrs;
        let path = nodes.path(id).ok()?;
        drop(nodes);
        Some((self.config.keys.of_file(&self.source, &path, &attrs), attrs.size, path))
    }

    pub fn try_open(&self, caller: Caller, node: NodeId, flags: OFlags) -> Option<Opened> {
        let Stat { attrs, ttl, .. } = self.try_stat(node).filter(|_| !is_writing(flags))?;
        if self.config.immutable {
            return (!self.config.passthrough || attrs.size <= BLOCK_SIZE).then(|| unchanging(node, attrs.size, None));
        }
        let path = (ttl >= TIME_TO_READ.max(self.config.ttl / 4)).then(|| self.path_if_whole(node))??;
        self.open_from_cache(caller, node, flags, &attrs, path)
    }

    fn path_if_whole(&self, node: NodeId) -> Option<PathBuf> {
        self.key_if_settled(node).filter(|(key, size, _)| self.fetcher.has_whole(*key, *size)).map(|(.., path)| path)
    }

    /// A stat costs the source less than an open, and is enough for a file that we hold whole.
    fn open_if_unchanged(&self, caller: Caller, user: &User, node: NodeId, flags: OFlags) -> Option<Opened> {
        let known = self.try_stat(node).filter(|_| !is_writing(flags))?.attrs;
        let (path, began) = (self.path_if_whole(node)?, monotonic_ns());
        let found = self.source.stat_like_open(user, &path).ok()?;
        if self.source.version(&found) != self.source.version(&known) {
            return None;
        }
        self.nodes.lock().observe(node, &found, began);
        self.open_from_cache(caller, node, flags, &found, path)
    }

    fn open_from_cache(
        &self,
        caller: Caller,
        node: NodeId,
        flags: OFlags,
        known: &Attrs,
        path: PathBuf,
    ) -> Option<Opened> {
        let (user, has_locks) = (self.user(caller), self.locks.exist_on(node));
        let mut nodes = self.nodes.lock();
        self.fresh(&nodes, node).filter(|stat| self.source.version(&stat.attrs) == self.source.version(known))?;
        let (handle, opened) = self.register(&mut nodes, node, user, None, flags).ok()?;
        nodes.open.entry(node).or_default().cached_as = Some(path);
        drop(nodes);
        Some(Opened { handle: self.handles.files.insert(handle), needs_flush: has_locks, ..opened })
    }

    pub fn open(&self, caller: Caller, node: NodeId, flags: OFlags) -> Result<Opened> {
        let user = if is_writing(flags) { self.writer(caller)? } else { self.user(caller) };
        if self.config.immutable {
            let size = self.nodes.lock().get(node)?.attrs.size;
            let whole = self.key_if_settled(node).filter(|_| self.config.passthrough);
            return Ok(unchanging(node, size, whole.and_then(|(key, size, _)| self.fetcher.verified_file(key, size))));
        }
        if let Some(opened) = self.open_if_unchanged(caller, &user, node, flags) {
            return Ok(opened);
        }
        let began = monotonic_ns();
        let intent = if is_writing(flags) { Intent::Change } else { Intent::Look };
        let (file, attrs) =
            open_as(&user, flags, |user| self.open_node(caller, user, node, flags & SOURCE_FLAGS, intent))?;
        self.retries.end(caller);
        let mut nodes = self.nodes.lock();
        let is_changed = self.source.version(&nodes.get(node)?.attrs) != self.source.version(&attrs);
        nodes.observe(node, &attrs, began);
        drop(nodes);
        if is_changed {
            // The reply to an open carries no size.
            self.tell_kernel(|kernel| kernel.expire_attrs(node));
        }
        self.open_with(node, user, file, flags)
    }

    /// Makes a handle of a file that is open in the source.
    pub(super) fn open_with(&self, node: NodeId, user: User, file: SourceFile, flags: OFlags) -> Result<Opened> {
        let file = Arc::new(file);
        let writer = is_writing(flags).then(|| file.clone());
        let (handle, opened) = self.register(&mut self.nodes.lock(), node, user, writer, flags)?;
        if !is_writing(flags) {
            self.descriptors.put(node, file);
        }
        let needs_flush = is_writing(flags) || self.locks.exist_on(node);
        Ok(Opened { handle: self.handles.files.insert(handle), needs_flush, ..opened })
    }

    fn register(
        &self,
        nodes: &mut Nodes,
        id: NodeId,
        user: User,
        writer: Option<Arc<SourceFile>>,
        flags: OFlags,
    ) -> Result<(FileHandle, Opened)> {
        let node = nodes.get(id)?;
        let (is_settled, is_write_only) = (self.is_settled(nodes, id, node), flags.contains(OFlags::WRONLY));
        let keep_pages = is_settled && node.pages == Pages::Current;
        let opened = Opened { keep_pages, is_write_only, ..unchanging(id, node.attrs.size, None) };
        let settled_version = is_settled.then_some(node.changed);
        // The kernel may forget a node before we have handled its last release.
        nodes.retain(id);
        let open = nodes.open.entry(id).or_default();
        open.handles += 1;
        open.writers.extend(writer.clone());
        let has_written = AtomicBool::new(false);
        Ok((FileHandle { node: id, user, writer, is_readable: !is_write_only, settled_version, has_written }, opened))
    }

    /// Notes that the kernel has finished opening this handle, and so has dropped any older pages.
    pub(super) fn note_use(nodes: &mut Nodes, handle: &FileHandle) {
        if let Ok(node) = nodes.get_mut(handle.node)
            && matches!(node.pages, Pages::Unknown | Pages::Young)
            && handle.settled_version == Some(node.changed)
        {
            node.pages = Pages::Current;
        }
    }

    /// Closes the handle. What is returned closes descriptors of the source when dropped, and so may wait.
    pub fn release(&self, id: HandleId) -> Option<impl Send + use<>> {
        let handle = self.handles.files.remove(id)?;
        let locks = self.locks.take_those_of(handle.node, id);
        let mut nodes = self.nodes.lock();
        Self::note_use(&mut nodes, &handle);
        let has_written = handle.has_written.load(Relaxed);
        if has_written {
            nodes.expire(handle.node);
        }
        let open = nodes.open.get_mut(&handle.node)?;
        open.handles -= 1;
        open.dirty_handles -= u32::from(has_written);
        open.writers.retain(|writer| handle.writer.as_ref().is_none_or(|own| !Arc::ptr_eq(own, writer)));
        let closed = if open.handles == 0 { nodes.open.remove(&handle.node) } else { None };
        nodes.release(handle.node, 1);
        // Under the lock, or this could take the descriptor of the next reader.
        let pooled = closed.as_ref().and_then(|_| self.descriptors.take(handle.node));
        drop(nodes);
        let pinned = closed.and_then(|open| open.pinned);
        let has_descriptors = !locks.is_empty() || handle.writer.is_some() || pooled.is_some() || pinned.is_some();
        has_descriptors.then_some((locks, handle, pooled, pinned))
    }
}

fn unchanging(node: NodeId, size: u64, backing: Option<File>) -> Opened {
    Opened { node, handle: HandleId::NONE, size, keep_pages: true, needs_flush: false, is_write_only: false, backing }
}
