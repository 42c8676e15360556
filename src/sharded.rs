//! State that is split by key, so that many cores seldom meet on one lock.

use std::hash::{BuildHasher, Hash};

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxBuildHasher;

pub const SHARDS: usize = 64;

/// A cache line or two of its own, or neighbours would still slow each other.
#[repr(align(128))]
struct Shard<T>(Mutex<T>);

pub struct Sharded<T>(Box<[Shard<T>]>);

impl<T: Default> Default for Sharded<T> {
    fn default() -> Self {
        Self::new(T::default)
    }
}

pub fn shard_of(key: &(impl Hash + ?Sized)) -> usize {
    // Hash tables use the lowest and the highest bits, and must not find those equal within a shard.
    (FxBuildHasher.hash_one(key) >> 40) as usize % SHARDS
}

impl<T> Sharded<T> {
    pub fn new(mut make: impl FnMut() -> T) -> Self {
        Self((0..SHARDS).map(|_| Shard(Mutex::new(make()))).collect())
    }

    pub fn lock(&self, key: &(impl Hash + ?Sized)) -> MutexGuard<'_, T> {
        self.lock_shard(shard_of(key))
    }

    pub fn lock_shard(&self, shard: usize) -> MutexGuard<'_, T> {
        self.0[shard].0.lock()
    }

    /// Locks one shard after the other.
    pub fn each(&self) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.0.iter().map(|shard| shard.0.lock())
    }
}
