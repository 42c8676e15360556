//! What the mount's daemon and the cache server both do as long-running services.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};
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
    let (began, process) = (Instant::now(), procfs::process::Process::new(pid.as_raw_pid()));
    while process
        .as_ref()
        .is_ok_and(|process| process.stat().is_ok_and(|stat| stat.state != 'Z' || stat.num_threads > 1))
    {
        if began.elapsed() > patience {
            return false;
        }
        std::thread::sleep((began.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
    true
}

pub fn notify_systemd(state: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(state) {
        log::warn!("cannot notify systemd: {error}");
    }
}
