//! What to fetch before it is asked for. It only submits to [`Fetcher`], and no read ever depends on it.
//!
//! A sequential reader gets a window ahead of it. All else is earned: what a job reads from beyond this machine buys
//! up to 8 times as much, which is spent nearest first, into free room, and only as fast as the source has time for.

mod credit;
pub mod directories;
mod earned;
mod frontier;
pub mod prefetch;
mod rate;
mod streams;
#[cfg(test)]
mod tests;
mod throttle;

use std::num::NonZeroU64;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use earned::Earned;
pub use frontier::{Folder, Siblings};
pub use prefetch::{PrefetchHandle, Progress};
use rate::Rate;
use streams::Streams;

use crate::cache::memory::Purpose;
use crate::cache::store::Admission;
use crate::fetch::scheduler::{Priority, Ticket};
use crate::fetch::{Access, CachedFile, Feedback, FetchError, Fetcher, Goal, Served};
use crate::source::User;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ReadAheadMode {
    /// Ahead of sequential readers, and up to 8 times what a job has read from a slow source
    Auto,
    /// The same, but never a file that nobody has read from
    Sequential,
    /// Only what is asked for
    Off,
}

type Done = Box<dyn FnOnce(Result<Served, FetchError>) + Send>;

pub struct ReadAhead {
    mode: ReadAheadMode,
    fetcher: Arc<Fetcher>,
    streams: Streams,
    earned: Arc<Earned>,
    rate: Arc<Rate>,
}

impl ReadAhead {
    pub fn new(mode: ReadAheadMode, rate: Option<NonZeroU64>, fetcher: Arc<Fetcher>) -> Arc<Self> {
        let (streams, rate) = (Streams::new(fetcher.tiers.memory.staging_capacity() as u64), Arc::new(Rate::new(rate)));
        Arc::new(Self { mode, streams, earned: Earned::new(fetcher.clone(), rate.clone()), fetcher, rate })
    }

    pub fn mode(&self) -> ReadAheadMode {
        self.mode
    }

    /// Lets read-ahead go on from a file to its neighbours.
    pub fn attach(&self, siblings: Box<dyn Siblings>) {
        if self.mode == ReadAheadMode::Auto {
            self.earned.attach(siblings);
        }
    }

    /// Reads for `user`, and starts what that read calls for. Never waits for the source or the network.
    pub fn read(&self, file: Arc<CachedFile>, user: &User, offset: u64, length: u64, done: Done) {
        let range = offset..offset.saturating_add(length).min(file.size);
        let plan = self.streams.note_read(&file, &range, |index| self.fetcher.is_fetching(&file.address(index)));
        let access = Access { admission: Admission::Policy { pass: plan.pass }, is_sequential: plan.is_sequential };
        if self.mode == ReadAheadMode::Off {
            return self.fetcher.read(&file, range, access, Box::new(|served, _| done(served)));
        }
        // Begun first: another thread could read one of these blocks whole meanwhile, and we would fetch it again.
        let begin = |index| {
            let memory = self.fetcher.tiers.memory.reserve(Purpose::Fill, file.address(index).length(), None)?;
            let ticket = Ticket::new(Priority::ReadAhead);
            self.fetcher.begin((&file, index), (Goal::Stream, access.admission), (ticket, memory), drop)
        };
        let ahead: Vec<_> = plan.read_ahead.filter_map(begin).collect();
        let (earned, user, read) = (self.earned.clone(), user.clone(), file.clone());
        let then = move |served, feedback: Feedback| {
            done(served);
            if feedback.new_bytes > 0 {
                earned.note_read(&user, &read, offset, access.is_sequential, feedback);
            }
        };
        self.fetcher.read(&file, range, access, Box::new(then));
        ahead.into_iter().for_each(|step| self.fetcher.scheduler.submit(step));
    }

    /// Drops what is queued, for a worker that is ending.
    pub fn stop(&self) {
        self.earned.set_stopped(true);
    }

    pub fn resume(&self) {
        self.earned.set_stopped(false);
    }
}
