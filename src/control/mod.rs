//! How `stats`, `trace`, `prefetch`, `refresh` and `unmount` reach a running mount.
//!
//! The daemon listens on an abstract Unix socket named for the mount's device number, so that it is
//! found without touching the mount. Such a socket has no permissions, so each side checks the
//! other's user. A connection carries one request and its replies, as lines of JSON.

mod client;
mod server;

use std::ffi::OsString;
use std::io::{self, BufRead, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use client::{Connection, stats_at};
pub use server::Server;

use crate::readahead::Progress;
use crate::stats::Snapshot;
use crate::trace;

const MAX_LINE: u64 = 1 << 20;

/// Paths in the mount are relative to the source.
#[derive(Deserialize, Serialize)]
pub enum Request {
    Stats,
    TraceStart {
        file: OsString,
        max_size: u64,
    },
    TraceStop,
    Refresh {
        path: OsString,
    },
    /// Followed by a line for each path, and then `null`.
    Prefetch {
        jobs: usize,
    },
}

#[derive(Deserialize, Serialize)]
pub enum Reply {
    Stats(Snapshot),
    TraceStarted { shows_opens: bool },
    TraceStopped(trace::Summary),
    Refreshed,
    Prefetching(Progress),
    Prefetched(Progress),
    Failed(String),
}

/// A random suffix follows, so that nobody can take the name first.
fn socket_prefix(device: &str) -> String {
    format!("warmfs/{device}/")
}

fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

fn receive<T: DeserializeOwned>(stream: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    if stream.take(MAX_LINE).read_until(b'\n', &mut line)? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(serde_json::from_slice(&line)?)
}
