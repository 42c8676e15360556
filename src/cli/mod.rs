//! The command line: the list of subcommands, and how their results become an exit status.

mod bench;
mod cache;
mod cache_dir;
mod completions;
#[cfg(test)]
mod manual;
mod merge;
mod mount;
mod mount_options;
mod prefetch;
mod refresh;
mod report;
mod serve;
mod stats;
mod trace;
mod unmount;
mod values;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::text::printable;

const INTERRUPTED: u8 = 130;

/// Serve a slow directory at the speed of a local disk, and see why a job waits
#[derive(Parser)]
#[command(name = "warmfs", version, after_help = "Example:\n  warmfs mount /nfs/imagenet /mnt/imagenet --immutable")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Mount(Box<mount::Args>),
    Unmount(unmount::Args),
    Prefetch(prefetch::Args),
    Refresh(refresh::Args),
    Stats(stats::Args),
    Trace(trace::Args),
    Report(report::Args),
    Cache(cache::Args),
    Serve(serve::Args),
    Bench(bench::Args),
    Completions(completions::Args),
}

pub fn run() -> ExitCode {
    crate::logging::init();
    let arguments = mount_options::rewrite(std::env::args_os().collect(), &Cli::command());
    let Some(arguments) = arguments.unwrap_or_else(|error| error.exit()) else { return ExitCode::SUCCESS };
    let result = match Cli::parse_from(arguments).command {
        Command::Mount(args) => args.run(),
        Command::Unmount(args) => args.run(),
        Command::Prefetch(args) => args.run(),
        Command::Refresh(args) => args.run(),
        Command::Stats(args) => args.run(),
        Command::Trace(args) => args.run(),
        Command::Report(args) => args.run(),
        Command::Cache(args) => args.run(),
        Command::Serve(args) => args.run(),
        Command::Bench(args) => args.run(),
        Command::Completions(args) => args.run(),
    };
    result.unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "warmfs: {}", printable(&format!("{error:#}")));
        ExitCode::FAILURE
    })
}

/// For a command that has nothing to finish when it gets Ctrl-C.
fn exit_on_interrupt() -> io::Result<()> {
    let always = std::sync::Arc::new(true.into());
    signal_hook::flag::register_conditional_shutdown(signal_hook::consts::SIGINT, INTERRUPTED.into(), always).map(drop)
}

/// Writes a result to standard output. A reader that has gone, as `head` does, is no error.
fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn umount_is_unmount() {
        assert!(matches!(Cli::parse_from(["warmfs", "umount", "/mnt"]).command, Command::Unmount(_)));
    }
}
