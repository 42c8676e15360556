//! Opening and closing files.
//!
//! A reader gets one whole version. So an open skips the source only if this machine holds every
//! byte of the version that it knows, and the TTL has long to run. With a part of it the rest might
//! come from a newer one, and so might whatever is read after the TTL.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::OFlags;

use super::Live;
use super::custody::Kept;
use super::handles::FileHandle;
use super::node::Node;
use super::nodes::Nodes;
use super::reach::Intent;
use crate::clock::{self, monotonic_ns};
use crate::fs::{Caller, HandleId, Kernel, NodeId, Opened, Result, Stat, is_writing};
use crate::source::access::{Reason, or_as_daemon};
use crate::source::{Attrs, SourceFile, User};

/// With less of the TTL left than this, or than a quarter, an open checks the version.
const TIME_TO_READ: Duration = Duration::from_secs(3);
/// The flags that mean something to the source.
pub(super) const SOURCE_FLAGS: OFlags = OFlags::ACCMODE.union(OFlags::SYNC).union(OFlags::DSYNC).union(OFlags::APPEND);

impl Live {
    /// Whether the node's version stands for its bytes.
    pub(super) fn is_settled(&self, nodes: &Nodes, id: NodeId, node: &Node) -> bool {
        !node.is_expired
            && self.context.config.keys.has_version(&node.attrs)
            && self.context.source.is_settled(&node.attrs, clock::since(node.changed))
            && !nodes.is_dirty(id)
    }

    fn path_if_whole(&self, id: NodeId) -> Option<Arc<Path>> {
        let nodes = self.nodes.lock();
        let attrs = nodes.get(id).ok().filter(|node| self.is_settled(&nodes, id, node))?.attrs;
        let path = nodes.path(id).ok()?;
        drop(nodes);
        let key = self.context.config.keys.of_file(&self.context.source, &path, &attrs);
        self.context.fetcher.has_whole(key, attrs.size).then(|| path.into())
    }

    pub(super) fn open_if_fresh(&self, caller: Caller, node: NodeId, flags: OFlags) -> Option<Opened> {
        let Stat { attrs, ttl, .. } = self.fresh_stat(node).filter(|_| !is_writing(flags))?;
        let path = (ttl >= TIME_TO_READ.max(self.context.config.ttl / 4)).then(|| self.path_if_whole(node))??;
        self.open_from_cache(self.user(caller, &[node]), node, &attrs, path)
    }

    /// A stat costs the source less than an open, and is enough for a file that we hold whole.
    fn open_if_unchanged(&self, user: &User, node: NodeId) -> Option<Opened> {
        let (source, known) = (&self.context.source, self.fresh_stat(node)?.attrs);
        let (path, began) = (self.path_if_whole(node)?, monotonic_ns());
        let found =
            source.stat_like_open(user, &path).ok().filter(|found| source.version(found) == source.version(&known))?;
        self.nodes.lock().observe(node, &found, began);
        self.open_from_cache(user.clone(), node, &found, path)
    }

    fn open_from_cache(&self, user: User, node: NodeId, known: &Attrs, path: Arc<Path>) -> Option<Opened> {
        let (source, handle) = (&self.context.source, FileHandle::new(node, user, None, true));
        let (kept, has_locks) = (self.handles.keep(&handle, Some(&path)).ok()?, self.holders.exist_on(node));
        let mut nodes = self.nodes.lock();
        self.fresh(&nodes, node).filter(|stat| source.version(&stat.attrs) == source.version(known))?;
        Some(Opened { needs_flush: has_locks, ..self.register(&mut nodes, (handle, kept), Some(path)) })
    }

    pub(super) fn open_in_source(&self, caller: Caller, node: NodeId, flags: OFlags) -> Result<Opened> {
        let (user, intent) = match is_writing(flags) {
            true => (self.writer(caller, &[node])?, Intent::Change),
            false => (self.user(caller, &[node]), Intent::Look),
        };
        if let Some(opened) = (intent == Intent::Look).then(|| self.open_if_unchanged(&user, node)).flatten() {
            return Ok(opened);
        }
        let (began, source) = (monotonic_ns(), &self.context.source);
        let (file, attrs) = or_as_daemon(&user, Reason::Open(flags), |user| {
            self.open_node(caller, user, node, flags & SOURCE_FLAGS, intent)
        })?;
        // The truncation of `O_TRUNC` is still to come, as a request that names no handle.
        if intent == Intent::Look {
            self.retries.end(caller);
        }
        let mut nodes = self.nodes.lock();
        let is_changed = source.version(&nodes.get(node)?.attrs) != source.version(&attrs);
        nodes.observe(node, &attrs, began);
        drop(nodes);
        if is_changed {
            // The reply to an open carries no size.
            self.context.kernel.expire_attrs(node);
        }
        self.open_with(node, user, file, flags)
    }

    /// Makes a handle of a file that is open in the source.
    pub(super) fn open_with(&self, node: NodeId, user: User, file: SourceFile, flags: OFlags) -> Result<Opened> {
        let (file, is_readable) = (Arc::new(file), !flags.contains(OFlags::WRONLY));
        let handle = FileHandle::new(node, user, is_writing(flags).then(|| file.clone()), is_readable);
        let kept = self.handles.keep(&handle, None)?;
        let mut nodes = self.nodes.lock();
        let (id, is_nameless) = (nodes.file_id(node)?, nodes.path(node).is_err());
        let opened = self.register(&mut nodes, (handle, kept), None);
        drop(nodes);
        if !is_writing(flags) {
            if is_nameless {
                self.back_up(node, &file);
            }
            self.descriptors.put(id, file);
        }
        Ok(Opened { needs_flush: is_writing(flags) || self.holders.exist_on(node), ..opened })
    }

    /// The node must exist.
    fn register(
        &self,
        nodes: &mut Nodes,
        (mut handle, kept): (FileHandle, Kept),
        cached_as: Option<Arc<Path>>,
    ) -> Opened {
        let (id, node) = (handle.node, nodes.get(handle.node).ok());
        let settled = node.filter(|node| self.is_settled(nodes, id, node));
        let (size, keep_pages) =
            (node.map_or(0, |node| node.attrs.size), settled.is_some_and(|node| node.pages.are_current()));
        handle.settled_version = settled.map(|node| node.changed);
        nodes.note_opened(&handle, cached_as);
        let is_write_only = !handle.is_readable;
        let handle = self.handles.insert(handle, kept);
        Opened { node: id, handle, size, keep_pages, needs_flush: false, is_write_only, backing: None }
    }

    pub(super) fn close(&self, id: HandleId) -> Option<Box<dyn Send>> {
        let (handle, kept) = self.handles.remove(id)?;
        let holders = self.holders.take_those_of(handle.node, id);
        let mut nodes = self.nodes.lock();
        let (file, closed) = (nodes.file_id(handle.node), nodes.note_closed(&handle));
        // Under the lock, or this could take the descriptor of the next reader.
        let pooled = file.ok().filter(|_| closed.is_some()).and_then(|file| self.descriptors.take(file));
        drop(nodes);
        let is_held = closed.as_ref().is_some_and(|open| open.has_descriptors());
        let may_wait = !holders.is_empty() || handle.writer.is_some() || pooled.is_some() || is_held;
        may_wait.then(|| Box::new((holders, kept, handle, pooled, closed)) as _)
    }
}
