//! PUTs in the background, which no reader of this machine ever waits for.
//!
//! Blocks wait in memory up to a budget. Past it, those that are on disk wait as a mere address, and
//! the rest are dropped and counted.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Fetcher;
use super::scheduler::{Lane, Priority, Step, Ticket};
use crate::cache::Block;
use crate::cache::memory::{Purpose, Reservation};
use crate::cache::store::{Item, Lease, Store};
use crate::stats::Tier;

const MAX_WAITING_ON_DISK: usize = 32_768;
/// How many bytes are being sent at once. Many large PUTs on a slow link would all miss their deadlines.
const MAX_BYTES_AT_ONCE: usize = 8 << 20;
const LEAST_WEIGHT: usize = MAX_BYTES_AT_ONCE / 32;

struct Upload {
    remote: Arc<dyn Store>,
    item: Item,
    content: Content,
}

enum Content {
    InMemory { block: Block, _reservation: Arc<Reservation> },
    On(Arc<dyn Store>),
}

#[derive(Default)]
pub struct Uploads(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Upload>,
    waiting_on_disk: usize,
    bytes_being_sent: usize,
}

impl Upload {
    fn weight(&self) -> usize {
        self.item.address.length().max(LEAST_WEIGHT)
    }

    fn send(self) {
        let block = match &self.content {
            Content::InMemory { block, .. } => Some(block.clone()),
            Content::On(disk) => disk.read_back(&self.item),
        };
        match block {
            // The tier counts and logs its own failures.
            Some(block) => drop(self.remote.put(&self.item, &block)),
            None => Tier::Http.count_dropped(),
        }
    }
}

impl Uploads {
    /// False if the budget is used up. Other machines wait for a leased block, so that passes the queue, and
    /// may go on the reservation of its fetch.
    pub fn send(
        &self,
        fetcher: &Fetcher,
        remote: &Arc<dyn Store>,
        item: &Item,
        block: &Block,
        leased: Option<(Lease, Option<Arc<Reservation>>)>,
    ) -> bool {
        let (lease, shared) = leased.unzip();
        let own = fetcher.tiers.memory.reserve(Purpose::Upload, block.footprint(), None);
        let Some(_reservation) = own.map(Arc::new).or(shared.flatten()) else { return false };
        let content = Content::InMemory { block: block.clone(), _reservation };
        let upload = Upload { remote: remote.clone(), item: item.clone(), content };
        match lease {
            Some(lease) => fetcher.scheduler.run(Lane::Upload, move || drop((upload.send(), lease))),
            None => self.queue(fetcher, upload),
        }
        true
    }

    pub fn send_from(&self, fetcher: &Fetcher, disk: Arc<dyn Store>, remote: Arc<dyn Store>, item: &Item) {
        self.queue(fetcher, Upload { remote, item: item.clone(), content: Content::On(disk) });
    }

    fn queue(&self, fetcher: &Fetcher, upload: Upload) {
        let mut queue = self.0.lock();
        if matches!(upload.content, Content::On(_)) {
            if queue.waiting_on_disk == MAX_WAITING_ON_DISK {
                return Tier::Http.count_dropped();
            }
            queue.waiting_on_disk += 1;
        }
        queue.waiting.push_back(upload);
        let steps: Vec<_> = std::iter::from_fn(|| next_step(&self.0, &mut queue)).collect();
        drop(queue);
        steps.into_iter().for_each(|step| fetcher.scheduler.submit(step));
    }
}

fn next_step(shared: &Arc<Mutex<Queue>>, queue: &mut Queue) -> Option<Step> {
    let is_full = queue.bytes_being_sent >= MAX_BYTES_AT_ONCE;
    let upload = queue.waiting.pop_front_if(|_| !is_full)?;
    let (shared, weight) = (shared.clone(), upload.weight());
    queue.bytes_being_sent += weight;
    queue.waiting_on_disk -= usize::from(matches!(upload.content, Content::On(_)));
    Some(Step::new(Lane::Upload, &Ticket::new(Priority::ReadAhead), move || {
        upload.send();
        let mut queue = shared.lock();
        queue.bytes_being_sent -= weight;
        next_step(&shared, &mut queue)
    }))
}
