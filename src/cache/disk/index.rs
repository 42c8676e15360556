//! What this process knows of the entries: their order of use, and which are pinned. No I/O.
//!
//! It is split by key, so a hit locks one shard. Eviction still takes the oldest entry of them all.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::cache::policy::{Eviction, Policy};
use crate::cache::store::Admission;
use crate::cache::{Address, Key};
use crate::sharded::{SHARDS, Sharded, shard_of};

/// The time of last use of a replaced version.
pub const DEMOTED: u64 = 0;
const MAX_DAMAGED_PER_SHARD: usize = 256;

pub struct Index {
    shards: Sharded<Shard>,
    /// Nothing that a shard could evict was last used before its time here.
    oldest: [AtomicU64; SHARDS],
}

struct Shard {
    /// The entries that are not pinned. The ledger counts the bytes, so all have size 0 here.
    policy: Policy<Key>,
    pins: FxHashMap<Key, Pin>,
    /// Blocks whose room is taken already.
    damaged: FxHashSet<(Key, u64)>,
}

struct Pin {
    file_size: u64,
    /// `None` while it is not stored.
    last_used: Option<NonZeroU64>,
}

impl Shard {
    fn insert(&mut self, key: Key, used: u64) {
        match self.pins.get_mut(&key) {
            Some(pin) => pin.last_used = pin.last_used.max(NonZeroU64::new(used.max(1))),
            None => self.policy.insert(key, 0, used),
        }
    }

    fn contains(&self, key: Key) -> bool {
        self.policy.last_used(key).is_some() || self.pins.get(&key).is_some_and(|pin| pin.last_used.is_some())
    }

    fn unpin(&mut self, key: Key) -> bool {
        let pin = self.pins.remove(&key);
        if let Some(Pin { last_used: Some(used), .. }) = pin {
            self.insert(key, used.get());
        }
        pin.is_some()
    }
}

impl Index {
    pub fn new(eviction: Eviction) -> Self {
        let shard = || Shard {
            policy: Policy::one_of(SHARDS, eviction),
            pins: FxHashMap::default(),
            damaged: FxHashSet::default(),
        };
        Self { shards: Sharded::new(shard), oldest: [const { AtomicU64::new(u64::MAX) }; SHARDS] }
    }

    fn change<T>(&self, shard: usize, change: impl FnOnce(&mut Shard) -> T) -> T {
        let mut locked = self.shards.lock_shard(shard);
        let result = change(&mut locked);
        let oldest = locked.policy.oldest_use_at_least();
        // Shards share these cache lines, and most hits change nothing.
        if self.oldest[shard].load(Relaxed) != oldest {
            self.oldest[shard].store(oldest, Relaxed);
        }
        result
    }

    pub fn contains(&self, key: Key) -> bool {
        self.shards.lock(&key).contains(key)
    }

    pub fn entries(&self) -> u64 {
        let stored_pins = |shard: &Shard| shard.pins.values().filter(|pin| pin.last_used.is_some()).count() as u64;
        self.shards.each().map(|shard| shard.policy.entries() + stored_pins(&shard)).sum()
    }

    /// Records that `key` is stored, and was used no earlier than `used`.
    pub fn insert(&self, key: Key, used: u64) {
        self.change(shard_of(&key), |shard| shard.insert(key, used));
    }

    pub fn touch(&self, key: Key, now: u64) {
        self.change(shard_of(&key), |shard| shard.contains(key).then(|| shard.insert(key, now)));
    }

    /// A pin stays. False if the entry was unknown.
    pub fn remove(&self, key: Key) -> bool {
        self.change(shard_of(&key), |shard| {
            let was_known = shard.contains(key);
            shard.policy.remove(key);
            shard.pins.entry(key).and_modify(|pin| pin.last_used = None);
            was_known
        })
    }

    /// Keeps the entries for which `keep`, given the time of last use, holds.
    pub fn retain(&self, keep: impl Fn(Key, u64) -> bool) {
        for shard in 0..SHARDS {
            self.change(shard, |shard| {
                shard.policy.retain(&keep);
                for (key, pin) in &mut shard.pins {
                    pin.last_used.take_if(|used| !keep(*key, used.get()));
                }
            });
        }
    }

    /// Makes the entry the first to be evicted, unless it is pinned.
    pub fn demote(&self, key: Key) {
        self.change(shard_of(&key), |shard| {
            if shard.policy.remove(key).is_some() {
                shard.insert(key, DEMOTED);
            }
        });
    }

    pub fn pin(&self, key: Key, file_size: u64) {
        self.change(shard_of(&key), |shard| {
            shard.pins.entry(key).or_insert(Pin { file_size, last_used: None });
            if let Some(used) = shard.policy.last_used(key) {
                shard.policy.remove(key);
                shard.insert(key, used);
            }
        });
    }

    /// False if it was not pinned.
    pub fn unpin(&self, key: Key) -> bool {
        self.change(shard_of(&key), |shard| shard.unpin(key))
    }

    pub fn is_pinned(&self, key: Key) -> bool {
        self.shards.lock(&key).pins.contains_key(&key)
    }

    pub fn pin_count(&self) -> u64 {
        self.shards.each().map(|shard| shard.pins.len() as u64).sum()
    }

    /// The pinned files and their sizes. No lock is held between items.
    pub fn pins(&self) -> impl Iterator<Item = (Key, u64)> {
        (0..SHARDS).flat_map(|shard| {
            self.shards.lock_shard(shard).pins.iter().map(|(key, pin)| (*key, pin.file_size)).collect::<Vec<_>>()
        })
    }

    pub fn set_damaged(&self, address: &Address, is_damaged: bool) {
        let (damaged, block) = (&mut self.shards.lock(&address.key).damaged, (address.key, address.index));
        if !is_damaged {
            damaged.remove(&block);
            return;
        }
        if damaged.len() >= MAX_DAMAGED_PER_SHARD {
            // The next read of each finds it again.
            damaged.clear();
        }
        damaged.insert(block);
    }

    pub fn is_damaged(&self, address: &Address) -> bool {
        self.shards.lock(&address.key).damaged.contains(&(address.key, address.index))
    }

    /// The time before which an entry must have been last used to yield to `key`. See [`Policy::cutoff`].
    pub fn cutoff(&self, key: Key, admission: Admission) -> u64 {
        let mut shard = self.shards.lock(&key);
        match admission {
            _ if shard.pins.contains_key(&key) => u64::MAX,
            Admission::Policy { pass } => shard.policy.cutoff(key, pass),
            Admission::Displace { before } => before,
        }
    }

    /// The least recently used entry other than `spare` with its time of use, if that is before `cutoff`.
    pub fn victim(&self, mut cutoff: u64, spare: Option<Key>) -> Option<(Key, u64)> {
        let oldest = |shard: &usize| self.oldest[*shard].load(Relaxed);
        let mut found = None;
        // The likeliest shard first, so that few others need a look.
        for shard in (0..SHARDS).min_by_key(oldest).into_iter().chain(0..SHARDS) {
            let older = |shard: &mut Shard| {
                let key = shard.policy.victim(cutoff, spare)?;
                Some((key, shard.policy.last_used(key)?))
            };
            if oldest(&shard) < cutoff
                && let Some((key, used)) = self.change(shard, older)
            {
                (found, cutoff) = (Some((key, used)), used);
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn victim_is_the_oldest_unpinned_entry_of_all_shards(steps in prop::collection::vec((0..9u8, 0..60u8), 0..300)) {
            let (index, mut used, mut pinned) = (Index::new(Eviction::Epoch), HashMap::new(), HashSet::new());
            for (now, (step, key)) in (1..).zip(steps) {
                let key = Key([key; 16]);
                match step {
                    0..=2 => (index.insert(key, now), used.insert(key, now)).0,
                    3 => (index.touch(key, now), used.entry(key).and_modify(|used| *used = now)).0,
                    4 => prop_assert_eq!(index.remove(key), used.remove(&key).is_some()),
                    5 => (index.pin(key, 1), pinned.insert(key)).0,
                    6 => prop_assert_eq!(index.unpin(key), pinned.remove(&key)),
                    _ => {
                        let unpinned = used.iter().filter(|(other, _)| **other != key && !pinned.contains(*other));
                        let oldest = unpinned.map(|(key, used)| (*key, *used)).min_by_key(|(_, used)| *used);
                        prop_assert_eq!(index.victim(u64::MAX, Some(key)), oldest);
                        prop_assert_eq!(index.victim(oldest.map_or(0, |(_, used)| used), Some(key)), None);
                    }
                }
                prop_assert_eq!(index.contains(key), used.contains_key(&key));
            }
        }
    }
}
