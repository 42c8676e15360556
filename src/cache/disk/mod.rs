//! The disk tier: a directory that any number of processes use at once.
//!
//! A hit goes straight to the files, so each process sees the others' entries as soon as they exist. It takes no lock
//! that another process can hold, and none that all threads share. `space` keeps the limits. Nothing is synced:
//! checksums catch what a crash leaves.
//!
//! `get` and `put` wait for the disk, and a caller who gives up on one says so with [`Disk::timed_out`]. Every other
//! method does no I/O, or gives up by itself.

mod deadline;
mod directory;
pub mod files;
mod health;
mod io;
mod janitor;
mod large;
mod locks;
pub mod maintenance;
mod open_files;
pub mod pieces;
pub mod pins;
mod recent;
mod small;
pub mod space;
mod store;
pub mod sums;
#[cfg(test)]
mod tests;
pub mod volume;

use std::fmt::Display;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

pub use directory::path_in;
use directory::{Directory, Fate};
use files::Part;
use health::{Direction, Health};
use recent::RecentKeys;
pub use space::{Limits, PinError};
use space::{Settings, Space};
pub use volume::MinFree;

use super::policy::Eviction;
use super::{Address, BLOCK_SIZE, Key};
use crate::sharded::Sharded;
use crate::stats::Tier;

/// A job's first reads should find it known how much room there is, but a cache that needs a long scan delays no start.
const START_PATIENCE: Duration = Duration::from_millis(200);
const MAX_POSTPONED_REMOVALS: usize = 1 << 20;

pub struct Disk {
    this: Weak<Disk>,
    cache_dir: PathBuf,
    /// Replaced when someone deletes the directory under us. `None` until the disk has had room for it.
    directory: ArcSwapOption<Directory>,
    space: Space,
    health: Arc<Health>,
    /// A job may read a guess from memory before it has been stored.
    touched: RecentKeys,
    /// The pinned ones among the files that this process has pinned or been asked about.
    known_pins: Sharded<FxHashSet<Key>>,
    /// What could not be removed while the disk hung.
    postponed_removals: Mutex<FxHashSet<Key>>,
}

enum Found<T> {
    Sound(T),
    Nothing,
    /// And taken out.
    Damaged,
}

fn has(directory: &Directory, address: &Address) -> bool {
    match address.large_file_size() {
        Some(size) => large::has(directory, address, size),
        None => directory.files.stat(address.key, Part::Small).is_ok(),
    }
}

fn has_whole(directory: &Directory, key: Key, size: u64) -> bool {
    match size {
        0 => false,
        1..=BLOCK_SIZE => directory.files.stat(key, Part::Small).is_ok(),
        _ => large::has_whole(directory, key, size),
    }
}

fn cached_bytes(directory: &Directory, key: Key, size: u64) -> u64 {
    deadline::note_progress();
    if size > BLOCK_SIZE {
        large::cached_bytes(directory, key, size).unwrap_or(0)
    } else if has_whole(directory, key, size) {
        size
    } else {
        0
    }
}

impl Disk {
    /// Takes no longer on a large cache than on a small one.
    pub fn open(cache_dir: &Path, limits: Limits, eviction: Eviction) -> anyhow::Result<Arc<Self>> {
        let disk = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            cache_dir: cache_dir.to_owned(),
            directory: ArcSwapOption::empty(),
            space: Space::new(&directory::path_in(cache_dir), Settings::new(limits, eviction)),
            health: Arc::new(Health::new(cache_dir)),
            touched: RecentKeys::default(),
            known_pins: Sharded::default(),
            postponed_removals: Mutex::default(),
        });
        let opened = disk.with_deadline(Self::open_directory);
        janitor::start(&disk)?;
        match opened {
            Ok(Ok(())) => _ = disk.space.wait_until_counted(START_PATIENCE),
            Ok(Err(error)) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                Tier::Disk.note_error(&error.to_string());
                log::warn!("{}: {error}; going on without it until there is room", directory::unusable(cache_dir));
            }
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            Ok(Err(error)) | Err(error) => return Err(error).with_context(|| directory::unusable(cache_dir)),
        }
        Ok(disk)
    }

    fn open_directory(&self) -> std::io::Result<()> {
        let directory = Directory::open(&self.cache_dir, &self.health)?;
        if !directory.is_local {
            log::warn!(
                "the cache directory {} is on a network or FUSE filesystem, which is slow; put --cache-dir on a local disk",
                self.cache_dir.display()
            );
        }
        self.directory.store(Some(Arc::new(directory)));
        Ok(())
    }

    /// Whether the kernel knows of an entry for the file. It may have forgotten one. Never waits for the disk.
    pub fn may_have(&self, key: Key) -> bool {
        let is_known = |directory: &Directory| {
            directory.is_known_to_have(key, Part::Small) || directory.is_known_to_have(key, Part::Sums)
        };
        self.if_working(is_known) == Some(true)
    }

    /// What could be stored without evicting anything. No I/O.
    pub fn free_bytes(&self) -> u64 {
        if self.is_bypassed() { 0 } else { self.space.free_bytes() }
    }

    /// Records a use that a faster tier served. No I/O.
    pub fn touch(&self, key: Key) {
        self.touched.insert(key, 0);
        self.space.touch(key);
    }

    /// Unpins a replaced version, and makes it the first to be evicted unless it is read again. No I/O.
    pub fn demote(&self, key: Key) {
        self.known_pins.lock(&key).remove(&key);
        self.space.demote(key);
    }

    /// Tells the index now what it would hear within a second. A process that ends without it costs the next a scan.
    pub fn flush(&self) {
        if let Ok(Err(error)) = self.with_deadline(|disk| disk.space.flush()) {
            log::warn!("cannot bring the disk cache in {} up to date: {error}", self.cache_dir.display());
        }
    }

    /// Waits while an index that was missing or damaged is rebuilt, during which a capped cache stores nothing.
    pub fn wait_until_indexed(&self) {
        if !self.space.is_counted() {
            // If it fails, so will the puts, and they say why.
            let _ = self.with_deadline(|disk| disk.space.bring_up_to_date());
        }
    }

    /// Whether the bytes seem to be there. Counts as neither a hit nor a miss.
    pub fn has(&self, address: &Address) -> bool {
        let address = *address;
        let is_known = address.large_file_size().is_none() && self.is_known_whole(address.key, BLOCK_SIZE);
        is_known || self.ask(move |directory| has(directory, &address)) == Some(true)
    }

    /// Whether every block of the file seems to be there.
    pub fn has_whole(&self, key: Key, size: u64) -> bool {
        self.is_known_whole(key, size) || self.ask(move |directory| has_whole(directory, key, size)) == Some(true)
    }

    /// Like [`Disk::has_whole`], but never waits for the disk: false if only the disk could tell.
    pub fn is_known_whole(&self, key: Key, size: u64) -> bool {
        let is_known = |directory: &Directory| match size {
            0 => false,
            1..=BLOCK_SIZE => directory.is_known_to_have(key, Part::Small),
            _ => large::is_known_whole(directory, key, size),
        };
        self.if_working(is_known) == Some(true)
    }

    /// How much of each file seems to be there. Reads none of their data, and brings [`Disk::is_pinned`] up to date
    /// for them. `None` if the disk hangs.
    pub fn cached_bytes_of(&self, files: Vec<(Key, u64)>) -> Option<Vec<u64>> {
        let count = move |disk: &Self| {
            let keys: Vec<Key> = files.iter().map(|(key, _)| *key).collect();
            if let Ok(pinned) = disk.space.pinned_among(&keys) {
                disk.forget_pins(&keys);
                disk.remember_pins(&pinned);
            }
            let cached = |&(key, size): &(Key, u64)| disk.if_working(|directory| cached_bytes(directory, key, size));
            files.iter().map(|file| cached(file).unwrap_or(0)).collect()
        };
        let cached = self.with_deadline(count).ok()?;
        (!self.health.is_hung()).then_some(cached)
    }

    /// The data file of a large file that is wholly cached and known to be right, for the kernel to read.
    pub fn verified_file(&self, key: Key, size: u64) -> Option<File> {
        // The breaker does not hear of a failure here: the reads that follow will fail too.
        let open =
            move |disk: &Self| disk.if_working(|directory| large::open_verified(directory, &disk.space, key, size));
        match self.with_deadline(open).ok()??.ok()? {
            Found::Sound(file) => {
                self.space.note_hit(key, true, None);
                Some(file)
            }
            Found::Nothing => None,
            Found::Damaged => {
                self.report_damage("a file that was opened for passthrough");
                None
            }
        }
    }

    /// Removes the entry even if it is pinned. The pin stays.
    pub fn remove(&self, key: Key) {
        if self.remove_all(vec![key]).is_none() {
            let mut postponed = self.postponed_removals.lock();
            if postponed.len() < MAX_POSTPONED_REMOVALS {
                postponed.insert(key);
            }
        }
    }

    /// The same for many, but `None` if the disk hangs, and then nothing is made up for later.
    pub fn remove_all(&self, keys: Vec<Key>) -> Option<()> {
        let remove = move |disk: &Self| {
            let Some(directory) = disk.directory.load_full() else { return };
            for key in keys {
                if let Err(error) = disk.remove_entry(&directory, key) {
                    log::warn!("cannot remove an entry from the disk cache in {}: {error}", disk.cache_dir.display());
                }
            }
        };
        self.with_deadline(remove).ok()
    }

    fn remove_entry(&self, directory: &Directory, key: Key) -> std::io::Result<()> {
        if directory.remove_entry(key)?.files > 0 {
            self.space.note_removed(key);
        }
        Ok(())
    }

    /// Keeps these files, given with their sizes, from eviction by any mount. Pins all of them or none. They need not
    /// be stored yet, and displace whatever is not pinned when they are. An empty file has nothing to pin.
    pub fn pin(&self, files: &[(Key, u64)]) -> Result<(), PinError> {
        let mut files = files.to_vec();
        files.retain(|(_, size)| *size > 0);
        files.sort_unstable();
        files.dedup_by_key(|(key, _)| *key);
        let keys: Vec<Key> = files.iter().map(|(key, _)| *key).collect();
        self.with_deadline(move |disk| disk.space.pin(&files))??;
        self.remember_pins(&keys);
        Ok(())
    }

    pub fn unpin(&self, keys: &[Key]) -> Result<(), PinError> {
        self.forget_pins(keys);
        let keys = keys.to_vec();
        Ok(self.with_deadline(move |disk| disk.space.unpin(&keys))??)
    }

    pub fn unpin_all(&self) -> Result<(), PinError> {
        for mut pins in self.known_pins.each() {
            pins.clear();
        }
        Ok(self.with_deadline(|disk| disk.space.unpin_all())??)
    }

    /// As this process last pinned it, or saw it in [`Disk::cached_bytes_of`]. No I/O.
    pub fn is_pinned(&self, key: Key) -> bool {
        self.known_pins.lock(&key).contains(&key)
    }

    fn remember_pins(&self, keys: &[Key]) {
        for key in keys {
            self.known_pins.lock(key).insert(*key);
        }
    }

    fn forget_pins(&self, keys: &[Key]) {
        for key in keys {
            self.known_pins.lock(key).remove(key);
        }
    }

    /// Tells that a call has outlasted its caller's deadline. All calls are then bypassed until those in flight have
    /// returned. No I/O.
    pub fn timed_out(&self) {
        self.health.timed_out();
    }

    /// Whether the disk hangs, or keeps failing reads or writes. No I/O.
    pub fn is_bypassed(&self) -> bool {
        self.health.is_bypassed()
    }

    /// Fails if the disk hangs.
    fn with_deadline<T: Send + 'static>(&self, call: impl FnOnce(&Self) -> T + Send + 'static) -> std::io::Result<T> {
        let disk = self.this.upgrade().ok_or_else(deadline::no_answer)?;
        let outcome = deadline::run(move || disk.health.enter().map(|_in_flight| call(&disk)));
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
            self.timed_out();
        }
        outcome?.ok_or_else(deadline::no_answer)
    }

    /// `None` if the disk hangs or keeps failing.
    fn ask<T: Send + 'static>(&self, question: impl FnOnce(&Directory) -> T + Send + 'static) -> Option<T> {
        self.with_deadline(move |disk| disk.if_working(question)).ok()?
    }

    /// For the calls that tell nothing of the disk's health, and so must not use up the breaker's probe.
    fn if_working<T>(&self, call: impl FnOnce(&Directory) -> T) -> Option<T> {
        let _in_flight = self.health.enter()?;
        if self.health.keeps_failing(Direction::Read) {
            return None;
        }
        self.directory.load().as_deref().map(call)
    }

    /// Makes anew what has been deleted of the directory.
    fn repair_directory(&self) -> std::io::Result<Arc<Directory>> {
        self.space.request_scan();
        let current = self.directory.load_full();
        if let Some(directory) = current.as_ref().filter(|current| current.fate(&self.cache_dir) == Fate::Unchanged) {
            directory.files.create_shards()?;
            return Ok(directory.clone());
        }
        let fresh = Arc::new(Directory::open(&self.cache_dir, &self.health)?);
        super::provenance::restore(&self.cache_dir)?;
        self.directory.compare_and_swap(&current, Some(fresh.clone()));
        Ok(self.directory.load_full().unwrap_or(fresh))
    }

    fn report_damage(&self, owner: impl Display) {
        Tier::Disk.count_error();
        // Other users may read the stats, so the name goes only to the log.
        Tier::Disk.note_error("an entry was damaged");
        log::warn!("the disk cache held a damaged entry for {owner}; fetching it again");
    }
}
