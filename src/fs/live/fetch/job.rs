//! The fetch stage: takes one flight through the disk, the remote and the source, then fills the
//! tiers above the one that answered. Each step either finishes the job or hands it to the next.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::memory::{Purpose, Reservation};
use super::{CachedFile, FetchError, Fetcher};
use crate::cache::disk::{Admission, Claim, Disk};
use crate::cache::{Address, Block, Stores};
use crate::clock;
use crate::source::Errno;
use crate::stats::{Op, Tier};
use crate::trace::{Span, Task};
use crate::workers::Pool;

/// How long a reader is held back so that the disk can catch up, before it goes on without storing.
const MEMORY_PATIENCE: Duration = Duration::from_secs(1);

/// Owns a flight, and ends it when dropped.
pub struct Job {
    pub fetcher: Arc<Fetcher>,
    pub file: Arc<CachedFile>,
    pub address: Address,
    admission: Admission,
    /// Without one, the block may not wait in memory for its turn to be written.
    reservation: Option<Reservation>,
    pub claim: Option<Claim>,
    /// What those who still wait are told when the flight ends.
    pub error: FetchError,
}

impl Job {
    pub fn new(
        fetcher: Arc<Fetcher>,
        file: Arc<CachedFile>,
        address: Address,
        admission: Admission,
        reservation: Option<Reservation>,
    ) -> Self {
        Self { fetcher, file, address, admission, reservation, claim: None, error: Errno::IO.into() }
    }

    pub fn stores(&self) -> &Stores {
        self.fetcher.stores_for(self.file.version.size)
    }

    fn disk(&self) -> Option<&Disk> {
        self.stores().disk.as_deref()
    }

    pub fn read_disk(&self) -> Option<Block> {
        self.disk()?.get(&self.address, &self.file.path)
    }

    /// For after a claim: whoever held it before may have stored the block.
    pub fn read_disk_again(&self) -> Option<Block> {
        self.disk().filter(|disk| disk.has(&self.address)).and_then(|_| self.read_disk())
    }

    /// False if another process is fetching the block.
    pub fn try_claim(&mut self) -> bool {
        let claim = self.disk().map_or(Ok(None), |disk| disk.try_claim(&self.address));
        claim.map(|claim| self.claim = claim).is_ok()
    }

    pub fn wait_for_claim(&mut self) {
        self.claim = self.disk().and_then(|disk| disk.claim(&self.address, &self.file.path));
    }

    fn land(&self, block: &Block, tier: Tier) {
        self.fetcher.flights.land(self.address, block, tier, &self.fetcher.memory, true);
    }

    fn move_to(self, pool: fn(&Fetcher) -> &Pool, step: impl FnOnce(Self) + Send + 'static) {
        let (fetcher, queued) = (self.fetcher.clone(), Task::on(Op::FetchQueue, &self.file.path));
        pool(&fetcher).run(move || {
            drop(queued);
            step(self);
        });
    }

    pub fn run(mut self) {
        if let Some(block) = self.read_disk() {
            return self.land(&block, Tier::Disk);
        }
        self.fetcher.last_miss_ns.store(clock::monotonic_ns(), Relaxed);
        let is_claimed = self.try_claim();
        if is_claimed && self.reserve(None) {
            return self.ask_remote();
        }
        self.move_to(
            |fetcher| &fetcher.waiting_room,
            move |mut job| {
                if !is_claimed {
                    job.wait_for_claim();
                }
                job.wait_for_memory();
                job.ask_remote();
            },
        );
    }

    fn reserve(&mut self, deadline: Option<Instant>) -> bool {
        if self.reservation.is_none() {
            self.reservation = self.fetcher.memory.reserve(Purpose::Fill, self.address.length(), deadline);
        }
        self.reservation.is_some()
    }

    fn wait_for_memory(&mut self) {
        // A stalled disk or source holds its memory for long, and each reader must not find that out anew.
        let is_starved = clock::since(self.fetcher.last_starved_ns.load(Relaxed)) < 10 * MEMORY_PATIENCE;
        if !self.reserve(None) && !is_starved {
            let _span = Span::on(Op::FetchQueue, &self.file.path);
            if !self.reserve(Some(Instant::now() + MEMORY_PATIENCE)) {
                self.fetcher.last_starved_ns.store(clock::monotonic_ns(), Relaxed);
            }
        }
    }

    fn ask_remote(self) {
        if let Some(block) = self.read_disk_again() {
            return self.land(&block, Tier::Disk);
        }
        let Some(http) = self.stores().http.clone() else { return self.ask_source() };
        http.get_then(self.address, self.file.path.clone(), move |block| match block {
            Some(block) => {
                self.land(&block, Tier::Http);
                self.write_disk(block, false);
            }
            None => self.ask_source(),
        });
    }

    fn ask_source(self) {
        self.move_to(
            |fetcher| &fetcher.source_readers,
            |mut job| {
                let (block, opened) = match job.fetcher.read_source(&job.file, &job.address) {
                    Ok(read) => read,
                    Err(error) => return job.error = error,
                };
                job.land(&block, Tier::Source);
                let Stores { disk, http } = job.stores();
                let upload = http.as_ref().is_some_and(|http| http.accepts(job.file.is_public));
                if !upload && disk.is_none() {
                    return;
                }
                if !job.fetcher.is_confirmed(&job.file, &opened) {
                    return job.fetcher.memory.remove(&job.address);
                }
                let upload_later = upload && !job.fetcher.uploads.send(job.address, &block, &job.file.path);
                job.write_disk(block, upload_later);
            },
        );
    }

    /// With `upload`, the block did not fit among the pending PUTs, and is to be sent from the disk.
    fn write_disk(mut self, block: Block, upload: bool) {
        let finish = move |job: &Self, is_stored: bool| match (upload, is_stored) {
            (true, true) => job.fetcher.uploads.send_from_disk(job.address, &job.file.path),
            (true, false) => Tier::Http.count_dropped(),
            (false, _) => {}
        };
        let Some(disk) = self.stores().disk.clone() else { return finish(&self, false) };
        if !self.reserve(None) {
            Tier::Disk.count_dropped();
            return finish(&self, false);
        }
        self.fetcher.disk_writers.clone().run(move || {
            let is_stored = disk.put(&self.address, &block, self.admission, &self.file.path);
            finish(&self, is_stored);
        });
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // Before the flight ends: the next one in this process would share the lock, and lose it with us.
        self.claim = None;
        for mut waiter in self.fetcher.flights.end(&self.address) {
            // The source refused whoever fetched, which says nothing about the others.
            let is_personal = matches!(self.error, FetchError::Source(Errno::ACCESS | Errno::PERM | Errno::STALE));
            if waiter.stop_waiting() && is_personal {
                self.fetcher.load(self.address, waiter);
            } else {
                waiter.answer(Err(self.error));
            }
        }
    }
}
