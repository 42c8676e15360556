//! The two clocks, as plain integers that are cheap to store and compare.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds of CLOCK_MONOTONIC, which is also the clock of the trace.
pub fn monotonic_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// The time that has passed since an earlier reading of [`monotonic_ns`].
pub fn since(earlier_ns: u64) -> Duration {
    Duration::from_nanos(monotonic_ns().saturating_sub(earlier_ns))
}

/// Nanoseconds since 1970.
pub fn wall_ns() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}
