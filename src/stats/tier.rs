//! The places that bytes come from, and what is counted for each.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

/// Ordered from fastest to slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Memory,
    Disk,
    Http,
    Source,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct TierTotals {
    pub hits: u64,
    pub misses: u64,
    /// Failed calls and damaged entries.
    pub errors: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// Blocks that were offered to the tier and not stored.
    pub dropped: u64,
    pub used_bytes: u64,
}

struct Counters {
    hits: AtomicU64,
    misses: AtomicU64,
    errors: AtomicU64,
    bytes_read: AtomicU64,
    bytes_written: AtomicU64,
    dropped: AtomicU64,
    used_bytes: AtomicU64,
}

static COUNTERS: [Counters; 4] = [const {
    Counters {
        hits: AtomicU64::new(0),
        misses: AtomicU64::new(0),
        errors: AtomicU64::new(0),
        bytes_read: AtomicU64::new(0),
        bytes_written: AtomicU64::new(0),
        dropped: AtomicU64::new(0),
        used_bytes: AtomicU64::new(0),
    }
}; 4];

impl Tier {
    pub const ALL: [Tier; 4] = [Tier::Memory, Tier::Disk, Tier::Http, Tier::Source];

    pub fn name(self) -> &'static str {
        match self {
            Tier::Memory => "memory",
            Tier::Disk => "disk",
            Tier::Http => "http",
            Tier::Source => "source",
        }
    }

    fn counters(self) -> &'static Counters {
        &COUNTERS[self as usize]
    }

    pub fn count_hit(self, bytes: usize) {
        self.counters().hits.fetch_add(1, Relaxed);
        self.counters().bytes_read.fetch_add(bytes as u64, Relaxed);
    }

    pub fn count_miss(self) {
        self.counters().misses.fetch_add(1, Relaxed);
    }

    pub fn count_error(self) {
        self.counters().errors.fetch_add(1, Relaxed);
    }

    pub fn count_written(self, bytes: usize) {
        self.counters().bytes_written.fetch_add(bytes as u64, Relaxed);
    }

    pub fn count_dropped(self) {
        self.counters().dropped.fetch_add(1, Relaxed);
    }

    pub fn set_used(self, bytes: u64) {
        self.counters().used_bytes.store(bytes, Relaxed);
    }

    pub fn totals(self) -> TierTotals {
        let counters = self.counters();
        TierTotals {
            hits: counters.hits.load(Relaxed),
            misses: counters.misses.load(Relaxed),
            errors: counters.errors.load(Relaxed),
            bytes_read: counters.bytes_read.load(Relaxed),
            bytes_written: counters.bytes_written.load(Relaxed),
            dropped: counters.dropped.load(Relaxed),
            used_bytes: counters.used_bytes.load(Relaxed),
        }
    }
}
