//! Whether the disk is to be used: errors and missed deadlines end here, and are reported from here.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use thread_local::ThreadLocal;

use super::deadline::no_answer;
use crate::cache::breaker::{Breaker, Verdict};
use crate::stats::Tier;

pub struct Health {
    cache_dir: PathBuf,
    /// Set by a missed deadline, and cleared once no call is in flight. A probe would only hang one more thread.
    is_hung: AtomicBool,
    calls_in_flight: ThreadLocal<CallCount>,
    reads: Breaker,
    /// Apart from `reads`, since a full or read-only disk still serves hits.
    writes: Breaker,
}

#[derive(Clone, Copy)]
pub enum Direction {
    Read,
    Write,
}

/// A cache line or two for each thread.
#[derive(Default)]
#[repr(align(128))]
struct CallCount(AtomicUsize);

/// A call is in flight until this is dropped.
pub struct Call<'a>(&'a CallCount);

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}

impl Health {
    pub fn new(cache_dir: &Path) -> Self {
        Self {
            cache_dir: cache_dir.to_owned(),
            is_hung: AtomicBool::new(false),
            calls_in_flight: ThreadLocal::new(),
            reads: Breaker::default(),
            writes: Breaker::default(),
        }
    }

    /// For a call that tells nothing of the disk's health, and so must not use up a probe. `None` while the disk hangs.
    pub fn enter(&self) -> Option<Call<'_>> {
        if self.is_hung() {
            return None;
        }
        let count = self.calls_in_flight.get_or_default();
        count.0.fetch_add(1, Relaxed);
        Some(Call(count))
    }

    /// Makes the call unless the disk is bypassed, and learns from its outcome.
    pub fn attempt<T>(&self, direction: Direction, call: impl FnOnce() -> io::Result<T>) -> Option<io::Result<T>> {
        let breaker = self.breaker(direction);
        let _call = self.enter()?;
        if breaker.verdict() == Verdict::Bypass {
            return None;
        }
        let result = call();
        if let Err(error) = &result {
            breaker.failed();
            log::warn!("the disk cache in {} failed: {error}; going on without it meanwhile", self.cache_dir.display());
            self.report(error);
        } else if breaker.succeeded() {
            log::info!("the disk cache works again");
            Tier::Disk.set_bypassed(self.is_bypassed());
        }
        Some(result)
    }

    pub fn timed_out(&self) {
        if !self.is_hung.swap(true, Relaxed) {
            log::warn!("the disk cache in {} does not answer; going on without it meanwhile", self.cache_dir.display());
            self.report(&no_answer());
        }
    }

    pub fn is_hung(&self) -> bool {
        if !self.is_hung.load(Relaxed) {
            return false;
        }
        if self.calls_in_flight.iter().any(|count| count.0.load(Relaxed) > 0) {
            return true;
        }
        if self.is_hung.swap(false, Relaxed) {
            log::info!("the disk cache answers again");
            Tier::Disk.set_bypassed(self.is_bypassed());
        }
        false
    }

    pub fn keeps_failing(&self, direction: Direction) -> bool {
        self.breaker(direction).is_tripped()
    }

    /// Whether a call would be refused now. Unlike [`Health::attempt`], this uses up no probe.
    pub fn is_paused(&self, direction: Direction) -> bool {
        self.is_hung() || self.breaker(direction).is_paused()
    }

    pub fn is_bypassed(&self) -> bool {
        self.is_hung() || self.reads.is_tripped() || self.writes.is_tripped()
    }

    fn breaker(&self, direction: Direction) -> &Breaker {
        match direction {
            Direction::Read => &self.reads,
            Direction::Write => &self.writes,
        }
    }

    fn report(&self, error: &io::Error) {
        Tier::Disk.count_error();
        Tier::Disk.note_error(&error.to_string());
        Tier::Disk.set_bypassed(self.is_bypassed());
    }
}
