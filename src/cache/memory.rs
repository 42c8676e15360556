//! The memory tier, and the budget that it shares with blocks on their way somewhere.
//!
//! A block is *staged* from its fetch until the kernel has taken all of it, since the kernel reads in
//! smaller pieces and a stream's read-ahead runs before it. Only then is it *kept*, as the tier proper. Staged
//! blocks and [`Reservation`]s use a working allowance first, then take room from the kept ones. A *speculative*
//! block, which no reader has come near yet, gets free room only.
//!
//! A block that the kernel has taken whole, and that another tier holds, would be a third copy. Once the
//! tier has some size, such a block is kept only when it is fetched a second time: growing into fresh
//! pages costs a disk hit a quarter of its speed, and one pass over a dataset would flush the rest.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use lru::LruCache;
use parking_lot::{Condvar, Mutex};

use super::{Address, Block};
use crate::clock::monotonic_ns;
use crate::sharded::{SHARDS, Sharded, shard_of};
use crate::stats::{Op, Tier};
use crate::trace::Span;

/// On top of `--memory-size`, so that a mount without a memory tier still streams.
const WORKING_ALLOWANCE: usize = 32 << 20;
/// Below this, the tier keeps every block.
const KEEP_ALL_BELOW: usize = 32 << 20;
const MAX_PASSED_OVER: NonZeroUsize = NonZeroUsize::new(16_384 / SHARDS).unwrap();
/// The list node, the table slot and the allocator's headers.
const ENTRY_OVERHEAD: usize = 256;
/// A speculative block outlasts the kept ones that were used up to this long after its fetch.
const SPECULATIVE_GRACE_NS: u64 = 60_000_000_000;

#[derive(Clone, Copy)]
pub enum Purpose {
    /// A block being fetched, or waiting to be written to disk.
    Fill,
    /// The same, leaving a part of that budget to readers.
    SpeculativeFill,
    Upload,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Staged,
    Speculative,
    Kept,
}

pub struct Memory {
    size: usize,
    shards: Sharded<Shard>,
    /// By class, as are the next.
    bytes: [AtomicUsize; 3],
    /// When each shard's least recently used block was used, so that the oldest is found without a lock.
    oldest: [[AtomicU64; SHARDS]; 3],
    /// For fills, and for uploads.
    reserved: [AtomicUsize; 2],
    released: (Mutex<()>, Condvar),
}

struct Shard {
    lists: [LruCache<Address, Held>; 3],
    /// Blocks that were not kept when first fetched.
    passed_over: LruCache<Address, ()>,
}

struct Held {
    block: Block,
    origin: Tier,
    /// Whether another tier holds it, or is about to.
    is_spare: bool,
    delivered: usize,
    used: u64,
}

impl Held {
    fn new(block: Block, origin: Tier, is_spare: bool) -> Self {
        Self { block, origin, is_spare, delivered: 0, used: monotonic_ns() }
    }

    fn cost(&self) -> usize {
        self.block.footprint() + ENTRY_OVERHEAD
    }
}

pub struct Reservation {
    memory: Arc<Memory>,
    account: usize,
    bytes: usize,
}

impl Memory {
    pub fn new(size: u64) -> Arc<Self> {
        let shard = || Shard {
            lists: std::array::from_fn(|_| LruCache::unbounded()),
            passed_over: LruCache::sparse(MAX_PASSED_OVER),
        };
        Arc::new(Self {
            size: size as usize,
            shards: Sharded::new(shard),
            bytes: Default::default(),
            oldest: [const { [const { AtomicU64::new(u64::MAX) }; SHARDS] }; 3],
            reserved: Default::default(),
            released: Default::default(),
        })
    }

    fn share(&self, eighths: usize) -> usize {
        self.size.saturating_add(WORKING_ALLOWANCE) / 8 * eighths
    }

    fn bytes(&self, class: Class) -> usize {
        self.bytes[class as usize].load(Relaxed)
    }

    /// How many bytes may be staged at once.
    pub fn staging_capacity(&self) -> usize {
        self.share(3)
    }

    /// What is left for kept and speculative blocks once those in transit have theirs.
    fn room(&self) -> usize {
        let in_transit =
            self.bytes(Class::Staged) + self.reserved.iter().map(|bytes| bytes.load(Relaxed)).sum::<usize>();
        self.size.saturating_sub(in_transit.saturating_sub(WORKING_ALLOWANCE))
    }

    /// How much of a file of this size could be held without evicting anything. Nothing, if it could never fit.
    pub fn free_bytes_for(&self, file_size: u64) -> u64 {
        let free = self.room().saturating_sub(self.bytes(Class::Kept) + self.bytes(Class::Speculative));
        if file_size <= self.size as u64 { free as u64 } else { 0 }
    }

    pub fn contains(&self, address: &Address) -> bool {
        self.shards.lock(address).lists.iter().any(|list| list.contains(address))
    }

    /// The block and the tier that it counts as coming from, for a reader who takes `bytes` of it.
    pub fn get(&self, address: &Address, bytes: usize) -> Option<(Block, Tier)> {
        let _span = (self.size > 0).then(|| Span::start(Op::MemoryGet));
        let mut shard = self.shards.lock(address);
        let take = |class| Some((class, self.take(&mut shard, class, address)?));
        let Some((class, mut held)) = [Class::Staged, Class::Speculative, Class::Kept].into_iter().find_map(take)
        else {
            if self.size > 0 {
                Tier::Memory.count_miss();
            }
            return None;
        };
        let block = held.block.clone();
        held.used = monotonic_ns();
        if class == Class::Kept {
            Tier::Memory.count_hit(bytes);
            self.insert(&mut shard, class, *address, held);
            return Some((block, Tier::Memory));
        }
        let origin = held.origin;
        self.deliver(&mut shard, class, *address, held, bytes);
        drop(shard);
        self.trim();
        Some((block, origin))
    }

    /// Takes a fetched block, `delivered` bytes of which its readers are getting already.
    pub fn put(&self, address: Address, block: Block, origin: Tier, is_spare: bool, delivered: usize) {
        self.put_as(Class::Staged, address, Held::new(block, origin, is_spare), delivered);
    }

    /// Takes a block that nobody has asked for, if there is free room.
    pub fn put_speculative(&self, address: Address, block: Block, origin: Tier) {
        let held = Held::new(block, origin, true);
        if self.free_bytes_for(0) >= held.cost() as u64 {
            self.put_as(Class::Speculative, address, held, 0);
        }
    }

    fn put_as(&self, class: Class, address: Address, held: Held, delivered: usize) {
        let _span = (self.size > 0).then(|| Span::start(Op::MemoryPut));
        let mut shard = self.shards.lock(&address);
        self.take_any(&mut shard, &address);
        self.deliver(&mut shard, class, address, held, delivered);
        drop(shard);
        self.trim();
    }

    pub fn remove(&self, address: &Address) {
        self.take_any(&mut self.shards.lock(address), address);
        self.trim();
    }

    /// Sets memory aside, waiting for it until `deadline` if there is one.
    pub fn reserve(self: &Arc<Self>, purpose: Purpose, bytes: usize, deadline: Option<Instant>) -> Option<Reservation> {
        // A pending block costs bookkeeping however small it is.
        let bytes = bytes + 8 * ENTRY_OVERHEAD;
        let (account, limit) = match purpose {
            Purpose::Fill => (0, self.share(3)),
            Purpose::SpeculativeFill => (0, self.share(2)),
            Purpose::Upload => (1, self.share(2)),
        };
        let add = |reserved: usize| Some(reserved + bytes).filter(|total| *total <= limit);
        while self.reserved[account].fetch_update(Relaxed, Relaxed, add).is_err() {
            // A release takes no lock, so its signal can be missed.
            let next_look = deadline.filter(|deadline| *deadline > Instant::now())?;
            let next_look = next_look.min(Instant::now() + std::time::Duration::from_millis(10));
            self.released.1.wait_until(&mut self.released.0.lock(), next_look);
        }
        self.trim();
        Some(Reservation { memory: self.clone(), account, bytes })
    }

    fn deliver(&self, shard: &mut Shard, class: Class, address: Address, mut held: Held, bytes: usize) {
        held.delivered += bytes;
        if held.delivered < held.block.data().len() {
            return self.insert(shard, class, address, held);
        }
        let is_passed_over =
            held.is_spare && self.bytes(Class::Kept) >= KEEP_ALL_BELOW && shard.passed_over.put(address, ()).is_none();
        if !is_passed_over {
            self.keep(shard, address, held);
        }
    }

    fn keep(&self, shard: &mut Shard, address: Address, held: Held) {
        if self.size > 0 {
            Tier::Memory.count_written(held.block.data().len());
            self.insert(shard, Class::Kept, address, Held { used: monotonic_ns(), ..held });
        }
    }

    fn insert(&self, shard: &mut Shard, class: Class, address: Address, held: Held) {
        self.bytes[class as usize].fetch_add(held.cost(), Relaxed);
        shard.lists[class as usize].put(address, held);
        self.publish_oldest(shard, class, &address);
    }

    fn take(&self, shard: &mut Shard, class: Class, address: &Address) -> Option<Held> {
        let held = shard.lists[class as usize].pop(address)?;
        self.bytes[class as usize].fetch_sub(held.cost(), Relaxed);
        self.publish_oldest(shard, class, address);
        Some(held)
    }

    fn take_any(&self, shard: &mut Shard, address: &Address) {
        [Class::Staged, Class::Speculative, Class::Kept].into_iter().find_map(|class| self.take(shard, class, address));
    }

    fn publish_oldest(&self, shard: &Shard, class: Class, address: &Address) {
        let used = shard.lists[class as usize].peek_lru().map_or(u64::MAX, |(_, held)| held.used);
        let published = &self.oldest[class as usize][shard_of(address)];
        if published.load(Relaxed) != used {
            published.store(used, Relaxed);
        }
    }

    /// When the least recently used block of a class was used, and its shard.
    fn oldest(&self, class: Class) -> (u64, usize) {
        self.oldest[class as usize].iter().map(|used| used.load(Relaxed)).zip(0..).min().unwrap_or((u64::MAX, 0))
    }

    /// False if the class is empty.
    fn demote_oldest(&self, class: Class) -> bool {
        let (used, shard) = self.oldest(class);
        let mut shard = self.shards.lock_shard(shard);
        if let Some(address) = shard.lists[class as usize].peek_lru().map(|(address, _)| *address)
            && let Some(held) = self.take(&mut shard, class, &address).filter(|_| class == Class::Staged)
        {
            self.keep(&mut shard, address, held);
        }
        used != u64::MAX
    }

    fn trim(&self) {
        while self.bytes(Class::Staged) > self.staging_capacity() && self.demote_oldest(Class::Staged) {}
        while self.bytes(Class::Kept) + self.bytes(Class::Speculative) > self.room() {
            let speculative = self.oldest(Class::Speculative).0.saturating_add(SPECULATIVE_GRACE_NS);
            if !self.demote_oldest(if speculative < self.oldest(Class::Kept).0 {
                Class::Speculative
            } else {
                Class::Kept
            }) {
                break;
            }
        }
        Tier::Memory.set_used((self.bytes(Class::Kept) + self.bytes(Class::Speculative)) as u64);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.memory.reserved[self.account].fetch_sub(self.bytes, Relaxed);
        self.memory.released.1.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::{BLOCK_SIZE, Key};

    const BLOCK: usize = BLOCK_SIZE as usize;

    fn block(index: u64) -> (Address, Block) {
        let address = Address::in_file(Key([1; 16]), 1 << 40, index);
        (address, Block::from_source(&address, vec![0; BLOCK]))
    }

    fn put(memory: &Memory, index: u64, delivered: usize) -> Address {
        let (address, block) = block(index);
        memory.put(address, block, Tier::Source, false, delivered);
        address
    }

    #[test]
    fn without_a_tier_a_block_stays_only_until_it_is_read_whole() {
        let memory = Memory::new(0);
        let address = put(&memory, 0, BLOCK / 2);
        assert_eq!(memory.get(&address, BLOCK / 2).map(|(_, tier)| tier), Some(Tier::Source));
        assert!(!memory.contains(&address));
    }

    #[test]
    fn block_from_another_tier_must_be_wanted_twice_to_grow_a_large_tier() {
        let memory = Memory::new(1 << 30);
        let read_from_disk = |index| {
            let (address, block) = block(index);
            memory.put(address, block, Tier::Disk, true, BLOCK);
            memory.contains(&address)
        };
        assert!((0..32).all(read_from_disk));
        assert_eq!([read_from_disk(32), read_from_disk(32)], [false, true]);
        assert!(memory.contains(&put(&memory, 33, BLOCK)));
    }

    #[test]
    fn blocks_in_transit_take_their_room_from_the_tier() {
        let size = 64 * BLOCK;
        let memory = Memory::new(size as u64);
        for index in 0..150 {
            put(&memory, index, if index < 80 { BLOCK } else { 0 });
        }
        let reserve_all = |purpose| std::iter::from_fn(|| memory.reserve(purpose, BLOCK, None)).collect::<Vec<_>>();
        let held = [reserve_all(Purpose::Fill), reserve_all(Purpose::Upload)];
        let in_lists: usize =
            memory.shards.each().map(|shard| shard.lists.iter().map(LruCache::len).sum::<usize>()).sum();
        let blocks = in_lists + held[0].len() + held[1].len();
        assert!((size..=size + WORKING_ALLOWANCE).contains(&(blocks * BLOCK)), "{blocks} blocks");
    }

    #[test]
    fn least_recently_used_block_goes_first_whichever_shard_has_it() {
        let memory = Memory::new(4 * BLOCK_SIZE + 4096);
        let addresses = [0, 1, 2, 3].map(|index| put(&memory, index, BLOCK));
        memory.get(&addresses[0], 1);
        put(&memory, 4, BLOCK);
        assert_eq!(addresses.map(|address| memory.contains(&address)), [true, false, true, true]);
    }

    #[test]
    fn speculative_block_evicts_nothing_and_outlasts_kept_ones() {
        let memory = Memory::new(2 * BLOCK_SIZE + 4096);
        let guess = |index| {
            let (address, block) = block(index);
            memory.put_speculative(address, block, Tier::Source);
            address
        };
        let addresses = [guess(0), put(&memory, 1, BLOCK), guess(2)];
        assert_eq!(addresses.map(|address| memory.contains(&address)), [true, true, false]);
        put(&memory, 3, BLOCK);
        assert_eq!(addresses.map(|address| memory.contains(&address)), [true, false, false]);
    }
}
