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
    bypass: Option<Bypass>,
}

#[derive(Clone, Copy)]
struct Bypass {
    next_probe: Instant,
    /// Between the last probe and the next.
    pause: Duration,
}

impl Bypass {
    fn lasting(pause: Duration) -> Self {
        Self { next_probe: Instant::now() + pause, pause }
    }

    fn is_probe_due(self) -> bool {
        Instant::now() >= self.next_probe
    }
}

impl Breaker {
    pub fn verdict(&self) -> Verdict {
        let Some(mut state) = self.after_failure() else { return Verdict::Use };
        let Some(bypass) = state.bypass else { return Verdict::Use };
        if !bypass.is_probe_due() {
            return Verdict::Bypass;
        }
        state.bypass = Some(Bypass::lasting(LONGEST_PAUSE.min(bypass.pause * 2)));
        Verdict::Probe
    }

    /// Whether successes have made up for every failure.
    pub fn is_healthy(&self) -> bool {
        !self.has_failed.load(Relaxed)
    }

    pub fn is_tripped(&self) -> bool {
        self.after_failure().is_some_and(|state| state.bypass.is_some())
    }

    /// Whether [`Self::verdict`] would say to bypass. Unlike it, this does not use up a probe.
    pub fn is_paused(&self) -> bool {
        self.after_failure().and_then(|state| state.bypass).is_some_and(|bypass| !bypass.is_probe_due())
    }

    /// True if this ended a bypass.
    pub fn succeeded(&self) -> bool {
        let Some(mut state) = self.after_failure() else { return false };
        state.score = state.score.saturating_sub(1);
        self.has_failed.store(state.score > 0, Relaxed);
        state.bypass.take().is_some()
    }

    pub fn failed(&self) {
        let mut state = self.state.lock();
        self.has_failed.store(true, Relaxed);
        state.score = (state.score + FAILURE_WEIGHT).min(TRIP_SCORE);
        if state.score == TRIP_SCORE {
            state.bypass.get_or_insert(Bypass::lasting(FIRST_PAUSE));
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
        breaker.state.lock().bypass.as_mut().expect("tripped").next_probe = Instant::now();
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
