//! A stand-in for network storage: a FUSE view of a local directory that delays, counts, fails and hangs calls.
//!
//! Paths given to it are relative to its root, and `""` is the root.

mod filesystem;
mod gate;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use fuser::{Config, MountOption, Session, SessionACL};
use rustix::mount::UnmountFlags;

use filesystem::SlowFilesystem;
use gate::Gate;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    /// A lookup or a getattr. One `stat` makes a lookup for each part of its path that the kernel has not kept.
    Stat,
    Open,
    Read,
    /// Opening a directory, which reads all its names.
    List,
    Readlink,
    Write,
    /// Closing a file that is open for writing.
    Flush,
    Fsync,
    /// Creating, removing, renaming, or setting attributes.
    Change,
}

impl Call {
    pub const ALL: [Call; 9] = [
        Call::Stat,
        Call::Open,
        Call::Read,
        Call::List,
        Call::Readlink,
        Call::Write,
        Call::Flush,
        Call::Fsync,
        Call::Change,
    ];
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Errno(i32),
    /// No answer until [`SlowSource::heal`].
    Hang,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SlowOptions {
    pub delay: Duration,
    /// How long the kernel may keep names and attributes.
    pub attr_timeout: Duration,
}

impl SlowOptions {
    pub fn delay_ms(milliseconds: u64) -> Self {
        Self { delay: Duration::from_millis(milliseconds), ..Self::default() }
    }
}

/// Dropping it aborts the calls in flight and unmounts.
pub struct SlowSource {
    mountpoint: PathBuf,
    gate: Arc<Gate>,
}

impl SlowSource {
    pub fn mount(backing: &Path, mountpoint: &Path, options: SlowOptions) -> io::Result<Self> {
        let gate = Gate::start(options.delay);
        let mut config = Config::default();
        config.mount_options = vec![MountOption::FSName("slowfs".into()), MountOption::NoAtime];
        config.acl = SessionACL::All;
        config.n_threads = Some(2);
        let filesystem = SlowFilesystem::new(backing.canonicalize()?, options.attr_timeout, gate.clone())?;
        let session = Session::new(filesystem, mountpoint, &config)?;
        std::thread::spawn(move || session.run());
        Ok(Self { mountpoint: mountpoint.to_owned(), gate })
    }

    pub fn path(&self) -> &Path {
        &self.mountpoint
    }

    pub fn set_delay(&self, delay: Duration) {
        self.gate.state.lock().delay = delay;
    }

    /// Makes all reads and writes queue for one link of this many bytes a second, before their delay. 0 is no limit.
    pub fn set_bandwidth(&self, bytes_per_second: u64) {
        self.gate.state.lock().bandwidth = std::num::NonZeroU64::new(bytes_per_second);
    }

    /// Adds to every inode number, as if another machine had mounted it. Call it before the first lookup.
    pub fn set_inode_offset(&self, offset: u64) {
        self.gate.state.lock().inode_offset = offset;
    }

    /// Moves every ctime ahead, as on a server whose clock is fast.
    pub fn set_clock_lead(&self, lead: Duration) {
        self.gate.state.lock().clock_lead = lead;
    }

    /// Makes each `call` at or below `path` meet `fault`.
    pub fn inject(&self, call: Call, path: impl AsRef<Path>, fault: Fault) {
        self.gate.state.lock().faults.push((call, path.as_ref().to_owned(), fault));
    }

    /// Ends every fault, and lets the hung calls go on.
    pub fn heal(&self) {
        self.gate.heal();
    }

    pub fn hung_calls(&self) -> usize {
        self.gate.state.lock().hung.len()
    }

    pub fn count(&self, call: Call) -> u64 {
        self.count_under(call, "")
    }

    /// The calls at or below `path`.
    pub fn count_under(&self, call: Call, path: impl AsRef<Path>) -> u64 {
        let state = self.gate.state.lock();
        let matching = state.calls.iter().filter(|((kind, called), _)| *kind == call && called.starts_with(&path));
        matching.map(|(_, count)| count).sum()
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read_under("")
    }

    pub fn bytes_read_under(&self, path: impl AsRef<Path>) -> u64 {
        let state = self.gate.state.lock();
        state.bytes_read.iter().filter(|(read, _)| read.starts_with(&path)).map(|(_, bytes)| bytes).sum()
    }

    /// The most calls that have waited out the delay at once.
    pub fn peak_concurrency(&self) -> usize {
        self.gate.state.lock().peak_concurrency
    }

    pub fn reset_counts(&self) {
        let mut state = self.gate.state.lock();
        state.calls.clear();
        state.bytes_read.clear();
        state.peak_concurrency = 0;
    }
}

impl Drop for SlowSource {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.mountpoint, UnmountFlags::FORCE | UnmountFlags::DETACH);
        self.gate.stop();
    }
}
