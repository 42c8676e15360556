//! The filesystem of a live mount: it gives the source's own answer, or with a TTL a recent one, and writes through.
//!
//! Each field of [`Live`] owns one kind of state. The other files here are its operations, by subject.

mod acl;
mod attributes;
mod directories;
mod expiry;
mod filesystem;
mod handles;
mod hints;
mod lock_owners;
mod locks;
mod lookup;
mod lost_replies;
mod moves;
mod names;
mod node;
pub mod nodes;
mod open;
mod open_files;
mod own_mount;
mod pages;
mod reach;
mod read;
mod refresh;
mod replay;
mod retries;
mod saved;
mod snapshots;
mod stat_ahead;
#[cfg(test)]
mod tests;
mod timeouts;
mod tree;
mod truncation;
mod write;
mod writeback;

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::RwLock;

use handles::Handles;
use hints::Hints;
use lock_owners::LockOwners;
use lost_replies::LostReplies;
use moves::Moves;
use node::{FileId, NodeState, SharedState};
use nodes::Nodes;
use replay::SourceReplayer;
use retries::Retries;
use saved::SavedState;
use snapshots::Snapshots;
use stat_ahead::StatAhead;
use timeouts::Timeouts;
use writeback::Writeback;

use super::{Caller, Context, Handover, NodeId, Result};
use crate::clock::monotonic_ns;
use crate::fetch::scheduler::Lane;
use crate::profile::Profiles;
use crate::source::access::Grants;
use crate::source::{Attrs, Descriptors, Errno, User};

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(2);
/// Whatever the TTL, access that the source withdraws ends within this time.
const LONGEST_GRANT: Duration = Duration::from_secs(60);
/// Each is of use only to the call that made the lookup.
const MAX_JUST_LOOKED_UP: u64 = 128;

pub struct Live {
    this: Weak<Self>,
    context: Context,
    /// Never held across I/O, and written only when a name comes or goes. A read of an open file does without it.
    nodes: RwLock<Nodes>,
    timeouts: Timeouts,
    handles: Handles,
    /// Those that readers share.
    descriptors: Descriptors<FileId>,
    /// Of the files that were last looked up, on a source where walking a path again would cost calls.
    just_looked_up: Descriptors<FileId>,
    /// Each for a node as it has been since the time that goes with it.
    grants: Grants<(FileId, u64)>,
    snapshots: Snapshots,
    stat_ahead: StatAhead,
    hints: Hints,
    profiles: Arc<Profiles>,
    lock_owners: LockOwners,
    moves: Moves,
    lost_replies: LostReplies,
    retries: Retries,
    writeback: Arc<Writeback>,
    saved_state: Arc<SavedState>,
}

impl Live {
    /// Goes on from whatever an earlier process has left. Dropping that would give up a job's locks and open files, which
    /// the next worker needs if this one fails to start. So it lasts as long as the process.
    pub fn new(context: Context, handover: Handover) -> anyhow::Result<Arc<Self>> {
        let profiles = context.profiles(Box::new(SourceReplayer::new(context.clone())))?;
        let (saved_state, mut inherited) = SavedState::take_over(handover, &context.source);
        let demoting = context.clone();
        let demote = Box::new(move |path: &Path, attrs: &Attrs| demoting.demote(path, attrs));
        let mut nodes = Nodes::restore(context.source.clone(), context.table.clone(), demote);
        if nodes.state(NodeId::ROOT).is_err() {
            let began = monotonic_ns();
            nodes.add_root(&context.source.stat(&User::default(), Path::new(""))?, began);
        }
        let handles = Handles::restore(&saved_state, &mut inherited, &nodes);
        let lock_owners = LockOwners::restore(&saved_state, &mut inherited, &handles);
        nodes.release_unreferenced();
        context.fetcher.scheduler.run(Lane::Metadata, move || inherited.release_rest());

        let (timeouts, longer_ttls) = Timeouts::restore(context.config.ttl, &saved_state, nodes.ids());
        let live = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            nodes: RwLock::new(nodes),
            timeouts,
            handles,
            descriptors: Descriptors::new(),
            just_looked_up: Descriptors::of_at_most(MAX_JUST_LOOKED_UP),
            grants: Grants::new(context.config.ttl.unwrap_or_default().min(LONGEST_GRANT)),
            snapshots: Snapshots::restore(&saved_state),
            stat_ahead: StatAhead::new(),
            hints: Hints::default(),
            profiles,
            lock_owners,
            moves: Moves::restore(&saved_state),
            lost_replies: LostReplies::default(),
            retries: Retries::default(),
            writeback: Arc::default(),
            saved_state,
            context,
        });
        std::mem::forget(live.clone());
        for touched in live.moves.touched_by_interrupted() {
            live.note_inherited_change(touched);
        }
        if !longer_ttls.is_empty() {
            live.end_longer_ttls_soon(longer_ttls);
        }

        let kept = live.clone();
        std::thread::Builder::new().name("housekeeping".into()).spawn(move || {
            loop {
                std::thread::sleep(HOUSEKEEPING_INTERVAL);
                kept.keep_house();
            }
        })?;
        Ok(live)
    }

    fn shared(&self) -> Arc<Self> {
        self.this.upgrade().expect("whoever calls a method holds one")
    }

    fn state(&self, node: NodeId) -> Result<SharedState> {
        self.nodes.read().state(node).cloned()
    }

    /// Runs `change` under the node's lock. `None` if the kernel has forgotten the node.
    fn update<T>(&self, node: NodeId, change: impl FnOnce(&mut NodeState) -> T) -> Option<T> {
        Some(change(&mut *self.nodes.read().get(node).ok()?))
    }

    /// Whom to act as for a request about these nodes.
    fn user(&self, caller: Caller, about: &[NodeId]) -> User {
        let user = self.context.user(caller);
        if caller.tid != 0 || user.is_daemon() {
            return user;
        }
        // We cannot see the groups of a caller in another PID namespace. The kernel can, and has let it come this far.
        let nodes = self.nodes.read();
        let on_the_way = about.iter().flat_map(|node| nodes.ancestry(*node));
        user.with_groups(on_the_way.flat_map(|(_, node)| node.state.lock().favoured_groups()))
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

    fn keep_house(&self) {
        self.write_mappings_back_soon();
        for file in self.descriptors.idle_for(HOUSEKEEPING_INTERVAL) {
            self.close_unless_open(file);
        }
        for file in self.just_looked_up.idle_for(HOUSEKEEPING_INTERVAL) {
            self.just_looked_up.take(file);
        }
        self.retries.end_older_than(2 * retries::RETRY_WINDOW);
        self.snapshots.expire(self.context.config.ttl.unwrap_or_default(), HOUSEKEEPING_INTERVAL);
        self.stat_ahead.drop_idle(HOUSEKEEPING_INTERVAL);
        self.hints.drop_expired();
        self.timeouts.drop_expired_absences();
        self.hold_lasting_readers();
        self.back_up_readers();
    }
}
