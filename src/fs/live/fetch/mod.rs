//! The way of a read: look the block up, lock it, fetch it.
//!
//! A lookup in memory or on disk runs on the calling thread. Anything that may wait for the network,
//! the source or another process moves to a pool of its own, so that a stalled one never holds up a
//! hit. Readers who wait for a block hold no thread: they leave a callback with its flight.

mod fill;
mod flights;
mod job;
mod memory;
mod patience;
mod streams;
mod uploads;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

pub use crate::fetch::Served;

pub use fill::{Filling, Remote};
use flights::{Flights, Waiter};
use job::Job;
use streams::Streams;
use uploads::Uploads;

use crate::cache::disk::Admission;
use crate::cache::{Address, BLOCK_SIZE, Block, Key, Stores};
use crate::source::{self, Errno, Source, SourceFile, Version};
use crate::stats::Tier;
use crate::workers::Pool;
use memory::{Memory, Purpose};

/// Files are fetched on a guess only while fewer blocks than this are on their way, so no reader queues behind them.
const MAX_FLIGHTS_BESIDE_GUESSES: usize = 64;

/// One settled version of a file, and the way to its bytes in the source.
pub struct CachedFile {
    pub key: Key,
    pub version: Version,
    pub path: Arc<Path>,
    /// Whether the mode bits let others read it.
    pub is_public: bool,
    pub open: Box<dyn Fn() -> source::Result<Arc<SourceFile>> + Send + Sync>,
}

impl CachedFile {
    pub fn blocks(&self) -> u64 {
        self.version.size.div_ceil(BLOCK_SIZE)
    }

    fn address(&self, index: u64) -> Address {
        Address::in_file(self.key, self.version.size, index)
    }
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

type Loaded = Result<(Block, Tier), FetchError>;
type ReadDone = Box<dyn FnOnce(Result<Served, FetchError>) + Send>;

pub struct Fetcher {
    source: Arc<Source>,
    memory: Arc<Memory>,
    pub stores: Stores,
    /// Larger files bypass `stores`.
    max_file_size: u64,
    flights: Flights,
    streams: Streams,
    uploads: Uploads,
    pub source_readers: Pool,
    disk_readers: Pool,
    disk_writers: Pool,
    /// For jobs that wait for another process, or for memory.
    waiting_room: Pool,
    /// When a reader last had to go past the disk, and when a wait for memory last ran out.
    last_miss_ns: AtomicU64,
    last_starved_ns: AtomicU64,
}

impl Fetcher {
    pub fn new(source: Arc<Source>, memory_size: u64, stores: Stores, max_file_size: Option<u64>) -> Arc<Self> {
        let memory = Memory::new(memory_size);
        Arc::new(Self {
            source,
            streams: Streams::new(memory.staging_capacity() as u64),
            uploads: Uploads::new(memory.clone(), stores.clone()),
            memory,
            stores,
            max_file_size: max_file_size.unwrap_or(u64::MAX),
            flights: Flights::default(),
            source_readers: Pool::new("source read", 128),
            disk_readers: Pool::new("disk read", 4),
            disk_writers: Pool::new("disk write", 4),
            waiting_room: Pool::new("fetch wait", 128),
            last_miss_ns: AtomicU64::new(0),
            last_starved_ns: AtomicU64::new(0),
        })
    }

    fn stores_for(&self, file_size: u64) -> &Stores {
        const NONE: &Stores = &Stores { disk: None, http: None };
        if file_size > self.max_file_size { NONE } else { &self.stores }
    }

    /// Whether this machine can serve every byte of the file.
    pub fn has_whole(&self, key: Key, size: u64) -> bool {
        (0..size.div_ceil(BLOCK_SIZE)).all(|index| self.memory.contains(&Address::in_file(key, size, index)))
            || self.stores_for(size).disk.as_ref().is_some_and(|disk| disk.has_whole(key, size))
    }

    /// The cache's own copy of a file that it holds whole. May read all of it to check it.
    pub fn verified_file(&self, key: Key, size: u64) -> Option<std::fs::File> {
        self.stores_for(size).disk.as_ref()?.verified_file(key, size)
    }

    /// Calls `done` with the bytes: before returning on a hit, and otherwise from another thread.
    pub fn read(self: &Arc<Self>, file: Arc<CachedFile>, offset: u64, length: u64, done: ReadDone) {
        let end = offset.saturating_add(length).min(file.version.size);
        let plan = self.streams.note_read(&file, offset, end);
        let served = Served { parts: Vec::with_capacity(2), tier: Tier::Memory };
        let admission = Admission::Policy { pass: plan.pass };
        // Begun first: another thread could read one of these blocks whole meanwhile, and we would fetch it again.
        let ahead: Vec<Job> = plan.read_ahead.filter_map(|index| self.begin_ahead(&file, index, admission)).collect();
        self.gather(file, offset..end, plan.pass, served, done);
        ahead.into_iter().for_each(|job| self.disk_readers.run(move || job.run()));
    }

    fn gather(
        self: &Arc<Self>,
        file: Arc<CachedFile>,
        range: std::ops::Range<u64>,
        pass: u64,
        mut served: Served,
        done: ReadDone,
    ) {
        if range.is_empty() {
            return done(Ok(served));
        }
        let address = file.address(range.start / BLOCK_SIZE);
        let end = range.end.min(address.offset() + BLOCK_SIZE);
        let within = (range.start - address.offset()) as usize..(end - address.offset()) as usize;
        let (fetcher, same_file, bytes) = (self.clone(), file.clone(), within.len());
        let then = move |loaded: Loaded| match loaded {
            Ok((block, tier)) => {
                served.parts.push(block.data().slice(within));
                served.tier = served.tier.max(tier);
                fetcher.gather(same_file, end..range.end, pass, served, done);
            }
            Err(error) => done(Err(error)),
        };
        self.load(address, Waiter::new(file, pass, bytes, Box::new(then)));
    }

    fn load(self: &Arc<Self>, address: Address, waiter: Waiter) {
        // Lookup.
        if let Some((block, tier)) = self.memory.get(&address, waiter.bytes) {
            if tier == Tier::Memory
                && let Some(disk) = &self.stores.disk
            {
                disk.touch(address.key);
            }
            return waiter.answer(Ok((block, tier)));
        }
        // Lock. The disk is read under it too, so that a herd reads it once.
        let (file, pass) = (waiter.file.clone(), waiter.pass);
        if self.flights.join(address, waiter, &self.memory) {
            // Fetch.
            Job::new(self.clone(), file, address, Admission::Policy { pass }, None).run();
        }
    }

    pub fn has_time_for_guesses(&self) -> bool {
        self.stores.disk.is_some() && self.flights.count() < MAX_FLIGHTS_BESIDE_GUESSES
    }

    /// Fetches files of one block that nobody has asked for yet: those that the disk lacks and has free
    /// room for, and whose size `allows` agrees to.
    pub fn guess(self: &Arc<Self>, files: Vec<CachedFile>, allows: impl Fn(u64) -> bool + Send + 'static) {
        let fetcher = self.clone();
        self.disk_readers.run(move || {
            for file in files.into_iter().map(Arc::new) {
                let size = file.version.size;
                let Some(disk) = &fetcher.stores_for(size).disk else { continue };
                // The blocks on their way have not reserved their room yet.
                if fetcher.has_time_for_guesses()
                    && !fetcher.has_whole(file.key, size)
                    && disk.has_room(size * MAX_FLIGHTS_BESIDE_GUESSES as u64)
                    && allows(size)
                    && let Some(job) = fetcher.begin_ahead(&file, 0, Admission::Displace { before: 0 })
                {
                    job.run();
                }
            }
        });
    }

    fn begin_ahead(self: &Arc<Self>, file: &Arc<CachedFile>, index: u64, admission: Admission) -> Option<Job> {
        let address = Some(file.address(index)).filter(|address| !self.memory.contains(address))?;
        let reservation = self.memory.reserve(Purpose::Fill, address.length(), None)?;
        self.flights.begin(address).then(|| Job::new(self.clone(), file.clone(), address, admission, Some(reservation)))
    }

    /// Waits for the blocks that are on their way to the disk and the remote. False if time ran out.
    pub fn drain(&self, deadline: Instant) -> bool {
        self.flights.wait_until_stored(deadline) && self.uploads.drain(deadline)
    }

    /// Reads a block from the source, and returns it only if the file still has its version afterwards.
    fn read_source(&self, file: &CachedFile, address: &Address) -> Result<(Block, Arc<SourceFile>), FetchError> {
        let opened = (file.open)()?;
        let data = opened.read(address.offset(), address.length());
        // An NFS client that has not heard of a truncation pads the file with zeros.
        let may_be_padded = self.source.is_network() && data.as_ref().is_ok_and(|data| data.ends_with(&[0]));
        let found = if may_be_padded { opened.stat_uncached() } else { opened.stat_version() }?;
        let is_unchanged = self.source.version(&found) == file.version;
        match data {
            Ok(data) if is_unchanged && data.len() == address.length() => {
                Ok((Block::from_source(address, data), opened))
            }
            Err(errno) if is_unchanged => Err(errno.into()),
            _ => Err(FetchError::Changed),
        }
    }

    /// The stricter check before a block outlives this mount. The source's client may have answered
    /// the first one from its attribute cache, while the bytes came from the server.
    fn is_confirmed(&self, file: &CachedFile, opened: &SourceFile) -> bool {
        opened.stat_uncached().is_ok_and(|attrs| self.source.version(&attrs) == file.version)
    }
}
