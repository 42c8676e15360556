//! What goes into and comes out of a [`Filesystem`](super::Filesystem).

use std::ffi::{OsStr, OsString};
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
    /// The inode number of a name that counts as no lookup, such as `.` and `..`.
    pub number: Option<NodeId>,
    /// Absent for those, and for a name that could not be looked at.
    pub entry: Option<Entry>,
}

/// `.` and `..` come first, and an offset past them is an index into a list of names.
const DOTS: u64 = 2;

impl DirEntry {
    pub fn named(name: &OsStr, kind: Kind, index: usize, entry: Option<Entry>) -> Self {
        Self { name: name.to_owned(), kind, next_offset: index as u64 + DOTS + 1, number: None, entry }
    }
}

/// Counts down the bytes of the kernel's buffer for a directory's entries.
pub struct Room {
    left: usize,
    /// What each entry takes besides its name.
    header: usize,
}

impl Room {
    /// For entries with their attributes.
    pub fn new(bytes: usize) -> Self {
        Self { left: bytes, header: 152 }
    }

    pub fn for_names(bytes: usize) -> Self {
        Self { left: bytes, header: 24 }
    }

    pub fn take(&mut self, name: &OsStr) -> bool {
        let needed = (self.header + name.len()).next_multiple_of(8);
        let fits = needed <= self.left;
        if fits {
            self.left -= needed;
        }
        fits
    }

    /// Those of `.` and `..` that come at or after `offset`, and the index of the first name after them.
    pub fn dots(&mut self, node: NodeId, parent: NodeId, offset: u64) -> (Vec<DirEntry>, usize) {
        let dot = |(next_offset, name, node): (u64, &str, NodeId)| {
            let entry =
                DirEntry { name: name.into(), kind: Kind::Directory, next_offset, number: Some(node), entry: None };
            (next_offset > offset && self.take(&entry.name)).then_some(entry)
        };
        (
            [(1, ".", node), (2, "..", parent)].into_iter().filter_map(dot).collect(),
            offset.saturating_sub(DOTS) as usize,
        )
    }
}

/// What a change is about: these names, each in its directory, or with none the node itself.
#[derive(Clone)]
pub struct Touched {
    pub node: NodeId,
    pub names: Vec<(NodeId, OsString)>,
}

pub struct Opened {
    pub node: NodeId,
    pub handle: HandleId,
    pub size: u64,
    /// Whether the pages that the kernel holds are still right.
    pub keep_pages: bool,
    /// Whether `close` has anything to tell us.
    pub needs_flush: bool,
    /// Its writes make no copy in the page cache. Only for a handle that nobody can read or map through.
    pub bypasses_pages: bool,
    /// A verified copy that the kernel may read by itself.
    pub backing: Option<File>,
}

#[derive(Clone, Copy)]
pub enum Lock {
    Whole(LockKind),
    Range(RangeLock),
}

impl Lock {
    pub fn kind(self) -> LockKind {
        let (Self::Whole(kind) | Self::Range(RangeLock { kind, .. })) = self;
        kind
    }
}

#[derive(Clone, Copy)]
pub struct LockRequest {
    pub handle: HandleId,
    /// The kernel's name for the process, or for the open file.
    pub owner: u64,
    pub lock: Lock,
}
