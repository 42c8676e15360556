//! A circuit breaker: a tier that keeps failing is bypassed, probed now and then, and used again once well.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A success cancels only a part of a failure, so that a tier that fails often trips it too.
const FAILURE_WEIGHT: u32 = 4;
const TRIP_SCORE: u32 = 3 * FAILURE_WEIGHT;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Use,
    /// Bypassed, but this caller should try it.
    Probe,
    Bypass,
}

#[derive(Default)]
pub struct Breaker(Mutex<State>);

#[derive(Default)]
struct State {
    score: u32,
    /// While bypassed: the time of the next probe, and the pause before it.
    tripped: Option<(Instant, Duration)>,
}

impl Breaker {
    pub fn verdict(&self) -> Verdict {
        match &mut self.0.lock().tripped {
            None => Verdict::Use,
            Some((next_probe, _)) if Instant::now() < *next_probe => Verdict::Bypass,
            Some((next_probe, pause)) => {
                *pause = (*pause * 2).min(LONGEST_PAUSE);
                *next_probe = Instant::now() + *pause;
                Verdict::Probe
            }
        }
    }

    pub fn is_tripped(&self) -> bool {
        self.0.lock().tripped.is_some()
    }

    /// True if this ended a bypass.
    pub fn succeeded(&self) -> bool {
        let mut state = self.0.lock();
        state.score = state.score.saturating_sub(1);
        state.tripped.take().is_some()
    }

    pub fn failed(&self) {
        let mut state = self.0.lock();
        state.score = (state.score + FAILURE_WEIGHT).min(TRIP_SCORE);
        if state.score == TRIP_SCORE {
            state.tripped.get_or_insert((Instant::now() + FIRST_PAUSE, FIRST_PAUSE));
        }
    }

    pub fn reset(&self) {
        *self.0.lock() = State::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bypasses_after_three_failures_probes_once_and_returns() {
        let breaker = Breaker::default();
        for _ in 0..3 {
            assert_eq!(breaker.verdict(), Verdict::Use);
            breaker.failed();
        }
        breaker.0.lock().tripped.as_mut().expect("tripped").0 = Instant::now();
        assert_eq!([breaker.verdict(), breaker.verdict()], [Verdict::Probe, Verdict::Bypass]);
        assert!(breaker.succeeded());
        assert_eq!(breaker.verdict(), Verdict::Use);
    }

    #[test]
    fn rare_failures_never_trip_it() {
        let breaker = Breaker::default();
        for _ in 0..100 {
            breaker.failed();
            assert!((0..5).all(|_| !breaker.succeeded()));
        }
    }
}
