//! PUTs in the background, which no reader of this machine ever waits for.
//!
//! Blocks wait in memory up to a budget. Past it, those that are on disk wait as a mere address, and
//! the rest are dropped and counted.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::disk;
use super::flights::Urgency;
use super::scheduler::{Lane, Scheduler};
use crate::cache::Block;
use crate::cache::disk::Disk;
use crate::cache::http::Http;
use crate::cache::memory::{Memory, Purpose, Reservation};
use crate::cache::store::{Item, Lease, PutError};
use crate::runtime;
use crate::stats::Tier;

const MAX_WAITING_ON_DISK: usize = 32_768;
/// How many bytes are being sent at once. Many large PUTs on a slow link would all miss their deadlines.
const MAX_BYTES_AT_ONCE: usize = 8 << 20;
const LEAST_WEIGHT: usize = MAX_BYTES_AT_ONCE / 64;

/// Each upload holds a reference to it.
pub struct Uploads {
    memory: Arc<Memory>,
    scheduler: Scheduler,
    bytes_at_once: Semaphore,
    waiting_on_disk: Arc<Semaphore>,
}

impl Uploads {
    pub fn new(memory: Arc<Memory>, scheduler: Scheduler) -> Arc<Self> {
        Arc::new(Self {
            memory,
            scheduler,
            bytes_at_once: Semaphore::new(MAX_BYTES_AT_ONCE),
            waiting_on_disk: Arc::new(Semaphore::new(MAX_WAITING_ON_DISK)),
        })
    }

    pub fn is_busy(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) > 1
    }

    /// False if the budget is used up. Other machines wait for a leased block, so that passes the queue, and may go on
    /// the memory of its fetch.
    pub fn send(
        self: &Arc<Self>,
        remote: &Arc<Http>,
        item: &Item,
        block: &Block,
        lease: Option<Lease>,
        fetch_memory: Option<Arc<Reservation>>,
    ) -> bool {
        let own_memory = self.memory.reserve(Purpose::Upload, block.footprint()).map(Arc::new);
        let Some(memory) = own_memory.or(fetch_memory.filter(|_| lease.is_some())) else { return false };
        let (uploads, remote, item, block) = (self.clone(), remote.clone(), item.clone(), block.clone());
        runtime::handle().spawn(async move {
            // The tier counts and logs its own failures.
            let _ = match lease.is_some() {
                true => remote.store(&item, &block).await,
                false => uploads.put(&remote, &item, &block).await,
            };
            drop((lease, memory));
        });
        true
    }

    pub fn send_from_disk(self: &Arc<Self>, remote: &Arc<Http>, disk: &Arc<Disk>, item: Item) {
        let Ok(waiting) = self.waiting_on_disk.clone().try_acquire_owned() else { return Tier::Http.count_dropped() };
        let (uploads, remote, disk) = (self.clone(), remote.clone(), disk.clone());
        runtime::handle().spawn(async move {
            let _sending = uploads.bytes_at_once.acquire_many(weight(&item)).await;
            drop(waiting);
            // Boxed, so that those which wait stay small.
            Box::pin(uploads.read_and_put(&remote, &disk, item)).await;
        });
    }

    async fn read_and_put(&self, remote: &Http, disk: &Arc<Disk>, item: Item) {
        let stored = item.clone();
        let read = move |disk: &Disk| disk.read_back(&stored);
        match disk::call(disk, &self.scheduler, Urgency::Background, Lane::Disk, read).await.flatten() {
            Some(block) => drop(remote.store(&item, &block).await),
            None => Tier::Http.count_dropped(),
        }
    }

    /// Sends the block once the link has room for it.
    pub async fn put(&self, remote: &Http, item: &Item, block: &Block) -> Result<(), PutError> {
        let _sending = self.bytes_at_once.acquire_many(weight(item)).await;
        remote.store(item, block).await
    }
}

fn weight(item: &Item) -> u32 {
    item.address.length().max(LEAST_WEIGHT) as u32
}
