//! One set of threads for all work that blocks, with a limit for each thing that it can wait for.
//!
//! Work is a chain of steps, each in a lane. A stalled backend fills only its own lane. Within a lane a waiting
//! reader goes before read-ahead and that before prefetch, and the last two leave room for the first.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};
use rustix::process::{Resource, getrlimit};

const IDLE_LIFETIME: Duration = Duration::from_secs(20);
const STACK_SIZE: usize = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Reader,
    ReadAhead,
    Prefetch,
}

/// What a step waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Data and listings of the source.
    Source,
    Disk,
    /// Apart from `Disk`, since a disk that takes no writes may still serve hits.
    DiskWrite,
    Remote,
    /// Apart from `Remote`, whose GETs may be waiting for other machines that wait for these PUTs.
    Upload,
    /// Another process's fetch, memory, or the steps of other lanes.
    Wait,
    /// Requests about names and attributes. They may wait for reads and writes to finish.
    Metadata,
    Write,
    FileLock,
    /// The kernel, to drop pages and names.
    Notify,
    /// Goes on with work whose call to the disk has hung. Steps of any other lane may be waiting for that.
    Rescue,
}

const LANES: [Lane; 11] = {
    use Lane::*;
    [Source, Disk, DiskWrite, Remote, Upload, Wait, Metadata, Write, FileLock, Notify, Rescue]
};

impl Lane {
    /// How many steps run at once: in all, and of those that no reader waits for.
    fn limits(self, cores: usize) -> (usize, usize) {
        let local = cores.clamp(4, 64);
        match self {
            Self::Source => (256, 192),
            Self::Disk => (4 * local, 2 * local),
            Self::DiskWrite => (local + 1, local),
            Self::Remote => (128, 96),
            Self::Upload => (96, 64),
            Self::Wait => (128, 64),
            Self::Metadata => (256.max(4 * cores), 64),
            Self::Write => (64.max(cores), 16),
            Self::FileLock => (4096, 16),
            Self::Notify => (4, 4),
            Self::Rescue => (256, 16),
        }
    }
}

/// One step, which returns the next.
pub struct Step {
    lane: Lane,
    ticket: Ticket,
    run: Box<dyn FnOnce() -> Option<Step> + Send>,
}

impl Step {
    pub fn new(lane: Lane, ticket: &Ticket, run: impl FnOnce() -> Option<Step> + Send + 'static) -> Self {
        Self { lane, ticket: ticket.clone(), run: Box::new(run) }
    }

    pub fn lane(&self) -> Lane {
        self.lane
    }

    /// Runs the step outside its lane, for a caller who has a thread to spare.
    pub fn run_here(self) -> Option<Step> {
        (self.run)()
    }
}

/// Set to have queued steps dropped instead of run, unless a reader has asked for them.
pub type Cancel = Arc<AtomicBool>;

/// What the steps of one piece of work share.
#[derive(Clone)]
pub struct Ticket(Arc<(AtomicU8, Option<Cancel>)>);

impl Ticket {
    pub fn new(priority: Priority) -> Self {
        Self(Arc::new((AtomicU8::new(priority as u8), None)))
    }

    pub fn cancellable(priority: Priority, cancel: &Cancel) -> Self {
        Self(Arc::new((AtomicU8::new(priority as u8), Some(cancel.clone()))))
    }

    pub fn priority(&self) -> Priority {
        [Priority::Reader, Priority::ReadAhead, Priority::Prefetch][usize::from(self.0.0.load(Relaxed))]
    }

    fn is_cancelled(&self) -> bool {
        self.priority() != Priority::Reader && self.0.1.as_ref().is_some_and(|cancel| cancel.load(Relaxed))
    }
}

#[derive(Clone)]
pub struct Scheduler(Arc<Shared>);

struct Shared {
    max_threads: usize,
    state: Mutex<State>,
    step_ended: Condvar,
}

struct State {
    lanes: [Queue; LANES.len()],
    threads: usize,
    /// The last to sleep is woken first: its stack is in the processor's cache, and the others get to end.
    sleeping: Vec<Arc<Condvar>>,
    /// Threads that have been woken or started, and have not looked at the queues yet.
    on_their_way: usize,
}

struct Queue {
    limits: (usize, usize),
    waiting: [VecDeque<Step>; 3],
    running: usize,
    running_in_background: usize,
}

impl Queue {
    fn runnable(&self) -> usize {
        let background = self.waiting[1].len() + self.waiting[2].len();
        let allowed = self.waiting[0].len() + background.min(self.limits.1.saturating_sub(self.running_in_background));
        allowed.min(self.limits.0.saturating_sub(self.running))
    }

    fn is_busy(&self) -> bool {
        self.running > 0 || self.waiting.iter().any(|steps| !steps.is_empty())
    }
}

impl State {
    fn push(&mut self, step: Step) {
        self.lanes[step.lane as usize].waiting[step.ticket.priority() as usize].push_back(step);
    }

    /// The most urgent step that its lane has room for, and whether it counts as background.
    fn pop(&mut self) -> Option<(Step, bool)> {
        (0..3).find_map(|class| {
            let lane = self.lanes.iter_mut().find(|lane| !lane.waiting[class].is_empty() && lane.runnable() > 0)?;
            lane.running += 1;
            lane.running_in_background += usize::from(class > 0);
            Some((lane.waiting[class].pop_front()?, class > 0))
        })
    }
}

impl Default for Scheduler {
    fn default() -> Self {
        // Stacks and blocks in flight count against these limits, and a failed allocation would abort.
        let memory = [Resource::Data, Resource::As].into_iter().filter_map(|limit| getrlimit(limit).current).min();
        let max_threads = memory.map_or(usize::MAX, |bytes| (bytes as usize / (16 * STACK_SIZE)).max(16));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self::with_limits(max_threads, |lane| lane.limits(cores))
    }
}

impl Scheduler {
    /// The one that all of this process's work shares.
    pub fn global() -> &'static Self {
        static GLOBAL: std::sync::LazyLock<Scheduler> = std::sync::LazyLock::new(Scheduler::default);
        &GLOBAL
    }

    pub fn with_limits(max_threads: usize, limits: impl Fn(Lane) -> (usize, usize)) -> Self {
        let queue = |lane| {
            // With few threads, no lane may take them all.
            let (all, background) = limits(lane);
            let limits = (all.min(max_threads / 4), background.min(max_threads / 8));
            Queue { limits, waiting: Default::default(), running: 0, running_in_background: 0 }
        };
        let state = Mutex::new(State { lanes: LANES.map(queue), threads: 0, sleeping: Vec::new(), on_their_way: 0 });
        Self(Arc::new(Shared { max_threads, state, step_ended: Condvar::new() }))
    }

    /// Runs work that a request waits for. Those who submit bound the queue.
    pub fn run(&self, lane: Lane, work: impl FnOnce() + Send + 'static) {
        self.run_as(Priority::Reader, lane, work);
    }

    pub fn run_as(&self, priority: Priority, lane: Lane, work: impl FnOnce() + Send + 'static) {
        self.submit(Step::new(lane, &Ticket::new(priority), || {
            work();
            None
        }));
    }

    pub fn submit(&self, step: Step) {
        let mut state = self.0.state.lock();
        state.push(step);
        self.call_for_help(&mut state);
    }

    /// A reader now waits for this work, whose queued step moves ahead of the background's.
    pub fn promote(&self, ticket: &Ticket) {
        let class = usize::from(ticket.0.0.swap(Priority::Reader as u8, Relaxed));
        if class == 0 {
            return;
        }
        let mut state = self.0.state.lock();
        let is_it = |step: &Step| Arc::ptr_eq(&step.ticket.0, &ticket.0);
        let mut queues = state.lanes.iter_mut().map(|lane| &mut lane.waiting[class]);
        if let Some(step) = queues.find_map(|steps| steps.remove(steps.iter().position(is_it)?)) {
            state.push(step);
            self.call_for_help(&mut state);
        }
    }

    /// Waits until these lanes have no step queued or running. False if the deadline came first.
    pub fn drain(&self, lanes: &[Lane], deadline: Instant) -> bool {
        let is_busy = |state: &mut State| lanes.iter().any(|lane| state.lanes[*lane as usize].is_busy());
        !self.0.step_ended.wait_while_until(&mut self.0.state.lock(), is_busy, deadline).timed_out()
    }

    /// Gets one more thread going, if a step could run and none is on its way to it. That one calls the next.
    fn call_for_help(&self, state: &mut MutexGuard<State>) {
        if state.lanes.iter().map(Queue::runnable).sum::<usize>() <= state.on_their_way {
            return;
        }
        if let Some(sleeper) = state.sleeping.pop() {
            sleeper.notify_one();
            state.on_their_way += 1;
        } else if state.threads < self.0.max_threads {
            state.threads += 1;
            state.on_their_way += 1;
            let (scheduler, thread) = (self.clone(), std::thread::Builder::new());
            let spawn = || thread.name("worker".into()).stack_size(STACK_SIZE).spawn(move || scheduler.work());
            if let Err(error) = MutexGuard::unlocked(state, spawn) {
                log::error!("cannot start a thread: {error}");
                state.threads -= 1;
                state.on_their_way -= 1;
                if state.threads == 0 {
                    // A request that is never answered would hang its caller.
                    self.run_queued(state);
                }
            }
        }
    }

    fn work(&self) {
        let (work_arrived, mut state) = (Arc::new(Condvar::new()), self.0.state.lock());
        state.on_their_way -= 1;
        loop {
            self.run_queued(&mut state);
            state.sleeping.push(work_arrived.clone());
            let has_timed_out = work_arrived.wait_for(&mut state, IDLE_LIFETIME).timed_out();
            // It may have been called between its timeout and getting the lock.
            let place =
                has_timed_out.then(|| state.sleeping.iter().position(|other| Arc::ptr_eq(other, &work_arrived)));
            let Some(place) = place.flatten() else {
                state.on_their_way -= 1;
                continue;
            };
            state.sleeping.remove(place);
            if state.lanes.iter().all(|lane| lane.runnable() == 0) {
                return state.threads -= 1;
            }
        }
    }

    /// A step's successor is queued as its thread becomes free, so a chain usually stays on one thread.
    fn run_queued(&self, state: &mut MutexGuard<State>) {
        while let Some((Step { lane, ticket, run }, is_background)) = state.pop() {
            if state.threads > 0 {
                self.call_for_help(state);
            }
            // A bug in one step must not take a thread out of the count for good.
            let run = AssertUnwindSafe(move || if ticket.is_cancelled() { None } else { run() });
            let next = MutexGuard::unlocked(state, || catch_unwind(run).ok().flatten());
            let queue = &mut state.lanes[lane as usize];
            queue.running -= 1;
            queue.running_in_background -= usize::from(is_background);
            if !queue.is_busy() {
                self.0.step_ended.notify_all();
            }
            next.into_iter().for_each(|step| state.push(step));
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
        let (began, mut results) = (Instant::now(), Vec::with_capacity(items.len()));
        while results.len() < items.len() && began.elapsed() <= SLOW_CALL * (results.len() as u32 + 2) {
            results.push(call(&items[results.len()]));
        }
        let (next, late) = (AtomicUsize::new(results.len()), Mutex::new(Vec::new()));
        let help = || {
            while let Some((index, item)) = Some(next.fetch_add(1, Relaxed)).and_then(|at| Some((at, items.get(at)?))) {
                let result = call(item);
                late.lock().push((index, result));
            }
        };
        let helpers = (items.len() - results.len()).saturating_sub(1).min(MAX_HELPERS);
        self.with_helpers(lane, priority, helpers, &help);
        let mut late = late.into_inner();
        late.sort_unstable_by_key(|(index, _)| *index);
        results.extend(late.into_iter().map(|(_, result)| result));
        assert_eq!(results.len(), items.len(), "a call panicked");
        results
    }

    /// Runs `work` here and on up to `helpers` other threads, and returns once none of them is in it.
    fn with_helpers(&self, lane: Lane, priority: Priority, helpers: usize, work: &(dyn Fn() + Sync)) {
        struct Lent(Arc<RwLock<Option<&'static (dyn Fn() + Sync)>>>);
        impl Drop for Lent {
            fn drop(&mut self) {
                *self.0.write() = None;
            }
        }
        // SAFETY: helpers use it only under the read lock, and `Lent` takes it back before we return or unwind.
        let lent = Lent(Arc::new(RwLock::new(Some(unsafe {
            std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(work)
        }))));
        for _ in 0..helpers {
            let lent = lent.0.clone();
            self.run_as(priority, lane, move || lent.try_read().iter().flat_map(|work| **work).for_each(|work| work()));
        }
        work();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    fn drained(scheduler: &Scheduler) {
        assert!(scheduler.drain(&LANES, Instant::now() + Duration::from_secs(30)));
    }

    /// Takes one place in the lane, until what is returned is dropped.
    fn occupy(scheduler: &Scheduler, lane: Lane, priority: Priority) -> mpsc::Sender<()> {
        let ((release, released), (start, started)) = (mpsc::channel(), mpsc::channel());
        scheduler.run_as(priority, lane, move || _ = (start.send(()), released.recv()));
        started.recv_timeout(Duration::from_secs(30)).unwrap();
        release
    }

    /// The order in which steps with these tickets run, in a lane of one, after `meanwhile`.
    fn order_of(tickets: &[Ticket], meanwhile: impl FnOnce(&Scheduler)) -> Vec<usize> {
        let (scheduler, (ran, order)) = (Scheduler::with_limits(usize::MAX, |_| (1, 1)), mpsc::channel());
        let occupied = occupy(&scheduler, Lane::Source, Priority::Reader);
        for (index, ticket) in tickets.iter().enumerate() {
            let ran = ran.clone();
            scheduler.submit(Step::new(Lane::Source, ticket, move || ran.send(index).ok().and(None)));
        }
        meanwhile(&scheduler);
        drop(occupied);
        drained(&scheduler);
        order.try_iter().collect()
    }

    #[test]
    fn reader_goes_before_read_ahead_and_that_before_prefetch() {
        let tickets = [Priority::Prefetch, Priority::ReadAhead, Priority::Reader].map(Ticket::new);
        assert_eq!(order_of(&tickets, |_| ()), [2, 1, 0]);
    }

    #[test]
    fn promoted_step_overtakes_and_survives_its_cancellation() {
        let cancel = Cancel::default();
        let cancellable = || Ticket::cancellable(Priority::Prefetch, &cancel);
        let tickets = [Ticket::new(Priority::ReadAhead), cancellable(), cancellable()];
        let order = order_of(&tickets, |scheduler| {
            scheduler.promote(&tickets[2]);
            cancel.store(true, Relaxed);
        });
        assert_eq!(order, [2, 0]);
    }

    #[test]
    fn stalled_background_leaves_room_for_a_reader_and_a_stalled_lane_for_the_others() {
        let scheduler = Scheduler::with_limits(usize::MAX, |_| (2, 1));
        let _background = occupy(&scheduler, Lane::Source, Priority::ReadAhead);
        let (ran, has_run) = mpsc::channel();
        scheduler.run_as(Priority::ReadAhead, Lane::Source, move || _ = ran.send(()));
        let _reader = occupy(&scheduler, Lane::Source, Priority::Reader);
        let _other_lane = occupy(&scheduler, Lane::Disk, Priority::Prefetch);
        assert!(has_run.try_recv().is_err());
    }

    #[test]
    fn blocked_steps_do_not_hold_up_later_ones_and_a_panic_loses_no_place() {
        let (scheduler, barrier) = (Scheduler::with_limits(usize::MAX, |_| (8, 8)), Arc::new(Barrier::new(8)));
        scheduler.run(Lane::Source, || std::panic::resume_unwind(Box::new(())));
        for _ in 0..8 {
            let barrier = barrier.clone();
            scheduler.run(Lane::Source, move || _ = barrier.wait());
        }
        drained(&scheduler);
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
