//! `warmfs refresh`.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::control::{Connection, Request};

/// Make a mount catch up with changes in the source, at and below a path
///
/// Stored listings are replaced too, so later mounts see the change. Returns once the kernel has
/// forgotten what it knew, and exits 1 if a PUT failed.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  warmfs refresh /mnt/imagenet/train")]
pub struct Args {
    /// A file or directory in a mount
    path: PathBuf,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (mut connection, relative) = Connection::for_path(&self.path)?;
        // A path that the mount does not show yet is refreshed from its first missing directory.
        let visible = connection.mount.mountpoint.clone();
        let is_missing = |path: &&std::path::Path| {
            path.strip_prefix(&connection.mount.root).is_ok_and(|inside| {
                visible.join(inside).symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
            })
        };
        let path = relative.ancestors().take_while(is_missing).last().unwrap_or(&relative);
        connection.request(&Request::Refresh { path: path.into() })?;
        Ok(ExitCode::SUCCESS)
    }
}
