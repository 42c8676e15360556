//! Standing in for the command towards its shell or scheduler: signals go down, each once, and stops come up.
//!
//! The command starts in our process group, where the terminal and `kill -- -PGID` reach it by themselves. A command
//! that makes a group of its own, as `timeout` does, would without us have led that group already, and stayed in it.
//! So its group then gets what ours gets: the signals, and the terminal.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use nix::sys::signalfd::siginfo;
// Rustix's take an id to be positive, but a session or group that began outside our PID namespace has the id 0.
use nix::unistd::{self, getpgid, getpgrp, getsid};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::FileType;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, wait, waitpid};

use super::witness::Witness;
use crate::daemon::exec::{die_with, fork};
use crate::signals::{self, Queue};

const TERMINAL_SIGNALS: [i32; 7] =
    [libc::SIGINT, libc::SIGQUIT, libc::SIGWINCH, libc::SIGHUP, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];
/// Nothing tells us that the command has changed its group. Most do it as they start, so we look often at first.
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const STOPPED_PAUSE: Duration = Duration::from_millis(100);

pub struct Relay<'a> {
    command: Pid,
    signals: &'a Queue,
    witness: Witness,
    leads_group: bool,
    leads_session: bool,
    /// Our terminal, if it is ours to give away.
    terminal: Option<File>,
    /// The last process that watched the command while we were stopped.
    waker: Option<Pid>,
    _kill_switch: (PipeReader, PipeWriter),
}

/// Whether another process of our group may be reading our output, and need the terminal as `less` does.
pub fn is_in_pipeline() -> bool {
    let is_pipe = |stream: BorrowedFd| {
        let kind = rustix::fs::fstat(stream).map(|status| FileType::from_raw_mode(status.st_mode));
        matches!(kind, Ok(FileType::Fifo | FileType::Socket))
    };
    is_pipe(rustix::stdio::stdout()) || is_pipe(rustix::stdio::stderr())
}

impl<'a> Relay<'a> {
    pub fn new(command: Pid, signals: &'a Queue, is_in_pipeline: bool) -> io::Result<Self> {
        let leads_group = getpgrp() == unistd::getpid();
        let terminal = if leads_group && !is_in_pipeline { File::open("/dev/tty").ok() } else { None };
        Ok(Self {
            _kill_switch: kill_when_closed(command)?,
            witness: Witness::start(),
            leads_session: getsid(None) == Ok(unistd::getpid()),
            waker: None,
            command,
            signals,
            leads_group,
            terminal,
        })
    }

    /// Returns when the command has ended.
    pub fn run(mut self) -> io::Result<ExitStatus> {
        let began = Instant::now();
        loop {
            if let Some(status) = self.command_status()? {
                let Some(signal) = status.stopped_signal() else { return Ok(status) };
                let wants_terminal = [libc::SIGTTIN, libc::SIGTTOU].contains(&signal);
                if !(wants_terminal && self.hand_terminal_over()) {
                    self.stop_likewise(signal);
                }
            }
            self.hand_terminal_over();
            if let Some(signal) = self.signals.take() {
                self.pass_on(&signal);
                continue;
            }
            self.witness.forget_stale_signals();
            let pause = match self.terminal {
                Some(_) => (began.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
                None => LONGEST_PAUSE,
            };
            let _ = poll(&mut [PollFd::new(self.signals, PollFlags::IN)], Timespec::try_from(pause).ok().as_ref());
        }
    }

    /// Whether it has ended or stopped since the last call.
    fn command_status(&mut self) -> io::Result<Option<ExitStatus>> {
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED;
        loop {
            // The first process of a container inherits every orphan.
            let changed = if getpid().is_init() { wait(options) } else { waitpid(Some(self.command), options) };
            match changed? {
                None => return Ok(None),
                Some((child, status)) if child == self.command => {
                    return Ok(Some(ExitStatus::from_raw(status.as_raw())));
                }
                Some((_, status)) if status.stopped() => {}
                Some((child, _)) => self.witness.note_reaped(child),
            }
        }
    }

    fn command_group(&self) -> Option<i32> {
        getpgid(Some(unistd::Pid::from_raw(self.command.as_raw_pid()))).ok().map(unistd::Pid::as_raw)
    }

    /// Whether the command leads a group that, without us, would be the one that we lead.
    fn has_taken_our_place(&self) -> bool {
        self.leads_group && self.command_group() == Some(self.command.as_raw_pid())
    }

    /// False if there was nothing to do.
    fn hand_terminal_over(&self) -> bool {
        let Some(terminal) = &self.terminal else { return false };
        let is_due = self.has_taken_our_place() && rustix::termios::tcgetpgrp(terminal) == Ok(getpid());
        if !is_due || rustix::termios::tcsetpgrp(terminal, self.command).is_err() {
            return false;
        }
        // Whoever has used the terminal meanwhile was stopped for it.
        send(-self.command.as_raw_pid(), libc::SIGCONT);
        true
    }

    fn pass_on(&mut self, signal: &siginfo) {
        let number = signal.ssi_signo as i32;
        let sender = Pid::from_raw(signal.ssi_pid as i32);
        if number == libc::SIGCHLD || (self.waker.is_some() && sender == self.waker) {
            return;
        }
        // A terminal signals the whole group, except that it hangs up on the session's leader alone.
        let is_from_terminal = TERMINAL_SIGNALS.contains(&number)
            && signal.ssi_code == libc::SI_KERNEL
            && !(number == libc::SIGHUP && self.leads_session);
        let is_for_group = self.witness.has_had(number) || is_from_terminal;
        if sender == Some(self.command) {
            return;
        }
        if is_for_group && self.has_taken_our_place() {
            send(-self.command.as_raw_pid(), number);
        } else if !is_for_group {
            send(self.command.as_raw_pid(), number);
        }
    }

    /// Returns once we have been continued, or the command has.
    fn stop_likewise(&mut self, signal: i32) {
        let (relay, command) = (getpid(), self.command);
        // Without a waker we could stay stopped after the command has ended.
        let Ok(waker) = fork(|| wake_with(command, relay)) else { return };
        self.waker = Some(waker);
        signals::take_default_action(signal);
        let _ = kill_process(waker, Signal::KILL);
        let _ = waitpid(Some(waker), WaitOptions::empty());
        // No shell is above a session's leader, so the kernel ignores the terminal's stops for it, as for the command.
        if self.leads_session && signal != libc::SIGSTOP {
            send(-command.as_raw_pid(), libc::SIGCONT);
        }
    }
}

/// Continues `relay` when someone has continued or killed `command` alone.
fn wake_with(command: Pid, relay: Pid) -> anyhow::Result<ExitCode> {
    die_with(relay)?;
    rustix::process::setpgid(None, None)?;
    loop {
        std::thread::sleep(STOPPED_PAUSE);
        let state = crate::source::process_status(command.as_raw_pid() as u32, "State");
        if state.is_some_and(|state| !state.starts_with(['T', 't'])) {
            kill_process(relay, Signal::CONT)?;
        }
    }
}

/// To the command or, negated, its group.
fn send(target: i32, signal: i32) {
    // SAFETY: the command is our child, and has not been reaped. Real-time signals have no name in rustix.
    unsafe { libc::kill(target, signal) };
}

/// Passes on our SIGKILL. A parent-death signal is lost when the command changes its user, and this is not.
fn kill_when_closed(command: Pid) -> io::Result<(PipeReader, PipeWriter)> {
    const F_SETSIG: i32 = 10;
    let ends = io::pipe()?;
    // Whichever end closes first, the other tells its owner.
    for end in [ends.0.as_raw_fd(), ends.1.as_raw_fd()] {
        for (setting, value) in
            [(libc::F_SETOWN, command.as_raw_pid()), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)]
        {
            // SAFETY: each takes an integer. A kernel that refuses leaves us the parent-death signal.
            unsafe { libc::fcntl(end, setting, value) };
        }
    }
    Ok(ends)
}
