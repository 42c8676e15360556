//! Seeing and steering the cache: `list`, `status`, `evict`, pins, other users, and what a mount warns of.

mod evict;
mod list;
mod others;
mod pins;
mod status;
mod warnings;

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

/// The flags of a live mount, and of a dataset.
const MODES: [&[&str]; 2] = [&[], &["--immutable"]];

fn on(path: &Path, words: &str) -> Command {
    let mut command = warmfs();
    command.args(words.split(' ')).arg(path);
    command
}

fn totals(status: &Value) -> [usize; 5] {
    ["files", "bytes", "cached_files", "cached_bytes", "pinned_bytes"]
        .map(|name| status[name].as_u64().unwrap() as usize)
}

/// Files, bytes, cached files, cached bytes and pinned bytes.
#[track_caller]
fn status(path: &Path) -> [usize; 5] {
    totals(&on(path, "status --json").run().json())
}

/// Fills directories with this many files of 1 MiB each.
fn fill(sandbox: &Sandbox, directories: &[(&str, u64)]) {
    for (name, count) in directories {
        (0..*count).for_each(|index| drop(sandbox.write(format!("{name}/{index}"), seeded_bytes(index, MIB))));
    }
    settle(&sandbox.source);
}

/// Runs a script in the sandbox, where `./warmfs` is the binary: the checkout may be closed to other users.
fn as_user(sandbox: &Sandbox, user: User, script: &str) -> Command {
    if fs::File::create_new(sandbox.path("warmfs")).is_ok() {
        rustix::mount::mount_bind(WARMFS, sandbox.path("warmfs")).unwrap();
    }
    let mut command = user.shell(script);
    command.current_dir(sandbox.path(""));
    command
}

/// Covers /dev/fuse with a node of this mode, in the test's namespace only.
fn set_fuse_mode(sandbox: &Sandbox, mode: &str) {
    let devices = sandbox.tmpfs(&format!("dev-{mode}"), "size=1m");
    shell("mknod -m $1 fuse c 10 229; mount --bind fuse /dev/fuse").arg(mode).current_dir(devices).succeed();
}
