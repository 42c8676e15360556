//! The one way to a block, for reads, read-ahead, prefetch and listings: look it up, join its flight, walk the tiers.
//!
//! A lookup in memory runs on the calling thread, and so does one on disk while FUSE threads are to spare. All else
//! is a step for the scheduler. Readers who wait for a block hold no thread: they leave a callback with its flight.

mod file;
mod flights;
mod job;
pub mod listings;
mod put_retry;
pub mod scheduler;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod tiers;
mod unread;
mod uploads;
mod watchdog;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

pub use file::{CachedFile, Check, FetchError, Origin, SourceBytes};
use flights::{Flights, Joined, Part, Waiter};
use job::Job;
pub use job::{Goal, Outcome, Sample};
pub use put_retry::PutRetry;
use scheduler::{Lane, Priority, Scheduler, Step, Ticket};
pub use tiers::Tiers;
use unread::Unread;
use uploads::Uploads;
use watchdog::Watchdog;

use crate::cache::memory::Reservation;
use crate::cache::store::Admission;
use crate::cache::{Address, BLOCK_SIZE, Key};
use crate::clock;
use crate::stats::Tier;

/// How many more callers may read the disk on their own thread.
static SPARE_THREADS: AtomicUsize = AtomicUsize::new(4);

/// Tells the pipeline how many threads read requests. A quarter of them never wait for the disk.
pub fn set_request_threads(threads: usize) {
    SPARE_THREADS.store(threads - threads.div_ceil(4), Relaxed);
}

/// The answer to a read.
pub struct Served {
    pub parts: Vec<Bytes>,
    /// The slowest tier that a part came from.
    pub tier: Tier,
}

/// What a read tells of the job that made it.
#[derive(Clone, Copy, Default)]
pub struct Feedback {
    /// The bytes that came from beyond this machine, for this read or ahead of it.
    pub new_bytes: u64,
    pub was_read_ahead: bool,
    /// Present if this read itself had to go beyond this machine.
    pub miss: Option<Sample>,
}

/// How a reader's misses are to be fetched.
#[derive(Clone, Copy)]
pub struct Access {
    pub admission: Admission,
    /// Otherwise a block that no tier would keep is not fetched whole.
    pub is_sequential: bool,
}

/// Whether the calling thread may be lost to a disk that hangs. Its read is still answered, by another.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Thread {
    IsFree,
    /// It has more to do, which nobody would do in its place.
    IsNeeded,
}

pub type ReadDone = Box<dyn FnOnce(Result<Served, FetchError>, Feedback) + Send>;

pub struct Fetcher {
    pub tiers: Tiers,
    pub scheduler: Scheduler,
    flights: Flights,
    unread: Unread,
    uploads: Uploads,
    watchdog: Watchdog,
    /// When a reader last had to go past the disk, and when a wait for memory last ran out.
    last_miss_ns: AtomicU64,
    last_starved_ns: AtomicU64,
}

/// The parts of a read of several blocks, which arrive in any order.
struct Gather {
    parts: Vec<Option<Part>>,
    done: Option<ReadDone>,
}

fn answer(parts: impl IntoIterator<Item = Part>, done: ReadDone) {
    let (mut served, mut feedback) = (Served { parts: Vec::new(), tier: Tier::Memory }, Feedback::default());
    for Part { bytes, tier, was_read_ahead, miss } in parts {
        feedback.new_bytes += if was_read_ahead || tier > Tier::Disk { bytes.len() as u64 } else { 0 };
        feedback.was_read_ahead |= was_read_ahead;
        feedback.miss = feedback.miss.or(miss);
        served.tier = served.tier.max(tier);
        served.parts.push(bytes);
    }
    done(Ok(served), feedback);
}

impl Fetcher {
    pub fn new(tiers: Tiers, scheduler: Scheduler) -> Arc<Self> {
        Arc::new(Self {
            tiers,
            watchdog: Watchdog::start(scheduler.clone()),
            scheduler,
            flights: Flights::default(),
            unread: Unread::default(),
            uploads: Uploads::default(),
            last_miss_ns: AtomicU64::new(0),
            last_starved_ns: AtomicU64::new(0),
        })
    }

    /// Calls `done` with the bytes: usually before returning on a hit, and otherwise from another thread.
    pub fn read(self: &Arc<Self>, file: &Arc<CachedFile>, range: Range<u64>, access: Access, done: ReadDone) {
        self.for_each_block(file, range, access, done, |waiter, thread| self.load(waiter, thread));
    }

    /// The same for a caller who goes on with the bytes.
    fn read_and_wait(self: &Arc<Self>, file: &Arc<CachedFile>, range: Range<u64>, access: Access) -> Option<Served> {
        let (done, answer) = crossbeam_channel::bounded(1);
        let done = Box::new(move |served, _| drop(done.send(served)));
        self.for_each_block(file, range, access, done, |waiter, _| self.load(waiter, Thread::IsNeeded));
        answer.recv().ok()?.ok()
    }

    /// The same, past every tier, for a file whose version may not stand for its bytes yet.
    pub fn read_uncached(self: &Arc<Self>, file: &Arc<CachedFile>, range: Range<u64>, done: ReadDone) {
        let access = Access { admission: Admission::FREE_ROOM, is_sequential: false };
        self.for_each_block(file, range, access, done, |waiter, _| {
            self.scheduler.submit(job::read_range(waiter, Check::Strict));
        });
    }

    fn for_each_block(
        &self,
        file: &Arc<CachedFile>,
        range: Range<u64>,
        access: Access,
        done: ReadDone,
        each: impl Fn(Waiter, Thread),
    ) {
        let range = range.start..range.end.min(file.size);
        if range.is_empty() {
            return answer([], done);
        }
        let blocks = range.start / BLOCK_SIZE..range.end.div_ceil(BLOCK_SIZE);
        let waiter = |index, done| Waiter::new(file.clone(), index, &range, access, done);
        if blocks.end - blocks.start == 1 {
            let done = move |part: Result<Part, _>| match part {
                Ok(part) => answer([part], done),
                Err(error) => done(Err(error), Feedback::default()),
            };
            return each(waiter(blocks.start, Box::new(done)), Thread::IsFree);
        }
        let gather = Arc::new(Mutex::new(Gather { parts: blocks.clone().map(|_| None).collect(), done: Some(done) }));
        for (position, index) in blocks.clone().enumerate() {
            let gather = gather.clone();
            let arrive = move |part: Result<Part, FetchError>| {
                let mut state = gather.lock();
                let error = part.map(|part| state.parts[position] = Some(part)).err();
                let is_over = error.is_some() || state.parts.iter().all(Option::is_some);
                let Some(done) = state.done.take_if(|_| is_over) else { return };
                let parts: Vec<_> = state.parts.iter_mut().filter_map(Option::take).collect();
                drop(state);
                match error {
                    Some(error) => done(Err(error), Feedback::default()),
                    None => answer(parts, done),
                }
            };
            each(
                waiter(index, Box::new(arrive)),
                if index + 1 == blocks.end { Thread::IsFree } else { Thread::IsNeeded },
            );
        }
    }

    fn load(self: &Arc<Self>, mut waiter: Waiter, thread: Thread) {
        let address = waiter.address();
        waiter.was_read_ahead |= self.unread.take(&address);
        if let Some((block, tier)) = self.tiers.memory.get(&address, waiter.bytes()) {
            if tier == Tier::Memory {
                self.tiers.touch(address.key);
            }
            return waiter.serve(&block, tier, None);
        }
        // The disk is read within the flight too, so that a herd reads it once.
        let (file, Access { admission, is_sequential }) = (waiter.file.clone(), waiter.access);
        match self.flights.join(waiter, &self.tiers.memory) {
            Joined::Served => {}
            Joined::Waiting(ticket) => self.scheduler.promote(&ticket),
            Joined::Began(ticket) => {
                let goal = Goal::Read { is_sequential };
                self.start(Job::new(self.clone(), file, address, (goal, admission), ticket).first_step(), thread);
            }
        }
    }

    /// Handing a disk hit to another thread would cost as much as the hit.
    fn start(&self, step: Step, thread: Thread) {
        let is_spare = || SPARE_THREADS.fetch_update(Relaxed, Relaxed, |spare| spare.checked_sub(1)).is_ok();
        let next = if thread == Thread::IsFree && step.lane() == Lane::Disk && is_spare() {
            let next = step.run_here();
            SPARE_THREADS.fetch_add(1, Relaxed);
            next
        } else {
            Some(step)
        };
        next.into_iter().for_each(|step| self.scheduler.submit(step));
    }

    /// Begins to read a block ahead, and returns the step that the caller must have run. `None` if it is here or on
    /// its way.
    pub fn begin(
        self: &Arc<Self>,
        (file, index): (&Arc<CachedFile>, u64),
        (goal, admission): (Goal, Admission),
        (ticket, reservation): (Ticket, Reservation),
        on_end: impl FnOnce(Outcome) + Send + 'static,
    ) -> Option<Step> {
        let (address, memory) = (file.address(index), &self.tiers.memory);
        self.flights.begin(address, &ticket, memory).then(|| {
            let job = Job::new(self.clone(), file.clone(), address, (goal, admission), ticket);
            job.with_reservation(reservation).on_end(Box::new(on_end)).first_step()
        })
    }

    /// Puts a block in the disk tier and, given `upload`, on the remote. Drops no PUT that a read would.
    pub fn store(
        self: &Arc<Self>,
        (file, index): (Arc<CachedFile>, u64),
        (upload, admission): (Option<Arc<PutRetry>>, Admission),
        ticket: Ticket,
        on_end: Box<dyn FnOnce(Outcome) + Send>,
    ) {
        let (address, fetcher) = (file.address(index), self.clone());
        let start = move |ticket| {
            let job = Job::new(fetcher.clone(), file, address, (Goal::Store { upload }, admission), ticket);
            fetcher.scheduler.submit(job.on_end(on_end).first_step());
        };
        self.flights.begin_when_free(address, ticket, Box::new(start));
    }

    pub fn is_fetching(&self, address: &Address) -> bool {
        self.flights.is_fetching(address)
    }

    /// Whether a reader has lately had to go past the disk.
    pub fn had_recent_miss(&self) -> bool {
        clock::since(self.last_miss_ns.load(Relaxed)) < Duration::from_millis(250)
    }

    /// Whether this machine can serve every byte of the file. May wait for the disk, for a bounded time.
    pub fn has_whole(&self, key: Key, size: u64) -> bool {
        self.tiers.has_whole(key, size)
    }

    /// The same without I/O, so it may be wrong where another process has just evicted the file.
    pub fn may_have_whole(&self, key: Key, size: u64) -> bool {
        self.tiers.may_have_whole(key, size)
    }

    /// Has a version that was replaced or deleted evicted first.
    pub fn demote(&self, key: Key) {
        self.tiers.demote(key);
    }

    /// Waits for the blocks that are on their way to the disk and the remote. False if time ran out.
    pub fn drain(&self, deadline: Instant) -> bool {
        self.tiers.flush();
        self.flights.wait_until_stored(deadline) && self.scheduler.drain(&[Lane::Upload], deadline)
    }

    /// Has a step's thread call a tier, and waits for its answer. `None` if the disk hangs.
    fn call<T: Send + 'static>(&self, lane: Lane, call: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let (answer, answered) = crossbeam_channel::bounded(1);
        let then = move |result| answer.send(result).ok().and(None);
        self.scheduler.submit(self.watchdog.step(lane, &Ticket::new(Priority::Reader), call, then));
        answered.recv().ok()?
    }
}
