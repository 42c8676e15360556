//! From a name to a node, and from a node to its attributes.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::Live;
use super::node::{NodeState, SharedState};
use crate::clock::monotonic_ns;
use crate::fs::{Caller, Entry, Kernel, NodeId, Result, Stat};
use crate::source::access::{Reason, or_as_daemon};
use crate::source::{Attrs, Errno, Kind, SourceDir, SourceFile, User};

/// How often a lookup tries to open a name whose file keeps being replaced.
const OPEN_ATTEMPTS: usize = 8;

/// Opens what has a name, for reading if it can.
fn stat_and_open(dir: &SourceDir, name: &OsStr) -> Result<(Attrs, Option<SourceFile>)> {
    let mut attrs = dir.stat_child(name)?;
    for _ in 0..OPEN_ATTEMPTS {
        let file = dir.open_child(name, attrs.kind()).or_else(|_| dir.open_child(name, Kind::Unknown));
        match file.and_then(|file| Ok((file.stat()?, Some(file)))) {
            Err(Errno::NOENT | Errno::STALE) => attrs = dir.stat_child(name)?,
            opened => return Ok(opened.unwrap_or((attrs, None))),
        }
    }
    Ok((attrs, None))
}

impl Live {
    pub(super) fn look_up(&self, caller: Caller, parent: NodeId, name: &OsStr) -> Result<Entry> {
        self.lost_replies.wait_for_name(parent, name);
        let began = monotonic_ns();
        let user = self.user(caller, &[parent]);
        self.stat_ahead_of(&user, parent, name);
        let dir = self.by_name(caller, parent, self.open_dir(&user, parent))?;
        let is_second_try = self.retries.is_retrying(caller);
        let found = if is_second_try {
            // It may be replaced faster than the kernel can look it up and use it.
            stat_and_open(&dir, name)
        } else if self.timeouts.is_default() && self.context.source.is_fuse() {
            dir.stat_and_hold_child(name).map(|(attrs, file)| (attrs, Some(file)))
        } else {
            dir.stat_child(name).map(|attrs| (attrs, None))
        };
        let (attrs, held) = match self.by_name(caller, parent, found) {
            Ok(found) => found,
            Err(Errno::NOENT) => return Ok(self.absence(parent, name, began)),
            Err(errno) => return Err(errno),
        };

        let node = self.note_found(parent, name, &attrs, began);
        if let Some((file, id)) = held.zip(self.file_id(node).ok()) {
            if is_second_try {
                self.retries.hold(caller, id, file);
            } else if attrs.device == 0 && !attrs.is_dir() {
                self.just_looked_up.put(id, Arc::new(file));
            }
        }
        self.prepare_for_attrs(node);
        Ok(self.entry_after(node, &attrs, began))
    }

    fn absence(&self, parent: NodeId, name: &OsStr, began: u64) -> Entry {
        let was_known = self.nodes.read().child(parent, name).is_some();
        if was_known {
            self.nodes.write().missed(parent, name, began);
        }
        Entry { stat: None, ttl: self.timeouts.give_absence(parent, name, began) }
    }

    /// The descriptor of this call's own lookup. A file that is still changing may have been replaced since, and a
    /// FUSE source that goes by path would then open its successor.
    pub(super) fn take_just_looked_up(&self, node: NodeId) -> Option<Arc<SourceFile>> {
        if !self.timeouts.is_default() || !self.context.source.is_fuse() {
            return None;
        }
        let file = self.just_looked_up.take(self.file_id(node).ok()?)?;
        self.update(node, |state| self.is_fresh(state) && self.is_settled(state))?.then_some(file)
    }

    /// Records what a stat of the source, begun at `began`, found under a name, and counts one lookup.
    pub(super) fn note_found(&self, parent: NodeId, name: &OsStr, attrs: &Attrs, began: u64) -> NodeId {
        let known = self.nodes.read().found_again(parent, name, attrs, began);
        known.unwrap_or_else(|| self.nodes.write().found(parent, name, attrs, began))
    }

    /// Records what a stat of a node, begun at `began`, found.
    pub(super) fn observe(&self, node: NodeId, attrs: &Attrs, began: u64) {
        let renumbered = self.nodes.read().observe(node, attrs, began);
        if let Some(before) = renumbered {
            self.nodes.write().reindex_inode(node, &before);
        }
    }

    /// Makes an entry of what a stat of the source, begun at `began`, found.
    pub(super) fn enter(&self, parent: NodeId, name: &OsStr, attrs: &Attrs, began: u64) -> Entry {
        let node = self.note_found(parent, name, attrs, began);
        self.prepare_for_attrs(node);
        self.entry_after(node, attrs, began)
    }

    /// Like [`Self::stat_after`], for a reply that also gives the node its name.
    pub(super) fn entry_after(&self, node: NodeId, attrs: &Attrs, began: u64) -> Entry {
        self.entry(self.stat_after(node, attrs), began)
    }

    pub(super) fn entry(&self, stat: Stat, began: u64) -> Entry {
        let ttl = self.timeouts.of_name(&stat.attrs, began);
        let may_be_kept = !ttl.is_zero() && self.just_found(stat.node).is_none();
        Entry { stat: Some(stat), ttl: if may_be_kept { ttl } else { Duration::ZERO } }
    }

    /// Whether the node's attributes are recent enough, and the kernel may have them.
    pub(super) fn is_fresh(&self, state: &NodeState) -> bool {
        !state.is_expired && state.pages.allow_attrs() && !self.timeouts.of_attrs(state.checked).is_zero()
    }

    pub(super) fn stat_to_give(&self, node: NodeId, state: &NodeState) -> Option<Stat> {
        self.timeouts.note_giving(node);
        self.is_fresh(state).then(|| Stat { node, attrs: state.attrs, ttl: self.timeouts.of_attrs(state.checked) })
    }

    pub(super) fn fresh_stat(&self, node: NodeId) -> Option<Stat> {
        self.update(node, |state| self.stat_to_give(node, state))?
    }

    /// The kernel keeps a directory's attributes for as long as they may lag, so when it asks, it has a reason to.
    pub(super) fn stat_without_source(&self, node: NodeId) -> Option<Stat> {
        let is_hinted = node == NodeId::ROOT && self.renew_root_from_hints();
        self.fresh_stat(node).filter(|stat| is_hinted || !(stat.attrs.is_dir() && self.timeouts.is_default()))
    }

    /// What to tell the kernel after a stat that found `attrs`, which a change may have overtaken.
    pub(super) fn stat_after(&self, node: NodeId, attrs: &Attrs) -> Stat {
        self.fresh_stat(node).unwrap_or(Stat { node, attrs: *attrs, ttl: Duration::ZERO })
    }

    pub(super) fn checked_stat(&self, caller: Caller, node: NodeId) -> Result<Stat> {
        let attrs = match self.stat_without_source(node) {
            Some(stat) => stat.attrs,
            None => self.by_name(caller, node, self.check(&self.user(caller, &[node]), node))?,
        };
        self.prepare_for_attrs(node);
        Ok(self.stat_after(node, &attrs))
    }

    /// Asks the source for the node's attributes.
    pub(super) fn check(&self, user: &User, node: NodeId) -> Result<Attrs> {
        let began = monotonic_ns();
        let attrs = self.stat_in_source(user, node)?;
        self.observe(node, &attrs, began);
        Ok(attrs)
    }

    fn stat_in_source(&self, user: &User, node: NodeId) -> Result<Attrs> {
        let open_state = |state: &mut NodeState| Some((state.writer(), state.open.as_ref()?.cached_as.is_some()));
        let (writer, is_open_from_cache) = self.update(node, open_state).flatten().unwrap_or_default();
        if let Some(file) = writer {
            let stat = file.stat();
            if !file.is_disconnected() {
                return self.or_as_last_seen(node, stat);
            }
        }
        let above = || self.directories_above(node);
        let stat = |path: &Arc<Path>| {
            or_as_daemon(user, Reason::HandedOver(&above), |user| self.context.source.stat(user, path))
        };
        match self.by_path(node, |path| Ok(((), stat(path)?))) {
            Ok(((), attrs)) => {
                if is_open_from_cache {
                    // It stays open, so follow it wherever it is moved. If we cannot, the cache still has it.
                    let _ = self.reader(user, node);
                }
                Ok(attrs)
            }
            Err(errno @ (Errno::STALE | Errno::ACCESS)) => match self.held(node) {
                Some(file) => {
                    if let Some(pooled) = self.descriptors.get(self.file_id(node)?) {
                        self.back_up(node, &pooled);
                    }
                    self.or_as_last_seen(node, file.stat())
                }
                // What we removed ourselves, such as someone's working directory, can still be looked at.
                None => {
                    let known = self.nodes.read().attrs(node).map_err(|_| errno)?;
                    let is_kept = known.links == 0 || (is_open_from_cache && errno == Errno::STALE);
                    if is_kept { Ok(known) } else { Err(errno) }
                }
            },
            Err(errno) => Err(errno),
        }
    }

    /// For the stat of an open file. NFSv4 goes on reading one that another machine has removed, but refuses its stat.
    pub(super) fn or_as_last_seen(&self, node: NodeId, stat: Result<Attrs>) -> Result<Attrs> {
        if !matches!(stat, Err(Errno::STALE)) {
            return stat;
        }
        let is_just_found = self.just_found(node).is_some();
        let state = self.state(node)?;
        let known = state.lock();
        let has_changed_since = known.is_expired && known.changed >= known.checked;
        if is_just_found || (known.is_open() && !has_changed_since) { Ok(known.attrs) } else { stat }
    }

    /// Sees to it that stale pages are gone by the time the kernel has the attributes we are about to send.
    fn prepare_for_attrs(&self, node: NodeId) {
        let Ok(shared) = self.state(node) else { return };
        let mut state = shared.lock();
        let is_open = state.is_open();
        let size = state.attrs.size;
        state.pages.note_attrs_sent();
        if !is_open {
            state.pages.note_shrunk(size);
        }
        drop(state);
        self.drop_stale_pages(node, &shared);
    }

    /// The kernel itself drops pages only for a new size or mtime, and only on some replies.
    pub(super) fn drop_stale_pages(&self, node: NodeId, state: &SharedState) {
        let Some(changed) = stale_since(&state.lock()) else { return };
        self.context.kernel.drop_pages(node);
        let mut state = state.lock();
        if stale_since(&state) == Some(changed) {
            state.pages.note_dropped();
        }
    }

    /// The same, for handlers that the kernel may hold the file's pages for. Until it is done, the
    /// next `read` asks for attributes, and that request waits for the pages to go.
    pub(super) fn drop_stale_pages_soon(&self, node: NodeId, state: &SharedState) {
        if stale_since(&state.lock()).is_some() {
            self.context.kernel.expire_attrs(node);
            let (live, state) = (self.shared(), state.clone());
            self.context.kernel.soon(move |_| live.drop_stale_pages(node, &state));
        }
    }
}

/// `None` also while reads wait for a stat, which must not wait for their pages. Their replies drop the pages.
fn stale_since(state: &NodeState) -> Option<u64> {
    let must_wait = state.open.as_ref().is_some_and(|open| open.reads_awaiting_size > 0);
    (state.pages.are_stale() && !must_wait).then_some(state.changed)
}
