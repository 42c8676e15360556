//! All handling of signals. Each arrives as an event in ordinary code, so no handler ever runs any of ours.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::signal::{SigHandler, SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};

/// Signals that wait until they are taken. They stay blocked, and pending, through `exec`.
pub struct Queue(SignalFd);

impl Queue {
    /// Call it before any thread is started, or that thread would get the signals.
    pub fn new(signals: &SigSet) -> io::Result<Self> {
        signals.thread_block()?;
        if signals.contains(Signal::SIGCHLD) {
            // Were it ignored, children would leave no status.
            restore_default(libc::SIGCHLD);
        }
        Ok(Self(SignalFd::with_flags(signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?))
    }

    pub fn take(&self) -> Option<siginfo> {
        self.0.read_signal().ok().flatten()
    }
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// For a command that has threads and children: calls `react` for each of these signals, on a thread of its own.
pub fn on_signal(signals: &[i32], react: impl FnMut(i32) + Send + 'static) -> io::Result<()> {
    let mut signals = signal_hook::iterator::Signals::new(signals)?;
    std::thread::Builder::new().name("signals".into()).spawn(move || signals.forever().for_each(react))?;
    Ok(())
}

/// Has this signal do nothing but restart the system call of the thread that gets it.
pub fn make_harmless(signal: i32) -> io::Result<()> {
    // SAFETY: the handler does nothing.
    unsafe { signal_hook::low_level::register(signal, || ()) }.map(drop)
}

pub fn restore_default(signal: i32) {
    // SAFETY: it installs no handler. Real-time signals have no name in nix.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

pub fn ignore(signal: Signal) {
    // SAFETY: it installs no handler.
    let _ = unsafe { nix::sys::signal::signal(signal, SigHandler::SigIgn) };
}

/// Takes a signal's default action, even if it is blocked. Returns if that is not to die, as after a stop.
pub fn take_default_action(signal: i32) {
    restore_default(signal);
    let mut only = *SigSet::empty().as_ref();
    let mut before = only;
    // SAFETY: both sets are initialised.
    unsafe {
        libc::sigaddset(&mut only, signal);
        libc::raise(signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, &mut before);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
    }
}
