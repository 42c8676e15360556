//! Finds the sequential readers of one file, and says which blocks to fetch ahead of each. Pure.
//!
//! A file may have several streams, as when threads fault in parts of one mapping. The kernel sends
//! the reads of one stream slightly out of order, so a stream is a dense run, not an exact sequence.

use std::ops::Range;

use crate::cache::BLOCK_SIZE;
use crate::fetch::budget::Budget;
use crate::fetch::tuning::{SEQUENTIAL_AFTER, SEQUENTIAL_FROM_START_AFTER, STREAM, STREAM_SLACK};

const MAX_STREAMS: usize = 32;

/// The most recently used last.
#[derive(Default)]
pub struct Streams(Vec<Stream>);

pub struct Stream {
    covered: Range<u64>,
    bytes_read: u64,
    /// The first block that has not been asked for.
    next_block: u64,
    budget: Budget,
    /// How far ahead memory lets it be, and the period for which that was worked out.
    pub depth: Option<(u64, u64)>,
}

impl Streams {
    /// The stream that the read continues or begins.
    pub fn note_read(&mut self, read: &Range<u64>) -> &mut Stream {
        let is_near = |stream: &Stream| stream.covered.end.abs_diff(read.start) <= STREAM_SLACK;
        let mut stream = match self.0.iter().rposition(is_near) {
            Some(index) => self.0.remove(index),
            None => {
                Stream { covered: read.clone(), bytes_read: 0, next_block: 0, budget: Budget::new(STREAM), depth: None }
            }
        };
        let length = read.end - read.start;
        stream.covered = stream.covered.start.min(read.start)..stream.covered.end.max(read.end);
        stream.bytes_read += length;
        stream.budget.note_read(length);
        if read.end > stream.next_block * BLOCK_SIZE {
            // The reader fetches this itself.
            stream.budget.spend(length);
        }
        if self.0.len() == MAX_STREAMS {
            self.0.remove(0);
        }
        self.0.push_mut(stream)
    }

    /// For when what was asked for did not come.
    pub fn ask_again(&mut self) {
        for stream in &mut self.0 {
            let unread_blocks = stream.next_block.saturating_sub(stream.covered.end / BLOCK_SIZE);
            stream.budget.refund(unread_blocks * BLOCK_SIZE);
            stream.next_block -= unread_blocks;
        }
    }
}

impl Stream {
    pub fn is_sequential(&self) -> bool {
        let needed = if self.covered.start == 0 { SEQUENTIAL_FROM_START_AFTER } else { SEQUENTIAL_AFTER };
        let is_dense = self.bytes_read >= (self.covered.end - self.covered.start) / 4 * 3;
        self.bytes_read >= needed && is_dense
    }

    /// Notes that another producer has asked for the blocks before this one.
    pub fn skip_to(&mut self, block: u64) {
        self.next_block = self.next_block.max(block);
    }

    /// The blocks to ask for now, after `read`, to be at most `depth` bytes ahead of it.
    pub fn advance(&mut self, read: &Range<u64>, depth: u64, file_blocks: u64) -> Range<u64> {
        // The block being read comes whole too, so that the tiers have no gap where the stream began.
        let first = self.next_block.max(read.start / BLOCK_SIZE);
        let needed = read.end.div_ceil(BLOCK_SIZE);
        let limit = ((self.covered.end + depth) / BLOCK_SIZE).max(needed).min(file_blocks);
        self.next_block = first;
        while self.next_block < limit && self.budget.try_spend(BLOCK_SIZE) {
            self.next_block += 1;
        }
        first..self.next_block
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::prelude::*;

    use super::*;

    const BLOCKS: u64 = 256;
    const READ: u64 = 128 << 10;

    fn blocks_wanted(reads: impl IntoIterator<Item = u64>, length: u64, depth: u64) -> BTreeSet<u64> {
        let mut streams = Streams::default();
        let mut wanted = BTreeSet::new();
        for read in reads.into_iter().map(|offset| offset..offset + length) {
            let stream = streams.note_read(&read);
            if stream.is_sequential() {
                assert!(stream.advance(&read, depth, BLOCKS).all(|block| wanted.insert(block)));
            }
        }
        wanted
    }

    #[test]
    fn interleaved_streams_are_each_read_ahead_of() {
        let starts = [0, 64, 128, 192];
        let reads = (0..32).flat_map(|step| starts.map(|start| start * BLOCK_SIZE + step * READ));
        let wanted = blocks_wanted(reads, READ, u64::MAX / 2);
        assert!(starts.iter().all(|start| wanted.contains(&(start + 8))), "{wanted:?}");
    }

    #[test]
    fn random_reads_are_left_alone() {
        let mut random = StdRng::seed_from_u64(1);
        let reads = (0..5000).map(|_| random.random_range(1..BLOCKS * BLOCK_SIZE / 4096) * 4096);
        assert_eq!(blocks_wanted(reads, 4096, u64::MAX / 2), BTreeSet::new());
    }

    #[test]
    fn stream_fetches_three_times_what_was_read_of_it_and_no_deeper_than_memory_allows() {
        let wanted = |depth| blocks_wanted((0..160).map(|step| step * READ), READ, depth).len();
        assert_eq!([wanted(BLOCKS * BLOCK_SIZE), wanted(8 * BLOCK_SIZE), wanted(0)], [59, 28, 20]);
    }
}
