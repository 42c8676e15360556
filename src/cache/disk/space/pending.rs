//! What this process has done to entries, and the index has yet to hear of. No I/O, and no lock that all threads share.

use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::tables::{GhostRow, REPLACED};
use crate::cache::Key;
use crate::sharded::Sharded;

/// Reached only while the index cannot be written. Losing a use costs no more than an entry's place in the queue.
const MAX_USES_PER_SHARD: usize = 2048;

/// All that happened to one key.
#[derive(Clone, Default)]
pub struct Change {
    /// Its time of last use, or [`REPLACED`]. A guess sets none.
    pub last_used: Option<u64>,
    /// Whether a job read its data from the cache, which listings and the writes themselves do not show.
    pub was_hit: bool,
    /// Whether it was seen on the disk, so that it is to be listed if it is not.
    pub was_found: bool,
    pub was_written: bool,
    pub was_removed: bool,
    /// Whether the source has replaced it, which ends its pin even if it was read afterwards.
    pub was_replaced: bool,
    /// What the writes added at least, for filesystems that are slow to show it.
    pub added_bytes: u64,
    /// How much of this process's allowance they used.
    pub reserved_bytes: u64,
    pub new_entries: u64,
    pub ghost: Option<GhostRow>,
    pub source: Option<Arc<Path>>,
}

impl Change {
    pub fn replaced() -> Self {
        Self { last_used: Some(REPLACED), was_replaced: true, ..Self::default() }
    }

    pub fn has_changed_files(&self) -> bool {
        self.was_written || self.was_removed
    }

    fn follow_with(&mut self, later: Self) {
        if later.was_removed {
            self.added_bytes = 0;
        }
        self.last_used = later.last_used.or(self.last_used);
        self.was_hit |= later.was_hit;
        self.was_found |= later.was_found;
        self.was_written |= later.was_written;
        self.was_removed |= later.was_removed;
        self.was_replaced |= later.was_replaced;
        self.added_bytes += later.added_bytes;
        self.reserved_bytes += later.reserved_bytes;
        self.new_entries += later.new_entries;
        self.ghost = later.ghost.or(self.ghost);
        self.source = later.source.or(self.source.take());
    }
}

#[derive(Default)]
pub struct Pending(Sharded<FxHashMap<Key, Change>>);

impl Pending {
    pub fn add(&self, key: Key, change: Change) {
        let mut changes = self.0.lock(&key);
        let must_be_kept = change.has_changed_files() || change.was_replaced;
        if must_be_kept || changes.len() < MAX_USES_PER_SHARD || changes.contains_key(&key) {
            changes.entry(key).or_default().follow_with(change);
        }
    }

    pub fn ghost(&self, key: Key) -> Option<GhostRow> {
        self.0.lock(&key).get(&key)?.ghost
    }

    pub fn is_empty(&self) -> bool {
        self.0.each().all(|changes| changes.is_empty())
    }

    pub fn written_keys(&self) -> Vec<Key> {
        let mut keys = Vec::new();
        for changes in self.0.each() {
            keys.extend(changes.iter().filter(|(_, change)| change.was_written).map(|(key, _)| *key));
        }
        keys
    }

    /// Sorted, so that each page of the index is visited once.
    pub fn take(&self) -> Vec<(Key, Change)> {
        let mut all = Vec::new();
        for mut changes in self.0.each() {
            all.extend(std::mem::take(&mut *changes));
        }
        all.sort_unstable_by_key(|(key, _)| *key);
        all
    }

    /// For changes that were taken and could not be written.
    pub fn put_back(&self, taken: Vec<(Key, Change)>) {
        for (key, mut change) in taken {
            let later = self.0.lock(&key).remove(&key);
            change.follow_with(later.unwrap_or_default());
            self.add(key, change);
        }
    }
}
