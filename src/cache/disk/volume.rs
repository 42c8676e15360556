//! What any cache needs to know of the filesystem that it is on. The server's store uses it too.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use rustix::fs::{Stat, StatVfs};

/// The size of a block on most disks.
pub const PAGE_SIZE: u64 = 4096;
/// A file's share of its directory.
const NAME_COST: u64 = 64;

/// What the cache leaves free.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MinFree {
    Bytes(u64),
    Share(f64),
    /// 5% of the disk, at most 10 GiB.
    Default,
    /// The same, and no less than the cache takes: for a directory that the user did not choose.
    HalfOfRoom,
}

impl MinFree {
    /// On a disk of this size.
    pub fn bytes(self, capacity: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Share(share) => (capacity as f64 * share) as u64,
            Self::Default | Self::HalfOfRoom => (capacity / 20).min(10 << 30),
        }
    }
}

/// Room on a disk: wide enough that no sum of sizes overflows, and negative where a limit is passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headroom {
    /// Beyond `--min-free`.
    pub bytes: i128,
    /// Beyond the same share of the inodes.
    pub files: i128,
}

impl Headroom {
    pub fn of(disk: &StatVfs, min_free: MinFree) -> Self {
        let capacity = disk.f_blocks.saturating_mul(disk.f_frsize);
        let kept_bytes = min_free.bytes(capacity);
        let kept_files = (disk.f_files as f64 * kept_bytes as f64 / capacity.max(1) as f64) as u64;
        // Some filesystems have no fixed size, or no fixed number of inodes.
        let beyond = |total, free: u64, kept: u64| match total {
            0 => i128::from(i64::MAX),
            _ => i128::from(free) - i128::from(kept),
        };
        Self {
            bytes: beyond(capacity, disk.f_bavail.saturating_mul(disk.f_frsize), kept_bytes),
            files: beyond(disk.f_files, disk.f_favail, kept_files),
        }
    }
}

/// `room`, or 0 if there is none.
pub fn at_least_zero(room: i128) -> u64 {
    room.clamp(0, u64::MAX.into()) as u64
}

/// What a file of this size takes on a disk with blocks of 4 KiB.
pub fn cost(file_size: u64) -> u64 {
    file_size.div_ceil(PAGE_SIZE).saturating_mul(PAGE_SIZE).saturating_add(NAME_COST)
}

/// What one key takes on disk.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub bytes: u64,
    pub files: u64,
    /// Wall-clock nanoseconds.
    pub modified: u64,
    /// With the holes.
    length: u64,
}

impl Usage {
    pub fn of(stat: &Stat) -> Self {
        let seconds = stat.st_mtime.max(0) as u64;
        let modified = seconds.saturating_mul(1_000_000_000).saturating_add(stat.st_mtime_nsec as _);
        Self { bytes: stat.st_blocks as u64 * 512, files: 1, modified, length: stat.st_size as u64 }
    }

    /// For a file without holes.
    pub fn of_dense(stat: &Stat) -> Self {
        let usage = Self::of(stat);
        Self { bytes: usage.at_least(usage.length), ..usage }
    }

    /// What it takes, given how much has been written to it. ZFS counts a write's blocks only seconds later.
    pub fn at_least(&self, written: u64) -> u64 {
        self.bytes.max(written.min(self.length))
    }

    pub fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.files += other.files;
        self.modified = self.modified.max(other.modified);
        self.length = self.length.saturating_add(other.length);
    }
}

pub fn create_private_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}
