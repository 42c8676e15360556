//! The memory tier, and the budget that it shares with blocks on their way somewhere.
//!
//! A block is *staged* from its fetch until the kernel has taken all of it, since the kernel reads in
//! smaller pieces and a stream's read-ahead runs before it. Only then is it *cached*, in the tier proper. Staged
//! blocks and [`Reservation`]s use a working allowance first, then take room from the kept ones. A *speculative*
//! block, which no reader has come near yet, gets free room only.
//!
//! A block that the kernel has taken whole, and that another tier holds, would be a third copy. Once the
//! tier has some size, such a block is kept only when it is fetched a second time: growing into fresh
//! pages costs a disk hit a quarter of its speed, and one pass over a dataset would flush the rest.

use std::collections::hash_map::Entry;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use lru::LruCache;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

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
    Cached,
}

const CLASSES: [Class; 3] = [Class::Staged, Class::Speculative, Class::Cached];

pub struct Memory {
    size: usize,
    /// By the address of the whole block.
    shards: Sharded<Shard>,
    /// By class, as are the next.
    bytes: [AtomicUsize; 3],
    /// When each shard's least recently used block was used, so that the oldest is found without a lock.
    oldest: [[AtomicU64; SHARDS]; 3],
    /// For fills, and for uploads.
    reserved: [AtomicUsize; 2],
    released: Notify,
}

struct Shard {
    lists: [LruCache<Address, Held>; 3],
    /// Blocks that were not kept when first fetched.
    passed_over: LruCache<Address, ()>,
    /// The parts that the lists hold of each block.
    parts: FxHashMap<Address, Vec<Address>>,
}

impl Shard {
    /// What is held that covers these bytes.
    fn covering(&self, address: &Address) -> Option<(Class, Address)> {
        let whole = address.whole();
        let class_of = |held: Address| {
            CLASSES.into_iter().find(|class| self.lists[*class as usize].contains(&held)).map(|class| (class, held))
        };
        class_of(whole).or_else(|| class_of(*self.parts.get(&whole)?.iter().find(|part| part.contains(address))?))
    }
}

/// Bytes, with their address and the tier that they count as coming from.
#[derive(Clone)]
pub struct Found {
    pub address: Address,
    pub block: Block,
    pub tier: Tier,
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
            parts: FxHashMap::default(),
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
        let free = self.room().saturating_sub(self.bytes(Class::Cached) + self.bytes(Class::Speculative));
        if file_size <= self.size as u64 { free as u64 } else { 0 }
    }

    pub fn contains(&self, address: &Address) -> bool {
        self.shards.lock(&address.whole()).covering(address).is_some()
    }

    /// What covers `address`, for a reader who takes `bytes` of it.
    pub fn get(&self, address: &Address, bytes: usize) -> Option<Found> {
        let _span = (self.size > 0).then(|| Span::start(Op::MemoryGet));
        let mut shard = self.shards.lock(&address.whole());
        let Some((class, address)) = shard.covering(address) else {
            if self.size > 0 {
                Tier::Memory.count_miss();
            }
            return None;
        };
        if class == Class::Cached {
            let held = shard.lists[class as usize].get_mut(&address)?;
            held.used = monotonic_ns();
            let block = held.block.clone();
            self.publish_oldest(&shard, class, &address);
            Tier::Memory.count_hit(bytes);
            return Some(Found { address, block, tier: Tier::Memory });
        }
        let mut held = self.take(&mut shard, class, &address)?;
        let block = held.block.clone();
        held.used = monotonic_ns();
        let tier = held.origin;
        self.deliver(&mut shard, class, address, held, bytes);
        drop(shard);
        self.trim();
        Some(Found { address, block, tier })
    }

    /// Takes a fetched block, `delivered` bytes of which its readers are getting already.
    pub fn put(&self, found: Found, is_spare: bool, delivered: usize) {
        self.put_as(Class::Staged, found.address, Held::new(found.block, found.tier, is_spare), delivered);
    }

    /// Takes a block that nobody has asked for, if there is free room. Few are worth it if the disk has them too.
    pub fn put_speculative(&self, found: Found, is_on_disk: bool) {
        let held = Held::new(found.block, found.tier, true);
        let is_worth_it = !is_on_disk || self.bytes(Class::Speculative) < KEEP_ALL_BELOW;
        if is_worth_it && self.free_bytes_for(0) >= held.cost() as u64 {
            self.put_as(Class::Speculative, found.address, held, 0);
        }
    }

    /// Takes a piece that the disk has, of which a reader wanted a little. Most are never wanted again.
    pub fn put_if_repeated(&self, found: &Found) {
        let is_repeated = self.shards.lock(&found.address.whole()).passed_over.put(found.address, ()).is_some();
        if is_repeated {
            self.put(found.clone(), false, found.block.data().len());
        }
    }

    fn put_as(&self, class: Class, address: Address, held: Held, delivered: usize) {
        let _span = (self.size > 0).then(|| Span::start(Op::MemoryPut));
        let mut shard = self.shards.lock(&address.whole());
        self.take_covered(&mut shard, &address);
        self.deliver(&mut shard, class, address, held, delivered);
        drop(shard);
        self.trim();
    }

    /// Drops what lies within `address`.
    pub fn remove(&self, address: &Address) {
        self.take_covered(&mut self.shards.lock(&address.whole()), address);
        self.trim();
    }

    /// Sets memory aside, if there is any.
    pub fn reserve(self: &Arc<Self>, purpose: Purpose, bytes: usize) -> Option<Reservation> {
        // A pending block costs bookkeeping however small it is.
        let bytes = bytes + 8 * ENTRY_OVERHEAD;
        let (account, limit) = match purpose {
            Purpose::Fill => (0, self.share(3)),
            Purpose::SpeculativeFill => (0, self.share(2)),
            Purpose::Upload => (1, self.share(2)),
        };
        let add = |reserved: usize| Some(reserved + bytes).filter(|total| *total <= limit);
        self.reserved[account].fetch_update(Relaxed, Relaxed, add).ok()?;
        self.trim();
        Some(Reservation { memory: self.clone(), account, bytes })
    }

    pub async fn reserve_when_free(self: &Arc<Self>, purpose: Purpose, bytes: usize) -> Reservation {
        loop {
            let released = self.released.notified();
            if let Some(reservation) = self.reserve(purpose, bytes) {
                return reservation;
            }
            released.await;
        }
    }

    fn deliver(&self, shard: &mut Shard, class: Class, address: Address, mut held: Held, bytes: usize) {
        held.delivered += bytes;
        if held.delivered < held.block.data().len() {
            return self.insert(shard, class, address, held);
        }
        let is_passed_over = held.is_spare
            && self.bytes(Class::Cached) >= KEEP_ALL_BELOW
            && shard.passed_over.put(address, ()).is_none();
        if !is_passed_over {
            self.keep(shard, address, held);
        }
    }

    fn keep(&self, shard: &mut Shard, address: Address, held: Held) {
        if self.size > 0 {
            Tier::Memory.count_written(held.block.data().len());
            self.insert(shard, Class::Cached, address, Held { used: monotonic_ns(), ..held });
        }
    }

    fn insert(&self, shard: &mut Shard, class: Class, address: Address, held: Held) {
        self.bytes[class as usize].fetch_add(held.cost(), Relaxed);
        shard.lists[class as usize].put(address, held);
        if !address.is_whole() {
            shard.parts.entry(address.whole()).or_default().push(address);
        }
        self.publish_oldest(shard, class, &address);
    }

    fn take(&self, shard: &mut Shard, class: Class, address: &Address) -> Option<Held> {
        let held = shard.lists[class as usize].pop(address)?;
        self.bytes[class as usize].fetch_sub(held.cost(), Relaxed);
        if !address.is_whole()
            && let Entry::Occupied(mut parts) = shard.parts.entry(address.whole())
        {
            parts.get_mut().retain(|part| part != address);
            if parts.get().is_empty() {
                parts.remove();
            }
        }
        self.publish_oldest(shard, class, address);
        Some(held)
    }

    fn take_covered(&self, shard: &mut Shard, address: &Address) {
        let parts = shard.parts.get(&address.whole()).into_iter().flatten();
        let covered: Vec<Address> = parts.filter(|part| address.contains(part)).copied().collect();
        for held in covered.iter().chain([address]) {
            for class in CLASSES {
                self.take(shard, class, held);
            }
        }
    }

    fn publish_oldest(&self, shard: &Shard, class: Class, address: &Address) {
        let used = shard.lists[class as usize].peek_lru().map_or(u64::MAX, |(_, held)| held.used);
        let published = &self.oldest[class as usize][shard_of(&address.whole())];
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
        while self.bytes(Class::Cached) + self.bytes(Class::Speculative) > self.room() {
            let speculative = self.oldest(Class::Speculative).0.saturating_add(SPECULATIVE_GRACE_NS);
            let class = if speculative < self.oldest(Class::Cached).0 { Class::Speculative } else { Class::Cached };
            if !self.demote_oldest(class) {
                break;
            }
        }
        Tier::Memory.set_used((self.bytes(Class::Cached) + self.bytes(Class::Speculative)) as u64);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.memory.reserved[self.account].fetch_sub(self.bytes, Relaxed);
        self.memory.released.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::{BLOCK_SIZE, Key};

    const BLOCK: usize = BLOCK_SIZE as usize;

    fn block(index: u64, tier: Tier) -> Found {
        found(Address::in_file(Key([1; 16]), 1 << 40, index), tier)
    }

    fn found(address: Address, tier: Tier) -> Found {
        Found { address, block: Block::from_source(&address, vec![0; address.length()]), tier }
    }

    fn put(memory: &Memory, index: u64, delivered: usize) -> Address {
        let found = block(index, Tier::Source);
        memory.put(found.clone(), false, delivered);
        found.address
    }

    #[test]
    fn part_serves_what_lies_within_it_until_its_block_replaces_it() {
        let memory = Memory::new(1 << 30);
        let whole = block(0, Tier::Source).address;
        let [part, inside, across] = [100_000..200_000, 150_000..150_001, 190_000..300_000].map(|of| whole.part(&of));
        memory.put(found(part, Tier::Source), false, 0);
        let covering = |address| memory.get(&address, 1).map(|found| found.address);
        assert_eq!([inside, across, whole].map(covering), [Some(part), None, None]);
        put(&memory, 0, 0);
        assert_eq!([inside, across].map(covering), [Some(whole); 2]);
        memory.remove(&whole);
        assert!(!memory.contains(&inside) && memory.shards.each().all(|shard| shard.parts.is_empty()));
    }

    #[test]
    fn without_a_tier_a_block_stays_only_until_it_is_read_whole() {
        let memory = Memory::new(0);
        let address = put(&memory, 0, BLOCK / 2);
        assert_eq!(memory.get(&address, BLOCK / 2).map(|found| found.tier), Some(Tier::Source));
        assert!(!memory.contains(&address));
    }

    #[test]
    fn block_from_another_tier_must_be_wanted_twice_to_grow_a_large_tier() {
        let memory = Memory::new(1 << 30);
        let read_from_disk = |index| {
            let found = block(index, Tier::Disk);
            memory.put(found.clone(), true, BLOCK);
            memory.contains(&found.address)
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
        let reserve_all = |purpose| std::iter::from_fn(|| memory.reserve(purpose, BLOCK)).collect::<Vec<_>>();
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
            let found = block(index, Tier::Source);
            memory.put_speculative(found.clone(), false);
            found.address
        };
        let addresses = [guess(0), put(&memory, 1, BLOCK), guess(2)];
        assert_eq!(addresses.map(|address| memory.contains(&address)), [true, true, false]);
        put(&memory, 3, BLOCK);
        assert_eq!(addresses.map(|address| memory.contains(&address)), [true, false, false]);
    }
}
