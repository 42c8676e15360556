//! The walk of one block: down the tiers until one has it, or to the source, and then into those that lacked it.
//!
//! Each method returns the step that goes on, so nothing here waits outside the lane of what it waits for.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::flights::Waiter;
use super::scheduler::{Lane, Priority, Step, Ticket};
use super::{CachedFile, Check, FetchError, Fetcher, PutRetry, SourceBytes, Thread};
use crate::cache::memory::{Purpose, Reservation};
use crate::cache::store::{Admission, Item, Lease, Leasing, Lookup, Store};
use crate::cache::{Address, Block};
use crate::clock;
use crate::source::Errno;
use crate::stats::{Op, Tier};
use crate::trace::{Span, Task};

/// How long a reader is held back so that the disk can catch up, before it goes on without storing.
const MEMORY_PATIENCE: Duration = Duration::from_secs(1);

/// Why a block is fetched.
pub enum Goal {
    Read {
        is_sequential: bool,
    },
    /// A sequential reader is about to want it.
    Stream,
    /// A reader may want it some time.
    Speculate,
    /// It is to be in every tier, whichever had it.
    Store {
        upload: Option<Arc<PutRetry>>,
    },
}

/// How long the remote or the source took to deliver.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub tier: Tier,
    pub bytes: u64,
    pub took: Duration,
}

/// What became of a job.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub from: Result<Tier, FetchError>,
    pub sample: Option<Sample>,
    pub is_on_disk: bool,
    /// For [`Goal::Store`]: whether the remote has it, or else why its PUT failed.
    pub remote: Result<bool, String>,
}

impl Default for Outcome {
    fn default() -> Self {
        Self { from: Err(Errno::CANCELED.into()), sample: None, is_on_disk: false, remote: Ok(false) }
    }
}

/// Owns a flight, and ends it when dropped.
pub struct Job {
    fetcher: Arc<Fetcher>,
    file: Arc<CachedFile>,
    item: Item,
    goal: Goal,
    ticket: Ticket,
    /// Without one, a reader's block may not wait in memory for its turn to be written.
    reservation: Option<Arc<Reservation>>,
    disk_lease: Option<Lease>,
    remote_lease: Option<Lease>,
    outcome: Outcome,
    /// Set once it is clear that the block is not worth fetching whole.
    reads_ranges: bool,
    on_end: Option<Box<dyn FnOnce(Outcome) + Send>>,
}

pub fn lanes_of(store: &dyn Store) -> (Lane, Lane) {
    if store.tier() == Tier::Disk { (Lane::Disk, Lane::DiskWrite) } else { (Lane::Remote, Lane::Upload) }
}

fn timed<T>(call: impl FnOnce() -> T) -> (T, Duration) {
    let began = Instant::now();
    (call(), began.elapsed())
}

/// Reads just what one reader wants, for that reader alone.
pub fn read_range(waiter: Waiter, check: Check) -> Step {
    let queued = Task::on(Op::FetchQueue, &waiter.file.path);
    Step::new(Lane::Source, &Ticket::new(Priority::Reader), move || {
        drop(queued);
        match timed(|| waiter.file.read(waiter.offset(), waiter.bytes(), check)) {
            (Ok(SourceBytes { data, confirm }), took) => {
                let sample = Sample { tier: Tier::Source, bytes: data.len() as u64, took };
                waiter.serve_bytes(data.into(), Tier::Source, Some(sample));
                confirm.map(|confirm| confirm());
            }
            (Err(error), _) => waiter.fail(error),
        }
        None
    })
}

impl Job {
    pub fn new(
        fetcher: Arc<Fetcher>,
        file: Arc<CachedFile>,
        address: Address,
        (goal, admission): (Goal, Admission),
        ticket: Ticket,
    ) -> Self {
        let (reservation, disk_lease, remote_lease, outcome, reads_ranges, on_end) = Default::default();
        let item = file.item(address.index, admission);
        Self { fetcher, file, item, goal, ticket, reservation, disk_lease, remote_lease, outcome, reads_ranges, on_end }
    }

    pub fn with_reservation(mut self, reservation: Reservation) -> Self {
        self.reservation = Some(Arc::new(reservation));
        self
    }

    pub fn on_end(mut self, on_end: Box<dyn FnOnce(Outcome) + Send>) -> Self {
        self.on_end = Some(on_end);
        self
    }

    pub fn first_step(self) -> Step {
        match self.store(Tier::Disk).filter(|disk| !disk.is_hung()) {
            Some(disk) => self.ask(disk, Leasing::Try),
            None => self.leave_machine(),
        }
    }

    fn store(&self, tier: Tier) -> Option<Arc<dyn Store>> {
        self.fetcher.tiers.stores_for(&self.file).iter().find(|store| store.tier() == tier).cloned()
    }

    fn step(self, lane: Lane, run: impl FnOnce(Self) -> Option<Step> + Send + 'static) -> Step {
        let ticket = self.ticket.clone();
        let queued = (ticket.priority() == Priority::Reader).then(|| Task::on(Op::FetchQueue, &self.file.path));
        Step::new(lane, &ticket, move || {
            drop(queued);
            run(self)
        })
    }

    /// A step that calls a tier. `then` gets `None` if the call hangs.
    fn call<T: 'static>(
        self,
        lane: Lane,
        call: impl FnOnce(&Item) -> T + Send + 'static,
        then: impl FnOnce(Self, Option<T>) -> Option<Step> + Send + 'static,
    ) -> Step {
        let (fetcher, ticket, item) = (self.fetcher.clone(), self.ticket.clone(), self.item.clone());
        fetcher.watchdog.step(lane, &ticket, move || call(&item), move |result| then(self, result))
    }

    fn ask(self, store: Arc<dyn Store>, leasing: Leasing) -> Step {
        let lane = if leasing == Leasing::Wait { Lane::Wait } else { lanes_of(&*store).0 };
        let (asked, tier) = (store.clone(), store.tier());
        let leasing = if self.file.origin.is_some() { leasing } else { Leasing::No };
        let get = move |item: &Item| timed(|| asked.get(item, leasing));
        self.call(lane, get, move |mut job, answer| match answer.unwrap_or((Lookup::Miss(None), Duration::ZERO)) {
            (Lookup::Hit(block), took) => {
                job.land(&block, tier, took);
                job.fill(block, tier)
            }
            (Lookup::Busy, _) => Some(job.ask(store, Leasing::Wait)),
            (Lookup::Miss(lease), _) if tier == Tier::Disk => {
                job.disk_lease = lease;
                Some(job.leave_machine())
            }
            (Lookup::Miss(lease), _) => {
                job.remote_lease = lease;
                Some(job.step(Lane::Source, Self::read_source))
            }
        })
    }

    fn leave_machine(mut self) -> Step {
        let ask_next = |job: Self| match job.store(Tier::Http) {
            Some(remote) => job.ask(remote, Leasing::Try),
            None => job.step(Lane::Source, Self::read_source),
        };
        if !matches!(self.goal, Goal::Read { .. }) {
            return ask_next(self);
        }
        self.fetcher.last_miss_ns.store(clock::monotonic_ns(), Relaxed);
        // A stalled disk or source holds its memory for long, and each reader must not find that out anew.
        let is_starved = clock::since(self.fetcher.last_starved_ns.load(Relaxed)) < 10 * MEMORY_PATIENCE;
        if self.reserve(None) || is_starved {
            return ask_next(self);
        }
        self.step(Lane::Wait, move |mut job| {
            let span = Span::on(Op::FetchQueue, &job.file.path);
            if !job.reserve(Some(Instant::now() + MEMORY_PATIENCE)) {
                job.fetcher.last_starved_ns.store(clock::monotonic_ns(), Relaxed);
            }
            drop(span);
            Some(ask_next(job))
        })
    }

    fn reserve(&mut self, deadline: Option<Instant>) -> bool {
        if self.reservation.is_none() {
            let reservation = self.fetcher.tiers.memory.reserve(Purpose::Fill, self.item.address.length(), deadline);
            self.reservation = reservation.map(Arc::new);
        }
        self.reservation.is_some()
    }

    fn is_worth_fetching_whole(&self) -> bool {
        let tiers = &self.fetcher.tiers;
        !matches!(self.goal, Goal::Read { is_sequential: false })
            || self.remote_lease.is_some()
            || tiers.stores_for(&self.file).iter().any(|store| store.would_keep(&self.item))
            || tiers.free_memory_for(self.file.size) >= self.item.address.length() as u64
    }

    fn read_source(mut self) -> Option<Step> {
        self.reads_ranges = !self.is_worth_fetching_whole();
        if self.reads_ranges {
            return None;
        }
        let address = self.item.address;
        // Read-ahead's time is compared with the readers', so it must be that of the same calls.
        let check = if matches!(self.goal, Goal::Store { .. }) { Check::Strict } else { Check::Quick };
        let (read, took) = timed(|| self.file.read(address.offset(), address.length(), check));
        let SourceBytes { data, mut confirm } = read.inspect_err(|error| self.outcome.from = Err(*error)).ok()?;
        // Only a reader's own filesystem could take bytes back from the kernel.
        if confirm.take_if(|_| !matches!(self.goal, Goal::Read { .. })).is_some_and(|confirm| !confirm()) {
            self.outcome.from = Err(FetchError::Changed);
            return None;
        }
        let block = Block::from_source(&address, data);
        self.land(&block, Tier::Source, took);
        if confirm.is_some_and(|confirm| !confirm()) {
            self.fetcher.tiers.memory.remove(&address);
            self.outcome.from = Err(FetchError::Changed);
            return None;
        }
        self.fill(block, Tier::Source)
    }

    /// Answers those who wait, and leaves the block in memory for those who are still to come.
    fn land(&mut self, block: &Block, tier: Tier, took: Duration) {
        let (Fetcher { flights, tiers, unread, .. }, address) = (&*self.fetcher, self.item.address);
        let sample = (tier > Tier::Disk).then_some(Sample { tier, bytes: block.data().len() as u64, took });
        let is_spare = tier != Tier::Source || self.store(Tier::Disk).is_some_and(|disk| disk.would_keep(&self.item));
        let keep = |waiters: &mut [Waiter]| {
            if sample.is_some() && matches!(self.goal, Goal::Stream | Goal::Speculate) {
                unread.add(&address);
                waiters.first_mut().into_iter().for_each(|first| first.was_read_ahead = unread.take(&address));
            }
            match self.goal {
                Goal::Store { .. } if waiters.is_empty() => {}
                Goal::Speculate if waiters.is_empty() => tiers.memory.put_speculative(address, block.clone(), tier),
                _ => tiers.memory.put(address, block.clone(), tier, is_spare, waiters.iter().map(Waiter::bytes).sum()),
            }
        };
        flights.land(&address, block, tier, keep).into_iter().for_each(|waiter| waiter.serve(block, tier, sample));
        self.outcome =
            Outcome { from: Ok(tier), sample, is_on_disk: tier == Tier::Disk, remote: Ok(tier == Tier::Http) };
    }

    /// Gives the block to the tiers that lacked it. Only a prefetch waits for the PUT.
    fn fill(mut self, block: Block, from: Tier) -> Option<Step> {
        let is_prefetch = matches!(self.goal, Goal::Store { .. });
        if from == Tier::Disk && !is_prefetch {
            return None;
        }
        let (fetcher, remote) = (self.fetcher.clone(), self.store(Tier::Http));
        let mut unsent = remote.filter(|remote| from == Tier::Source && !is_prefetch && self.may_upload(&**remote));
        if let Some(remote) = &unsent {
            let leased = self.remote_lease.take().map(|lease| (lease, self.reservation.clone()));
            let is_sent = fetcher.uploads.send(&fetcher, remote, &self.item, &block, leased);
            unsent.take_if(|_| is_sent);
        }
        let disk = self.store(Tier::Disk).filter(|_| from != Tier::Disk);
        let Some(disk) = disk.clone().filter(|disk| !disk.is_hung() && (is_prefetch || self.reserve(None))) else {
            disk.iter().chain(&unsent).for_each(|store| store.tier().count_dropped());
            return self.upload_for_prefetch(block, from);
        };
        let (written, written_to) = (block.clone(), disk.clone());
        let put = move |item: &Item| written_to.put(item, &written).is_ok();
        Some(self.call(Lane::DiskWrite, put, move |mut job, is_stored| {
            (job.outcome.is_on_disk, job.disk_lease) = (is_stored == Some(true), None);
            match unsent {
                Some(remote) if job.outcome.is_on_disk => fetcher.uploads.send_from(&fetcher, disk, remote, &job.item),
                Some(_) => Tier::Http.count_dropped(),
                None => {}
            }
            job.upload_for_prefetch(block, from)
        }))
    }

    /// A remote that is only being bypassed is still offered the block, so that it counts it and can be probed.
    fn may_upload(&self, remote: &dyn Store) -> bool {
        let http = self.fetcher.tiers.http_for(self.file.size);
        http.map_or_else(|| remote.would_keep(&self.item), |http| http.accepts(self.file.is_public))
    }

    fn upload_for_prefetch(self, block: Block, from: Tier) -> Option<Step> {
        let Goal::Store { upload: Some(retry) } = &self.goal else { return None };
        let (retry, remote) = (retry.clone(), self.store(Tier::Http).filter(|_| from != Tier::Http)?);
        Some(self.step(Lane::Upload, move |mut job| {
            let is_there = from == Tier::Disk && remote.get(&job.item, Leasing::No).block().is_some();
            job.outcome.remote =
                if is_there { Ok(true) } else { retry.run(|| remote.put(&job.item, &block)).map(|()| true) };
            None
        }))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // Before the flight ends: the next one in this process would share the disk's lock, and lose it with us.
        (self.disk_lease, self.remote_lease, self.reservation) = (None, None, None);
        let error = self.outcome.from.err().unwrap_or(Errno::IO.into());
        // What the source refused whoever fetched says nothing about the others, and read-ahead fails no read.
        let is_personal = matches!(error, FetchError::Source(Errno::ACCESS | Errno::PERM | Errno::STALE))
            || !matches!(self.goal, Goal::Read { .. });
        for mut waiter in self.fetcher.flights.end(&self.item.address) {
            let has_joined = waiter.stop_waiting();
            if self.reads_ranges {
                self.fetcher.scheduler.submit(read_range(waiter, Check::Quick));
            } else if has_joined && is_personal {
                self.fetcher.load(waiter, Thread::IsNeeded);
            } else {
                waiter.fail(if error == Errno::CANCELED.into() { Errno::IO.into() } else { error });
            }
        }
        if let Some(on_end) = self.on_end.take() {
            on_end(std::mem::take(&mut self.outcome));
        }
    }
}
