//! Waiting for a condition, with a deadline, and for a turn at the processors.

use std::sync::Mutex;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long any one step may take. Generous, since the machine may be busy and only a failure waits it out.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `probe` gives a value, or gives up after `limit`.
pub(super) fn poll<T>(limit: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let is_last_try = start.elapsed() > limit;
        let value = probe();
        if value.is_some() || is_last_try {
            return value;
        }
        sleep((start.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
}

#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    match poll(PATIENCE, probe) {
        Some(value) => value,
        None => panic!("gave up waiting: {what}"),
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Puts this thread and the servers that it starts before the other tests, since a lease is kept by being on time.
pub fn take_precedence() -> impl Sized {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock();
    rustix::process::setpriority_process(None, -15).unwrap();
    turn
}
