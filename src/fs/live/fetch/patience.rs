//! How a prefetch waits for PUTs: it rides out a busy or restarting server, and soon gives up on a dead one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;
use reqwest::StatusCode;

use crate::cache::http::Failure;

/// How long PUTs may fail, with none succeeding, before they are no longer tried again.
const OUTAGE: Duration = Duration::from_secs(5);
const MAX_ATTEMPTS: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Once a PUT has timed out: many at once on a slow link would all miss their deadlines.
const PUTS_WHEN_SLOW: usize = 4;

pub struct Patience {
    /// Set from the first failure after a success.
    give_up_at: Mutex<Option<Instant>>,
    /// The failures that follow a cause mostly say only that the server is being bypassed.
    first_cause: Mutex<Option<String>>,
    is_slow: AtomicBool,
    turns: (Sender<()>, Receiver<()>),
}

impl Default for Patience {
    fn default() -> Self {
        let (give_up_at, first_cause, is_slow) = Default::default();
        Self { give_up_at, first_cause, is_slow, turns: crossbeam_channel::bounded(PUTS_WHEN_SLOW) }
    }
}

impl Patience {
    /// Calls `put` until it succeeds or is not worth repeating, and then says why it failed.
    pub fn persist(&self, put: impl Fn() -> Result<(), Failure>) -> Result<(), String> {
        let mut attempts = 0;
        loop {
            let Err(failure) = self.in_turn(&put) else {
                *self.give_up_at.lock() = None;
                return Ok(());
            };
            let was_sent = !matches!(failure, Failure::Bypassed);
            attempts += u32::from(was_sent);
            if was_sent {
                self.first_cause.lock().get_or_insert_with(|| failure.to_string());
            }
            self.is_slow.fetch_or(matches!(&failure, Failure::Request(error) if error.is_timeout()), Relaxed);
            let now = Instant::now();
            if is_refusal(&failure) {
                *self.give_up_at.lock() = Some(now);
            }
            if now >= *self.give_up_at.lock().get_or_insert(now + OUTAGE) || attempts == MAX_ATTEMPTS {
                return Err(self.first_cause.lock().clone().unwrap_or_else(|| failure.to_string()));
            }
            thread::sleep(FIRST_PAUSE * (1 << attempts.saturating_sub(1)));
        }
    }

    fn in_turn<T>(&self, put: impl Fn() -> T) -> T {
        let has_turn = self.is_slow.load(Relaxed) && self.turns.0.send(()).is_ok();
        let result = put();
        if has_turn {
            let _ = self.turns.1.recv();
        }
        result
    }
}

/// Whether the server would say the same again.
fn is_refusal(failure: &Failure) -> bool {
    let Failure::Status(status) = failure else { return false };
    !matches!(
        *status,
        StatusCode::REQUEST_TIMEOUT
            | StatusCode::TOO_MANY_REQUESTS
            | StatusCode::INTERNAL_SERVER_ERROR
            | StatusCode::BAD_GATEWAY
            | StatusCode::SERVICE_UNAVAILABLE
            | StatusCode::GATEWAY_TIMEOUT
    )
}
