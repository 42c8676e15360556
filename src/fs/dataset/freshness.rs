//! How long a check of the source counts.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::clock::{monotonic_ns, since};
use crate::fs::Config;

pub const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// Where other users read, so that withdrawn access ends within a minute.
const MAX_AGE_FOR_OTHERS: Duration = Duration::from_secs(55);
/// The server remembers a lease for no longer.
const MAX_SHARED_AGE: Duration = Duration::from_secs(600);

/// When a check began, or an earlier time, on the monotonic clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CheckTime(pub u64);

impl CheckTime {
    /// For what only a stored listing says.
    pub const NEVER: Self = Self(0);

    pub fn now() -> Self {
        Self(monotonic_ns())
    }
}

pub struct Freshness {
    trusts_listings: bool,
    max_age: Option<Duration>,
    /// When the mount started, or was last told of a change.
    last_change: AtomicU64,
}

impl Freshness {
    pub fn new(config: &Config) -> Self {
        let expires = config.checks_hits() && !config.trust_listings;
        Self {
            trusts_listings: config.trust_listings,
            max_age: expires.then(|| MAX_AGE_FOR_OTHERS.min(config.listing_max_age)),
            last_change: monotonic_ns().into(),
        }
    }

    /// `None` if a check counts for as long as the mount.
    pub fn max_age(&self) -> Option<Duration> {
        self.max_age
    }

    /// How much longer the check counts, and so how long the kernel may keep its result.
    pub fn time_left(&self, checked: CheckTime) -> Duration {
        if self.trusts_listings {
            return FOREVER;
        }
        if checked == CheckTime::NEVER {
            return Duration::ZERO;
        }
        self.max_age.map_or(FOREVER, |max_age| max_age.saturating_sub(since(checked.0)))
    }

    pub fn counts(&self, checked: CheckTime) -> bool {
        !self.time_left(checked).is_zero()
    }

    /// Whether the check was really made, and after the last change that the mount was told of.
    pub fn is_up_to_date(&self, checked: CheckTime) -> bool {
        checked.0 >= self.last_change.load(Relaxed) && self.counts(checked)
    }

    /// Another machine's check counts if it began after this.
    pub fn earliest_shared(&self) -> CheckTime {
        // A check that arrives with most of its time gone would soon be made again.
        let oldest = self.max_age.map_or(MAX_SHARED_AGE, |max_age| max_age / 4);
        let earliest = monotonic_ns().saturating_sub(oldest.as_nanos() as u64);
        CheckTime(earliest.max(self.last_change.load(Relaxed)))
    }

    pub fn note_change(&self) {
        self.last_change.fetch_max(monotonic_ns(), Relaxed);
    }
}
