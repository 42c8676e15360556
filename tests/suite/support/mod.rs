//! What the tests share. A test starts with [`Sandbox::new`], and every guard cleans up when dropped.

mod command;
mod data;
mod mount;
mod sandbox;
mod scripted;
mod servers;
#[path = "../../slowfs/slow/mod.rs"]
mod slow;
mod trace;
mod wait;

pub use command::{Finished, Process, Run, User, WARMFS, copy_binary, processes_with, program, shell, warmfs};
pub use data::{
    Dataset, allocated_bytes, assert_in_four_attempts, drop_pages, errno, files_under, names_in, seeded_bytes, settle,
    sized,
};
pub use mount::{Mount, Stats};
pub use sandbox::{Sandbox, is_mounted};
pub use scripted::{Answer, HttpRequest, ScriptedServer};
pub use servers::{Nginx, Serve};
pub use slow::{Call, Fault, SlowOptions, SlowSource};
pub use trace::{Span, Trace};
pub use wait::{PATIENCE, take_precedence, wait_for, wait_until};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
