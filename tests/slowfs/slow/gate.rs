//! What every call passes through. A waiting call is a closure in a queue, so thousands cost no thread.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Call, Fault};

/// Answers a call: with the injected error, or by doing it.
type Job = Box<dyn FnOnce(io::Result<()>) + Send>;

#[derive(Default)]
pub struct Gate {
    pub state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub struct State {
    pub delay: Duration,
    /// In bytes a second.
    pub bandwidth: Option<NonZeroU64>,
    pub clock_lead: Duration,
    pub inode_offset: u64,
    pub faults: Vec<(Call, PathBuf, Fault)>,
    pub hung: Vec<Job>,
    pub calls: HashMap<(Call, PathBuf), u64>,
    pub bytes_read: HashMap<PathBuf, u64>,
    pub peak_concurrency: usize,
    /// By when each is due, and then by arrival.
    delayed: BTreeMap<(Instant, u64), Job>,
    arrivals: u64,
    link_busy_until: Option<Instant>,
    is_stopped: bool,
}

impl State {
    /// Queues `bytes` for the link, and tells how long it is until the last of them has crossed.
    fn transfer(&mut self, bytes: u64, now: Instant) -> Duration {
        let Some(bandwidth) = self.bandwidth.filter(|_| bytes > 0) else { return Duration::ZERO };
        let start = self.link_busy_until.map_or(now, |until| until.max(now));
        *self.link_busy_until.insert(start + Duration::from_secs_f64(bytes as f64 / bandwidth.get() as f64)) - now
    }
}

impl Gate {
    pub fn start(delay: Duration) -> Arc<Self> {
        let gate = Arc::new(Self::default());
        gate.state.lock().delay = delay;
        let timer = gate.clone();
        std::thread::spawn(move || timer.run_delayed());
        gate
    }

    pub fn pass(&self, call: Call, path: &Path, bytes: u64, job: impl FnOnce(io::Result<()>) + Send + 'static) {
        let mut state = self.state.lock();
        *state.calls.entry((call, path.to_owned())).or_default() += 1;
        let fault = state.faults.iter().find(|(kind, below, _)| *kind == call && path.starts_with(below));
        match fault.map(|(_, _, fault)| *fault) {
            Some(Fault::Hang) => state.hung.push(Box::new(job)),
            Some(Fault::Errno(errno)) => {
                MutexGuard::unlocked(&mut state, || job(Err(io::Error::from_raw_os_error(errno))))
            }
            None => {
                let now = Instant::now();
                let wait = state.transfer(bytes, now) + state.delay;
                if wait.is_zero() {
                    return MutexGuard::unlocked(&mut state, || job(Ok(())));
                }
                state.arrivals += 1;
                let place = (now + wait, state.arrivals);
                state.delayed.insert(place, Box::new(job));
                state.peak_concurrency = state.peak_concurrency.max(state.delayed.len());
                if state.delayed.keys().next() == Some(&place) {
                    self.changed.notify_one();
                }
            }
        }
    }

    pub fn heal(&self) {
        let mut state = self.state.lock();
        state.faults.clear();
        let hung = std::mem::take(&mut state.hung);
        drop(state);
        hung.into_iter().for_each(|job| job(Ok(())));
    }

    pub fn stop(&self) {
        self.heal();
        self.state.lock().is_stopped = true;
        self.changed.notify_one();
    }

    fn run_delayed(&self) {
        let mut state = self.state.lock();
        while !state.is_stopped {
            if let Some(first) = state.delayed.first_entry().filter(|first| first.key().0 <= Instant::now()) {
                let job = first.remove();
                MutexGuard::unlocked(&mut state, || job(Ok(())));
            } else if let Some(&(due, _)) = state.delayed.keys().next() {
                self.changed.wait_until(&mut state, due);
            } else {
                self.changed.wait(&mut state);
            }
        }
    }
}
