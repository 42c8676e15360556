//! An open directory of the source: the calls that take a name in it.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use rustix::buffer::spare_capacity;
use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, RawDir, RenameFlags};

use super::file::XATTR_MAX;
use super::user::with_umask;
use super::{ALL_ATTRS, Attrs, Errno, Kind, Result, SourceFile, User, open};
use crate::stats::Op;

pub struct SourceDir {
    directory: SourceFile,
    child_stats: Freshness,
    /// Its own descriptor can be read, and is at the first name.
    is_unread: bool,
}

#[derive(Clone, Copy)]
enum Freshness {
    Plain,
    LikeOpen,
    Uncached,
}

/// One entry of a directory.
pub struct Listed<'a> {
    pub name: &'a OsStr,
    pub kind: Kind,
    pub inode: u64,
}

/// What can be created without opening it.
pub enum NewEntry {
    Directory { mode: u32, umask: u32 },
    Special { mode: u32, umask: u32, rdev: u32 },
    Symlink { target: OsString },
}

impl NewEntry {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Directory { .. } => Kind::Directory,
            Self::Special { mode, .. } => Kind::from_raw_mode(*mode),
            Self::Symlink { .. } => Kind::Symlink,
        }
    }
}

/// Which extended attributes a file has, of those that a FUSE mount would show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Xattrs {
    None,
    /// Some, and surely no POSIX ACL.
    Other,
    /// It has a POSIX ACL, or the source would not say.
    Acl,
}

impl Xattrs {
    fn among(names: &[u8]) -> Self {
        let is_acl = |name: &[u8]| matches!(name, b"system.posix_acl_access" | b"system.posix_acl_default");
        match names {
            b"" | b"security.selinux\0" => Self::None,
            _ if names.split(|byte| *byte == 0).any(is_acl) => Self::Acl,
            _ => Self::Other,
        }
    }
}

impl From<SourceFile> for SourceDir {
    fn from(directory: SourceFile) -> Self {
        Self { directory, child_stats: Freshness::Plain, is_unread: false }
    }
}

impl SourceDir {
    pub(super) fn unread(directory: SourceFile) -> Self {
        Self { is_unread: true, ..directory.into() }
    }

    /// Has the source's client check what it remembers of the directory, and of each child that is asked for.
    pub fn uncached(self) -> Result<Self> {
        self.directory.stat_uncached()?;
        Ok(Self { child_stats: Freshness::Uncached, ..self })
    }

    /// Makes the stat of each child as fresh as an open of it would be.
    pub fn like_open(self) -> Self {
        Self { child_stats: Freshness::LikeOpen, ..self }
    }

    /// The same directory, for calls that act as `user`.
    pub fn for_user(mut self, user: &User) -> Self {
        self.directory.user = user.clone();
        self
    }

    fn call<T>(&self, op: Op, name: &OsStr, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.directory.root.timed(op, &self.directory.path, Some(name), |_| {
            let _acting = self.directory.user.act()?;
            call()
        })
    }

    /// Which directory this is. Costs no call to a server, and so its times may be old.
    pub fn identity(&self) -> Result<Attrs> {
        self.directory.root.stat(self.directory.descriptor(), OsStr::new(""), AtFlags::STATX_DONT_SYNC, ALL_ATTRS)
    }

    pub fn stat(&self) -> Result<Attrs> {
        self.directory.stat()
    }

    pub fn stat_child(&self, name: &OsStr) -> Result<Attrs> {
        let root = &self.directory.root;
        let dir = self.directory.descriptor();
        self.call(Op::SourceStat, name, || match self.child_stats {
            Freshness::Plain => root.stat(dir, name, AtFlags::empty(), ALL_ATTRS),
            Freshness::LikeOpen => root.stat_like_open(dir, name),
            Freshness::Uncached => root.stat(dir, name, AtFlags::STATX_FORCE_SYNC, ALL_ATTRS),
        })
    }

    /// The same, and a descriptor through which the child can be opened without another walk of its path.
    pub fn stat_and_hold_child(&self, name: &OsStr) -> Result<(Attrs, SourceFile)> {
        self.call(Op::SourceStat, name, || {
            let held = self.open(name, OFlags::PATH, Mode::empty())?;
            let attrs = self.directory.root.stat(held.as_fd(), OsStr::new(""), AtFlags::empty(), ALL_ATTRS)?;
            Ok((attrs, self.child(held, OFlags::PATH, name)))
        })
    }

    /// Opens a regular file for reading, and any other kind for its metadata alone.
    pub fn open_child(&self, name: &OsStr, kind: Kind) -> Result<SourceFile> {
        let flags = if kind == Kind::RegularFile { OFlags::RDONLY } else { OFlags::PATH };
        let descriptor = self.call(Op::SourceOpen, name, || self.open(name, flags, Mode::empty()))?;
        Ok(self.child(descriptor, flags, name))
    }

    fn open(&self, name: &OsStr, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        open::guarded(flags, |flags| {
            fs::openat(&self.directory.descriptor, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, mode)
        })
    }

    fn child(&self, descriptor: OwnedFd, flags: OFlags, name: &OsStr) -> SourceFile {
        let SourceFile { path, user, root, .. } = &self.directory;
        SourceFile::new(descriptor, flags, path.join(name).into(), user.clone(), root.clone())
    }

    pub fn read_link(&self, name: &OsStr) -> Result<OsString> {
        let target =
            self.call(Op::SourceReadlink, name, || fs::readlinkat(&self.directory.descriptor, name, Vec::new()))?;
        Ok(OsString::from_vec(target.into_bytes()))
    }

    /// False only if its filesystem has no extended attributes at all.
    pub fn supports_xattrs(&self) -> bool {
        let probe = self.directory.call(Op::SourceXattr, &self.directory.user, || {
            fs::listxattr(self.directory.magic_link(), &mut [0u8; 0][..])
        });
        probe != Err(Errno::NOTSUP)
    }

    pub fn xattr_presence(&self, name: &OsStr) -> Xattrs {
        let path = Path::new(&self.directory.magic_link()).join(name);
        let list = |room| {
            let mut names = Vec::with_capacity(room);
            self.call(Op::SourceXattr, name, || fs::llistxattr(&path, spare_capacity(&mut names)))?;
            Ok(Xattrs::among(&names))
        };
        // The kernel allocates as much as we offer, so the first offer is small.
        match list(1024).or_else(|errno| if errno == Errno::RANGE { list(XATTR_MAX) } else { Err(errno) }) {
            Ok(found) => found,
            Err(Errno::NOTSUP) => Xattrs::None,
            Err(_) => Xattrs::Acl,
        }
    }

    /// Calls `each` for every entry but `.` and `..`.
    pub fn list(&self, mut each: impl FnMut(&OsStr, Kind)) -> Result<()> {
        self.list_while(|name, kind| {
            each(name, kind);
            true
        })
    }

    /// The same, until `each` returns false.
    pub fn list_while(&self, mut each: impl FnMut(&OsStr, Kind) -> bool) -> Result<()> {
        self.read_entries(false, |entry| each(entry.name, entry.kind))
    }

    /// Like `list`, with inode numbers.
    pub fn list_entries(&mut self, mut each: impl FnMut(Listed)) -> Result<()> {
        let is_unread = std::mem::take(&mut self.is_unread);
        self.read_entries(is_unread, |entry| {
            each(entry);
            true
        })
    }

    fn read_entries(&self, is_unread: bool, each: impl FnMut(Listed) -> bool) -> Result<()> {
        self.directory.call(Op::SourceList, &self.directory.user, || {
            if is_unread {
                return read_entries(self.directory.descriptor(), each);
            }
            // Through the link and not ".", which would need the right to search as well as to read.
            let directory = open::again(self.directory.descriptor(), OFlags::RDONLY | OFlags::DIRECTORY)?;
            read_entries(directory.as_fd(), each)
        })
    }

    /// Waits until the changes that this machine is making in the directory have ended. The kernel holds the
    /// directory's lock for each, and takes it to read names.
    pub fn wait_for_changes(&self) {
        let _ = self.list_while(|_, _| false);
    }

    /// Whether a subdirectory holds nothing but the names under which NFS and libfuse keep files that are
    /// removed while open.
    pub fn holds_only_leftovers(&self, name: &OsStr) -> bool {
        let is_leftover = |name: &[u8]| {
            matches!(name, b"." | b"..") || name.starts_with(b".nfs") || name.starts_with(b".fuse_hidden")
        };
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let look = || {
            let mut entries = fs::Dir::new(fs::openat(&self.directory.descriptor, name, flags, Mode::empty())?)?;
            Ok(entries.all(|entry| entry.is_ok_and(|entry| is_leftover(entry.file_name().to_bytes()))))
        };
        self.call(Op::SourceList, name, look) == Ok(true)
    }

    pub fn sync(&self, data_only: bool) -> Result<()> {
        self.directory.reopen(&self.directory.user, OFlags::RDONLY | OFlags::DIRECTORY)?.sync(data_only)
    }

    /// Opens `name` with `O_CREAT`, or, given no name, a file that has none yet.
    pub fn create_file(&self, name: Option<&OsStr>, flags: OFlags, mode: u32, umask: u32) -> Result<SourceFile> {
        let (name, how) = name.map_or((OsStr::new("."), OFlags::TMPFILE), |name| (name, OFlags::CREATE));
        let mut flags = flags | how;
        // A read-only file cannot be opened for writing again, so this descriptor must be able to write in place.
        if mode & !umask & libc::S_IWUSR == 0 && flags.contains(OFlags::RDWR) {
            flags -= OFlags::APPEND;
        }
        let open = || self.open(name, flags, Mode::from_raw_mode(mode));
        let descriptor = self.call(Op::SourceOpen, name, || with_umask(umask, open))?;
        Ok(self.child(descriptor, flags, name))
    }

    pub fn create(&self, name: &OsStr, entry: &NewEntry) -> Result<()> {
        let dir = &self.directory.descriptor;
        self.call(Op::SourceChange, name, || match *entry {
            NewEntry::Directory { mode, umask } => {
                with_umask(umask, || fs::mkdirat(dir, name, Mode::from_raw_mode(mode)))
            }
            NewEntry::Special { mode, umask, rdev } => with_umask(umask, || {
                fs::mknodat(dir, name, Kind::from_raw_mode(mode), Mode::from_raw_mode(mode), rdev.into())
            }),
            NewEntry::Symlink { ref target } => fs::symlinkat(target, dir, name),
        })
    }

    pub fn link(&self, name: &OsStr, file: &SourceFile) -> Result<()> {
        let link = || fs::linkat(CWD, file.magic_link(), &self.directory.descriptor, name, AtFlags::SYMLINK_FOLLOW);
        self.call(Op::SourceChange, name, link)
    }

    pub fn remove(&self, name: &OsStr, is_dir: bool) -> Result<()> {
        let flags = if is_dir { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        self.call(Op::SourceChange, name, || fs::unlinkat(&self.directory.descriptor, name, flags))
    }

    pub fn rename(&self, name: &OsStr, to: &Self, new_name: &OsStr, flags: RenameFlags) -> Result<()> {
        let rename = || fs::renameat_with(&self.directory.descriptor, name, &to.directory.descriptor, new_name, flags);
        self.call(Op::SourceChange, name, rename)
    }
}

fn read_entries(directory: BorrowedFd, mut each: impl FnMut(Listed) -> bool) -> Result<()> {
    let mut buffer = Vec::with_capacity(128 << 10);
    let mut entries = RawDir::new(directory, buffer.spare_capacity_mut());
    while let Some(entry) = entries.next().transpose()? {
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." && !each(Listed { name, kind: entry.file_type(), inode: entry.ino() }) {
            break;
        }
    }
    Ok(())
}
