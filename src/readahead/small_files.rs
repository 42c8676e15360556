//! A file of one block is fetched and stored whole, whatever is read of it. That is a guess like any other, which a job
//! that reads only headers must not pay for without end.

use std::ops::Range;

use crate::fetch::budget::Budget;
use crate::fetch::tuning::{FILE_STARTS, NEGLIGIBLE_REST};
use crate::fetch::{CachedFile, Fetcher};

pub struct SmallFiles(Budget);

impl Default for SmallFiles {
    fn default() -> Self {
        Self(Budget::new(FILE_STARTS))
    }
}

impl SmallFiles {
    /// If not, the read takes its own bytes from the source, and nothing is stored.
    pub fn may_fetch_whole(&self, file: &CachedFile, read: &Range<u64>, fetcher: &Fetcher) -> bool {
        let length = read.end.saturating_sub(read.start);
        self.0.note_read(length);
        let is_much_of_it = file.size - length <= NEGLIGIBLE_REST.max(length * FILE_STARTS.factor);
        is_much_of_it || self.0.has(file.size) || fetcher.is_known_whole(file.key, file.size)
    }

    /// The source has sent this much for a read.
    pub fn note_miss(&self, bytes: u64) {
        if bytes > NEGLIGIBLE_REST {
            self.0.spend(bytes);
        }
    }
}
