//! A file that a job reads here and there. Its reads get only their own pieces, until so much of the file has come that
//! way that guesses are likely to be read. The rest then comes in whole blocks, as the job's reads pay for it.

use std::sync::Arc;

use super::requester::{Pace, Requester};
use super::rotation::{self, Rotation};
use crate::cache::BLOCK_SIZE;
use crate::cache::store::Admission;
use crate::fetch::budget::Budget;
use crate::fetch::tuning::{SAMPLED_SHARE, SAMPLING};
use crate::fetch::{CachedFile, Producer};
use crate::runtime;

/// So that a budget which was saved up for long does not flood the queue.
const MAX_GUESSES_PER_READ: usize = 4;

pub struct Sampling {
    budget: Arc<Budget>,
    bytes_missed: u64,
    unguessed_blocks: Rotation,
}

impl Sampling {
    pub fn new(file: &CachedFile) -> Self {
        let unguessed_blocks = rotation::from_anywhere(file.blocks());
        Self { budget: Arc::new(Budget::new(SAMPLING)), bytes_missed: 0, unguessed_blocks }
    }

    pub fn note_miss(&mut self, bytes: u64) {
        self.budget.spend(bytes);
        self.bytes_missed += bytes;
    }

    pub fn note_read(&mut self, file: &Arc<CachedFile>, bytes: u64, requester: &Arc<Requester>) {
        self.budget.note_read(bytes);
        if self.bytes_missed < file.size / SAMPLED_SHARE
            || requester.fetcher.tiers.free_bytes_for(file.size) < BLOCK_SIZE
        {
            return;
        }
        for _ in 0..MAX_GUESSES_PER_READ {
            if !self.budget.has(BLOCK_SIZE) {
                return;
            }
            let Some(index) = self.unguessed_blocks.next() else { return };
            self.budget.spend(BLOCK_SIZE);
            let (requester, file, budget) = (requester.clone(), file.clone(), self.budget.clone());
            runtime::handle().spawn(async move {
                let place = requester.place(Producer::Guess);
                if !requester.guess_block(&file, index, place, Admission::FREE_ROOM, Pace::Free).await {
                    budget.refund(BLOCK_SIZE);
                }
            });
        }
    }
}
