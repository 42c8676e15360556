//! Which processes use a cache: each locks one byte of an empty file, and the kernel unlocks it when the process dies.

use std::fs::File;
use std::io;
use std::ops::Range;

use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{OFlags, fstat};

use crate::cache::disk::files::{Files, identity};
use crate::cache::disk::locks::lock_on;

const NAME: &str = "users";
const IDS: u64 = 1 << 62;

pub struct Users {
    file: File,
    identity: (u64, u64),
}

pub fn new_id() -> u64 {
    rand::random_range(1..IDS)
}

impl Users {
    pub fn join(files: &Files, id: u64) -> io::Result<Self> {
        let file = files.open_name(NAME, OFlags::RDWR | OFlags::CREATE)?;
        fcntl(&file, FcntlArg::F_OFD_SETLK(&lock_on(libc::F_RDLCK, &(id..id + 1))))?;
        Ok(Self { identity: identity(&fstat(&file)?), file })
    }

    /// Whether others still find the file that we have locked.
    pub fn is_current(&self, files: &Files) -> bool {
        files.stat_name(NAME).is_ok_and(|stat| identity(&stat) == self.identity)
    }

    /// For another process than this one.
    pub fn is_alive(&self, id: u64) -> bool {
        is_locked(&self.file, id..id.saturating_add(1))
    }
}

pub fn is_in_use(files: &Files) -> bool {
    files.open_name(NAME, OFlags::RDWR).is_ok_and(|file| is_locked(&file, 0..IDS))
}

fn is_locked(file: &File, ids: Range<u64>) -> bool {
    let mut probe = lock_on(libc::F_WRLCK, &ids);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut probe)).is_ok() && i32::from(probe.l_type) != libc::F_UNLCK
}
