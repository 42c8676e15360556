//! The lock stage: one fetch per block, however many readers.
//!
//! A flight lasts from the miss until the block is on disk, so that a reader who comes in between
//! still finds it. Lock order: the flights, then the memory tier.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::memory::Memory;
use super::{CachedFile, Loaded};
use crate::cache::{Address, Block};
use crate::stats::{Op, Tier};
use crate::trace::Task;

/// A reader who wants `bytes` of a block.
pub struct Waiter {
    pub file: Arc<CachedFile>,
    pub pass: u64,
    pub bytes: usize,
    /// Present if the flight is another's.
    waiting: Option<Task>,
    done: Box<dyn FnOnce(Loaded) + Send>,
}

impl Waiter {
    pub fn new(file: Arc<CachedFile>, pass: u64, bytes: usize, done: Box<dyn FnOnce(Loaded) + Send>) -> Self {
        Self { file, pass, bytes, waiting: None, done }
    }

    /// Ends the wait for another's flight. False if the flight was this reader's own.
    pub fn stop_waiting(&mut self) -> bool {
        self.waiting.take().is_some()
    }

    pub fn answer(mut self, loaded: Loaded) {
        self.stop_waiting();
        (self.done)(loaded);
    }
}

enum Flight {
    Fetching(Vec<Waiter>),
    Storing(Block, Tier),
}

#[derive(Default)]
pub struct Flights {
    flights: Mutex<HashMap<Address, Flight>>,
    ended: Condvar,
}

impl Flights {
    /// True if the caller must now fetch the block. `waiter` is answered either way.
    pub fn join(&self, address: Address, mut waiter: Waiter, memory: &Memory) -> bool {
        let mut flights = self.flights.lock();
        // The block may have landed since the caller looked.
        let in_memory = memory.contains(&address).then(|| memory.get(&address, waiter.bytes)).flatten();
        let found = match (in_memory, flights.entry(address)) {
            (Some(found), _) => found,
            (None, Entry::Vacant(vacant)) => {
                vacant.insert(Flight::Fetching(vec![waiter]));
                return true;
            }
            (None, Entry::Occupied(flight)) => match flight.into_mut() {
                Flight::Storing(block, tier) => (block.clone(), *tier),
                Flight::Fetching(waiters) => {
                    waiter.waiting = Some(Task::on(Op::FetchLock, &waiter.file.path));
                    waiters.push(waiter);
                    return false;
                }
            },
        };
        drop(flights);
        waiter.answer(Ok(found));
        false
    }

    /// Begins a flight that nobody waits for yet. False if there is one already.
    pub fn begin(&self, address: Address) -> bool {
        let mut flights = self.flights.lock();
        !flights.contains_key(&address) && flights.insert(address, Flight::Fetching(Vec::new())).is_none()
    }

    pub fn count(&self) -> usize {
        self.flights.lock().len()
    }

    /// Begins a flight as soon as there is none.
    pub fn begin_when_free(&self, address: Address) {
        let mut flights = self.flights.lock();
        self.ended.wait_while(&mut flights, |flights| flights.contains_key(&address));
        flights.insert(address, Flight::Fetching(Vec::new()));
    }

    /// Hands the block to those who wait, and to `memory` if they leave some of it or `keep` says so.
    pub fn land(&self, address: Address, block: &Block, tier: Tier, memory: &Memory, keep: bool) {
        let mut flights = self.flights.lock();
        let waiters = waiters_of(flights.insert(address, Flight::Storing(block.clone(), tier)));
        if keep || !waiters.is_empty() {
            memory.put(address, block.clone(), tier, waiters.iter().map(|waiter| waiter.bytes).sum());
        }
        drop(flights);
        waiters.into_iter().for_each(|waiter| waiter.answer(Ok((block.clone(), tier))));
    }

    /// Ends the flight, and returns those who still wait because it never landed.
    pub fn end(&self, address: &Address) -> Vec<Waiter> {
        let flight = self.flights.lock().remove(address);
        self.ended.notify_all();
        waiters_of(flight)
    }

    /// False if the deadline came first.
    pub fn wait_until_stored(&self, deadline: Instant) -> bool {
        let storing =
            |flights: &mut HashMap<_, _>| flights.values().any(|flight| matches!(flight, Flight::Storing(..)));
        !self.ended.wait_while_until(&mut self.flights.lock(), storing, deadline).timed_out()
    }
}

fn waiters_of(flight: Option<Flight>) -> Vec<Waiter> {
    match flight {
        Some(Flight::Fetching(waiters)) => waiters,
        _ => Vec::new(),
    }
}
