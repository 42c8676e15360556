//! Notices a call that the disk does not answer, so that later calls stay away from it.
//!
//! A call only bumps a counter of its own thread. Another thread, which never touches the disk, looks for a counter
//! that stands still. It counts its looks rather than time, so a process that was stopped wakes to no false alarm.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{io, thread};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};
use parking_lot::{Mutex, MutexGuard};
use thread_local::ThreadLocal;

const LOOK_INTERVAL: Duration = Duration::from_millis(125);
const LOOKS_PER_SECOND: u64 = 8;
/// A sound disk under heavy load stalls for a second or two.
const PATIENCE_SECONDS: u64 = 3;
const HELPER_IDLE_LIFETIME: Duration = Duration::from_secs(10);

type Job = Box<dyn FnOnce() + Send>;

pub struct Watchdog {
    threads: ThreadLocal<Activity>,
    is_hung: AtomicBool,
    /// Holds nothing, so a send succeeds only if a helper is idle.
    helpers: (Sender<Job>, Receiver<Job>),
}

#[derive(Default)]
#[repr(align(128))]
struct Activity {
    /// Odd during a call.
    steps: AtomicU64,
    extra_seconds: AtomicU64,
    /// These two are the watching thread's.
    steps_seen: AtomicU64,
    looks_unchanged: AtomicU64,
}

/// A call in flight on this thread. One inside another is a part of it.
pub struct Call<'a> {
    outermost: Option<&'a Activity>,
    stays_on_thread: PhantomData<*const ()>,
}

impl Default for Watchdog {
    /// It reports no hang until it is started.
    fn default() -> Self {
        Self { threads: ThreadLocal::new(), is_hung: AtomicBool::new(false), helpers: bounded(0) }
    }
}

impl Watchdog {
    /// `on_change` hears when a hang begins and ends.
    pub fn start(self: &Arc<Self>, on_change: impl Fn(bool) + Send + 'static) -> io::Result<()> {
        let weak = Arc::downgrade(self);
        thread::Builder::new().name("disk watchdog".into()).spawn(move || {
            while let Some(change) = weak.upgrade().map(|watchdog| watchdog.look()) {
                change.into_iter().for_each(&on_change);
                thread::sleep(LOOK_INTERVAL);
            }
        })?;
        Ok(())
    }

    /// Whether the disk hangs, if that has changed.
    fn look(&self) -> Option<bool> {
        let is_hung = self.threads.iter().filter(|activity| activity.look()).count() > 0;
        (self.is_hung.swap(is_hung, Relaxed) != is_hung).then_some(is_hung)
    }

    pub fn is_hung(&self) -> bool {
        self.is_hung.load(Relaxed)
    }

    /// `None` while the disk hangs.
    pub fn enter(&self) -> Option<Call<'_>> {
        if self.is_hung() {
            return None;
        }
        let outermost = Some(self.threads.get_or_default()).filter(|activity| !activity.is_in_call());
        outermost.inspect(|activity| activity.step(1));
        Some(Call { outermost, stays_on_thread: PhantomData })
    }

    /// Tells that this thread's call is long, but not stuck.
    pub fn note_progress(&self) {
        self.threads.get_or_default().step(2);
    }

    /// Lets this thread's next step take that much longer.
    pub fn allow_extra(&self, seconds: u64) {
        self.threads.get_or_default().extra_seconds.store(seconds, Relaxed);
    }

    /// Waits for a lock that is held across I/O, unless the disk hangs.
    pub fn lock<'a, T>(&self, mutex: &'a Mutex<T>) -> Option<MutexGuard<'a, T>> {
        mutex.try_lock().or_else(|| self.wait(Duration::MAX, |pause| mutex.try_lock_for(pause)))
    }

    /// Repeats `attempt`, which may block for the time that it is given, unless the disk hangs. Waiting is no hang.
    pub fn wait<T>(&self, patience: Duration, mut attempt: impl FnMut(Duration) -> Option<T>) -> Option<T> {
        let began = Instant::now();
        while !self.is_hung() && began.elapsed() < patience {
            let outcome = attempt(LOOK_INTERVAL);
            self.note_progress();
            if outcome.is_some() {
                return outcome;
            }
        }
        None
    }

    /// Makes a call on another thread, and leaves that behind if the disk hangs.
    pub fn run<T: Send + 'static>(self: &Arc<Self>, call: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        if self.is_hung() {
            return None;
        }
        let (watchdog, (reply, answer)) = (self.clone(), bounded(1));
        let job = move || {
            if let Some(_call) = watchdog.enter() {
                // Nobody listens after a hang.
                let _ = reply.send(call());
            }
        };
        if let Err(unsent) = self.helpers.0.try_send(Box::new(job)) {
            let (first, more) = (unsent.into_inner(), self.helpers.1.clone());
            let help = move || {
                first();
                while let Ok(job) = more.recv_timeout(HELPER_IDLE_LIFETIME) {
                    job();
                }
            };
            thread::Builder::new().name("disk helper".into()).stack_size(512 << 10).spawn(help).ok()?;
        }
        self.wait(Duration::MAX, |pause| match answer.recv_timeout(pause) {
            Err(RecvTimeoutError::Timeout) => None,
            answered => Some(answered.ok()),
        })?
    }
}

impl Activity {
    fn is_in_call(&self) -> bool {
        self.steps.load(Relaxed) % 2 == 1
    }

    fn step(&self, count: u64) {
        self.steps.store(self.steps.load(Relaxed) + count, Relaxed);
        self.extra_seconds.store(0, Relaxed);
    }

    /// Whether the thread has been in one step of a call for too long.
    fn look(&self) -> bool {
        let steps = self.steps.load(Relaxed);
        let is_still = self.steps_seen.swap(steps, Relaxed) == steps && steps % 2 == 1;
        let looks = if is_still { self.looks_unchanged.load(Relaxed) + 1 } else { 0 };
        self.looks_unchanged.store(looks, Relaxed);
        looks >= LOOKS_PER_SECOND * (PATIENCE_SECONDS + self.extra_seconds.load(Relaxed))
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.outermost.inspect(|activity| activity.step(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hangs_within(watchdog: &Watchdog, seconds: u64) -> bool {
        (0..=seconds * LOOKS_PER_SECOND).any(|_| watchdog.look() == Some(true))
    }

    #[test]
    fn only_a_call_that_stands_still_is_a_hang_and_its_end_ends_that() {
        let watchdog = Watchdog::default();
        drop(watchdog.enter());
        assert!(!hangs_within(&watchdog, 5));
        let call = watchdog.enter();
        drop(watchdog.enter());
        for _ in 0..5 * LOOKS_PER_SECOND {
            watchdog.note_progress();
            assert_eq!(watchdog.look(), None);
        }
        watchdog.allow_extra(2);
        assert!(!hangs_within(&watchdog, PATIENCE_SECONDS + 1));
        watchdog.note_progress();
        assert!(hangs_within(&watchdog, PATIENCE_SECONDS) && watchdog.enter().is_none());
        drop(call);
        assert_eq!(watchdog.look(), Some(false));
        assert!(watchdog.enter().is_some());
    }

    #[test]
    fn caller_leaves_a_hung_call_and_the_lock_that_it_holds() {
        let (watchdog, mutex) = (Arc::new(Watchdog::default()), Arc::new(Mutex::new(())));
        watchdog.start(drop).unwrap();
        assert_eq!(watchdog.run(|| 7), Some(7));
        let ((_release, released), held) = (bounded::<()>(0), mutex.clone());
        let hang = move || {
            let _held = held.lock();
            released.recv()
        };
        assert!(watchdog.run(hang).is_none() && watchdog.lock(&mutex).is_none());
    }
}
