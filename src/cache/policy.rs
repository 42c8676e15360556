//! Which entry makes room for which. Pure: no clock, no I/O. Times are nanoseconds on any one clock.
//!
//! Training reads each file once per epoch in a new order. With half the data fitting, LRU then
//! hits 15% and never-evict 50%, but never-evict cannot move on to the next dataset. `epoch` gets
//! both: a refused entry leaves a ghost with its last two use times, and gets in only when the
//! least recently used resident was last used before the older of the two. A whole epoch lies
//! between that time and now, so such a resident is not part of the data being read.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, Hash};

/// Enough to cover a dataset.
const MAX_GHOSTS: usize = 4_000_000;
/// How many hits may wait for their place in the order of use.
const MAX_UNSORTED: usize = 32;
/// Ghosts die with the process, so short jobs would otherwise never displace anything.
const IDLE_LIMIT_NS: u64 = 24 * 3600 * 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Eviction {
    /// Keep a stable share of a dataset that is larger than the cache.
    Epoch,
    /// Always evict the least recently used file.
    Lru,
}

#[derive(Clone, Copy)]
struct Resident {
    last_used: u64,
    size: u64,
}

pub struct Policy<K> {
    eviction: Eviction,
    residents: HashMap<K, Resident>,
    by_age: BTreeSet<(u64, K)>,
    /// Residents that were used since they took this place in `by_age`.
    unsorted: Vec<(u64, K)>,
    size: u64,
    max_ghosts: usize,
    /// By hash of the key: the current use, then the two before it. 0 is "never".
    ghosts: HashMap<u64, [u64; 3]>,
}

impl<K: Copy + Ord + Hash> Policy<K> {
    pub fn new(eviction: Eviction) -> Self {
        Self::one_of(1, eviction)
    }

    /// For a cache that is split into so many parts, which share the bound on ghosts.
    pub fn one_of(parts: usize, eviction: Eviction) -> Self {
        Self {
            eviction,
            residents: HashMap::new(),
            by_age: BTreeSet::new(),
            unsorted: Vec::new(),
            size: 0,
            max_ghosts: MAX_GHOSTS / parts,
            ghosts: HashMap::new(),
        }
    }

    pub fn entries(&self) -> u64 {
        self.residents.len() as u64
    }

    /// The sum of the residents' sizes.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn last_used(&self, key: K) -> Option<u64> {
        self.residents.get(&key).map(|resident| resident.last_used)
    }

    /// No resident was last used before this.
    pub fn oldest_use_at_least(&self) -> u64 {
        self.by_age.first().map_or(u64::MAX, |(used, _)| *used)
    }

    /// Makes `key` a resident of this size, used no earlier than `used`.
    pub fn insert(&mut self, key: K, size: u64, used: u64) {
        let resident = self.residents.entry(key).or_insert_with(|| {
            self.by_age.insert((used, key));
            Resident { last_used: used, size: 0 }
        });
        self.size = self.size - std::mem::replace(&mut resident.size, size) + size;
        if used > resident.last_used {
            let before = std::mem::replace(&mut resident.last_used, used);
            // The blocks of one file come in a row, and move it once.
            if self.unsorted.last().is_none_or(|(_, last)| *last != key) {
                self.unsorted.push((before, key));
            }
            if self.unsorted.len() == MAX_UNSORTED {
                self.sort();
            }
        }
    }

    fn sort(&mut self) {
        for (place, key) in self.unsorted.drain(..) {
            if self.by_age.remove(&(place, key)) {
                self.by_age.extend(self.residents.get(&key).map(|resident| (resident.last_used, key)));
            }
        }
    }

    /// Records a hit. False if `key` is no resident.
    pub fn touch(&mut self, key: K, now: u64) -> bool {
        let size = self.residents.get(&key).map(|resident| resident.size);
        size.map(|size| self.insert(key, size, now)).is_some()
    }

    /// Returns its size, if it was a resident.
    pub fn remove(&mut self, key: K) -> Option<u64> {
        self.sort();
        let resident = self.residents.remove(&key)?;
        self.by_age.remove(&(resident.last_used, key));
        self.size -= resident.size;
        Some(resident.size)
    }

    /// Keeps the residents for which `keep`, given the time of last use, holds.
    pub fn retain(&mut self, keep: impl Fn(K, u64) -> bool) {
        self.sort();
        let gone: Vec<K> = self.by_age.iter().filter(|(used, key)| !keep(*key, *used)).map(|(_, key)| *key).collect();
        gone.into_iter().for_each(|key| _ = self.remove(key));
    }

    /// Records that the cache was full when a pass over `key`, begun at `pass`, wanted room. Returns
    /// the time before which a resident must have been last used to yield. One pass is one use,
    /// however many blocks ask: counting each would collapse the rule to LRU.
    pub fn cutoff(&mut self, key: K, pass: u64) -> u64 {
        if self.eviction == Eviction::Lru {
            return u64::MAX;
        }
        if self.ghosts.len() >= self.max_ghosts {
            self.forget_oldest_ghosts();
        }
        let uses = self.ghosts.entry(self.residents.hasher().hash_one(key)).or_default();
        if pass > uses[0] {
            *uses = [pass, uses[0], uses[1]];
        }
        uses[2].max(pass.saturating_sub(IDLE_LIMIT_NS))
    }

    /// The old name of [`Policy::cutoff`].
    pub fn claim(&mut self, key: K, pass: u64) -> u64 {
        self.cutoff(key, pass)
    }

    /// The least recently used resident other than `spare`, if it was last used before `cutoff`.
    pub fn victim(&mut self, cutoff: u64, spare: Option<K>) -> Option<K> {
        self.sort();
        let &(last_used, key) = self.by_age.iter().find(|(_, key)| Some(*key) != spare)?;
        (last_used < cutoff).then_some(key)
    }

    fn forget_oldest_ghosts(&mut self) {
        let mut uses: Vec<u64> = self.ghosts.values().map(|uses| uses[0]).collect();
        let cutoff = *uses.select_nth_unstable(self.max_ghosts / 8).1;
        self.ghosts.retain(|_, uses| uses[0] > cutoff);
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
            for _ in 0..8 {
                assert_eq!(cache.epoch(0..1000), capacity as f64 / 1000.0);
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
    fn new_dataset_is_in_after_three_epochs() {
        let mut cache = Simulation::new(Eviction::Epoch, 500);
        cache.epoch(0..1000);
        let hits: Vec<f64> = (0..4).map(|_| cache.epoch(1000..1400)).collect();
        assert_eq!(hits, [0.0, 0.0, 0.0, 1.0]);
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
