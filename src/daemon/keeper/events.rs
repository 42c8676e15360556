//! All that the keeper waits for, in one place. It never waits for the source, the caches or the mount.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigHandler, SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, WaitOptions};

use crate::daemon::child::Child;
use crate::daemon::exec::Fd;
use crate::daemon::link::{Link, Order, Report};
use crate::daemon::state::MountState;
use crate::{control, fuse};

const TICK: Duration = Duration::from_millis(200);

pub enum Event {
    Report(Report, Vec<OwnedFd>),
    /// All that the worker reported has been heard.
    WorkerDied(ExitStatus),
    OtherChildEnded(Pid, ExitStatus),
    Signal(Signal),
    /// The lifeline has something to read.
    Lifeline,
    Tick,
}

pub struct Events {
    signals: SignalFd,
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
        self.call.iter().for_each(|(call, link)| link.tell(&Order::Done { call: *call, is_ok: true }));
    }
}

impl Events {
    /// From here on signals wait for us. SIGXFSZ is among them only so that a write past the limit fails.
    pub fn new() -> nix::Result<Self> {
        use Signal::*;
        let heard = SigSet::from_iter([SIGINT, SIGTERM, SIGHUP, SIGXFSZ, SIGCHLD]);
        heard.thread_block()?;
        // SAFETY: it installs no handler. Were the signal ignored, children would leave no status.
        unsafe { nix::sys::signal::signal(SIGCHLD, SigHandler::SigDfl) }?;
        let signals = SignalFd::with_flags(&heard, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        Ok(Self { signals, queue: VecDeque::new(), next_tick: Instant::now() + TICK, closing: Arc::default() })
    }

    /// Whether an `exec` would lose nothing.
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && Arc::strong_count(&self.closing) == 1
    }

    /// Meanwhile keeps what the worker asks us to keep.
    pub fn next(&mut self, worker: &mut Child, state: &mut MountState, lifeline: Option<&Link>) -> Event {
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
                if !fuse::is_connected(&state.device) {
                    control::socket::close(&state.control_socket);
                }
                return Event::Tick;
            };
            let sources =
                [Some(self.signals.as_fd()), is_link_open.then(|| worker.link.as_fd()), lifeline.map(Link::as_fd)];
            let mut polled: Vec<_> =
                sources.iter().flatten().map(|source| PollFd::new(source, PollFlags::IN)).collect();
            let _ = poll(&mut polled, Timespec::try_from(timeout).ok().as_ref());
            let mut answers = polled.iter().map(|source| !source.revents().is_empty());
            let [has_signal, has_report, has_word] =
                sources.map(|source| source.is_some() && answers.next() == Some(true));
            if has_report {
                is_link_open = self.hear(worker, state);
            }
            if has_signal {
                self.take_signals(worker);
            }
            self.queue.extend(has_word.then_some(Event::Lifeline));
        }
    }

    fn take_signals(&mut self, worker: &mut Child) {
        while let Ok(Some(signal)) = self.signals.read_signal() {
            let signal = Signal::try_from(signal.ssi_signo as i32).ok();
            self.queue.extend(
                signal.filter(|signal| ![Signal::SIGCHLD, Signal::SIGXFSZ].contains(signal)).map(Event::Signal),
            );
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
    fn hear(&mut self, worker: &mut Child, state: &mut MountState) -> bool {
        let Some((report, mut descriptors)) = worker.link.receive() else { return false };
        match report {
            Some(Report::Hold { call, id }) => {
                let is_ok = !descriptors.is_empty();
                let replaced = descriptors.pop().and_then(|descriptor| state.held.insert(id, Fd(descriptor)));
                self.close(replaced, None);
                worker.link.tell(&Order::Done { call, is_ok });
            }
            Some(Report::Release { call, id }) => match worker.link.try_clone() {
                Ok(link) => self.close(state.held.remove(&id), Some((call, link))),
                // We are out of descriptors, which this will mend.
                Err(_) => {
                    state.held.remove(&id);
                    worker.link.tell(&Order::Done { call, is_ok: true });
                }
            },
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
