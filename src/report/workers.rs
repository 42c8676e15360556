//! The share of a worker's time that went to waiting. A worker is a thread that makes requests.
//!
//! Waits that overlap on one thread count once, since the kernel reads ahead for it. Where a trace names
//! only the process, that has as many workers as it had files in flight at once.

use std::collections::{HashMap, VecDeque};

use serde::Serialize;

/// Further callers are taken for threads of one process.
const MAX_CALLERS: usize = 20_000;
const MAX_LANES: usize = 256;
/// Spans come in the order in which they ended, so a long one can cover several earlier ones.
const RECENT_WAITS: usize = 8;
/// Callers that have little part in the waiting, such as a monitor or a shell, would dilute the share.
const COVERED_SHARE: f64 = 0.9;

#[derive(Clone, Copy, Default, Serialize)]
pub struct WorkerTime {
    /// The most that were at work at once. One that replaces another, as in a new epoch, adds none.
    pub count: u64,
    /// From their first request to their last.
    pub active_s: f64,
    pub waiting_share: f64,
}

/// Who waited, by a hash of what names it.
#[derive(Clone, Copy)]
pub enum Waiter {
    Thread(u64),
    Process { process: u64, file: u64 },
}

#[derive(Default)]
pub struct Workers {
    callers: HashMap<Option<u64>, Vec<Lane>>,
    lanes: usize,
}

/// The waits of one worker.
struct Lane {
    first_ns: i64,
    last_ns: i64,
    waited_ns: u64,
    recent: VecDeque<(i64, i64)>,
    file: Option<u64>,
}

impl Lane {
    fn add(&mut self, mut start_ns: i64, mut end_ns: i64) {
        self.recent.retain(|&(from, to)| {
            let overlaps = from <= end_ns && start_ns <= to;
            if overlaps {
                self.waited_ns -= to.abs_diff(from).min(self.waited_ns);
                (start_ns, end_ns) = (start_ns.min(from), end_ns.max(to));
            }
            !overlaps
        });
        if self.recent.len() == RECENT_WAITS {
            self.recent.pop_front();
        }
        self.recent.push_back((start_ns, end_ns));
        self.waited_ns = self.waited_ns.saturating_add(end_ns.abs_diff(start_ns));
        (self.first_ns, self.last_ns) = (self.first_ns.min(start_ns), self.last_ns.max(end_ns));
    }

    fn overlaps(&self, start_ns: i64, end_ns: i64) -> bool {
        start_ns < self.last_ns && self.recent.iter().any(|&(from, to)| from < end_ns && start_ns < to)
    }
}

impl Workers {
    pub fn add(&mut self, waiter: Waiter, start_ns: i64, end_ns: i64) {
        let is_full = self.lanes >= MAX_CALLERS;
        let (id, file) = match waiter {
            Waiter::Thread(id) => (id, None),
            Waiter::Process { process, file } => (process, Some(file)),
        };
        let (key, file) =
            if is_full && !self.callers.contains_key(&Some(id)) { (None, file.or(Some(id))) } else { (Some(id), file) };
        let lanes = self.callers.entry(key).or_default();
        let joined = lanes.iter().position(|lane| lane.file == file && lane.overlaps(start_ns, end_ns));
        // The one that was busy last, which leaves the others for waits that began earlier.
        let free = || {
            let free = lanes.iter().enumerate().filter(|(_, lane)| !lane.overlaps(start_ns, end_ns));
            free.max_by_key(|(_, lane)| lane.last_ns).map(|(index, _)| index)
        };
        let has_room = lanes.len() < MAX_LANES && (!is_full || key.is_none());
        let index = joined.or_else(free).unwrap_or(if has_room { lanes.len() } else { 0 });
        if index == lanes.len() {
            lanes.push(Lane { first_ns: start_ns, last_ns: end_ns, waited_ns: 0, recent: VecDeque::new(), file });
            self.lanes += 1;
        }
        lanes[index].file = file;
        lanes[index].add(start_ns, end_ns);
    }

    pub fn is_empty(&self) -> bool {
        self.lanes == 0
    }

    pub fn time(&self) -> WorkerTime {
        let waited = |lanes: &[Lane]| lanes.iter().map(|lane| lane.waited_ns as f64).sum::<f64>();
        let mut callers: Vec<(f64, &[Lane])> = self.callers.values().map(|lanes| (waited(lanes), &lanes[..])).collect();
        callers.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut uncovered = COVERED_SHARE * callers.iter().map(|caller| caller.0).sum::<f64>();
        let last_needed = callers.iter().map(|caller| caller.0).find(|waited| {
            uncovered -= waited;
            uncovered <= 0.0
        });
        let Some(least) = last_needed else { return WorkerTime::default() };
        // Those that are much like it do the same work.
        callers.retain(|caller| caller.0 >= least / 4.0);

        let lanes = callers.iter().flat_map(|caller| caller.1);
        let mut changes: Vec<(i64, i64)> = lanes.flat_map(|lane| [(lane.first_ns, 1), (lane.last_ns, -1)]).collect();
        changes.sort_unstable();
        let at_work = changes.iter().scan(0, |count, (_, change)| {
            *count += change;
            Some(*count)
        });
        let count = at_work.max().unwrap_or(0).max(1) as u64;
        let active_ns = changes.first().zip(changes.last()).map_or(0, |(first, last)| last.0.abs_diff(first.0)) as f64;
        let waited_ns: f64 = callers.iter().map(|caller| caller.0).sum();
        let waiting_share = (waited_ns / (active_ns * count as f64).max(1.0)).min(1.0);
        WorkerTime { count, active_s: active_ns / 1e9, waiting_share }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Waits for a quarter of each of 100 steps of 1000 ns.
    fn work(workers: &mut Workers, from_ns: i64, waiters: impl Fn(u64) -> Vec<Waiter>) {
        for step in 0..100 {
            for waiter in waiters(step as u64) {
                workers.add(waiter, from_ns + step * 1000, from_ns + step * 1000 + 250);
            }
        }
    }

    #[track_caller]
    fn assert_quarter(workers: &Workers, count: u64) {
        let time = workers.time();
        assert_eq!((time.count, (time.waiting_share * 100.0).round()), (count, 25.0));
    }

    #[test]
    fn share_is_that_of_one_worker_however_many_there_are() {
        for count in [1, 8, 64] {
            let (mut named, mut unnamed) = (Workers::default(), Workers::default());
            work(&mut named, 0, |_| (0..count).map(Waiter::Thread).collect());
            work(&mut unnamed, 0, |step| {
                (0..count).map(|n| Waiter::Process { process: 1, file: step * 64 + n }).collect()
            });
            assert_quarter(&named, count);
            assert_quarter(&unnamed, count);
        }
    }

    #[test]
    fn requests_that_the_kernel_makes_at_once_for_one_reader_count_once() {
        for waiter in [Waiter::Thread(1), Waiter::Process { process: 1, file: 1 }] {
            let mut workers = Workers::default();
            work(&mut workers, 0, |_| vec![waiter; 4]);
            assert_quarter(&workers, 1);
        }
    }

    #[test]
    fn new_workers_of_each_epoch_and_idle_callers_do_not_dilute_the_share() {
        let mut workers = Workers::default();
        for epoch in 0..3 {
            work(&mut workers, epoch * 100_000, |_| (0..4).map(|n| Waiter::Thread(epoch as u64 * 4 + n)).collect());
        }
        for monitor in 100..120 {
            workers.add(Waiter::Thread(monitor), -900_000, -899_990);
            workers.add(Waiter::Thread(monitor), 900_000, 900_010);
        }
        assert_quarter(&workers, 4);
    }

    #[test]
    fn endless_short_lived_callers_are_one_worker_in_bounded_memory() {
        let mut workers = Workers::default();
        for caller in 0..3 * MAX_CALLERS as i64 {
            workers.add(Waiter::Thread(caller as u64), caller * 1000, caller * 1000 + 250);
        }
        assert_quarter(&workers, 1);
        assert_eq!(workers.lanes, MAX_CALLERS + 1);
    }
}
