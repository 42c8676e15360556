//! What any cache needs to know of the filesystem that it is on. The server's store uses it too.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use rustix::fs::{Dir, Stat, StatVfs};

/// How stale an entry's time on disk may get while no other process looks at it.
const TOUCH_INTERVAL_NS: u64 = 3600 * 1_000_000_000;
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
    pub all_free_files: i128,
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
            all_free_files: beyond(disk.f_files, disk.f_favail, 0),
        }
    }
}

/// `room`, or 0 if there is none.
pub fn at_least_zero(room: i128) -> u64 {
    room.clamp(0, u64::MAX.into()) as u64
}

/// What a file of this size takes on a disk with blocks of 4 KiB.
pub fn cost(file_size: u64) -> u64 {
    file_size.div_ceil(4096).saturating_mul(4096).saturating_add(NAME_COST)
}

/// What one key takes on disk.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub bytes: u64,
    pub files: u64,
    /// Wall-clock nanoseconds. A hit sets the modification time, so that other processes see it.
    pub last_used: u64,
}

impl Usage {
    pub fn of(stat: &Stat) -> Self {
        let last_used =
            (stat.st_mtime.max(0) as u64).saturating_mul(1_000_000_000).saturating_add(stat.st_mtime_nsec as _);
        Self { bytes: stat.st_blocks as u64 * 512, files: 1, last_used }
    }

    pub fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.files += other.files;
        self.last_used = self.last_used.max(other.last_used);
    }

    /// Whether a hit should set the modification time, for the order of use to survive a restart.
    pub fn needs_touch(&self, now: u64) -> bool {
        now.abs_diff(self.last_used) > TOUCH_INTERVAL_NS
    }
}

pub fn create_private_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Calls `each` with every name in a directory that could be a cache's.
pub fn list(directory: File, mut each: impl FnMut(&str)) -> io::Result<()> {
    for file in Dir::new(directory)? {
        file?.file_name().to_str().into_iter().for_each(&mut each);
    }
    Ok(())
}
