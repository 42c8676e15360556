//! The names of nodes, and the paths that they make.

use std::ffi::OsStr;
use std::hash::BuildHasher;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Link, Node, Nodes};
use crate::clock::monotonic_ns;
use crate::fs::{NodeId, Result};
use crate::source::Errno;

impl Nodes {
    /// The newest first.
    pub fn links(&self, id: NodeId) -> impl Iterator<Item = &Link> {
        let newest = self.nodes.get(&id).and_then(|node| node.link.as_ref());
        newest.into_iter().chain(self.more_links.get(&id).into_iter().flatten().rev())
    }

    pub fn child(&self, parent: NodeId, name: &OsStr) -> Option<NodeId> {
        let id = *self.children.get(&parent)?.get(&self.hasher.hash_one(name))?;
        self.links(id).any(|link| link.is(parent, name)).then_some(id)
    }

    pub fn children(&self, parent: NodeId) -> Vec<(Box<OsStr>, NodeId)> {
        let named = |(hash, id): (&u64, &NodeId)| {
            let link =
                self.links(*id).find(|link| link.parent == parent && self.hasher.hash_one(&*link.name) == *hash)?;
            Some((link.name.clone(), *id))
        };
        self.children.get(&parent).into_iter().flatten().filter_map(named).collect()
    }

    pub fn find(&self, path: &Path) -> Option<NodeId> {
        path.iter().try_fold(NodeId::ROOT, |parent, name| self.child(parent, name))
    }

    /// The node, then the directories above it.
    pub fn ancestry(&self, id: NodeId) -> impl Iterator<Item = (NodeId, &Node)> {
        let with_node = |id: NodeId| Some((id, self.nodes.get(&id)?.as_ref()));
        let ancestry = std::iter::successors(with_node(id), move |(_, node)| with_node(node.link.as_ref()?.parent));
        // Only a damaged table has a cycle.
        ancestry.take(self.nodes.len())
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

    /// Whether the mode bits let others search every directory above the node.
    pub fn is_reachable(&self, id: NodeId) -> bool {
        self.ancestry(id).skip(1).all(|(_, above)| above.state.lock().attrs.others_may_search())
    }

    /// The node, then the directories above each of its names.
    fn lineage(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        let above = self.links(id).flat_map(|link| self.ancestry(link.parent)).map(|(ancestor, _)| ancestor);
        std::iter::once(id).chain(above)
    }

    pub fn is_at_or_below(&self, id: NodeId, any_of: &[NodeId]) -> bool {
        self.lineage(id).any(|each| any_of.contains(&each))
    }

    /// Whether we have changed a path of the node, even if we have changed it back.
    pub fn has_path_moved(&self, id: NodeId, since: u64) -> bool {
        self.lineage(id).flat_map(|each| self.links(each)).any(|link| link.given > since)
    }

    pub(super) fn note_given(&mut self, id: NodeId, parent: NodeId, name: &OsStr) {
        let newest = self.nodes.get_mut(&id).and_then(|node| node.link.as_mut());
        if let Some(link) = newest.filter(|link| link.is(parent, name)) {
            link.given = monotonic_ns();
        }
    }

    pub(super) fn was_given(&self, parent: NodeId, name: &OsStr, since: u64) -> bool {
        let mut links = self.child(parent, name).into_iter().flat_map(|id| self.links(id));
        links.any(|link| link.is(parent, name) && link.given > since)
    }

    /// Whether we may have renamed or unlinked the node.
    pub(super) fn was_moved(&self, id: NodeId, since: u64) -> bool {
        let has_expired = self.get(id).is_ok_and(|state| state.is_expired && state.checked > since);
        has_expired || self.links(id).any(|link| link.given > since)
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
    pub(super) fn attach(&mut self, id: NodeId, parent: NodeId, name: &OsStr, most: usize) {
        // So that the parent outlives the loss of its last name.
        self.add_child(parent);
        self.detach(parent, name);
        if self.nodes.contains_key(&parent) {
            self.push_link(id, parent, name);
        }
        self.remove_child(parent);
        self.remove_if_unreferenced(parent);
        while let Some(oldest) = self.more_links.get(&id).filter(|more| more.len() >= most).map(|more| more[0].clone())
        {
            self.unlink(id, oldest.parent, &oldest.name);
        }
        self.save(id);
    }

    pub(super) fn push_link(&mut self, id: NodeId, parent: NodeId, name: &OsStr) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        if let Some(older) = node.link.replace(Link { parent, name: name.into(), given: 0 }) {
            self.more_links.entry(id).or_default().push(older);
        }
        self.children.entry(parent).or_default().insert(self.hasher.hash_one(name), id);
        self.add_child(parent);
    }

    /// Forgets what a name led to.
    pub fn detach(&mut self, parent: NodeId, name: &OsStr) {
        if let Some(id) = self.child(parent, name) {
            if let Ok(mut state) = self.get(id)
                && !state.attrs.is_hard_linked()
            {
                self.outdate(id, &mut state);
            }
            self.unlink(id, parent, name);
            self.save(id);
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
        self.remove_child(parent);
        self.remove_if_unreferenced(parent);
    }

    pub(super) fn unindex_name(&mut self, id: NodeId, parent: NodeId, name: &OsStr) {
        let (Some(children), hash) = (self.children.get_mut(&parent), self.hasher.hash_one(name)) else { return };
        if children.get(&hash) == Some(&id) {
            children.remove(&hash);
        }
        if children.is_empty() {
            self.children.remove(&parent);
        } else if children.capacity() > 8 * children.len().max(16) {
            children.shrink_to_fit();
        }
    }
}
