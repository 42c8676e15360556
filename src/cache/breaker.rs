//! A circuit breaker: a tier that keeps failing is bypassed, probed now and then, and used again once well.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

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

/// While the tier is healthy, every call is one load of a value that nobody writes.
#[derive(Default)]
pub struct Breaker {
    /// False while `state` is the default. Written under its lock.
    has_failed: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    score: u32,
    /// While bypassed: the time of the next probe, and the pause before it.
    tripped: Option<(Instant, Duration)>,
}

impl Breaker {
    pub fn verdict(&self) -> Verdict {
        match self.after_failure().as_mut().and_then(|state| state.tripped.as_mut()) {
            None => Verdict::Use,
            Some((next_probe, _)) if Instant::now() < *next_probe => Verdict::Bypass,
            Some((next_probe, pause)) => {
                *pause = (*pause * 2).min(LONGEST_PAUSE);
                *next_probe = Instant::now() + *pause;
                Verdict::Probe
            }
        }
    }

    /// Whether successes have made up for every failure.
    pub fn is_healthy(&self) -> bool {
        !self.has_failed.load(Relaxed)
    }

    pub fn is_tripped(&self) -> bool {
        self.after_failure().is_some_and(|state| state.tripped.is_some())
    }

    /// Whether [`Self::verdict`] would say to bypass. Unlike it, this does not use up a probe.
    pub fn is_paused(&self) -> bool {
        self.after_failure().and_then(|state| state.tripped).is_some_and(|(next_probe, _)| Instant::now() < next_probe)
    }

    /// True if this ended a bypass.
    pub fn succeeded(&self) -> bool {
        let Some(mut state) = self.after_failure() else { return false };
        state.score = state.score.saturating_sub(1);
        self.has_failed.store(state.score > 0, Relaxed);
        state.tripped.take().is_some()
    }

    pub fn failed(&self) {
        let mut state = self.state.lock();
        self.has_failed.store(true, Relaxed);
        state.score = (state.score + FAILURE_WEIGHT).min(TRIP_SCORE);
        if state.score == TRIP_SCORE {
            state.tripped.get_or_insert((Instant::now() + FIRST_PAUSE, FIRST_PAUSE));
        }
    }

    pub fn reset(&self) {
        let mut state = self.state.lock();
        *state = State::default();
        self.has_failed.store(false, Relaxed);
    }

    fn after_failure(&self) -> Option<MutexGuard<'_, State>> {
        self.has_failed.load(Relaxed).then(|| self.state.lock())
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
        breaker.state.lock().tripped.as_mut().expect("tripped").0 = Instant::now();
        assert!(breaker.is_tripped() && !breaker.is_paused());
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
