//! Passing the signals of `warmfs run` on to its command, each just once.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
// Rustix's take an id to be positive, but a session or group that began outside our PID namespace has the id 0.
use nix::unistd::{getpgid, getpgrp, getpid, getsid};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, WaitOptions, wait, waitpid};

/// How long a scheduler may take from one process to the next.
const SWEEP: Duration = Duration::from_millis(100);
/// What the witness has had for this long, and we have not, was meant for it alone.
const STALE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// Returns when the command has ended. `signals` must be blocked.
pub fn pass_signals_on(command: Pid, signals: &SigSet) -> anyhow::Result<ExitStatus> {
    let signals = SignalFd::with_flags(signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let (_tie, mut witness) = (kill_when_closed(command)?, Witness::start());
    let leads_session = getsid(None) == Ok(getpid());
    loop {
        // The first process of a container inherits every orphan.
        let reap = || {
            if getpid().as_raw() == 1 { wait(WaitOptions::NOHANG) } else { waitpid(Some(command), WaitOptions::NOHANG) }
        };
        while let Some((child, status)) = reap()? {
            if child == command {
                return Ok(ExitStatus::from_raw(status.as_raw()));
            }
            witness.process.take_if(|process| Pid::from_child(process) == child);
        }
        let had_any = witness.signals() != 0;
        if poll(&mut [PollFd::new(&signals, PollFlags::IN)], Some(&STALE)) == Ok(0) && had_any {
            witness = Witness::start();
        }
        let Ok(Some(signal)) = signals.read_signal() else { continue };
        let number = signal.ssi_signo as i32;
        if number == libc::SIGCHLD {
            continue;
        }
        let is_for_all = witness.confirms(number) && is_in_our_group(command);
        // A terminal signals the whole group, the command included, except that it hangs up on the leader alone.
        let is_from_terminal = [libc::SIGINT, libc::SIGQUIT, libc::SIGWINCH, libc::SIGHUP].contains(&number)
            && signal.ssi_code == libc::SI_KERNEL
            && !(number == libc::SIGHUP && leads_session);
        if !is_for_all && !is_from_terminal && signal.ssi_pid as i32 != command.as_raw_pid() {
            // SAFETY: it is our child, and has not been reaped. Real-time signals have no name in rustix.
            unsafe { libc::kill(command.as_raw_pid(), number) };
        }
    }
}

fn is_in_our_group(process: Pid) -> bool {
    getpgid(Some(nix::unistd::Pid::from_raw(process.as_raw_pid()))) == Ok(getpgrp())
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

/// An idle process beside the command, with our signals blocked. What is pending in it went to the whole group or
/// job, so the command has it too. It is `cat`, since `pkill warmfs` must not find it. Without one, all is passed on.
struct Witness {
    process: Option<Child>,
    /// What its predecessors had, and we have not yet asked about.
    inherited: u64,
}

impl Witness {
    fn start() -> Self {
        let mut cat = Command::new("/bin/cat");
        cat.current_dir("/").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self { process: cat.spawn().ok(), inherited: 0 }
    }

    /// One bit for each, from the lowest.
    fn signals(&self) -> u64 {
        let pending = self.process.as_ref().and_then(|process| crate::source::process_status(process.id(), "ShdPnd"));
        self.inherited | pending.and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0)
    }

    fn confirms(&mut self, number: i32) -> bool {
        let (bit, began) = (1 << (number - 1), Instant::now());
        while self.signals() & bit == 0 {
            if began.elapsed() > SWEEP {
                return false;
            }
            std::thread::sleep(SWEEP / 20);
        }
        // A pending signal cannot be taken back, so the next needs a new process.
        let mut next = Self::start();
        next.inherited = self.signals() & !bit;
        *self = next;
        true
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }
}
