//! How much read-ahead a job has earned. Pure: the caller brings the time.

use std::time::{Duration, Instant};

use crate::cache::Key;

const FACTOR: u64 = 8;
/// A job with no more misses than this is not worth a guess.
const FREE_MISSES: usize = 32;
const LAPSES_AFTER: Duration = Duration::from_secs(1);
/// After this long, whoever reads next is another job.
const JOB_ENDS_AFTER: Duration = Duration::from_secs(5);
/// Credit that could not be spent is kept only up to this, or a job could save up for a flood.
const MOST: (u64, u64) = (4096, 1 << 30);

pub struct Credit {
    last_read: Instant,
    misses: usize,
    /// The first files that were missed, until they are too many to be chance.
    missed_files: Vec<Key>,
    files: u64,
    bytes: u64,
}

impl Credit {
    pub fn new(now: Instant) -> Self {
        Self { last_read: now, misses: 0, missed_files: Vec::new(), files: 0, bytes: 0 }
    }

    /// Whether the job had ended before a read that began then.
    pub fn has_ended(&self, read_began: Instant) -> bool {
        read_began.saturating_duration_since(self.last_read) > JOB_ENDS_AFTER
    }

    pub fn note_miss(&mut self, file: Key) {
        self.misses += 1;
        if !self.covers_other_files() && !self.missed_files.contains(&file) {
            self.missed_files.push(file);
        }
    }

    /// Whether the job is of the kind that reads many files. One that maps a model is not.
    pub fn covers_other_files(&self) -> bool {
        self.missed_files.len() > FREE_MISSES
    }

    /// For bytes that the job has read and this machine did not have before.
    pub fn earn(&mut self, now: Instant, bytes: u64, is_new_file: bool) {
        self.lapse(now);
        self.last_read = now;
        if self.misses > FREE_MISSES {
            self.bytes = (self.bytes + FACTOR * bytes).min(MOST.1);
            self.files = (self.files + FACTOR * u64::from(is_new_file && self.covers_other_files())).min(MOST.0);
        }
    }

    pub fn lapse(&mut self, now: Instant) {
        if now.saturating_duration_since(self.last_read) > LAPSES_AFTER {
            (self.files, self.bytes) = (0, 0);
        }
    }

    pub fn has(&self, files: u64, bytes: u64) -> bool {
        self.files >= files && self.bytes >= bytes
    }

    pub fn spend(&mut self, files: u64, bytes: u64) {
        (self.files, self.bytes) = (self.files.saturating_sub(files), self.bytes.saturating_sub(bytes));
    }

    pub fn refund(&mut self, files: u64, bytes: u64) {
        (self.files, self.bytes) = (self.files + files, self.bytes + bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_missing(files: impl Iterator<Item = u8>, now: Instant) -> Credit {
        let mut credit = Credit::new(now);
        for file in files {
            credit.note_miss(Key([file; 16]));
            credit.earn(now, 100, true);
        }
        credit
    }

    #[test]
    fn first_32_misses_earn_nothing_and_each_later_one_eight_times_itself() {
        let credit = |misses| after_missing(0..misses, Instant::now());
        assert_eq!([32, 35].map(credit).map(|credit| (credit.files, credit.bytes)), [(0, 0), (24, 2400)]);
    }

    #[test]
    fn misses_in_a_few_files_earn_no_other_file() {
        let credit = after_missing((0..100).map(|miss| miss % 4), Instant::now());
        assert!(credit.has(0, 68 * 800) && !credit.has(1, 0));
    }

    #[test]
    fn credit_lapses_a_second_after_the_job_stops() {
        let now = Instant::now();
        let mut credit = after_missing(0..40, now);
        credit.lapse(now + LAPSES_AFTER);
        assert!(credit.has(1, 1));
        credit.lapse(now + 2 * LAPSES_AFTER);
        assert!(!credit.has(0, 1) && !credit.has(1, 0));
        assert_eq!([2, 6].map(|seconds| credit.has_ended(now + Duration::from_secs(seconds))), [false, true]);
    }
}
