//! Getting from a node to its file in the source.
//!
//! We hold no descriptor per node, so we go by path, and check that the path still leads to the same
//! file. Where it does not, the answer is ESTALE, on which the kernel looks the path up anew, once.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::OFlags;

use super::nodes::Nodes;
use super::{Caller, Fs, NodeId, Result};
use crate::clock::monotonic_ns;
use crate::source::{Attrs, Errno, SourceDir, SourceFile, User};

/// How long an operation whose path fails waits for a move of ours that may be the reason.
const MOVE_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Look,
    Change,
}

impl Fs {
    /// Runs a rename or removal of these nodes: the call to the source, and what the table makes of it.
    pub(super) fn while_moving<T>(&self, moved: &[NodeId], change: impl FnOnce() -> T) -> T {
        self.nodes.lock().moving.extend(moved);
        let result = change();
        let moving = &mut self.nodes.lock().moving;
        for node in moved {
            moving.iter().position(|each| each == node).map(|index| moving.swap_remove(index));
        }
        self.move_ended.notify_all();
        result
    }

    /// Calls `attempt` with each path of the node until one leads to it.
    pub(super) fn by_path<T>(
        &self,
        node: NodeId,
        attempt: impl Fn(&Arc<Path>) -> Result<(T, Attrs)>,
    ) -> Result<(T, Attrs)> {
        loop {
            let began = monotonic_ns();
            let (known, paths) = {
                let nodes = self.nodes.lock();
                (nodes.get(node)?.attrs, nodes.paths(node))
            };
            let mut is_refused = false;
            for path in &paths {
                match attempt(path) {
                    Ok((value, found)) if node == NodeId::ROOT || self.nodes.lock().is_same_file(&known, &found) => {
                        return Ok((value, found));
                    }
                    Ok(_) | Err(Errno::NOENT | Errno::NOTDIR | Errno::ISDIR | Errno::STALE) => {}
                    // Another of its names may be in a directory that this user can enter.
                    Err(Errno::ACCESS) => is_refused = true,
                    Err(errno) => return Err(errno),
                }
            }
            if is_refused {
                return Err(Errno::ACCESS);
            }
            let mut nodes = self.nodes.lock();
            let is_undecided = |nodes: &mut Nodes| nodes.is_path_moving(node) && !nodes.has_path_moved(node, began);
            self.move_ended.wait_while_for(&mut nodes, is_undecided, MOVE_PATIENCE);
            if !nodes.has_path_moved(node, began) {
                return Err(Errno::STALE);
            }
        }
    }

    pub(super) fn open_dir(&self, user: &User, node: NodeId) -> Result<SourceDir> {
        let open = |path: &Arc<Path>| {
            let dir = self.source.open_dir(user, path)?;
            dir.identity().map(|attrs| (dir, attrs))
        };
        match self.by_path(node, open) {
            Err(Errno::STALE) if self.is_removed(node) => Err(Errno::NOENT),
            opened => Ok(opened?.0),
        }
    }

    /// Whether we have taken the file's last name away.
    pub(super) fn is_removed(&self, id: NodeId) -> bool {
        self.nodes.lock().get(id).is_ok_and(|node| node.attrs.links == 0 && node.link.is_none())
    }

    pub(super) fn open_by_path(&self, user: &User, node: NodeId, flags: OFlags) -> Result<(SourceFile, Attrs)> {
        self.by_path(node, |path| with_attrs(self.source.open_file(user, path, flags)?))
    }

    /// Opens the file for a caller who may have named it by path, and then means whatever is there now.
    pub(super) fn open_node(
        &self,
        caller: Caller,
        user: &User,
        node: NodeId,
        flags: OFlags,
        intent: Intent,
    ) -> Result<(SourceFile, Attrs)> {
        let opened = self.open_by_path(user, node, flags);
        if !matches!(opened, Err(Errno::STALE)) {
            return opened;
        }
        // The kernel knows as much as we do of a lost name, so such a call began before it was lost.
        let is_nameless = self.nodes.lock().path(node).is_err();
        let is_meant = is_nameless
            || self.retries.insists_on(caller, node)
            || (intent == Intent::Look && self.retries.has_found(caller, node));
        match self.held(node).filter(|_| is_meant) {
            Some(held) => with_attrs(held.reopen(user, flags)?),
            None => opened.inspect_err(|_| self.retries.expect(caller, node)),
        }
    }

    /// Any descriptor that we have of the file.
    pub(super) fn held(&self, node: NodeId) -> Option<Arc<SourceFile>> {
        let open =
            self.nodes.lock().open.get(&node).and_then(|open| open.writers.first().or(open.pinned.as_ref()).cloned());
        open.or_else(|| self.descriptors.get(node)).or_else(|| self.retries.held(node))
    }

    /// A descriptor to read the file through, for someone who has it open already.
    pub(super) fn reader(&self, user: &User, node: NodeId) -> Result<Arc<SourceFile>> {
        let pinned = || self.nodes.lock().open.get(&node).and_then(|open| open.pinned.clone());
        if let Some(file) = pinned().or_else(|| self.descriptors.get(node)) {
            return Ok(file);
        }
        let file = match (self.open_by_path(user, node, OFlags::RDONLY), pinned()) {
            (Ok((file, _)), _) => file,
            (Err(_), Some(pinned)) => return Ok(pinned),
            (Err(Errno::STALE), None) => self.held(node).ok_or(Errno::STALE)?.reopen(user, OFlags::RDONLY)?,
            (Err(errno), None) => return Err(errno),
        };
        let file = Arc::new(file);
        self.descriptors.put(node, file.clone());
        Ok(file)
    }

    /// Takes the file's descriptor out of the pool, unless a reader may need it.
    pub(super) fn close_unless_open(&self, node: NodeId) {
        let nodes = self.nodes.lock();
        let unused = (!nodes.is_open(node)).then(|| self.descriptors.take(node));
        // Closing may wait for the source.
        drop(nodes);
        drop(unused);
    }

    /// Keeps an open file readable through a change that may take its name or its permissions.
    pub(super) fn pin_if_open(&self, user: &User, node: NodeId) {
        let has_readers = {
            let mut nodes = self.nodes.lock();
            // From here on a new open goes to the source, and so gets a descriptor of its own.
            nodes.expire(node);
            nodes
                .open
                .get(&node)
                .is_some_and(|open| open.pinned.is_none() && open.handles as usize > open.writers.len())
        };
        if has_readers
            && let Ok(file) = self.reader(user, node).or_else(|_| self.reader(&User::default(), node))
            && let Some(open) = self.nodes.lock().open.get_mut(&node)
        {
            open.pinned.get_or_insert_with(|| file.clone());
        }
    }
}

fn with_attrs(file: SourceFile) -> Result<(SourceFile, Attrs)> {
    file.stat().map(|attrs| (file, attrs))
}
