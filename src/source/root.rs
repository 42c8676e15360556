//! The source's root directory, which every open file shares, and finding it again when its mount has died.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, Mode, OFlags, StatxFlags};
use rustix::io::DupFlags;

use super::attrs::{encode_device, parse_device};
use super::filesystems::Filesystems;
use super::mountinfo::Mount;
use super::open::{self, Resolver};
use super::{ALL_ATTRS, Attrs, Description, Errno, Filesystem, Result};
use crate::stats::{Op, Tier};
use crate::trace::Span;

/// How long a call waits for another thread's search for the root.
const RECONNECT_WAIT: Duration = Duration::from_secs(2);

/// From Linux 6.8.
const UNIQUE_MOUNT_ID: StatxFlags = StatxFlags::from_bits_retain(0x4000);

/// The device of the mount that this process serves.
static OWN_DEVICE: OnceLock<Option<u32>> = OnceLock::new();

/// Refuses `MAJOR:MINOR` below the source, where a bind mount or propagation would make the tree endless.
pub fn never_enter(device: &str) {
    OWN_DEVICE.get_or_init(|| parse_device(device));
}

fn is_own(device: u32) -> bool {
    OWN_DEVICE.get() == Some(&Some(device))
}

/// Whether a descriptor that gives this error will never work again.
pub(super) fn is_disconnection(errno: Errno) -> bool {
    // FUSE, FUSE for the calls that were in flight, NFS, and Lustre after a forced unmount.
    [Errno::NOTCONN, Errno::CONNABORTED, Errno::STALE, Errno::SHUTDOWN].contains(&errno)
}

pub(super) struct Root {
    /// Its number never changes: a new root is duplicated over it.
    descriptor: OwnedFd,
    pub path: Arc<Path>,
    /// Where the root's filesystem is mounted.
    mountpoint: Option<PathBuf>,
    pub resolver: Resolver,
    pub filesystems: Filesystems,
    reconnections: AtomicU64,
    reconnecting: Mutex<()>,
    #[cfg(test)]
    pub script: super::testing::Script,
}

impl Root {
    pub fn open_directory(path: &Path) -> Result<OwnedFd> {
        fs::open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
    }

    pub fn new(descriptor: OwnedFd, path: PathBuf) -> anyhow::Result<Self> {
        let filesystems = Filesystems::new().context("cannot open /proc/self/mountinfo; warmfs needs /proc")?;
        let mounts = filesystems.mounts()?;
        let device = device_of(descriptor.as_fd())?;
        let mount = mount_of(&mounts, device, &path);
        // statfs asks the source, and a worker must start while that hangs.
        let filesystem =
            match mount.map_or_else(|| Filesystem::of(&descriptor), |mount| Ok(Filesystem::named(&mount.kind))) {
                // A descriptor that was handed to us may have died already.
                Err(Errno::NOTCONN | Errno::CONNABORTED) => Filesystem::Fuse,
                Err(errno) if is_disconnection(errno) => Filesystem::Network,
                filesystem => filesystem?,
            };
        filesystems.set_root(device, Description::new(filesystem, mount));
        Ok(Self {
            mountpoint: mount.map(|mount| mount.mountpoint.clone()).or_else(|| former_mountpoint(&descriptor, &path)),
            descriptor,
            path: path.into(),
            resolver: Resolver::detect(),
            filesystems,
            reconnections: AtomicU64::new(0),
            reconnecting: Mutex::new(()),
            #[cfg(test)]
            script: Default::default(),
        })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }

    /// Calls `call` with the root, and once more if that has died and the source is mounted again.
    pub fn with<T>(&self, call: impl Fn(BorrowedFd) -> Result<T>) -> Result<T> {
        let before = self.reconnections.load(SeqCst);
        match call(self.descriptor()) {
            Err(errno) if is_disconnection(errno) && self.reconnect(before) => call(self.descriptor()),
            result => result,
        }
    }

    /// For a call that a dead mount's client could answer from its cache, so that only the next one would fail.
    pub fn reconnect_if_detached(&self) {
        let before = self.reconnections.load(SeqCst);
        self.filesystems.update_unless_busy();
        if self.mountpoint.is_some() && self.filesystems.known().is_root_detached() {
            self.reconnect(before);
        }
    }

    /// Whether there is a newer root than number `failed`.
    fn reconnect(&self, failed: u64) -> bool {
        let is_replaced = || self.reconnections.load(SeqCst) != failed;
        let probe = fs::statx(&self.descriptor, "", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, StatxFlags::MODE);
        if probe.is_err_and(is_disconnection)
            && let Some(_reconnecting) = self.reconnecting.try_lock_for(RECONNECT_WAIT)
            && !is_replaced()
            && self.replace().is_some()
        {
            self.reconnections.fetch_add(1, SeqCst);
            log::info!("the source {} is back", self.path.display());
        }
        is_replaced()
    }

    fn replace(&self) -> Option<()> {
        let covers_source = |mount: &Mount| is_own(mount.device) && self.path.starts_with(&mount.mountpoint);
        if self.filesystems.mounts().ok()?.iter().any(covers_source) {
            return None;
        }
        // Opened before the table is read again, since that may be what makes an automounter mount it.
        let found = Self::open_directory(&self.path).ok()?;
        let mounts = self.filesystems.mounts().ok()?;
        let device = device_of(found.as_fd()).ok()?;
        let mount = mount_of(&mounts, device, &self.path).filter(|_| !is_own(device))?;
        let before = self.filesystems.known().root;
        let now = Description::new(Filesystem::of(&found).ok()?, Some(mount));
        // Anything else is the bare mount point, or a stranger.
        let is_same_kind = (before.is_fuse, before.is_network) == (now.is_fuse, now.is_network);
        if !is_same_kind || self.mountpoint.as_ref() != Some(&mount.mountpoint) {
            return None;
        }
        self.filesystems.set_root(device, now);
        // SAFETY: the number is open and stays so, since `dup3` replaces it in one step and this owner is never dropped.
        let mut same_number = std::mem::ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(self.descriptor.as_raw_fd()) });
        rustix::io::dup3(found, &mut same_number, DupFlags::CLOEXEC).ok()
    }

    /// Stats `name` in `dir`, or `dir` itself if the name is empty.
    pub fn stat(&self, dir: BorrowedFd, name: &OsStr, sync: AtFlags, wanted: StatxFlags) -> Result<Attrs> {
        let statx = |sync: AtFlags, wanted| {
            let flags = sync | AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
            fs::statx(dir, name, flags, wanted)
        };
        let stat = |sync| Ok(Attrs::from_statx(&statx(sync, wanted)?, self.filesystems.known().root_device));
        let is_coherent = |attrs: Attrs| self.filesystems.known().describe(attrs.device).is_coherent;
        // A forced stat always goes to Ceph's server, though its client knows the answer.
        let is_force_needless = sync == AtFlags::STATX_FORCE_SYNC
            && self.filesystems.known().has_coherent
            && stat(AtFlags::STATX_DONT_SYNC).is_ok_and(is_coherent);
        let found: Result<Attrs> = stat(if is_force_needless { AtFlags::empty() } else { sync });
        let attrs = found?;
        if attrs.device != 0 {
            if is_own(attrs.device) {
                return Err(Errno::LOOP);
            }
            self.filesystems.update();
        }
        // Here, where we may wait, so that making a key later does not.
        self.filesystems.image_identity(&attrs, || {
            let stat = statx(AtFlags::STATX_DONT_SYNC, UNIQUE_MOUNT_ID).ok()?;
            (stat.stx_mask & UNIQUE_MOUNT_ID.bits() != 0).then_some(stat.stx_mnt_id)
        });
        #[cfg(test)]
        let attrs = self.script.adjust(attrs);
        Ok(attrs)
    }

    /// As fresh as an open would make it. NFS asks its server then, and otherwise keeps attributes for up to a minute.
    pub fn stat_like_open(&self, dir: BorrowedFd, name: &OsStr) -> Result<Attrs> {
        let stat = |is_forced| {
            let sync = if is_forced { AtFlags::STATX_FORCE_SYNC } else { AtFlags::empty() };
            self.stat(dir, name, sync, ALL_ATTRS)
        };
        // Only a stat tells the device, and most files are on the root's.
        let is_forced = self.filesystems.known().root.checks_at_open();
        let attrs = stat(is_forced)?;
        let needs_force = self.filesystems.known().describe(attrs.device).checks_at_open();
        if needs_force && !is_forced { stat(true) } else { Ok(attrs) }
    }

    /// Times a call about `path`, or about `name` in it.
    pub fn timed<T>(
        &self,
        op: Op,
        path: &Path,
        name: Option<&OsStr>,
        call: impl FnOnce(&mut Span) -> Result<T>,
    ) -> Result<T> {
        let whole_path = || name.map_or_else(|| path.to_owned(), |name| path.join(name));
        let mut span = Span::start(op);
        span.describe(|args| args.path = Some(whole_path().into()));
        #[cfg(test)]
        let call = |span: &mut Span| self.script.run(op, &whole_path(), || call(span));
        call(&mut span).inspect_err(|errno| {
            span.describe(|args| args.errno = Some(errno.raw_os_error()));
            // The rest are answers, such as "no such file", and not failures of the source.
            if [Errno::IO, Errno::TIMEDOUT, Errno::NOTCONN, Errno::NOSPC, Errno::DQUOT, Errno::HOSTDOWN].contains(errno)
            {
                Tier::Source.count_error();
            }
        })
    }
}

fn device_of(file: BorrowedFd) -> Result<u32> {
    let stat = fs::statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
    Ok(encode_device(stat.stx_dev_major, stat.stx_dev_minor))
}

/// The mount of `device` through which `path` is reached.
fn mount_of<'a>(mounts: &'a [Mount], device: u32, path: &Path) -> Option<&'a Mount> {
    let on_the_way = mounts.iter().filter(|mount| mount.device == device && path.starts_with(&mount.mountpoint));
    on_the_way.max_by_key(|mount| mount.mountpoint.as_os_str().len())
}

/// Where a detached mount was. The kernel names its directories from the mount's own root.
fn former_mountpoint(directory: &OwnedFd, path: &Path) -> Option<PathBuf> {
    let within = std::fs::read_link(open::magic_link(directory.as_fd())).ok()?;
    let within = within.strip_prefix("/").ok().filter(|within| path.ends_with(within))?;
    path.ancestors().nth(within.components().count()).map(Path::to_owned)
}
