//! The only code that touches the slow directory.
//!
//! Paths are relative to a root descriptor and are resolved beneath it without following links, so
//! a link swapped into the source leads nowhere. Every call may block, and returns the source's errno.

pub mod access;
mod append;
mod attrs;
mod descriptors;
mod dir;
mod file;
mod filesystems;
mod images;
mod lock;
mod mappings;
pub mod mountinfo;
mod open;
mod process;
mod root;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod user;

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{self, AtFlags, OFlags, StatxFlags};
pub use rustix::io::Errno;

pub use attrs::{Attrs, Kind, Timestamp, Version};
pub use descriptors::Descriptors;
pub use dir::{Listed, NewEntry, SourceDir, Xattrs};
pub use file::{AttrChanges, SourceFile};
pub use filesystems::{Description, Filesystem};
pub use lock::{LockKind, RangeLock};
pub use process::{is_proc_foreign, namespace_pids, process, process_directory, process_status};
use root::Root;
pub use root::never_enter;
pub use user::{User, daemon_overrides_permissions};

use crate::stats::Op;

pub type Result<T> = std::result::Result<T, Errno>;

/// After this long, a file cannot change again within the tick of its last timestamp.
pub const SETTLE_TIME: Duration = Duration::from_secs(2);
/// The same, where timestamps come from a server whose clock is not ours.
const REMOTE_SETTLE_TIME: Duration = Duration::from_secs(60);

const ALL_ATTRS: StatxFlags = StatxFlags::BASIC_STATS.union(StatxFlags::BTIME);

pub struct Source {
    root: Arc<Root>,
}

impl Source {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let path = path.canonicalize()?;
        let source = Self::from_root(Root::open_directory(&path)?, path)?;
        // A root that can be listed and not searched is of no use.
        source.root.resolver.open(source.root(), Path::new(""), OFlags::PATH)?;
        Ok(source)
    }

    /// From the `root` and `path` of another process's source. By now our own mount may cover that path.
    pub fn from_root(root: OwnedFd, canonical_path: PathBuf) -> anyhow::Result<Self> {
        Ok(Self { root: Arc::new(Root::new(root, canonical_path)?) })
    }

    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.descriptor()
    }

    /// The canonical path.
    pub fn path(&self) -> &Path {
        &self.root.path
    }

    pub fn shared_path(&self) -> Arc<Path> {
        self.root.path.clone()
    }

    /// For messages, in which the root's own path would be empty.
    pub fn full_path(&self, path: &Path) -> PathBuf {
        self.path().iter().chain(path).collect()
    }

    /// The filesystem that holds this file. It does no I/O and takes no lock.
    pub fn filesystem(&self, attrs: &Attrs) -> Description {
        self.root.filesystems.known().describe(attrs.device)
    }

    /// Tells the image that holds the file from others with the same timestamps. 0 for a file that is on none.
    pub fn image_identity(&self, attrs: &Attrs) -> u64 {
        self.root.filesystems.image_identity(attrs, || None)
    }

    /// By the kernel's table, without a call to the source.
    pub fn is_mount_point(&self, path: &Path) -> bool {
        self.root.filesystems.update();
        self.root.filesystems.known().is_mount_point(&self.full_path(path))
    }

    /// Not just the opposite: the source may have been renamed, which the table follows without telling.
    pub fn is_unmounted(&self, path: &Path) -> bool {
        let is_missing_from = |root: PathBuf| {
            let path = root.join(path);
            self.root.filesystems.mounts().is_ok_and(|mounts| mounts.iter().all(|mount| mount.mountpoint != path))
        };
        !self.is_mount_point(path) && std::fs::read_link(open::magic_link(self.root())).is_ok_and(is_missing_from)
    }

    /// Of the root's filesystem alone.
    pub fn is_fuse(&self) -> bool {
        self.root.filesystems.known().root.is_fuse
    }

    pub fn version(&self, attrs: &Attrs) -> Version {
        let known = self.root.filesystems.known();
        // Stored keys have no inode number anywhere below a FUSE root, whatever is mounted there.
        let has_inode = known.describe(attrs.device).has_stable_inodes && !known.root.is_fuse;
        // A rename gives one ctime to the file that it moves and the one that it replaces, which may still be open.
        let stand_in = if attrs.links == 0 { u64::MAX } else { 0 };
        let inode = if has_inode { attrs.inode } else { stand_in };
        Version { size: attrs.size, mtime: attrs.mtime, ctime: attrs.ctime, inode }
    }

    /// Whether the two are the same file, though perhaps not the same version of it.
    pub fn is_same_file(&self, known: &Attrs, found: &Attrs) -> bool {
        let is_renumbered = || {
            [known, found].iter().all(|attrs| !self.filesystem(attrs).has_stable_inodes)
                && (found.is_dir() || self.version(known) == self.version(found))
        };
        // A link's target never changes, so this is another that has got its number.
        let is_relinked = known.kind() == Kind::Symlink && (known.size, known.mtime) != (found.size, found.mtime);
        known.kind() == found.kind()
            && !is_relinked
            && ((known.device, known.inode, known.birth) == (found.device, found.inode, found.birth) || is_renumbered())
    }

    /// Whether any further change must show in the version. `seen_for` is how long ago we first saw it.
    pub fn is_settled(&self, attrs: &Attrs, seen_for: Duration) -> bool {
        #[cfg(test)]
        if self.root.script.settles_at_once() {
            return true;
        }
        let needed = if self.filesystem(attrs).is_network { REMOTE_SETTLE_TIME } else { SETTLE_TIME };
        seen_for > SETTLE_TIME || attrs.ctime.age() > needed
    }

    pub fn stat(&self, user: &User, path: &Path) -> Result<Attrs> {
        self.stat_with(user, path, |dir, name| self.root.stat(dir, name, AtFlags::empty(), ALL_ATTRS))
    }

    /// A stat that the source's client may not answer from its cache, nor any step of the path to it.
    pub fn stat_uncached(&self, user: &User, path: &Path) -> Result<Attrs> {
        let stat = |dir: BorrowedFd, name: &OsStr| self.root.stat(dir, name, AtFlags::STATX_FORCE_SYNC, ALL_ATTRS);
        // A client keeps the names in a directory for as long as it sees no change of the directory.
        for ancestor in path.ancestors().skip(1).collect::<Vec<_>>().into_iter().rev() {
            self.stat_with(user, ancestor, stat)?;
        }
        self.stat_with(user, path, stat)
    }

    /// A stat in place of an open. NFS asks its server at each open, and otherwise keeps attributes for up to a minute.
    pub fn stat_like_open(&self, user: &User, path: &Path) -> Result<Attrs> {
        self.stat_with(user, path, |dir, name| self.root.stat_like_open(dir, name))
    }

    fn stat_with(&self, user: &User, path: &Path, stat: impl Fn(BorrowedFd, &OsStr) -> Result<Attrs>) -> Result<Attrs> {
        let stat_from = |root: BorrowedFd| {
            let _acting = user.act()?;
            match path.file_name().filter(|name| *name == path) {
                // One name has no link on the way to it, and so needs no descriptor.
                Some(name) => stat(root, name),
                None => stat(self.root.resolver.open(root, path, OFlags::PATH)?.as_fd(), OsStr::new("")),
            }
        };
        self.root.timed(Op::SourceStat, path, None, |_| self.root.with(stat_from))
    }

    /// With `OFlags::PATH`, opens any kind of file for its metadata alone.
    pub fn open_file(&self, user: &User, path: &Arc<Path>, flags: OFlags) -> Result<SourceFile> {
        let open = |root: BorrowedFd| {
            let _acting = user.act()?;
            open::guarded(flags, |flags| self.root.resolver.open(root, path, flags))
        };
        let descriptor = self.root.timed(Op::SourceOpen, path, None, |_| self.root.with(open))?;
        Ok(SourceFile::new(descriptor, flags, path.clone(), user.clone(), self.root.clone()))
    }

    pub fn open_dir(&self, user: &User, path: &Arc<Path>) -> Result<SourceDir> {
        let open = || self.open_dir_with(user, path, OFlags::PATH);
        #[cfg(test)]
        let open = || self.root.script.run(Op::SourceStat, path, open);
        Ok(open()?.into())
    }

    /// Opens it as a program that lists it would, which makes an NFS client check it.
    pub fn open_dir_to_list(&self, user: &User, path: &Arc<Path>) -> Result<SourceDir> {
        self.root
            .timed(Op::SourceStat, path, None, |_| self.open_dir_with(user, path, OFlags::RDONLY))
            .map(SourceDir::unread)
    }

    fn open_dir_with(&self, user: &User, path: &Arc<Path>, flags: OFlags) -> Result<SourceFile> {
        let flags = flags | OFlags::DIRECTORY;
        self.root.reconnect_if_detached();
        let descriptor = self.root.with(|root| {
            let _acting = user.act()?;
            self.root.resolver.open(root, path, flags)
        })?;
        Ok(SourceFile::new(descriptor, flags, path.clone(), user.clone(), self.root.clone()))
    }

    /// Takes over a file that another process opened, from its `SourceFile::descriptor`.
    pub fn adopt(&self, descriptor: OwnedFd, path: Arc<Path>, user: User) -> SourceFile {
        let flags = fs::fcntl_getfl(&descriptor).unwrap_or(OFlags::PATH);
        SourceFile::new(descriptor, flags, path, user, self.root.clone())
    }

    pub fn statfs(&self) -> Result<fs::StatVfs> {
        self.root.timed(Op::SourceStat, Path::new(""), None, |_| self.root.with(|root| fs::fstatvfs(root)))
    }
}
