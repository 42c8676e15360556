//! Putting one block in every tier, for prefetch. It all happens on the caller's thread, which waits
//! for the disk and for the PUT where a read would let them go.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::job::Job;
use super::patience::Patience;
use super::{CachedFile, FetchError, Fetcher};
use crate::cache::Stores;
use crate::cache::disk::{Admission, Disk};
use crate::clock;
use crate::stats::Tier;

/// After this many refusals in a row the disk counts as full, and only one block in so many tries it.
const REFUSALS_WHEN_FULL: u64 = 64;

/// What the blocks of one prefetch share.
pub struct Filling {
    /// It displaces only what was last used before this, and so nothing that it stored itself.
    began: u64,
    /// Blocks that have not got onto the disk since the last one that did.
    refusals: AtomicU64,
    pub patience: Patience,
}

impl Filling {
    pub fn begin() -> Self {
        Self { began: clock::wall_ns(), refusals: AtomicU64::new(0), patience: Patience::default() }
    }

    /// Whether the next block is worth reading for the disk alone. Counts it as refused if not.
    fn disk_may_have_room(&self) -> bool {
        let pass_over =
            |count: u64| (count > REFUSALS_WHEN_FULL && !count.is_multiple_of(REFUSALS_WHEN_FULL)).then_some(count + 1);
        self.refusals.fetch_update(Relaxed, Relaxed, pass_over).is_err()
    }
}

pub struct Filled {
    pub bytes: u64,
    /// `None` if it was not read, since no tier would have kept it.
    pub from: Option<Tier>,
    pub is_on_disk: bool,
    pub remote: Remote,
}

pub enum Remote {
    Holds,
    /// There is none, or it is not for this file.
    Unused,
    /// Kept from it, since others may not read the file.
    Private,
    Failed(String),
}

impl Fetcher {
    /// Whether a reader has lately had to go past the disk.
    pub fn readers_are_missing(&self) -> bool {
        clock::since(self.last_miss_ns.load(Relaxed)) < Duration::from_millis(250)
    }

    pub fn fill(self: &Arc<Self>, file: &Arc<CachedFile>, index: u64, filling: &Filling) -> Result<Filled, FetchError> {
        let (address, path) = (file.address(index), &file.path);
        let admission = Admission::Displace { before: filling.began };
        let Stores { disk, http } = self.stores_for(file.version.size);
        let (bytes, uploads_to) = (address.length() as u64, http.as_ref().filter(|http| http.accepts(file.is_public)));
        let not_uploaded =
            if http.as_ref().is_some_and(|http| !http.is_read_only()) { Remote::Private } else { Remote::Unused };
        if uploads_to.is_none() && !disk.as_ref().is_some_and(|disk| disk.has(&address) || filling.disk_may_have_room())
        {
            return Ok(Filled { bytes, from: None, is_on_disk: false, remote: not_uploaded });
        }
        self.flights.begin_when_free(address);
        let mut job = Job::new(self.clone(), file.clone(), address, admission, None);
        let on_disk = job.read_disk().or_else(|| {
            if !job.try_claim() {
                job.wait_for_claim();
            }
            job.read_disk_again()
        });
        let ask_remote = || http.as_ref()?.get(&address, path);
        let (block, from, opened) =
            match on_disk.map(|block| (block, Tier::Disk)).or_else(|| Some((ask_remote()?, Tier::Http))) {
                Some((block, from)) => (block, from, None),
                None => {
                    let (block, opened) = self.read_source(file, &address).inspect_err(|error| job.error = *error)?;
                    (block, Tier::Source, Some(opened))
                }
            };
        self.flights.land(address, &block, from, &self.memory, false);
        if opened.is_some_and(|opened| !self.is_confirmed(file, &opened)) {
            self.memory.remove(&address);
            return Err(FetchError::Changed);
        }
        let store = |disk: &Arc<Disk>| {
            let is_stored = disk.put(&address, &block, admission, path);
            filling.refusals.update(Relaxed, Relaxed, |count| if is_stored { 0 } else { count + 1 });
            is_stored
        };
        let is_on_disk = from == Tier::Disk || disk.as_ref().is_some_and(store);
        drop(job);

        let remote = match uploads_to {
            _ if from == Tier::Http => Remote::Holds,
            Some(_) if from == Tier::Disk && ask_remote().is_some() => Remote::Holds,
            Some(http) => filling
                .patience
                .persist(|| http.put(&address, &block, path))
                .map_or_else(Remote::Failed, |()| Remote::Holds),
            None => not_uploaded,
        };
        Ok(Filled { bytes, from: Some(from), is_on_disk, remote })
    }
}
