//! A worker as its keeper sees it: starting one, and learning that it has died and why.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::fd::BorrowedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, test_kill_process, waitpid};
use serde::{Deserialize, Serialize};

use super::exec::{Launch, Role};
use super::link::Link;
use super::state::{Origin, State};

/// A worker that has been exiting for this long has a thread that waits in the kernel, and will run no more of ours.
const EXIT_PATIENCE: Duration = Duration::from_millis(150);
/// Lists of paths that a starting process reads. In the mount, it would wait for itself.
const PATH_VARIABLES: [&str; 4] = ["LD_LIBRARY_PATH", "LD_PRELOAD", "SSL_CERT_FILE", "SSL_CERT_DIR"];

/// How a worker is to start.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Briefing {
    pub is_detached: bool,
    /// The last one's death may have been the doing of a request.
    pub blames_requests: bool,
    /// The last one could not start, and a mount without its disk and its remote is better than none.
    pub is_bare: bool,
}

pub struct Child {
    pub pid: Pid,
    pub link: Link,
    pub is_ready: bool,
    pub last_words: Option<String>,
    started: Instant,
    exiting_since: Option<Instant>,
    status: Option<ExitStatus>,
}

/// A direct read into a huge page reaches the disk as one piece, and not as one for each 4 KiB. Only the environment
/// can ask that of glibc. The user's settings come last, and so count.
fn with_huge_pages(theirs: Option<OsString>) -> OsString {
    ["glibc.malloc.hugetlb=1".into()].into_iter().chain(theirs).collect::<Vec<_>>().join(OsStr::new(":"))
}

impl Child {
    pub fn spawn(binary: BorrowedFd, state: &State, briefing: Briefing) -> anyhow::Result<Self> {
        let (link, theirs) = Link::pair()?;
        let mountpoint = &state.first().plan.mountpoint;
        let given = (state, briefing, theirs);
        let mut launch = Launch::new(binary, Role::Worker, &given)?;
        launch.command.arg0("warmfs").arg([OsStr::new("worker for"), mountpoint].join(OsStr::new(" ")));
        launch.command.env("GLIBC_TUNABLES", with_huge_pages(std::env::var_os("GLIBC_TUNABLES")));
        if state.origin == Origin::Own {
            keep_out_of(Path::new(mountpoint), &mut launch);
        }
        Ok(Self::new(launch.spawn().context("cannot start the worker")?, link))
    }

    pub fn new(pid: Pid, link: Link) -> Self {
        Self {
            pid,
            link,
            is_ready: false,
            last_words: None,
            started: Instant::now(),
            exiting_since: None,
            status: None,
        }
    }

    pub fn age(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn kill(&self) {
        if self.status.is_none() {
            // It is our child and has not been reaped, so the number is still its own.
            let _ = kill_process(self.pid, Signal::KILL);
        }
    }

    pub fn note_reaped(&mut self, status: ExitStatus) {
        self.status = Some(status);
    }

    /// A killed process cannot be reaped while a thread of it waits for a stalled source, or for the mount itself.
    pub fn look_for_stuck_exit(&mut self) {
        const EXITING: u32 = 0x4;
        let stat = crate::source::process(self.pid.as_raw_pid() as u32).and_then(|process| process.stat().ok());
        let Some(stat) = stat else { return };
        let is_exiting = self.status.is_none() && stat.flags & EXITING != 0;
        if is_exiting && self.exiting_since.get_or_insert_with(Instant::now).elapsed() >= EXIT_PATIENCE {
            self.status = Some(ExitStatus::from_raw(stat.exit_code.unwrap_or(libc::SIGKILL)));
        }
    }

    /// `None` while it lives.
    pub fn status(&self) -> Option<ExitStatus> {
        self.status
    }

    pub fn cause_of_death(&self) -> String {
        self.last_words.clone().unwrap_or_else(|| self.status.map(describe).unwrap_or_default())
    }
}

/// False if the process still runs after `patience`. It looks in /proc, since Linux 4.18 has no pidfd.
pub fn wait_for_exit(pid: Pid, patience: Duration) -> bool {
    let began = Instant::now();
    let process = crate::source::process(pid.as_raw_pid() as u32);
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

pub fn describe(status: ExitStatus) -> String {
    match status.signal().map(nix::sys::signal::Signal::try_from) {
        Some(Ok(nix::sys::signal::SIGKILL)) => "it was killed by SIGKILL (signal 9), perhaps for lack of memory".into(),
        Some(Ok(signal)) => format!("it was killed by {signal} (signal {})", signal as i32),
        _ => format!("it ended with {status}"),
    }
}

fn keep_out_of(mountpoint: &Path, launch: &mut Launch) {
    for (name, paths) in PATH_VARIABLES.iter().filter_map(|name| Some((name, env::var_os(name)?))) {
        let outside = env::split_paths(&paths).filter(|path| !path.starts_with(mountpoint));
        match env::join_paths(outside).ok().filter(|paths: &OsString| !paths.is_empty()) {
            Some(paths) => launch.command.env(name, paths),
            None => launch.command.env_remove(name),
        };
    }
}
