//! How much was fetched before anyone asked for it, how much of that was then read, and how hints did.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use super::PerCpu;
use crate::text;

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Totals {
    pub bytes_fetched: u64,
    pub bytes_used: u64,
    /// Files and ranges that jobs have said they will read.
    pub hinted_files: u64,
    /// Those that were there when the job came to them.
    pub hinted_ready: u64,
    /// Those that the job had to wait for all the same.
    pub hinted_late: u64,
}

#[derive(Default)]
struct Counters {
    bytes_fetched: AtomicU64,
    bytes_used: AtomicU64,
    hinted_files: AtomicU64,
    hinted_ready: AtomicU64,
    hinted_late: AtomicU64,
}

static COUNTERS: LazyLock<PerCpu<Counters>> = LazyLock::new(PerCpu::default);

/// Read-ahead has fetched this much from the source or the remote.
pub fn count_fetched(bytes: u64) {
    COUNTERS.local().bytes_fetched.fetch_add(bytes, Relaxed);
}

/// A reader has asked for a block that read-ahead fetched. Call it once for a block, with the block's size.
pub fn count_used(bytes: u64) {
    COUNTERS.local().bytes_used.fetch_add(bytes, Relaxed);
}

pub fn count_hints(hints: u64) {
    COUNTERS.local().hinted_files.fetch_add(hints, Relaxed);
}

/// A job has come to a file that was hinted.
pub fn count_hinted_read(was_ready: bool) {
    let counters = COUNTERS.local();
    let counter = if was_ready { &counters.hinted_ready } else { &counters.hinted_late };
    counter.fetch_add(1, Relaxed);
}

pub fn totals() -> Totals {
    let sum = |counter: fn(&Counters) -> &AtomicU64| COUNTERS.iter().map(|part| counter(part).load(Relaxed)).sum();
    // What is counted later is read first, so that it never seems the greater.
    Totals {
        bytes_used: sum(|counters| &counters.bytes_used),
        bytes_fetched: sum(|counters| &counters.bytes_fetched),
        hinted_ready: sum(|counters| &counters.hinted_ready),
        hinted_late: sum(|counters| &counters.hinted_late),
        hinted_files: sum(|counters| &counters.hinted_files),
    }
}

impl Totals {
    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    pub fn minus(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            bytes_fetched: operation(self.bytes_fetched, other.bytes_fetched),
            bytes_used: operation(self.bytes_used, other.bytes_used),
            hinted_files: operation(self.hinted_files, other.hinted_files),
            hinted_ready: operation(self.hinted_ready, other.hinted_ready),
            hinted_late: operation(self.hinted_late, other.hinted_late),
        }
    }

    pub fn bytes_unused(self) -> u64 {
        self.bytes_fetched.saturating_sub(self.bytes_used)
    }
}

impl std::fmt::Display for Totals {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} fetched, {} used", text::size(self.bytes_fetched), text::size(self.bytes_used))
    }
}
