//! The command line: the list of subcommands, and how their results become an exit status.

mod bench;
mod cache;
mod cache_dir;
mod completions;
mod evict;
mod list;
#[cfg(test)]
mod manual;
mod merge;
mod mount;
mod mount_flags;
pub mod mount_options;
pub mod prefetch;
mod refresh;
mod report;
mod run;
mod serve;
mod stats;
mod status;
mod survey;
mod trace;
mod unmount;
mod upgrade;
mod values;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

const INTERRUPTED: u8 = 130;

/// Serve a slow directory at the speed of a local disk, and see why a job waits
#[derive(Parser)]
#[command(
    name = "warmfs",
    version,
    after_help = "Examples:\n  warmfs run --immutable /nfs/imagenet -- python train.py\n  warmfs mount /nfs/imagenet /mnt/imagenet --immutable"
)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(Box<run::Args>),
    Mount(Box<mount::Args>),
    Unmount(unmount::Args),
    Upgrade(Box<upgrade::Args>),
    List(list::Args),
    Status(status::Args),
    Prefetch(prefetch::Args),
    Evict(evict::Args),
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
    crate::daemon::resume(mount_flags::parse).unwrap_or_else(run_command).unwrap_or_else(crate::logging::complain)
}

fn run_command() -> anyhow::Result<ExitCode> {
    let arguments = mount_options::rewrite(std::env::args_os().collect(), &Cli::command());
    let Some(arguments) = arguments.unwrap_or_else(|error| error.exit()) else { return Ok(ExitCode::SUCCESS) };
    let matches = Cli::command().get_matches_from(&arguments);
    let command = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command;
    let matches = matches.subcommand().map_or(&matches, |(_, matches)| matches);
    if matches!(command, Command::Run(_) | Command::Mount(_) | Command::Upgrade(_)) {
        mount_flags::warn_of_two_cache_dirs(&arguments);
    }
    match command {
        Command::Run(args) => args.run(matches),
        Command::Mount(args) => args.run(matches),
        Command::Upgrade(args) => args.run(matches),
        Command::List(args) => args.run(),
        Command::Unmount(args) => args.run(),
        Command::Prefetch(args) => args.run(),
        Command::Status(args) => args.run(),
        Command::Evict(args) => args.run(),
        Command::Refresh(args) => args.run(),
        Command::Stats(args) => args.run(),
        Command::Trace(args) => args.run(),
        Command::Report(args) => args.run(),
        Command::Cache(args) => args.run(),
        Command::Serve(args) => args.run(),
        Command::Bench(args) => args.run(),
        Command::Completions(args) => args.run(),
    }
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

/// Passes on what a daemon has said of single paths.
fn print_messages(messages: &[String]) {
    messages.iter().for_each(|message| drop(writeln!(io::stderr(), "warmfs: {}", crate::text::printable(message))));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn umount_is_unmount() {
        assert!(matches!(Cli::parse_from(["warmfs", "umount", "/mnt"]).command, Command::Unmount(_)));
    }
}
