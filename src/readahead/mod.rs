//! The producers: what to fetch before it is asked for. They only queue wants with [`Fetcher`], and no read ever
//! depends on them. Those that may be wrong spend a budget that the job's reads fill. `fetch/tuning.rs` has the numbers.
//!
//! | Producer | Knows |
//! |---|---|
//! | `hints/` | the order in which the job will read |
//! | [`ReadAhead::replay`] | what the last job of this kind read |
//! | `small_files.rs` | that a small file will be read whole |
//! | `streams.rs` | the next bytes of a file |
//! | `models.rs`, `sampling.rs` | that all of a large file will be read, in no order |
//! | `guesses.rs` | that an epoch will read every file |
//! | `prefetch/` | that it is all to be stored |

pub mod directories;
mod frontier;
mod guess_budget;
mod guesses;
pub mod hints;
mod large_files;
mod models;
pub mod prefetch;
mod rate;
mod requester;
mod rotation;
mod sampling;
mod small_files;
mod streams;
#[cfg(test)]
mod tests;

use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use frontier::{Folder, Siblings};
use guesses::Guesses;
use hints::Hints;
use large_files::{LargeFiles, Learned};
use prefetch::walk::Trees;
pub use prefetch::{PrefetchHandle, Progress};
use requester::Requester;
use small_files::SmallFiles;

use crate::cache::BLOCK_SIZE;
use crate::cache::store::Admission;
use crate::clock::wall_ns;
use crate::fetch::{CachedFile, Feedback, FetchError, Fetcher, Producer, Served};
use crate::runtime;
use crate::source::User;
use crate::stats::Tier;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ReadAheadMode {
    /// Ahead of sequential readers, models whole, and up to 8 times what a job has read from a slow source
    Auto,
    /// The same, but never a file that nobody has read from or hinted
    Sequential,
    /// Only what is asked for or hinted
    Off,
}

type Done = Box<dyn FnOnce(Result<Served, FetchError>) + Send>;

pub struct ReadAhead {
    mode: ReadAheadMode,
    requester: Arc<Requester>,
    pub hints: Arc<Hints>,
    large_files: LargeFiles,
    small_files: SmallFiles,
    guesses: Arc<Guesses>,
}

impl ReadAhead {
    pub fn new(mode: ReadAheadMode, rate: Option<NonZeroU64>, fetcher: Arc<Fetcher>) -> Arc<Self> {
        let requester = Requester::new(fetcher, rate);
        let hints = Hints::new(requester.clone());
        Arc::new(Self {
            mode,
            large_files: LargeFiles::new(mode, requester.clone()),
            small_files: SmallFiles::default(),
            guesses: Guesses::new(requester.clone(), hints.clone()),
            hints,
            requester,
        })
    }

    pub fn mode(&self) -> ReadAheadMode {
        self.mode
    }

    /// Lets read-ahead guess a file's neighbours.
    pub fn attach(&self, siblings: Box<dyn Siblings>) {
        if self.mode == ReadAheadMode::Auto {
            self.guesses.attach(siblings);
        }
    }

    /// Lets read-ahead find files by name: those that are hinted, and a model's other shards.
    pub fn attach_trees(&self, trees: Box<dyn Trees>) {
        self.requester.attach(trees);
    }

    /// Reads for `user`, and starts what that read calls for. Never waits for the source or the network.
    pub fn read(self: &Arc<Self>, file: Arc<CachedFile>, user: &User, offset: u64, length: u64, done: Done) {
        let range = offset..offset.saturating_add(length).min(file.size);
        let is_large = file.blocks() > 1 && !range.is_empty();
        self.hints.note_read(&file.path, &range);
        let fetcher = &self.requester.fetcher;
        if !is_large && !range.is_empty() && !self.small_files.may_fetch_whole(&file, &range, fetcher) {
            return fetcher.read_uncached(&file, range, Box::new(|served, _| done(served)));
        }
        // Before the read, which then joins the fetch of its whole block instead of fetching a part.
        let admission = match is_large {
            true => self.large_files.before_read(&file, &range),
            false => Admission::Policy { pass: wall_ns() },
        };

        let (read_ahead, user, read) = (self.clone(), user.clone(), file.clone());
        let then = move |served: Result<Served, FetchError>, feedback: Feedback| {
            // Before the answer, or the next read could find a stream that still stops at the disk.
            if let Ok(Served { parts, tier }) = &served {
                let is_from_source = *tier == Tier::Source;
                if is_large {
                    let begins_model = offset == 0 && parts.first().is_some_and(|bytes| models::is_model_header(bytes));
                    read_ahead.large_files.after_read(&read, &user, Learned { feedback, is_from_source, begins_model });
                } else if is_from_source {
                    read_ahead.small_files.note_miss(feedback.missed);
                }
            }
            done(served);
            read_ahead.guesses.note_read(&read, &user, feedback);
        };
        fetcher.read(&file, range, admission, Box::new(then));
    }

    /// Queues the ranges of one block that a start-up profile names, and returns at once.
    pub fn replay(&self, file: Arc<CachedFile>, mut ranges: Vec<Range<u64>>) {
        let requester = self.requester.clone();
        let place = requester.place(Producer::Profile);
        // A small file has no parts.
        ranges.dedup_by_key(|range| file.address(range.start / BLOCK_SIZE).part(range));
        runtime::handle().spawn(async move {
            // In turn, since the remote may answer the first with the whole block.
            for range in ranges {
                requester.want_range(&file, range, place, None).await;
            }
        });
    }

    /// Drops what is queued, for a worker that is ending.
    pub fn stop(&self) {
        self.requester.set_stopped(true);
    }

    pub fn resume(&self) {
        self.requester.set_stopped(false);
    }
}
