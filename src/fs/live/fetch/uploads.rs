//! PUTs in the background, which no reader ever waits for.
//!
//! Blocks wait in memory up to a budget. Past it, those that are on disk wait as a mere address, and
//! the rest are dropped and counted.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::Semaphore;

use super::memory::{Memory, Purpose};
use crate::cache::{Address, Block, Stores};
use crate::stats::Tier;
use crate::workers::Pool;

const MAX_WAITING_ON_DISK: usize = 32_768;

pub struct Uploads {
    memory: Arc<Memory>,
    stores: Stores,
    senders: Pool,
    places_on_disk: Arc<Semaphore>,
}

impl Uploads {
    pub fn new(memory: Arc<Memory>, stores: Stores) -> Self {
        Self {
            memory,
            stores,
            senders: Pool::new("http put", 8),
            places_on_disk: Arc::new(Semaphore::new(MAX_WAITING_ON_DISK)),
        }
    }

    /// False if the budget is used up.
    pub fn send(&self, address: Address, block: &Block, path: &Arc<Path>) -> bool {
        let Some(reservation) = self.memory.reserve(Purpose::Upload, block.footprint(), None) else { return false };
        let block = block.clone();
        self.queue(address, path, reservation, move |_| Some(block));
        true
    }

    pub fn send_from_disk(&self, address: Address, path: &Arc<Path>) {
        let Ok(place) = self.places_on_disk.clone().try_acquire_owned() else { return Tier::Http.count_dropped() };
        self.queue(address, path, place, move |stores| stores.disk.as_ref()?.read_back(&address));
    }

    fn queue(
        &self,
        address: Address,
        path: &Arc<Path>,
        budget: impl Send + 'static,
        block: impl FnOnce(&Stores) -> Option<Block> + Send + 'static,
    ) {
        let (stores, path) = (self.stores.clone(), path.clone());
        self.senders.run(move || {
            match stores.http.as_ref().zip(block(&stores)) {
                // The tier counts and logs its own failures.
                Some((http, block)) => drop(http.put(&address, &block, &path)),
                None => Tier::Http.count_dropped(),
            }
            drop(budget);
        });
    }

    pub fn drain(&self, deadline: Instant) -> bool {
        self.senders.drain(deadline)
    }
}
