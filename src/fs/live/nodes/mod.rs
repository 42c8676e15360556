//! The table of nodes: which files of the source the kernel knows, by which names, and what we last saw of them.
//!
//! A node lives while the kernel refers to it or to something below it, or has it open. Nothing here does I/O.

mod links;
mod stored;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::handles::FileHandle;
use super::node::{FileId, Link, Node};
use super::open_files::OpenState;
use super::pages::Pages;
use crate::clock::monotonic_ns;
use crate::fs::table::Table;
use crate::fs::{NodeId, Result, ids};
use crate::source::{Attrs, Errno, Kind, Source};

/// Hears of a version that the source no longer has under a path. It must not wait.
pub type Demote = Box<dyn Fn(&Path, &Attrs) + Send>;

pub struct Nodes {
    source: Arc<Source>,
    table: Arc<Table>,
    demote: Demote,
    nodes: FxHashMap<NodeId, Box<Node>>,
    /// These two are keyed by a hash, to keep them small. A collision only costs a file its old id.
    children: FxHashMap<NodeId, FxHashMap<u64, NodeId>>,
    /// Lacks those that are marked `owns_inode` instead, as most are.
    by_inode: FxHashMap<u64, NodeId>,
    hasher: RandomState,
    /// The names of hard-linked nodes besides `Node::link`, oldest first.
    more_links: FxHashMap<NodeId, Vec<Link>>,
    open: FxHashMap<NodeId, OpenState>,
    /// What we are renaming or removing, while the table and the source may disagree about it.
    moving: Vec<NodeId>,
    last_serial: u32,
}

impl Nodes {
    pub fn get(&self, id: NodeId) -> Result<&Node> {
        self.nodes.get(&id).map(AsRef::as_ref).ok_or(Errno::STALE)
    }

    pub fn get_mut(&mut self, id: NodeId) -> Result<&mut Node> {
        self.nodes.get_mut(&id).map(AsMut::as_mut).ok_or(Errno::STALE)
    }

    pub fn file_id(&self, node: NodeId) -> Result<FileId> {
        Ok(FileId { node, serial: self.get(node)?.serial })
    }

    pub fn stands_for(&self, id: NodeId, found: &Attrs) -> bool {
        self.get(id).is_ok_and(|node| self.source.is_same_file(&node.attrs, found))
    }

    pub fn add_root(&mut self, attrs: &Attrs, began: u64) {
        self.insert(NodeId::ROOT, attrs, began);
        self.save(NodeId::ROOT);
    }

    /// Records that a stat, begun at `began`, found `attrs` under a name, and counts one lookup.
    pub fn found(&mut self, parent: NodeId, name: &OsStr, attrs: &Attrs, began: u64) -> NodeId {
        let is_it = |id: &NodeId| self.stands_for(*id, attrs);
        let is_overtaken = self.was_given(parent, name, began);
        let id = if let Some(id) = self.child(parent, name).filter(is_it) {
            id
        } else if let Some(id) = self.with_inode_of(attrs).filter(is_it)
            && self.takes_new_name(id, parent, attrs, began)
        {
            // If we have renamed or unlinked it since, this is the name that it had.
            if !is_overtaken && (attrs.is_hard_linked() || !self.was_moved(id, began)) {
                self.attach(id, parent, name, if attrs.is_hard_linked() { attrs.links as usize } else { 1 });
            }
            id
        } else {
            let id = self.free_id(attrs, || ids::hash_path(&self.path(parent).unwrap_or_default().join(name)));
            self.insert(id, attrs, began);
            if is_overtaken {
                self.save(id)
            } else {
                self.attach(id, parent, name, 1)
            }
            id
        };
        self.count_lookup(id);
        self.observe(id, attrs, began);
        id
    }

    /// Records that a stat, begun at `began`, found nothing under a name.
    pub fn missed(&mut self, parent: NodeId, name: &OsStr, began: u64) {
        if !self.was_given(parent, name, began) {
            self.detach(parent, name);
        }
    }

    /// Like [`Self::found`], for a name that we have just created.
    pub fn made(&mut self, parent: NodeId, name: &OsStr, attrs: &Attrs, began: u64) -> NodeId {
        let id = self.found(parent, name, attrs, began);
        self.note_given(id, parent, name);
        id
    }

    pub fn made_nameless(&mut self, attrs: &Attrs, began: u64) -> NodeId {
        let id = self.free_id(attrs, || began);
        self.insert(id, attrs, began);
        self.save(id);
        self.count_lookup(id);
        id
    }

    /// Follows a hard link of ours, and counts one lookup.
    pub fn linked(&mut self, id: NodeId, parent: NodeId, name: &OsStr) {
        self.attach(id, parent, name, usize::MAX);
        self.note_given(id, parent, name);
        self.count_lookup(id);
    }

    fn free_id(&self, attrs: &Attrs, path_hash: impl FnOnce() -> u64) -> NodeId {
        let mut candidates = ids::candidates(&self.source, path_hash, attrs);
        candidates.find(|id| !self.nodes.contains_key(id)).expect("there is no end to them")
    }

    /// A node without a name or a reference yet.
    fn insert(&mut self, id: NodeId, attrs: &Attrs, checked: u64) {
        self.last_serial = self.last_serial.wrapping_add(1);
        let node = Node {
            attrs: *attrs,
            link: None,
            dependents: 0,
            lookups: 0,
            checked,
            changed: monotonic_ns(),
            serial: self.last_serial,
            is_expired: false,
            may_be_cached: false,
            owns_inode: false,
            pages: Pages::default(),
            acl: None,
        };
        self.nodes.insert(id, Box::new(node));
        self.index_inode(id, attrs);
    }

    fn inode_key(&self, attrs: &Attrs) -> u64 {
        self.hasher.hash_one((attrs.device, attrs.inode))
    }

    fn with_inode_of(&self, attrs: &Attrs) -> Option<NodeId> {
        let owner =
            Some(NodeId(attrs.inode)).filter(|id| attrs.device == 0 && self.get(*id).is_ok_and(|node| node.owns_inode));
        owner.or_else(|| self.by_inode.get(&self.inode_key(attrs)).copied())
    }

    fn index_inode(&mut self, id: NodeId, attrs: &Attrs) {
        if id == NodeId::ROOT {
            return;
        }
        self.with_inode_of(attrs).into_iter().for_each(|earlier| self.unindex_inode(earlier, attrs));
        match self.nodes.get_mut(&id).filter(|_| (attrs.device, attrs.inode) == (0, id.0)) {
            Some(node) => node.owns_inode = true,
            None => _ = self.by_inode.insert(self.inode_key(attrs), id),
        }
    }

    /// Makes sure that no later file is taken for this node because it has its inode number.
    fn unindex_inode(&mut self, id: NodeId, attrs: &Attrs) {
        if self.with_inode_of(attrs) == Some(id) && self.by_inode.remove(&self.inode_key(attrs)).is_none() {
            self.get_mut(id).into_iter().for_each(|node| node.owns_inode = false);
        }
    }

    /// Whether a file under a name that is new to us is this node. Inode numbers are reused, and
    /// taking a stranger for it would give the old name the stranger's bytes.
    fn takes_new_name(&self, id: NodeId, parent: NodeId, attrs: &Attrs, began: u64) -> bool {
        let Ok(node) = self.get(id) else { return false };
        let we_moved_it = self.was_moved(id, began);
        let is_held = self.open_state(id).is_some_and(|open| open.writer().or_else(|| open.pinned()).is_some());
        let is_proven = attrs.birth != 0 || attrs.mtime == node.attrs.mtime;
        if attrs.is_dir() {
            (we_moved_it || attrs.birth != 0) && self.ancestry(parent).all(|(ancestor, _)| ancestor != id)
        } else {
            we_moved_it || is_held || (is_proven && (attrs.is_hard_linked() || node.attrs.is_hard_linked()))
        }
    }

    /// Takes the result of a stat begun at `began`, unless we know something newer.
    pub fn observe(&mut self, id: NodeId, attrs: &Attrs, began: u64) {
        let Some(known) = self.nodes.get(&id).filter(|node| node.checked <= began).map(|node| node.attrs) else {
            return;
        };
        let (is_changed, is_open) = (self.source.version(&known) != self.source.version(attrs), self.is_open(id));
        if is_changed {
            self.outdate(id);
        }
        if known.inode != attrs.inode {
            self.unindex_inode(id, &known);
            self.index_inode(id, attrs);
        }
        let Some(node) = self.nodes.get_mut(&id) else { return };
        (node.attrs, node.checked, node.is_expired) = (*attrs, began, false);
        node.pages.note_stat(is_open, is_changed, known.size != attrs.size);
        if is_changed {
            node.changed = monotonic_ns();
        }
        if *attrs != (Attrs { atime: attrs.atime, ..known }) {
            self.save(id);
        }
    }

    /// The node's version is about to be replaced, or to lose its name, and so its blocks are the first to evict.
    fn outdate(&mut self, id: NodeId) {
        let Some(node) = self.nodes.get_mut(&id).filter(|node| node.attrs.kind() == Kind::RegularFile) else { return };
        let (attrs, was_read) = (node.attrs, std::mem::take(&mut node.may_be_cached));
        // An earlier mount may have cached one that is old enough.
        if (was_read || self.source.is_settled(&attrs, Duration::ZERO))
            && let Ok(path) = self.path(id)
        {
            match self.open.get_mut(&id).filter(|open| open.has_readers()) {
                Some(open) => _ = open.outdated.get_or_insert_with(|| Box::new((path.into(), attrs))),
                None => (self.demote)(&path, &attrs),
            }
        }
    }

    /// Records that the file has changed, or is about to, so that no earlier stat of it counts.
    pub fn expire(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get_mut(&id) {
            let now = monotonic_ns();
            (node.checked, node.changed, node.is_expired) = (now, now, true);
            node.pages.note_change();
        }
    }

    /// The same, for a change that the kernel knows nothing of.
    pub fn note_foreign_change(&mut self, id: NodeId) {
        self.expire(id);
        self.get_mut(id).into_iter().for_each(|node| node.pages.spoil());
    }

    /// Makes the next use ask the source, without supposing that the file has changed.
    pub fn doubt(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get_mut(&id) {
            (node.checked, node.is_expired) = (monotonic_ns(), true);
        }
    }

    /// Follows the removal or replacement, by us, of one of the node's names.
    pub fn lost_a_name(&mut self, id: NodeId) {
        let Ok(node) = self.get_mut(id) else { return };
        node.attrs.links = if node.attrs.is_dir() { 0 } else { node.attrs.links.saturating_sub(1) };
        let attrs = node.attrs;
        if attrs.links == 0 && !self.is_open(id) {
            self.unindex_inode(id, &attrs);
        }
        self.expire(id);
        self.save(id);
    }

    pub fn is_open(&self, id: NodeId) -> bool {
        self.open.contains_key(&id)
    }

    pub fn is_dirty(&self, id: NodeId) -> bool {
        self.open_state(id).is_some_and(OpenState::is_dirty)
    }

    pub fn open_state(&self, id: NodeId) -> Option<&OpenState> {
        self.open.get(&id)
    }

    pub fn open_state_mut(&mut self, id: NodeId) -> Option<&mut OpenState> {
        self.open.get_mut(&id)
    }

    pub fn open_states(&self) -> impl Iterator<Item = (NodeId, &OpenState)> {
        self.open.iter().map(|(id, open)| (*id, open))
    }

    pub fn note_opened(&mut self, handle: &FileHandle, cached_as: Option<Arc<Path>>) {
        // The kernel may forget a node before we have handled its last release.
        self.add_dependent(handle.node);
        let cached_as = cached_as.zip(self.get(handle.node).ok().map(|node| node.attrs));
        let open = self.open.entry(handle.node).or_default();
        open.add(handle);
        open.cached_as = cached_as.or(open.cached_as.take());
    }

    /// Notes that the kernel has finished opening a handle, given the `settled_version` of that.
    pub fn note_use(&mut self, id: NodeId, settled_version: Option<u64>) {
        let unchanged = self.get_mut(id).into_iter().filter(|node| settled_version == Some(node.changed));
        unchanged.for_each(|node| node.pages.note_reopened());
    }

    /// Gives what the node had while it was open, if that was its last handle.
    pub fn note_closed(&mut self, handle: &FileHandle) -> Option<OpenState> {
        self.note_use(handle.node, handle.settled_version);
        if handle.has_written() {
            self.expire(handle.node);
        }
        let closed = self.open.get_mut(&handle.node)?.remove(handle).then(|| self.open.remove(&handle.node)).flatten();
        if let Some((path, attrs)) = closed.as_ref().and_then(|open| open.outdated.as_deref()) {
            (self.demote)(path, attrs);
        }
        self.remove_dependent(handle.node);
        closed
    }

    pub fn count_lookup(&mut self, id: NodeId) {
        self.change_lookups(id, |lookups| lookups.saturating_add(1));
    }

    pub fn forget(&mut self, id: NodeId, forgotten: u64) {
        self.change_lookups(id, |lookups| lookups.saturating_sub(forgotten));
        self.remove_if_unreferenced(id);
    }

    fn add_dependent(&mut self, id: NodeId) {
        self.get_mut(id).into_iter().for_each(|node| node.dependents += 1);
    }

    fn remove_dependent(&mut self, id: NodeId) {
        self.get_mut(id).into_iter().for_each(|node| node.dependents = node.dependents.saturating_sub(1));
        self.remove_if_unreferenced(id);
    }

    /// And then the directories that only it kept.
    fn remove_if_unreferenced(&mut self, id: NodeId) {
        let (mut next, mut later) = (Some(id), Vec::new());
        while let Some(id) = next.take().or_else(|| later.pop()) {
            let is_referenced = self.get(id).is_ok_and(|node| node.lookups > 0 || node.dependents > 0);
            let Some(node) = (id != NodeId::ROOT && !is_referenced).then(|| self.nodes.remove(&id)).flatten() else {
                continue;
            };
            self.unsave(id);
            self.unindex_inode(id, &node.attrs);
            for link in node.link.into_iter().chain(self.more_links.remove(&id).unwrap_or_default()) {
                self.unindex_name(id, link.parent, &link.name);
                let parent = self.get_mut(link.parent).into_iter();
                parent.for_each(|parent| parent.dependents = parent.dependents.saturating_sub(1));
                later.push(link.parent);
            }
        }
        if self.nodes.capacity() > 8 * self.nodes.len().max(1024) {
            self.nodes.shrink_to_fit();
            self.children.shrink_to_fit();
            self.by_inode.shrink_to_fit();
        }
    }
}
