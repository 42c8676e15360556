//! What every call passes through. A waiting call is a closure in a queue, so thousands cost no thread.

use std::collections::{HashMap, VecDeque};
use std::io;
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
    pub clock_lead: Duration,
    pub faults: Vec<(Call, PathBuf, Fault)>,
    pub hung: Vec<Job>,
    pub calls: HashMap<(Call, PathBuf), u64>,
    pub bytes_read: HashMap<PathBuf, u64>,
    pub peak_concurrency: usize,
    delayed: VecDeque<(Instant, Job)>,
    is_stopped: bool,
}

impl Gate {
    pub fn start(delay: Duration) -> Arc<Self> {
        let gate = Arc::new(Self::default());
        gate.state.lock().delay = delay;
        let timer = gate.clone();
        std::thread::spawn(move || timer.run_delayed());
        gate
    }

    pub fn pass(&self, call: Call, path: &Path, job: impl FnOnce(io::Result<()>) + Send + 'static) {
        let mut state = self.state.lock();
        *state.calls.entry((call, path.to_owned())).or_default() += 1;
        let fault = state.faults.iter().find(|(kind, below, _)| *kind == call && path.starts_with(below));
        match fault.map(|(_, _, fault)| *fault) {
            Some(Fault::Hang) => state.hung.push(Box::new(job)),
            Some(Fault::Errno(errno)) => {
                MutexGuard::unlocked(&mut state, || job(Err(io::Error::from_raw_os_error(errno))))
            }
            None if state.delay.is_zero() => MutexGuard::unlocked(&mut state, || job(Ok(()))),
            None => {
                let due = Instant::now() + state.delay;
                state.delayed.push_back((due, Box::new(job)));
                state.peak_concurrency = state.peak_concurrency.max(state.delayed.len());
                if state.delayed.len() == 1 {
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
            if let Some((_, job)) = state.delayed.pop_front_if(|(due, _)| *due <= Instant::now()) {
                MutexGuard::unlocked(&mut state, || job(Ok(())));
            } else if let Some(&(due, _)) = state.delayed.front() {
                self.changed.wait_until(&mut state, due);
            } else {
                self.changed.wait(&mut state);
            }
        }
    }
}
