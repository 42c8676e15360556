//! The only code that touches the slow directory.
//!
//! Paths are relative to a root descriptor and are resolved beneath it without following links, so
//! a link swapped into the source leads nowhere. Every call may block, and returns the source's errno.

mod attrs;
mod descriptors;
mod dir;
mod file;
mod lock;
mod user;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use rustix::fs::{self, AtFlags, Mode, OFlags, ResolveFlags, StatxFlags};
pub use rustix::io::Errno;

pub use attrs::{Attrs, Kind, Timestamp, Version};
pub use descriptors::Descriptors;
pub use dir::{NewEntry, SourceDir};
pub use file::{AttrChanges, SourceFile};
pub use lock::{LockKind, RangeLock};
pub use user::{User, process_status};

use crate::stats::{Op, Tier};
use crate::trace::Span;

pub type Result<T> = std::result::Result<T, Errno>;

/// After this long, a file cannot change again within the tick of its last timestamp.
pub const SETTLE_TIME: Duration = Duration::from_secs(2);
/// The same, where timestamps come from a server whose clock is not ours.
const REMOTE_SETTLE_TIME: Duration = Duration::from_secs(60);

/// The device of the mount that this process serves.
static OWN_DEVICE: OnceLock<String> = OnceLock::new();

/// Refuses `MAJOR:MINOR` below the source, where a bind mount or propagation would make the tree endless.
pub fn never_enter(device: &str) {
    OWN_DEVICE.get_or_init(|| device.to_owned());
}

pub struct Source {
    root: OwnedFd,
    path: PathBuf,
    device: u64,
    filesystem: Filesystem,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Filesystem {
    Local,
    Network,
    Fuse,
}

impl Filesystem {
    pub fn of(descriptor: impl AsFd) -> Result<Self> {
        const FUSE: u32 = 0x6573_5546;
        // NFS, SMB, SMB2, CIFS, Lustre, CephFS, GPFS, BeeGFS, 9p.
        const NETWORK: [u32; 9] =
            [0x6969, 0x517b, 0xfe53_4d42, 0xff53_4d42, 0x0bd0_0bd0, 0x00c3_6400, 0x4750_4653, 0x1983_0326, 0x0102_1997];
        Ok(match fs::fstatfs(descriptor)?.f_type as u32 {
            FUSE => Self::Fuse,
            magic if NETWORK.contains(&magic) => Self::Network,
            _ => Self::Local,
        })
    }
}

impl Source {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let path = path.canonicalize()?;
        let root = fs::open(&path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let device = fs::fstat(&root)?.st_dev;
        let source = Self { filesystem: Filesystem::of(&root)?, root, path, device };
        match source.resolve(Path::new(""), OFlags::PATH) {
            Err(Errno::NOSYS) => Err(Errno::NOSYS).context("openat2 is missing; warmfs needs Linux 5.6 or later"),
            resolved => Ok(resolved.map(|_| source)?),
        }
    }

    /// The canonical path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A FUSE filesystem may number a file differently on each machine, or each time it is looked up.
    pub fn has_stable_inodes(&self) -> bool {
        self.filesystem != Filesystem::Fuse
    }

    pub fn is_network(&self) -> bool {
        self.filesystem == Filesystem::Network
    }

    pub fn version(&self, attrs: &Attrs) -> Version {
        let inode = if self.has_stable_inodes() { attrs.inode } else { 0 };
        Version { size: attrs.size, mtime: attrs.mtime, ctime: attrs.ctime, inode }
    }

    /// Whether the two are the same file, though perhaps not the same version of it.
    pub fn is_same_file(&self, known: &Attrs, found: &Attrs) -> bool {
        let renumbered = || found.kind() == Kind::Directory || self.version(known) == self.version(found);
        // A link's target never changes, and the kernel keeps it for as long as the node.
        let is_relinked = known.kind() == Kind::Symlink && (known.size, known.mtime) != (found.size, found.mtime);
        known.kind() == found.kind()
            && !is_relinked
            && ((known.device, known.inode, known.birth) == (found.device, found.inode, found.birth)
                || (!self.has_stable_inodes() && renumbered()))
    }

    /// Whether any further change must show in the version. `seen_for` is how long ago we first saw it.
    pub fn is_settled(&self, attrs: &Attrs, seen_for: Duration) -> bool {
        let needed = if self.is_network() { REMOTE_SETTLE_TIME } else { SETTLE_TIME };
        seen_for > SETTLE_TIME || attrs.ctime.age() > needed
    }

    pub fn stat(&self, user: &User, path: &Path) -> Result<Attrs> {
        self.stat_with(user, path, AtFlags::empty())
    }

    /// A stat that the source's client may not answer from its cache, nor any step of the path to it.
    pub fn stat_uncached(&self, user: &User, path: &Path) -> Result<Attrs> {
        // A client keeps the names in a directory for as long as it sees no change of the directory.
        for ancestor in path.ancestors().skip(1).collect::<Vec<_>>().into_iter().rev() {
            self.stat_with(user, ancestor, AtFlags::STATX_FORCE_SYNC)?;
        }
        self.stat_with(user, path, AtFlags::STATX_FORCE_SYNC)
    }

    /// A stat in place of an open. NFS asks its server at each open, and otherwise keeps attributes for up to a minute.
    pub fn stat_like_open(&self, user: &User, path: &Path) -> Result<Attrs> {
        self.stat_with(user, path, if self.is_network() { AtFlags::STATX_FORCE_SYNC } else { AtFlags::empty() })
    }

    fn stat_with(&self, user: &User, path: &Path, sync: AtFlags) -> Result<Attrs> {
        timed(Op::SourceStat, path, || {
            let _acting = user.act()?;
            stat_at(self.resolve(path, OFlags::PATH)?, Path::new(""), sync, self.device)
        })
    }

    /// With `OFlags::PATH`, opens any kind of file for its metadata alone.
    pub fn open_file(&self, user: &User, path: &Arc<Path>, flags: OFlags) -> Result<SourceFile> {
        // A FIFO or a terminal swapped in for the file must neither block us nor become ours.
        let flags = if flags.contains(OFlags::PATH) { flags } else { flags | OFlags::NONBLOCK | OFlags::NOCTTY };
        let descriptor = timed(Op::SourceOpen, path, || {
            let _acting = user.act()?;
            self.resolve(path, flags)
        })?;
        Ok(SourceFile::new(descriptor, path.clone(), user.clone(), self.device))
    }

    pub fn open_dir(&self, user: &User, path: &Arc<Path>) -> Result<SourceDir> {
        let _acting = user.act()?;
        let descriptor = self.resolve(path, OFlags::PATH | OFlags::DIRECTORY)?;
        Ok(SourceDir::new(SourceFile::new(descriptor, path.clone(), user.clone(), self.device)))
    }

    pub fn statfs(&self) -> Result<fs::StatVfs> {
        timed(Op::SourceStat, Path::new(""), || fs::fstatvfs(&self.root))
    }

    fn resolve(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let open = |from: &OwnedFd, path: &[u8], flags: OFlags| {
            let beneath = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
            match fs::openat2(from, path, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty(), beneath) {
                // A link stands where we knew a directory or a file.
                Err(Errno::LOOP) => Err(Errno::STALE),
                opened => opened,
            }
        };
        let mut rest = if path.as_os_str().is_empty() { b"." } else { path.as_os_str().as_bytes() };
        let mut ancestor = None;
        // A tree may be deeper than one system call can name.
        while let Some(head) = rest.get(..libc::PATH_MAX as usize) {
            let slash = head.iter().rposition(|byte| *byte == b'/').ok_or(Errno::NAMETOOLONG)?;
            let from = ancestor.as_ref().unwrap_or(&self.root);
            ancestor = Some(open(from, &rest[..slash], OFlags::PATH | OFlags::DIRECTORY)?);
            rest = &rest[slash + 1..];
        }
        open(ancestor.as_ref().unwrap_or(&self.root), rest, flags)
    }
}

fn stat_at(dir: impl AsFd, name: &Path, sync: AtFlags, root_device: u64) -> Result<Attrs> {
    statx(dir, name, sync, StatxFlags::BASIC_STATS | StatxFlags::BTIME, root_device)
}

fn statx(dir: impl AsFd, name: &Path, sync: AtFlags, wanted: StatxFlags, root_device: u64) -> Result<Attrs> {
    let flags = sync | AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    let stat = fs::statx(dir, name, flags, wanted)?;
    let attrs = Attrs::from_statx(&stat, root_device);
    let is_own = |own: &String| *own == format!("{}:{}", stat.stx_dev_major, stat.stx_dev_minor);
    if attrs.device != 0 && OWN_DEVICE.get().is_some_and(is_own) { Err(Errno::LOOP) } else { Ok(attrs) }
}

fn timed<T>(op: Op, path: &Path, call: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut span = Span::on(op, path);
    call().inspect_err(|errno| failed(&mut span, *errno))
}

fn failed(span: &mut Span, errno: Errno) {
    span.describe(|args| args.errno = Some(errno.raw_os_error()));
    // The rest are answers, such as "no such file", and not failures of the source.
    if [Errno::IO, Errno::TIMEDOUT, Errno::NOTCONN, Errno::NOSPC, Errno::DQUOT, Errno::HOSTDOWN].contains(&errno) {
        Tier::Source.count_error();
    }
}
