//! The table of nodes: which names lead to which node, and which files of the source are the same.
//!
//! A node lives while the kernel refers to it or to something below it. Nothing here does I/O.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Result;
use super::node::{Link, Node, NodeId, OpenState, Pages};
use crate::clock::monotonic_ns;
use crate::source::{Attrs, Errno, Source};

pub struct Nodes {
    source: Arc<Source>,
    immutable: bool,
    nodes: HashMap<NodeId, Box<Node>>,
    /// These two are keyed by a hash, to keep them small. A collision only costs a file its old id.
    by_name: HashMap<u64, NodeId>,
    by_inode: HashMap<u64, NodeId>,
    hasher: RandomState,
    /// The names of hard-linked nodes besides `Node::link`, oldest first.
    more_links: HashMap<NodeId, Vec<Link>>,
    pub open: HashMap<NodeId, OpenState>,
    /// What we are renaming or removing, while the table and the source may disagree about it.
    pub moving: Vec<NodeId>,
    last_id: u64,
}

impl Nodes {
    pub fn new(source: Arc<Source>, immutable: bool, root: Attrs, began: u64) -> Self {
        let nodes = HashMap::from([(NodeId::ROOT, Box::new(Node::new(root, began)))]);
        let (by_name, by_inode, hasher, more_links, open, moving) = Default::default();
        Self { source, immutable, nodes, by_name, by_inode, hasher, more_links, open, moving, last_id: NodeId::ROOT.0 }
    }

    pub fn get(&self, id: NodeId) -> Result<&Node> {
        self.nodes.get(&id).map(AsRef::as_ref).filter(|node| !node.is_gone).ok_or(Errno::STALE)
    }

    pub fn get_mut(&mut self, id: NodeId) -> Result<&mut Node> {
        self.nodes.get_mut(&id).map(AsMut::as_mut).filter(|node| !node.is_gone).ok_or(Errno::STALE)
    }

    pub fn is_open(&self, id: NodeId) -> bool {
        self.open.contains_key(&id)
    }

    /// The newest first.
    pub fn links(&self, id: NodeId) -> impl Iterator<Item = &Link> {
        let newest = self.nodes.get(&id).and_then(|node| node.link.as_ref());
        newest.into_iter().chain(self.more_links.get(&id).into_iter().flatten().rev())
    }

    pub fn child(&self, parent: NodeId, name: &OsStr) -> Option<NodeId> {
        let id = *self.by_name.get(&self.hasher.hash_one((parent, name)))?;
        self.links(id).any(|link| link.is(parent, name)).then_some(id)
    }

    pub fn find(&self, path: &Path) -> Option<NodeId> {
        path.iter().try_fold(NodeId::ROOT, |parent, name| self.child(parent, name))
    }

    /// The node, then the directories above it.
    fn ancestry(&self, id: NodeId) -> impl Iterator<Item = (NodeId, &Node)> {
        let with_node = |id: NodeId| Some((id, self.nodes.get(&id)?.as_ref()));
        std::iter::successors(with_node(id), move |(_, node)| with_node(node.link.as_ref()?.parent))
    }

    pub fn path(&self, id: NodeId) -> Result<PathBuf> {
        let mut names = Vec::with_capacity(8);
        for (id, node) in self.ancestry(id) {
            match &node.link {
                Some(link) => names.push(&*link.name),
                None if id == NodeId::ROOT => return Ok(names.into_iter().rev().collect()),
                None => break,
            }
        }
        Err(Errno::STALE)
    }

    /// Every path that we know the node by, the newest first.
    pub fn paths(&self, id: NodeId) -> Vec<Arc<Path>> {
        let older = self.links(id).skip(1).filter_map(|link| Some(self.path(link.parent).ok()?.join(&*link.name)));
        self.path(id).into_iter().chain(older).map(Arc::from).collect()
    }

    /// The node, then the directories above each of its names.
    fn lineage(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        let above = self.links(id).flat_map(|link| self.ancestry(link.parent)).map(|(ancestor, _)| ancestor);
        std::iter::once(id).chain(above)
    }

    pub fn is_path_moving(&self, id: NodeId) -> bool {
        self.lineage(id).any(|each| self.moving.contains(&each))
    }

    /// Whether we have changed a path of the node, even if we have changed it back.
    pub fn has_path_moved(&self, id: NodeId, since: u64) -> bool {
        self.lineage(id).flat_map(|each| self.links(each)).any(|link| link.given > since)
    }

    /// Whether the mode bits, from the root down, let others read the file.
    pub fn is_public(&self, id: NodeId) -> bool {
        self.ancestry(id)
            .all(|(each, node)| if each == id { node.attrs.others_may_read() } else { node.attrs.others_may_search() })
    }

    /// Every name at or below `top`, by parent.
    pub fn names_below(&self, top: NodeId) -> HashMap<NodeId, Vec<(Box<OsStr>, NodeId)>> {
        let mut names: HashMap<NodeId, Vec<_>> = HashMap::from([(top, Vec::new())]);
        let is_below = |id: NodeId| self.ancestry(id).any(|(ancestor, _)| ancestor == top);
        for (&id, node) in &self.nodes {
            for link in self.links(id).filter(|link| is_below(link.parent)) {
                names.entry(link.parent).or_default().push((link.name.clone(), id));
                if node.attrs.is_dir() {
                    names.entry(id).or_default();
                }
            }
        }
        names
    }

    pub fn is_same_file(&self, known: &Attrs, found: &Attrs) -> bool {
        if !self.immutable {
            return self.source.is_same_file(known, found);
        }
        known.kind() == found.kind() && (found.is_dir() || self.source.version(known) == self.source.version(found))
    }

    /// Records that a stat, begun at `began`, found `attrs` under a name, and counts one lookup.
    pub fn found(&mut self, parent: NodeId, name: &OsStr, attrs: &Attrs, began: u64) -> NodeId {
        let is_it = |id: &NodeId| self.get(*id).is_ok_and(|node| self.is_same_file(&node.attrs, attrs));
        let is_overtaken = self.was_given(parent, name, began);
        let id = if let Some(id) = self.child(parent, name).filter(is_it) {
            id
        } else if let Some(id) = self.inode_key(attrs).and_then(|key| self.by_inode.get(&key).copied()).filter(is_it)
            && self.takes_new_name(id, parent, attrs, began)
        {
            // If we have renamed or unlinked it since, this is the name that it had.
            if !is_overtaken && (attrs.is_hard_linked() || !self.was_moved(id, began)) {
                self.attach(id, parent, name, if attrs.is_hard_linked() { attrs.links as usize } else { 1 });
            }
            id
        } else {
            let id = self.add(attrs, began);
            if !is_overtaken {
                self.attach(id, parent, name, 1);
            }
            id
        };
        self.retain(id);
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

    /// Follows a hard link of ours, and counts one lookup.
    pub fn linked(&mut self, id: NodeId, parent: NodeId, name: &OsStr) {
        self.attach(id, parent, name, usize::MAX);
        self.note_given(id, parent, name);
        self.retain(id);
    }

    fn note_given(&mut self, id: NodeId, parent: NodeId, name: &OsStr) {
        if let Some(link) =
            self.nodes.get_mut(&id).and_then(|node| node.link.as_mut()).filter(|link| link.is(parent, name))
        {
            link.given = monotonic_ns();
        }
    }

    fn was_given(&self, parent: NodeId, name: &OsStr, since: u64) -> bool {
        let mut links = self.child(parent, name).into_iter().flat_map(|id| self.links(id));
        links.any(|link| link.is(parent, name) && link.given > since)
    }

    /// Whether we may have renamed or unlinked the node.
    fn was_moved(&self, id: NodeId, since: u64) -> bool {
        self.get(id).is_ok_and(|node| node.is_expired && node.checked > since)
            || self.links(id).any(|link| link.given > since)
    }

    /// A node without a name or a reference yet.
    pub fn add(&mut self, attrs: &Attrs, began: u64) -> NodeId {
        self.last_id += 1;
        let id = NodeId(self.last_id);
        self.nodes.insert(id, Box::new(Node::new(*attrs, began)));
        self.by_inode.extend(self.inode_key(attrs).map(|key| (key, id)));
        id
    }

    fn inode_key(&self, attrs: &Attrs) -> Option<u64> {
        (!self.immutable || attrs.is_hard_linked()).then(|| self.hasher.hash_one((attrs.device, attrs.inode)))
    }

    /// Whether a file under a name that is new to us is this node. Inode numbers are reused, and
    /// taking a stranger for it would give the old name the stranger's bytes.
    fn takes_new_name(&self, id: NodeId, parent: NodeId, attrs: &Attrs, began: u64) -> bool {
        let Ok(node) = self.get(id) else { return false };
        let we_moved_it = self.was_moved(id, began);
        let is_held = self.open.get(&id).is_some_and(|open| open.pinned.is_some() || !open.writers.is_empty());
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
        let is_changed = self.source.version(&known) != self.source.version(attrs);
        if known.inode != attrs.inode {
            self.unindex_inode(id, &known);
            self.by_inode.extend(self.inode_key(attrs).map(|key| (key, id)));
        }
        let is_open = self.is_open(id);
        let Some(node) = self.nodes.get_mut(&id) else { return };
        (node.attrs, node.checked, node.is_expired) = (*attrs, began, false);
        node.is_resized |= is_open && known.size != attrs.size;
        if is_changed {
            node.changed = monotonic_ns();
        }
        if is_changed || node.pages == Pages::Young {
            node.pages = if is_open { Pages::Stale } else { Pages::Unknown };
        }
    }

    /// Records that the file has changed, or is about to, so that no earlier stat of it counts.
    pub fn expire(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get_mut(&id) {
            let now = monotonic_ns();
            (node.checked, node.changed, node.is_expired) = (now, now, true);
            if node.pages == Pages::Current {
                node.pages = Pages::Unknown;
            }
        }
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
    }

    /// Follows a rename of ours.
    pub fn move_to(&mut self, id: NodeId, parent: NodeId, name: &OsStr) {
        // With renames behind our back, the table can be so far off that this would make a cycle.
        if self.ancestry(parent).all(|(ancestor, _)| ancestor != id) {
            let is_dir = self.get(id).is_ok_and(|node| node.attrs.is_dir());
            self.attach(id, parent, name, if is_dir { 1 } else { usize::MAX });
            self.note_given(id, parent, name);
        }
        self.expire(id);
    }

    /// Gives the node a name, taking it from whichever had it. Only the `most` newest names are kept.
    fn attach(&mut self, id: NodeId, parent: NodeId, name: &OsStr, most: usize) {
        self.retain(parent);
        self.detach(parent, name);
        let Some(node) = self.nodes.get_mut(&id) else { return self.release(parent, 1) };
        if let Some(older) = node.link.replace(Link { parent, name: name.into(), given: 0 }) {
            self.more_links.entry(id).or_default().push(older);
        }
        self.by_name.insert(self.hasher.hash_one((parent, name)), id);
        while let Some(oldest) = self.more_links.get(&id).filter(|more| more.len() >= most).map(|more| more[0].clone())
        {
            self.unlink(id, oldest.parent, &oldest.name);
        }
    }

    /// Forgets what a name led to.
    pub fn detach(&mut self, parent: NodeId, name: &OsStr) {
        if let Some(id) = self.child(parent, name) {
            self.unlink(id, parent, name);
        }
    }

    fn unlink(&mut self, id: NodeId, parent: NodeId, name: &OsStr) {
        let mut more = self.more_links.remove(&id).unwrap_or_default();
        match self.nodes.get_mut(&id) {
            Some(node) if node.link.as_ref().is_some_and(|link| link.is(parent, name)) => node.link = more.pop(),
            _ => more.retain(|link| !link.is(parent, name)),
        }
        if !more.is_empty() {
            self.more_links.insert(id, more);
        }
        self.unindex_name(id, parent, name);
        self.release(parent, 1);
    }

    fn unindex_name(&mut self, id: NodeId, parent: NodeId, name: &OsStr) {
        let key = self.hasher.hash_one((parent, name));
        if self.by_name.get(&key) == Some(&id) {
            self.by_name.remove(&key);
        }
    }

    /// Makes sure that no later file is taken for this node because it has its inode number.
    fn unindex_inode(&mut self, id: NodeId, attrs: &Attrs) {
        if let Some(key) = self.inode_key(attrs).filter(|key| self.by_inode.get(key) == Some(&id)) {
            self.by_inode.remove(&key);
        }
    }

    pub fn retain(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.references += 1;
        }
    }

    /// Gives references back, and removes the nodes that are left without any.
    pub fn release(&mut self, id: NodeId, count: u64) {
        let (mut next, mut later) = (Some((id, count)), Vec::new());
        while let Some((id, count)) = next.take().or_else(|| later.pop()) {
            let Some(node) = self.nodes.get_mut(&id).filter(|_| id != NodeId::ROOT) else { continue };
            node.references = node.references.saturating_sub(count);
            if node.references == 0
                && let Some(node) = self.nodes.remove(&id)
            {
                self.unindex_inode(id, &node.attrs);
                for link in node.link.into_iter().chain(self.more_links.remove(&id).unwrap_or_default()) {
                    self.unindex_name(id, link.parent, &link.name);
                    later.push((link.parent, 1));
                }
            }
        }
        if self.nodes.capacity() > 8 * self.nodes.len().max(1024) {
            self.nodes.shrink_to_fit();
            self.by_name.shrink_to_fit();
            self.by_inode.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DIR: u32 = libc::S_IFDIR;
    const FILE: u32 = libc::S_IFREG;

    fn table() -> Nodes {
        let source = Source::open(Path::new("/dev")).unwrap();
        Nodes::new(Arc::new(source), false, Attrs { mode: DIR, ..Attrs::default() }, 0)
    }

    fn find(nodes: &mut Nodes, parent: NodeId, name: &str, mode: u32, inode: u64, links: u32) -> NodeId {
        nodes.found(parent, name.as_ref(), &Attrs { mode, inode, links, birth: 1, ..Attrs::default() }, monotonic_ns())
    }

    #[test]
    fn nothing_is_left_once_the_kernel_has_forgotten_everything() {
        let mut nodes = table();
        let dir = find(&mut nodes, NodeId::ROOT, "dir", DIR, 2, 2);
        let file = find(&mut nodes, dir, "a", FILE, 3, 2);
        assert_eq!(find(&mut nodes, NodeId::ROOT, "b", FILE, 3, 2), file);
        nodes.release(dir, 1);
        assert_eq!(nodes.paths(file), [Path::new("b").into(), Path::new("dir/a").into()]);
        nodes.release(file, 2);
        assert_eq!(
            (nodes.nodes.len(), nodes.by_name.len(), nodes.by_inode.len(), nodes.more_links.len()),
            (1, 0, 0, 0)
        );
    }

    #[test]
    fn reused_inode_number_under_another_name_is_another_node() {
        let mut nodes = table();
        assert_ne!(
            find(&mut nodes, NodeId::ROOT, "old", FILE, 3, 1),
            find(&mut nodes, NodeId::ROOT, "new", FILE, 3, 1)
        );
    }

    #[test]
    fn link_made_anew_with_its_old_inode_number_is_another_node() {
        let mut nodes = table();
        let [old, new] = [1, 2].map(|seconds| {
            let mtime = crate::source::Timestamp { seconds, nanoseconds: 0 };
            let attrs = Attrs { mode: libc::S_IFLNK, inode: 3, links: 1, mtime, ..Attrs::default() };
            nodes.found(NodeId::ROOT, "latest".as_ref(), &attrs, monotonic_ns())
        });
        assert_ne!(old, new);
    }

    #[test]
    fn stat_begun_before_we_gave_a_name_does_not_take_it_away() {
        let attrs = |inode| Attrs { mode: FILE, inode, links: 1, birth: 1, ..Attrs::default() };
        let (root, old, new) = (NodeId::ROOT, OsStr::new("old"), OsStr::new("new"));
        for change in ["rename", "link", "create"] {
            for late_answer in [(new, None), (old, Some(3)), (new, Some(4))] {
                let mut nodes = table();
                let (mut file, began) = (find(&mut nodes, root, "old", FILE, 3, 1), monotonic_ns());
                nodes.detach(root, old);
                match change {
                    "rename" => nodes.move_to(file, root, new),
                    "link" => nodes.linked(file, root, new),
                    _ => file = nodes.made(root, new, &attrs(5), monotonic_ns()),
                }
                let known = nodes.get(file).unwrap().attrs;
                nodes.observe(file, &known, monotonic_ns());
                match late_answer {
                    (name, Some(inode)) => _ = nodes.found(root, name, &attrs(inode), began),
                    (name, None) => nodes.missed(root, name, began),
                }
                assert_eq!(nodes.paths(file), [Path::new("new").into()], "{change}, then {late_answer:?}");
            }
        }
    }

    #[test]
    fn directory_moved_below_its_child_makes_no_cycle() {
        let mut nodes = table();
        let outer = find(&mut nodes, NodeId::ROOT, "outer", DIR, 2, 2);
        let inner = find(&mut nodes, outer, "inner", DIR, 3, 2);
        let moved = find(&mut nodes, inner, "outer", DIR, 2, 2);
        assert_eq!(nodes.path(moved).unwrap(), Path::new("outer/inner/outer"));
    }
}
