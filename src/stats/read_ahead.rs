//! How much was fetched before anyone asked for it, and how much of that was then read.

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
}

static FETCHED: LazyLock<PerCpu<AtomicU64>> = LazyLock::new(PerCpu::default);
static USED: LazyLock<PerCpu<AtomicU64>> = LazyLock::new(PerCpu::default);

/// Read-ahead has fetched this much from the source or the remote.
pub fn count_fetched(bytes: u64) {
    FETCHED.local().fetch_add(bytes, Relaxed);
}

/// A reader has asked for a block that read-ahead fetched. Call it once for a block, with the block's size.
pub fn count_used(bytes: u64) {
    USED.local().fetch_add(bytes, Relaxed);
}

pub fn totals() -> Totals {
    let sum = |counter: &PerCpu<AtomicU64>| counter.iter().map(|part| part.load(Relaxed)).sum();
    Totals { bytes_used: sum(&USED), bytes_fetched: sum(&FETCHED) }
}

impl Totals {
    pub fn plus(self, other: Self) -> Self {
        Self {
            bytes_fetched: self.bytes_fetched.saturating_add(other.bytes_fetched),
            bytes_used: self.bytes_used.saturating_add(other.bytes_used),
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
