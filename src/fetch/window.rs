//! The window rule: how many fetches that no reader waits for may run while a backend is in use. Pure: no clock.
//!
//! Fetches are judged in rounds of a window's worth, or the first window's if that is more, against the lowest latency
//! that the backend has shown for their size.
//!
//! - If latency has doubled, the backend is short of bandwidth, and more would only take from readers. The window
//!   halves, and stays so for some rounds. At its least already, it takes that latency as the backend's own.
//! - Otherwise it doubles if a reader or a prefetch waited, and it was full or below its first size.

use std::time::Duration;

use super::tuning::{FIRST_WINDOW, MAX_WINDOW, MIN_WINDOW, ROUNDS_AFTER_HALVING};

/// Up to 16 KiB, 64 KiB, 256 KiB and a block.
const SIZE_CLASSES: usize = 4;
/// The mean of fewer fetches may be low by chance.
const FETCHES_FOR_A_BASELINE: u32 = 4;

pub struct Window {
    size: usize,
    baselines: [Option<Duration>; SIZE_CLASSES],
    round: Round,
    rounds_to_stay: u32,
}

#[derive(Default)]
struct Round {
    /// By size class.
    fetches: [u32; SIZE_CLASSES],
    took: [Duration; SIZE_CLASSES],
    was_full: bool,
    someone_waited: bool,
}

fn size_class(bytes: usize) -> usize {
    [16 << 10, 64 << 10, 256 << 10].iter().filter(|limit| bytes > **limit).count()
}

impl Default for Window {
    fn default() -> Self {
        Self { size: FIRST_WINDOW, baselines: [None; SIZE_CLASSES], round: Round::default(), rounds_to_stay: 0 }
    }
}

impl Window {
    pub fn size(&self) -> usize {
        self.size
    }

    /// What the smallest fetches take when the backend is not busy.
    pub fn base_latency(&self) -> Option<Duration> {
        self.baselines.iter().flatten().min().copied()
    }

    pub fn note_full(&mut self) {
        self.round.was_full = true;
    }

    pub fn note_fetch(&mut self, bytes: usize, took: Duration, someone_waited: bool) {
        let class = size_class(bytes);
        self.round.fetches[class] += 1;
        self.round.took[class] += took;
        self.round.someone_waited |= someone_waited;
        if self.round.fetches.iter().sum::<u32>() as usize >= self.size.max(FIRST_WINDOW) {
            self.end_round();
        }
    }

    fn end_round(&mut self) {
        let round = std::mem::take(&mut self.round);
        let slowdown = self.compare_with_baselines(&round);
        if slowdown >= 2.0 && self.size == MIN_WINDOW {
            // That is not our doing: the backend itself has become slower.
            self.baselines = [None; SIZE_CLASSES];
            self.compare_with_baselines(&round);
        } else if slowdown >= 2.0 {
            self.size = (self.size / 2).max(MIN_WINDOW);
            self.rounds_to_stay = ROUNDS_AFTER_HALVING;
        } else if self.rounds_to_stay > 0 {
            self.rounds_to_stay -= 1;
        } else if round.someone_waited && (round.was_full || self.size < FIRST_WINDOW) {
            self.size = (self.size * 2).min(MAX_WINDOW);
        }
    }

    /// How many times slower than the baselines the round was. Lowers those that it beat.
    fn compare_with_baselines(&mut self, round: &Round) -> f64 {
        let mut expected = Duration::ZERO;
        for class in (0..SIZE_CLASSES).filter(|class| round.fetches[*class] > 0) {
            let mean = round.took[class] / round.fetches[class];
            let baseline = self.baselines[class].get_or_insert(mean);
            if round.fetches[class] >= FETCHES_FOR_A_BASELINE {
                *baseline = mean.min(*baseline);
            }
            expected += *baseline * round.fetches[class];
        }
        round.took.iter().sum::<Duration>().as_secs_f64() / expected.as_secs_f64().max(1e-9)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes after each of 40 rounds, at a backend whose latency in microseconds depends on its load.
    fn sizes(window: &mut Window, someone_waits: bool, latency: impl Fn(u64) -> u64) -> Vec<usize> {
        let round = |_| {
            let size = window.size();
            window.note_full();
            for _ in 0..size.max(FIRST_WINDOW) {
                window.note_fetch(10_000, Duration::from_micros(latency(size as u64)), someone_waits);
            }
            window.size()
        };
        (0..40).map(round).collect()
    }

    #[test]
    fn backend_with_time_to_spare_gets_the_widest_window_if_someone_waits() {
        assert_eq!(sizes(&mut Window::default(), true, |_| 10_000)[..4], [64, 128, MAX_WINDOW, MAX_WINDOW]);
        assert_eq!(sizes(&mut Window::default(), false, |_| 10_000), [FIRST_WINDOW; 40]);
    }

    #[test]
    fn window_stays_near_the_load_at_which_latency_begins_to_rise() {
        let sizes = sizes(&mut Window::default(), true, |load| 250 * load.max(40));
        assert!(sizes.iter().filter(|size| **size == 64).count() >= 34, "{sizes:?}");
    }

    #[test]
    fn backend_that_is_short_of_bandwidth_gets_little() {
        let sizes = sizes(&mut Window::default(), true, |load| 1000 * load);
        assert!(sizes.iter().all(|size| *size <= 2 * FIRST_WINDOW), "{sizes:?}");
    }

    #[test]
    fn backend_that_has_become_slower_is_backed_off_from_and_then_learned_anew() {
        let mut window = Window::default();
        sizes(&mut window, true, |_| 100);
        let sizes = sizes(&mut window, true, |_| 10_000);
        assert!(sizes.contains(&MIN_WINDOW) && sizes[39] == MAX_WINDOW, "{sizes:?}");
        assert_eq!(window.base_latency(), Some(Duration::from_millis(10)));
    }
}
