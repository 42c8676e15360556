//! Which entry makes room for which. Pure: no clock, no I/O. Times are nanoseconds on any one clock.
//!
//! Training reads each file once per epoch in a new order. With half the data fitting, LRU then hits 15% and
//! never-evict 50%, but never-evict cannot move on to the next dataset. `epoch` gets both. A file that finds the cache
//! full leaves a *ghost* with the times of its reads, and later displaces only what was last used before a *cutoff*:
//!
//! - From its third read on, that is the read before last. A whole epoch lies between then and now, so what has gone
//!   unused since is no part of the data being read.
//! - At its second read it is the first read, so that a new dataset is there for its third job. Less than an epoch may
//!   have passed, so whatever was used along with an entry that has been hit since then is spared: see [`RecentHits`].

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

/// What has gone unused for this long yields to any file.
const IDLE_LIMIT_NS: u64 = 24 * 3600 * 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Eviction {
    /// Keep a stable share of a dataset that is larger than the cache.
    Epoch,
    /// Always evict the least recently used file.
    Lru,
}

/// When the passes over a file began that found the cache full: the latest first, and 0 for "never".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ghost(pub [u64; 3]);

impl Ghost {
    pub fn latest_pass(self) -> u64 {
        self.0[0]
    }

    /// One pass is one read, however many blocks ask: counting each would collapse the rule to LRU.
    pub fn note_pass(&mut self, began: u64) {
        let [latest, previous, _] = self.0;
        if began > latest {
            self.0 = [began, latest, previous];
        }
    }

    /// The time before which an entry must have been last used to yield to the latest pass.
    pub fn cutoff(self, hits: &RecentHits) -> u64 {
        let by_reads = match self.0 {
            [_, first, 0] => first.min(hits.oldest_period_hit_since(first)),
            [_, _, before_last] => before_last,
        };
        by_reads.max(self.latest_pass().saturating_sub(IDLE_LIMIT_NS))
    }
}

/// How old the data is that a job still reads.
///
/// Each entry knows the start of the *period* in which it was last used: a stretch of work that ends with its job, or
/// when the cache runs out of room. A hit shows that the entries of that period, and any later ones, are still wanted.
#[derive(Default)]
pub struct RecentHits {
    /// Sorted. Of two hits, one that is both earlier and in a later period tells nothing, and is left out.
    hits: Vec<Hit>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Hit {
    time: u64,
    period: u64,
}

impl RecentHits {
    const MAX_HITS: usize = 32;

    /// An entry that was last used in `period` was hit at `time`.
    pub fn note(&mut self, period: u64, time: u64) {
        if self.hits.iter().any(|hit| hit.period <= period && hit.time >= time) {
            return;
        }
        self.hits.retain(|hit| hit.period < period || hit.time > time);
        self.hits.push(Hit { time, period });
        self.hits.sort_unstable();
        if self.hits.len() > Self::MAX_HITS {
            let earliest = self.hits.remove(0);
            self.hits[0].period = earliest.period;
        }
    }

    fn oldest_period_hit_since(&self, time: u64) -> u64 {
        self.hits.iter().find(|hit| hit.time > time).map_or(u64::MAX, |hit| hit.period)
    }
}

#[derive(Clone, Copy)]
struct Resident {
    last_used: u64,
    period: u64,
    size: u64,
}

/// A model in memory of a cache that follows the rule, for predictions from a trace.
pub struct Policy<K> {
    eviction: Eviction,
    residents: HashMap<K, Resident>,
    by_age: BTreeSet<(u64, K)>,
    size: u64,
    ghosts: HashMap<K, Ghost>,
    hits: RecentHits,
    period: u64,
}

impl<K: Copy + Ord + Hash> Policy<K> {
    pub fn new(eviction: Eviction) -> Self {
        Self {
            eviction,
            residents: HashMap::new(),
            by_age: BTreeSet::new(),
            size: 0,
            ghosts: HashMap::new(),
            hits: RecentHits::default(),
            period: 0,
        }
    }

    /// The sum of the residents' sizes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Makes `key` a resident of this size, used at `now`.
    pub fn insert(&mut self, key: K, size: u64, now: u64) {
        self.take_out(key);
        self.residents.insert(key, Resident { last_used: now, period: self.period, size });
        self.by_age.insert((now, key));
        self.size += size;
    }

    /// Records a hit. False if `key` is no resident.
    pub fn touch(&mut self, key: K, now: u64) -> bool {
        let Some(resident) = self.residents.get(&key).copied() else { return false };
        self.hits.note(resident.period, now);
        self.insert(key, resident.size, now);
        true
    }

    /// Evicts `key`, which then counts as never read.
    pub fn remove(&mut self, key: K) {
        self.take_out(key);
        self.ghosts.remove(&key);
    }

    fn take_out(&mut self, key: K) {
        if let Some(resident) = self.residents.remove(&key) {
            self.by_age.remove(&(resident.last_used, key));
            self.size -= resident.size;
        }
    }

    /// Records that the cache was full when a pass over `key`, begun at `pass`, wanted room. Returns the time before
    /// which a resident must have been last used to yield.
    pub fn cutoff(&mut self, key: K, pass: u64) -> u64 {
        if self.eviction == Eviction::Lru {
            return u64::MAX;
        }
        self.period = pass;
        let ghost = self.ghosts.entry(key).or_default();
        ghost.note_pass(pass);
        ghost.cutoff(&self.hits)
    }

    /// The least recently used resident other than `spare`, if it was last used before `cutoff`.
    pub fn victim(&self, cutoff: u64, spare: Option<K>) -> Option<K> {
        let &(last_used, key) = self.by_age.iter().find(|(_, key)| Some(*key) != spare)?;
        (last_used < cutoff).then_some(key)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use rand::prelude::*;

    use super::*;

    struct Simulation {
        policy: Policy<u32>,
        capacity: u64,
        now: u64,
        random: StdRng,
    }

    impl Simulation {
        fn new(eviction: Eviction, capacity: u64) -> Self {
            Self { policy: Policy::new(eviction), capacity, now: 0, random: StdRng::seed_from_u64(1) }
        }

        /// The share of hits in one shuffled epoch.
        fn epoch(&mut self, files: Range<u32>) -> f64 {
            let mut order: Vec<u32> = files.collect();
            order.shuffle(&mut self.random);
            order.iter().filter(|&&file| self.read(file)).count() as f64 / order.len() as f64
        }

        fn read(&mut self, file: u32) -> bool {
            self.now += 1;
            if self.policy.touch(file, self.now) {
                return true;
            }
            if self.policy.size() >= self.capacity {
                let cutoff = self.policy.cutoff(file, self.now);
                let Some(victim) = self.policy.victim(cutoff, None) else { return false };
                self.policy.remove(victim);
            }
            self.policy.insert(file, 1, self.now);
            false
        }
    }

    #[test]
    fn epoch_hits_the_whole_share_that_fits() {
        for capacity in [250, 500, 750] {
            let mut cache = Simulation::new(Eviction::Epoch, capacity);
            cache.epoch(0..1000);
            let share = capacity as f64 / 1000.0;
            // Until its first hit, the second epoch looks like that of a new dataset.
            assert!(cache.epoch(0..1000) > share - 0.01);
            for _ in 0..8 {
                assert_eq!(cache.epoch(0..1000), share);
            }
        }
    }

    #[test]
    fn lru_thrashes_on_shuffled_epochs() {
        let mut cache = Simulation::new(Eviction::Lru, 500);
        cache.epoch(0..1000);
        assert!((0.1..0.2).contains(&cache.epoch(0..1000)));
    }

    #[test]
    fn new_dataset_is_there_for_its_third_epoch() {
        let mut cache = Simulation::new(Eviction::Epoch, 500);
        cache.epoch(0..1000);
        let hits: Vec<f64> = (0..4).map(|_| cache.epoch(1000..1400)).collect();
        assert_eq!(hits, [0.0, 0.0, 1.0, 1.0]);
    }

    #[test]
    fn blocks_of_one_pass_are_one_use() {
        let mut policy = Policy::new(Eviction::Epoch);
        policy.insert(1, 1, 5);
        for _ in 0..10 {
            let cutoff = policy.cutoff(2, 10);
            assert_eq!(policy.victim(cutoff, None), None);
        }
    }

    #[test]
    fn resident_unused_for_a_day_yields_at_once() {
        let mut policy = Policy::new(Eviction::Epoch);
        policy.insert(1, 1, 5);
        let cutoff = policy.cutoff(2, IDLE_LIMIT_NS + 6);
        assert_eq!(policy.victim(cutoff, None), Some(1));
        assert_eq!(policy.victim(cutoff, Some(1)), None);
    }
}
