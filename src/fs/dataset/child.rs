//! What a directory holds under one name.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use super::freshness::CheckTime;
use crate::cache::listing::Entry;
use crate::source::{Attrs, Source, Xattrs};

#[derive(Clone)]
pub struct Child {
    pub attrs: Attrs,
    /// Empty unless it is a symbolic link.
    pub target: OsString,
    pub xattrs: Xattrs,
    /// Whether any later change must show in its version.
    pub is_settled: bool,
    pub checked: CheckTime,
}

impl Child {
    pub fn from_entry(entry: &Entry, has_acl: bool, is_settled: bool, checked: CheckTime) -> Self {
        let xattrs = match (entry.may_have_xattrs, has_acl) {
            (false, _) => Xattrs::None,
            (true, true) => Xattrs::Acl,
            (true, false) => Xattrs::Other,
        };
        Self { attrs: entry.attrs, target: OsStr::from_bytes(entry.target).to_owned(), xattrs, is_settled, checked }
    }

    pub fn to_entry<'a>(&'a self, name: &'a OsStr) -> Entry<'a> {
        let may_have_xattrs = self.xattrs != Xattrs::None;
        Entry { name: name.as_bytes(), attrs: self.attrs, target: self.target.as_bytes(), may_have_xattrs }
    }

    pub fn has_acl(&self) -> bool {
        self.xattrs == Xattrs::Acl
    }

    /// Whether a stat that found these attributes confirms all of it.
    pub fn is_confirmed_by(&self, source: &Source, found: &Attrs) -> bool {
        let state =
            |attrs: &Attrs| (source.version(attrs), attrs.mode, attrs.uid, attrs.gid, attrs.links, attrs.device);
        state(&self.attrs) == state(found)
    }
}

/// What is known of a name without asking the source.
pub enum Known {
    /// Its check may be too old to count.
    Present(Child),
    Absent,
    Nothing,
}

/// True after a `chmod` or a new hard link, which change the version and no byte.
pub fn may_hold_same_bytes(known: &Attrs, found: &Attrs) -> bool {
    (known.kind(), known.size, known.mtime) == (found.kind(), found.size, found.mtime)
}
