//! A running warmfs mount.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::mount::UnmountFlags;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::wait::poll;
use super::{Run, is_mounted, wait_for, wait_until, warmfs};

/// Dropping it kills the daemon and detaches the mount. Call [`Mount::unmount`] where a clean end matters.
pub struct Mount {
    pub path: PathBuf,
    pid: Pid,
    daemon: OwnedFd,
    log: Option<PathBuf>,
    owns_mountpoint: bool,
}

impl Mount {
    /// Runs a command that leaves a daemon serving `mountpoint`.
    #[track_caller]
    pub fn start(command: &mut Command, mountpoint: &Path) -> Self {
        command.succeed();
        Self::adopt(mountpoint)
    }

    /// Takes charge of a mount that is already there.
    #[track_caller]
    pub fn adopt(mountpoint: &Path) -> Self {
        assert!(is_mounted(mountpoint), "nothing is mounted on {mountpoint:?}");
        let pid = wait_for("one daemon serves the mount", || daemon_of(mountpoint));
        let daemon = pidfd_open(pid, PidfdFlags::empty()).unwrap();
        Self { path: mountpoint.to_owned(), pid, daemon, log: None, owns_mountpoint: true }
    }

    pub fn logging_to(mut self, log: PathBuf) -> Self {
        self.log = Some(log);
        self
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }

    #[track_caller]
    pub fn read(&self, name: impl AsRef<Path>) -> Vec<u8> {
        match fs::read(self.join(&name)) {
            Ok(bytes) => bytes,
            Err(error) => panic!("reading {:?} through the mount: {error}", name.as_ref()),
        }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// The process that answers requests.
    pub fn worker_pid(&self) -> u64 {
        self.stats().0["pid"].as_u64().unwrap()
    }

    /// The keeper's children, oldest first.
    pub fn children(&self) -> Vec<Pid> {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid)).unwrap_or_default();
        children.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
    }

    /// Found without a request, so that it works while the mount is stalled.
    pub fn find_worker(&self) -> Option<Pid> {
        let is_worker = |pid: &Pid| {
            fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.starts_with(b"warmfs\0worker for"))
        };
        self.children().into_iter().rfind(is_worker)
    }

    pub fn signal(&self, signal: Signal) {
        pidfd_send_signal(&self.daemon, signal).unwrap();
    }

    pub fn is_running(&self) -> bool {
        !has_exited(&self.daemon)
    }

    #[track_caller]
    pub fn stats(&self) -> Stats {
        Stats(warmfs().arg("stats").arg(&self.path).arg("--json").run().json())
    }

    /// A capped cache has no room until it has been counted, which even a prefetch of nothing waits for.
    #[track_caller]
    pub fn wait_until_indexed(&self) {
        warmfs().arg("prefetch").arg(&self.path).args(["--files-from", "/dev/null"]).succeed();
    }

    pub fn log(&self) -> String {
        let log = self.log.as_ref().expect("this mount has no log file");
        String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned()
    }

    /// Runs `warmfs unmount`, which must succeed, and gives the log.
    #[track_caller]
    pub fn unmount(mut self) -> String {
        // Between its fork and its exec, another test's child holds copies of our descriptors.
        let finished = wait_for("the mount is no longer busy", || {
            Some(warmfs().arg("unmount").arg(&self.path).run()).filter(|finished| !finished.stderr.contains("busy"))
        });
        finished.expect_code(0);
        assert!(!is_mounted(&self.path), "still mounted after `warmfs unmount`");
        assert!(!self.is_running(), "the daemon outlived `warmfs unmount`");
        self.owns_mountpoint = false;
        self.log.as_ref().map(|_| self.log()).unwrap_or_default()
    }

    /// Kills the daemon, and leaves its dead mount point behind.
    pub fn crash(mut self) {
        let worker = self.find_worker().and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        self.signal(Signal::KILL);
        wait_until("the daemon dies", || !self.is_running());
        // The worker follows its keeper, and holds the connection until then.
        wait_until("its worker dies", || worker.iter().all(has_exited));
        self.owns_mountpoint = false;
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        if std::thread::panicking() && self.log.is_some() {
            eprintln!("log of {:?}:\n{}", self.path, self.log());
        }
        let _ = pidfd_send_signal(&self.daemon, Signal::KILL);
        if self.owns_mountpoint {
            let _ = rustix::mount::unmount(&self.path, UnmountFlags::FORCE | UnmountFlags::DETACH);
        }
        poll(Duration::from_secs(2), || (!self.is_running()).then_some(()));
    }
}

fn has_exited(process: &OwnedFd) -> bool {
    rustix::event::poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

/// The one process of this test's namespace that has FUSE open and was given `mountpoint`.
fn daemon_of(mountpoint: &Path) -> Option<Pid> {
    let namespace = fs::read_link("/proc/thread-self/ns/mnt").unwrap();
    let name = mountpoint.file_name().unwrap();
    let daemon = |process: PathBuf| {
        let pid = Pid::from_raw(process.file_name()?.to_str()?.parse().ok()?)?;
        (fs::read_link(process.join("ns/mnt")).ok()? == namespace).then_some(())?;
        let mut descriptors = fs::read_dir(process.join("fd")).ok()?.flatten();
        descriptors.find(|entry| fs::read_link(entry.path()).is_ok_and(|target| target == Path::new("/dev/fuse")))?;
        let arguments = fs::read(process.join("cmdline")).ok()?;
        let mut arguments =
            arguments.split(|byte| *byte == 0).map(|bytes| Path::new(std::ffi::OsStr::from_bytes(bytes)));
        // Past the subcommand, which a mount point may be named like.
        arguments.nth(1);
        arguments.any(|path| path == mountpoint || path == name).then_some(pid)
    };
    let daemons: Vec<_> = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| daemon(entry.path())).collect();
    (daemons.len() == 1).then(|| daemons[0])
}

/// The output of `warmfs stats --json`.
#[derive(Debug)]
pub struct Stats(pub serde_json::Value);

impl Stats {
    /// One counter of one tier, as in `tier("source", "bytes_read")`.
    #[track_caller]
    pub fn tier(&self, tier: &str, counter: &str) -> u64 {
        self.0["tiers"][tier][counter].as_u64().expect("the tier has this counter")
    }

    /// How often the span `name` has happened.
    pub fn count(&self, name: &str) -> u64 {
        self.0["operations"][name]["count"].as_u64().unwrap_or(0)
    }
}
