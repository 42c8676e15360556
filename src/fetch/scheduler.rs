//! The threads for calls that block, with a limit for each thing that a call can wait for.
//!
//! A stalled backend fills only its own lane. Within a lane, calls that a reader waits for go first, and the others
//! leave room for them. Tokio's own pool wakes a cold thread for every call, which costs a small file a third of its speed.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};
use tokio::sync::oneshot;

use super::lane::LANES;
pub use super::lane::Lane;
use crate::limits;

const IDLE_LIFETIME: Duration = Duration::from_secs(20);
const STACK_SIZE: usize = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Reader,
    Background,
}

type Work = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub struct Scheduler(Arc<Mutex<State>>);

struct State {
    lanes: [LaneQueue; LANES.len()],
    threads: usize,
    max_threads: usize,
    /// The last to sleep is woken first: its stack is in the processor's cache, and the others get to end.
    sleeping: Vec<Arc<Condvar>>,
    /// Threads that have been woken or started, and have not looked at the queues yet.
    on_their_way: usize,
}

#[derive(Default)]
struct LaneQueue {
    limit: usize,
    background_limit: usize,
    /// By priority.
    waiting: [VecDeque<Work>; 2],
    running: usize,
    running_in_background: usize,
}

impl LaneQueue {
    /// How many of the waiting calls could start now.
    fn runnable(&self) -> usize {
        let [for_readers, background] = self.waiting.each_ref().map(VecDeque::len);
        let allowed = for_readers + background.min(self.background_limit - self.running_in_background);
        allowed.min(self.limit - self.running)
    }
}

impl State {
    fn runnable(&self) -> usize {
        self.lanes.iter().map(LaneQueue::runnable).sum()
    }

    /// The most urgent call that its lane has room for, with that lane's index.
    fn start_next(&mut self) -> Option<(Work, usize, Priority)> {
        for priority in [Priority::Reader, Priority::Background] {
            for (index, lane) in self.lanes.iter_mut().enumerate() {
                if lane.runnable() > 0
                    && let Some(work) = lane.waiting[priority as usize].pop_front()
                {
                    lane.running += 1;
                    lane.running_in_background += usize::from(priority == Priority::Background);
                    return Some((work, index, priority));
                }
            }
        }
        None
    }
}

/// A call that a task waits for. Dropping it withdraws a call that has not begun.
pub struct Call<T> {
    scheduler: Scheduler,
    lane: Lane,
    work: Arc<Mutex<Option<Work>>>,
    result: oneshot::Receiver<T>,
}

impl<T> Call<T> {
    /// Puts it in its lane. A call that is queued again, for a reader who has come meanwhile, still runs once.
    pub fn queue(&self, priority: Priority) {
        let shared = self.work.clone();
        self.scheduler.run_as(priority, self.lane, move || {
            let work = shared.lock().take();
            if let Some(work) = work {
                work();
            }
        });
    }

    pub fn has_begun(&self) -> bool {
        self.work.lock().is_none()
    }

    pub async fn result(&mut self) -> Option<T> {
        (&mut self.result).await.ok()
    }
}

impl<T> Drop for Call<T> {
    fn drop(&mut self) {
        self.work.lock().take();
    }
}

impl Default for Scheduler {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // Stacks and blocks in flight count against `ulimit -d` and `-v`, and a failed allocation would abort.
        let memory = limits::address_space_limit();
        let fit_memory = memory.map_or(usize::MAX, |bytes| (bytes as usize / (16 * STACK_SIZE)).max(16));
        let threads = fit_memory.min(limits::max_threads() / 2);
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
        let lanes = LANES.map(|lane| {
            let (limit, background_limit) = limits(lane);
            LaneQueue { limit, background_limit, ..LaneQueue::default() }
        });
        let max_threads = lanes.iter().map(|lane| lane.limit).sum();
        Self(Arc::new(Mutex::new(State { lanes, threads: 0, max_threads, sleeping: Vec::new(), on_their_way: 0 })))
    }

    /// Runs work that a request waits for. Those who submit bound the queue.
    pub fn run(&self, lane: Lane, work: impl FnOnce() + Send + 'static) {
        self.run_as(Priority::Reader, lane, work);
    }

    pub fn run_as(&self, priority: Priority, lane: Lane, work: impl FnOnce() + Send + 'static) {
        let work = Box::new(work);
        let mut state = self.0.lock();
        state.lanes[lane as usize].waiting[priority as usize].push_back(work);
        self.call_for_help(&mut state);
    }

    /// The same for a task that wants the result.
    pub fn call<T: Send + 'static>(
        &self,
        priority: Priority,
        lane: Lane,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Call<T> {
        let (sender, result) = oneshot::channel();
        let work: Work = Box::new(move || drop(sender.send(call())));
        let call = Call { scheduler: self.clone(), lane, work: Arc::new(Mutex::new(Some(work))), result };
        call.queue(priority);
        call
    }

    /// Gets one more thread going, if a call could run and no thread is on its way. That one calls the next, so
    /// that quick calls are done by a few threads, and only those that wait bring in many.
    fn call_for_help(&self, state: &mut MutexGuard<State>) {
        if state.on_their_way > 0 || state.runnable() == 0 {
            return;
        }
        if let Some(sleeper) = state.sleeping.pop() {
            sleeper.notify_one();
            state.on_their_way += 1;
            return;
        }
        if state.threads == state.max_threads {
            return;
        }
        state.threads += 1;
        state.on_their_way += 1;
        let scheduler = self.clone();
        let thread = std::thread::Builder::new().name("worker".into()).stack_size(STACK_SIZE);
        if let Err(error) = MutexGuard::unlocked(state, || thread.spawn(move || scheduler.work())) {
            log::error!("cannot start a thread: {error}");
            state.threads -= 1;
            state.on_their_way -= 1;
            // A request that is never answered would hang its caller.
            if let Some(sleeper) = state.sleeping.pop() {
                sleeper.notify_one();
                state.on_their_way += 1;
            } else if state.threads == 0 {
                self.run_queued(state);
            }
        }
    }

    fn work(&self) {
        let work_arrived = Arc::new(Condvar::new());
        let mut state = self.0.lock();
        loop {
            state.on_their_way -= 1;
            self.run_queued(&mut state);
            state.sleeping.push(work_arrived.clone());
            // It may have been called between its timeout and getting the lock.
            if work_arrived.wait_for(&mut state, IDLE_LIFETIME).timed_out()
                && let Some(place) = state.sleeping.iter().position(|other| Arc::ptr_eq(other, &work_arrived))
            {
                state.sleeping.remove(place);
                state.threads -= 1;
                return;
            }
        }
    }

    fn run_queued(&self, state: &mut MutexGuard<State>) {
        while let Some((work, lane, priority)) = state.start_next() {
            if state.threads > 0 {
                self.call_for_help(state);
            }
            MutexGuard::unlocked(state, work);
            state.lanes[lane].running -= 1;
            state.lanes[lane].running_in_background -= usize::from(priority == Priority::Background);
        }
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
        let background = occupy(&scheduler, Lane::Source, Priority::Background);
        let (ran, has_run) = mpsc::channel();
        scheduler.run_as(Priority::Background, Lane::Source, move || _ = ran.send(()));
        let _reader = occupy(&scheduler, Lane::Source, Priority::Reader);
        let _other_lane = occupy(&scheduler, Lane::Disk, Priority::Background);
        assert!(has_run.try_recv().is_err());
        drop(background);
        has_run.recv_timeout(PATIENCE).unwrap();
    }

    #[test]
    fn call_that_a_reader_comes_for_passes_the_background_and_runs_once_and_a_dropped_one_never() {
        let scheduler = Scheduler::with_limits(|_| (2, 1));
        let background = occupy(&scheduler, Lane::Source, Priority::Background);
        let (ran, has_run) = mpsc::channel();
        let [dropped, wanted, last] = ["dropped", "wanted", "last"].map(|name| {
            let ran = ran.clone();
            scheduler.call(Priority::Background, Lane::Source, move || ran.send(name))
        });
        drop(dropped);
        wanted.queue(Priority::Reader);
        assert_eq!((has_run.recv_timeout(PATIENCE), last.has_begun()), (Ok("wanted"), false));
        drop(background);
        assert_eq!(has_run.recv_timeout(PATIENCE), Ok("last"));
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
