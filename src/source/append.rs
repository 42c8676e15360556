//! Appends and positional writes through one handle.
//!
//! A FUSE server learns of `O_APPEND` when the file is opened, and its own descriptor then appends always or never.
//! Yet one handle of ours gets both kinds of write, from `F_SETFL` and from shared mappings. So the kind that the
//! handle was not opened for goes through a second descriptor. Locks stay on the first.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use parking_lot::RwLock;
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

use super::access::{Reason, or_as_daemon};
use super::{Result, User, open};

pub(super) struct WriteModes {
    first_appends: bool,
    /// `None` once the source has refused it.
    second: OnceLock<Option<OwnedFd>>,
    /// Held exclusively while the first descriptor's `O_APPEND` is flipped.
    flipping: RwLock<()>,
}

impl WriteModes {
    pub fn new(first: BorrowedFd, flags: OFlags, user: &User) -> Self {
        let modes =
            Self { first_appends: flags.contains(OFlags::APPEND), second: OnceLock::new(), flipping: RwLock::new(()) };
        // It can be mapped, and by the time that its pages are written the file's mode may forbid an open.
        if flags.contains(OFlags::RDWR | OFlags::APPEND) {
            modes.open_second(first, user);
        }
        modes
    }

    /// The second descriptor, which has late errors and unsynced data of its own.
    pub fn second(&self) -> Option<BorrowedFd<'_>> {
        self.second.get()?.as_ref().map(AsFd::as_fd)
    }

    fn open_second(&self, first: BorrowedFd, user: &User) -> Option<BorrowedFd<'_>> {
        let open_as = |user: &User| {
            let kept = fcntl_getfl(first)? & (OFlags::ACCMODE | OFlags::SYNC | OFlags::DSYNC | OFlags::APPEND);
            let _acting = user.act()?;
            open::guarded(kept ^ OFlags::APPEND, |flags| open::again(first, flags))
        };
        self.second.get_or_init(|| or_as_daemon(user, Reason::AlreadyOpen, open_as).ok());
        self.second()
    }

    /// Calls `write` as `user`, with a descriptor that appends or does not.
    pub fn write<T>(
        &self,
        first: BorrowedFd,
        user: &User,
        append: bool,
        write: impl FnOnce(BorrowedFd) -> Result<T>,
    ) -> Result<T> {
        let write = |file| user.act().and_then(|_acting| write(file));
        if append == self.first_appends {
            let _unflipped = self.flipping.read();
            return write(first);
        }
        if let Some(second) = self.open_second(first, user) {
            return write(second);
        }
        // What a program would do on the source itself. It is exact on every filesystem of the kernel's own.
        let _flipping = self.flipping.write();
        let flags = fcntl_getfl(first)?;
        fcntl_setfl(first, flags ^ OFlags::APPEND)?;
        let written = write(first);
        fcntl_setfl(first, flags)?;
        written
    }
}
