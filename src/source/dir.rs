//! An open directory of the source: the calls that take a name in it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, RawDir, RenameFlags};

use super::user::with_umask;
use super::{Attrs, Errno, Kind, Result, SourceFile, stat_at};
use crate::stats::Op;
use crate::trace::Span;

pub struct SourceDir {
    directory: SourceFile,
    /// For the stats of its children.
    sync: AtFlags,
}

/// What can be created without opening it.
pub enum NewEntry {
    Directory { mode: u32, umask: u32 },
    Special { mode: u32, umask: u32, rdev: u32 },
    Symlink { target: OsString },
}

impl SourceDir {
    pub(super) fn new(directory: SourceFile) -> Self {
        Self { directory, sync: AtFlags::empty() }
    }

    /// Has the source's client check what it remembers of the directory, and of each child that is asked for.
    pub fn uncached(self) -> Result<Self> {
        self.directory.stat_uncached()?;
        Ok(Self { sync: AtFlags::STATX_FORCE_SYNC, ..self })
    }

    fn call<T>(&self, op: Op, name: &OsStr, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut span = Span::start(op);
        span.describe(|args| args.path = Some(self.directory.path.join(name).into()));
        let _acting = self.directory.user.act()?;
        call().inspect_err(|errno| super::failed(&mut span, *errno))
    }

    /// Which directory this is. Costs no call to a server, and so its times may be old.
    pub fn identity(&self) -> Result<Attrs> {
        stat_at(&self.directory.descriptor, Path::new(""), AtFlags::STATX_DONT_SYNC, self.directory.root_device)
    }

    pub fn stat(&self) -> Result<Attrs> {
        self.directory.stat()
    }

    pub fn stat_child(&self, name: &OsStr) -> Result<Attrs> {
        self.call(Op::SourceStat, name, || {
            stat_at(&self.directory.descriptor, Path::new(name), self.sync, self.directory.root_device)
        })
    }

    /// Opens a regular file for reading, and any other kind for its metadata alone.
    pub fn open_child(&self, name: &OsStr, kind: Kind) -> Result<SourceFile> {
        let access = if kind == Kind::RegularFile { OFlags::RDONLY } else { OFlags::PATH };
        let flags = access | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let descriptor =
            self.call(Op::SourceOpen, name, || fs::openat(&self.directory.descriptor, name, flags, Mode::empty()))?;
        Ok(self.child(descriptor, name))
    }

    fn child(&self, descriptor: std::os::fd::OwnedFd, name: &OsStr) -> SourceFile {
        SourceFile::new(
            descriptor,
            self.directory.path.join(name).into(),
            self.directory.user.clone(),
            self.directory.root_device,
        )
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

    /// False only if the child surely has no extended attribute that a FUSE mount would show.
    pub fn may_have_xattrs(&self, name: &OsStr) -> bool {
        let mut names = [0; 64];
        let path = Path::new(&self.directory.magic_link()).join(name);
        match self.call(Op::SourceXattr, name, || fs::llistxattr(&path, &mut names[..])) {
            Ok(length) => !matches!(&names[..length], b"" | b"security.selinux\0"),
            Err(errno) => errno != Errno::NOTSUP,
        }
    }

    /// Calls `each` for every entry but `.` and `..`.
    pub fn list(&self, mut each: impl FnMut(&OsStr, Kind)) -> Result<()> {
        self.directory.call(Op::SourceList, &self.directory.user, || {
            // Through the link and not ".", which would need the right to search as well as to read.
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let directory = fs::open(self.directory.magic_link(), flags, Mode::empty())?;
            let mut buffer = Vec::with_capacity(128 << 10);
            let mut entries = RawDir::new(directory, buffer.spare_capacity_mut());
            while let Some(entry) = entries.next().transpose()? {
                let name = entry.file_name().to_bytes();
                if name != b"." && name != b".." {
                    each(OsStr::from_bytes(name), entry.file_type());
                }
            }
            Ok(())
        })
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
        let flags = flags | how | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let open = || fs::openat(&self.directory.descriptor, name, flags, Mode::from_raw_mode(mode));
        let descriptor = self.call(Op::SourceOpen, name, || with_umask(umask, open))?;
        Ok(self.child(descriptor, name))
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
