//! How a prefetch waits for PUTs: it rides out a busy or restarting server, and soon gives up on a dead one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use crate::cache::store::{PutError, PutErrorKind};

/// How long PUTs may fail, with none succeeding, before they are no longer tried again.
const OUTAGE: Duration = Duration::from_secs(5);
const MAX_ATTEMPTS: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Once a PUT has timed out: many at once on a slow link would all miss their deadlines.
const PUTS_WHEN_SLOW: usize = 4;

pub struct PutRetry {
    /// Set from the first failure after a success.
    give_up_at: Mutex<Option<Instant>>,
    /// The failures that follow a cause mostly say only that the server is being bypassed.
    first_cause: Mutex<Option<String>>,
    is_slow: AtomicBool,
    permits: (Sender<()>, Receiver<()>),
}

impl Default for PutRetry {
    fn default() -> Self {
        let (give_up_at, first_cause, is_slow) = Default::default();
        Self { give_up_at, first_cause, is_slow, permits: crossbeam_channel::bounded(PUTS_WHEN_SLOW) }
    }
}

impl PutRetry {
    /// Calls `put` until it succeeds or is not worth repeating, and then says why it failed.
    pub fn run(&self, put: impl Fn() -> Result<(), PutError>) -> Result<(), String> {
        let mut attempts = 0;
        loop {
            let Err(PutError { kind, message }) = self.with_permit(&put) else {
                *self.give_up_at.lock() = None;
                return Ok(());
            };
            if kind != PutErrorKind::Bypassed {
                attempts += 1;
                self.first_cause.lock().get_or_insert_with(|| message.clone());
            }
            self.is_slow.fetch_or(kind == PutErrorKind::TimedOut, Relaxed);
            let now = Instant::now();
            if kind == PutErrorKind::Refused {
                *self.give_up_at.lock() = Some(now);
            }
            if now >= *self.give_up_at.lock().get_or_insert(now + OUTAGE) || attempts == MAX_ATTEMPTS {
                return Err(self.first_cause.lock().clone().unwrap_or(message));
            }
            thread::sleep(FIRST_PAUSE * (1 << attempts.saturating_sub(1)));
        }
    }

    fn with_permit<T>(&self, put: impl Fn() -> T) -> T {
        let has_permit = self.is_slow.load(Relaxed) && self.permits.0.send(()).is_ok();
        let result = put();
        if has_permit {
            let _ = self.permits.1.recv();
        }
        result
    }
}
