//! The blocks that were read ahead and that no reader has taken yet.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustc_hash::{FxBuildHasher, FxHashSet};

use crate::cache::Address;
use crate::sharded::{SHARDS, Sharded};
use crate::stats::read_ahead;

/// 18 MiB in all. Past it, blocks are forgotten and never count as used.
const MAX_PER_SHARD: usize = 1_800_000 / SHARDS;

#[derive(Default)]
pub struct Unread {
    hashes: Sharded<FxHashSet<u64>>,
    /// A mount that was warm from the start never looks.
    is_in_use: AtomicBool,
}

impl Unread {
    pub fn add(&self, address: &Address) {
        read_ahead::count_fetched(address.length() as u64);
        self.is_in_use.store(true, Relaxed);
        let mut hashes = self.hashes.lock(address);
        if hashes.len() == MAX_PER_SHARD {
            hashes.clear();
        }
        hashes.insert(FxBuildHasher.hash_one(address));
    }

    /// True for the first reader of a block that was read ahead.
    pub fn take(&self, address: &Address) -> bool {
        let was_unread =
            self.is_in_use.load(Relaxed) && self.hashes.lock(address).remove(&FxBuildHasher.hash_one(address));
        if was_unread {
            read_ahead::count_used(address.length() as u64);
        }
        was_unread
    }
}
