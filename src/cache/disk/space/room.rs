//! How much room the limits leave. Pure arithmetic, in numbers that are negative where a limit is passed.

use rustix::fs::StatVfs;

use super::state::State;
use crate::cache::disk::volume::{Headroom, MinFree, PAGE_SIZE, at_least_zero};

/// After that a write may try again, since the quota may have been raised or other files removed.
const QUOTA_MEMORY_NS: u64 = 3600 * 1_000_000_000;
/// A large entry has three.
pub const FILES_PER_WRITE: i128 = 3;
/// In a full page of the index.
const GHOST_SIZE: u64 = 32;
const MAX_GHOSTS: u64 = 4_000_000;
/// A process takes this part of the free room at a time, so that many can write at once.
const ALLOWANCE_PART: u64 = 16;
const MAX_ALLOWANCE: u64 = 64 << 20;
/// A full cache evicts this part of itself beyond what a write needs, so that not every write needs a transaction.
const BATCH_PART: u64 = 256;
const MAX_BATCH: u64 = 16 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub size: Option<u64>,
    /// The same share of the inodes is left free too.
    pub min_free: MinFree,
}

/// Enough for any dataset that fits.
pub fn max_ghosts(state: &State) -> u64 {
    (state.entry_bytes / PAGE_SIZE).clamp(1024, MAX_GHOSTS)
}

#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// What the cache takes, with its index and its directories.
    pub used: u64,
    /// What the tightest limit leaves. Entries are evicted while it is negative.
    pub bytes: i128,
    pub files: i128,
    /// That limit, as a user knows it.
    pub limit: &'static str,
    /// What writers must leave of `bytes`: the allowances, and what the index may grow by.
    kept: u64,
}

impl Room {
    /// The first `exempt_bytes` of the index and the directories do not count against the cap.
    pub fn of(limits: Limits, exempt_bytes: u64, state: &State, index_bytes: u64, disk: &StatVfs, now: u64) -> Self {
        let overhead = state.directory_bytes.saturating_add(index_bytes);
        let entry_bytes = state.entry_bytes.saturating_add(state.abandoned_bytes);
        let used = entry_bytes.saturating_add(overhead.saturating_sub(exempt_bytes));
        let headroom = Headroom::of(disk, limits.min_free);
        // A transaction's journal can be as large as the index, and eviction must work on a disk that is full.
        let mut tightest = (headroom.bytes - i128::from(index_bytes), "--min-free");
        if let Some(size) = limits.size {
            tightest = tightest.min((i128::from(size) - i128::from(used), "--disk-size"));
        }
        if limits.min_free == MinFree::HalfOfRoom {
            let free = Headroom::of(disk, MinFree::Bytes(0)).bytes;
            tightest = tightest.min(((free - i128::from(used)) / 2, "the default --cache-dir"));
        }
        if now.abs_diff(state.quota_exceeded) < QUOTA_MEMORY_NS {
            tightest = tightest.min((i128::from(state.quota_cap) - i128::from(used), "the disk quota"));
        }
        let ghost_bytes = (state.entry_bytes / PAGE_SIZE).min(MAX_GHOSTS) * GHOST_SIZE;
        let growth = (index_bytes + ghost_bytes).saturating_sub(exempt_bytes.saturating_sub(overhead));
        let (bytes, limit) = tightest;
        Self { used, bytes, files: headroom.files, limit, kept: state.promised_bytes().saturating_add(growth) }
    }

    pub fn is_exceeded(&self) -> bool {
        self.bytes < 0 || self.files < 0
    }

    pub fn bytes_for_writes(&self) -> i128 {
        self.bytes - i128::from(self.kept)
    }

    /// What could be written without evicting anything.
    pub fn free_bytes(&self) -> u64 {
        if self.files < FILES_PER_WRITE { 0 } else { at_least_zero(self.bytes_for_writes()) }
    }

    pub fn batch_bytes(&self) -> u64 {
        (self.used / BATCH_PART).min(MAX_BATCH)
    }

    /// What a process may write after `needed` bytes, before it asks again.
    pub fn allowance_beyond(&self, needed: u64) -> u64 {
        let spare = self.free_bytes().saturating_sub(needed);
        let by_bytes = (spare / ALLOWANCE_PART).max(self.batch_bytes()).min(spare);
        // No write takes less than a page for each of its files.
        let by_files = at_least_zero(self.files - FILES_PER_WRITE) / ALLOWANCE_PART;
        by_bytes.min(by_files.saturating_mul(PAGE_SIZE)).min(MAX_ALLOWANCE)
    }

    /// Counted rather than measured again: some filesystems show freed space only later.
    pub fn note_freed(&mut self, bytes: u64, files: u64) {
        self.used = self.used.saturating_sub(bytes);
        self.bytes += i128::from(bytes);
        self.files += i128::from(files);
    }
}
