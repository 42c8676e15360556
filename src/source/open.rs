//! Opening a file without following a link, and without being held up by anything but a lease.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use rustix::fs::{self, AtFlags, Mode, OFlags, ResolveFlags};
use rustix::io::retry_on_intr;

use super::{Errno, Kind, Result};

const STEP: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);

/// How a path is followed down from a directory.
#[derive(Clone, Copy, Debug)]
pub(super) enum Resolver {
    Openat2,
    /// One name at a time: before Linux 5.6, or where a seccomp filter refuses `openat2`.
    Walk,
}

impl Resolver {
    pub fn detect() -> Self {
        match fs::openat2(fs::CWD, "/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
            Ok(_) => Self::Openat2,
            Err(_) => Self::Walk,
        }
    }

    pub fn open(self, root: BorrowedFd, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let opened = match self {
            Self::Openat2 => open_beneath(root, path.as_os_str().as_bytes(), flags),
            Self::Walk => walk(root, path, flags),
        };
        // A link stands where we knew a directory or a file.
        opened.map_err(|errno| if errno == Errno::LOOP { Errno::STALE } else { errno })
    }
}

fn open_beneath(root: BorrowedFd, mut rest: &[u8], flags: OFlags) -> Result<OwnedFd> {
    let open = |from: &Option<OwnedFd>, path: &[u8], flags: OFlags| {
        let from = from.as_ref().map_or(root, AsFd::as_fd);
        let beneath = ResolveFlags::BENEATH;
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fs::openat2(from, path, flags, Mode::empty(), beneath | ResolveFlags::NO_SYMLINKS)
    };
    let mut ancestor = None;
    // A tree may be deeper than one system call can name.
    while let Some(head) = rest.get(..libc::PATH_MAX as usize) {
        let slash = head.iter().rposition(|byte| *byte == b'/').ok_or(Errno::NAMETOOLONG)?;
        ancestor = Some(open(&ancestor, &rest[..slash], STEP)?);
        rest = &rest[slash + 1..];
    }
    open(&ancestor, rest, flags)
}

fn walk(root: BorrowedFd, path: &Path, flags: OFlags) -> Result<OwnedFd> {
    let (mut steps, mut reached) = (path.components().peekable(), None::<OwnedFd>);
    while let Some(step) = steps.next() {
        if !matches!(step, Component::Normal(_) | Component::CurDir) {
            return Err(Errno::XDEV);
        }
        let from = reached.as_ref().map_or(root, AsFd::as_fd);
        let name = step.as_os_str();
        let is_last = steps.peek().is_none();
        let flags = if is_last { flags } else { STEP } | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let is_link = || {
            fs::statat(from, name, AtFlags::SYMLINK_NOFOLLOW)
                .is_ok_and(|stat| Kind::from_raw_mode(stat.st_mode) == Kind::Symlink)
        };
        reached = Some(match fs::openat(from, name, flags, Mode::empty()) {
            Err(Errno::NOTDIR) if !is_last && is_link() => return Err(Errno::LOOP),
            opened => opened?,
        });
    }
    reached.ok_or(Errno::NOENT)
}

/// Calls `open` so that a FIFO or a terminal swapped in for the file neither blocks us nor becomes ours.
/// That also makes a leased file refuse, so that one is opened again, to wait as any program would.
pub(super) fn guarded(flags: OFlags, open: impl Fn(OFlags) -> Result<OwnedFd>) -> Result<OwnedFd> {
    if flags.contains(OFlags::PATH) {
        return open(flags);
    }
    let attempt = || open(flags | OFlags::NONBLOCK | OFlags::NOCTTY);
    match attempt() {
        Err(Errno::AGAIN) if !flags.contains(OFlags::TMPFILE) => {}
        opened => return opened,
    }
    match open(OFlags::PATH) {
        Ok(file) if Kind::from_raw_mode(fs::fstat(&file)?.st_mode) == Kind::RegularFile => {
            retry_on_intr(|| again(file.as_fd(), flags - OFlags::CREATE))
        }
        // The leased file has lost its name since.
        _ => attempt(),
    }
}

/// Opens the file behind a descriptor anew, whatever has become of its name.
pub(super) fn again(file: BorrowedFd, flags: OFlags) -> Result<OwnedFd> {
    fs::open(magic_link(file), flags | OFlags::CLOEXEC, Mode::empty())
}

/// A path to the file itself, for the calls that refuse an `O_PATH` descriptor.
pub(super) fn magic_link(file: BorrowedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
