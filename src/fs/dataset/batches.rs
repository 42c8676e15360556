//! Which of a directory's entries to check ahead of the job.
//!
//! Entries are checked in fixed batches, so that machines can share the results. Each lookup that has to wait for the
//! source earns some checks. So opening one file does not stat its whole directory, and an epoch seldom waits.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub const BATCH_SIZE: usize = 64;
const CHECKS_PER_WAIT: usize = 16;

pub struct Batch {
    pub positions: Range<usize>,
    running: Mutex<()>,
    is_done: AtomicBool,
}

impl Batch {
    /// Returns once `check` has run, here or on another thread.
    pub fn run_once(&self, check: impl FnOnce()) {
        let _running = self.running.lock();
        if !self.is_done.load(Relaxed) {
            check();
            self.is_done.store(true, Relaxed);
        }
    }

    pub fn wait_if_running(&self, patience: Duration) {
        drop(self.running.try_lock_for(patience));
    }
}

#[derive(Default)]
pub struct Batches(Mutex<Pass>);

/// One go through the directory. There are more only where checks expire.
#[derive(Default)]
struct Pass {
    began: Option<Instant>,
    /// The pass before this one checked mostly what expired unused.
    is_futile: bool,
    lookups: usize,
    earned: usize,
    spent: usize,
    /// Where the search for a batch that has not begun goes on.
    next: usize,
    begun: FxHashMap<usize, Arc<Batch>>,
    done: usize,
}

fn positions(number: usize, count: usize) -> Range<usize> {
    number * BATCH_SIZE..count.min((number + 1) * BATCH_SIZE)
}

impl Pass {
    fn begin(&mut self, number: usize, count: usize) -> Arc<Batch> {
        let new = || Batch { positions: positions(number, count), running: Mutex::new(()), is_done: false.into() };
        self.begun.entry(number).or_insert_with(|| Arc::new(new())).clone()
    }
}

impl Batches {
    /// Only needed where checks expire.
    pub fn note_lookup(&self, count: usize, max_age: Duration) {
        let mut pass = self.0.lock();
        if pass.began.get_or_insert_with(Instant::now).elapsed() > max_age {
            let is_futile = pass.lookups < count / 4;
            *pass = Pass { began: Some(Instant::now()), is_futile, ..Pass::default() };
        }
        pass.lookups += 1;
    }

    /// Returns how many checks have been earned in all. A job that has listed the directory earns them sooner: with no
    /// stored listing, it would have had them all by then.
    pub fn note_wait(&self, is_listed: bool) -> usize {
        let mut pass = self.0.lock();
        if !pass.is_futile {
            pass.earned += if is_listed { BATCH_SIZE } else { CHECKS_PER_WAIT };
        }
        pass.earned
    }

    /// The batches that have been earned and not begun, from that of the entry at `near` on. The caller runs them.
    pub fn take_earned(&self, count: usize, near: Option<usize>) -> Vec<Arc<Batch>> {
        let mut pass = self.0.lock();
        let total = count.div_ceil(BATCH_SIZE);
        if let Some(number) = near.map(|near| near / BATCH_SIZE).filter(|number| !pass.begun.contains_key(number)) {
            pass.next = number;
        }
        let mut taken = Vec::new();
        while pass.begun.len() < total {
            let number = pass.next % total;
            if !pass.begun.contains_key(&number) {
                let cost = positions(number, count).len();
                if pass.spent + cost > pass.earned {
                    break;
                }
                pass.spent += cost;
                taken.push(pass.begin(number, count));
            }
            pass.next = number + 1;
        }
        taken
    }

    /// The batch of the entry at `position`, earned or not. The caller runs it.
    pub fn take(&self, count: usize, position: usize) -> Arc<Batch> {
        self.0.lock().begin(position / BATCH_SIZE, count)
    }

    pub fn begun(&self, position: usize) -> Option<Arc<Batch>> {
        self.0.lock().begun.get(&(position / BATCH_SIZE)).cloned()
    }

    pub fn note_done(&self) {
        self.0.lock().done += 1;
    }

    pub fn are_all_done(&self, count: usize) -> bool {
        self.0.lock().done >= count.div_ceil(BATCH_SIZE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait_at(batches: &Batches, position: usize) -> Vec<usize> {
        batches.note_wait(false);
        batches.take_earned(150, Some(position)).iter().map(|batch| batch.positions.start).collect()
    }

    #[test]
    fn waits_earn_their_own_batch_first_and_each_batch_once() {
        let batches = Batches::default();
        let taken: Vec<_> = (0..20).map(|_| wait_at(&batches, 70)).collect();
        assert_eq!(taken.iter().position(|taken| !taken.is_empty()), Some(3));
        assert_eq!(taken.concat(), [64, 128, 0]);
    }

    #[test]
    fn first_wait_in_a_listed_directory_earns_its_batch_and_no_other() {
        let batches = Batches::default();
        batches.note_wait(true);
        let taken: Vec<_> = batches.take_earned(150, Some(70)).iter().map(|batch| batch.positions.start).collect();
        assert_eq!(taken, [64]);
    }

    #[test]
    fn nothing_is_checked_ahead_after_a_pass_whose_checks_expired_unused() {
        for (lookups, expected) in [(10, 0), (100, 3)] {
            let batches = Batches::default();
            (0..lookups).for_each(|_| batches.note_lookup(150, Duration::MAX));
            std::thread::sleep(Duration::from_millis(1));
            batches.note_lookup(150, Duration::ZERO);
            assert_eq!((0..20).flat_map(|_| wait_at(&batches, 0)).count(), expected);
        }
    }
}
