//! The cache disk as a backend: every call has one deadline, and one that misses it feeds the disk's breaker.
//!
//! A reader's call runs on the reader's own thread while threads are to spare, since handing a hit to another thread
//! would cost as much as the hit. If that call hangs, the fetch goes on without it.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::flights::Urgency;
use super::pipeline::Fetch;
use super::scheduler::{Lane, Scheduler};
use super::tuning::DISK_DEADLINE;
use crate::cache::disk::Disk;
use crate::cache::store::Lookup;
use crate::runtime;

/// How many of the threads that read requests may wait for the disk at once.
static SPARE_THREADS: AtomicUsize = AtomicUsize::new(4);
const MAX_SPARE_THREADS: usize = 192;

/// A quarter of them never wait for the disk.
pub fn set_request_threads(threads: usize) {
    SPARE_THREADS.store((threads - threads.div_ceil(4)).min(MAX_SPARE_THREADS), Relaxed);
}

/// Makes the call on a thread of `lane`. `None` if the disk hangs.
pub(super) async fn call<T: Send + 'static>(
    disk: &Arc<Disk>,
    scheduler: &Scheduler,
    urgency: Urgency<'_>,
    lane: Lane,
    call: impl FnOnce(&Disk) -> T + Send + 'static,
) -> Option<T> {
    if disk.is_hung() {
        return None;
    }
    let began = Arc::new(OnceLock::new());
    let (called, call_began) = (disk.clone(), began.clone());
    let mut result = pin!(urgency.call(scheduler, lane, move || {
        call_began.get_or_init(Instant::now);
        call(&called)
    }));
    if let Ok(result) = timeout(DISK_DEADLINE, &mut result).await {
        return result;
    }
    // A long queue is no fault of the disk's, so only the call itself can count against it.
    let time_left = DISK_DEADLINE.saturating_sub(began.get()?.elapsed());
    timeout(time_left, result).await.inspect_err(|_| disk.timed_out()).ok()?
}

#[derive(Default)]
enum InlineThread {
    #[default]
    Spare,
    Reading(Arc<Fetch>, Instant),
    /// Its fetch has gone on without it.
    Hung,
}

/// The calls that run on readers' own threads.
pub(super) struct InlineReads(Box<[Mutex<InlineThread>]>);

pub(super) enum Inline {
    Answered(Lookup),
    NoThreadToSpare,
    /// The call outlasted its deadline, and the fetch is in other hands.
    TooLate,
}

impl InlineReads {
    pub fn new(disk: Arc<Disk>) -> Arc<Self> {
        let reads = Arc::new(Self((0..MAX_SPARE_THREADS).map(|_| Mutex::default()).collect()));
        let watched = Arc::downgrade(&reads);
        runtime::handle().spawn(async move {
            loop {
                sleep(DISK_DEADLINE / 10).await;
                let Some(reads) = watched.upgrade() else { return };
                for fetch in reads.take_overdue() {
                    disk.timed_out();
                    fetch.spawn(Some(Lookup::Miss(None)));
                }
            }
        });
        reads
    }

    pub fn read(&self, fetch: &Arc<Fetch>, get: impl FnOnce() -> Lookup) -> Inline {
        let Some(thread) = self.take_spare(fetch) else { return Inline::NoThreadToSpare };
        let lookup = get();
        let before = std::mem::take(&mut *thread.lock());
        if matches!(before, InlineThread::Hung) { Inline::TooLate } else { Inline::Answered(lookup) }
    }

    fn take_spare(&self, fetch: &Arc<Fetch>) -> Option<&Mutex<InlineThread>> {
        let threads = &self.0[..SPARE_THREADS.load(Relaxed)];
        // Each processor begins elsewhere, so that they seldom meet.
        let (before, after) = threads.split_at(rustix::thread::sched_getcpu() % threads.len().max(1));
        for thread in after.iter().chain(before) {
            if let Some(mut state) = thread.try_lock()
                && matches!(*state, InlineThread::Spare)
            {
                *state = InlineThread::Reading(fetch.clone(), Instant::now());
                return Some(thread);
            }
        }
        None
    }

    fn take_overdue(&self) -> Vec<Arc<Fetch>> {
        let mut overdue = Vec::new();
        for thread in &self.0 {
            let mut state = thread.lock();
            if let InlineThread::Reading(fetch, began) = &*state
                && began.elapsed() > DISK_DEADLINE
            {
                overdue.push(fetch.clone());
                *state = InlineThread::Hung;
            }
        }
        overdue
    }
}
