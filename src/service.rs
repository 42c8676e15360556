//! What the mount's daemon and the cache server both do as long-running services.

use std::io;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit, test_kill_process, waitpid};
use sd_notify::NotifyState;

/// Raises the limit on open descriptors as far as allowed. If that is refused, pools adapt to what there is.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// False if the process still runs after `patience`. It looks in /proc, since Linux 4.18 has no pidfd.
pub fn wait_for_exit(pid: Pid, patience: Duration) -> bool {
    let (began, process) = (Instant::now(), crate::source::process(pid.as_raw_pid() as u32));
    let runs = || match &process {
        Some(process) => process.stat().is_ok_and(|stat| stat.state != 'Z' || stat.num_threads > 1),
        // A child of ours would stay a zombie.
        None => !matches!(waitpid(Some(pid), WaitOptions::NOHANG), Ok(Some(_))) && test_kill_process(pid).is_ok(),
    };
    while runs() {
        if began.elapsed() > patience {
            return false;
        }
        std::thread::sleep((began.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
    true
}

/// Gives up on a call that hangs, and leaves it its thread.
pub fn within<T: Send + 'static>(patience: Duration, call: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    let (answer, answered) = crossbeam_channel::bounded(1);
    std::thread::Builder::new().spawn(move || drop(answer.send(call())))?;
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {patience:?}"));
    answered.recv_timeout(patience).map_err(late)
}

pub fn notify_systemd(state: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(state) {
        log::warn!("cannot notify systemd: {error}");
    }
}
