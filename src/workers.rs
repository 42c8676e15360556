//! Threads for work that blocks: a pool that grows on demand, and a parallel map.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

const IDLE_LIFETIME: Duration = Duration::from_secs(20);

type Job = Box<dyn FnOnce() + Send>;

/// Runs jobs in order on up to `max_threads` threads. Those who submit bound the queue.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    name: &'static str,
    max_threads: usize,
    state: Mutex<State>,
    work_arrived: Condvar,
    all_done: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Job>,
    threads: usize,
    running: usize,
}

impl Pool {
    pub fn new(name: &'static str, max_threads: usize) -> Self {
        let (work_arrived, all_done) = (Condvar::new(), Condvar::new());
        Self(Arc::new(Shared { name, max_threads, state: Mutex::default(), work_arrived, all_done }))
    }

    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        let mut state = self.0.state.lock();
        state.queue.push_back(Box::new(job));
        let grow = state.running + state.queue.len() > state.threads && state.threads < self.0.max_threads;
        state.threads += usize::from(grow);
        drop(state);
        if !grow {
            self.0.work_arrived.notify_one();
            return;
        }
        let shared = self.0.clone();
        if let Err(error) = thread::Builder::new().name(self.0.name.into()).spawn(move || shared.work()) {
            log::error!("cannot start a {} thread: {error}", self.0.name);
            if self.0.state.lock().threads == 1 {
                // No worker exists, and a request that is never answered would hang its caller.
                self.0.run_queued(&mut self.0.state.lock());
            }
            self.0.state.lock().threads -= 1;
        }
    }

    /// How many jobs wait for a thread.
    pub fn backlog(&self) -> usize {
        self.0.state.lock().queue.len()
    }

    /// Waits until no job is queued or running. False if the deadline came first.
    pub fn drain(&self, deadline: Instant) -> bool {
        let busy = |state: &mut State| state.running + state.queue.len() > 0;
        !self.0.all_done.wait_while_until(&mut self.0.state.lock(), busy, deadline).timed_out()
    }
}

impl Shared {
    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            self.run_queued(&mut state);
            if self.work_arrived.wait_for(&mut state, IDLE_LIFETIME).timed_out() && state.queue.is_empty() {
                state.threads -= 1;
                return;
            }
        }
    }

    fn run_queued(&self, state: &mut parking_lot::MutexGuard<State>) {
        while let Some(job) = state.queue.pop_front() {
            state.running += 1;
            // A bug in one job must not take a thread out of the count for good.
            let _ = parking_lot::MutexGuard::unlocked(state, || catch_unwind(AssertUnwindSafe(job)));
            state.running -= 1;
        }
        if state.running == 0 {
            self.all_done.notify_all();
        }
    }
}

/// Maps `items` in order. Helper threads join only once the calls turn out to wait, so a fast source
/// pays nothing for them.
pub fn map_blocking<T: Sync, R: Send>(items: &[T], call: impl Fn(&T) -> R + Sync) -> Vec<R> {
    const SLOW_CALL: Duration = Duration::from_micros(100);
    const MAX_HELPERS: usize = 63;
    static HELPERS_LEFT: AtomicUsize = AtomicUsize::new(256);

    let began = Instant::now();
    let mut results = Vec::with_capacity(items.len());
    while results.len() < items.len() && began.elapsed() <= SLOW_CALL * (results.len() as u32 + 2) {
        results.push(call(&items[results.len()]));
    }
    // A thread costs as much as a fast call, so past the first few each gets several items.
    let waiting = (items.len() - results.len()).saturating_sub(1);
    let mut wanted = waiting.min(16 + waiting / 8).min(MAX_HELPERS);

    let (next, late) = (AtomicUsize::new(results.len()), Mutex::new(Vec::new()));
    let call_next = || {
        let index = next.fetch_add(1, Relaxed);
        let result = items.get(index).map(&call);
        result.map(|result| late.lock().push((index, result))).is_some()
    };
    let help = || {
        while call_next() {}
        HELPERS_LEFT.fetch_add(1, Relaxed);
    };
    thread::scope(|scope| {
        // Before each item, since the helpers that other maps hold now will soon be free.
        loop {
            while wanted > 0 && HELPERS_LEFT.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
                wanted -= 1;
                if thread::Builder::new().name("stat".into()).spawn_scoped(scope, help).is_err() {
                    HELPERS_LEFT.fetch_add(1, Relaxed);
                }
            }
            if !call_next() {
                break;
            }
            wanted = wanted.min(items.len().saturating_sub(next.load(Relaxed)));
        }
    });
    let mut late = late.into_inner();
    late.sort_unstable_by_key(|(index, _)| *index);
    results.extend(late.into_iter().map(|(_, result)| result));
    results
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn blocked_jobs_do_not_hold_up_later_ones() {
        let (pool, barrier) = (Pool::new("test", 8), Arc::new(Barrier::new(8)));
        for _ in 0..8 {
            let barrier = barrier.clone();
            pool.run(move || _ = barrier.wait());
        }
        assert!(pool.drain(Instant::now() + Duration::from_secs(30)));
    }

    #[test]
    fn slow_calls_are_spread_over_threads_and_keep_their_order() {
        let items: Vec<u32> = (0..100).collect();
        let results = map_blocking(&items, |item| {
            thread::sleep(Duration::from_millis(2));
            (*item, thread::current().id())
        });
        assert!(results.iter().map(|(item, _)| item).eq(&items));
        assert!(results.iter().any(|(_, id)| *id != thread::current().id()));
    }
}
