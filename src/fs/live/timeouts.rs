//! How long the kernel, and we, may go by what the source has said.
//!
//! By default the kernel keeps no file's name, no absence and no listing, so each call that names a file asks the source.
//! It keeps attributes and the names of directories for a second, or every `read` and every step of a path would ask
//! too. With a TTL it keeps all of them for that long. Taking a lock ends whatever has been given out, by this
//! worker or an earlier one.

use std::ffi::{OsStr, OsString};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::saved::{SavedRecord, SavedState};
use crate::clock::{self, monotonic_ns};
use crate::fs::NodeId;
use crate::fs::table::Kind;
use crate::sharded::Sharded;
use crate::source::Attrs;

const DEFAULT_LAG: Duration = Duration::from_secs(1);
/// The kernel may not keep an absence that we have no room to remember.
const ABSENCES_PER_SHARD: usize = 8192;

pub struct Timeouts {
    /// Zero by default.
    ttl: Duration,
    is_default: bool,
    /// When a lock was last taken.
    ended: AtomicU64,
    /// Empty by default.
    given: Sharded<Given>,
    /// Held while the kernel is told of an end, which a second lock must wait for too.
    ending: Mutex<()>,
    saved_state: Arc<SavedState>,
    /// Tells a successor how long the kernel may go by what we gave it.
    _saved_ttl: Option<SavedRecord>,
}

/// What the kernel may still be keeping for the TTL.
#[derive(Default)]
pub struct Given {
    pub nodes: FxHashSet<NodeId>,
    /// By parent and name.
    pub absences: FxHashMap<(NodeId, OsString), Absence>,
}

/// Drop it only when the kernel has forgotten it, since a successor then knows nothing of it.
pub struct Absence {
    kept_until: u64,
    _saved: SavedRecord,
}

#[derive(Deserialize, Serialize)]
struct AbsenceRecord {
    parent: NodeId,
    name: OsString,
    kept_until: u64,
}

/// The records of earlier workers whose TTL was longer. Drop them when the kernel goes by none of those.
pub type LongerTtls = Vec<SavedRecord>;

impl Timeouts {
    /// The kernel still keeps what earlier workers gave it, which may be about any of `nodes`.
    pub fn restore(
        configured: Option<Duration>,
        saved_state: &Arc<SavedState>,
        nodes: impl Iterator<Item = NodeId>,
    ) -> (Self, LongerTtls) {
        let ttl = configured.unwrap_or_default();
        let earlier_ttls = saved_state.inherit::<Duration>(Kind::TTL);
        let timeouts = Self {
            ttl,
            is_default: configured.is_none(),
            ended: AtomicU64::new(0),
            given: Sharded::default(),
            ending: Mutex::default(),
            saved_state: saved_state.clone(),
            _saved_ttl: saved_state.save(Kind::TTL, &ttl, None).ok(),
        };
        for node in nodes {
            timeouts.note_giving(node);
        }
        for (saved, AbsenceRecord { parent, name, kept_until }, _) in saved_state.inherit(Kind::ABSENCE) {
            let mut given = timeouts.given.lock(name.as_os_str());
            given.absences.insert((parent, name), Absence { kept_until, _saved: saved });
        }
        let longer = earlier_ttls.into_iter().filter(|(_, earlier, _)| *earlier > ttl);
        (timeouts, longer.map(|(saved, ..)| saved).collect())
    }

    /// Whether a call that names a file has always just looked it up.
    pub fn is_default(&self) -> bool {
        self.is_default
    }

    fn left_of(&self, lifetime: Duration, began: u64) -> Duration {
        if began < self.ended.load(SeqCst) { Duration::ZERO } else { lifetime.saturating_sub(clock::since(began)) }
    }

    /// What is left for attributes that the source gave after `began`.
    pub fn of_attrs(&self, began: u64) -> Duration {
        self.left_of(if self.is_default() { DEFAULT_LAG } else { self.ttl }, began)
    }

    /// The same for the name under which a file was found.
    pub fn of_name(&self, attrs: &Attrs, began: u64) -> Duration {
        if attrs.is_dir() { self.of_attrs(began) } else { self.left_of(self.ttl, began) }
    }

    pub fn of_listing(&self, began: u64) -> Duration {
        self.left_of(self.ttl, began)
    }

    /// Call it before working out the timeouts of a reply about the node, so that a lock ends them either way.
    pub fn note_giving(&self, node: NodeId) {
        if !self.is_default() {
            self.given.lock(&node).nodes.insert(node);
        }
    }

    pub fn forget(&self, node: NodeId) {
        if !self.is_default() {
            let nodes = &mut self.given.lock(&node).nodes;
            nodes.remove(&node);
            if nodes.capacity() > 8 * nodes.len().max(64) {
                nodes.shrink_to_fit();
            }
        }
    }

    /// For how long the kernel may keep that a name is missing.
    pub fn give_absence(&self, parent: NodeId, name: &OsStr, began: u64) -> Duration {
        if self.ttl.is_zero() {
            return Duration::ZERO;
        }
        let mut given = self.given.lock(name);
        if given.absences.len() >= ABSENCES_PER_SHARD {
            return Duration::ZERO;
        }
        // The kernel counts from when it gets our reply, and in ticks.
        let lifetime = self.ttl.saturating_add(DEFAULT_LAG);
        let kept_until = began.saturating_add(lifetime.as_nanos().try_into().unwrap_or(u64::MAX));
        let record = AbsenceRecord { parent, name: name.to_owned(), kept_until };
        let Ok(saved) = self.saved_state.save(Kind::ABSENCE, &record, None) else { return Duration::ZERO };
        given.absences.insert((parent, record.name), Absence { kept_until, _saved: saved });
        self.left_of(self.ttl, began)
    }

    pub fn drop_expired_absences(&self) {
        let now = monotonic_ns();
        for mut given in self.given.each() {
            given.absences.retain(|_, absence| now < absence.kept_until);
        }
    }

    /// Ends every timeout. `tell_kernel` gets what was given out for the TTL, and the time of the last end.
    pub fn end(&self, tell_kernel: impl FnOnce(Vec<Given>, u64)) {
        let _ending = self.ending.lock();
        let last_end = self.ended.swap(monotonic_ns(), SeqCst);
        let given = self.given.each().map(|mut given| std::mem::take(&mut *given)).collect();
        tell_kernel(given, last_end);
    }
}
