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

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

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
    /// Replaced when someone deletes the directory under us.
    directory: RwLock<Arc<Directory>>,
    space: Space,
    reads: Breaker,
    /// Apart from `reads`, since a full or read-only disk still serves hits.
    writes: Breaker,
}

enum Found {
    Block(Block),
    Nothing,
    Damaged,
}

impl Disk {
    /// Returns at once; what the directory holds is counted in the background.
    pub fn open(cache_dir: &Path, limits: Limits, eviction: Eviction) -> anyhow::Result<Arc<Self>> {
        let directory = Directory::open(cache_dir)?;
        if Filesystem::of(&directory.root)? != Filesystem::Local {
            log::warn!(
                "the cache directory {} is on a network or FUSE filesystem, which is slow; put --cache-dir on a local disk",
                cache_dir.display()
            );
        }
        let disk = Arc::new(Self {
            cache_dir: cache_dir.to_owned(),
            space: Space::new(limits, eviction, &directory),
            directory: RwLock::new(Arc::new(directory)),
            reads: Breaker::default(),
            writes: Breaker::default(),
        });
        janitor::start(&disk)?;
        Ok(disk)
    }

    fn directory(&self) -> Arc<Directory> {
        self.directory.read().clone()
    }

    pub fn get(&self, address: &Address, path: &Path) -> Option<Block> {
        let mut span = Span::on(Op::DiskGet, path);
        match self.find(address)? {
            Found::Block(block) => {
                Tier::Disk.count_hit(block.data().len());
                span.describe(|args| args.size = Some(block.data().len() as u64));
                return Some(block);
            }
            Found::Nothing => Tier::Disk.count_miss(),
            Found::Damaged => {
                Tier::Disk.count_error();
                log::warn!("the disk cache held a damaged entry for {}; fetching it again", path.display());
                self.remove(address.key);
                self.space.doubt();
            }
        }
        None
    }

    /// Reads a block for our own ends. Counts as neither a hit nor a miss.
    pub fn read_back(&self, address: &Address) -> Option<Block> {
        if let Found::Block(block) = self.find(address)? { Some(block) } else { None }
    }

    fn find(&self, address: &Address) -> Option<Found> {
        let directory = self.directory();
        self.guarded(&self.reads, || match address.large_file_size() {
            Some(size) => large::read(&directory, &self.space, address, size),
            None => small::read(&directory, &self.space, address),
        })
    }

    /// Whether the block seems to be there. Counts as neither a hit nor a miss.
    pub fn has(&self, address: &Address) -> bool {
        let directory = self.directory();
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
            large::has_whole(&self.directory(), key, size)
        }
    }

    /// The data file of a large file that is wholly cached and known to be right, for the kernel to read.
    pub fn verified_file(&self, key: Key, size: u64) -> Option<File> {
        let directory = self.directory();
        self.guarded(&self.reads, || large::open_verified(&directory, &self.space, key, size))?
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
        let stored = self.guarded(&self.writes, || match write(&self.directory()) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => write(&*self.repaired_directory()?),
            result => result,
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
        self.space.evict(&self.directory(), key);
    }

    /// Tells other processes that this one is fetching the block, unless one of them is.
    pub fn try_claim(&self, address: &Address) -> Result<Claim, Contended> {
        self.directory().locks.try_claim(address)
    }

    /// Waits for the process that is fetching the block, but not for one that is stopped or stuck.
    pub fn claim(&self, address: &Address, path: &Path) -> Option<Claim> {
        let _span = Span::on(Op::DiskGetLock, path);
        self.directory().locks.claim(address)
    }

    /// The directory, made anew if parts of it have been deleted.
    fn repaired_directory(&self) -> std::io::Result<Arc<Directory>> {
        let current = self.directory();
        if current.is_intact(&self.cache_dir) {
            return Ok(current);
        }
        let fresh = Directory::open(&self.cache_dir).map_err(|error| std::io::Error::other(format!("{error:#}")))?;
        let mut directory = self.directory.write();
        if Arc::ptr_eq(&directory, &current) {
            *directory = Arc::new(fresh);
            self.space.distrust();
        }
        Ok(directory.clone())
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
