//! The disk tier: a directory that any number of processes use at once.
//!
//! The files are the only index that counts, so each process sees the others' entries as soon as
//! they exist. Nothing is synced: checksums catch what a crash leaves. A hit takes no lock that
//! another process can hold, and none that all threads share.
//!
//! Once a call has hung for three seconds, all others are bypassed until it returns. Unless its comment says otherwise,
//! a method here returns by then even if its own call is the one that hangs; `get` and `put` do not.

mod buffers;
mod directory;
mod index;
mod io;
mod janitor;
mod large;
pub mod ledger;
mod locks;
pub mod maintenance;
mod open_files;
pub mod pieces;
pub mod pins;
mod small;
mod space;
mod store;
pub mod sums;
#[cfg(test)]
mod tests;
pub mod volume;
mod watchdog;

use std::fmt::Display;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Context;
use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use directory::{Directory, Part};
use space::Space;
pub use space::{Limits, PinError};
pub use volume::MinFree;
use watchdog::Watchdog;

use super::breaker::{Breaker, Verdict};
use super::policy::Eviction;
use super::store::{PutError, PutErrorKind};
use super::{Address, BLOCK_SIZE, Key};
use crate::clock::wall_ns;
use crate::stats::Tier;

/// A call that takes longer counts against the disk like a failure.
const STALLED: Duration = Duration::from_secs(5);
const MAX_POSTPONED_REMOVALS: usize = 1 << 20;

pub struct Disk {
    this: Weak<Disk>,
    cache_dir: PathBuf,
    /// Replaced when someone deletes the directory under us. `None` until the disk has had room for it.
    directory: ArcSwapOption<Directory>,
    /// Whether a write has been tried since the janitor last looked.
    has_written: AtomicBool,
    /// Whether the janitor found parts of the directory missing, and left it so.
    is_incomplete: AtomicBool,
    /// What could not be removed while the disk hung.
    postponed_removals: Mutex<FxHashSet<Key>>,
    space: Space,
    watchdog: Arc<Watchdog>,
    reads: Breaker,
    /// Apart from `reads`, since a full or read-only disk still serves hits.
    writes: Breaker,
}

enum Found<T> {
    Sound(T),
    Nothing,
    /// And taken out.
    Damaged,
}

fn hung() -> std::io::Error {
    std::io::Error::new(ErrorKind::TimedOut, "the disk does not answer")
}

fn has(directory: &Directory, address: &Address) -> bool {
    match address.large_file_size() {
        Some(size) => large::has(directory, address, size),
        None => directory.stat(address.key, Part::Small).is_ok(),
    }
}

impl Disk {
    /// Returns at once; what the directory holds is counted in the background.
    pub fn open(cache_dir: &Path, limits: Limits, eviction: Eviction) -> anyhow::Result<Arc<Self>> {
        let disk = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            cache_dir: cache_dir.to_owned(),
            directory: ArcSwapOption::empty(),
            has_written: AtomicBool::new(false),
            is_incomplete: AtomicBool::new(false),
            postponed_removals: Mutex::default(),
            space: Space::new(limits, eviction),
            watchdog: Arc::default(),
            reads: Breaker::default(),
            writes: Breaker::default(),
        });
        let weak = Arc::downgrade(&disk);
        disk.watchdog.start(move |is_hung| weak.upgrade().iter().for_each(|disk| disk.report_hang(is_hung)))?;
        match disk.on_helper(Self::open_directory) {
            Some(Err(error)) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                Tier::Disk.note_error(&error.to_string());
                log::warn!("{}: {error}; going on without it until there is room", directory::unusable(cache_dir));
            }
            opened => opened.unwrap_or(Ok(())).with_context(|| directory::unusable(cache_dir))?,
        }
        janitor::start(&disk)?;
        Ok(disk)
    }

    fn open_directory(&self) -> std::io::Result<()> {
        let directory = Directory::open(&self.cache_dir, &self.watchdog)?;
        if !directory.is_local {
            log::warn!(
                "the cache directory {} is on a network or FUSE filesystem, which is slow; put --cache-dir on a local disk",
                self.cache_dir.display()
            );
        }
        self.space.adopt(&directory)?;
        self.directory.store(Some(Arc::new(directory)));
        Ok(())
    }

    /// Whether the index lists the file. Other processes' recent entries may be missing from it. No I/O.
    pub fn may_have(&self, key: Key) -> bool {
        self.space.index.contains(key)
    }

    /// What could be stored without evicting anything. No I/O.
    pub fn free_bytes(&self) -> u64 {
        if self.is_bypassed() { 0 } else { self.space.free_bytes() }
    }

    /// Records a use that a faster tier served. No I/O.
    pub fn touch(&self, key: Key) {
        self.space.index.touch(key, wall_ns());
    }

    /// Unpins a replaced version, and makes it the first to be evicted unless it is read again. No I/O.
    pub fn demote(&self, key: Key) {
        self.space.demote(key);
    }

    /// Does now what [`Disk::demote`] left to the background, and learns of other processes' pins.
    pub fn flush(&self) {
        // If it fails, a replaced version only waits its turn.
        self.on_helper(|disk| disk.if_working(|directory| disk.space.exchange_priorities(directory).ok()));
    }

    /// Whether the block seems to be there. Counts as neither a hit nor a miss.
    pub fn has(&self, address: &Address) -> bool {
        let address = *address;
        self.on_helper(move |disk| disk.if_working(|directory| has(directory, &address))) == Some(Some(true))
    }

    /// Whether every block of the file seems to be there.
    pub fn has_whole(&self, key: Key, size: u64) -> bool {
        // Each open of a live mount asks, and the way to a helper and back would cost more than the rest of it.
        let is_known = || self.if_working(|directory| directory.is_known_to_have(key, Part::Small)) == Some(true);
        let look = move |directory: &Directory| match size {
            ..=BLOCK_SIZE => directory.stat(key, Part::Small).is_ok(),
            _ => large::has_whole(directory, key, size),
        };
        size > 0 && (is_known() || self.on_helper(move |disk| disk.if_working(look)) == Some(Some(true)))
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

    /// How much of each file seems to be there. Reads none of their data. `None` if the disk hangs.
    pub fn cached_bytes_of(&self, files: Vec<(Key, u64)>) -> Option<Vec<u64>> {
        self.on_helper(move |disk| {
            let files = files.into_iter().inspect(|_| disk.watchdog.note_progress());
            files.map(|(key, size)| disk.cached_bytes(key, size)).collect()
        })
        .filter(|_| !self.watchdog.is_hung())
    }

    fn cached_bytes(&self, key: Key, size: u64) -> u64 {
        let cached = |directory: &Directory| match size {
            ..=BLOCK_SIZE => directory.stat(key, Part::Small).ok().map(|_| size),
            _ => large::cached_bytes(directory, key, size).ok(),
        };
        self.if_working(cached).flatten().unwrap_or(0)
    }

    /// The data file of a large file that is wholly cached and known to be right, for the kernel to read.
    pub fn verified_file(&self, key: Key, size: u64) -> Option<File> {
        // Not `guarded`: checking a huge file takes long on a sound disk, and if it fails the reads will too.
        let open =
            move |disk: &Self| disk.if_working(|directory| large::open_verified(directory, &disk.space, key, size));
        match self.on_helper(open)??.ok()? {
            Found::Sound(file) => return Some(file),
            Found::Nothing => {}
            Found::Damaged => self.report_damage("a file that was opened for passthrough"),
        }
        None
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
        self.on_helper(move |disk| {
            if let Some(directory) = disk.directory.load_full() {
                keys.into_iter().for_each(|key| disk.space.evict(&directory, key));
            }
        })
    }

    /// Keeps these files, given with their sizes, from eviction by any mount. Pins all of them or none. They need not
    /// be stored yet, and displace whatever is not pinned when they are. An empty file has nothing to pin.
    pub fn pin(&self, files: &[(Key, u64)]) -> Result<(), PinError> {
        let mut files = files.to_vec();
        files.sort_unstable();
        files.dedup_by_key(|(key, _)| *key);
        self.on_helper(move |disk| disk.space.pin(&*disk.repaired_directory()?, files)).ok_or_else(hung)?
    }

    pub fn unpin(&self, keys: &[Key]) -> Result<(), PinError> {
        let keys = keys.to_vec();
        Ok(self.on_helper(move |disk| disk.space.unpin(&*disk.repaired_directory()?, &keys)).ok_or_else(hung)??)
    }

    pub fn unpin_all(&self) -> Result<(), PinError> {
        Ok(self.on_helper(|disk| disk.space.unpin_all(&*disk.repaired_directory()?)).ok_or_else(hung)??)
    }

    /// Another process's change shows within a second. No I/O.
    pub fn is_pinned(&self, key: Key) -> bool {
        self.space.index.is_pinned(key)
    }

    /// Whether this many blocks had better wait, until it is known what they may displace. No I/O.
    pub fn awaits_scan_for(&self, blocks: usize) -> bool {
        let is_usable = !self.is_bypassed() && !self.is_incomplete.load(Relaxed) && self.directory.load().is_some();
        is_usable && self.space.awaits_scan_for(blocks as u64 * large::most_bytes(BLOCK_SIZE as usize))
    }

    /// Tells that a call has outlasted its caller's deadline. No I/O.
    pub fn timed_out(&self) {
        self.reads.failed();
        self.writes.failed();
        Tier::Disk.count_error();
        Tier::Disk.note_error(&hung().to_string());
        Tier::Disk.set_bypassed(self.is_bypassed());
    }

    /// Whether the disk hangs or keeps failing. No I/O.
    pub fn is_bypassed(&self) -> bool {
        self.watchdog.is_hung() || self.reads.is_tripped() || self.writes.is_tripped()
    }

    /// `None` if the disk hangs.
    fn on_helper<T: Send + 'static>(&self, call: impl FnOnce(&Self) -> T + Send + 'static) -> Option<T> {
        let disk = self.this.upgrade()?;
        self.watchdog.run(move || call(&disk))
    }

    /// For the calls that tell nothing of the disk's health, and so must not use up the breaker's probe.
    fn if_working<T>(&self, call: impl FnOnce(&Directory) -> T) -> Option<T> {
        let _call = self.watchdog.enter().filter(|_| !self.reads.is_tripped())?;
        self.directory.load().as_deref().map(call)
    }

    /// The directory, made anew if parts of it have been deleted.
    fn repaired_directory(&self) -> std::io::Result<Arc<Directory>> {
        self.is_incomplete.store(false, Relaxed);
        let current = self.directory.load_full();
        if let Some(intact) = current.as_ref().filter(|current| current.is_intact(&self.cache_dir)) {
            return Ok(intact.clone());
        }
        let fresh = Arc::new(Directory::open(&self.cache_dir, &self.watchdog)?);
        self.space.block_writes_until_scan();
        self.directory.compare_and_swap(&current, Some(fresh.clone()));
        // A scan of the old directory may have begun in between.
        self.space.request_rescan();
        Ok(self.directory.load_full().unwrap_or(fresh))
    }

    fn guarded<T>(&self, breaker: &Breaker, call: impl FnOnce() -> std::io::Result<T>) -> Result<T, PutError> {
        let Some(_call) = self.watchdog.enter().filter(|_| breaker.verdict() != Verdict::Bypass) else {
            return Err(PutError { kind: PutErrorKind::Bypassed, message: "the disk cache is bypassed".into() });
        };
        let began = Instant::now();
        let result = call();
        if let Err(error) = &result {
            Tier::Disk.count_error();
            Tier::Disk.note_error(&error.to_string());
            log::warn!("the disk cache in {} failed: {error}; going on without it meanwhile", self.cache_dir.display());
        }
        if result.is_err() || began.elapsed() > STALLED {
            breaker.failed();
            Tier::Disk.set_bypassed(self.is_bypassed());
        } else if breaker.succeeded() {
            log::info!("the disk cache works again");
            Tier::Disk.set_bypassed(self.is_bypassed());
        }
        result.map_err(|error| PutError { kind: PutErrorKind::Transient, message: error.to_string() })
    }

    fn report_hang(&self, is_hung: bool) {
        Tier::Disk.set_bypassed(self.is_bypassed());
        if is_hung {
            Tier::Disk.count_error();
            Tier::Disk.note_error(&hung().to_string());
            log::warn!("the disk cache in {} does not answer; going on without it meanwhile", self.cache_dir.display());
        } else {
            log::info!("the disk cache answers again");
        }
    }

    fn report_damage(&self, owner: impl Display) {
        Tier::Disk.count_error();
        // Other users may read the stats, so the name goes only to the log.
        Tier::Disk.note_error("an entry was damaged");
        log::warn!("the disk cache held a damaged entry for {owner}; fetching it again");
    }
}
