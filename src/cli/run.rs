//! `warmfs run`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use clap::Arg;
use clap::builder::NonEmptyStringValueParser;
use clap::error::ErrorKind;

use super::mount_flags::{Flags, parse};
use crate::daemon::{Run, canonical_directory};

/// What most jobs need, in the order of the help. The other flags follow in `--help`, and are left out of `-h`.
const MAIN_FLAGS: [&str; 8] = ["immutable", "writable", "lookahead", "cache_dir", "remote", "trace", "job", "quiet"];

/// Run a command with slow directories cached at their own paths
///
/// Only the command and its children see the cache. It needs no root and no mount point, and leaves nothing
/// behind. Exits as the command does.
#[derive(clap::Args)]
#[command(
    args_override_self = true,
    after_help = "Examples:\n  warmfs run --immutable /nfs/imagenet -- python train.py\n  \
                  srun warmfs run --immutable /nfs/data /nfs/env --writable /nfs/data/out -- python train.py"
)]
#[command(mut_args = place_in_help)]
pub struct Args {
    /// The slow directories
    #[arg(value_name = "DIR", required_unless_present = "writable")]
    directories: Vec<PathBuf>,
    /// The command and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    /// A further directory, which stays live and writable; it may lie inside an immutable one
    #[arg(long, value_name = "DIR")]
    writable: Vec<PathBuf>,
    /// Have every PyTorch DataLoader in the command announce the files that it reads next
    #[arg(long)]
    lookahead: bool,
    /// Runs with this name share their mounts on a machine; ranks of Slurm, MPI and torchrun do so without it
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    job: Option<String>,
    /// Print no summary at the end
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    flags: Flags,
}

fn place_in_help(argument: Arg) -> Arg {
    if argument.is_positional() {
        return argument;
    }
    match MAIN_FLAGS.iter().position(|id| argument.get_id() == id) {
        Some(place) => argument.help_heading(None).display_order(place),
        None if argument.get_help_heading().is_none() => argument.help_heading("Mount options").hide_short_help(true),
        None => argument.hide_short_help(true),
    }
}

impl Args {
    pub fn run(self, matches: &clap::ArgMatches) -> anyhow::Result<ExitCode> {
        if self.directories.len() > 1 && matches.contains_id("namespace") {
            let message = "--namespace is for one directory; nest a `warmfs run` for each\n";
            clap::Error::raw(ErrorKind::ArgumentConflict, message).exit();
        }
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        let canonical =
            |paths: &[PathBuf]| paths.iter().map(|path| canonical_directory(path)).collect::<Result<_, _>>();
        let run = Run {
            directories: canonical(&self.directories)?,
            writable: canonical(&self.writable)?,
            flags: self.flags.given(matches)?,
            job: self.job,
            lookahead: self.lookahead,
            command,
        };
        let outcome = run.run(parse)?;
        if let Some(summary) = outcome.summary.as_ref().filter(|_| !self.quiet) {
            let lines = crate::report::summary(&summary.stats, summary.wall_time, &summary.flags);
            // The command's exit status matters more than a terminal that has gone.
            let _ = io::stderr().write_all(lines.as_bytes());
        }
        Ok(outcome.exit_likewise())
    }
}
