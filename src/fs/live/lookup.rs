//! From a name to a node, and from a node to its attributes.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::Live;
use super::nodes::Nodes;
use crate::clock::monotonic_ns;
use crate::fs::{Caller, Entry, Kernel, NodeId, Result, Stat};
use crate::source::access::{Reason, or_as_daemon};
use crate::source::{Attrs, Errno, Kind, SourceDir, SourceFile, User};

/// How often a lookup tries to open a name whose file keeps being replaced.
const OPEN_ATTEMPTS: usize = 8;

/// Opens what has a name, for reading if it can.
fn seize(dir: &SourceDir, name: &OsStr) -> Result<(Attrs, Option<SourceFile>)> {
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
        let began = monotonic_ns();
        let dir = self.by_name(caller, parent, self.open_dir(&self.user(caller, &[parent]), parent))?;
        // It may be replaced faster than the kernel can look it up and use it, so a second try opens it.
        let found = match self.retries.is_retrying(caller) {
            true => seize(&dir, name),
            false => dir.stat_child(name).map(|attrs| (attrs, None)),
        };
        match self.by_name(caller, parent, found) {
            Ok((attrs, held)) => {
                let node = self.nodes.lock().found(parent, name, &attrs, began);
                if let Some((file, id)) = held.zip(self.file_id(node).ok()) {
                    self.retries.hold(caller, id, file);
                }
                self.prepare_for_attrs(node);
                Ok(self.entry_after(node, &attrs, began))
            }
            Err(Errno::NOENT) => {
                self.nodes.lock().missed(parent, name, began);
                Ok(Entry { stat: None, ttl: self.ttl_since(began) })
            }
            Err(errno) => Err(errno),
        }
    }

    /// Makes an entry of what a stat of the source, begun at `began`, found.
    pub(super) fn enter(&self, parent: NodeId, name: &OsStr, attrs: &Attrs, began: u64) -> Entry {
        let node = self.nodes.lock().found(parent, name, attrs, began);
        self.prepare_for_attrs(node);
        self.entry_after(node, attrs, began)
    }

    /// Like [`Self::stat_after`], for a reply that also gives the node its name.
    pub(super) fn entry_after(&self, node: NodeId, attrs: &Attrs, began: u64) -> Entry {
        self.entry(self.stat_after(node, attrs), self.ttl_since(began))
    }

    pub(super) fn entry(&self, stat: Stat, ttl: Duration) -> Entry {
        let is_held = self.file_id(stat.node).is_ok_and(|id| self.retries.holds(id));
        Entry { stat: Some(stat), ttl: if is_held { Duration::ZERO } else { ttl } }
    }

    /// The node's attributes, if they are within the TTL and the kernel may have them.
    pub(super) fn fresh(&self, nodes: &Nodes, id: NodeId) -> Option<Stat> {
        let node = nodes.get(id).ok().filter(|node| !node.is_expired && node.pages.allow_attrs())?;
        Some(Stat { node: id, attrs: node.attrs, ttl: self.ttl_since(node.checked) }).filter(|stat| !stat.ttl.is_zero())
    }

    pub(super) fn fresh_stat(&self, node: NodeId) -> Option<Stat> {
        self.fresh(&self.nodes.lock(), node)
    }

    /// What to tell the kernel after a stat that found `attrs`, which a change may have overtaken.
    pub(super) fn stat_after(&self, node: NodeId, attrs: &Attrs) -> Stat {
        self.fresh_stat(node).unwrap_or(Stat { node, attrs: *attrs, ttl: Duration::ZERO })
    }

    pub(super) fn checked_stat(&self, caller: Caller, node: NodeId) -> Result<Stat> {
        let attrs = match self.fresh_stat(node) {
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
        self.nodes.lock().observe(node, &attrs, began);
        Ok(attrs)
    }

    fn stat_in_source(&self, user: &User, node: NodeId) -> Result<Attrs> {
        let (writer, is_open_from_cache) = match self.nodes.lock().open_state(node) {
            Some(open) => (open.writer(), open.cached_as.is_some()),
            None => (None, false),
        };
        if let Some((stat, _)) = writer.map(|file| (file.stat(), file)).filter(|(_, file)| !file.is_disconnected()) {
            return self.or_as_last_seen(node, stat);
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
                    let pooled = self.descriptors.get(self.file_id(node)?);
                    pooled.inspect(|pooled| self.back_up(node, pooled));
                    self.or_as_last_seen(node, file.stat())
                }
                // What we removed ourselves, such as someone's working directory, can still be looked at.
                None => {
                    let known = self.nodes.lock().get(node).map_err(|_| errno)?.attrs;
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
        let nodes = self.nodes.lock();
        let known = nodes.get(node)?;
        let has_changed_since = known.is_expired && known.changed >= known.checked;
        if is_just_found || (nodes.is_open(node) && !has_changed_since) { Ok(known.attrs) } else { stat }
    }

    /// Sees to it that stale pages are gone by the time the kernel has the attributes we are about to send.
    fn prepare_for_attrs(&self, id: NodeId) {
        let are_stale = self.nodes.lock().get_mut(id).is_ok_and(|node| {
            node.pages.note_attrs_sent();
            node.pages.are_stale()
        });
        if are_stale {
            self.drop_stale_pages(id);
        }
    }

    /// The kernel itself drops pages only for a new size or mtime, and only on some replies.
    pub(super) fn drop_stale_pages(&self, node: NodeId) {
        let stale_since =
            |nodes: &Nodes| nodes.get(node).ok().filter(|node| node.pages.are_stale()).map(|node| node.changed);
        let Some(changed) = stale_since(&self.nodes.lock()) else { return };
        self.context.kernel.drop_pages(node);
        let mut nodes = self.nodes.lock();
        if stale_since(&nodes) == Some(changed)
            && let Ok(node) = nodes.get_mut(node)
        {
            node.pages.note_dropped();
        }
    }

    /// The same, for handlers that the kernel may hold the file's pages for. Until it is done, the
    /// next `read` asks for attributes, and that request waits for the pages to go.
    pub(super) fn drop_stale_pages_soon(&self, node: NodeId) {
        if self.nodes.lock().get(node).is_ok_and(|node| node.pages.are_stale()) {
            self.context.kernel.expire_attrs(node);
            let live = self.shared();
            self.context.kernel.soon(move |_| live.drop_stale_pages(node));
        }
    }
}
