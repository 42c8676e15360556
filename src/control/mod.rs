//! How commands reach a running mount.
//!
//! The daemon listens on an abstract Unix socket named for the mount's device number, so that it is
//! found without touching the mount. Such a socket has no permissions, so each side checks the
//! other's user. A connection carries one request and its replies, as lines of JSON. Where the socket is
//! out of reach, as in a container, the same lines go through the mount.

mod client;
mod endpoint;
mod handler;
pub mod hints;
mod peer;
mod permitted;
pub mod runs;
mod server;
pub mod socket;
mod survey;
pub mod tunnel;

use std::ffi::OsString;
use std::io::{self, BufRead, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use client::{Connection, stats_at};
pub use endpoint::{Endpoint, is_warmfs};
pub use handler::{Handler, Supervisor};
pub use server::Server;
pub use survey::{Findings, Tally};

use crate::fs::Caller;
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
    /// The same, and keeps them on the disk.
    Pin {
        jobs: usize,
    },
    /// Followed by paths too.
    Evict,
    UnpinAll,
    Status {
        path: OsString,
    },
    Describe,
    /// After [`Reply::SendBinary`], a byte follows that carries the descriptor of the new binary.
    Upgrade {
        flags: Vec<OsString>,
    },
}

impl Request {
    /// Whether any user may ask it of a mount that lets other users in.
    fn is_open_to_others(&self) -> bool {
        matches!(self, Self::Stats | Self::Describe | Self::Status { .. } | Self::Prefetch { .. })
    }
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Description {
    pub source: OsString,
    pub immutable: bool,
    pub read_only: bool,
    pub cache_dir: Option<OsString>,
    pub remote: Option<String>,
    /// What `--namespace` says.
    pub namespace: Option<OsString>,
    /// The worker's.
    pub pid: u32,
    pub version: String,
    pub run: Option<RunDetails>,
}

impl Description {
    /// By its worker's pid, or its run's job.
    fn is_called(&self, name: &str) -> bool {
        name == self.pid.to_string() || self.run.as_ref().is_some_and(|run| run.job.as_deref() == Some(name))
    }
}

/// What tells one `warmfs run` from another.
#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub struct RunDetails {
    pub program: String,
    /// What `--job` names.
    pub job: Option<String>,
    /// Whether other ranks may join.
    pub is_shared: bool,
    pub lookahead: bool,
}

#[derive(Deserialize, Serialize)]
pub enum Reply {
    Stats(Snapshot),
    TraceStarted {
        shows_opens: bool,
    },
    TraceStopped(trace::Summary),
    Refreshed,
    Unpinned,
    Prefetching(Progress),
    Prefetched(Progress),
    Surveying(Tally),
    /// One at a time, since there may be more than a line holds.
    Directory(OsString, Tally),
    Surveyed(Findings),
    Described(Description),
    SendBinary,
    /// With what the new binary warned of.
    Upgraded {
        warnings: String,
    },
    Failed(String),
}

fn peer_of(stream: &UnixStream) -> io::Result<Caller> {
    let peer = crate::descriptors::peer_of(stream.as_fd())?;
    Ok(Caller { uid: peer.uid, gid: peer.gid, tid: peer.pid as u32 })
}

pub fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

pub fn receive<T: DeserializeOwned>(stream: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    if stream.take(MAX_LINE).read_until(b'\n', &mut line)? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(serde_json::from_slice(&line)?)
}
