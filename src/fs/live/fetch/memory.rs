//! The memory tier, and the budget that it shares with blocks on their way somewhere.
//!
//! A block is *staged* from its fetch until the kernel has taken all of it, since the kernel reads in
//! smaller pieces and read-ahead runs before it. Only then is it *kept*, as the tier proper. Staged
//! blocks and [`Reservation`]s use a working allowance first, then take room from the kept ones.
//!
//! A block that the kernel has taken whole, and that another tier holds, would be a third copy. Once the
//! tier has some size, such a block is kept only when it is fetched a second time: growing into fresh
//! pages costs a disk hit a quarter of its speed, and one pass over a dataset would flush the rest.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Instant;

use lru::LruCache;
use parking_lot::{Condvar, Mutex};

use crate::cache::{Address, Block};
use crate::stats::{Op, Tier};
use crate::trace::Span;

/// On top of `--memory-size`, so that a mount without a memory tier still streams.
const WORKING_ALLOWANCE: usize = 32 << 20;
/// Below this, the tier keeps every block.
const KEEP_ALL_BELOW: usize = 32 << 20;
const MAX_PASSED_OVER: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
/// The list node, the table slot and the allocator's headers.
const ENTRY_OVERHEAD: usize = 256;

#[derive(Clone, Copy)]
pub enum Purpose {
    /// A block being fetched, or waiting to be written to disk.
    Fill,
    Upload,
}

pub struct Memory {
    size: usize,
    state: Mutex<State>,
    released: Condvar,
}

struct State {
    kept: LruCache<Address, Block>,
    kept_bytes: usize,
    staged: LruCache<Address, Staged>,
    staged_bytes: usize,
    reserved: [usize; 2],
    /// Blocks that were not kept when first fetched.
    passed_over: LruCache<Address, ()>,
}

struct Staged {
    block: Block,
    origin: Tier,
    delivered: usize,
}

pub struct Reservation {
    memory: Arc<Memory>,
    purpose: Purpose,
    bytes: usize,
}

fn cost(block: &Block) -> usize {
    block.footprint() + ENTRY_OVERHEAD
}

impl Memory {
    pub fn new(size: u64) -> Arc<Self> {
        let (kept, staged) = (LruCache::unbounded(), LruCache::unbounded());
        let passed_over = LruCache::sparse(MAX_PASSED_OVER);
        let state = Mutex::new(State { kept, kept_bytes: 0, staged, staged_bytes: 0, reserved: [0; 2], passed_over });
        Arc::new(Self { size: size as usize, state, released: Condvar::new() })
    }

    fn share(&self, eighths: usize) -> usize {
        self.size.saturating_add(WORKING_ALLOWANCE) / 8 * eighths
    }

    /// How many bytes may be staged at once.
    pub fn staging_capacity(&self) -> usize {
        self.share(3)
    }

    pub fn contains(&self, address: &Address) -> bool {
        let state = self.state.lock();
        state.kept.contains(address) || state.staged.contains(address)
    }

    /// The block and the tier that it counts as coming from, for a reader who takes `bytes` of it.
    pub fn get(&self, address: &Address, bytes: usize) -> Option<(Block, Tier)> {
        let _span = (self.size > 0).then(|| Span::start(Op::MemoryGet));
        let mut state = self.state.lock();
        if let Some(staged) = state.staged.get(address) {
            let found = (staged.block.clone(), staged.origin);
            self.deliver(&mut state, address, bytes);
            return Some(found);
        }
        let block = state.kept.get(address).cloned();
        match block {
            Some(_) => Tier::Memory.count_hit(bytes),
            None if self.size > 0 => Tier::Memory.count_miss(),
            None => {}
        }
        block.map(|block| (block, Tier::Memory))
    }

    /// Takes a fetched block, `delivered` bytes of which its readers are getting already.
    pub fn put(&self, address: Address, block: Block, origin: Tier, delivered: usize) {
        let _span = (self.size > 0).then(|| Span::start(Op::MemoryPut));
        let mut state = self.state.lock();
        state.remove(&address);
        state.staged_bytes += cost(&block);
        state.staged.put(address, Staged { block, origin, delivered: 0 });
        self.deliver(&mut state, &address, delivered);
        self.trim(&mut state);
    }

    pub fn remove(&self, address: &Address) {
        self.state.lock().remove(address);
    }

    /// Sets memory aside, waiting for it until `deadline` if there is one.
    pub fn reserve(self: &Arc<Self>, purpose: Purpose, bytes: usize, deadline: Option<Instant>) -> Option<Reservation> {
        // A pending block costs bookkeeping however small it is.
        let bytes = bytes + 8 * ENTRY_OVERHEAD;
        let limit = match purpose {
            Purpose::Fill => self.share(3),
            Purpose::Upload => self.share(2),
        };
        let mut state = self.state.lock();
        while state.reserved[purpose as usize] + bytes > limit {
            if self.released.wait_until(&mut state, deadline?).timed_out() {
                return None;
            }
        }
        state.reserved[purpose as usize] += bytes;
        self.trim(&mut state);
        Some(Reservation { memory: self.clone(), purpose, bytes })
    }

    fn deliver(&self, state: &mut State, address: &Address, bytes: usize) {
        let Some(staged) = state.staged.peek_mut(address) else { return };
        staged.delivered += bytes;
        if staged.delivered >= staged.block.data().len()
            && let Some(staged) = state.staged.pop(address)
        {
            let is_spare = staged.origin != Tier::Source && state.kept_bytes >= KEEP_ALL_BELOW;
            if is_spare && state.passed_over.put(*address, ()).is_none() {
                state.staged_bytes -= cost(&staged.block);
            } else {
                self.keep(state, *address, staged.block);
                self.trim(state);
            }
        }
    }

    fn keep(&self, state: &mut State, address: Address, block: Block) {
        state.staged_bytes -= cost(&block);
        if self.size > 0 {
            Tier::Memory.count_written(block.data().len());
            state.kept_bytes += cost(&block);
            state.kept.put(address, block);
        }
    }

    fn trim(&self, state: &mut State) {
        while state.staged_bytes > self.staging_capacity()
            && let Some((address, staged)) = state.staged.pop_lru()
        {
            self.keep(state, address, staged.block);
        }
        let in_transit = state.staged_bytes + state.reserved.iter().sum::<usize>();
        let room = self.size.saturating_sub(in_transit.saturating_sub(WORKING_ALLOWANCE));
        while state.kept_bytes > room
            && let Some((_, block)) = state.kept.pop_lru()
        {
            state.kept_bytes -= cost(&block);
        }
        Tier::Memory.set_used(state.kept_bytes as u64);
    }
}

impl State {
    fn remove(&mut self, address: &Address) {
        self.kept_bytes -= self.kept.pop(address).map_or(0, |block| cost(&block));
        self.staged_bytes -= self.staged.pop(address).map_or(0, |staged| cost(&staged.block));
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.memory.state.lock().reserved[self.purpose as usize] -= self.bytes;
        self.memory.released.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::{BLOCK_SIZE, Key};

    const BLOCK: usize = BLOCK_SIZE as usize;

    fn put(memory: &Memory, index: u64, delivered: usize) -> Address {
        let address = Address::in_file(Key([1; 16]), 1 << 40, index);
        memory.put(address, Block::from_source(&address, vec![0; BLOCK]), Tier::Source, delivered);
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
            let address = Address::in_file(Key([1; 16]), 1 << 40, index);
            memory.put(address, Block::from_source(&address, vec![0; BLOCK]), Tier::Disk, BLOCK);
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
        let state = memory.state.lock();
        let blocks = state.kept.len() + state.staged.len() + held[0].len() + held[1].len();
        assert!((size..=size + WORKING_ALLOWANCE).contains(&(blocks * BLOCK)), "{blocks} blocks");
    }
}
