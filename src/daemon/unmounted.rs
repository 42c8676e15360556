//! Working on the cache of a directory that nothing has mounted: the command is its own daemon for one request.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use super::assemble::Caches;
use super::settings::Settings;
use super::worker::DRAIN_AFTER_UNMOUNT;
use crate::control::{Connection, Handler, Supervisor};
use crate::fs::Handover;
use crate::service::raise_descriptor_limit;

/// Dropping it waits for what is on its way to the disk and the remote.
pub struct Unmounted(Arc<Handler>);

struct NoKeeper;

impl Supervisor for NoKeeper {
    fn note_trace(&self) {}

    fn upgrade(&self, _: &UnixStream, _: OwnedFd, _: Vec<OsString>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Unmounted {
    pub fn open(settings: &Settings) -> anyhow::Result<Self> {
        raise_descriptor_limit();
        let source = Arc::new(settings.open_source()?);
        Ok(Self(Arc::new(Handler {
            fs: Caches::open(settings, true)?.filesystem(settings, &source, Handover::without_keeper()?, false)?,
            supervisor: Arc::new(NoKeeper),
            description: settings.describe(None),
            device_number: None,
            trace_settings: settings.for_trace(None),
            shows_opens: false,
        })))
    }

    pub fn connect(&self) -> anyhow::Result<Connection> {
        Connection::in_process(self.0.clone())
    }
}

impl Drop for Unmounted {
    fn drop(&mut self) {
        if !self.0.fs.drain(Instant::now() + DRAIN_AFTER_UNMOUNT) {
            log::warn!("some blocks had not reached the disk or the remote after {DRAIN_AFTER_UNMOUNT:?}");
        }
    }
}
