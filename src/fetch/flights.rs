//! One fetch per block, however many readers.
//!
//! A flight lasts from the miss until the block is on disk, so that a reader who comes in between
//! still finds it. Lock order: the flights, then the memory tier.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::scheduler::{Priority, Ticket};
use super::{Access, CachedFile, FetchError, Sample};
use crate::cache::memory::Memory;
use crate::cache::{Address, BLOCK_SIZE, Block};
use crate::sharded::Sharded;
use crate::stats::{Op, Tier};
use crate::trace::Task;

/// What a read gets from one block.
pub struct Part {
    pub bytes: Bytes,
    pub tier: Tier,
    pub was_read_ahead: bool,
    pub miss: Option<Sample>,
}

type PartDone = Box<dyn FnOnce(Result<Part, FetchError>) + Send>;

/// A reader who wants some bytes of a block.
pub struct Waiter {
    pub file: Arc<CachedFile>,
    pub access: Access,
    pub was_read_ahead: bool,
    index: u64,
    within: Range<usize>,
    /// Present if the flight is another's.
    waiting: Option<Task>,
    done: PartDone,
}

impl Waiter {
    /// For the bytes of `read` that lie in block `index`.
    pub fn new(file: Arc<CachedFile>, index: u64, read: &Range<u64>, access: Access, done: PartDone) -> Self {
        let [start, end] =
            [read.start, read.end].map(|at| at.saturating_sub(index * BLOCK_SIZE).min(BLOCK_SIZE) as usize);
        Self { file, access, was_read_ahead: false, index, within: start..end, waiting: None, done }
    }

    pub fn address(&self) -> Address {
        self.file.address(self.index)
    }

    pub fn offset(&self) -> u64 {
        self.index * BLOCK_SIZE + self.within.start as u64
    }

    pub fn bytes(&self) -> usize {
        self.within.len()
    }

    /// Ends the wait for another's flight. False if the flight was this reader's own.
    pub fn stop_waiting(&mut self) -> bool {
        self.waiting.take().is_some()
    }

    pub fn serve(self, block: &Block, tier: Tier, miss: Option<Sample>) {
        let bytes = block.data().slice(self.within.clone());
        self.serve_bytes(bytes, tier, miss);
    }

    pub fn serve_bytes(mut self, bytes: Bytes, tier: Tier, miss: Option<Sample>) {
        let miss = if self.stop_waiting() { None } else { miss };
        (self.done)(Ok(Part { bytes, tier, was_read_ahead: self.was_read_ahead, miss }));
    }

    pub fn fail(mut self, error: FetchError) {
        self.stop_waiting();
        (self.done)(Err(error));
    }
}

type Start = Box<dyn FnOnce(Ticket) + Send>;

struct Flight {
    ticket: Ticket,
    waiters: Vec<Waiter>,
    landed: Option<(Block, Tier)>,
    /// Those who need a flight of their own after this one.
    next: Vec<(Ticket, Start)>,
}

impl Flight {
    fn new(ticket: &Ticket) -> Self {
        Self { ticket: ticket.clone(), waiters: Vec::new(), landed: None, next: Vec::new() }
    }
}

pub enum Joined {
    Served,
    Waiting(Ticket),
    /// The caller must now fetch the block.
    Began(Ticket),
}

#[derive(Default)]
pub struct Flights(Sharded<FxHashMap<Address, Flight>>);

impl Flights {
    pub fn join(&self, mut waiter: Waiter, memory: &Memory) -> Joined {
        let address = waiter.address();
        let mut flights = self.0.lock(&address);
        // The block may have landed since the caller looked.
        let in_memory = memory.contains(&address).then(|| memory.get(&address, waiter.bytes())).flatten();
        let (block, tier) = match (in_memory, flights.entry(address)) {
            (Some(found), _) => found,
            (None, Entry::Vacant(vacant)) => {
                let ticket = Ticket::new(Priority::Reader);
                vacant.insert(Flight::new(&ticket)).waiters.push(waiter);
                return Joined::Began(ticket);
            }
            (None, Entry::Occupied(flight)) => match flight.into_mut() {
                Flight { landed: Some(landed), .. } => landed.clone(),
                Flight { waiters, ticket, .. } => {
                    waiter.waiting = Some(Task::on(Op::FetchLock, &waiter.file.path));
                    waiters.push(waiter);
                    return Joined::Waiting(ticket.clone());
                }
            },
        };
        drop(flights);
        waiter.serve(&block, tier, None);
        Joined::Served
    }

    /// Begins a flight that nobody waits for yet. False if there is one already, or no need for one.
    pub fn begin(&self, address: Address, ticket: &Ticket, memory: &Memory) -> bool {
        let mut flights = self.0.lock(&address);
        let is_needed = !flights.contains_key(&address) && !memory.contains(&address);
        is_needed && flights.insert(address, Flight::new(ticket)).is_none()
    }

    /// Begins a flight as soon as there is none, and calls `start` then.
    pub fn begin_when_free(&self, address: Address, ticket: Ticket, start: Start) {
        let mut flights = self.0.lock(&address);
        if let Some(flight) = flights.get_mut(&address) {
            return flight.next.push((ticket, start));
        }
        flights.insert(address, Flight::new(&ticket));
        drop(flights);
        start(ticket);
    }

    pub fn is_fetching(&self, address: &Address) -> bool {
        self.0.lock(address).get(address).is_some_and(|flight| flight.landed.is_none())
    }

    /// Returns those who wait. `keep` sees them before any later reader can find the block.
    pub fn land(&self, address: &Address, block: &Block, tier: Tier, keep: impl FnOnce(&mut [Waiter])) -> Vec<Waiter> {
        let mut flights = self.0.lock(address);
        let Some(flight) = flights.get_mut(address) else { return Vec::new() };
        flight.landed = Some((block.clone(), tier));
        keep(&mut flight.waiters);
        std::mem::take(&mut flight.waiters)
    }

    /// Ends the flight, and returns those who still wait because it never landed.
    pub fn end(&self, address: &Address) -> Vec<Waiter> {
        let Some(flight) = self.0.lock(address).remove(address) else { return Vec::new() };
        flight.next.into_iter().for_each(|(ticket, start)| self.begin_when_free(*address, ticket, start));
        flight.waiters
    }

    /// False if the deadline came first.
    pub fn wait_until_stored(&self, deadline: Instant) -> bool {
        while self.0.each().any(|flights| flights.values().any(|flight| flight.landed.is_some())) {
            if Instant::now() >= deadline {
                return false;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        true
    }
}
