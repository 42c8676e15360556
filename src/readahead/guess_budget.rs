//! What one job's guesses may cost. Each is paid from two budgets: one that all reads fill, and one that only guesses
//! which get read do.

use crate::fetch::budget::Budget;
use crate::fetch::tuning::{GUESSES, PROVEN_GUESSES};

pub struct GuessBudget {
    earned: Budget,
    proven: Budget,
}

impl GuessBudget {
    pub fn new() -> Self {
        Self { earned: Budget::new(GUESSES), proven: Budget::new(PROVEN_GUESSES) }
    }

    pub fn note_read(&self, bytes: u64) {
        self.earned.note_read(bytes);
    }

    pub fn note_guess_read(&self, bytes: u64) {
        self.proven.note_read(bytes);
    }

    pub fn try_spend(&self, bytes: u64) -> bool {
        // One guess may overdraw, or files larger than the start would never get the chance to be read.
        let has_enough = self.earned.has(bytes) && self.proven.has(1);
        if has_enough {
            self.spend(bytes);
        }
        has_enough
    }

    fn spend(&self, bytes: u64) {
        self.earned.spend(bytes);
        self.proven.spend(bytes);
    }

    pub fn refund(&self, bytes: u64) {
        self.earned.refund(bytes);
        self.proven.refund(bytes);
    }

    /// Replaces what was paid beforehand with what the guess turned out to cost.
    pub fn settle(&self, paid: u64, cost: u64) {
        self.refund(paid);
        self.spend(cost);
    }

    /// Keeps other guesses from spending what a file that is larger than usual is about to cost.
    pub fn hold(&self, bytes: u64) {
        self.earned.spend(bytes);
    }

    pub fn release(&self, bytes: u64) {
        self.earned.refund(bytes);
    }
}
