//! warmfs mounts a slow directory and serves it from memory, a local disk and a shared HTTP cache.
//!
//! The command line is the interface: this library exposes only its entry point.

mod bench;
mod cache;
mod cli;
mod clock;
mod control;
mod daemon;
mod descriptors;
mod fetch;
mod fs;
mod fuse;
#[cfg(fuzzing)]
pub mod fuzzing;
mod limits;
mod logging;
mod lookahead;
mod profile;
mod readahead;
mod report;
mod runtime;
mod server;
mod service;
mod sharded;
mod signals;
mod source;
mod stats;
mod text;
mod trace;

/// Runs the `warmfs` command with this process's arguments.
pub fn run() -> std::process::ExitCode {
    cli::run()
}

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded_cases() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
