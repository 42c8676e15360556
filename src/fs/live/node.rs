//! What we remember of one file that the kernel knows. There may be millions, so it is kept small.

use std::ffi::OsStr;

use super::acl::Acl;
use super::pages::Pages;
use crate::fs::NodeId;
use crate::source::Attrs;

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

/// Times are monotonic nanoseconds.
pub struct Node {
    pub attrs: Attrs,
    /// The newest name. None for the root, and for a file that has lost all that we knew.
    pub link: Option<Link>,
    /// One for each link that has this node as its parent, and for each open handle.
    pub dependents: u32,
    pub lookups: u64,
    /// When the stat that gave `attrs` began, or when they expired.
    pub checked: u64,
    /// When we first saw this version, or last changed the file ourselves.
    pub changed: u64,
    pub serial: u32,
    /// `attrs` are known to be out of date.
    pub is_expired: bool,
    /// A tier may hold the version in `attrs`, under the newest name.
    pub may_be_cached: bool,
    /// It is the node of the inode whose number is its id, on the source's own filesystem.
    pub owns_inode: bool,
    pub pages: Pages,
    /// Only if it has one, or is the root.
    pub acl: Option<Box<Acl>>,
}

impl Node {
    /// The groups that may be what lets a caller use the file.
    pub fn favoured_groups(&self) -> impl Iterator<Item = u32> {
        let named = self.acl.iter().flat_map(|acl| acl.favoured_groups(self.attrs.mode));
        named.chain(self.attrs.favours_group().then_some(self.attrs.gid))
    }
}
