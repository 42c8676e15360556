//! One kind of background work, counted so that it can be bounded and waited for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::scheduler::{Lane, Priority, Scheduler};

pub struct Background {
    scheduler: Scheduler,
    lane: Lane,
    /// Each piece of work holds one reference.
    pending: Arc<()>,
}

impl Background {
    pub fn new(scheduler: &Scheduler, lane: Lane) -> Self {
        Self { scheduler: scheduler.clone(), lane, pending: Arc::default() }
    }

    pub fn run(&self, work: impl FnOnce() + Send + 'static) {
        let pending = self.pending.clone();
        self.scheduler.run_as(Priority::Background, self.lane, move || {
            work();
            drop(pending);
        });
    }

    pub fn pending(&self) -> usize {
        Arc::strong_count(&self.pending) - 1
    }

    /// False if the deadline came first.
    pub fn drain(&self, deadline: Instant) -> bool {
        while self.pending() > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        self.pending() == 0
    }
}
