//! The tree of nodes: which files of the source the kernel knows, and by which names.
//!
//! A node lives while the kernel refers to it or to something below it, or has it open. Nothing here does I/O. Only a
//! name that comes or goes needs the tree to itself: all else takes `&self`, and locks one node at a time.

mod links;
mod stored;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use super::node::{FileId, Link, Node, NodeState, SharedState};
use crate::clock::monotonic_ns;
use crate::fs::table::Table;
use crate::fs::{NodeId, Result, ids};
use crate::source::{Attrs, Errno, Kind, Source};

/// Hears of a version that the source no longer has under a path. It must not wait.
pub type Demote = Box<dyn Fn(&Path, &Attrs) + Send + Sync>;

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
    last_serial: u32,
}

impl Nodes {
    pub fn state(&self, id: NodeId) -> Result<&SharedState> {
        Ok(&self.nodes.get(&id).ok_or(Errno::STALE)?.state)
    }

    pub fn get(&self, id: NodeId) -> Result<MutexGuard<'_, NodeState>> {
        Ok(self.state(id)?.lock())
    }

    pub fn attrs(&self, id: NodeId) -> Result<Attrs> {
        Ok(self.get(id)?.attrs)
    }

    pub fn expire(&self, id: NodeId) {
        if let Ok(mut state) = self.get(id) {
            state.expire();
        }
    }

    pub fn file_id(&self, node: NodeId) -> Result<FileId> {
        Ok(FileId { node, serial: self.get(node)?.serial })
    }

    pub fn stands_for(&self, id: NodeId, found: &Attrs) -> bool {
        self.attrs(id).is_ok_and(|known| is_same_node(&self.source, &known, found))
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
        if let Some(renumbered) = self.observe(id, attrs, began) {
            self.reindex_inode(id, &renumbered);
        }
        id
    }

    /// The same, if the name still leads to the node that we have under it.
    pub fn found_again(&self, parent: NodeId, name: &OsStr, attrs: &Attrs, began: u64) -> Option<NodeId> {
        let id = self.child(parent, name)?;
        let known = self.attrs(id).ok()?;
        if !has_same_number(&known, attrs) || !is_same_node(&self.source, &known, attrs) {
            return None;
        }
        self.count_lookup(id);
        let _same_number = self.observe(id, attrs, began);
        Some(id)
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

    /// The id that a lookup would give a listed name, as far as the listing tells. `attrs` need only kind and number.
    pub fn likely_id(&self, parent: NodeId, name: &OsStr, attrs: &Attrs, path_hash: impl FnOnce() -> u64) -> NodeId {
        let is_current = |id: &NodeId| {
            let has_its_number = self.attrs(*id).is_ok_and(|known| known.inode == attrs.inode);
            has_its_number || !self.source.filesystem(attrs).has_stable_inodes
        };
        match self.child(parent, name).filter(is_current) {
            Some(known) => known,
            None => ids::candidates(&self.source, path_hash, attrs).next().expect("there is no end to them"),
        }
    }

    /// A node without a name or a reference yet.
    fn insert(&mut self, id: NodeId, attrs: &Attrs, checked: u64) {
        self.last_serial = self.last_serial.wrapping_add(1);
        let state = NodeState::new(attrs, checked, self.last_serial, self.image_of(attrs));
        let node = Node { link: None, children: 0, owns_inode: false, state: Arc::new(Mutex::new(state)) };
        self.nodes.insert(id, Box::new(node));
        self.index_inode(id, attrs);
    }

    fn image_of(&self, attrs: &Attrs) -> u32 {
        let identity = self.source.image_identity(attrs);
        (identity ^ (identity >> 32)) as u32
    }

    fn inode_key(&self, attrs: &Attrs) -> u64 {
        self.hasher.hash_one((attrs.device, attrs.inode))
    }

    pub fn with_inode_of(&self, attrs: &Attrs) -> Option<NodeId> {
        let id = NodeId(attrs.inode);
        if attrs.device == 0 && self.nodes.get(&id).is_some_and(|node| node.owns_inode) {
            return Some(id);
        }
        self.by_inode.get(&self.inode_key(attrs)).copied()
    }

    fn index_inode(&mut self, id: NodeId, attrs: &Attrs) {
        if id == NodeId::ROOT {
            return;
        }
        if let Some(earlier) = self.with_inode_of(attrs) {
            self.unindex_inode(earlier, attrs);
        }
        let is_own_number = attrs.device == 0 && attrs.inode == id.0;
        if is_own_number && let Some(node) = self.nodes.get_mut(&id) {
            node.owns_inode = true;
        } else {
            self.by_inode.insert(self.inode_key(attrs), id);
        }
    }

    /// Makes sure that no later file is taken for this node because it has its inode number.
    fn unindex_inode(&mut self, id: NodeId, attrs: &Attrs) {
        if self.with_inode_of(attrs) != Some(id) {
            return;
        }
        let was_in_map = self.by_inode.remove(&self.inode_key(attrs)).is_some();
        if !was_in_map && let Some(node) = self.nodes.get_mut(&id) {
            node.owns_inode = false;
        }
    }

    /// For a node whose inode number has changed from that in `before`.
    pub fn reindex_inode(&mut self, id: NodeId, before: &Attrs) {
        self.unindex_inode(id, before);
        if let Ok(attrs) = self.attrs(id) {
            self.index_inode(id, &attrs);
        }
    }

    /// Whether a file under a name that is new to us is this node. Inode numbers are reused, and
    /// taking a stranger for it would give the old name the stranger's bytes.
    fn takes_new_name(&self, id: NodeId, parent: NodeId, attrs: &Attrs, began: u64) -> bool {
        let we_moved_it = self.was_moved(id, began);
        if attrs.is_dir() {
            return (we_moved_it || attrs.birth != 0) && self.ancestry(parent).all(|(ancestor, _)| ancestor != id);
        }
        let Ok(state) = self.get(id) else { return false };
        let is_held = state.writer().is_some() || state.pinned().is_some();
        let is_proven = attrs.birth != 0 || attrs.mtime == state.attrs.mtime;
        we_moved_it || is_held || (is_proven && (attrs.is_hard_linked() || state.attrs.is_hard_linked()))
    }

    /// Takes the result of a stat begun at `began`, unless we know something newer. If the inode number has changed,
    /// gives the earlier attributes, for [`Self::reindex_inode`].
    #[must_use]
    pub fn observe(&self, id: NodeId, attrs: &Attrs, began: u64) -> Option<Attrs> {
        let image = self.image_of(attrs);
        let mut state = self.get(id).ok().filter(|state| state.checked <= began)?;
        let known = state.attrs;
        let is_changed = self.source.version(&known) != self.source.version(attrs) || state.image != image;
        if is_changed {
            self.outdate(id, &mut state);
            state.changed = monotonic_ns();
        }
        state.attrs = *attrs;
        state.image = image;
        state.checked = began;
        state.is_expired = false;
        // The kernel keeps a link's target in a page, which no open would ever drop.
        let is_in_use = state.is_open() || attrs.kind() == Kind::Symlink;
        state.pages.note_stat(is_in_use, is_changed, known.size, attrs.size);
        state.acl.note_stat(is_changed);
        if *attrs != (Attrs { atime: attrs.atime, ..known }) {
            self.save_state(id, &state);
        }
        (!has_same_number(&known, attrs)).then_some(known)
    }

    /// The node's version is about to be replaced, or to lose its name, and so its blocks are the first to evict.
    fn outdate(&self, id: NodeId, state: &mut NodeState) {
        let attrs = state.attrs;
        let was_read = std::mem::take(&mut state.may_be_cached);
        // An earlier mount may have cached one that is old enough.
        let may_be_cached = was_read || self.source.is_settled(&attrs, Duration::ZERO);
        if attrs.kind() != Kind::RegularFile || !may_be_cached {
            return;
        }
        let Ok(path) = self.path(id) else { return };
        match state.open.as_mut().filter(|open| open.has_readers()) {
            Some(open) => _ = open.outdated.get_or_insert_with(|| (path.into(), attrs)),
            None => (self.demote)(&path, &attrs),
        }
    }

    /// Follows the removal or replacement, by us, of one of the node's names.
    pub fn lost_a_name(&mut self, id: NodeId) {
        let Ok(mut state) = self.get(id) else { return };
        state.attrs.links = if state.attrs.is_dir() { 0 } else { state.attrs.links.saturating_sub(1) };
        state.expire();
        self.save_state(id, &state);
        let attrs = state.attrs;
        let is_gone = attrs.links == 0 && !state.is_open();
        drop(state);
        if is_gone {
            self.unindex_inode(id, &attrs);
        }
    }

    pub fn count_lookup(&self, id: NodeId) {
        self.change_lookups(id, |lookups| lookups.saturating_add(1));
    }

    /// True if the kernel no longer knows the node.
    pub fn forget(&mut self, id: NodeId, forgotten: u64) -> bool {
        let left = self.change_lookups(id, |lookups| lookups.saturating_sub(forgotten));
        self.remove_if_unreferenced(id);
        left == 0
    }

    fn add_child(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.children += 1;
        }
    }

    fn remove_child(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.children = node.children.saturating_sub(1);
        }
    }

    fn is_referenced(node: &Node) -> bool {
        let state = node.state.lock();
        // The kernel may forget a node before we have handled its last release.
        node.children > 0 || state.lookups > 0 || state.is_open()
    }

    /// And then the directories that only it kept.
    pub fn remove_if_unreferenced(&mut self, id: NodeId) {
        let mut candidates = vec![id];
        while let Some(id) = candidates.pop() {
            if id == NodeId::ROOT || self.nodes.get(&id).is_none_or(|node| Self::is_referenced(node)) {
                continue;
            }
            let Some(node) = self.nodes.remove(&id) else { continue };
            self.unsave(id);
            let attrs = node.state.lock().attrs;
            self.unindex_inode(id, &attrs);
            for link in node.link.into_iter().chain(self.more_links.remove(&id).unwrap_or_default()) {
                self.unindex_name(id, link.parent, &link.name);
                self.remove_child(link.parent);
                candidates.push(link.parent);
            }
        }
        if self.nodes.capacity() > 8 * self.nodes.len().max(1024) {
            self.nodes.shrink_to_fit();
            self.children.shrink_to_fit();
            self.by_inode.shrink_to_fit();
        }
    }
}

fn has_same_number(known: &Attrs, found: &Attrs) -> bool {
    (known.device, known.inode) == (found.device, found.inode)
}

/// Whether what was found under a node's path is that node. A directory stays one node when a filesystem is mounted on
/// it, as an automounter does under whoever has just opened it.
pub fn is_same_node(source: &Source, known: &Attrs, found: &Attrs) -> bool {
    let is_mounted_over = known.is_dir() && found.is_dir() && known.device != found.device;
    is_mounted_over || source.is_same_file(known, found)
}
