//! Renames that a worker had begun when it died.
//!
//! Whatever is open or entered below a node is reached by its path, so a successor must learn where the node went.
//! The source may carry the rename out even after the death, so the question stays open for a while.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Live;
use super::custody::{Custody, Kept};
use crate::clock::monotonic_ns;
use crate::fs::NodeId;
use crate::fs::table::Kind;
use crate::source::User;

const PATIENCE: Duration = Duration::from_secs(600);

/// A parent and a name.
type Place = (NodeId, Vec<u8>);

/// A later release must be able to read this.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
struct Record {
    node: NodeId,
    from: Place,
    to: Place,
}

pub struct Moves {
    custody: Arc<Custody>,
    interrupted: Mutex<Vec<(Kept, Record)>>,
    restored: Instant,
}

impl Moves {
    pub fn restore(custody: &Arc<Custody>) -> Self {
        let interrupted = custody.inherit(Kind::MOVE).into_iter().map(|(kept, record, _)| (kept, record)).collect();
        Self { custody: custody.clone(), interrupted: Mutex::new(interrupted), restored: Instant::now() }
    }

    /// Hold the result until the table of nodes has followed the rename.
    pub fn begin(&self, node: Option<NodeId>, from: (NodeId, &OsStr), to: (NodeId, &OsStr)) -> Option<Kept> {
        let [from, to] = [from, to].map(|(parent, name)| (parent, name.as_bytes().to_vec()));
        self.custody.keep(Kind::MOVE, &Record { node: node?, from, to }, None).ok()
    }

    fn undecided(&self) -> Vec<Record> {
        let mut interrupted = self.interrupted.lock();
        interrupted.retain(|_| self.restored.elapsed() < PATIENCE);
        interrupted.iter().map(|(_, record)| record.clone()).collect()
    }
}

impl Live {
    /// Follows those that the source has carried out, of the nodes that `matters` picks. May wait for the source.
    pub(super) fn follow_interrupted_moves(&self, matters: impl Fn(NodeId) -> bool) {
        for record in self.moves.undecided().into_iter().filter(|record| matters(record.node)) {
            let (began, Record { node, from, to }) = (monotonic_ns(), &record);
            // Both, since without stable inode numbers a file that was to be replaced could pass for the node.
            if self.is_at(*node, to) && !self.is_at(*node, from) {
                let mut nodes = self.nodes.lock();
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
        let Ok(directory) = self.nodes.lock().path(*parent) else { return false };
        let found = self.context.source.stat_like_open(&User::default(), &directory.join(OsStr::from_bytes(name)));
        found.is_ok_and(|found| self.nodes.lock().stands_for(node, &found))
    }
}
