//! One job, from its first request until its first process ends or it falls idle.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nix::unistd::{Pid, getpgid};
use parking_lot::Mutex;

use super::follower::Follower;
use super::recording::Recording;
use super::replay::FoundFiles;
use super::steps::{Fingerprint, Step};
use crate::clock::{monotonic_ns, since};
use crate::source::User;

/// After this long without a new step, what a job has done so far is stored, for machines that start meanwhile.
const PAUSE: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_secs(10);
/// Waking the replay for each step would cost more than the step.
const STEPS_PER_WAKING: usize = 4;

pub struct StartUp {
    pub user: User,
    /// `None` if the job is in a PID namespace that we cannot see.
    first_thread: Option<Pid>,
    last_thread: AtomicU32,
    /// When it last took a new step, or once it is past its start, any step.
    last_active: AtomicU64,
    is_past_start: AtomicBool,
    progress: Mutex<Progress>,
    /// Held by whoever replays. `None` until the index has been read.
    pub replay: Mutex<Option<(Follower, FoundFiles)>>,
    /// Held by whoever stores. The hash of what it has stored.
    pub saved: Mutex<Option<[u8; 32]>>,
}

#[derive(Default)]
struct Progress {
    recording: Recording,
    is_replaying: bool,
    /// How many steps there were when a draft was last stored.
    drafted: usize,
    is_finished: bool,
}

impl StartUp {
    pub fn new(user: User, thread: u32) -> Self {
        Self {
            user,
            first_thread: (thread != 0).then(|| Pid::from_raw(thread as i32)),
            last_thread: thread.into(),
            last_active: monotonic_ns().into(),
            is_past_start: false.into(),
            progress: Mutex::default(),
            replay: Mutex::default(),
            saved: Mutex::default(),
        }
    }

    fn has_exited(&self) -> bool {
        self.first_thread.is_some_and(|thread| getpgid(Some(thread)).is_err())
    }

    pub fn has_ended(&self) -> bool {
        since(self.last_active.load(Relaxed)) > IDLE || self.has_exited()
    }

    /// Whether a request of this thread, from a process group of the job, is still the job's.
    pub fn goes_on_in(&self, thread: u32) -> bool {
        if !self.is_recording() {
            // The many threads of an epoch should share no write and make no system call here.
            if since(self.last_active.load(Relaxed)) > PAUSE {
                self.last_active.store(monotonic_ns(), Relaxed);
            }
            return true;
        }
        if self.last_thread.load(Relaxed) == thread {
            return true;
        }
        self.last_thread.store(thread, Relaxed);
        !self.has_exited()
    }

    pub fn is_starting(&self) -> bool {
        self.is_recording() && since(self.last_active.load(Relaxed)) < PAUSE && !self.has_exited()
    }

    pub fn is_recording(&self) -> bool {
        !self.is_past_start.load(Relaxed)
    }

    /// True if the caller is to start the replay.
    pub fn take_step(&self, step: Step) -> bool {
        let progress = &mut *self.progress.lock();
        if !progress.recording.add(step) {
            return false;
        }
        self.last_active.store(monotonic_ns(), Relaxed);
        self.is_past_start.fetch_or(progress.recording.is_full(), Relaxed);
        let is_due =
            progress.recording.may_be_start_up() && progress.recording.steps().len().is_multiple_of(STEPS_PER_WAKING);
        is_due && !std::mem::replace(&mut progress.is_replaying, true)
    }

    pub fn is_walk(&self) -> bool {
        self.progress.lock().recording.is_walk()
    }

    /// The steps after the first `taken`. If there are none, the replay must stop until it is started again.
    pub fn steps_to_follow(&self, taken: usize) -> Vec<Fingerprint> {
        let mut progress = self.progress.lock();
        let steps = progress.recording.fingerprints().get(taken..).unwrap_or_default().to_vec();
        progress.is_replaying = !steps.is_empty();
        steps
    }

    /// The steps so far, if they are worth storing now, and whether they are final.
    pub fn take_draft(&self, has_ended: bool) -> Option<(Vec<Step>, bool)> {
        let mut progress = self.progress.lock();
        let count = progress.recording.steps().len();
        let is_final = has_ended || progress.recording.is_full();
        let has_paused = count > progress.drafted && since(self.last_active.load(Relaxed)) > PAUSE;
        if progress.is_finished || !(is_final || has_paused) {
            return None;
        }
        progress.drafted = count;
        progress.is_finished = is_final;
        self.is_past_start.fetch_or(is_final, Relaxed);
        Some((progress.recording.steps().to_vec(), is_final))
    }
}
