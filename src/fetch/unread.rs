//! The blocks that were fetched ahead and that no reader has come to yet.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Producer;
use crate::cache::Address;
use crate::sharded::{SHARDS, Sharded};
use crate::stats::read_ahead;

/// 35 MiB in all. Past it, blocks are forgotten and never count as used.
const MAX_PER_SHARD: usize = 1_800_000 / SHARDS;

/// What was fetched ahead of one block, and for whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FetchedAhead {
    pub producer: Producer,
    pub bytes: u32,
}

#[derive(Default)]
pub struct Unread {
    /// By a hash of the whole block's address.
    blocks: Sharded<FxHashMap<u64, FetchedAhead>>,
    /// A mount that was warm from the start never looks.
    is_in_use: AtomicBool,
}

impl Unread {
    pub fn add(&self, address: &Address, producer: Producer) {
        read_ahead::count_fetched(address.length() as u64);
        self.is_in_use.store(true, Relaxed);
        let hash = FxBuildHasher.hash_one(address.whole());
        let mut blocks = self.blocks.lock(&hash);
        if blocks.len() == MAX_PER_SHARD {
            blocks.clear();
        }
        let ahead = blocks.entry(hash).or_insert(FetchedAhead { producer, bytes: 0 });
        ahead.bytes = ahead.bytes.saturating_add(address.length() as u32);
    }

    /// `Some` for the first reader of a block that was fetched ahead.
    pub fn take(&self, address: &Address) -> Option<FetchedAhead> {
        if !self.is_in_use.load(Relaxed) {
            return None;
        }
        let hash = FxBuildHasher.hash_one(address.whole());
        let ahead = self.blocks.lock(&hash).remove(&hash)?;
        read_ahead::count_used(ahead.bytes.into());
        Some(ahead)
    }
}
