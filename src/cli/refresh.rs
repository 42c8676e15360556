//! `warmfs refresh`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::target::{CacheFlags, Runs, Target};
use crate::control::Request;
use crate::fuse::mounts::Mount;

/// Make a mount or a run catch up with changes in the source, at and below a path
///
/// Stored listings are replaced too, so later mounts see the change. Returns once the kernel has
/// forgotten what it knew, and exits 1 if a PUT failed.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  warmfs refresh /mnt/imagenet/train")]
pub struct Args {
    /// A file or directory in a mount or a run, or a directory that `warmfs run` is given
    path: PathBuf,
    #[command(flatten)]
    cache: CacheFlags,
}

impl Args {
    pub fn run(self, matches: &clap::ArgMatches) -> anyhow::Result<ExitCode> {
        let targets = self.cache.locate(matches, &[self.path], Runs::All)?;
        // One that fails must not leave the others stale.
        let results: Vec<_> = targets.iter().map(refresh).collect();
        results.into_iter().collect::<anyhow::Result<()>>()?;
        Ok(ExitCode::SUCCESS)
    }
}

fn refresh(target: &Target) -> anyhow::Result<()> {
    let mut daemon = target.connect()?;
    let path = target.visible_mount().map_or(&*target.paths[0], |mount| first_missing(mount, &target.paths[0]));
    daemon.connection.request(&Request::Refresh { path: path.into() })?;
    Ok(())
}

/// A path that the mount does not show yet is refreshed from its first missing directory.
fn first_missing<'a>(mount: &Mount, path: &'a Path) -> &'a Path {
    let is_missing = |path: &&Path| {
        let Ok(inside) = path.strip_prefix(&mount.root) else { return false };
        let found = mount.mountpoint.join(inside).symlink_metadata();
        found.is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
    };
    path.ancestors().take_while(is_missing).last().unwrap_or(path)
}
