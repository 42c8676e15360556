//! The tiers of one mount, and the questions about them that fetch nothing.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;

use super::CachedFile;
use crate::cache::disk::Disk;
use crate::cache::http::Http;
use crate::cache::memory::Memory;
use crate::cache::store::Admission;
use crate::cache::{Address, BLOCK_SIZE, Key, Stores};

const DISK_HANGS: &str = "the disk cache does not answer; see `warmfs stats`";

pub struct Tiers {
    pub memory: Arc<Memory>,
    disk: Option<Arc<Disk>>,
    remote: Option<Arc<Http>>,
    /// Larger files bypass the disk and the remote.
    max_file_size: u64,
    /// So do the disk tier's own, which may lie in the source. Reading them would otherwise make more of them.
    own_files: Option<PathBuf>,
}

fn blocks(key: Key, size: u64) -> impl Iterator<Item = Address> {
    (0..size.div_ceil(BLOCK_SIZE)).map(move |index| Address::in_file(key, size, index))
}

impl Tiers {
    pub fn new(memory_size: u64, stores: Stores, max_file_size: Option<u64>) -> Self {
        Self {
            memory: Memory::new(memory_size),
            disk: stores.disk,
            remote: stores.http,
            max_file_size: max_file_size.unwrap_or(u64::MAX),
            own_files: None,
        }
    }

    /// The directory must be canonical.
    pub fn with_own_files(self, directory: Option<PathBuf>) -> Self {
        Self { own_files: directory, ..self }
    }

    pub fn disk(&self) -> Option<&Arc<Disk>> {
        self.disk.as_ref()
    }

    pub fn remote(&self) -> Option<&Arc<Http>> {
        self.remote.as_ref()
    }

    pub fn disk_for(&self, file_size: u64) -> Option<&Arc<Disk>> {
        self.disk().filter(|_| file_size <= self.max_file_size)
    }

    pub fn disk_of(&self, file: &CachedFile) -> Option<&Arc<Disk>> {
        self.disk().filter(|_| !self.is_too_large(file) && !self.is_own(file))
    }

    pub fn remote_of(&self, file: &CachedFile) -> Option<&Arc<Http>> {
        self.remote().filter(|_| !self.is_too_large(file) && !self.is_own(file))
    }

    /// The limit is on the source's files, and not on what only the tiers hold.
    fn is_too_large(&self, file: &CachedFile) -> bool {
        file.size > self.max_file_size && file.origin.is_some()
    }

    fn is_own(&self, file: &CachedFile) -> bool {
        let (Some(own), Some(source)) = (&self.own_files, &file.source) else { return false };
        own.strip_prefix(source).map_or_else(|_| source.starts_with(own), |inside| file.path.starts_with(inside))
    }

    /// Ends any bypass of the remote, for a user's command that deserves the server's answer of now.
    pub fn try_remote_again(&self) {
        if let Some(remote) = &self.remote {
            remote.try_again();
        }
    }

    /// How much of a file of this size this machine could keep without evicting anything.
    pub fn free_bytes_for(&self, file_size: u64) -> u64 {
        match self.disk_for(file_size) {
            Some(disk) => disk.free_bytes(),
            None => self.free_memory_for(file_size),
        }
    }

    /// None for a file past the limit, whose blocks only pass through memory on their way to a sequential reader.
    fn free_memory_for(&self, file_size: u64) -> u64 {
        if file_size <= self.max_file_size { self.memory.free_bytes_for(file_size) } else { 0 }
    }

    /// Whether a block that nobody is about to read would find a place on this machine.
    pub fn would_keep(&self, file: &CachedFile, address: Address, admission: Admission) -> bool {
        match self.disk_of(file) {
            Some(disk) => disk.would_keep(&file.item(address, admission)),
            None => self.free_memory_for(file.size) >= address.length() as u64,
        }
    }

    fn memory_has_whole(&self, key: Key, size: u64) -> bool {
        blocks(key, size).all(|address| self.memory.contains(&address))
    }

    pub(super) fn has_whole(&self, key: Key, size: u64) -> bool {
        self.memory_has_whole(key, size) || self.disk_for(size).is_some_and(|disk| disk.has_whole(key, size))
    }

    pub(super) fn is_known_whole(&self, key: Key, size: u64) -> bool {
        self.memory_has_whole(key, size) || self.disk_for(size).is_some_and(|disk| disk.is_known_whole(key, size))
    }

    /// Whether the disk seems to have any of the file. Never waits, so it may overlook one.
    pub fn may_be_on_disk(&self, file: &CachedFile) -> bool {
        self.disk_of(file).is_some_and(|disk| disk.may_have(file.key))
    }

    /// The cache's own copy of a file that it holds whole. May read all of it to check it.
    pub fn verified_file(&self, key: Key, size: u64) -> Option<File> {
        self.disk_for(size)?.verified_file(key, size)
    }

    /// How much of each file, given by key and size, memory and disk hold between them. Reads no data.
    /// It also brings [`Tiers::is_pinned`] up to date with other mounts.
    pub fn cached_bytes(&self, files: Vec<(Key, u64)>) -> anyhow::Result<Vec<u64>> {
        let on_disk = match &self.disk {
            Some(disk) => {
                disk.flush();
                disk.cached_bytes_of(files.clone()).context(DISK_HANGS)?
            }
            None => vec![0; files.len()],
        };
        Ok(files.into_iter().zip(on_disk).map(|((key, size), on_disk)| self.with_memory(key, size, on_disk)).collect())
    }

    fn with_memory(&self, key: Key, size: u64, on_disk: u64) -> u64 {
        if on_disk == size {
            return size;
        }
        let mut bytes = on_disk;
        for address in blocks(key, size).filter(|address| self.memory.contains(address)) {
            let is_on_disk = on_disk > 0 && self.disk().is_some_and(|disk| disk.has(&address));
            if !is_on_disk {
                bytes += address.length() as u64;
            }
        }
        bytes.min(size)
    }

    pub fn is_pinned(&self, key: Key) -> bool {
        self.disk().is_some_and(|disk| disk.is_pinned(key))
    }

    /// Unpins the files, and drops them from memory and disk.
    pub fn evict(&self, files: Vec<(Key, u64)>) -> anyhow::Result<()> {
        if let Some(disk) = &self.disk {
            let keys: Vec<_> = files.iter().map(|(key, _)| *key).collect();
            // Removal first, since a full disk may have no room to record the rest.
            disk.remove_all(keys.clone()).context(DISK_HANGS)?;
            disk.unpin(&keys)?;
        }
        for address in files.into_iter().flat_map(|(key, size)| blocks(key, size)) {
            self.memory.remove(&address);
        }
        Ok(())
    }

    pub(super) fn flush(&self) {
        if let Some(disk) = &self.disk {
            disk.flush();
        }
    }

    pub(super) fn touch(&self, key: Key) {
        if let Some(disk) = &self.disk {
            disk.touch(key);
        }
    }

    pub(super) fn demote(&self, key: Key) {
        if let Some(disk) = &self.disk {
            disk.demote(key);
        }
    }
}
