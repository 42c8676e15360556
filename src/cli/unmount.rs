//! `warmfs unmount`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};

use crate::control::Connection;
use crate::daemon::wait_for_exit;
use crate::fuse::mounts::{self, Mount, WhenBusy};

/// Longer than the daemon takes to flush.
const PATIENCE: Duration = Duration::from_secs(30);

/// Unmount, and wait until the daemon has flushed and gone
#[derive(clap::Args)]
#[command(alias = "umount", after_help = "Example:\n  warmfs unmount /mnt/imagenet")]
pub struct Args {
    /// The mount to end
    mountpoint: PathBuf,
    /// Detach it even if it is busy, and return at once; the daemon ends with its last user
    #[arg(short = 'z', long)]
    lazy: bool,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let mount = Mount::at(&mounts::resolve(&self.mountpoint)?)?;
        let mount = mount.with_context(|| format!("{} is not a warmfs mount point", self.mountpoint.display()))?;
        // A dead mount has no daemon to wait for.
        let daemon = Connection::over_socket(&mount).ok().flatten().and_then(|connection| connection.daemon());
        let is_lazy = self.lazy || (daemon.is_none() && mount.is_dead());
        mount.unmount(if is_lazy { WhenBusy::Detach } else { WhenBusy::Fail })?;
        if let Some(daemon) = daemon.filter(|_| !is_lazy) {
            let has_gone = wait_for_exit(daemon, PATIENCE);
            ensure!(has_gone, "unmounted, but the daemon lives on: a bind mount or a container still holds the mount");
        }
        Ok(ExitCode::SUCCESS)
    }
}
