//! All that the keeper waits for, in one place. It never waits for the source, the caches or the mount.

use std::collections::VecDeque;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, WaitOptions};

use crate::daemon::child::Child;
use crate::daemon::exec::Fd;
use crate::daemon::link::{Link, Order, Report};
use crate::daemon::state::State;
use crate::service::descriptor_limit;
use crate::{control, signals};

const TICK: Duration = Duration::from_millis(200);
/// Descriptors that a job's open files may not take. Each new worker gets all those files, and needs its own besides.
const RESERVED_DESCRIPTORS: u64 = 80;
const RESERVED_PER_MOUNT: u64 = 16;

pub enum Event {
    Report(Report, Vec<OwnedFd>),
    /// All that the worker reported has been heard.
    WorkerDied(ExitStatus),
    OtherChildEnded(Pid, ExitStatus),
    Signal(Signal),
    /// One of the caller's sockets has something to read.
    Socket,
    Tick,
}

pub struct Events {
    signals: signals::Queue,
    queue: VecDeque<Event>,
    next_tick: Instant,
    /// Each descriptor that is being closed holds a reference.
    closing: Arc<()>,
}

/// A descriptor on its way out, and the worker's call that waits for that.
struct Closing {
    descriptor: Option<Fd>,
    call: Option<(u64, Link)>,
    _counted: Arc<()>,
}

impl Drop for Closing {
    fn drop(&mut self) {
        self.descriptor = None;
        if let Some((call, link)) = &self.call {
            link.tell(&Order::Done { call: *call, is_ok: true });
        }
    }
}

impl Events {
    /// From here on signals wait for us. SIGXFSZ is among them only so that a write past the limit fails.
    pub fn new() -> std::io::Result<Self> {
        use Signal::*;
        let signals = signals::Queue::new(&SigSet::from_iter([SIGINT, SIGTERM, SIGHUP, SIGXFSZ, SIGCHLD]))?;
        Ok(Self { signals, queue: VecDeque::new(), next_tick: Instant::now() + TICK, closing: Arc::default() })
    }

    /// Whether an `exec` would lose nothing.
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && Arc::strong_count(&self.closing) == 1
    }

    /// Meanwhile keeps what the worker asks us to keep.
    pub fn next(&mut self, worker: &mut Child, state: &mut State, sockets: &[BorrowedFd]) -> Event {
        let mut is_link_open = true;
        loop {
            if let Some(event) = self.queue.pop_front() {
                return event;
            }
            if let Some(status) = worker.status() {
                if !(worker.link.is_ready(Duration::ZERO) && self.hear(worker, state)) {
                    return Event::WorkerDied(status);
                }
                continue;
            }
            let Some(timeout) = self.next_tick.checked_duration_since(Instant::now()) else {
                self.next_tick = Instant::now() + TICK;
                worker.look_for_stuck_exit();
                // The worker may be in no state to, and the next mount may get the device number.
                for mount in state.mounts.iter().filter(|mount| !mount.is_connected()) {
                    control::socket::close(&mount.control_socket);
                }
                return Event::Tick;
            };
            let mut polled = vec![PollFd::new(&self.signals, PollFlags::IN)];
            polled.extend(sockets.iter().map(|socket| PollFd::new(socket, PollFlags::IN)));
            if is_link_open {
                polled.push(PollFd::new(&worker.link, PollFlags::IN));
            }
            let _ = poll(&mut polled, Timespec::try_from(timeout).ok().as_ref());
            let is_ready: Vec<_> = polled.iter().map(|source| !source.revents().is_empty()).collect();
            let has_signal = is_ready[0];
            let has_message = is_ready[1..=sockets.len()].contains(&true);
            let has_report = is_ready.get(1 + sockets.len()) == Some(&true);
            if has_report {
                is_link_open = self.hear(worker, state);
            }
            if has_signal {
                self.take_signals(worker);
            }
            if has_message {
                self.queue.push_back(Event::Socket);
            }
        }
    }

    fn take_signals(&mut self, worker: &mut Child) {
        while let Some(signal) = self.signals.take() {
            if let Ok(signal @ (Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP)) =
                Signal::try_from(signal.ssi_signo as i32)
            {
                self.queue.push_back(Event::Signal(signal));
            }
        }
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let status = ExitStatus::from_raw(status.as_raw());
            if pid == worker.pid {
                worker.note_reaped(status);
            } else {
                self.queue.push_back(Event::OtherChildEnded(pid, status));
            }
        }
    }

    /// False if the link is closed.
    fn hear(&mut self, worker: &mut Child, state: &mut State) -> bool {
        let Some((report, mut descriptors)) = worker.link.receive() else { return false };
        match report {
            Some(Report::Hold { call, mount, id }) => {
                let has_room = has_room_to_hold(state);
                let descriptor = descriptors.pop().map(Fd);
                let (is_ok, unwanted) = match (descriptor, state.mounts.get_mut(mount)) {
                    (Some(descriptor), Some(mount)) if has_room || mount.held.contains_key(&id) => {
                        (true, mount.held.insert(id, descriptor))
                    }
                    (descriptor, _) => (false, descriptor),
                };
                self.close(unwanted, None);
                worker.link.tell(&Order::Done { call, is_ok });
            }
            Some(Report::Release { call, mount, id }) => {
                let released = state.mounts.get_mut(mount).and_then(|mount| mount.held.remove(&id));
                match worker.link.try_clone() {
                    Ok(link) => self.close(released, Some((call, link))),
                    // We are out of descriptors, which this will mend.
                    Err(_) => {
                        drop(released);
                        worker.link.tell(&Order::Done { call, is_ok: true });
                    }
                }
            }
            Some(Report::Trace(trace)) => {
                let replaced = std::mem::replace(&mut state.trace, trace.zip(descriptors.pop().map(Fd)));
                self.close(replaced.map(|(_, file)| file), None);
            }
            Some(Report::Failed(reason)) => worker.last_words = Some(reason),
            Some(report) => self.queue.push_back(Event::Report(report, descriptors)),
            None => {}
        }
        true
    }

    /// Closing a file of the source may wait for it.
    fn close(&self, descriptor: Option<Fd>, call: Option<(u64, Link)>) {
        let closing = Closing { descriptor, call, _counted: self.closing.clone() };
        if closing.descriptor.is_some() {
            // Without a thread it is dropped here.
            let _ = std::thread::Builder::new().stack_size(64 << 10).spawn(move || drop(closing));
        }
    }
}

fn has_room_to_hold(state: &State) -> bool {
    let held: usize = state.mounts.iter().map(|mount| mount.held.len()).sum();
    let reserved = RESERVED_DESCRIPTORS + RESERVED_PER_MOUNT * state.mounts.len() as u64;
    let limit = descriptor_limit();
    held as u64 + reserved.min(limit / 2) < limit
}
