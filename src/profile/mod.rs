//! Start-up profiles. An import is thousands of dependent calls, so it is bound by latency even when every byte is
//! cached. A mount records which names, listings and bytes a job's start used, stores that, and replays it in parallel
//! ahead of a later job that takes the same steps.
//!
//! A profile is only a hint. It holds no attributes and no data, and a replay asks what the job itself would ask.

mod follower;
pub mod index;
mod job;
mod reads;
mod recording;
mod replay;
pub mod steps;
mod store;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::unistd::{Pid, getpgid};
use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use follower::Follower;
use job::StartUp;
use replay::FoundFiles;
pub use replay::Replayer;
use steps::{Action, Step};
use store::{Draft, Store};

use crate::cache::{BLOCK_SIZE, Namespace};
use crate::fetch::Fetcher;
use crate::fetch::background::Background;
use crate::fetch::scheduler::Lane;
use crate::readahead::{ReadAhead, ReadAheadMode};
use crate::source::User;

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(500);
/// Beyond this, a process group is neither recorded nor replayed for.
const MAX_GROUPS: usize = 256;

/// Who sent a request.
#[derive(Clone, Copy)]
pub struct Requester {
    pub uid: u32,
    pub gid: u32,
    /// 0 if it cannot be seen.
    pub thread: u32,
}

/// A uid, and the id of one of that user's process groups.
type ProcessGroup = (u32, Option<Pid>);

/// None of the methods named `note_…` waits.
pub struct Profiles {
    is_on: bool,
    /// Otherwise every call to the source is the daemon's own.
    acts_as_users: bool,
    store: Store,
    replayer: Box<dyn Replayer>,
    read_ahead: Arc<ReadAhead>,
    jobs: RwLock<FxHashMap<ProcessGroup, Arc<StartUp>>>,
    replays: Background,
    saves: Background,
}

impl Profiles {
    pub fn new(
        fetcher: &Arc<Fetcher>,
        read_ahead: &Arc<ReadAhead>,
        namespace: &Namespace,
        acts_as_users: bool,
        replayer: Box<dyn Replayer>,
    ) -> std::io::Result<Arc<Self>> {
        let store = Store::new(fetcher.clone(), namespace.clone());
        let is_on = store.has_tier() && read_ahead.mode() == ReadAheadMode::Auto;
        let profiles = Arc::new(Self {
            is_on,
            acts_as_users,
            store,
            replayer,
            read_ahead: read_ahead.clone(),
            jobs: RwLock::default(),
            replays: Background::new(&fetcher.scheduler, Lane::Wait),
            saves: Background::new(&fetcher.scheduler, Lane::Wait),
        });
        if is_on {
            let weak = Arc::downgrade(&profiles);
            std::thread::Builder::new().name("profiles".into()).spawn(move || {
                while weak.upgrade().inspect(|profiles| profiles.save_and_forget(StartUp::has_ended)).is_some() {
                    std::thread::sleep(HOUSEKEEPING_INTERVAL);
                }
            })?;
        }
        Ok(profiles)
    }

    pub fn note_lookup(self: &Arc<Self>, requester: Requester, path: impl FnOnce() -> Option<Arc<Path>>) {
        if let Some(job) = self.job_of(requester).filter(|job| job.is_recording())
            && let Some(path) = path()
        {
            self.note(&job, Step { path, action: Action::LookUp });
        }
    }

    /// True if the job's lookups in the directory should be seen too, and so not be answered by the listing.
    pub fn note_listing(self: &Arc<Self>, requester: Requester, path: &Arc<Path>) -> bool {
        let Some(job) = self.job_of(requester).filter(|job| job.is_recording()) else { return false };
        self.note(&job, Step { path: path.clone(), action: Action::List });
        !job.is_walk()
    }

    /// An open is a read of nothing.
    pub fn note_read(
        self: &Arc<Self>,
        requester: Requester,
        range: Range<u64>,
        path: impl FnOnce() -> Option<Arc<Path>>,
    ) {
        let Some(job) = self.job_of(requester).filter(|job| job.is_recording()) else { return };
        let Some(path) = path() else { return };
        let mut start = range.start;
        loop {
            let end = range.end.min(start.saturating_add(BLOCK_SIZE - start % BLOCK_SIZE));
            self.note(&job, Step { path: path.clone(), action: Action::read(start..end) });
            if end == range.end {
                return;
            }
            start = end;
        }
    }

    fn note(self: &Arc<Self>, job: &Arc<StartUp>, step: Step) {
        if job.take_step(step) {
            let (this, job) = (self.clone(), job.clone());
            self.replays.run(move || this.replay(&job));
        }
    }

    fn job_of(self: &Arc<Self>, requester: Requester) -> Option<Arc<StartUp>> {
        if !self.is_on {
            return None;
        }
        let Requester { uid, gid, thread } = requester;
        // The kernel names no thread for one that it hides from us, and then all such are one group.
        // Not rustix's call, which panics on the 0 that stands for a group outside our PID namespace.
        let key = (uid, getpgid(Some(Pid::from_raw(thread as i32))).ok());
        let known = self.jobs.read().get(&key).cloned();
        match known {
            Some(job) if job.goes_on_in(thread) => return Some(job),
            Some(_) => self.save_and_forget(StartUp::has_ended),
            None if self.jobs.read().len() >= MAX_GROUPS => return None,
            None => {}
        }
        let user = if self.acts_as_users { User::of(uid, gid, thread) } else { User::default() };
        let mut jobs = self.jobs.write();
        // Ranks that start together are in groups of their own, but the kernel asks us only for whichever comes first.
        let starting = jobs.iter().find(|((owner, _), job)| *owner == uid && job.is_starting());
        let job = starting.map_or_else(|| Arc::new(StartUp::new(user, thread)), |(_, job)| job.clone());
        Some(jobs.entry(key).or_insert(job).clone())
    }

    fn replay(&self, job: &StartUp) {
        let mut state = job.replay.lock();
        let start = || (Follower::new(&self.store.index(), self.replayer.max_lead()), FoundFiles::default());
        let (follower, files) = state.get_or_insert_with(start);
        // Without candidates it is never stopped, and so never started again.
        while follower.has_candidates() {
            let steps = job.steps_to_follow(follower.steps_taken());
            if steps.is_empty() {
                return;
            }
            let due = follower.follow(&steps, |summary| self.store.profile(summary));
            replay::replay(&*self.replayer, &self.read_ahead, &job.user, &due, files);
        }
    }

    /// Stores what is due, and forgets the jobs that have ended.
    fn save_and_forget(self: &Arc<Self>, has_ended: impl Fn(&StartUp) -> bool) {
        let jobs: Vec<_> = self.jobs.read().values().cloned().collect();
        for job in jobs {
            let has_ended = has_ended(&job);
            if let Some((steps, is_final)) = job.take_draft(has_ended) {
                let (this, job) = (self.clone(), job.clone());
                self.saves.run(move || this.save(&job, &steps, is_final));
            }
            if has_ended {
                self.jobs.write().retain(|_, other| !Arc::ptr_eq(other, &job));
            }
        }
    }

    fn save(&self, job: &StartUp, recorded: &[Step], is_final: bool) {
        let Some(steps) = recording::start_up_of(recorded) else { return };
        let mut saved = job.saved.lock();
        *saved = self.store.save(&Draft { steps: &steps, is_final, replaces: *saved }).or(*saved);
    }

    /// For a worker that is ending. Stores every job's profile. False if time ran out.
    pub fn drain(self: &Arc<Self>, deadline: Instant) -> bool {
        self.save_and_forget(|_| true);
        self.saves.drain(deadline)
    }
}
