//! Renames that are under way, and those that a worker had begun when it died.
//!
//! Whatever is open or entered below a node is reached by its path, so a successor must learn where the node went.
//! The source may carry the rename out even after the death, so the question stays open for a while.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::Live;
use super::saved::{SavedRecord, SavedState};
use crate::clock::monotonic_ns;
use crate::fs::table::Kind;
use crate::fs::{NodeId, Touched};
use crate::source::User;

const PATIENCE: Duration = Duration::from_secs(600);
/// How long an operation whose path fails waits for a move of ours that may be the reason.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// A parent and a name.
type Place = (NodeId, Vec<u8>);

#[derive(Clone, PartialEq, Deserialize, Serialize)]
struct Record {
    node: NodeId,
    from: Place,
    to: Place,
}

pub struct Moves {
    saved_state: Arc<SavedState>,
    /// What we are renaming or removing, while the tree and the source may disagree about it.
    moving: Mutex<Vec<NodeId>>,
    move_ended: Condvar,
    interrupted: Mutex<Vec<(SavedRecord, Record)>>,
    restored: Instant,
}

impl Moves {
    pub fn restore(saved_state: &Arc<SavedState>) -> Self {
        let interrupted =
            saved_state.inherit(Kind::MOVE).into_iter().map(|(saved, record, _)| (saved, record)).collect();
        Self {
            saved_state: saved_state.clone(),
            moving: Mutex::default(),
            move_ended: Condvar::new(),
            interrupted: Mutex::new(interrupted),
            restored: Instant::now(),
        }
    }

    /// Hold the result until the table of nodes has followed the rename.
    pub fn begin(&self, node: Option<NodeId>, from: (NodeId, &OsStr), to: (NodeId, &OsStr)) -> Option<SavedRecord> {
        let [from, to] = [from, to].map(|(parent, name)| (parent, name.as_bytes().to_vec()));
        self.saved_state.save(Kind::MOVE, &Record { node: node?, from, to }, None).ok()
    }

    pub fn touched_by_interrupted(&self) -> Vec<Touched> {
        let touched = |Record { from, to, .. }| {
            let names = [from, to].map(|(parent, name)| (parent, OsStr::from_bytes(&name).to_owned()));
            Touched { node: names[0].0, names: names.into() }
        };
        self.undecided().into_iter().map(touched).collect()
    }

    fn undecided(&self) -> Vec<Record> {
        let mut interrupted = self.interrupted.lock();
        interrupted.retain(|_| self.restored.elapsed() < PATIENCE);
        interrupted.iter().map(|(_, record)| record.clone()).collect()
    }
}

impl Live {
    /// Runs a rename or removal of these nodes: the call to the source, and what the tree makes of it.
    pub(super) fn while_moving<T>(&self, moved: &[NodeId], change: impl FnOnce() -> T) -> T {
        self.moves.moving.lock().extend(moved);
        let result = change();
        let mut moving = self.moves.moving.lock();
        for node in moved {
            if let Some(index) = moving.iter().position(|each| each == node) {
                moving.swap_remove(index);
            }
        }
        self.moves.move_ended.notify_all();
        result
    }

    /// For a node whose path has failed: whether we have moved it `since`, once any move that is under way has ended.
    pub(super) fn has_moved(&self, node: NodeId, since: u64) -> bool {
        self.follow_interrupted_moves(|moved| self.nodes.read().is_at_or_below(node, &[moved]));
        let is_undecided = |moving: &mut Vec<NodeId>| {
            let nodes = self.nodes.read();
            nodes.is_at_or_below(node, moving) && !nodes.has_path_moved(node, since)
        };
        self.moves.move_ended.wait_while_for(&mut self.moves.moving.lock(), is_undecided, LONGEST_WAIT);
        self.nodes.read().has_path_moved(node, since)
    }

    /// Follows those that the source has carried out, of the nodes that `matters` picks. May wait for the source.
    pub(super) fn follow_interrupted_moves(&self, matters: impl Fn(NodeId) -> bool) {
        for record in self.moves.undecided().into_iter().filter(|record| matters(record.node)) {
            let (began, Record { node, from, to }) = (monotonic_ns(), &record);
            // Both, since without stable inode numbers a file that was to be replaced could pass for the node.
            if self.is_at(*node, to) && !self.is_at(*node, from) {
                let mut nodes = self.nodes.write();
                if !nodes.has_path_moved(*node, began) {
                    let old_name = OsStr::from_bytes(&from.1);
                    if nodes.child(from.0, old_name) == Some(*node) {
                        nodes.detach(from.0, old_name);
                    }
                    nodes.move_to(*node, to.0, OsStr::from_bytes(&to.1));
                }
                drop(nodes);
                self.moves.interrupted.lock().retain(|(_, other)| *other != record);
            }
        }
    }

    fn is_at(&self, node: NodeId, (parent, name): &Place) -> bool {
        let Ok(directory) = self.nodes.read().path(*parent) else { return false };
        let found = self.context.source.stat_like_open(&User::default(), &directory.join(OsStr::from_bytes(name)));
        found.is_ok_and(|found| self.nodes.read().stands_for(node, &found))
    }
}
