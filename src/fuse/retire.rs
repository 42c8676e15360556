//! Brings a worker to a point at which it can exit and fail no request.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::bail;

use super::dispatch::Dispatcher;
use super::gate::Position;
use super::journal::Effect;
use super::session::Session;
use super::threads;
use crate::stats::Op;

const ROUNDS: u32 = 10;
/// Callers wait this long while a round fails, or twice that if the request threads are slow to stop.
const ROUND: Duration = Duration::from_secs(1);
const LOOK_INTERVAL: Duration = Duration::from_millis(1);

/// On an error, all the sessions serve on.
pub fn retire(sessions: &[&Session]) -> anyhow::Result<()> {
    let worker = RetiringWorker { sessions };
    let can_resend = worker.dispatchers().all(|dispatcher| dispatcher.can_resend);
    for _ in 0..ROUNDS {
        let deadline = Instant::now() + ROUND;
        let may_exit = if can_resend { worker.finish_changes(deadline) } else { worker.finish_all(deadline) };
        if may_exit {
            return Ok(());
        }
        // What is running may be waiting for a request that we have not read.
        worker.set_gates(Position::Open);
        threads::wake();
        thread::sleep(ROUND / 10);
    }
    if !can_resend && worker.running().any(|effect| effect == Effect::LockWait) {
        bail!("a process is waiting for a lock, which only Linux 6.9 can carry over; try again when it has it");
    }
    bail!("a request has been waiting for the source for over {ROUNDS} s; try again when that answers")
}

struct RetiringWorker<'a> {
    sessions: &'a [&'a Session],
}

impl RetiringWorker<'_> {
    fn dispatchers(&self) -> impl Iterator<Item = &Dispatcher> {
        self.sessions.iter().map(|session| session.dispatcher)
    }

    fn running(&self) -> impl Iterator<Item = Effect> {
        self.dispatchers().flat_map(|dispatcher| dispatcher.journal.running())
    }

    fn set_gates(&self, position: Position) {
        for dispatcher in self.dispatchers() {
            dispatcher.gate.set(position);
        }
    }

    /// For a kernel that resends: only a change must not be cut off. Other requests have until the deadline.
    fn finish_changes(&self, deadline: Instant) -> bool {
        loop {
            self.set_gates(Position::Closing);
            thread::sleep(LOOK_INTERVAL);
            let is_last_look = Instant::now() >= deadline;
            if !is_last_look && self.running().any(|effect| effect != Effect::LockWait) {
                continue;
            }
            self.set_gates(Position::Shut);
            if !self.running().any(|effect| effect == Effect::Change) {
                return true;
            }
            if is_last_look {
                return false;
            }
        }
    }

    /// For a kernel that does not: every request that was read must be answered, and no other read.
    ///
    /// A lock needs other requests to be read: its holder's unlock, and those that hold a directory whose names it
    /// expires. So that a stream of locks cannot keep the gates open, their replies go out last.
    fn finish_all(&self, deadline: Instant) -> bool {
        for dispatcher in self.dispatchers() {
            dispatcher.lock_replies.start_holding();
        }
        let has_stopped = self.stop_reading_when_idle(deadline);
        for dispatcher in self.dispatchers() {
            dispatcher.lock_replies.release();
        }
        has_stopped && self.running().next().is_none()
    }

    fn stop_reading_when_idle(&self, deadline: Instant) -> bool {
        let mut were_threads_diverted = false;
        while Instant::now() < deadline {
            if self.dispatchers().any(is_working_on_lock) {
                self.set_gates(Position::Open);
                if std::mem::take(&mut were_threads_diverted) {
                    threads::wake();
                }
            } else {
                self.set_gates(Position::Closing);
            }
            thread::sleep(LOOK_INTERVAL);
            if !self.dispatchers().all(is_idle) {
                continue;
            }
            self.set_gates(Position::Shut);
            were_threads_diverted = true;
            if self.divert_threads() && self.dispatchers().all(is_idle) {
                return true;
            }
        }
        false
    }

    /// Moves the idle threads from the device to a silent socket. False if one of them may have got a request first.
    fn divert_threads(&self) -> bool {
        let sockets: Vec<_> = self.sessions.iter().map_while(|session| session.divert().ok()).collect();
        threads::wake();
        let mut have_moved = sockets.len() == self.sessions.len() && threads::fall_asleep_within(ROUND);
        for (session, socket) in self.sessions.iter().zip(&sockets) {
            have_moved &= session.end_diversion(socket).is_ok();
        }
        have_moved
    }
}

fn is_working_on_lock(dispatcher: &Dispatcher) -> bool {
    dispatcher.journal.count_running(Op::Lock as u8) > dispatcher.lock_replies.count()
}

/// Whether all that is left to do is to send the replies that are held.
fn is_idle(dispatcher: &Dispatcher) -> bool {
    dispatcher.journal.running().count() <= dispatcher.lock_replies.count()
}
