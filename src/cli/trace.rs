//! `warmfs trace`.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::control::{Connection, Reply, Request};
use crate::text::printable;

/// Record traces of a mount or a run, and merge them with a training job's
#[derive(clap::Args)]
#[command(after_help = "Example:\n  warmfs trace merge warmfs.json torch.json -o timeline.json")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Begin a trace of a running mount
    #[command(after_help = "Example:\n  warmfs trace start /mnt/imagenet epoch.json")]
    Start {
        /// The mount to trace, or a directory of a run
        mountpoint: PathBuf,
        /// Where to write the trace
        file: PathBuf,
        /// End the trace when it reaches this size
        #[arg(long, value_name = "SIZE", default_value = crate::trace::DEFAULT_MAX_SIZE, value_parser = super::values::trace_size)]
        max_size: u64,
    },
    /// End a mount's trace, and wait until it is written
    #[command(after_help = "Example:\n  warmfs trace stop /mnt/imagenet")]
    Stop {
        /// The mount that is tracing, or a directory of the run
        mountpoint: PathBuf,
    },
    Merge(super::merge::Args),
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (mountpoint, request) = match self.command {
            Command::Merge(args) => return args.run(),
            Command::Start { mountpoint, file, max_size } => {
                (mountpoint, Request::TraceStart { file: std::path::absolute(file)?.into(), max_size })
            }
            Command::Stop { mountpoint } => (mountpoint, Request::TraceStop),
        };
        match Connection::for_path(&mountpoint)?.0.request(&request)? {
            Reply::TraceStarted { shows_opens: false } => {
                log::warn!(
                    "opens will not show, since this immutable mount does not get them; mount with --trace to see them"
                );
            }
            Reply::TraceStopped(trace) => {
                let ending = trace.ended_early.map(|reason| format!("; it ended early: {reason}")).unwrap_or_default();
                let line = format!("{}: {} events, {} dropped{ending}", trace.path, trace.events, trace.dropped_events);
                super::print(&(printable(&line) + "\n"))?;
            }
            _ => {}
        }
        Ok(ExitCode::SUCCESS)
    }
}
