//! A tree cut down to what another user may read.
//!
//! Listings and cached blocks are shared by all users, and a control request passes none of the kernel's checks.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::OFlags;

use crate::cache::store::PutError;
use crate::fetch::CachedFile;
use crate::readahead::prefetch::walk::{Located, Tree};
use crate::source::{Attrs, Errno, Kind, Result, Source, User};

pub struct Permitted<'a> {
    pub tree: Box<dyn Tree + 'a>,
    pub source: &'a Source,
    pub user: User,
}

impl Permitted<'_> {
    fn has_acl(&self, path: &Path) -> bool {
        let file = self.source.open_file(&self.user, &path.into(), OFlags::PATH);
        file.and_then(|file| file.xattr(&self.user, OsStr::new("system.posix_acl_access"))).is_ok()
    }

    /// The source judges, but one that checks nothing itself must not overrule the mode bits.
    fn check(&self, path: &Path, bits_allow: bool, ask_source: impl FnOnce() -> Result<()>) -> Result<()> {
        if bits_allow || self.has_acl(path) { ask_source() } else { Err(Errno::ACCESS) }
    }

    fn open(&self, path: &Path) -> Result<()> {
        self.source.open_file(&self.user, &path.into(), OFlags::RDONLY).map(drop)
    }
}

// A method that the trait gains must not pass here unchecked.
#[deny(clippy::missing_trait_methods)]
impl Tree for Permitted<'_> {
    fn below(&self) -> &dyn Tree {
        &*self.tree
    }

    fn roots(&self) -> [&Path; 2] {
        self.tree.roots()
    }

    /// A walk calls this before it looks at any name in the directory.
    fn stat_directory(&self, path: &Path) -> Result<Attrs> {
        let attrs = self.tree.stat_directory(path)?;
        let search = || self.source.open_dir(&self.user, &path.into())?.stat_child(OsStr::new(".")).map(drop);
        self.check(path, self.user.may_search(&attrs), search).map(|()| attrs)
    }

    fn child(&self, parent: &Path, name: &OsStr) -> Result<(Attrs, Option<PathBuf>)> {
        let (attrs, target) = self.tree.child(parent, name)?;
        if attrs.kind() == Kind::RegularFile {
            let path = parent.join(name);
            self.check(&path, self.user.may_read(&attrs), || self.open(&path))?;
        }
        Ok((attrs, target))
    }

    /// A file that its mode bits allow costs no call, and the source still judges when it is fetched. For any other,
    /// the error makes the walk ask [`Tree::child`].
    fn children(&self, path: &Arc<Path>, each: &mut dyn FnMut(&OsStr, Result<Attrs>)) -> Result<()> {
        self.check(path, self.user.may_read(&self.tree.stat_directory(path)?), || self.open(path))?;
        let is_open = |attrs: &Attrs| attrs.kind() != Kind::RegularFile || self.user.may_read(attrs);
        let if_open = |attrs| Some(attrs).filter(is_open).ok_or(Errno::ACCESS);
        self.tree.children(path, &mut |name, attrs| each(name, attrs.and_then(if_open)))
    }

    // The rest is asked only about what the methods above have let through.

    fn file(&self, located: &Located) -> std::result::Result<Arc<CachedFile>, String> {
        self.tree.file(located)
    }

    fn is_settled(&self, attrs: &Attrs, seen_for: Duration) -> bool {
        self.tree.is_settled(attrs, seen_for)
    }

    fn recheck(&self, located: &Located) -> std::result::Result<Attrs, &'static str> {
        self.tree.recheck(located)
    }

    fn expect_open(&self, located: &Located) {
        self.tree.expect_open(located);
    }

    fn publish(&self, directory: &Path) -> std::result::Result<(), PutError> {
        self.tree.publish(directory)
    }
}
