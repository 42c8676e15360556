//! A job's reads of one block.
//!
//! They are kept apart, since a tier has the parts that a job asked for, and neither their sum nor the gaps between.

use std::ops::Range;

use crate::cache::BLOCK_SIZE;

/// Twice what the kernel's read-ahead cuts a block into.
const MAX_RANGES: usize = 16;

/// At least one range. An empty one stands for an open, after which the job read from the kernel's cache if at all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockReads(Vec<Range<u64>>);

impl BlockReads {
    /// The range must lie within one block.
    pub fn new(range: Range<u64>) -> Self {
        Self(vec![range])
    }

    pub fn block(&self) -> u64 {
        self.0[0].start / BLOCK_SIZE
    }

    pub fn ranges(&self) -> &[Range<u64>] {
        &self.0
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|range| range.end - range.start).sum::<u64>().min(BLOCK_SIZE)
    }

    /// Takes in more reads of the same block, as far as there is room.
    pub fn add(&mut self, more: &Self) {
        for range in &more.0 {
            if !self.has(range) && self.0.len() < MAX_RANGES {
                self.0.retain(|known| !known.is_empty());
                self.0.push(range.clone());
            }
        }
    }

    pub fn cover(&self, others: &Self) -> bool {
        others.0.iter().all(|range| self.has(range))
    }

    fn has(&self, range: &Range<u64>) -> bool {
        range.is_empty() || self.0.iter().any(|known| known.start <= range.start && range.end <= known.end)
    }
}
