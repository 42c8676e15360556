//! The tiers of one mount, and the questions about them that fetch nothing.

use std::fs::File;
use std::sync::Arc;

use anyhow::Context;

use super::CachedFile;
use crate::cache::disk::Disk;
use crate::cache::http::Http;
use crate::cache::memory::Memory;
use crate::cache::store::Store;
use crate::cache::{Address, BLOCK_SIZE, Key, Stores};

const DISK_HANGS: &str = "the disk cache does not answer; see `warmfs stats`";

pub struct Tiers {
    pub memory: Arc<Memory>,
    /// The nearest first.
    stores: Vec<Arc<dyn Store>>,
    /// The same ones, for what only one kind can do.
    kinds: Stores,
    /// Larger files bypass the stores.
    max_file_size: u64,
}

impl Tiers {
    pub fn new(memory_size: u64, kinds: Stores, max_file_size: Option<u64>) -> Self {
        let disk = kinds.disk.clone().map(|disk| disk as Arc<dyn Store>);
        let stores = disk.into_iter().chain(kinds.http.clone().map(|http| http as Arc<dyn Store>)).collect();
        Self { memory: Memory::new(memory_size), stores, kinds, max_file_size: max_file_size.unwrap_or(u64::MAX) }
    }

    #[cfg(test)]
    pub fn with_stores(memory_size: u64, stores: Vec<Arc<dyn Store>>) -> Self {
        Self { stores, ..Self::new(memory_size, Stores::default(), None) }
    }

    pub fn stores(&self) -> &[Arc<dyn Store>] {
        &self.stores
    }

    pub fn stores_for(&self, file: &CachedFile) -> &[Arc<dyn Store>] {
        if file.size > self.max_file_size && file.origin.is_some() { &[] } else { &self.stores }
    }

    pub fn disk_for(&self, file_size: u64) -> Option<&Disk> {
        self.kinds.disk.as_deref().filter(|_| file_size <= self.max_file_size)
    }

    pub fn http_for(&self, file_size: u64) -> Option<&Http> {
        self.kinds.http.as_deref().filter(|_| file_size <= self.max_file_size)
    }

    /// Ends any bypass of the remote, for a user's command that deserves the server's answer of now.
    pub fn try_remote_again(&self) {
        self.kinds.http.iter().for_each(|http| http.try_again());
    }

    /// How much of a file of this size this machine could keep without evicting anything.
    pub fn free_bytes_for(&self, file_size: u64) -> u64 {
        self.disk_for(file_size).map_or_else(|| self.free_memory_for(file_size), Disk::free_bytes)
    }

    /// None for a file past the limit, whose blocks only pass through memory on their way to a sequential reader.
    pub(super) fn free_memory_for(&self, file_size: u64) -> u64 {
        if file_size <= self.max_file_size { self.memory.free_bytes_for(file_size) } else { 0 }
    }

    fn memory_has_whole(&self, key: Key, size: u64) -> bool {
        (0..size.div_ceil(BLOCK_SIZE)).all(|index| self.memory.contains(&Address::in_file(key, size, index)))
    }

    pub(super) fn has_whole(&self, key: Key, size: u64) -> bool {
        self.memory_has_whole(key, size) || self.disk_for(size).is_some_and(|disk| disk.has_whole(key, size))
    }

    /// The disk's index knows a large file, but not which of its blocks.
    pub(super) fn may_have_whole(&self, key: Key, size: u64) -> bool {
        self.memory_has_whole(key, size)
            || (size <= BLOCK_SIZE && self.disk_for(size).is_some_and(|disk| disk.may_have(key)))
    }

    /// Whether this machine seems to have the block. May wait for the disk, for a bounded time.
    pub fn has(&self, file: &CachedFile, index: u64) -> bool {
        let address = file.address(index);
        let on_disk = |disk: &Disk| disk.may_have(file.key) && (file.size <= BLOCK_SIZE || disk.has(&address));
        self.memory.contains(&address) || self.disk_for(file.size).is_some_and(on_disk)
    }

    /// The cache's own copy of a file that it holds whole. May read all of it to check it.
    pub fn verified_file(&self, key: Key, size: u64) -> Option<File> {
        self.disk_for(size)?.verified_file(key, size)
    }

    /// How much of each file, given by key and size, memory and disk hold between them. Reads no data.
    /// It also brings [`Tiers::is_pinned`] up to date with other mounts.
    pub fn cached_bytes(&self, files: Vec<(Key, u64)>) -> anyhow::Result<Vec<u64>> {
        let on_disk = match &self.kinds.disk {
            Some(disk) => {
                disk.flush();
                disk.cached_bytes_of(files.clone()).context(DISK_HANGS)?
            }
            None => vec![0; files.len()],
        };
        let with_memory = |((key, size), on_disk)| {
            let is_on_disk = |address: &_| on_disk > 0 && self.kinds.disk.iter().any(|disk| disk.has(address));
            let only_in_memory = self.in_memory(key, size).filter(|address| !is_on_disk(address));
            if on_disk == size {
                size
            } else {
                size.min(on_disk + only_in_memory.map(|block| block.length() as u64).sum::<u64>())
            }
        };
        Ok(files.into_iter().zip(on_disk).map(with_memory).collect())
    }

    fn in_memory(&self, key: Key, size: u64) -> impl Iterator<Item = Address> {
        let blocks = (0..size.div_ceil(BLOCK_SIZE)).map(move |index| Address::in_file(key, size, index));
        blocks.filter(|address| self.memory.contains(address))
    }

    pub fn is_pinned(&self, key: Key) -> bool {
        self.kinds.disk.iter().any(|disk| disk.is_pinned(key))
    }

    /// Unpins the files, and drops them from memory and disk.
    pub fn evict(&self, files: Vec<(Key, u64)>) -> anyhow::Result<()> {
        if let Some(disk) = &self.kinds.disk {
            let keys: Vec<_> = files.iter().map(|(key, _)| *key).collect();
            // Removal first, since a full disk may have no room to record the rest.
            disk.remove_all(keys.clone()).context(DISK_HANGS)?;
            disk.unpin(&keys)?;
        }
        let blocks = files.into_iter().flat_map(|(key, size)| self.in_memory(key, size));
        blocks.for_each(|address| self.memory.remove(&address));
        Ok(())
    }

    pub(super) fn flush(&self) {
        self.kinds.disk.iter().for_each(|disk| disk.flush());
    }

    pub(super) fn touch(&self, key: Key) {
        self.kinds.disk.iter().for_each(|disk| disk.touch(key));
    }

    pub(super) fn demote(&self, key: Key) {
        self.kinds.disk.iter().for_each(|disk| disk.demote(key));
    }
}
