//! Writes through a shared mapping, which a local filesystem notices only when they make a clean page dirty.
//!
//! While the page stays dirty, its bytes change under one timestamp. So before bytes are cached, their pages are made
//! clean, and the next write to them gives the file a new version.

use std::os::fd::AsRawFd;
use std::time::Duration;

use parking_lot::Mutex;

use super::{SourceFile, Version};

/// The kernel writes a dirty page back within about 35 s, so an older version has none.
const LONGEST_DIRTY: Duration = Duration::from_secs(120);
/// Missing from `libc` for glibc.
const F_SETSIG: libc::c_int = 10;

/// How a filesystem is made to stamp the next write through a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MappedWrites {
    /// Its server stamps each write that arrives.
    StampedByServer,
    StampedAfterWriteback,
    /// overlayfs, which passes a sync on to the filesystem that has the pages, but no request to write them back.
    StampedAfterSync,
    /// Its pages are never clean.
    NotStamped,
}

impl MappedWrites {
    pub(super) fn of_local(kind: &str) -> Self {
        match kind {
            "tmpfs" | "ramfs" | "hugetlbfs" | "devtmpfs" => Self::NotStamped,
            "overlay" => Self::StampedAfterSync,
            _ => Self::StampedAfterWriteback,
        }
    }
}

impl SourceFile {
    /// Sees to it that a later write to these bytes changes the file's `version`. False if that cannot be done.
    pub fn stamp_next_write(&self, how: MappedWrites, version: &Version, offset: u64, length: usize) -> bool {
        // A filesystem that refuses these calls cannot be written to, or will fail the read too.
        match how {
            MappedWrites::StampedByServer => {}
            MappedWrites::StampedAfterWriteback => {
                // A page is protected when its writing begins, so we need not wait for the end.
                let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE;
                // SAFETY: it takes no pointer.
                unsafe { libc::sync_file_range(self.descriptor.as_raw_fd(), offset as _, length as _, flags) };
            }
            MappedWrites::StampedAfterSync => {
                if version.ctime.age() < LONGEST_DIRTY {
                    let _ = rustix::fs::fdatasync(&self.descriptor);
                }
            }
            MappedWrites::NotStamped => return !self.is_open_for_writing(),
        }
        true
    }

    /// By anyone on this machine. The kernel tells only by refusing a lease, and only the file's owner or root.
    fn is_open_for_writing(&self) -> bool {
        // Giving a lease up resets its signal, under another thread that has just chosen it.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock();
        // SAFETY: these commands take a number.
        let fcntl = |command, value: libc::c_int| unsafe { libc::fcntl(self.descriptor.as_raw_fd(), command, value) };
        // A writer who comes while we hold the lease sends us a signal, and SIGIO would end the process.
        fcntl(F_SETSIG, libc::SIGURG);
        if fcntl(libc::F_SETLEASE, libc::F_RDLCK) == 0 {
            fcntl(libc::F_SETLEASE, libc::F_UNLCK);
            return false;
        }
        std::io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN)
    }
}
