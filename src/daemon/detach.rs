//! Leaving the terminal. The command waits for the daemon to be ready, and until then the daemon
//! keeps the command's standard error, so that it can say itself why it failed.

use std::fs::File;
use std::io::{PipeWriter, Read, Write};
use std::os::fd::RawFd;
use std::process::ExitCode;

use anyhow::{Context, bail};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::ForkResult;

use crate::logging;

pub enum Side {
    Parent(ExitCode),
    Daemon(Parent),
}

/// The command that is waiting for the daemon.
pub struct Parent(PipeWriter);

/// Those above standard error.
pub fn open_descriptors() -> Vec<RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let mut numbers: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    // SAFETY: the kernel checks the number. The one that listed them is closed by now.
    numbers.retain(|number| *number > 2 && unsafe { libc::fcntl(*number, libc::F_GETFD) } >= 0);
    numbers
}

/// # Safety
/// None of them may be used again.
pub unsafe fn close(numbers: &[RawFd]) {
    for number in numbers {
        // SAFETY: the caller's promise.
        unsafe { libc::close(*number) };
    }
}

/// Closes what the shell handed down: a pipe or a lock would stay open for as long as the mount.
///
/// # Safety
/// No descriptor above standard error may be used again, other than `kept`.
pub unsafe fn close_inherited(kept: &[RawFd]) {
    let mut numbers = open_descriptors();
    numbers.retain(|number| !kept.contains(number));
    // SAFETY: the caller's promise.
    unsafe { close(&numbers) };
}

/// Must run before any thread is started, or any file but `kept` is opened.
pub fn fork(kept: Option<RawFd>) -> anyhow::Result<Side> {
    // SAFETY: nothing in this process owns another descriptor above standard error yet.
    unsafe { close_inherited(kept.as_slice()) };
    let (mut ready, announce) = std::io::pipe()?;
    // SAFETY: this is the only thread.
    let ForkResult::Parent { child } = unsafe { nix::unistd::fork() }.context("cannot start the daemon")? else {
        return Ok(Side::Daemon(Parent(announce)));
    };
    drop(announce);
    if ready.read_exact(&mut [0]).is_ok() {
        return Ok(Side::Parent(ExitCode::SUCCESS));
    }
    match waitpid(child, None)? {
        WaitStatus::Exited(..) => Ok(Side::Parent(ExitCode::FAILURE)),
        status => bail!("the daemon died while starting: {status:?}"),
    }
}

/// Lets go of the terminal and the streams, for which `$(warmfs mount …)` waits.
///
/// Not before the mount answers: autofs lets just the mounting process group at the mount point, and Ctrl-C must
/// reach a daemon that is still starting.
pub fn leave_terminal() {
    logging::detach();
    // It fails only for a process that has left already.
    let _ = rustix::process::setsid();
    if let Err(error) = silence_input_and_output().and_then(|null| Ok(rustix::stdio::dup2_stderr(null)?)) {
        log::warn!("cannot detach from the command that mounted: {error}");
    }
}

/// Gives /dev/null.
pub fn silence_input_and_output() -> std::io::Result<File> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(null)
}

impl Parent {
    /// Lets the command return.
    pub fn release(mut self) {
        // One that has been killed needs no answer.
        let _ = self.0.write_all(&[1]);
    }
}
