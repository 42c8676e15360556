//! Leaving the terminal. The command waits for the daemon to be ready, and until then the daemon
//! keeps the command's standard error, so that it can say itself why it failed.

use std::fs::File;
use std::io::{PipeWriter, Read, Write};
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

/// Must run before any thread is started or any file is opened.
pub fn fork() -> anyhow::Result<Side> {
    // A pipe or a lock that the shell handed down would stay open for as long as the mount.
    // SAFETY: nothing in this process owns a descriptor above standard error yet.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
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

impl Parent {
    /// Lets go of the command's streams, for which `$(warmfs mount …)` waits, and lets it return.
    pub fn release(mut self) {
        logging::detach();
        let let_go = || -> std::io::Result<()> {
            // Only now: autofs lets just the mounting process group at the mount point, and Ctrl-C must
            // reach a daemon that is still starting.
            rustix::process::setsid()?;
            let null = File::options().read(true).write(true).open("/dev/null")?;
            rustix::stdio::dup2_stdin(&null)?;
            rustix::stdio::dup2_stdout(&null)?;
            Ok(rustix::stdio::dup2_stderr(&null)?)
        };
        if let Err(error) = let_go().and(self.0.write_all(&[1])) {
            log::warn!("cannot detach from the command that mounted: {error}");
        }
    }
}
