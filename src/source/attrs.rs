//! What a stat of the source tells us.

use std::time::Duration;

use rustix::fs::{Statx, StatxFlags, StatxTimestamp};

use crate::clock;

pub type Kind = rustix::fs::FileType;

/// Packed, since each file that the kernel knows costs us three of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(Rust, packed(4))]
pub struct Timestamp {
    pub seconds: i64,
    pub nanoseconds: u32,
}

impl Timestamp {
    /// Zero for a time in the future.
    pub fn age(self) -> Duration {
        let then = i128::from(self.seconds) * 1_000_000_000 + i128::from(self.nanoseconds);
        Duration::from_nanos((i128::from(clock::wall_ns()) - then).clamp(0, u64::MAX.into()) as u64)
    }
}

impl From<StatxTimestamp> for Timestamp {
    fn from(time: StatxTimestamp) -> Self {
        Self { seconds: time.tv_sec, nanoseconds: time.tv_nsec }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attrs {
    pub mode: u32,
    pub size: u64,
    pub blocks: u64,
    pub inode: u64,
    /// 0 on the source's own filesystem. Other values tell mounts beneath it apart, on one machine only.
    pub device: u32,
    /// A digest of the creation time, which tells a reused inode number from its last owner. 0 if unknown.
    pub birth: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    /// In the kernel's 32-bit encoding.
    pub rdev: u32,
    pub atime: Timestamp,
    pub mtime: Timestamp,
    pub ctime: Timestamp,
}

/// One state of a file's content. ctime catches `cp -p`; the inode number catches swapped directories.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Version {
    pub size: u64,
    pub mtime: Timestamp,
    pub ctime: Timestamp,
    pub inode: u64,
}

/// The kernel's 32-bit encoding.
pub(super) fn encode_device(major: u32, minor: u32) -> u32 {
    (minor & 0xff) | (major << 8) | ((minor & !0xff) << 12)
}

/// From `MAJOR:MINOR`.
pub(super) fn parse_device(text: &str) -> Option<u32> {
    let (major, minor) = text.split_once(':')?;
    Some(encode_device(major.parse().ok()?, minor.parse().ok()?))
}

impl Attrs {
    pub(super) fn from_statx(stat: &Statx, root_device: u32) -> Self {
        let device = encode_device(stat.stx_dev_major, stat.stx_dev_minor);
        let has_birth = stat.stx_mask & StatxFlags::BTIME.bits() != 0;
        Self {
            mode: stat.stx_mode.into(),
            size: stat.stx_size,
            blocks: stat.stx_blocks,
            inode: stat.stx_ino,
            device: if device == root_device { 0 } else { device },
            birth: if has_birth { (stat.stx_btime.tv_sec as u32).rotate_left(20) ^ stat.stx_btime.tv_nsec } else { 0 },
            links: stat.stx_nlink,
            uid: stat.stx_uid,
            gid: stat.stx_gid,
            rdev: encode_device(stat.stx_rdev_major, stat.stx_rdev_minor),
            atime: stat.stx_atime.into(),
            mtime: stat.stx_mtime.into(),
            ctime: stat.stx_ctime.into(),
        }
    }

    pub fn kind(&self) -> Kind {
        Kind::from_raw_mode(self.mode)
    }

    pub fn is_dir(&self) -> bool {
        self.kind() == Kind::Directory
    }

    pub fn is_hard_linked(&self) -> bool {
        !self.is_dir() && self.links > 1
    }

    /// Whether the mode bits let others read this file, or list this directory.
    pub fn others_may_read(&self) -> bool {
        let needed = if self.is_dir() { 0o005 } else { 0o004 };
        self.mode & needed == needed
    }

    /// Whether being in its group gives more than others have, and takes nothing away.
    pub fn favours_group(&self) -> bool {
        let group = (self.mode >> 3) & 0o7;
        let others = self.mode & 0o7;
        group != others && group & others == others
    }

    pub fn others_may_search(&self) -> bool {
        self.mode & 0o001 != 0
    }
}
