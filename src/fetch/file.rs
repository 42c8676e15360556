//! What the pipeline knows of a file.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crate::cache::store::{Admission, Item};
use crate::cache::{Address, BLOCK_SIZE, Key};
use crate::source::Errno;

/// One version of a file, and the way to its bytes in the source.
pub struct CachedFile {
    pub key: Key,
    pub size: u64,
    /// The mounted directory, and the file's path in it.
    pub source: Option<Arc<Path>>,
    pub path: Arc<Path>,
    /// Whether the mode bits let others read it.
    pub is_public: bool,
    /// `None` for what only the tiers hold, such as a long listing.
    pub origin: Option<Box<dyn Origin>>,
}

impl CachedFile {
    pub fn blocks(&self) -> u64 {
        self.size.div_ceil(BLOCK_SIZE)
    }

    pub fn address(&self, index: u64) -> Address {
        Address::in_file(self.key, self.size, index)
    }

    /// The indexes of the blocks that hold any of these bytes.
    pub fn blocks_of(&self, bytes: &Range<u64>) -> Range<u64> {
        let end = bytes.end.min(self.size);
        if bytes.start < end { bytes.start / BLOCK_SIZE..end.div_ceil(BLOCK_SIZE) } else { 0..0 }
    }

    pub fn item(&self, address: Address, admission: Admission) -> Item {
        Item { address, source: self.source.clone(), path: self.path.clone(), is_public: self.is_public, admission }
    }

    pub(super) fn read(&self, offset: u64, length: usize, check: Check) -> Result<SourceBytes, FetchError> {
        self.origin.as_ref().ok_or(Errno::NOENT)?.read(offset, length, check)
    }
}

pub trait Origin: Send + Sync {
    /// Exactly `length` bytes, and only if the file still has its version afterwards. Waits for the source.
    fn read(&self, offset: u64, length: usize, check: Check) -> Result<SourceBytes, FetchError>;
}

/// How the version is checked after a read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Check {
    /// The source's client may answer from its attribute cache, which spares a waiting reader a round trip.
    Quick,
    Strict,
}

pub struct SourceBytes {
    pub data: Vec<u8>,
    /// The strict check, if it is still to be made. When it finds another version, it tells the filesystem.
    pub confirm: Option<Box<dyn FnOnce() -> bool>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FetchError {
    /// The source no longer holds this version.
    Changed,
    Source(Errno),
}

impl From<Errno> for FetchError {
    fn from(errno: Errno) -> Self {
        Self::Source(errno)
    }
}
