//! Carrying state and descriptors through `exec`, to this binary or to the one of an upgrade.
//!
//! The state is JSON in a memfd, whose number is in a variable that names the new program's role. A descriptor in
//! it is written as its number, and stays open through the `exec`.

use std::cell::RefCell;
use std::env;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, ensure};
use nix::unistd::ForkResult;
use rustix::fs::{Mode, OFlags};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::descriptors::memory_file;
use crate::{logging, signals};

/// Covers the state, the link's messages and the journal. Any change to them needs a new number.
const LAYOUT: u32 = 2;

#[derive(Clone, Copy)]
pub enum Role {
    Worker,
    /// Finds out whether it could be the worker.
    Trial,
    Keeper,
    Sweeper,
}

impl Role {
    fn variable(self) -> &'static str {
        match self {
            Self::Worker => "WARMFS_WORKER_STATE",
            Self::Trial => "WARMFS_TRIAL_STATE",
            Self::Keeper => "WARMFS_KEEPER_STATE",
            Self::Sweeper => "WARMFS_SWEEPER_STATE",
        }
    }
}

thread_local! {
    /// The descriptors of the state that is being written.
    static WRITTEN: RefCell<Vec<RawFd>> = const { RefCell::new(Vec::new()) };
}

/// A descriptor in the state.
pub struct Fd(pub OwnedFd);

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Serialize for Fd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        WRITTEN.with_borrow_mut(|written| written.push(self.0.as_raw_fd()));
        self.0.as_raw_fd().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Fd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        claim(RawFd::deserialize(deserializer)?).map(Self).map_err(D::Error::custom)
    }
}

/// Takes a descriptor that came through `exec`. Any that this process has opened or claimed is close-on-exec.
fn claim(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the kernel checks the number.
    if number <= 2 || unsafe { libc::fcntl(number, libc::F_GETFD) } != 0 {
        return Err(io::Error::other(format!("descriptor {number} was not handed down")));
    }
    // SAFETY: it is open, and has no owner yet.
    let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
    fcntl_setfd(&descriptor, FdFlags::CLOEXEC)?;
    Ok(descriptor)
}

fn set_flags(numbers: &[RawFd], flags: FdFlags) -> io::Result<()> {
    // SAFETY: the state that they belong to is borrowed for as long as its `Launch`.
    Ok(numbers.iter().try_for_each(|number| fcntl_setfd(unsafe { BorrowedFd::borrow_raw(*number) }, flags))?)
}

/// It can be run even after its file has been replaced or deleted.
pub fn own_binary() -> anyhow::Result<OwnedFd> {
    rustix::fs::open("/proc/self/exe", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        .context("cannot open /proc/self/exe")
}

/// Has this process killed when `parent` ends.
pub fn die_with(parent: Pid) -> io::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
}

/// Runs `body` in a child. This process must have no other thread.
pub fn fork(body: impl FnOnce() -> anyhow::Result<ExitCode>) -> anyhow::Result<Pid> {
    // SAFETY: this is the only thread.
    match unsafe { nix::unistd::fork() }.context("cannot start a process")? {
        ForkResult::Parent { child } => Pid::from_raw(child.as_raw()).context("a child has no pid"),
        ForkResult::Child => {
            let outcome = body().unwrap_or_else(logging::complain);
            log::logger().flush();
            // An `ExitCode` does not tell its number.
            let code = (0..=u8::MAX).find(|code| ExitCode::from(*code) == outcome);
            std::process::exit(code.map_or(1, i32::from))
        }
    }
}

/// A program that is about to be given some state.
pub struct Launch<'a> {
    pub command: Command,
    passed: Vec<RawFd>,
    _state: (File, BorrowedFd<'a>),
}

impl<'a> Launch<'a> {
    pub fn new(binary: BorrowedFd<'a>, role: Role, state: &'a impl Serialize) -> io::Result<Self> {
        let text = serde_json::to_string(state);
        let mut passed = WRITTEN.take();
        let mut file = memory_file("warmfs-state")?;
        file.write_all(format!("{LAYOUT}\n{}", text?).as_bytes())?;
        file.rewind()?;
        passed.push(file.as_raw_fd());
        let mut command = Command::new(format!("/proc/self/fd/{}", binary.as_raw_fd()));
        command.env_remove(Role::Keeper.variable()).env(role.variable(), file.as_raw_fd().to_string());
        Ok(Self { command, passed, _state: (file, binary) })
    }

    /// Keeps files open in the program that it has no use for. Closing one waits for its filesystem, and we would
    /// wait with it until the `exec` is through.
    pub fn leave_open(&mut self, files: impl Iterator<Item = &'a Fd>) {
        self.passed.extend(files.map(|file| file.0.as_raw_fd()));
    }

    /// Starts a child that dies with us. Call it on the main thread.
    pub fn spawn(mut self) -> io::Result<Pid> {
        let parent = getpid();
        // SAFETY: these are plain system calls.
        unsafe { self.command.pre_exec(move || die_with(parent)) };
        self.spawn_independent()
    }

    /// It gets our log file too, for the reason given at [`leave_open`](Self::leave_open).
    pub fn spawn_independent(mut self) -> io::Result<Pid> {
        let mut passed = self.passed;
        let log_file = logging::file();
        passed.extend(log_file.as_ref().map(|file| file.as_raw_fd()));
        // SAFETY: these are plain system calls.
        unsafe { self.command.pre_exec(move || set_flags(&passed, FdFlags::empty())) };
        Ok(Pid::from_child(&self.command.spawn()?))
    }

    /// Becomes the program, or returns why not.
    pub fn exec(mut self) -> io::Error {
        log::logger().flush();
        let error = set_flags(&self.passed, FdFlags::empty()).err().unwrap_or_else(|| self.command.exec());
        let _ = set_flags(&self.passed, FdFlags::CLOEXEC);
        // `exec` has undone what Rust does at every start.
        signals::ignore(nix::sys::signal::SIGPIPE);
        error
    }
}

/// The state that this process was started with, if it was started in this role.
pub fn inherited<T: DeserializeOwned>(role: Role) -> Option<anyhow::Result<T>> {
    let number = env::var(role.variable()).ok()?;
    let read = || {
        // Otherwise it would be named for the number of its binary's descriptor.
        let _ = rustix::thread::set_name(c"warmfs");
        let mut text = String::new();
        File::from(claim(number.parse()?)?).read_to_string(&mut text)?;
        let (layout, state) = text.split_once('\n').unwrap_or_default();
        ensure!(
            layout.parse() == Ok(LAYOUT),
            "it has layout {layout}, and this release {LAYOUT}; unmount, and mount again"
        );
        Ok(serde_json::from_str(state)?)
    };
    Some(read().context("cannot take over the mount's state"))
}
