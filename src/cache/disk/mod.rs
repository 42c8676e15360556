//! The disk tier: a directory that any number of processes use at once.
//!
//! The files are the only index that counts, so each process sees the others' entries as soon as
//! they exist. Nothing is synced: checksums catch what a crash leaves. A hit takes no lock that
//! another process can hold.

mod directory;
mod io;
mod janitor;
mod large;
mod ledger;
mod locks;
pub mod maintenance;
mod small;
mod space;
mod store;

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::RwLock;

use directory::{Directory, Part};
pub use locks::{Claim, Contended};
use space::Space;
pub use space::{Admission, Limits, MinFree};

use super::breaker::{Breaker, Verdict};
use super::policy::Eviction;
use super::{Address, BLOCK_SIZE, Block, Key};
use crate::source::Filesystem;
use crate::stats::{Op, Tier};
use crate::trace::Span;

/// A call that takes longer counts against the disk like a failure.
const STALLED: Duration = Duration::from_secs(5);

pub struct Disk {
    cache_dir: PathBuf,
    /// Replaced when someone deletes the directory under us. `None` until the disk has had room for it.
    directory: RwLock<Option<Arc<Directory>>>,
    /// Whether a write has been tried since the janitor last looked.
    has_written: AtomicBool,
    space: Space,
    reads: Breaker,
    /// Apart from `reads`, since a full or read-only disk still serves hits.
    writes: Breaker,
}

enum Found<T> {
    Sound(T),
    Nothing,
    Damaged(Damage),
}

enum Damage {
    Entry,
    /// This block of a large file, whose others may be sound.
    Block(u64),
}

impl Disk {
    /// Returns at once; what the directory holds is counted in the background.
    pub fn open(cache_dir: &Path, limits: Limits, eviction: Eviction) -> anyhow::Result<Arc<Self>> {
        let directory = match Directory::open(cache_dir) {
            Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                log::warn!("{}: {error}; going on without it until there is room", directory::unusable(cache_dir));
                None
            }
            opened => Some(opened.with_context(|| directory::unusable(cache_dir))?),
        };
        if let Some(directory) = &directory
            && Filesystem::of(&directory.root)? != Filesystem::Local
        {
            log::warn!(
                "the cache directory {} is on a network or FUSE filesystem, which is slow; put --cache-dir on a local disk",
                cache_dir.display()
            );
        }
        let disk = Arc::new(Self {
            cache_dir: cache_dir.to_owned(),
            space: Space::new(limits, eviction, directory.as_ref()),
            directory: RwLock::new(directory.map(Arc::new)),
            has_written: AtomicBool::new(false),
            reads: Breaker::default(),
            writes: Breaker::default(),
        });
        janitor::start(&disk)?;
        Ok(disk)
    }

    fn directory(&self) -> Option<Arc<Directory>> {
        self.directory.read().clone()
    }

    /// For the calls that tell nothing of the disk's health, and so must not use up the breaker's probe.
    fn working_directory(&self) -> Option<Arc<Directory>> {
        self.directory().filter(|_| !self.reads.is_tripped())
    }

    pub fn get(&self, address: &Address, path: &Path) -> Option<Block> {
        let mut span = Span::on(Op::DiskGet, path);
        match self.find(address)? {
            Found::Sound(block) => {
                Tier::Disk.count_hit(block.data().len());
                span.describe(|args| args.size = Some(block.data().len() as u64));
                return Some(block);
            }
            Found::Nothing => Tier::Disk.count_miss(),
            Found::Damaged(damage) => {
                log::warn!("the disk cache held a damaged entry for {}; fetching it again", path.display());
                self.discard(address.key, damage);
            }
        }
        None
    }

    fn discard(&self, key: Key, damage: Damage) {
        Tier::Disk.count_error();
        let mark = |index| self.directory().is_some_and(|directory| large::mark_damaged(&directory, key, index));
        if !matches!(damage, Damage::Block(index) if mark(index)) {
            self.remove(key);
        }
        self.space.doubt();
    }

    /// Reads a block for our own ends. Counts as neither a hit nor a miss.
    pub fn read_back(&self, address: &Address) -> Option<Block> {
        if let Found::Sound(block) = self.find(address)? { Some(block) } else { None }
    }

    fn find(&self, address: &Address) -> Option<Found<Block>> {
        let directory = self.directory()?;
        self.guarded(&self.reads, || match address.large_file_size() {
            Some(size) => large::read(&directory, &self.space, address, size),
            None => small::read(&directory, &self.space, address),
        })
    }

    /// Whether the block seems to be there. Counts as neither a hit nor a miss.
    pub fn has(&self, address: &Address) -> bool {
        let Some(directory) = self.working_directory() else { return false };
        match address.large_file_size() {
            Some(size) => large::has(&directory, address, size),
            None => directory.stat(address.key, Part::Small).is_ok(),
        }
    }

    /// Whether every block of the file seems to be there.
    pub fn has_whole(&self, key: Key, size: u64) -> bool {
        if size <= BLOCK_SIZE {
            self.has(&Address::in_file(key, size, 0))
        } else {
            self.working_directory().is_some_and(|directory| large::has_whole(&directory, key, size))
        }
    }

    /// The data file of a large file that is wholly cached and known to be right, for the kernel to read.
    pub fn verified_file(&self, key: Key, size: u64) -> Option<File> {
        // Not `guarded`: checking a huge file takes long on a sound disk, and if it fails the reads will too.
        match large::open_verified(&*self.working_directory()?, &self.space, key, size).ok()? {
            Found::Sound(file) => return Some(file),
            Found::Nothing => {}
            Found::Damaged(damage) => {
                log::warn!("the disk cache held a damaged entry, which is kept from passthrough until it is repaired");
                self.discard(key, damage);
            }
        }
        None
    }

    /// Whether this much could be stored without evicting anything.
    pub fn has_room(&self, bytes: u64) -> bool {
        let directory = self.working_directory().filter(|_| !self.writes.is_tripped());
        directory.is_some_and(|directory| self.space.has_room(&directory, bytes))
    }

    /// Whether the index lists the file. Other processes' recent entries may be missing from it. No I/O.
    pub fn may_have(&self, key: Key) -> bool {
        self.space.contains(key)
    }

    /// What could be stored without evicting anything. No I/O.
    pub fn free_bytes(&self) -> u64 {
        if self.reads.is_tripped() || self.writes.is_tripped() { 0 } else { self.space.free_bytes() }
    }

    /// Makes a replaced version the first to be evicted. No I/O.
    pub fn demote(&self, key: Key) {
        self.space.demote(key);
    }

    /// Records a use that a faster tier served.
    pub fn touch(&self, key: Key) {
        self.space.touch(key);
    }

    /// Stores a block, evicting for it if `admission` allows. False if it was not stored.
    pub fn put(&self, address: &Address, block: &Block, admission: Admission, path: &Path) -> bool {
        let mut span = Span::on(Op::DiskPut, path);
        let write = |directory: &Directory| match address.large_file_size() {
            Some(size) => large::write(directory, &self.space, address, size, block, admission),
            None => small::write(directory, &self.space, address, block, admission),
        };
        self.has_written.store(true, Relaxed);
        let stored = self.guarded(&self.writes, || match self.directory().map(|directory| write(&directory)) {
            Some(result) if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) => result,
            _ => write(&*self.repaired_directory()?),
        });
        if stored == Some(true) {
            Tier::Disk.count_written(block.data().len());
            span.describe(|args| args.size = Some(block.data().len() as u64));
        } else {
            Tier::Disk.count_dropped();
        }
        stored == Some(true)
    }

    pub fn remove(&self, key: Key) {
        if let Some(directory) = self.directory() {
            self.space.evict(&directory, key);
        }
    }

    /// Tells other processes that this one is fetching the block, unless one of them is.
    pub fn try_claim(&self, address: &Address) -> Result<Option<Claim>, Contended> {
        self.working_directory().map(|directory| directory.locks.try_claim(address)).transpose()
    }

    /// Waits for the process that is fetching the block, but not for one that is stopped or stuck.
    pub fn claim(&self, address: &Address, path: &Path) -> Option<Claim> {
        let _span = Span::on(Op::DiskGetLock, path);
        self.directory()?.locks.claim(address)
    }

    /// The directory, made anew if parts of it have been deleted.
    fn repaired_directory(&self) -> std::io::Result<Arc<Directory>> {
        let current = self.directory();
        if let Some(intact) = current.as_ref().filter(|current| current.is_intact(&self.cache_dir)) {
            return Ok(intact.clone());
        }
        let fresh = Arc::new(Directory::open(&self.cache_dir)?);
        let mut directory = self.directory.write();
        if directory.as_ref().map(Arc::as_ptr) == current.as_ref().map(Arc::as_ptr) {
            *directory = None;
            self.space.distrust();
        }
        Ok(directory.get_or_insert(fresh).clone())
    }

    fn guarded<T>(&self, breaker: &Breaker, call: impl FnOnce() -> std::io::Result<T>) -> Option<T> {
        if breaker.verdict() == Verdict::Bypass {
            return None;
        }
        let began = Instant::now();
        let result = call();
        if let Err(error) = &result {
            Tier::Disk.count_error();
            log::warn!("the disk cache in {} failed: {error}; going on without it meanwhile", self.cache_dir.display());
        }
        if result.is_err() || began.elapsed() > STALLED {
            breaker.failed();
        } else if breaker.succeeded() {
            log::info!("the disk cache works again");
        }
        result.ok()
    }
}
