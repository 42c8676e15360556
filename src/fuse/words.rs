//! A memfd as a slice of atomic words, which several processes share.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;

use memmap2::MmapRaw;
use rustix::process::{Resource, getrlimit};

pub struct Words(MmapRaw);

impl Words {
    /// Holds `count` zeros, a power of two; or a lesser power, since `ulimit -f` holds for a memfd too.
    pub fn create(name: &str, count: u64) -> io::Result<OwnedFd> {
        let allowed = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        if allowed < 4096 {
            return Err(io::Error::other("`ulimit -f` allows less than 4 KiB; raise it"));
        }
        let memfd = rustix::fs::memfd_create(name, rustix::fs::MemfdFlags::CLOEXEC)?;
        rustix::fs::ftruncate(&memfd, (8 * count).min(1 << allowed.ilog2()))?;
        Ok(memfd)
    }

    pub fn map(memfd: &File) -> io::Result<Self> {
        MmapRaw::map_raw(memfd).map(Self)
    }
}

impl Deref for Words {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, lives as long as `self`, never shrinks, and is only used atomically.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / 8) }
    }
}
