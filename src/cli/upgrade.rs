//! `warmfs upgrade`.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;

use super::mount_flags::Flags;
use crate::control::Connection;
use crate::fuse::mounts::device_name;

/// Hand a running mount over to this binary, with other cache settings if you like
///
/// Programs that use the mount notice only a pause. Flags that are not given stay as they are, whatever their
/// default. If this binary cannot take over, the old one goes on.
#[derive(clap::Args)]
#[command(
    args_override_self = true,
    after_help = "Examples:\n  warmfs upgrade /mnt/imagenet\n  warmfs upgrade /mnt/imagenet --disk-size 1T --remote cache:7480"
)]
pub struct Args {
    /// The running mount
    mountpoint: PathBuf,
    #[command(flatten)]
    _flags: Flags,
}

impl Args {
    pub fn run(self, matches: &clap::ArgMatches) -> anyhow::Result<ExitCode> {
        super::exit_on_interrupt()?;
        let (connection, _) = Connection::for_path(&self.mountpoint)?;
        let binary = crate::daemon::own_binary()?;
        ensure!(
            device_name(rustix::fs::fstat(&binary)?.st_dev) != connection.endpoint.mount.device,
            "this binary is inside the mount, which cannot serve its own daemon; copy it elsewhere and run that"
        );
        let warnings = connection.upgrade(binary.as_fd(), Flags::typed(matches)?)?;
        let _ = io::stderr().write_all(warnings.as_bytes());
        Ok(ExitCode::SUCCESS)
    }
}
