//! The places that bytes come from, and what is counted for each.

use std::hash::Hash;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::PerCpu;
use super::distinct::DistinctSum;

const MAX_ERROR_LENGTH: usize = 1024;

/// Ordered from fastest to slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Memory,
    Disk,
    Http,
    Source,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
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
    /// The bytes among them that found the tier full.
    pub bytes_without_room: u64,
    /// The same with each block counted once, however often it was offered. An estimate.
    pub distinct_bytes_without_room: u64,
    pub used_bytes: u64,
    /// It stays after the tier has recovered.
    pub last_error: Option<String>,
    /// Whether reads go past the tier for now.
    pub bypassed: bool,
}

#[derive(Default)]
struct Counters {
    hits: AtomicU64,
    misses: AtomicU64,
    errors: AtomicU64,
    bytes_read: AtomicU64,
    bytes_written: AtomicU64,
    dropped: AtomicU64,
    bytes_without_room: AtomicU64,
}

#[derive(Default)]
struct State {
    counters: PerCpu<Counters>,
    without_room: Mutex<DistinctSum>,
    used_bytes: AtomicU64,
    last_error: Mutex<Option<String>>,
    bypassed: AtomicBool,
}

static STATES: LazyLock<[State; 4]> = LazyLock::new(Default::default);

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

    fn state(self) -> &'static State {
        &STATES[self as usize]
    }

    fn counters(self) -> &'static Counters {
        self.state().counters.local()
    }

    pub fn count_hit(self, bytes: usize) {
        let counters = self.counters();
        counters.hits.fetch_add(1, Relaxed);
        counters.bytes_read.fetch_add(bytes as u64, Relaxed);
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

    /// Says why a block was dropped: the tier is full, and keeps what it has. Call [`Tier::count_dropped`] too.
    pub fn count_no_room(self, block: impl Hash, bytes: usize) {
        self.counters().bytes_without_room.fetch_add(bytes as u64, Relaxed);
        self.state().without_room.lock().add(block, bytes as u64);
    }

    pub fn set_used(self, bytes: u64) {
        self.state().used_bytes.store(bytes, Relaxed);
    }

    /// Keeps the message for `stats`, which other users may run. It counts nothing: see [`Tier::count_error`].
    pub fn note_error(self, message: &str) {
        let message = message[..message.floor_char_boundary(MAX_ERROR_LENGTH)].to_owned();
        *self.state().last_error.lock() = Some(message);
    }

    pub fn set_bypassed(self, bypassed: bool) {
        self.state().bypassed.store(bypassed, Relaxed);
    }

    pub fn totals(self) -> TierTotals {
        let state = self.state();
        let sum =
            |counter: fn(&Counters) -> &AtomicU64| state.counters.iter().map(|part| counter(part).load(Relaxed)).sum();
        TierTotals {
            hits: sum(|part| &part.hits),
            misses: sum(|part| &part.misses),
            errors: sum(|part| &part.errors),
            bytes_read: sum(|part| &part.bytes_read),
            bytes_written: sum(|part| &part.bytes_written),
            dropped: sum(|part| &part.dropped),
            bytes_without_room: sum(|part| &part.bytes_without_room),
            distinct_bytes_without_room: state.without_room.lock().total(),
            used_bytes: state.used_bytes.load(Relaxed),
            last_error: state.last_error.lock().clone(),
            bypassed: state.bypassed.load(Relaxed),
        }
    }
}
