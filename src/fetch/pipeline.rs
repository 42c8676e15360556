//! One fetch, from top to bottom: wait for a turn, ask the disk, the remote and the source, answer, and store.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use tokio::task::JoinHandle;

use super::flights::{Events, Urgency, Waiter};
use super::queue::{Place, Producer, Turn};
use super::scheduler::Lane;
use super::{CachedFile, Check, FetchError, Fetcher, PutRetry, SourceBytes, Thread, disk};
use crate::cache::disk::Disk;
use crate::cache::http::Http;
use crate::cache::memory::{Found, Purpose, Reservation};
use crate::cache::store::{Admission, Item, Lease, Leasing, Lookup};
use crate::cache::{Address, Block};
use crate::runtime;
use crate::source::Errno;
use crate::stats::{Op, Tier};
use crate::trace::Task;

/// Set to have what is still queued dropped, unless a reader has asked for it.
pub type Cancel = Arc<AtomicBool>;

const CANCELLED: FetchError = FetchError::Source(Errno::CANCELED);

/// Some bytes that a producer wants.
pub struct Want {
    pub file: Arc<CachedFile>,
    pub address: Address,
    pub place: Place,
    pub admission: Admission,
    pub reach: Reach,
    pub cancel: Option<Cancel>,
}

/// How far a fetch may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Disk,
    Source,
}

/// What became of a fetch that got its bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    pub from: Tier,
    pub is_on_disk: bool,
    /// For a prefetch: whether the remote has it, or else why its PUT failed.
    pub remote: Result<bool, String>,
}

pub(super) struct Fetch {
    fetcher: Arc<Fetcher>,
    want: Want,
    events: Arc<Events>,
    /// Present if the PUT is to be waited for, and tried again.
    put_retry: Option<Arc<PutRetry>>,
}

impl Fetch {
    /// For a flight that the caller has begun, and that the fetch will end.
    pub fn new(fetcher: Arc<Fetcher>, want: Want, events: Arc<Events>, put_retry: Option<Arc<PutRetry>>) -> Arc<Self> {
        Arc::new(Self { fetcher, want, events, put_retry })
    }

    /// Starts a reader's fetch on the reader's thread, which is all that a disk hit needs.
    pub fn start_here(self: Arc<Self>) {
        let (Some(disk), Some(inline)) = (self.disk().filter(|disk| !disk.is_hung()), &self.fetcher.inline_reads)
        else {
            self.spawn(None);
            return;
        };
        match inline.read(&self, || disk.get(&self.item(self.want.address), self.leasing())) {
            disk::Inline::Answered(Lookup::Hit(block)) => {
                self.land(&Found { address: self.want.address, block, tier: Tier::Disk });
                self.end(None);
            }
            disk::Inline::Answered(miss) => drop(self.spawn(Some(miss))),
            disk::Inline::NoThreadToSpare => drop(self.spawn(None)),
            disk::Inline::TooLate => {}
        }
    }

    /// `disk_answer` is present if the disk has been asked already.
    pub fn spawn(self: Arc<Self>, disk_answer: Option<Lookup>) -> JoinHandle<Result<Outcome, FetchError>> {
        runtime::handle().spawn(async move {
            let outcome = self.fetch(disk_answer).await;
            // Only now that the leases are gone: the next flight in this process would share the disk's, and lose it.
            self.end(outcome.as_ref().err().copied());
            outcome
        })
    }

    async fn fetch(self: &Arc<Self>, disk_answer: Option<Lookup>) -> Result<Outcome, FetchError> {
        let turn = self.wait_for_turn().await?;

        let disk_lease = match self.ask_disk(disk_answer).await {
            Lookup::Hit(block) => {
                let found = Found { address: self.want.address, block, tier: Tier::Disk };
                self.land(&found);
                drop(turn);
                return Ok(Outcome { from: Tier::Disk, is_on_disk: true, remote: self.put_and_wait(&found).await });
            }
            Lookup::Miss(lease) => lease,
            Lookup::Busy => None,
        };
        if self.want.reach == Reach::Disk {
            return Err(CANCELLED);
        }

        let mut memory = self.reserve_memory().await;
        let (found, remote_lease) = match self.ask_remote().await {
            Ok(found) => {
                self.land(&found);
                if found.address != self.want.address {
                    memory = self.fetcher.tiers.memory.reserve(Purpose::Fill, found.address.length()).map(Arc::new);
                }
                (found, None)
            }
            Err(lease) => (self.read_source().await?, lease),
        };
        drop(turn);

        let is_on_disk = self.store(&found, memory, disk_lease, remote_lease).await;
        let remote = self.put_and_wait(&found).await;
        Ok(Outcome { from: found.tier, is_on_disk, remote })
    }

    /// A fetch leaves the queue as soon as a reader waits for it.
    async fn wait_for_turn(&self) -> Result<Option<Turn>, FetchError> {
        if self.is_awaited() {
            return Ok(None);
        }
        tokio::select! {
            turn = self.fetcher.queue.turn(self.want.place) => {
                let is_cancelled = self.want.cancel.as_ref().is_some_and(|cancel| cancel.load(Relaxed));
                if is_cancelled { Err(CANCELLED) } else { Ok(Some(turn)) }
            }
            _ = self.events.reader_joined.wait() => Ok(None),
        }
    }

    async fn ask_disk(&self, answer: Option<Lookup>) -> Lookup {
        let answer = match answer {
            Some(answer) => answer,
            None => self.get_from_disk(Lane::Disk, self.leasing()).await,
        };
        match answer {
            Lookup::Busy => self.get_from_disk(Lane::Wait, Leasing::Wait).await,
            answer => answer,
        }
    }

    async fn get_from_disk(&self, lane: Lane, leasing: Leasing) -> Lookup {
        let Some(disk) = self.disk() else { return Lookup::Miss(None) };
        let item = self.item(self.want.address);
        let get = move |disk: &Disk| disk.get(&item, leasing);
        disk::call(disk, &self.fetcher.scheduler, self.urgency(), lane, get).await.unwrap_or(Lookup::Miss(None))
    }

    /// The memory that the block takes until it is stored. A reader who finds none goes on without storing.
    async fn reserve_memory(&self) -> Option<Arc<Reservation>> {
        let memory = &self.fetcher.tiers.memory;
        let bytes = self.want.address.length();
        if !self.is_awaited() {
            let purpose = if self.producer() < Producer::Guess { Purpose::Fill } else { Purpose::SpeculativeFill };
            tokio::select! {
                reservation = memory.reserve_when_free(purpose, bytes) => return Some(Arc::new(reservation)),
                _ = self.events.reader_joined.wait() => {}
            }
        }
        self.fetcher.reserve_for_reader(bytes, &self.want.file.path).await.map(Arc::new)
    }

    /// A miss may bring a lease, and other machines then wait for our PUT.
    async fn ask_remote(&self) -> Result<Found, Option<Lease>> {
        let remote = self.fetcher.tiers.remote_of(&self.want.file).ok_or(None)?;
        let (part, whole) = (self.want.address, self.want.address.whole());
        let leasing = self.leasing();
        if part == whole {
            return self.get_from_remote(remote, whole, leasing).await;
        }
        // Whoever read the file in order, or prefetched it, stored whole blocks. A job like this one stored its parts.
        let had_part = &self.fetcher.remote_had_part;
        if had_part.load(Relaxed) {
            match self.get_from_remote(remote, part, Leasing::No).await {
                Ok(found) => return Ok(found),
                Err(_) => had_part.store(false, Relaxed),
            }
        }
        if let Ok(found) = self.get_from_remote(remote, whole, Leasing::No).await {
            return Ok(found);
        }
        self.get_from_remote(remote, part, leasing).await.inspect(|_| had_part.store(true, Relaxed))
    }

    async fn get_from_remote(&self, remote: &Http, address: Address, leasing: Leasing) -> Result<Found, Option<Lease>> {
        let began = Instant::now();
        match remote.fetch(&self.item(address), leasing == Leasing::Try).await {
            Lookup::Hit(block) => {
                self.note_latency(Tier::Http, &block, began);
                Ok(Found { address, block, tier: Tier::Http })
            }
            Lookup::Miss(lease) => Err(lease),
            Lookup::Busy => Err(None),
        }
    }

    /// Lands the block too, from the thread that read it, which spares its readers the way back to this task.
    async fn read_source(self: &Arc<Self>) -> Result<Found, FetchError> {
        let queued = self.is_awaited().then(|| Task::on(Op::FetchQueue, &self.want.file.path));
        let fetch = self.clone();
        let read = move || {
            drop(queued);
            fetch.read_and_land()
        };
        self.urgency().call(&self.fetcher.scheduler, Lane::Source, read).await.unwrap_or(Err(Errno::IO.into()))
    }

    fn read_and_land(&self) -> Result<Found, FetchError> {
        let address = self.want.address;
        // Read-ahead's latency is compared with the readers', so it must be that of the same calls.
        let check = if self.producer() == Producer::Prefetch { Check::Strict } else { Check::Quick };
        let began = Instant::now();
        let SourceBytes { data, confirm } = self.want.file.read(address.offset(), address.length(), check)?;
        let found = Found { address, block: Block::from_source(&address, data), tier: Tier::Source };
        self.note_latency(Tier::Source, &found.block, began);

        // Only a reader's own filesystem could take bytes back from the kernel, and only these two have its file.
        let is_answered_first = matches!(self.producer(), Producer::Reader | Producer::Stream);
        if is_answered_first {
            self.land(&found);
        }
        if confirm.is_some_and(|confirm| !confirm()) {
            self.fetcher.tiers.memory.remove(&address);
            return Err(FetchError::Changed);
        }
        if !is_answered_first {
            self.land(&found);
        }
        Ok(found)
    }

    /// Answers those who wait, and leaves the block in memory for those who are still to come.
    fn land(&self, found: &Found) {
        let Fetcher { flights, tiers, unread, .. } = &*self.fetcher;
        let is_ahead = !matches!(self.producer(), Producer::Reader | Producer::Prefetch);
        if is_ahead && found.tier > Tier::Disk {
            unread.add(&found.address, self.producer());
        }
        let is_for_disk =
            found.tier == Tier::Disk || self.disk().is_some_and(|disk| disk.would_keep(&self.item(found.address)));
        let is_elsewhere = is_for_disk || found.tier != Tier::Source;
        let keep = |waiters: &[Waiter]| {
            let delivered = waiters.iter().map(Waiter::length).sum();
            let is_sample = !found.address.is_whole() && delivered < found.address.length();
            match self.producer() {
                Producer::Reader if found.tier == Tier::Disk && is_sample => tiers.memory.put_if_repeated(found),
                Producer::Prefetch if waiters.is_empty() => {}
                Producer::Guess if waiters.is_empty() => tiers.memory.put_speculative(found.clone(), is_for_disk),
                _ => tiers.memory.put(found.clone(), is_elsewhere, delivered),
            }
        };
        for waiter in flights.land(&self.want.address, found, keep) {
            let is_own_miss = waiter.joined.is_none() && found.tier > Tier::Disk;
            self.fetcher.serve(waiter, found, is_own_miss);
        }
    }

    /// Gives the block to the disk, and to the remote in the background. True if the disk took it.
    async fn store(
        &self,
        found: &Found,
        memory: Option<Arc<Reservation>>,
        disk_lease: Option<Lease>,
        remote_lease: Option<Lease>,
    ) -> bool {
        let Fetcher { uploads, tiers, .. } = &*self.fetcher;
        let item = self.item(found.address);
        let is_new = found.tier == Tier::Source && self.producer() != Producer::Prefetch;
        let mut unsent = tiers.remote_of(&self.want.file).filter(|remote| is_new && remote.accepts(item.is_public));
        if let Some(remote) = unsent
            && uploads.send(remote, &item, &found.block, remote_lease, memory.clone())
        {
            unsent = None;
        }

        let is_on_disk = self.write_to_disk(found, memory, disk_lease).await;
        match (unsent, self.disk()) {
            (Some(remote), Some(disk)) if is_on_disk => uploads.send_from_disk(remote, disk, item),
            (Some(_), _) => Tier::Http.count_dropped(),
            (None, _) => {}
        }
        is_on_disk
    }

    async fn write_to_disk(&self, found: &Found, memory: Option<Arc<Reservation>>, lease: Option<Lease>) -> bool {
        let Some(disk) = self.disk() else { return false };
        let Some(memory) = memory else {
            Tier::Disk.count_dropped();
            return false;
        };
        let item = self.item(found.address);
        let block = found.block.clone();
        let put = move |disk: &Disk| {
            // A write that hangs holds its block for as long, and giving the lease back is a call to the disk too.
            let _held = (memory, lease);
            disk.put(&item, &block).is_ok()
        };
        let is_stored = disk::call(disk, &self.fetcher.scheduler, Urgency::Background, Lane::DiskWrite, put).await;
        if is_stored.is_none() {
            Tier::Disk.count_dropped();
        }
        is_stored == Some(true)
    }

    /// Whether the remote is known to have the block. Only a prefetch waits to know.
    async fn put_and_wait(&self, found: &Found) -> Result<bool, String> {
        let remote = self.fetcher.tiers.remote_of(&self.want.file).filter(|_| found.tier != Tier::Http);
        let (Some(remote), Some(retry)) = (remote, &self.put_retry) else { return Ok(found.tier == Tier::Http) };
        let item = self.item(found.address);
        if found.tier == Tier::Disk && remote.fetch(&item, false).await.block().is_some() {
            return Ok(true);
        }
        retry.run(|| self.fetcher.uploads.put(remote, &item, &found.block)).await.map(|()| true)
    }

    fn end(&self, error: Option<FetchError>) {
        let error = error.unwrap_or(Errno::IO.into());
        // What the source refused whoever fetched says nothing about the others, and read-ahead fails no read.
        let is_refusal = matches!(error, FetchError::Source(Errno::ACCESS | Errno::PERM | Errno::STALE));
        let others_try_again = is_refusal || self.producer() != Producer::Reader;
        for mut waiter in self.fetcher.flights.end(&self.want.address) {
            if waiter.joined.take().is_some() && others_try_again {
                self.fetcher.load(waiter, Thread::IsNeeded);
            } else {
                waiter.reply.fail(error);
            }
        }
    }

    fn note_latency(&self, tier: Tier, block: &Block, began: Instant) {
        if self.is_awaited() || self.producer() == Producer::Prefetch {
            self.fetcher.queue.note_wait();
        }
        self.fetcher.queue.note_fetch(tier, block.data().len(), began.elapsed());
    }

    fn producer(&self) -> Producer {
        self.want.place.producer
    }

    /// Whether a reader waits for it.
    fn is_awaited(&self) -> bool {
        self.producer() == Producer::Reader || self.events.reader_joined.initialized()
    }

    fn urgency(&self) -> Urgency<'_> {
        if self.is_awaited() { Urgency::Reader } else { Urgency::Of(&self.events) }
    }

    /// A lease is a promise to fetch the block.
    fn leasing(&self) -> Leasing {
        if self.want.file.origin.is_some() && self.want.reach == Reach::Source { Leasing::Try } else { Leasing::No }
    }

    fn disk(&self) -> Option<&Arc<Disk>> {
        self.fetcher.tiers.disk_of(&self.want.file)
    }

    fn item(&self, address: Address) -> Item {
        self.want.file.item(address, self.want.admission)
    }
}
