//! Lets a command or a start-up leave a call behind that the disk does not answer. A fetch has a deadline of its own.

use std::cell::OnceCell;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, bounded};

/// A sound disk under heavy load stalls for a second or two.
const DEADLINE_SECONDS: u32 = 3;

thread_local! {
    static HAS_PROGRESSED: OnceCell<Arc<AtomicBool>> = const { OnceCell::new() };
}

pub fn no_answer() -> io::Error {
    io::Error::new(ErrorKind::TimedOut, "the disk does not answer")
}

/// Tells whoever waits for this thread that its call is long, but not stuck.
pub fn note_progress() {
    HAS_PROGRESSED.with(|flag| {
        if let Some(flag) = flag.get() {
            flag.store(true, Relaxed);
        }
    });
}

/// Makes the call on a thread of its own. Fails with [`no_answer`] once it has stood still for the deadline.
pub fn run<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    let (reply, answer) = bounded(1);
    let has_progressed = Arc::new(AtomicBool::new(false));
    let flag = has_progressed.clone();
    thread::Builder::new().name("disk call".into()).spawn(move || {
        HAS_PROGRESSED.with(|own| _ = own.set(flag));
        // Nobody listens after the deadline.
        let _ = reply.send(call());
    })?;
    // Waits are counted rather than time, so that a process that was stopped wakes to no false alarm.
    let mut seconds_still = 0;
    while seconds_still < DEADLINE_SECONDS {
        match answer.recv_timeout(Duration::from_secs(1)) {
            Ok(outcome) => return Ok(outcome),
            Err(RecvTimeoutError::Disconnected) => return Err(io::Error::other("the call ended without an answer")),
            Err(RecvTimeoutError::Timeout) if has_progressed.swap(false, Relaxed) => seconds_still = 0,
            Err(RecvTimeoutError::Timeout) => seconds_still += 1,
        }
    }
    Err(no_answer())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn call_that_stands_still_is_left_behind_and_one_that_progresses_is_not() {
        let (_release, released) = bounded::<()>(0);
        let stuck = thread::spawn(|| run(move || released.recv()));
        let busy = run(move || {
            while !stuck.is_finished() {
                note_progress();
                thread::sleep(Duration::from_millis(10));
            }
            stuck.join().unwrap()
        });
        assert_eq!(busy.unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
    }
}
