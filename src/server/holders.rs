//! What the server knows of the mounts that take leases, and so how long one should wait for another.
//!
//! Waiting pays only if the holder fetches about as fast as the waiter would itself. So a holder is
//! measured against the waiter: a source that is slow for everybody makes everybody patient, while a
//! holder that alone is slow is soon passed over, and stays so until it delivers in time again.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use super::entry::Key;
use crate::cache::http::lease::{Holder, MAX_SILENCE, MAX_TERM};

/// How many times its own fetch time a mount waits for another's.
pub const PATIENCE: u32 = 4;
const MIN_TERM: Duration = Duration::from_secs(1);
/// A holder that is faster than this is not passed over, however fast the others are.
const MIN_LAG: Duration = Duration::from_millis(250);
const SAMPLES: usize = 8;
const FORGET_AFTER: Duration = Duration::from_secs(60);
const MAX_HOLDERS: usize = 8192;
const MAX_FETCHES: usize = 32_768;

#[derive(Default)]
pub struct Holders {
    records: HashMap<Holder, Record>,
    /// The sum over the records.
    fetches: usize,
}

struct Record {
    last_seen: Instant,
    /// When each fetch under way began, whether or not it still has its lease.
    fetches: HashMap<Key, Instant>,
    /// How long its latest fetches took, from the grant to the PUT, and the sizes of their bodies.
    samples: VecDeque<(Duration, u64)>,
    /// The last two of those, or twice the age of a lease that lapsed since.
    latest: Option<[Duration; 2]>,
}

/// What one mount should grant another.
pub struct Terms {
    /// For one fetch.
    pub term: Duration,
    /// How long the holder has been taking, if that is too long to wait for it at all.
    pub lag: Option<Duration>,
    /// When the holder counts as dead, unless it is heard from.
    pub silent_at: Instant,
}

impl Record {
    fn slowest(&self) -> Option<Duration> {
        self.samples.iter().map(|(took, _)| *took).max()
    }

    fn largest(&self) -> Option<u64> {
        self.samples.iter().map(|(_, size)| *size).max()
    }

    fn oldest_fetch(&self, now: Instant) -> Duration {
        self.fetches.values().min().map_or(Duration::ZERO, |began| now.saturating_duration_since(*began))
    }
}

impl Holders {
    pub fn seen(&mut self, holder: Holder, now: Instant) {
        if let Some(record) = self.records.get_mut(&holder) {
            record.last_seen = now;
        }
    }

    /// False if there is no room to keep track of it.
    pub fn begin_fetch(&mut self, holder: Holder, key: Key, now: Instant) -> bool {
        if self.fetches >= MAX_FETCHES || (self.records.len() >= MAX_HOLDERS && !self.records.contains_key(&holder)) {
            return false;
        }
        let new = || Record { last_seen: now, fetches: HashMap::new(), samples: VecDeque::new(), latest: None };
        let record = self.records.entry(holder).or_insert_with(new);
        record.last_seen = now;
        self.fetches += usize::from(record.fetches.insert(key, now).is_none());
        true
    }

    /// Returns when the fetch began.
    pub fn end_fetch(&mut self, holder: Holder, key: Key) -> Option<Instant> {
        self.records.get_mut(&holder)?.fetches.remove(&key).inspect(|_| self.fetches -= 1)
    }

    pub fn delivered(&mut self, holder: Holder, key: Key, size: u64, now: Instant) {
        let (Some(began), Some(record)) = (self.end_fetch(holder, key), self.records.get_mut(&holder)) else { return };
        let took = now.saturating_duration_since(began);
        record.samples.truncate(SAMPLES - 1);
        record.samples.push_front((took, size));
        record.latest = Some([took, record.latest.map_or(took, |[last, _]| last)]);
    }

    pub fn lapsed(&mut self, holder: Holder, age: Duration) {
        if let Some(record) = self.records.get_mut(&holder) {
            record.latest = Some([age; 2]);
        }
    }

    /// `None` if the holder is forgotten.
    pub fn terms(&self, holder: Holder, waiter: Holder, now: Instant) -> Option<Terms> {
        let (record, own) = (self.records.get(&holder)?, self.records.get(&waiter));
        // A waiter that has fetched nothing yet goes by the others.
        let others = || {
            let is_alive = |other: &Record| now < other.last_seen + MAX_SILENCE || other.fetches.is_empty();
            self.records.iter().filter(move |(id, other)| **id != holder && is_alive(other)).map(|(_, other)| other)
        };
        // The median, since one of them may have fetched nothing but a quick listing.
        let usual = || {
            let pace = |other: &Record| other.slowest().max(other.fetches.values().map(|began| now - *began).max());
            let mut paces: Vec<_> = others().filter_map(pace).collect();
            paces.sort_unstable();
            others().any(|other| other.slowest().is_some()).then(|| paces[paces.len() / 2])
        };
        let measured = own.and_then(Record::slowest).or_else(usual);
        let expected = match measured {
            Some(took) => took.max(own.map_or(Duration::ZERO, |own| own.oldest_fetch(now))),
            None => others().map(|other| other.oldest_fetch(now)).max().unwrap_or_default(),
        };
        // The time of a listing says little about that of a block.
        let has_fetched_alike =
            |other: &Record| other.largest().is_some_and(|size| size >= record.largest().unwrap_or(0) / 4);
        let is_comparable = own
            .filter(|own| own.slowest().is_some())
            .map_or_else(|| others().any(has_fetched_alike), has_fetched_alike);
        let min_lag = if is_comparable { MIN_LAG } else { MIN_TERM };
        let allowed = expected * PATIENCE;
        // The better of two, since any machine is late once in a while.
        let lag = record.latest.map(|[last, before]| last.min(before)).filter(|lag| *lag >= allowed.max(min_lag));
        Some(Terms { term: allowed.max(MIN_TERM), lag, silent_at: record.last_seen + MAX_SILENCE })
    }

    pub fn forget_old(&mut self, now: Instant) {
        self.records.retain(|_, record| {
            record.fetches.retain(|_, began| now < *began + MAX_TERM);
            record.fetches.shrink_to_fit();
            now < record.last_seen + FORGET_AFTER
        });
        self.fetches = self.records.values().map(|record| record.fetches.len()).sum();
    }
}
