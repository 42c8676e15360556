//! One entry in one named tier, for callers on a thread of their own: listings, checks and profiles.
//!
//! Unlike a file's block, a record may be replaced, so its caller decides which tiers to ask.

use super::flights::Urgency;
use super::scheduler::Lane;
use super::{Fetcher, disk};
use crate::cache::Block;
use crate::cache::disk::Disk;
use crate::cache::store::{Item, Leasing, Lookup, PutError};
use crate::runtime;

impl Fetcher {
    pub fn get_from_disk(&self, item: Item) -> Option<Block> {
        self.call_disk(Lane::Disk, move |disk| disk.get(&item, Leasing::No).block())?
    }

    /// False if there is no disk, or it did not take the block.
    pub fn put_on_disk(&self, item: Item, block: Block) -> bool {
        self.call_disk(Lane::DiskWrite, move |disk| disk.put(&item, &block).is_ok()) == Some(true)
    }

    pub fn get_from_remote(&self, item: &Item, wants_lease: bool) -> Lookup {
        let Some(remote) = self.tiers.remote() else { return Lookup::Miss(None) };
        runtime::handle().block_on(remote.fetch(item, wants_lease))
    }

    /// It is no error if there is no remote, or the item may not go there.
    pub fn put_on_remote(&self, item: &Item, block: &Block) -> Result<(), PutError> {
        let Some(remote) = self.tiers.remote().filter(|remote| remote.accepts(item.is_public)) else { return Ok(()) };
        runtime::handle().block_on(remote.store(item, block))
    }

    fn call_disk<T: Send + 'static>(&self, lane: Lane, call: impl FnOnce(&Disk) -> T + Send + 'static) -> Option<T> {
        runtime::handle().block_on(disk::call(self.tiers.disk()?, &self.scheduler, Urgency::Reader, lane, call))
    }
}
