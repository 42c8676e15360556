//! Brings a worker to a point at which it can exit and fail no request.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::bail;

use super::dispatch::Dispatcher;
use super::gate::Position;
use super::journal::{Effect, Running};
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
    if !can_resend && worker.running().any(|request| request.effect == Effect::LockWait) {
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

    fn running(&self) -> impl Iterator<Item = Running> {
        self.dispatchers().flat_map(|dispatcher| dispatcher.journal.running())
    }

    /// The requests that lack more than the sending of a reply that is held.
    fn unfinished(&self) -> impl Iterator<Item = Running> {
        self.dispatchers().flat_map(|dispatcher| {
            dispatcher.journal.running().filter(|request| !dispatcher.lock_replies.contains(request.id))
        })
    }

    fn is_idle(&self) -> bool {
        self.unfinished().next().is_none()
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
            if !is_last_look && self.running().any(|request| request.effect != Effect::LockWait) {
                continue;
            }
            self.set_gates(Position::Shut);
            if !self.running().any(|request| request.effect == Effect::Change) {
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
            dispatcher.lock_replies.stop_holding();
        }
        has_stopped && self.running().next().is_none()
    }

    fn stop_reading_when_idle(&self, deadline: Instant) -> bool {
        let mut were_threads_diverted = false;
        while Instant::now() < deadline {
            if self.unfinished().any(|request| request.op == Op::Lock as u8) {
                self.set_gates(Position::Open);
                if std::mem::take(&mut were_threads_diverted) {
                    threads::wake();
                }
            } else {
                self.set_gates(Position::Closing);
            }
            thread::sleep(LOOK_INTERVAL);
            if !self.is_idle() {
                continue;
            }
            self.set_gates(Position::Shut);
            // One may have slipped through the gate meanwhile, and its reply must not go to a socket.
            if !self.is_idle() {
                continue;
            }
            were_threads_diverted = true;
            if self.divert_threads() && self.is_idle() {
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
