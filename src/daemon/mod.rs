//! The life of a mount: starting it, keeping it through crashes and upgrades, and ending it without losing anything.
//!
//! A mount is two processes. The keeper holds the connection to the kernel and all that must outlast a crash, and
//! is the one that users, systemd and signals see. The worker answers requests, and can be replaced at any moment.
//! `mount` and `run` differ only in how the keeper comes by its connections: a run has one for each directory.

mod assemble;
mod child;
mod detach;
mod exec;
mod keeper;
pub mod link;
mod mount;
mod mountpoint;
mod remote;
mod run;
mod settings;
mod state;
mod sweeper;
mod unmounted;
mod upgrade;
mod worker;

use std::process::ExitCode;

pub use child::wait_for_exit;
pub use exec::own_binary;
use exec::{Role, inherited};
pub use mount::mount;
pub use run::{Run, canonical_directory};
pub use settings::{Parse, Plan, Settings};
pub use unmounted::Unmounted;

/// Goes on as one of a mount's processes, if a keeper has started this one.
pub fn resume(parse: Parse) -> Option<anyhow::Result<ExitCode>> {
    inherited(Role::Worker)
        .map(|given| worker::run(given?, parse))
        .or_else(|| inherited(Role::Trial).map(|given| upgrade::try_out(given?, parse)))
        .or_else(|| inherited(Role::Keeper).map(|given| keeper::resume(given?, parse)))
        .or_else(|| inherited(Role::Sweeper).map(|given| sweeper::run(given?)))
}
