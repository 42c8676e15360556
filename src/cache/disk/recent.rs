//! A set of the keys that were seen lately: of a fixed size and without a lock, so a newer key may push one out.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::cache::Key;

const PLACES: usize = 8192;

/// Each key comes with a number, such as a block's or a pass's, and is found only with the same one.
pub struct RecentKeys(Box<[AtomicU64]>);

impl Default for RecentKeys {
    fn default() -> Self {
        Self((0..PLACES).map(|_| AtomicU64::new(0)).collect())
    }
}

impl RecentKeys {
    /// Where the pair goes, and what stands for it there.
    fn place(&self, key: Key, number: u64) -> (&AtomicU64, u64) {
        let digest = key.prefix() ^ number;
        (&self.0[digest as usize % PLACES], digest | 1)
    }

    pub fn insert(&self, key: Key, number: u64) {
        let (place, digest) = self.place(key, number);
        place.store(digest, Relaxed);
    }

    pub fn remove(&self, key: Key, number: u64) {
        let (place, digest) = self.place(key, number);
        let _ = place.compare_exchange(digest, 0, Relaxed, Relaxed);
    }

    pub fn contains(&self, key: Key, number: u64) -> bool {
        let (place, digest) = self.place(key, number);
        place.load(Relaxed) == digest
    }
}
