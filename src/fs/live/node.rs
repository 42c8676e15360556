//! What we remember of one file that the kernel knows. There may be millions, so it is kept small.
//!
//! Its place in the tree is a [`Node`]. All that a stat, an open or a read changes is its [`NodeState`], which has a
//! lock of its own. No other node's lock, nor the tree's, may be taken under that.

use std::ffi::OsStr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::acl::Acl;
use super::open_files::OpenState;
use super::pages::Pages;
use crate::clock::monotonic_ns;
use crate::fs::NodeId;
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

/// Names a node in state that may outlast it. Its id alone may come to stand for another file.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileId {
    pub node: NodeId,
    pub serial: u32,
}

pub struct Node {
    /// The newest name. None for the root, and for a file that has lost all that we knew.
    pub link: Option<Link>,
    /// How many links have this node as their parent.
    pub children: u32,
    /// It is the node of the inode whose number is its id, on the source's own filesystem.
    pub owns_inode: bool,
    pub state: SharedState,
}

pub type SharedState = Arc<Mutex<NodeState>>;

/// Times are monotonic nanoseconds.
pub struct NodeState {
    pub attrs: Attrs,
    pub lookups: u64,
    /// When the stat that gave `attrs` began, or when they expired.
    pub checked: u64,
    /// When we first saw this version, or last changed the file ourselves.
    pub changed: u64,
    pub serial: u32,
    /// Part of the identity of the image that holds the file, if one does.
    pub image: u32,
    /// `attrs` are known to be out of date.
    pub is_expired: bool,
    /// A tier may hold the version in `attrs`, under the newest name.
    pub may_be_cached: bool,
    pub pages: Pages,
    pub acl: Acl,
    pub open: Option<Box<OpenState>>,
}

impl NodeState {
    pub fn new(attrs: &Attrs, checked: u64, serial: u32, image: u32) -> Self {
        Self {
            attrs: *attrs,
            lookups: 0,
            checked,
            changed: monotonic_ns(),
            serial,
            image,
            is_expired: false,
            may_be_cached: false,
            pages: Pages::new(attrs.size),
            acl: Acl::default(),
            open: None,
        }
    }

    /// Records that the file has changed, or is about to, so that no earlier stat of it counts.
    pub fn expire(&mut self) {
        self.checked = monotonic_ns();
        self.changed = self.checked;
        self.is_expired = true;
        self.pages.note_change();
        self.acl.expire();
    }

    /// The same, for a change that the kernel knows nothing of.
    pub fn note_foreign_change(&mut self) {
        self.expire();
        self.pages.spoil();
    }

    /// Makes the next use ask the source, without supposing that the file has changed.
    pub fn doubt(&mut self) {
        self.checked = monotonic_ns();
        self.is_expired = true;
    }

    /// Notes that the kernel has finished opening a handle, given the `settled_version` of that.
    pub fn note_use(&mut self, settled_version: Option<u64>) {
        if settled_version == Some(self.changed) {
            self.pages.note_reopened();
        }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub fn is_dirty(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.is_dirty())
    }

    pub fn writer(&self) -> Option<Arc<SourceFile>> {
        self.open.as_ref()?.writer()
    }

    pub fn pinned(&self) -> Option<Arc<SourceFile>> {
        self.open.as_ref()?.pinned()
    }

    /// The groups that may be what lets a caller use the file.
    pub fn favoured_groups(&self) -> Vec<u32> {
        let mut groups = self.acl.favoured_groups(self.attrs.mode);
        if self.attrs.favours_group() {
            groups.push(self.attrs.gid);
        }
        groups
    }
}
