//! Follows the reads of each large file, to read ahead of sequential ones and to tell its passes apart.
//!
//! A file may have several streams, as when threads fault in parts of one mapping. The kernel sends
//! the reads of one stream slightly out of order, so a stream is a dense run, not an exact sequence.

use std::num::NonZeroUsize;
use std::ops::Range;

use lru::LruCache;
use parking_lot::Mutex;

use crate::cache::{BLOCK_SIZE, Key};
use crate::clock;
use crate::fetch::CachedFile;
use crate::sharded::Sharded;

const MAX_FILES_PER_SHARD: NonZeroUsize = NonZeroUsize::new(32).unwrap();
const MAX_STREAMS_PER_FILE: usize = 32;
/// How far from a stream's end a read may begin and still belong to it.
const SLACK: u64 = 2 * BLOCK_SIZE;
/// A page fault reads up to 1 MiB around itself, so a run must be longer to be more than chance.
const SEQUENTIAL_AFTER: u64 = 3 * BLOCK_SIZE;
/// A run from the start of a file is no chance.
const SEQUENTIAL_FROM_START_AFTER: u64 = BLOCK_SIZE / 2;
/// Past this, a window grows only while its reader catches up with it, and so follows bandwidth times latency.
const FIRST_MAX_WINDOW: u64 = 32 * BLOCK_SIZE;
/// A file with no more than this left is over too soon to count among the streams.
const SHORT: u64 = 4 * BLOCK_SIZE;
/// The streams that read in one such period share the staging memory.
const PERIOD_NS: u64 = 250_000_000;

pub struct Plan {
    /// When this pass over the file began, in wall-clock nanoseconds.
    pub pass: u64,
    /// Whether the reader is likely to want the whole of the blocks that it touches.
    pub is_sequential: bool,
    pub read_ahead: Range<u64>,
}

pub struct Streams {
    files: Sharded<LruCache<Key, Pass>>,
    census: Mutex<Census>,
    staging_capacity: u64,
}

/// How many streams have read ahead in this period and the one before.
#[derive(Default)]
struct Census {
    period: u64,
    streams: u64,
    before: u64,
}

#[derive(Default)]
struct Pass {
    began: u64,
    bytes: u64,
    has_read_start: bool,
    /// The most recently used last.
    streams: Vec<Stream>,
}

struct Stream {
    covered: Range<u64>,
    bytes: u64,
    /// The first block that has not been asked for.
    next_block: u64,
    max_window: u64,
    /// Its share of the staging memory, and the period for which that holds.
    share: (u64, u64),
}

impl Stream {
    fn is_sequential(&self) -> bool {
        let needed = if self.covered.start == 0 { SEQUENTIAL_FROM_START_AFTER } else { SEQUENTIAL_AFTER };
        self.bytes >= needed && self.bytes >= (self.covered.end - self.covered.start) / 4 * 3
    }
}

impl Streams {
    pub fn new(staging_capacity: u64) -> Self {
        Self {
            files: Sharded::new(|| LruCache::sparse(MAX_FILES_PER_SHARD)),
            census: Mutex::default(),
            staging_capacity,
        }
    }

    /// `is_fetching` says whether a block is still on its way.
    pub fn note_read(&self, file: &CachedFile, read: &Range<u64>, is_fetching: impl FnOnce(u64) -> bool) -> Plan {
        let now = clock::wall_ns();
        if file.blocks() <= 1 || read.is_empty() {
            return Plan { pass: now, is_sequential: true, read_ahead: 0..0 };
        }
        let must_wait = is_fetching((read.end - 1) / BLOCK_SIZE);
        let share = || (self.staging_capacity / 4 * 3 / self.census.lock().count_in(now)).saturating_sub(BLOCK_SIZE);
        let mut files = self.files.lock(&file.key);
        files.get_or_insert_mut(file.key, Pass::default).note_read(read.clone(), file.size, must_wait, now, share)
    }
}

impl Census {
    /// Counts one more stream in this period, and returns how many there seem to be.
    fn count_in(&mut self, now: u64) -> u64 {
        let period = now / PERIOD_NS;
        if period != self.period {
            *self = Self { period, streams: 0, before: if period == self.period + 1 { self.streams } else { 0 } };
        }
        self.streams += 1;
        self.streams.max(self.before)
    }
}

impl Pass {
    fn note_read(
        &mut self,
        read: Range<u64>,
        file_size: u64,
        must_wait: bool,
        now: u64,
        share: impl FnOnce() -> u64,
    ) -> Plan {
        if self.began == 0 || self.bytes >= file_size || (read.start == 0 && self.has_read_start) {
            *self = Self { began: now, ..Self::default() };
        }
        self.bytes += read.end - read.start;
        self.has_read_start |= read.start == 0;

        let continued = self.streams.iter().rposition(|stream| stream.covered.end.abs_diff(read.start) <= SLACK);
        let mut stream = match continued {
            Some(index) => self.streams.remove(index),
            None => Stream {
                covered: read.clone(),
                bytes: 0,
                next_block: 0,
                max_window: FIRST_MAX_WINDOW,
                share: (SHORT, 0),
            },
        };
        stream.covered = stream.covered.start.min(read.start)..stream.covered.end.max(read.end);
        stream.bytes += read.end - read.start;

        let mut read_ahead = 0..0;
        if stream.is_sequential() {
            if stream.share.1 != now / PERIOD_NS + 1 && stream.covered.end + SHORT < file_size {
                stream.share = (share(), now / PERIOD_NS + 1);
            }
            if must_wait && 4 * stream.bytes > stream.max_window {
                stream.max_window += read.end - read.start;
            }
            let window = (4 * stream.bytes).min(stream.max_window).min(stream.share.0);
            let until = (stream.covered.end + window).min(file_size).div_ceil(BLOCK_SIZE);
            read_ahead = stream.next_block.max(stream.covered.end.div_ceil(BLOCK_SIZE))..until;
            stream.next_block = stream.next_block.max(until);
        }
        if self.streams.len() == MAX_STREAMS_PER_FILE {
            self.streams.remove(0);
        }
        let is_sequential =
            stream.is_sequential() || (stream.covered.start == 0 && stream.bytes >= stream.covered.end / 2);
        self.streams.push(stream);
        Plan { pass: self.began, is_sequential, read_ahead }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::prelude::*;

    use super::*;

    const SIZE: u64 = 256 * BLOCK_SIZE;

    fn blocks_read_ahead(reads: impl IntoIterator<Item = u64>, length: u64) -> BTreeSet<u64> {
        let mut pass = Pass::default();
        reads
            .into_iter()
            .flat_map(|offset| pass.note_read(offset..offset + length, SIZE, false, 1, || SIZE).read_ahead)
            .collect()
    }

    #[test]
    fn interleaved_streams_are_each_read_ahead_of() {
        let starts = [0, 64, 128, 192];
        let reads = (0..32).flat_map(|step| starts.map(|start| start * BLOCK_SIZE + step * (128 << 10)));
        let ahead = blocks_read_ahead(reads, 128 << 10);
        assert!(starts.iter().all(|start| ahead.contains(&(start + 10))), "{ahead:?}");
    }

    #[test]
    fn random_reads_are_left_alone() {
        let mut random = StdRng::seed_from_u64(1);
        let reads = (0..5000).map(|_| random.random_range(1..SIZE / 4096) * 4096);
        assert_eq!(blocks_read_ahead(reads, 4096), BTreeSet::new());
    }

    #[test]
    fn window_grows_past_its_first_limit_only_for_a_reader_who_waits_and_within_its_share() {
        let window = |must_wait, share| {
            let mut pass = Pass::default();
            let read =
                |index| pass.note_read(index * BLOCK_SIZE..(index + 1) * BLOCK_SIZE, SIZE, must_wait, 1, || share);
            (0..64).map(read).map(|plan| plan.read_ahead.end).max().unwrap() - 64
        };
        assert_eq!([window(false, SIZE), window(true, SIZE), window(true, 40 * BLOCK_SIZE)], [32, 88, 40]);
    }

    #[test]
    fn reading_a_file_through_is_one_pass() {
        let mut pass = Pass::default();
        let mut read =
            |index: u64, now| pass.note_read(index * BLOCK_SIZE..(index + 1) * BLOCK_SIZE, SIZE, false, now, || 0).pass;
        assert!((0..256).all(|index| read(index, 1 + index) == 1));
        assert_eq!(read(0, 1000), 1000);
    }
}
