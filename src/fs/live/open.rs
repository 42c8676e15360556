//! Opening and closing files.
//!
//! A reader gets one whole version. So an open skips the source only if this machine holds every byte of the version
//! that it knows, and that knowledge is recent. With a part of it the rest might come from a newer one.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::OFlags;

use super::Live;
use super::handles::FileHandle;
use super::node::{FileId, NodeState};
use super::open_files::Cacheable;
use super::reach::Intent;
use super::saved::SavedRecord;
use crate::cache::BLOCK_SIZE;
use crate::clock::{self, monotonic_ns};
use crate::fs::{Caller, HandleId, Kernel, NodeId, Opened, Result, is_writing};
use crate::source::access::{Reason, is_for_running, or_as_daemon};
use crate::source::{Attrs, SourceFile, User, process_status};

/// With less of a TTL left than this, or than a quarter, an open checks the version: the file may take that to read.
const TIME_TO_READ: Duration = Duration::from_secs(3);
/// The flags that mean something to the source.
pub(super) const SOURCE_FLAGS: OFlags = OFlags::ACCMODE.union(OFlags::SYNC).union(OFlags::DSYNC).union(OFlags::APPEND);

impl Live {
    /// Whether the node's version stands for its bytes.
    pub(super) fn is_settled(&self, state: &NodeState) -> bool {
        !state.is_expired
            && self.context.config.keys.has_version(&state.attrs)
            && self.context.source.is_settled(&state.attrs, clock::since(state.changed))
            && !state.is_dirty()
    }

    /// The node's settled version, with its key.
    pub(super) fn cacheable(&self, id: NodeId) -> Option<Arc<Cacheable>> {
        let nodes = self.nodes.read();
        let (attrs, checked) =
            nodes.get(id).ok().filter(|state| self.is_settled(state)).map(|state| (state.attrs, state.checked))?;
        let path: Arc<Path> = nodes.path(id).ok()?.into();
        let is_reachable = nodes.is_reachable(id);
        drop(nodes);
        let key = self.context.config.keys.of_file(&self.context.source, &path, &attrs);
        Some(Arc::new(Cacheable { key, path, attrs, is_reachable, checked }))
    }

    /// Whether the last stat of a file is as good as one made for this open.
    fn needs_no_check(&self, file: &Cacheable) -> bool {
        let left = self.timeouts.of_attrs(file.checked);
        if self.timeouts.is_default() {
            // That was the stat of this call's own lookup.
            !left.is_zero() && !self.context.source.filesystem(&file.attrs).checks_at_open()
        } else {
            left >= TIME_TO_READ.max(self.context.config.ttl.unwrap_or_default() / 4)
        }
    }

    /// What a grant is for: the node, as it has been since its last change.
    fn granted_file(&self, node: NodeId) -> Option<(FileId, u64)> {
        self.update(node, |state| (FileId { node, serial: state.serial }, state.changed))
    }

    fn may_have_hits(&self, user: &User, node: NodeId) -> bool {
        !self.context.config.checks_hits() || self.granted_file(node).is_some_and(|file| self.grants.has(user, file))
    }

    /// Never waits.
    pub(super) fn open_if_fresh(&self, caller: Caller, node: NodeId, flags: OFlags) -> Option<Opened> {
        if is_writing(flags) {
            return None;
        }
        let file = self.cacheable(node)?;
        if !self.context.fetcher.is_known_whole(file.key, file.attrs.size) {
            return None;
        }
        let user = self.user(caller, &[node]);
        if self.take_hint(&user, node) || (self.needs_no_check(&file) && self.may_have_hits(&user, node)) {
            return self.open_from_cache(user, node, flags, file);
        }
        None
    }

    /// A stat costs the source less than an open, and is enough for a file that we hold whole.
    fn open_if_unchanged(&self, user: &User, node: NodeId, flags: OFlags) -> Option<Opened> {
        let source = &self.context.source;
        let is_hinted = self.take_hint(user, node);
        if !is_hinted && !self.may_have_hits(user, node) {
            return None;
        }
        let file = self.cacheable(node)?;
        if self.timeouts.of_attrs(file.checked).is_zero() && !is_hinted {
            return None;
        }
        if !self.context.fetcher.has_whole(file.key, file.attrs.size) {
            return None;
        }
        if !is_hinted && !self.needs_no_check(&file) {
            let began = monotonic_ns();
            let found = source.stat_like_open(user, &file.path).ok()?;
            if source.version(&found) != source.version(&file.attrs) {
                return None;
            }
            self.observe(node, &found, began);
        }
        self.open_from_cache(user.clone(), node, flags, file)
    }

    fn open_from_cache(&self, user: User, node: NodeId, flags: OFlags, file: Arc<Cacheable>) -> Option<Opened> {
        let source = &self.context.source;
        let shared = self.state(node).ok()?;
        let handle = FileHandle::new(node, shared.clone(), user.clone(), None, flags);
        let saved = self.handles.save(&handle, Some(&file.path)).ok()?;
        let needs_flush = self.lock_owners.exist_on(node);

        let mut state = shared.lock();
        let is_unchanged = !state.is_expired && source.version(&state.attrs) == source.version(&file.attrs);
        if !is_unchanged || !state.pages.allow_attrs() {
            return None;
        }
        let opened = self.register(&mut state, handle, saved);
        let open = state.open.get_or_insert_default();
        open.cached_as = Some((file.path.clone(), file.attrs));
        // It is read in several steps, and each must find the same file.
        let needs_descriptor = file.attrs.size > BLOCK_SIZE && self.timeouts.is_default() && open.begin_holding();
        open.cacheable = Some(file);
        drop(state);
        if needs_descriptor {
            self.hold_soon(&user, node);
        }
        Some(Opened { needs_flush, ..opened })
    }

    pub(super) fn open_in_source(&self, caller: Caller, node: NodeId, flags: OFlags) -> Result<Opened> {
        if is_writing(flags) {
            let user = self.writer(caller, &[node])?;
            self.order_after_lost_replies(caller, node)?;
            self.end_hints(node, None);
            // The second try is not over: the truncation of `O_TRUNC` is still to come, and names no handle.
            let file = self.open_and_observe(caller, &user, node, flags, Intent::Change)?;
            return self.open_with(caller, node, user, file, flags);
        }

        let user = self.user(caller, &[node]);
        if let Some(opened) = self.open_if_unchanged(&user, node, flags) {
            return Ok(opened);
        }
        let open = || self.open_and_observe(caller, &user, node, flags, Intent::Look);
        let earns_grant = self.context.config.checks_hits() && !is_for_running(flags);
        let file = match self.granted_file(node).filter(|_| earns_grant) {
            Some(granted) => self.grants.ask(&user, granted, open)?,
            None => open()?,
        };
        self.retries.end(caller);
        self.open_with(caller, node, user, file, flags)
    }

    fn open_and_observe(
        &self,
        caller: Caller,
        user: &User,
        node: NodeId,
        flags: OFlags,
        intent: Intent,
    ) -> Result<SourceFile> {
        let source = &self.context.source;
        if intent == Intent::Look
            && let Some(looked_up) = self.take_just_looked_up(node)
            && let Ok(file) = looked_up.reopen(user, flags & SOURCE_FLAGS)
        {
            return Ok(file);
        }
        let began = monotonic_ns();
        let open = |opener: &User| {
            let (file, attrs) = self.open_node(caller, opener, node, flags & SOURCE_FLAGS, intent)?;
            if opener != user {
                file.check_may_run(user)?;
            }
            Ok((file, attrs))
        };
        let (file, attrs) = or_as_daemon(user, Reason::Open(flags), open)?;
        let known = self.nodes.read().attrs(node)?;
        self.observe(node, &attrs, began);
        if source.version(&known) != source.version(&attrs) {
            // The reply to an open carries no size.
            self.context.kernel.expire_attrs(node);
        }
        Ok(file)
    }

    /// Makes a handle of a file that is open in the source.
    pub(super) fn open_with(
        &self,
        caller: Caller,
        node: NodeId,
        user: User,
        file: SourceFile,
        flags: OFlags,
    ) -> Result<Opened> {
        let file = Arc::new(file);
        let shared = self.state(node)?;
        let writer = is_writing(flags).then(|| file.clone());
        let mut handle = FileHandle::new(node, shared.clone(), user, writer, flags);
        if flags.contains(OFlags::RDWR) {
            handle.process = process_status(caller.tid, "Tgid").and_then(|id| id.parse().ok()).unwrap_or(0);
        }
        let saved = self.handles.save(&handle, None)?;

        let mut state = shared.lock();
        let id = FileId { node, serial: state.serial };
        let opened = self.register(&mut state, handle, saved);
        let bypasses_pages = self.writes_directly(&state.attrs, flags);
        drop(state);
        if !is_writing(flags) {
            if self.nodes.read().path(node).is_err() {
                self.back_up(node, &file);
            }
            self.descriptors.put(id, file);
        }
        Ok(Opened { needs_flush: is_writing(flags) || self.lock_owners.exist_on(node), bypasses_pages, ..opened })
    }

    /// That saves a copy, and keeps an append in one piece. But the kernel then cuts a large write within pages, and a
    /// FUSE source makes a call of each such cut.
    fn writes_directly(&self, attrs: &Attrs, flags: OFlags) -> bool {
        let is_cut_again = self.context.source.filesystem(attrs).is_fuse && !flags.contains(OFlags::APPEND);
        flags.contains(OFlags::WRONLY) && !is_cut_again
    }

    fn register(&self, state: &mut NodeState, mut handle: FileHandle, saved: SavedRecord) -> Opened {
        let is_settled = self.is_settled(state);
        handle.settled_version = is_settled.then_some(state.changed);
        state.open.get_or_insert_default().add(&handle);
        Opened {
            node: handle.node,
            size: state.attrs.size,
            keep_pages: is_settled && state.pages.are_current(),
            needs_flush: false,
            bypasses_pages: false,
            backing: None,
            handle: self.handles.insert(handle, saved),
        }
    }

    pub(super) fn close(&self, id: HandleId) -> Option<Box<dyn Send>> {
        let (handle, saved) = self.handles.remove(id)?;
        let lock_owners = self.lock_owners.take_those_of(handle.node, id);

        let mut state = handle.state.lock();
        state.note_use(handle.settled_version);
        if handle.has_written() {
            state.expire();
        }
        let was_last = state.open.as_mut().is_some_and(|open| open.remove(&handle));
        let closed = if was_last { state.open.take() } else { None };
        // Under the lock, or this could take the descriptor of the next reader.
        let pooled =
            if was_last { self.descriptors.take(FileId { node: handle.node, serial: state.serial }) } else { None };
        let is_forgotten = state.lookups == 0;
        drop(state);

        if let Some((path, attrs)) = closed.as_ref().and_then(|open| open.outdated.as_ref()) {
            self.context.demote(path, attrs);
        }
        if is_forgotten {
            self.nodes.write().remove_if_unreferenced(handle.node);
        }
        let is_held = closed.as_ref().is_some_and(|open| open.has_descriptors());
        let may_wait = !lock_owners.is_empty() || handle.writer.is_some() || pooled.is_some() || is_held;
        may_wait.then(|| Box::new((lock_owners, saved, handle, pooled, closed)) as _)
    }
}
