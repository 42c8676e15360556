//! What we remember of one file that the kernel knows. There may be millions, so it is kept small.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;

pub use crate::fs::NodeId;
use crate::source::{Attrs, SourceFile};

#[derive(Clone)]
pub struct Link {
    pub parent: NodeId,
    pub name: Box<OsStr>,
    /// When a change of ours gave the name, or 0. A stat begun before that knows less than we do.
    pub given: u64,
}

impl Link {
    pub fn is(&self, parent: NodeId, name: &OsStr) -> bool {
        self.parent == parent && &*self.name == name
    }
}

/// How the pages that the kernel holds of a file relate to its version.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pages {
    /// The next open drops them.
    Unknown,
    Current,
    /// Read from a file that could change without its version showing it; stale at the next check.
    Young,
    /// Of an older version, and the file is open: they must go before the kernel gets new attributes.
    Stale,
}

/// Times are monotonic nanoseconds.
pub struct Node {
    pub attrs: Attrs,
    /// The newest name. None for the root, and for a file that has lost all that we knew.
    pub link: Option<Link>,
    /// The kernel's references, and ours: one for each link that has this node as its parent.
    pub references: u64,
    /// When the stat that gave `attrs` began, or when they expired.
    pub checked: u64,
    /// When we first saw this version, or last changed the file ourselves.
    pub changed: u64,
    /// `attrs` are known to be out of date.
    pub is_expired: bool,
    /// The file is open, and the kernel has not been told its new size.
    pub is_resized: bool,
    /// On an immutable mount: the file differs from its listing, and this node only answers ESTALE.
    pub is_gone: bool,
    /// On an immutable mount: its listing says that it has no extended attributes.
    pub lacks_xattrs: bool,
    /// On an immutable mount: it looks young, but whoever built its listing saw it hold still.
    pub is_vouched_for: bool,
    /// On an immutable mount: it has counted towards reading its directory ahead.
    pub was_fetched: bool,
    pub pages: Pages,
}

impl Node {
    pub fn new(attrs: Attrs, checked: u64) -> Self {
        let (changed, pages) = (crate::clock::monotonic_ns(), Pages::Unknown);
        Self {
            attrs,
            link: None,
            references: 0,
            checked,
            changed,
            is_expired: false,
            is_resized: false,
            is_gone: false,
            lacks_xattrs: false,
            is_vouched_for: false,
            was_fetched: false,
            pages,
        }
    }
}

/// What a node has while it is open on a live mount.
#[derive(Default)]
pub struct OpenState {
    pub handles: u32,
    /// Handles that have written. Some sources show a write in the version only when it is closed.
    pub dirty_handles: u32,
    pub writers: Vec<Arc<SourceFile>>,
    /// Opened for reading before the file lost its name or its permissions.
    pub pinned: Option<Arc<SourceFile>>,
    /// Opened from the cache alone, under this path, which still finds its blocks once the name is gone.
    pub cached_as: Option<PathBuf>,
}
