//! What the shell handed down and Rust's runtime changes before `main`. The command gets it back.

use std::sync::OnceLock;

use nix::sys::signal::Signal;

use crate::signals;

struct Inherited {
    /// The runtime opens /dev/null for each.
    closed_streams: [bool; 3],
    /// The runtime ignores SIGPIPE, and we need SIGCHLD.
    ignored: [(Signal, bool); 2],
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static RECORD_BEFORE_MAIN: extern "C" fn() = record;

extern "C" fn record() {
    // SAFETY: the kernel checks the number.
    let is_closed = |stream| unsafe { libc::fcntl(stream, libc::F_GETFD) } < 0;
    let is_ignored = |signal: Signal| {
        // SAFETY: all zeros is a valid `sigaction`, and the call only fills it.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal as i32, std::ptr::null(), &mut action);
            action.sa_sigaction == libc::SIG_IGN
        }
    };
    let ignored = [Signal::SIGPIPE, Signal::SIGCHLD].map(|signal| (signal, is_ignored(signal)));
    INHERITED.get_or_init(|| Inherited { closed_streams: [0, 1, 2].map(is_closed), ignored });
}

/// Call it just before `exec`.
pub fn restore() {
    let Some(inherited) = INHERITED.get() else { return };
    for (stream, was_closed) in (0..).zip(inherited.closed_streams) {
        if was_closed {
            // SAFETY: it takes an integer.
            unsafe { libc::fcntl(stream, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    for (signal, was_ignored) in inherited.ignored {
        if was_ignored {
            signals::ignore(signal);
        }
    }
}
