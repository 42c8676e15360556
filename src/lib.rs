//! warmfs mounts a slow directory and serves it from memory, a local disk and a shared HTTP cache.
//!
//! The command line is the interface: this library exposes only its entry point.

mod bench;
mod cache;
mod cli;
mod clock;
mod logging;
mod report;
mod server;
mod stats;
mod text;
mod trace;

/// Runs the `warmfs` command with this process's arguments.
pub fn run() -> std::process::ExitCode {
    cli::run()
}
