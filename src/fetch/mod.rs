//! The one way to a file's bytes, for reads, read-ahead, prefetch and listings.
//!
//! A read is looked up in memory, joins the flight that is already fetching it, or begins one. `pipeline.rs` is the
//! fetch itself. A reader gets just the pieces that it asks for: all that is wider comes from the producers in
//! `readahead/`, which wait in `queue.rs` under the rule of `window.rs`, and spend by the rule of `budget.rs`.

mod answer;
pub mod background;
pub mod budget;
mod disk;
mod file;
mod flights;
mod lane;
pub mod listings;
mod pipeline;
mod put_retry;
mod queue;
mod records;
pub mod scheduler;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod tiers;
pub mod tuning;
mod unread;
mod uploads;
mod window;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use answer::{BlockAnswer, Reply};
pub use answer::{Feedback, ReadDone, Served};
use disk::InlineReads;
pub use disk::set_request_threads;
pub use file::{CachedFile, Check, FetchError, Origin, SourceBytes};
use flights::{Flights, Joined, Urgency, Waiter};
use pipeline::Fetch;
pub use pipeline::{Cancel, Outcome, Reach, Want};
pub use put_retry::PutRetry;
use queue::Queue;
pub use queue::{Place, Producer};
use scheduler::{Lane, Scheduler};
pub use tiers::Tiers;
pub use unread::FetchedAhead;
use unread::Unread;
use uploads::Uploads;

use crate::cache::memory::{Found, Purpose, Reservation};
use crate::cache::store::Admission;
use crate::cache::{Address, BLOCK_SIZE, Key};
use crate::source::Errno;
use crate::stats::{Op, Tier};
use crate::trace::Task;

/// Whether the calling thread may be lost to a disk that hangs. Its read is still answered, by another.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Thread {
    IsFree,
    /// It has more to do, which nobody would do in its place.
    IsNeeded,
}

pub struct Fetcher {
    pub tiers: Tiers,
    pub scheduler: Scheduler,
    pub queue: Arc<Queue>,
    flights: Flights,
    inline_reads: Option<Arc<InlineReads>>,
    unread: Unread,
    uploads: Arc<Uploads>,
    /// Set when a reader's wait for memory has run out, until there is some again.
    is_out_of_memory: AtomicBool,
    /// Whether the last part of a block that was wanted of the remote was there as such, and not within its block.
    remote_had_part: AtomicBool,
}

impl Fetcher {
    pub fn new(tiers: Tiers, scheduler: Scheduler) -> Arc<Self> {
        Arc::new(Self {
            queue: Arc::default(),
            flights: Flights::default(),
            inline_reads: tiers.disk().cloned().map(InlineReads::new),
            unread: Unread::default(),
            uploads: Uploads::new(tiers.memory.clone(), scheduler.clone()),
            is_out_of_memory: AtomicBool::new(false),
            remote_had_part: AtomicBool::new(false),
            tiers,
            scheduler,
        })
    }

    /// Calls `done` with the bytes: usually before returning on a hit, and otherwise from another thread.
    pub fn read(self: &Arc<Self>, file: &Arc<CachedFile>, range: Range<u64>, admission: Admission, done: ReadDone) {
        let mut waiters = waiters(file, range, admission, done).peekable();
        while let Some(waiter) = waiters.next() {
            // A read that is tried again may be on a thread of the runtime, which also keeps the deadlines.
            let is_free = waiters.peek().is_none() && tokio::task::try_id().is_none();
            self.load(waiter, if is_free { Thread::IsFree } else { Thread::IsNeeded });
        }
    }

    fn load(self: &Arc<Self>, waiter: Waiter, thread: Thread) {
        let address = waiter.address();
        if let Some(found) = self.tiers.memory.get(&address, waiter.length()) {
            return self.serve(waiter, &found, false);
        }
        let file = waiter.file.clone();
        let admission = waiter.admission;
        // The disk is read within the flight too, so that a herd reads it once.
        match self.flights.join(waiter, &self.tiers.memory) {
            Joined::Found(waiter, found) => self.serve(waiter, &found, false),
            Joined::Waiting => {}
            Joined::Began(events) => {
                let want = Want { file, address, place: Place::READER, admission, reach: Reach::Source, cancel: None };
                let fetch = Fetch::new(self.clone(), want, events, None);
                match thread {
                    Thread::IsFree => fetch.start_here(),
                    Thread::IsNeeded => drop(fetch.spawn(None)),
                }
            }
        }
    }

    fn serve(&self, waiter: Waiter, found: &Found, is_own_miss: bool) {
        let ahead = self.unread.take(&found.address);
        // The disk learns of a use that it did not serve, and so that a guess was right.
        if found.tier == Tier::Memory || ahead.is_some_and(|ahead| ahead.producer == Producer::Guess) {
            self.tiers.touch(found.address.key);
        }
        let missed = if is_own_miss { found.block.data().len() as u64 } else { 0 };
        let start = (waiter.bytes.start - found.address.offset()) as usize;
        let bytes = found.block.data().slice(start..start + waiter.length());
        drop(waiter.joined);
        waiter.reply.send(BlockAnswer { bytes, tier: found.tier, feedback: Feedback { missed, ahead } });
    }

    /// A read for a caller who goes on with the bytes.
    fn read_and_wait(self: &Arc<Self>, file: &Arc<CachedFile>, range: Range<u64>) -> Option<Served> {
        let (sender, answer) = crossbeam_channel::bounded(1);
        let done = Box::new(move |served, _| drop(sender.send(served)));
        for waiter in waiters(file, range, Admission::ALWAYS, done) {
            self.load(waiter, Thread::IsNeeded);
        }
        answer.recv().ok()?.ok()
    }

    /// A read past every tier, for bytes that are not to be kept, such as those of a file that is still changing.
    pub fn read_uncached(&self, file: &Arc<CachedFile>, range: Range<u64>, done: ReadDone) {
        for waiter in waiters(file, range, Admission::FREE_ROOM, done) {
            let queued = Task::on(Op::FetchQueue, &file.path);
            self.scheduler.run(Lane::Source, move || {
                drop(queued);
                match waiter.file.read(waiter.bytes.start, waiter.length(), Check::Strict) {
                    Ok(SourceBytes { data, .. }) => {
                        let answer =
                            BlockAnswer { bytes: data.into(), tier: Tier::Source, feedback: Feedback::default() };
                        waiter.reply.send(answer);
                    }
                    Err(error) => waiter.reply.fail(error),
                }
            });
        }
    }

    /// Queues a fetch that no reader waits for, unless its bytes are in memory or on their way. It goes on whether
    /// the result is awaited or not, and that is `None` if nothing was fetched.
    pub fn fetch_ahead(self: &Arc<Self>, want: Want) -> impl Future<Output = Option<Outcome>> + use<> {
        let events = self.flights.begin_if_needed(want.address, &self.tiers.memory);
        let task = events.map(|events| Fetch::new(self.clone(), want, events, None).spawn(None));
        async { task?.await.ok()?.ok() }
    }

    /// Puts a block on the disk and, given `put_retry`, on the remote, whichever tier had it.
    pub async fn store(self: &Arc<Self>, want: Want, put_retry: Option<Arc<PutRetry>>) -> Result<Outcome, FetchError> {
        let events = self.flights.begin_when_free(want.address).await;
        Fetch::new(self.clone(), want, events, put_retry).spawn(None).await.unwrap_or(Err(Errno::IO.into()))
    }

    /// Makes a producer's own call to the source, such as a lookup, in its turn.
    pub async fn call_source<T: Send + 'static>(
        &self,
        place: Place,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let _turn = self.queue.turn(place).await;
        Urgency::Background.call(&self.scheduler, Lane::Source, call).await
    }

    /// Whether the disk has these bytes. Reads none of them.
    pub async fn is_on_disk(&self, file: &CachedFile, address: Address) -> bool {
        let Some(disk) = self.tiers.disk_of(file) else { return false };
        let has = disk::call(disk, &self.scheduler, Urgency::Background, Lane::Disk, move |disk| disk.has(&address));
        has.await == Some(true)
    }

    /// Holds a reader back until the disk has caught up. A stalled disk or source keeps its memory for long, so once
    /// one reader has waited in vain, the others do not.
    async fn reserve_for_reader(&self, bytes: usize, path: &Arc<Path>) -> Option<Reservation> {
        let memory = &self.tiers.memory;
        let mut reservation = memory.reserve(Purpose::Fill, bytes);
        if reservation.is_none() && !self.is_out_of_memory.load(Relaxed) {
            let _waiting = Task::on(Op::FetchQueue, path);
            let freed = memory.reserve_when_free(Purpose::Fill, bytes);
            reservation = tokio::time::timeout(tuning::MEMORY_PATIENCE, freed).await.ok();
        }
        if self.is_out_of_memory.load(Relaxed) != reservation.is_none() {
            self.is_out_of_memory.store(reservation.is_none(), Relaxed);
        }
        reservation
    }

    /// Whether this machine can serve every byte of the file. May wait for the disk, for a bounded time.
    pub fn has_whole(&self, key: Key, size: u64) -> bool {
        self.tiers.has_whole(key, size)
    }

    /// The same without I/O: false if only the disk could tell.
    pub fn is_known_whole(&self, key: Key, size: u64) -> bool {
        self.tiers.is_known_whole(key, size)
    }

    /// Has a version that was replaced or deleted evicted first.
    pub fn demote(&self, key: Key) {
        self.tiers.demote(key);
    }

    /// Waits for the blocks that are on their way to the disk and the remote. False if time ran out.
    pub fn drain(&self, deadline: Instant) -> bool {
        while self.flights.is_storing() || self.uploads.is_busy() {
            if Instant::now() >= deadline {
                return false;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        self.tiers.flush();
        true
    }
}

/// Cuts a read into its blocks.
fn waiters(
    file: &Arc<CachedFile>,
    range: Range<u64>,
    admission: Admission,
    done: ReadDone,
) -> impl Iterator<Item = Waiter> {
    let range = range.start..range.end.min(file.size);
    let blocks = file.blocks_of(&range);
    let replies = Reply::split(done, (blocks.end - blocks.start) as usize);
    blocks.zip(replies).map(move |(index, reply)| {
        let bytes = range.start.max(index * BLOCK_SIZE)..range.end.min((index + 1) * BLOCK_SIZE);
        Waiter { file: file.clone(), bytes, admission, joined: None, reply }
    })
}
