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
mod target;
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
    Status(Box<status::Args>),
    Prefetch(Box<prefetch::Args>),
    Evict(Box<evict::Args>),
    Refresh(Box<refresh::Args>),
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
    let outcome = crate::daemon::resume(mount_flags::parse).unwrap_or_else(run_command);
    log::logger().flush();
    outcome.unwrap_or_else(crate::logging::complain)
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
        Command::Prefetch(args) => args.run(matches),
        Command::Status(args) => args.run(matches),
        Command::Evict(args) => args.run(matches),
        Command::Refresh(args) => args.run(matches),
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
    // SAFETY: it only ends the process. Exit handlers could wait for a lock that another thread holds.
    crate::signals::on_signal(&[libc::SIGINT], |_| unsafe { libc::_exit(INTERRUPTED.into()) })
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
    for message in messages {
        let _ = writeln!(io::stderr(), "warmfs: {}", crate::text::printable(message));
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
