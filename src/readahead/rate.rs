//! `--background-rate`: how fast read-ahead across files and prefetch may take bytes from the source.
//!
//! Nobody knows beforehand which tier will answer, so a block is paid for first, and refunded if another did.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::clock::monotonic_ns;

/// How much of an idle time can be made up for.
const BURST_NS: u64 = 100_000_000;

pub struct Rate {
    bytes_per_second: Option<NonZeroU64>,
    /// The time up to which the bytes taken so far have used the rate.
    paid_until: AtomicU64,
}

impl Rate {
    pub fn new(bytes_per_second: Option<NonZeroU64>) -> Self {
        Self { bytes_per_second, paid_until: AtomicU64::new(0) }
    }

    fn cost(&self, bytes: u64) -> Option<u64> {
        Some(bytes * 1_000_000_000 / self.bytes_per_second?)
    }

    /// Takes the bytes, or says how long to wait.
    pub fn take(&self, bytes: u64) -> Result<(), Duration> {
        self.take_at(bytes, monotonic_ns())
    }

    fn take_at(&self, bytes: u64, now: u64) -> Result<(), Duration> {
        let Some(cost) = self.cost(bytes) else { return Ok(()) };
        let pay = |until: u64| (until <= now).then(|| until.max(now.saturating_sub(BURST_NS)) + cost);
        self.paid_until.fetch_update(Relaxed, Relaxed, pay).map(drop).map_err(|until| Duration::from_nanos(until - now))
    }

    pub fn refund(&self, bytes: u64) {
        self.cost(bytes)
            .into_iter()
            .for_each(|cost| _ = self.paid_until.update(Relaxed, Relaxed, |until| until.saturating_sub(cost)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ten_seconds_allow_ten_seconds_of_bytes_and_refunds_are_free() {
        let rate = Rate::new(NonZeroU64::new(1000));
        let taken = |from: u64, each: fn(&Rate)| {
            (from..from + 10_000)
                .filter(|ms| rate.take_at(100, ms * 1_000_000).is_ok())
                .inspect(|_| each(&rate))
                .count()
        };
        assert_eq!(taken(50_000, |_| ()), 101);
        assert_eq!(taken(70_000, |rate| rate.refund(100)), 10_000);
    }
}
