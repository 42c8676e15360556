//! Advisory locks on files of the source. None of these calls waits for another holder.

use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::FlockOperation;

use super::{Errno, Result, SourceFile};
use crate::stats::Op;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum LockKind {
    Shared = libc::F_RDLCK,
    Exclusive = libc::F_WRLCK,
    Unlock = libc::F_UNLCK,
}

impl LockKind {
    pub fn from_raw(raw: i32) -> Result<Self> {
        [Self::Shared, Self::Exclusive, Self::Unlock].into_iter().find(|kind| *kind as i32 == raw).ok_or(Errno::INVAL)
    }
}

/// A lock on the bytes from `first` to `last`, both included.
#[derive(Clone, Copy, Debug)]
pub struct RangeLock {
    pub kind: LockKind,
    pub first: u64,
    pub last: u64,
    /// The holder, or 0 if unknown.
    pub pid: u32,
}

impl RangeLock {
    const END_OF_FILE: u64 = i64::MAX as u64;
    pub const RELEASE_ALL: Self = Self { kind: LockKind::Unlock, first: 0, last: Self::END_OF_FILE, pid: 0 };

    fn to_raw(self) -> libc::flock {
        let length = if self.last >= Self::END_OF_FILE { 0 } else { self.last.saturating_sub(self.first) + 1 };
        libc::flock {
            l_type: self.kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: self.first as _,
            l_len: length as _,
            l_pid: 0,
        }
    }
}

impl SourceFile {
    /// EAGAIN if another holds it.
    pub fn try_flock(&self, kind: LockKind) -> Result<()> {
        let operation = match kind {
            LockKind::Shared => FlockOperation::NonBlockingLockShared,
            LockKind::Exclusive => FlockOperation::NonBlockingLockExclusive,
            LockKind::Unlock => FlockOperation::Unlock,
        };
        self.timed(Op::SourceLock, || rustix::fs::flock(&self.descriptor, operation))
    }

    /// EAGAIN if another holds it. The lock belongs to this descriptor: as the process's, the locks
    /// of all our callers would merge.
    pub fn try_lock_range(&self, lock: RangeLock) -> Result<()> {
        match self.lock_call(FcntlArg::F_OFD_SETLK(&lock.to_raw())) {
            Err(Errno::ACCESS) => Err(Errno::AGAIN),
            result => result,
        }
    }

    /// The lock that stands in the way of `lock`; of kind `Unlock` if none does.
    pub fn conflicting_lock(&self, lock: RangeLock) -> Result<RangeLock> {
        let mut raw = lock.to_raw();
        self.lock_call(FcntlArg::F_OFD_GETLK(&mut raw))?;
        let last = if raw.l_len == 0 { RangeLock::END_OF_FILE } else { (raw.l_start + (raw.l_len - 1)) as u64 };
        let kind = LockKind::from_raw(raw.l_type.into())?;
        Ok(RangeLock { kind, first: raw.l_start as u64, last, pid: raw.l_pid.max(0) as u32 })
    }

    fn lock_call(&self, call: FcntlArg) -> Result<()> {
        let call = || fcntl(&self.descriptor, call).map_err(|errno| Errno::from_raw_os_error(errno as i32));
        self.timed(Op::SourceLock, call).map(drop)
    }
}
