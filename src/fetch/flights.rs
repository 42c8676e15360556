//! One fetch for any number of readers of the same bytes.
//!
//! A flight lasts from the miss until the block is on disk, so that a reader who comes in between
//! still finds it. Lock order: the flights, then the memory tier.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tokio::sync::SetOnce;

use super::CachedFile;
use super::answer::Reply;
use super::scheduler::{Lane, Priority, Scheduler};
use crate::cache::memory::{Found, Memory};
use crate::cache::store::Admission;
use crate::cache::{Address, BLOCK_SIZE};
use crate::sharded::Sharded;
use crate::stats::Op;
use crate::trace::Task;

/// A reader who wants some bytes of one block. It holds no thread.
pub struct Waiter {
    pub file: Arc<CachedFile>,
    /// Offsets in the file.
    pub bytes: Range<u64>,
    pub admission: Admission,
    /// Present if the flight is not its own, and times the wait for it.
    pub joined: Option<Task>,
    pub reply: Reply,
}

impl Waiter {
    /// The least that can be fetched for it.
    pub fn address(&self) -> Address {
        self.file.address(self.bytes.start / BLOCK_SIZE).part(&self.bytes)
    }

    pub fn length(&self) -> usize {
        (self.bytes.end - self.bytes.start) as usize
    }
}

/// What a flight's fetch and others can wait for.
#[derive(Default)]
pub struct Events {
    pub reader_joined: SetOnce<()>,
    pub ended: SetOnce<()>,
}

/// Whether a reader waits for a blocking call.
#[derive(Clone, Copy)]
pub enum Urgency<'a> {
    Reader,
    Background,
    /// Not until one joins this flight.
    Of(&'a Events),
}

impl Urgency<'_> {
    pub async fn call<T: Send + 'static>(
        self,
        scheduler: &Scheduler,
        lane: Lane,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let priority = if matches!(self, Self::Reader) { Priority::Reader } else { Priority::Background };
        let mut call = scheduler.call(priority, lane, call);
        if let Self::Of(events) = self {
            tokio::select! {
                result = call.result() => return result,
                _ = events.reader_joined.wait() => {}
            }
            if !call.has_begun() {
                call.queue(Priority::Reader);
            }
        }
        call.result().await
    }
}

struct Flight {
    address: Address,
    events: Arc<Events>,
    waiters: Vec<Waiter>,
    landed: Option<Found>,
}

#[expect(clippy::large_enum_variant, reason = "it is only returned, and a box would cost a hit an allocation")]
pub enum Joined {
    /// The bytes are here after all.
    Found(Waiter, Found),
    Waiting,
    /// The caller must now fetch them.
    Began(Arc<Events>),
}

/// By the address of the whole block, several parts of which may be on their way.
#[derive(Default)]
pub struct Flights(Sharded<FxHashMap<Address, Vec<Flight>>>);

type Shard = FxHashMap<Address, Vec<Flight>>;

fn covering<'a>(shard: &'a mut Shard, address: &Address) -> Option<&'a mut Flight> {
    shard.get_mut(&address.whole())?.iter_mut().find(|flight| flight.address.contains(address))
}

fn add(shard: &mut Shard, address: Address, waiters: Vec<Waiter>) -> Arc<Events> {
    let events = Arc::<Events>::default();
    let flight = Flight { address, events: events.clone(), waiters, landed: None };
    shard.entry(address.whole()).or_insert_with(|| Vec::with_capacity(1)).push(flight);
    events
}

impl Flights {
    pub fn join(&self, mut waiter: Waiter, memory: &Memory) -> Joined {
        let address = waiter.address();
        let mut shard = self.0.lock(&address.whole());
        // The block may have landed since the caller looked.
        if memory.contains(&address)
            && let Some(found) = memory.get(&address, waiter.length())
        {
            return Joined::Found(waiter, found);
        }
        let Some(flight) = covering(&mut shard, &address) else {
            return Joined::Began(add(&mut shard, address, vec![waiter]));
        };
        if let Some(found) = &flight.landed {
            return Joined::Found(waiter, found.clone());
        }
        waiter.joined = Some(Task::on(Op::FetchLock, &waiter.file.path));
        flight.waiters.push(waiter);
        let _ = flight.events.reader_joined.set(());
        Joined::Waiting
    }

    /// Begins a flight that nobody waits for yet, unless the bytes are in memory or on their way.
    pub fn begin_if_needed(&self, address: Address, memory: &Memory) -> Option<Arc<Events>> {
        let mut shard = self.0.lock(&address.whole());
        let is_needed = covering(&mut shard, &address).is_none() && !memory.contains(&address);
        is_needed.then(|| add(&mut shard, address, Vec::new()))
    }

    /// Begins a flight as soon as there is none for these bytes.
    pub async fn begin_when_free(&self, address: Address) -> Arc<Events> {
        loop {
            let other = {
                let mut shard = self.0.lock(&address.whole());
                match covering(&mut shard, &address) {
                    Some(flight) => flight.events.clone(),
                    None => return add(&mut shard, address, Vec::new()),
                }
            };
            other.ended.wait().await;
        }
    }

    /// Returns those who wait. `keep` sees them before any later reader can find the block.
    pub fn land(&self, address: &Address, found: &Found, keep: impl FnOnce(&[Waiter])) -> Vec<Waiter> {
        let mut shard = self.0.lock(&address.whole());
        let mut flights = shard.get_mut(&address.whole()).into_iter().flatten();
        let Some(flight) = flights.find(|flight| flight.address == *address) else { return Vec::new() };
        flight.landed = Some(found.clone());
        keep(&flight.waiters);
        std::mem::take(&mut flight.waiters)
    }

    /// Ends the flight, and returns those who still wait because it never landed.
    pub fn end(&self, address: &Address) -> Vec<Waiter> {
        let mut shard = self.0.lock(&address.whole());
        let Some(flights) = shard.get_mut(&address.whole()) else { return Vec::new() };
        let flight = flights.extract_if(.., |flight| flight.address == *address).next();
        if flights.is_empty() {
            shard.remove(&address.whole());
        }
        drop(shard);
        let Some(flight) = flight else { return Vec::new() };
        let _ = flight.events.ended.set(());
        flight.waiters
    }

    /// Whether a block has landed and is still on its way to the disk.
    pub fn is_storing(&self) -> bool {
        self.0.each().any(|shard| shard.values().flatten().any(|flight| flight.landed.is_some()))
    }
}
