//! Follows the reads of each large file, to read ahead of sequential ones and to tell its passes apart.
//!
//! A file may have several streams, as when threads fault in parts of one mapping. The kernel sends
//! the reads of one stream slightly out of order, so a stream is a dense run, not an exact sequence.

use std::num::NonZeroUsize;
use std::ops::Range;

use lru::LruCache;
use parking_lot::Mutex;

use super::CachedFile;
use crate::cache::{BLOCK_SIZE, Key};
use crate::clock;

const MAX_FILES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const MAX_STREAMS_PER_FILE: usize = 32;
/// How far from a stream's end a read may begin and still belong to it.
const SLACK: u64 = 2 * BLOCK_SIZE;
/// A page fault reads up to 1 MiB around itself, so a run must be longer to be more than chance.
const SEQUENTIAL_AFTER: u64 = 3 * BLOCK_SIZE;
/// A run from the start of a file is no chance.
const SEQUENTIAL_FROM_START_AFTER: u64 = BLOCK_SIZE / 2;
const MAX_WINDOW: u64 = 32 * BLOCK_SIZE;
/// A stream that has not read for this long no longer takes a share of the staging memory.
const ACTIVE_NS: u64 = 1_000_000_000;

pub struct Plan {
    /// When this pass over the file began, in wall-clock nanoseconds.
    pub pass: u64,
    pub read_ahead: Range<u64>,
}

pub struct Streams {
    files: Mutex<LruCache<Key, Pass>>,
    staging_capacity: u64,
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
    last_read: u64,
}

impl Stream {
    fn is_sequential(&self) -> bool {
        let needed = if self.covered.start == 0 { SEQUENTIAL_FROM_START_AFTER } else { SEQUENTIAL_AFTER };
        self.bytes >= needed && self.bytes >= (self.covered.end - self.covered.start) / 4 * 3
    }
}

impl Streams {
    pub fn new(staging_capacity: u64) -> Self {
        Self { files: Mutex::new(LruCache::new(MAX_FILES)), staging_capacity }
    }

    pub fn note_read(&self, file: &CachedFile, offset: u64, end: u64) -> Plan {
        let now = clock::wall_ns();
        if file.blocks() <= 1 || offset >= end {
            return Plan { pass: now, read_ahead: 0..0 };
        }
        let mut files = self.files.lock();
        let is_active = |stream: &&Stream| now.abs_diff(stream.last_read) < ACTIVE_NS;
        let active = files.iter().take(64).flat_map(|(_, pass)| &pass.streams).filter(is_active);
        let sharers = active.filter(|stream| stream.is_sequential()).count().max(1) as u64;
        let most = (self.staging_capacity / 4 * 3 / sharers).saturating_sub(BLOCK_SIZE).min(MAX_WINDOW);
        files.get_or_insert_mut(file.key, Pass::default).note_read(offset..end, file.version.size, most, now)
    }
}

impl Pass {
    fn note_read(&mut self, read: Range<u64>, file_size: u64, max_window: u64, now: u64) -> Plan {
        if self.began == 0 || self.bytes >= file_size || (read.start == 0 && self.has_read_start) {
            *self = Self { began: now, ..Self::default() };
        }
        self.bytes += read.end - read.start;
        self.has_read_start |= read.start == 0;

        let continued = self.streams.iter().rposition(|stream| stream.covered.end.abs_diff(read.start) <= SLACK);
        let mut stream = match continued {
            Some(index) => self.streams.remove(index),
            None => Stream { covered: read.clone(), bytes: 0, next_block: 0, last_read: now },
        };
        stream.covered = stream.covered.start.min(read.start)..stream.covered.end.max(read.end);
        stream.bytes += read.end - read.start;
        stream.last_read = now;

        let mut read_ahead = 0..0;
        if stream.is_sequential() {
            let until = (stream.covered.end + (4 * stream.bytes).min(max_window)).min(file_size).div_ceil(BLOCK_SIZE);
            read_ahead = stream.next_block.max(stream.covered.end.div_ceil(BLOCK_SIZE))..until;
            stream.next_block = stream.next_block.max(until);
        }
        if self.streams.len() == MAX_STREAMS_PER_FILE {
            self.streams.remove(0);
        }
        self.streams.push(stream);
        Plan { pass: self.began, read_ahead }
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
            .flat_map(|offset| pass.note_read(offset..offset + length, SIZE, MAX_WINDOW, 1).read_ahead)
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
    fn reading_a_file_through_is_one_pass() {
        let mut pass = Pass::default();
        let mut read =
            |index: u64, now| pass.note_read(index * BLOCK_SIZE..(index + 1) * BLOCK_SIZE, SIZE, 0, now).pass;
        assert!((0..256).all(|index| read(index, 1 + index) == 1));
        assert_eq!(read(0, 1000), 1000);
    }
}
