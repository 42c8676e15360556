//! Tells a reader that has paused from one that the page cache serves. An immutable mount hears of neither.
//!
//! `mincore` answers only a file's owner. So when the list stands still, we read a byte of each hinted file in turn. A read
//! that the daemon hears of is a miss. If few are, the kernel has the files, and their hints are of no use.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::lookahead::{Backlog, HintList};

const FIRST_PATIENCE: Duration = Duration::from_secs(1);
/// Each probe of a paused job's list uses up one hint, so they become rare quickly.
const BACKOFF: u32 = 4;
/// The kernel drops a page now and then, also of a file that the reader has just had from it.
const HITS_PER_MISS: usize = 4;

pub struct PageCacheProbe {
    /// The latest paths, as many as are unsent or in the daemon's list.
    outstanding: VecDeque<PathBuf>,
    last_progress: Instant,
    patience: Duration,
}

impl PageCacheProbe {
    pub fn new() -> Self {
        Self { outstanding: VecDeque::new(), last_progress: Instant::now(), patience: FIRST_PATIENCE }
    }

    pub fn note_hint(&mut self, path: PathBuf) {
        self.outstanding.push_back(path);
    }

    /// Withdraws the hints that the daemon holds, if they stand still and the kernel has most of their files.
    pub fn pass_cached_files(&mut self, hints: &mut HintList, backlog: Backlog) {
        if self.forget_passed(hints, backlog) {
            self.last_progress = Instant::now();
            self.patience = FIRST_PATIENCE;
        }
        let waits_for_reader = backlog.not_fetched > 0 && backlog.not_read > 0;
        if !waits_for_reader || self.last_progress.elapsed() < self.patience {
            return;
        }
        if self.kernel_has_most(hints, backlog) {
            hints.withdraw();
            // It is likely to have the next ones too.
            self.patience = Duration::ZERO;
        } else {
            self.patience = self.patience.saturating_mul(BACKOFF).max(FIRST_PATIENCE);
        }
        // What we have done to the list is no progress of the reader's.
        if let Ok(backlog) = hints.poll() {
            self.forget_passed(hints, backlog);
        }
        self.last_progress = Instant::now();
    }

    /// True if any hint has left the daemon's list.
    fn forget_passed(&mut self, hints: &HintList, backlog: Backlog) -> bool {
        let passed = self.outstanding.len().saturating_sub(backlog.total() + hints.unsent());
        self.outstanding.drain(..passed);
        passed > 0
    }

    fn kernel_has_most(&self, hints: &HintList, backlog: Backlog) -> bool {
        let mut in_list = backlog.total();
        let mut hits = 0;
        let mut misses = 0;
        for path in self.outstanding.iter().take(backlog.total()) {
            let was_read = hints.read_middle_byte(path).is_ok();
            let Ok(now) = hints.poll() else { return false };
            if now.total() != in_list {
                in_list = now.total();
                misses += 1;
            } else if was_read {
                hits += 1;
            }
            if misses * HITS_PER_MISS > hits {
                return false;
            }
        }
        hits > 0
    }
}
