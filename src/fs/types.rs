//! What goes into and comes out of a [`Filesystem`](super::Filesystem).

use std::ffi::OsString;
use std::fs::File;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::source::{Attrs, Kind, LockKind, RangeLock};

/// Also the file's `st_ino`. It may stand for another file once the kernel has forgotten it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Deserialize, Serialize)]
pub struct NodeId(pub u64);

impl NodeId {
    pub const ROOT: Self = Self(1);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HandleId(pub u64);

impl HandleId {
    pub const NONE: Self = Self(0);
}

/// Who sent a request.
#[derive(Clone, Copy)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    pub tid: u32,
}

/// Attributes for the kernel, and how long it may keep them.
#[derive(Clone, Copy)]
pub struct Stat {
    pub node: NodeId,
    pub attrs: Attrs,
    pub ttl: Duration,
}

/// What a name stands for, and how long the kernel may keep that. A node in it counts as looked up.
#[derive(Clone, Copy)]
pub struct Entry {
    pub stat: Option<Stat>,
    pub ttl: Duration,
}

pub struct DirEntry {
    pub name: OsString,
    pub kind: Kind,
    pub next_offset: u64,
    /// For `.` and `..`, which count as no lookup.
    pub dot: Option<NodeId>,
    /// Absent for the dots, and for a name that could not be looked at.
    pub entry: Option<Entry>,
}

pub struct Opened {
    pub node: NodeId,
    pub handle: HandleId,
    pub size: u64,
    /// Whether the pages that the kernel holds are still right.
    pub keep_pages: bool,
    /// Whether `close` has anything to tell us.
    pub needs_flush: bool,
    /// Nobody can read or map through this handle, so its writes need no copy in the page cache.
    pub is_write_only: bool,
    /// A verified copy that the kernel may read by itself.
    pub backing: Option<File>,
}

#[derive(Clone, Copy)]
pub enum Lock {
    Whole(LockKind),
    Range(RangeLock),
}

#[derive(Clone, Copy)]
pub struct LockRequest {
    pub handle: HandleId,
    /// The kernel's name for the process, or for the open file.
    pub owner: u64,
    pub lock: Lock,
}
