//! Putting one block in every tier, for prefetch. It all happens on the caller's thread, which waits
//! for the disk and for the PUT where a read would let them go.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::job::Job;
use super::{CachedFile, FetchError, Fetcher};
use crate::cache::Stores;
use crate::cache::disk::{Admission, Disk};
use crate::cache::http::Failure;
use crate::clock;
use crate::stats::Tier;

pub struct Filled {
    pub bytes: u64,
    pub from: Tier,
    pub is_on_disk: bool,
    pub remote: Remote,
}

pub enum Remote {
    Holds,
    /// There is none, or it is not for this file.
    Unused,
    /// Kept from it, since others may not read the file.
    Private,
    Failed(Failure),
}

impl Fetcher {
    /// Whether a reader has lately had to go past the disk.
    pub fn readers_are_missing(&self) -> bool {
        clock::since(self.last_miss_ns.load(Relaxed)) < Duration::from_millis(250)
    }

    /// Displaces only what was last used before `began`, and so nothing that the same prefetch stored.
    pub fn fill(self: &Arc<Self>, file: &Arc<CachedFile>, index: u64, began: u64) -> Result<Filled, FetchError> {
        let (address, path) = (file.address(index), &file.path);
        let Stores { disk, http } = self.stores_for(file.version.size);
        self.flights.begin_when_free(address);
        let mut job = Job::new(self.clone(), file.clone(), address, began, None);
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
        let store = |disk: &Arc<Disk>| disk.put(&address, &block, Admission::Displace { before: began }, path);
        let is_on_disk = from == Tier::Disk || disk.as_ref().is_some_and(store);
        drop(job);

        let remote = match http {
            Some(_) if from == Tier::Http => Remote::Holds,
            Some(http) if http.accepts(file.is_public) => {
                let is_there = from == Tier::Disk && ask_remote().is_some();
                if is_there {
                    Remote::Holds
                } else {
                    http.put(&address, &block, path).map_or_else(Remote::Failed, |()| Remote::Holds)
                }
            }
            Some(http) if !http.is_read_only() => Remote::Private,
            _ => Remote::Unused,
        };
        Ok(Filled { bytes: block.data().len() as u64, from, is_on_disk, remote })
    }
}
