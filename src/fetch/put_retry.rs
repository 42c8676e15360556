//! How a prefetch waits for PUTs: it rides out a busy or restarting server, and soon gives up on a dead one.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use backon::{BlockingRetryable, ExponentialBuilder, Retryable};

use crate::cache::store::{PutError, PutErrorKind};

/// About 6 s in all, which outlasts a restart and the breaker's longest pause.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(1))
    .with_max_times(9);

#[derive(Default)]
pub struct PutRetry {
    /// Set once a PUT has failed for good, until another succeeds. Meanwhile each is tried once.
    has_given_up: AtomicBool,
    /// The failures that follow a cause mostly say only that the server is being bypassed.
    first_cause: OnceLock<String>,
}

impl PutRetry {
    /// Calls `put` until it succeeds or is not worth repeating, and then says why it failed.
    pub async fn run<F: Future<Output = Result<(), PutError>>>(&self, put: impl FnMut() -> F) -> Result<(), String> {
        self.conclude(put.retry(BACKOFF).when(|error| self.is_worth_repeating(error)).await)
    }

    pub fn run_blocking(&self, put: impl FnMut() -> Result<(), PutError>) -> Result<(), String> {
        let retry = BlockingRetryable::retry(put, BACKOFF).sleep(std::thread::sleep);
        self.conclude(retry.when(|error| self.is_worth_repeating(error)).call())
    }

    fn is_worth_repeating(&self, error: &PutError) -> bool {
        if error.kind != PutErrorKind::Bypassed {
            self.first_cause.get_or_init(|| error.message.clone());
        }
        error.kind != PutErrorKind::Refused && !self.has_given_up.load(Relaxed)
    }

    fn conclude(&self, result: Result<(), PutError>) -> Result<(), String> {
        self.has_given_up.store(result.is_err(), Relaxed);
        result.map_err(|error| self.first_cause.get().cloned().unwrap_or(error.message))
    }
}
