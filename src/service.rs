//! What the mount's daemon and the cache server both do as long-running services.

use std::io;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;

/// Raises the limit on open descriptors as far as allowed. If that is refused, pools adapt to what there is.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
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
