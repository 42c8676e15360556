//! How many guesses may be on their way at once. Pure: the caller brings the time.
//!
//! Fetches made while nothing is read ahead give a baseline. If latency stays near it, the source has time to spare
//! and the window grows. If latency rises and no more gets done, the source is short of bandwidth, and each guess
//! takes from a reader: read-ahead pauses, for longer each time.

use std::time::{Duration, Instant};

use crate::fetch::Sample;
use crate::stats::Tier;

const WINDOWS: (f64, f64) = (8.0, 160.0);
const SAMPLES_PER_ROUND: u32 = 16;
const PAUSES: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(30));
/// Latency over its baseline: below the first the window grows, and above the second it shrinks.
const INFLATION: (f64, f64) = (1.3, 1.6);
/// The same, once the job is using what is read ahead, so that a guess is no loss even where it delays a reader.
const INFLATION_WHEN_USED: (f64, f64) = (2.0, 3.0);
/// Read-ahead that gets less than this much more done is not worth any delay.
const LEAST_GAIN: f64 = 1.3;
/// Once read-ahead has shown a gain, one slow round may be chance, such as a busy processor.
const BAD_ROUNDS_TO_PAUSE: u32 = 3;

/// In seconds, beyond its bytes at 1 GB/s: what a fetch from the cache's own disk might take.
const QUICK: f64 = 300e-6;
/// For the mean miss. A guess at the remote costs our processors about what a shorter wait costs the job.
const LEAST_WAIT: f64 = 1.5e-3;
/// A longer one counts as this, so that one stall does not pass for the rule.
const LONGEST_REMOTE_WAIT: f64 = 10e-3;
/// With this many of the readers' misses at a source that is not quick, the mean does not matter.
const ENOUGH_SOURCE_SHARE: f64 = 0.15;

pub struct Throttle {
    window: f64,
    in_flight: usize,
    last_guess_ended: Option<Instant>,
    has_slowed_source: bool,
    /// Since the last pause.
    has_gained: bool,
    bad_rounds: u32,
    paused_until: Option<Instant>,
    next_pause: Duration,
    /// Seconds, for the remote and the source, by the base-4 logarithm of the size above 16 KiB.
    baselines: [[Average; 4]; 2],
    /// The share of the readers' misses that the source served, and the share of those that were quick.
    source_share: Average,
    quick_share: Average,
    source_wait: Average,
    remote_wait: Average,
    /// How many fetches the readers keep going by themselves.
    own_parallelism: Average,
    used_share: Average,
    round: Round,
}

/// A plain mean at first, and then one that forgets.
#[derive(Clone, Copy, Default)]
struct Average {
    value: f64,
    count: u32,
}

impl Average {
    fn add(&mut self, value: f64, memory: u32) {
        self.count = (self.count + 1).min(memory);
        self.value += (value - self.value) / f64::from(self.count);
    }
}

#[derive(Default)]
struct Round {
    began: Option<Instant>,
    samples: u32,
    took: f64,
    /// What the same fetches would have taken at the baseline.
    expected: f64,
    has_guesses: bool,
    was_window_full: bool,
}

impl Default for Throttle {
    fn default() -> Self {
        let (in_flight, last_guess_ended, has_slowed_source, paused_until, round) = Default::default();
        let (baselines, source_share, quick_share, source_wait, remote_wait, own_parallelism, used_share) =
            Default::default();
        Self {
            window: WINDOWS.0,
            has_gained: false,
            bad_rounds: 0,
            next_pause: PAUSES.0,
            in_flight,
            last_guess_ended,
            has_slowed_source,
            paused_until,
            baselines,
            source_share,
            quick_share,
            source_wait,
            remote_wait,
            own_parallelism,
            used_share,
            round,
        }
    }
}

impl Throttle {
    pub fn is_open(&self, now: Instant) -> bool {
        let slow_source_share = if self.quick_share.value < 0.25 { self.source_share.value } else { 0.0 };
        let wait =
            slow_source_share * self.source_wait.value + (1.0 - self.source_share.value) * self.remote_wait.value;
        (slow_source_share > ENOUGH_SOURCE_SHARE || wait > LEAST_WAIT)
            && self.paused_until.is_none_or(|until| now >= until)
    }

    /// Takes a place in the window, if there is one.
    pub fn begin(&mut self, now: Instant) -> bool {
        let has_room = (self.in_flight as f64) < self.window;
        self.round.was_window_full |= !has_room;
        let may_begin = has_room && self.is_open(now);
        self.in_flight += usize::from(may_begin);
        may_begin
    }

    /// Gives a place back that was used for nothing.
    pub fn cancel(&mut self) {
        self.in_flight -= 1;
    }

    pub fn end(&mut self, now: Instant, sample: Option<Sample>) {
        self.last_guess_ended = Some(now);
        self.in_flight -= 1;
        sample.into_iter().for_each(|sample| self.add(now, sample, true));
    }

    /// For each first read of a block: whether read-ahead had it, and what fetching it took if not.
    pub fn note_read(&mut self, now: Instant, miss: Option<Sample>) {
        self.used_share.add(f64::from(miss.is_none()), 64);
        if let Some(miss) = miss {
            let met_guess = self.in_flight > 0 || self.last_guess_ended.is_some_and(|ended| ended + miss.took > now);
            self.note_wait(miss, met_guess);
            self.add(now, miss, met_guess);
        }
    }

    fn note_wait(&mut self, miss: Sample, met_guess: bool) {
        let wait = (miss.took.as_secs_f64() - miss.bytes as f64 / 1e9).max(0.0);
        self.source_share.add(f64::from(miss.tier == Tier::Source), 32);
        match miss.tier {
            // Guesses can only have made a miss slower, so a quick one tells even among them.
            Tier::Source if met_guess && wait < self.source_wait.value => self.source_wait.add(wait, 32),
            Tier::Source if met_guess => {}
            Tier::Source => {
                self.quick_share.add(f64::from(wait < QUICK), 32);
                self.source_wait.add(wait, 32);
            }
            _ if met_guess && wait > LEAST_WAIT => {}
            _ => self.remote_wait.add(wait.min(LONGEST_REMOTE_WAIT), 32),
        }
    }

    fn add(&mut self, now: Instant, sample: Sample, met_guess: bool) {
        let (took, size_class) =
            (sample.took.as_secs_f64(), ((sample.bytes >> 12).max(1).ilog2() / 2).saturating_sub(1));
        let baseline = &mut self.baselines[usize::from(sample.tier == Tier::Source)][size_class.min(3) as usize];
        if !met_guess || baseline.count < 4 {
            baseline.add(took, 32);
        }
        let round = &mut self.round;
        (round.samples, round.took, round.expected) =
            (round.samples + 1, round.took + took, round.expected + baseline.value);
        round.has_guesses |= met_guess;
        let began = *round.began.get_or_insert(now.checked_sub(sample.took).unwrap_or(now));
        let duration = now.saturating_duration_since(began).as_secs_f64();
        if round.samples >= SAMPLES_PER_ROUND && duration >= 1.5 * round.took / f64::from(round.samples) {
            let round = std::mem::replace(round, Round { began: Some(now), ..Round::default() });
            self.adjust(now, &round, round.expected / duration);
        }
    }

    fn adjust(&mut self, now: Instant, round: &Round, parallelism: f64) {
        if !round.has_guesses {
            return self.own_parallelism.add(parallelism, 3);
        }
        let (inflation, is_used) = (round.took / round.expected, self.used_share.value > 0.1);
        let (grow_below, shrink_above) = if is_used { INFLATION_WHEN_USED } else { INFLATION };
        let has_gain = parallelism > LEAST_GAIN * self.own_parallelism.value;
        // Where the job uses most guesses, they cost it nothing even without a gain.
        let is_bad = inflation > INFLATION.1 && !has_gain && self.used_share.value < 0.5;
        self.bad_rounds = if is_bad && self.is_open(now) { self.bad_rounds + 1 } else { 0 };
        self.has_gained |= has_gain && inflation < INFLATION.1 && self.is_open(now);
        if !self.is_open(now) {
            // What was on its way when the pause began.
        } else if self.bad_rounds >= if self.has_gained { BAD_ROUNDS_TO_PAUSE } else { 1 } {
            self.has_gained = false;
            (self.window, self.paused_until) = (WINDOWS.0, Some(now + self.next_pause));
            self.next_pause = (self.next_pause * 4).min(PAUSES.1);
        } else if inflation > shrink_above {
            (self.window, self.has_slowed_source) = ((self.window * 0.75).max(WINDOWS.0), true);
        } else if inflation < grow_below && round.was_window_full {
            self.window = (self.window * if self.has_slowed_source { 1.25 } else { 2.0 }).min(WINDOWS.1);
            self.next_pause = if has_gain { PAUSES.0 } else { self.next_pause };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Eight readers for 20 s, on a source whose latency depends on the load. Returns how many fetches the readers
    /// and the guesses made.
    fn simulate(latency: impl Fn(usize) -> Duration) -> (usize, usize) {
        let (mut throttle, start, mut counts) = (Throttle::default(), Instant::now(), (0, 0));
        let mut now = start;
        while now < start + Duration::from_secs(20) {
            let guesses = std::iter::from_fn(|| (counts.0 > 32 && throttle.begin(now)).then_some(())).count();
            let sample = Sample { tier: Tier::Source, bytes: 10_000, took: latency(8 + guesses) };
            now += sample.took;
            (0..8).for_each(|_| throttle.note_read(now, Some(sample)));
            (0..guesses).for_each(|_| throttle.end(now, Some(sample)));
            counts = (counts.0 + 8, counts.1 + guesses);
        }
        counts
    }

    #[test]
    fn source_with_time_to_spare_gets_the_whole_window() {
        let (reads, guesses) = simulate(|_| Duration::from_millis(10));
        assert!(reads == 16_000 && guesses > 19 * reads, "{reads} {guesses}");
    }

    #[test]
    fn source_that_is_short_of_bandwidth_is_left_to_the_readers() {
        let (reads, guesses) = simulate(|load| Duration::from_millis(load as u64));
        assert!(reads > 19_600 && guesses > 0, "{reads} {guesses}");
    }

    #[test]
    fn source_with_some_bandwidth_to_spare_is_used_up_to_its_knee() {
        let (reads, guesses) = simulate(|load| Duration::from_micros(250 * load.max(40) as u64));
        assert!(reads > 16_000 * 6 / 10 && guesses > 3 * reads, "{reads} {guesses}");
    }

    #[test]
    fn stall_now_and_then_pauses_nothing() {
        let step = std::cell::Cell::new(0);
        let (reads, guesses) =
            simulate(|_| Duration::from_millis(if step.replace(step.get() + 1) % 50 == 49 { 200 } else { 10 }));
        assert!(guesses > 15 * reads, "{reads} {guesses}");
    }

    #[test]
    fn quick_remote_gets_guesses_only_if_it_leaves_much_waiting_for_the_source() {
        let is_open = |remote_micros, source_micros, source_every: u32| {
            let (mut throttle, now) = (Throttle::default(), Instant::now());
            for miss in 1..=200 {
                let (tier, micros) =
                    if miss % source_every == 0 { (Tier::Source, source_micros) } else { (Tier::Http, remote_micros) };
                throttle.note_read(now, Some(Sample { tier, bytes: 10_000, took: Duration::from_micros(micros) }));
            }
            throttle.is_open(now)
        };
        assert!(!is_open(600, 10_000, 50));
        assert!(is_open(600, 1000, 2) && is_open(600, 100_000, 20) && is_open(5000, 10_000, 50));
    }

    #[test]
    fn remote_that_was_slow_at_first_is_found_quick_while_guesses_run() {
        let (mut throttle, now) = (Throttle::default(), Instant::now());
        let miss = |micros| Some(Sample { tier: Tier::Http, bytes: 10_000, took: Duration::from_micros(micros) });
        (0..40).for_each(|_| throttle.note_read(now, miss(5000)));
        assert!(throttle.begin(now));
        (0..200).for_each(|count| throttle.note_read(now, miss([600, 4000][count % 2])));
        assert!(!throttle.is_open(now));
    }

    #[test]
    fn one_stall_of_the_source_does_not_keep_guesses_at_a_quick_remote_going() {
        let (mut throttle, now) = (Throttle::default(), Instant::now());
        let miss = |tier, micros| Some(Sample { tier, bytes: 10_000, took: Duration::from_micros(micros) });
        throttle.note_read(now, miss(Tier::Source, 2_000_000));
        assert!(throttle.begin(now));
        for _ in 0..100 {
            throttle.note_read(now, miss(Tier::Source, 2000));
            (0..19).for_each(|_| throttle.note_read(now, miss(Tier::Http, 600)));
        }
        assert!(!throttle.is_open(now));
    }

    #[test]
    fn source_as_fast_as_the_cache_gets_no_guess() {
        assert_eq!(simulate(|_| Duration::from_micros(200)).1, 0);
    }
}
