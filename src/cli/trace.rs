//! `warmfs trace`.

use std::process::ExitCode;

/// Record traces of a running mount, and merge them with a training job's
#[derive(clap::Args)]
#[command(after_help = "Example:\n  warmfs trace merge warmfs.json torch.json -o timeline.json")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Merge(super::merge::Args),
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self.command {
            Command::Merge(args) => args.run(),
        }
    }
}
