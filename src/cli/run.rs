//! `warmfs run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::error::ErrorKind;

use super::mount_flags::{Flags, parse};
use crate::daemon;

/// Run a command with slow directories cached at their own paths
///
/// Only the command and its children see the cache. It needs no root and no mount point, and leaves nothing
/// behind. Exits as the command does.
#[derive(clap::Args)]
#[command(
    args_override_self = true,
    after_help = "Examples:\n  warmfs run --immutable /nfs/imagenet -- python train.py\n  \
                  warmfs run --immutable /nfs/imagenet -- warmfs run --ttl 1m /nfs/project -- python train.py"
)]
pub struct Args {
    /// The slow directories
    #[arg(value_name = "DIR", required = true)]
    directories: Vec<PathBuf>,
    /// The command and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    /// Print no summary at the end
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    flags: Flags,
}

impl Args {
    pub fn run(self, matches: &clap::ArgMatches) -> anyhow::Result<ExitCode> {
        if let Some(flag) =
            ["trace", "namespace"].iter().find(|id| self.directories.len() > 1 && matches.contains_id(id))
        {
            let message = format!("--{flag} is for one directory; nest a `warmfs run` for each\n");
            clap::Error::raw(ErrorKind::ArgumentConflict, message).exit();
        }
        let outcome = daemon::run(&self.directories, &self.flags.given(matches)?, &self.command, parse)?;
        for used in outcome.mounts.iter().filter(|_| !self.quiet) {
            let mut lines = crate::report::closing_lines(&used.stats, outcome.wall_time, used.is_immutable);
            if outcome.mounts.len() > 1 {
                lines.insert_str(
                    0,
                    &format!("warmfs: {}:\n", crate::text::printable(&used.directory.to_string_lossy())),
                );
            }
            // The command's exit status matters more than a terminal that has gone.
            let _ = std::io::Write::write_all(&mut std::io::stderr(), lines.as_bytes());
        }
        Ok(outcome.exit_likewise())
    }
}
