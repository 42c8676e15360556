//! Calls that block, on the runtime's pool, with a limit for each thing that they can wait for.
//!
//! A stalled backend fills only its own lane. Within a lane, calls that no reader waits for leave room for the others.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::runtime;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Reader,
    ReadAhead,
    Prefetch,
}

/// What a call waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Data and listings of the source.
    Source,
    Disk,
    /// Apart from `Disk`, since a disk that takes no writes may still serve hits.
    DiskWrite,
    /// Another process's fetch, or the calls of other lanes.
    Wait,
    /// Requests about names and attributes. They may wait for reads and writes to finish.
    Metadata,
    Write,
    FileLock,
    /// The kernel, to drop pages and names.
    Notify,
}

const LANES: [Lane; 8] = {
    use Lane::*;
    [Source, Disk, DiskWrite, Wait, Metadata, Write, FileLock, Notify]
};

impl Lane {
    /// How many calls are worth running at once: in all, and of those that no reader waits for.
    fn limits(self, cores: usize) -> (usize, usize) {
        let local = cores.clamp(4, 64);
        match self {
            Self::Source => (256, 192),
            Self::Disk => (4 * local, 2 * local),
            Self::DiskWrite => (local + 1, local),
            Self::Wait => (128, 64),
            Self::Metadata => (256.max(4 * cores), 64),
            Self::Write => (64.max(cores), 16),
            Self::FileLock => (1024, 16),
            Self::Notify => (4, 4),
        }
    }

    /// Its share of a pool that is too small for that, in sixteenths. The shares never pass the pool, since calls of one
    /// lane may wait for those of another.
    fn sixteenths(self) -> usize {
        match self {
            Self::Source => 5,
            Self::Metadata => 3,
            Self::Disk | Self::FileLock => 2,
            Self::DiskWrite | Self::Wait | Self::Write | Self::Notify => 1,
        }
    }

    fn limits_within(self, cores: usize, threads: usize) -> (usize, usize) {
        let (all, background) = self.limits(cores);
        // Each has one thread of its own.
        let share = 1 + threads.saturating_sub(LANES.len()) * self.sixteenths() / 16;
        (all.min(share), background.min(share * 3 / 4).max(1))
    }
}

struct Slots {
    all: Arc<Semaphore>,
    background: Arc<Semaphore>,
}

/// A call's right to run, until it is dropped.
pub struct Slot {
    _of_all: OwnedSemaphorePermit,
    _of_background: Option<OwnedSemaphorePermit>,
}

impl Slots {
    fn try_take(&self, priority: Priority) -> Option<Slot> {
        let _of_background = match priority {
            Priority::Reader => None,
            _ => Some(self.background.clone().try_acquire_owned().ok()?),
        };
        Some(Slot { _of_all: self.all.clone().try_acquire_owned().ok()?, _of_background })
    }

    async fn take(&self, priority: Priority) -> Slot {
        let acquire = async |semaphore: &Arc<Semaphore>| semaphore.clone().acquire_owned().await.expect("never closed");
        let _of_background = match priority {
            Priority::Reader => None,
            _ => Some(acquire(&self.background).await),
        };
        Slot { _of_all: acquire(&self.all).await, _of_background }
    }
}

impl Slot {
    /// `None` if the call panicked.
    pub async fn call<T: Send + 'static>(self, call: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        self.spawn(call).await.ok()
    }

    fn spawn<T: Send + 'static>(self, call: impl FnOnce() -> T + Send + 'static) -> tokio::task::JoinHandle<T> {
        runtime::handle().spawn_blocking(move || {
            let _slot = self;
            call()
        })
    }
}

#[derive(Clone)]
pub struct Scheduler(Arc<[Slots; LANES.len()]>);

impl Default for Scheduler {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = runtime::max_blocking_threads();
        Self::with_limits(|lane| lane.limits_within(cores, threads))
    }
}

impl Scheduler {
    /// The one that all of this process's work shares.
    pub fn global() -> &'static Self {
        static GLOBAL: LazyLock<Scheduler> = LazyLock::new(Scheduler::default);
        &GLOBAL
    }

    fn with_limits(limits: impl Fn(Lane) -> (usize, usize)) -> Self {
        Self(Arc::new(LANES.map(|lane| {
            let (all, background) = limits(lane);
            Slots { all: Arc::new(Semaphore::new(all)), background: Arc::new(Semaphore::new(background)) }
        })))
    }

    pub async fn slot(&self, priority: Priority, lane: Lane) -> Slot {
        self.0[lane as usize].take(priority).await
    }

    /// Runs work that a request waits for. Those who submit bound the queue.
    pub fn run(&self, lane: Lane, work: impl FnOnce() + Send + 'static) {
        self.run_as(Priority::Reader, lane, work);
    }

    pub fn run_as(&self, priority: Priority, lane: Lane, work: impl FnOnce() + Send + 'static) {
        // Going through a task would cost each request one more thread's wake-up.
        if let Some(slot) = self.0[lane as usize].try_take(priority) {
            slot.spawn(work);
            return;
        }
        let scheduler = self.clone();
        runtime::handle().spawn(async move { drop(scheduler.slot(priority, lane).await.spawn(work)) });
    }

    /// Maps `items` in order. Other threads of the lane join only once the calls turn out to wait, so a fast
    /// source pays nothing for them. The caller works too, so a full lane cannot hold it up.
    pub fn map<T: Sync, R: Send>(
        &self,
        lane: Lane,
        priority: Priority,
        items: &[T],
        call: impl Fn(&T) -> R + Sync,
    ) -> Vec<R> {
        const SLOW_CALL: Duration = Duration::from_micros(100);
        const MAX_HELPERS: usize = 63;
        let began = Instant::now();
        let mut results = Vec::with_capacity(items.len());
        while results.len() < items.len() && began.elapsed() <= SLOW_CALL * (results.len() as u32 + 2) {
            results.push(call(&items[results.len()]));
        }

        let next = AtomicUsize::new(results.len());
        let unordered = Mutex::new(Vec::new());
        let work = || {
            loop {
                let index = next.fetch_add(1, Relaxed);
                let Some(item) = items.get(index) else { return };
                let result = call(item);
                unordered.lock().push((index, result));
            }
        };
        let helpers = (items.len() - results.len()).saturating_sub(1).min(MAX_HELPERS);
        self.with_helpers(lane, priority, helpers, &work);

        let mut rest = unordered.into_inner();
        rest.sort_unstable_by_key(|(index, _)| *index);
        results.extend(rest.into_iter().map(|(_, result)| result));
        assert_eq!(results.len(), items.len(), "a call panicked");
        results
    }

    /// Runs `work` here and on up to `helpers` other threads, and returns once none of them is in it.
    fn with_helpers(&self, lane: Lane, priority: Priority, helpers: usize, work: &(dyn Fn() + Sync)) {
        struct Borrowed(Arc<RwLock<Option<&'static (dyn Fn() + Sync)>>>);
        impl Drop for Borrowed {
            fn drop(&mut self) {
                *self.0.write() = None;
            }
        }
        // SAFETY: helpers use it only under the read lock, and `Borrowed` takes it back before we return or unwind.
        let unbounded = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(work) };
        let borrowed = Borrowed(Arc::new(RwLock::new(Some(unbounded))));
        for _ in 0..helpers {
            let borrowed = borrowed.0.clone();
            self.run_as(priority, lane, move || {
                if let Some(Some(work)) = borrowed.try_read().as_deref() {
                    work();
                }
            });
        }
        work();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::fetch::testing::PATIENCE;

    /// Takes one slot in the lane, until what is returned is dropped.
    fn occupy(scheduler: &Scheduler, lane: Lane, priority: Priority) -> mpsc::Sender<()> {
        let (release, released) = mpsc::channel();
        let (start, started) = mpsc::channel();
        scheduler.run_as(priority, lane, move || _ = (start.send(()), released.recv()));
        started.recv_timeout(PATIENCE).unwrap();
        release
    }

    #[test]
    fn stalled_background_leaves_room_for_a_reader_and_a_stalled_lane_for_the_others() {
        let scheduler = Scheduler::with_limits(|_| (2, 1));
        let background = occupy(&scheduler, Lane::Source, Priority::ReadAhead);
        let (ran, has_run) = mpsc::channel();
        scheduler.run_as(Priority::ReadAhead, Lane::Source, move || _ = ran.send(()));
        let _reader = occupy(&scheduler, Lane::Source, Priority::Reader);
        let _other_lane = occupy(&scheduler, Lane::Disk, Priority::ReadAhead);
        assert!(has_run.try_recv().is_err());
        drop(background);
        has_run.recv_timeout(PATIENCE).unwrap();
    }

    #[test]
    fn every_lane_can_be_full_at_once_in_a_pool_of_any_size() {
        for threads in LANES.len()..3000 {
            let limits = LANES.map(|lane| lane.limits_within(64, threads));
            assert!(limits.iter().map(|(all, _)| all).sum::<usize>() <= threads);
            assert!(limits.iter().all(|(all, background)| (1..=*all).contains(background)));
        }
    }

    #[test]
    fn slow_calls_are_spread_over_threads_and_keep_their_order() {
        let items: Vec<u32> = (0..100).collect();
        let results = Scheduler::default().map(Lane::Source, Priority::Reader, &items, |item| {
            std::thread::sleep(Duration::from_millis(2));
            (*item, std::thread::current().id())
        });
        assert!(results.iter().map(|(item, _)| item).eq(&items));
        assert!(results.iter().any(|(_, id)| *id != std::thread::current().id()));
    }
}
