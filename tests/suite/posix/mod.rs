//! The mount as programs and administrators meet it.

mod administration;
mod bad_input;
mod coherence;
mod default_cost;
mod exactness;
mod images;
mod lifecycle;
mod locks;
mod lost_replies;
mod mappings;
mod model;
mod outside_moves;
mod permissions;
mod programs;
mod races;
mod reading;
mod source_faults;
mod writing;

use std::process::Command;

use crate::support::program;

/// Nothing expires during a test, so whatever shows was made to show.
const LONG_TTL: [&str; 2] = ["--ttl", "1h"];
const SHORT_TTL: [&str; 2] = ["--ttl", "200ms"];

/// Time is the thing tested here. The kernel rounds a timeout up to its next ticks.
fn outlast_short_ttl() {
    std::thread::sleep(std::time::Duration::from_millis(250));
}

/// For mappings and `fcntl` locks, which need a process of their own.
fn python(script: &str) -> Command {
    let mut command = program("/usr/bin/python3");
    // Tests that a shell runs in the background inherit an ignored SIGINT.
    let prelude =
        "import errno, fcntl, mmap, os, signal, sys, time; signal.signal(signal.SIGINT, signal.default_int_handler)";
    command.args(["-u", "-c", &format!("{prelude}\n{script}")]);
    command
}
