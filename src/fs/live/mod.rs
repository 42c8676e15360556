//! The filesystem of a live mount: it trusts what it has seen for the TTL, and writes through.
//!
//! Each field of [`Live`] owns one kind of state. The other files here are its operations, by subject.

mod acl;
mod attributes;
mod custody;
mod directories;
mod filesystem;
mod handles;
mod holders;
mod locks;
mod lookup;
mod moves;
mod names;
mod node;
pub mod nodes;
mod open;
mod open_files;
mod pages;
mod reach;
mod read;
mod refresh;
mod retries;
mod snapshots;
#[cfg(test)]
mod tests;
mod write;

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use custody::Custody;
use handles::Handles;
use holders::Holders;
use moves::Moves;
use node::FileId;
use nodes::Nodes;
use retries::Retries;
use snapshots::Snapshots;

use super::{Caller, Context, Handover, NodeId, Result};
use crate::clock::monotonic_ns;
use crate::fetch::scheduler::Lane;
use crate::source::{Attrs, Descriptors, Errno, User};

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(2);

pub struct Live {
    this: Weak<Self>,
    context: Context,
    /// Never held across I/O. Only the locks of `handles`, `descriptors` and the table may be taken under it.
    nodes: Mutex<Nodes>,
    /// Goes with `nodes`.
    move_ended: Condvar,
    handles: Handles,
    descriptors: Descriptors<FileId>,
    snapshots: Snapshots,
    holders: Holders,
    moves: Moves,
    retries: Retries,
    custody: Arc<Custody>,
}

impl Live {
    /// Goes on from whatever an earlier process has left.
    pub fn new(context: Context, handover: Handover) -> anyhow::Result<Arc<Self>> {
        let (custody, mut estate) = Custody::take_over(handover, &context.source);
        let (source, keys, fetcher) = (context.source.clone(), context.config.keys.clone(), context.fetcher.clone());
        let demote = move |path: &Path, attrs: &Attrs| fetcher.demote(keys.of_file(&source, path, attrs));
        let mut nodes = Nodes::restore(context.source.clone(), context.table.clone(), Box::new(demote));
        if nodes.get(NodeId::ROOT).is_err() {
            let began = monotonic_ns();
            nodes.add_root(&context.source.stat(&User::default(), Path::new(""))?, began);
        }
        let handles = Handles::restore(&custody, &mut estate, &mut nodes);
        let holders = Holders::restore(&custody, &mut estate, &handles);
        nodes.release_unreferenced();
        context.fetcher.scheduler.run(Lane::Metadata, move || estate.release_rest());
        let live = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            nodes: Mutex::new(nodes),
            move_ended: Condvar::new(),
            descriptors: Descriptors::new(),
            snapshots: Snapshots::restore(&custody),
            moves: Moves::restore(&custody),
            retries: Retries::default(),
            context,
            handles,
            holders,
            custody,
        });
        let follower = live.clone();
        live.context.fetcher.scheduler.run(Lane::Metadata, move || follower.follow_interrupted_moves(|_| true));
        let weak = Arc::downgrade(&live);
        std::thread::Builder::new().name("housekeeping".into()).spawn(move || {
            loop {
                std::thread::sleep(HOUSEKEEPING_INTERVAL);
                let Some(live) = weak.upgrade() else { break };
                live.keep_house();
            }
        })?;
        Ok(live)
    }

    fn shared(&self) -> Arc<Self> {
        self.this.upgrade().expect("whoever calls a method holds one")
    }

    /// Whom to act as for a request about these nodes.
    fn user(&self, caller: Caller, about: &[NodeId]) -> User {
        let user = self.context.user(caller);
        if caller.tid != 0 || user == User::default() {
            return user;
        }
        // We cannot see the groups of a caller in another PID namespace. The kernel can, and has let it come this far.
        let nodes = self.nodes.lock();
        let on_the_way = about.iter().flat_map(|node| nodes.ancestry(*node));
        user.with_groups(on_the_way.flat_map(|(_, node)| node.favoured_groups()))
    }

    /// The user to change the source as.
    fn writer(&self, caller: Caller, about: &[NodeId]) -> Result<User> {
        if self.context.config.read_only {
            Err(Errno::ROFS)
        } else if self.context.config.allow_other && !User::can_stand_for(caller.uid) {
            Err(Errno::ACCESS)
        } else {
            Ok(self.user(caller, about))
        }
    }

    /// What is left of the TTL of something that the source said after `began`.
    fn ttl_since(&self, began: u64) -> Duration {
        self.context.config.ttl.saturating_sub(crate::clock::since(began))
    }

    fn keep_house(&self) {
        self.descriptors.idle_for(HOUSEKEEPING_INTERVAL).into_iter().for_each(|file| self.close_unless_open(file));
        self.retries.end_older_than(2 * retries::RETRY_WINDOW);
        self.snapshots.expire(self.context.config.ttl);
        self.back_up_readers();
    }
}
