//! `-o auto_unmount`: a process that outlives a killed keeper, and clears its dead mount away.
//!
//! fusermount3 offers this too, but looks only once, while the worker is still dying, and with an `open` that the
//! kernel may answer from its cache.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{ExitCode, Stdio};
use std::time::{Duration, Instant};

use super::exec::{Fd, Launch, Role, own_binary};
use super::mountpoint::claim;

/// A mount that answers for this long after our keeper has gone is somebody else's.
const PATIENCE: Duration = Duration::from_secs(2);

/// The sweeper acts when the result is closed.
pub fn start(mountpoint: &Path) -> anyhow::Result<Fd> {
    let binary = own_binary()?;
    let (watching, watched) = io::pipe()?;
    let given = (Fd(watching.into()), mountpoint.as_os_str());
    let mut launch = Launch::new(binary.as_fd(), Role::Sweeper, &given)?;
    launch.command.arg0("warmfs").arg("auto_unmount").current_dir("/").process_group(0);
    launch.command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    launch.spawn_independent()?;
    Ok(Fd(watched.into()))
}

pub fn run((watching, mountpoint): (Fd, OsString)) -> anyhow::Result<ExitCode> {
    File::from(watching.0).read_to_end(&mut Vec::new())?;
    let began = Instant::now();
    while claim(mountpoint.as_ref()).is_err() && began.elapsed() < PATIENCE {
        std::thread::sleep(PATIENCE / 20);
    }
    Ok(ExitCode::SUCCESS)
}
