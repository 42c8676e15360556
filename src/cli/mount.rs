//! `warmfs mount`.

use std::path::PathBuf;
use std::process::ExitCode;

use super::mount_flags::{Flags, parse};
use crate::daemon::{self, Plan};

/// Show a slow directory at a mount point, through the caches
///
/// Returns once the mount answers, and leaves a daemon running.
#[derive(clap::Args)]
#[command(
    args_override_self = true,
    after_help = "Examples:\n  warmfs mount /nfs/home/project /mnt/project\n  \
                  warmfs mount /nfs/imagenet /mnt/imagenet --immutable --disk-size 500G --remote cache:7480"
)]
pub struct Args {
    /// The slow directory
    source: PathBuf,
    /// Where to show it: a directory, which may be SOURCE itself, or /dev/fd/N, a FUSE descriptor that is mounted
    mountpoint: PathBuf,
    /// Stay attached to the terminal
    #[arg(short, long)]
    foreground: bool,
    #[command(flatten)]
    flags: Flags,
}

impl Args {
    pub fn run(self, matches: &clap::ArgMatches) -> anyhow::Result<ExitCode> {
        let flags = self.flags.given(matches)?;
        daemon::mount(
            Plan { source: self.source.into(), mountpoint: self.mountpoint.into(), flags },
            self.foreground,
            parse,
        )
    }
}
