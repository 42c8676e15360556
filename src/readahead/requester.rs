//! What the producers of one filesystem share: the way into the queue, the way to files by name, and their stop.

use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use futures_util::future::join_all;

use super::prefetch::walk::{Tree, Trees};
use super::rate::Rate;
use crate::cache::Address;
use crate::cache::store::Admission;
use crate::clock::wall_ns;
use crate::fetch::{CachedFile, Cancel, Fetcher, Outcome, Place, Producer, Reach, Want};
use crate::source::User;
use crate::stats::Tier;

pub struct Requester {
    pub fetcher: Arc<Fetcher>,
    pub rate: Rate,
    trees: OnceLock<Box<dyn Trees>>,
    is_stopped: Cancel,
}

/// Whether a guess counts against `--background-rate`, as one does in a file that the job has not read from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    Free,
    Limited,
}

impl Requester {
    pub fn new(fetcher: Arc<Fetcher>, rate: Option<NonZeroU64>) -> Arc<Self> {
        Arc::new(Self { fetcher, rate: Rate::new(rate), trees: OnceLock::new(), is_stopped: Cancel::default() })
    }

    pub fn attach(&self, trees: Box<dyn Trees>) {
        self.trees.get_or_init(|| trees);
    }

    pub fn sees_opens(&self) -> bool {
        self.trees.get().is_some_and(|trees| trees.sees_opens())
    }

    pub fn set_stopped(&self, is_stopped: bool) {
        self.is_stopped.store(is_stopped, Relaxed);
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Relaxed)
    }

    pub fn place(&self, producer: Producer) -> Place {
        self.fetcher.queue.place(producer)
    }

    /// How many bytes may lie in memory for readers who are about to take them. A part is left for the readers' own.
    pub fn staging_room(&self) -> u64 {
        self.fetcher.tiers.memory.staging_capacity() as u64 / 4 * 3
    }

    /// Queues the bytes at once. The result need not be awaited.
    pub fn want(
        &self,
        file: &Arc<CachedFile>,
        address: Address,
        place: Place,
        admission: Admission,
        reach: Reach,
    ) -> impl Future<Output = Option<Outcome>> + use<> {
        let cancel = Some(self.is_stopped.clone());
        self.fetcher.fetch_ahead(Want { file: file.clone(), address, place, admission, reach, cancel })
    }

    /// The same for bytes that the job is known to read, which the disk treats as it would a reader's. `cancel` is in
    /// place of the filesystem's stop.
    pub fn want_range(
        &self,
        file: &Arc<CachedFile>,
        range: Range<u64>,
        place: Place,
        cancel: Option<&Cancel>,
    ) -> impl Future + use<> {
        let admission = Admission::Policy { pass: wall_ns() };
        let cancel = cancel.unwrap_or(&self.is_stopped);
        let want = |index| {
            let address = file.address(index).part(&range);
            let cancel = Some(cancel.clone());
            self.fetcher.fetch_ahead(Want {
                file: file.clone(),
                address,
                place,
                admission,
                reach: Reach::Source,
                cancel,
            })
        };
        join_all(file.blocks_of(&range).map(want).collect::<Vec<_>>())
    }

    /// Fetches a block that may be read some time, if this machine lacks it and would keep it. True if it did.
    pub async fn guess_block(
        &self,
        file: &Arc<CachedFile>,
        index: u64,
        place: Place,
        admission: Admission,
        pace: Pace,
    ) -> bool {
        let address = file.address(index);
        let bytes = address.length() as u64;
        let would_be_kept = self.fetcher.tiers.would_keep(file, address, admission);
        if self.is_stopped() || !would_be_kept {
            return false;
        }
        // The fetch would find it on the disk too, but only by reading it.
        if self.fetcher.tiers.may_be_on_disk(file) && self.fetcher.is_on_disk(file, address).await {
            return false;
        }
        if pace == Pace::Limited {
            self.rate.take(bytes).await;
        }
        let from = self.want(file, address, place, admission, Reach::Source).await.map(|outcome| outcome.from);
        if pace == Pace::Limited && from != Some(Tier::Source) {
            self.rate.refund(bytes);
        }
        from > Some(Tier::Disk)
    }

    /// Looks something up as `user` sees it, in its turn.
    pub async fn look_up<T: Send + 'static>(
        self: &Arc<Self>,
        place: Place,
        user: &User,
        look: impl Fn(&dyn Tree) -> Option<T> + Send + 'static,
    ) -> Option<T> {
        let (requester, user) = (self.clone(), user.clone());
        let call = move || {
            let mut found = None;
            let trees = requester.trees.get().filter(|_| !requester.is_stopped())?;
            trees.lend(&user, &mut |tree| found = look(tree));
            found
        };
        self.fetcher.call_source(place, call).await?
    }
}
