//! What the store holds and has promised to uploads, and which entry must go next. No I/O.

use super::entry::Key;
use crate::cache::disk::MinFree;
use crate::cache::policy::{Eviction, Policy};
use crate::stats::Tier;

/// Bounds the memory of the ledger itself, at about 100 bytes for each.
const MAX_ENTRIES: u64 = 20_000_000;

#[derive(Clone, Copy)]
pub struct Limits {
    pub capacity: Option<u64>,
    pub min_free: MinFree,
    pub eviction: Eviction,
}

pub struct Ledger {
    policy: Policy<Key>,
    capacity: u64,
    reserved: u64,
}

impl Ledger {
    pub fn new(limits: Limits) -> Self {
        let capacity = limits.capacity.unwrap_or(u64::MAX);
        Self { policy: Policy::new(limits.eviction), capacity, reserved: 0 }
    }

    pub fn entries(&self) -> u64 {
        self.policy.entries()
    }

    pub fn contains(&self, key: Key) -> bool {
        self.policy.last_used(key).is_some()
    }

    pub fn insert(&mut self, key: Key, cost: u64, used_ns: u64) {
        self.policy.insert(key, cost, used_ns);
        Tier::Disk.set_used(self.policy.size());
    }

    pub fn touch(&mut self, key: Key, now_ns: u64) {
        self.policy.touch(key, now_ns);
    }

    /// Returns what the entry cost, or 0 if there was none.
    pub fn remove(&mut self, key: Key) -> u64 {
        let cost = self.policy.remove(key).unwrap_or(0);
        Tier::Disk.set_used(self.policy.size());
        cost
    }

    /// Sets room aside, if there is that much.
    pub fn reserve(&mut self, bytes: u64) -> bool {
        let fits = self.policy.size() + self.reserved + bytes <= self.capacity && self.entries() <= MAX_ENTRIES;
        self.reserved += if fits { bytes } else { 0 };
        fits
    }

    pub fn release(&mut self, bytes: u64) {
        self.reserved -= bytes;
    }

    /// The entry that yields to an upload of `key` begun at `began_ns`, if any does.
    pub fn victim_for(&mut self, key: Key, began_ns: u64) -> Option<Key> {
        // A replacement always gets in: refusing it would keep a body that its client knows is wrong.
        let cutoff = if self.contains(key) { u64::MAX } else { self.policy.cutoff(key, began_ns) };
        self.policy.victim(cutoff, None)
    }

    pub fn least_recently_used(&mut self) -> Option<Key> {
        self.policy.victim(u64::MAX, None)
    }
}
