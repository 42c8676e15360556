//! The server's files: one for each key, renamed into place when whole, and evicted to make room.
//!
//! ```text
//! server-v1/lock                     held while a server runs
//! server-v1/incoming/                uploads; emptied at the start
//! server-v1/<first digit>/<key>      entries; the modification time is the last use
//! ```
//! Calls here may block unless they say otherwise. A GET goes straight to the file, so it never waits
//! for the scan.

use std::fs::{self, DirBuilder, File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::bail;
use bytes::Bytes;
use parking_lot::Mutex;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::ReadWriteFlags;
use tempfile::NamedTempFile;

use super::entry::{self, CHUNK_SIZE, Key, Reader, Writer};
use super::ledger::{self, Ledger, Limits};
use super::metrics;
use crate::clock::wall_ns;
use crate::stats::Tier;

const SHARDS: usize = 16;
const MIN_FREE_INODES: u64 = 32;
/// How exactly the order of use survives a restart.
const TOUCH_INTERVAL: Duration = Duration::from_secs(3600);

pub struct Store {
    root: PathBuf,
    min_free: u64,
    /// Held while a file and its line in the ledger change together. Taken before `ledger`.
    shards: [Mutex<()>; SHARDS],
    /// Never held during I/O.
    ledger: Mutex<Ledger>,
    _lock: File,
}

impl Store {
    pub fn open(cache_dir: &Path, limits: Limits) -> anyhow::Result<Self> {
        let root = cache_dir.join("server-v1");
        create_directory(&root)?;
        let lock = File::options().append(true).create(true).mode(0o600).open(root.join("lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another `warmfs serve` is using it; give each server its own"),
            locked => locked?,
        }
        ignore_missing(fs::remove_dir_all(root.join("incoming")))?;
        create_directory(&root.join("incoming"))?;
        let disk = rustix::fs::statvfs(&root)?;
        let min_free = limits.min_free.bytes(disk.f_blocks * disk.f_frsize);
        Ok(Self { root, min_free, shards: Default::default(), ledger: Mutex::new(Ledger::new(limits)), _lock: lock })
    }

    pub fn entries(&self) -> u64 {
        self.ledger.lock().entries()
    }

    /// Enters what an earlier run left into the ledger.
    pub fn scan(&self) {
        for shard in 0..SHARDS {
            let directory = self.shard_directory(shard);
            if let Err(error) = ignore_missing(self.scan_directory(&directory)) {
                log::warn!("cannot count the entries in {}: {error}", directory.display());
            }
        }
        self.trim();
    }

    fn scan_directory(&self, directory: &Path) -> io::Result<()> {
        for file in fs::read_dir(directory)? {
            let file = file?;
            let Some(key) = file.file_name().to_str().and_then(Key::from_file_name) else { continue };
            let _shard = self.shards[key.shard()].lock();
            if let Ok(metadata) = file.metadata() {
                let used = metadata.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
                self.ledger.lock().insert(key, ledger::cost(metadata.len()), used.min(wall_ns()));
            }
        }
        Ok(())
    }

    /// Evicts until the store is within its limits.
    pub fn trim(&self) {
        match self.reserve(0, |ledger| ledger.least_recently_used()) {
            Err(error) if error.kind() != ErrorKind::StorageFull => {
                log::warn!("cannot evict from {}: {error}", self.root.display());
            }
            _ => {}
        }
    }

    /// The whole body under `key`, if it is one chunk and the kernel has it in memory. This never
    /// blocks, and so needs no other thread. `None` leaves the question to [`Store::get`].
    pub fn get_without_waiting(&self, key: Key) -> Option<Bytes> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let file = File::from(openat2(CWD, self.path(key), flags, Mode::empty(), ResolveFlags::CACHED).ok()?);
        let is_simple = |of: &Metadata| of.len() <= entry::file_size(CHUNK_SIZE as u64) && !needs_touch(of);
        let size = file.metadata().ok().filter(is_simple)?.len();
        let mut reader = Reader::open(key, file, size, ReadWriteFlags::NOWAIT).ok()?;
        let body = reader.next_chunk(ReadWriteFlags::NOWAIT).ok()?;
        self.ledger.lock().touch(key, wall_ns());
        Some(body)
    }

    /// The body under `key` and its first chunk. A damaged entry is removed, and is a miss.
    pub fn get(self: &Arc<Self>, key: Key) -> io::Result<Option<(Download, Bytes)>> {
        let file = match File::open(self.path(key)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let metadata = file.metadata()?;
        if needs_touch(&metadata) {
            // Failing costs only the entry's place in the queue after a restart.
            let _ = file.set_modified(SystemTime::now());
        }
        self.ledger.lock().touch(key, wall_ns());
        let reader = Reader::open(key, file, metadata.len(), ReadWriteFlags::empty())
            .inspect_err(|error| self.discard(key, &metadata, error));
        let Ok(reader) = reader else { return Ok(None) };
        let mut download = Download { store: self.clone(), key, metadata, reader };
        Ok(download.next_chunk().ok().map(|first| (download, first)))
    }

    /// Removes an entry that could not be read, unless a PUT has replaced it meanwhile.
    fn discard(&self, key: Key, opened: &Metadata, cause: &io::Error) {
        let path = self.path(key);
        log::warn!("removing {}: {cause}", path.display());
        Tier::Disk.count_error();
        let _shard = self.shards[key.shard()].lock();
        if fs::metadata(&path).is_ok_and(|current| current.ino() == opened.ino()) && fs::remove_file(&path).is_ok() {
            self.ledger.lock().remove(key);
        }
    }

    /// Sets `bytes` aside, evicting the entries that `choose` names until they fit.
    fn reserve(&self, bytes: u64, choose: impl Fn(&mut Ledger) -> Option<Key>) -> io::Result<()> {
        // Measured once, since some filesystems take seconds to report freed space.
        let disk = in_directory(&self.root, || Ok(rustix::fs::statvfs(&self.root)?))?;
        let short_of_inodes = disk.f_files > 0 && disk.f_favail < MIN_FREE_INODES;
        let lacking = self.min_free.saturating_add(bytes).saturating_sub(disk.f_bavail * disk.f_frsize);
        let mut lacking = lacking.max(short_of_inodes.into());
        loop {
            let victim = {
                let mut ledger = self.ledger.lock();
                if lacking == 0 && ledger.reserve(bytes) {
                    return Ok(());
                }
                choose(&mut ledger)
            };
            let limit = if lacking > 0 { "--min-free" } else { "--disk-size" };
            let victim =
                victim.ok_or_else(|| io::Error::new(ErrorKind::StorageFull, format!("no room within {limit}")))?;
            let _shard = self.shards[victim.shard()].lock();
            let freed = self.ledger.lock().remove(victim);
            if freed > 0 {
                ignore_missing(fs::remove_file(self.path(victim)))?;
                metrics::count_eviction();
            }
            lacking = lacking.saturating_sub(freed);
        }
    }

    fn shard_directory(&self, shard: usize) -> PathBuf {
        self.root.join(format!("{shard:x}"))
    }

    fn path(&self, key: Key) -> PathBuf {
        self.shard_directory(key.shard()).join(key.file_name())
    }
}

/// A body being read. It stays whole even if its entry is replaced or evicted meanwhile.
pub struct Download {
    store: Arc<Store>,
    key: Key,
    metadata: Metadata,
    reader: Reader,
}

impl Download {
    pub fn length(&self) -> u64 {
        self.reader.length()
    }

    pub fn is_finished(&self) -> bool {
        self.reader.is_finished()
    }

    pub fn next_chunk(&mut self) -> io::Result<Bytes> {
        self.reader
            .next_chunk(ReadWriteFlags::empty())
            .inspect_err(|error| self.store.discard(self.key, &self.metadata, error))
    }
}

/// A body being written. Dropped before [`Upload::commit`], it leaves nothing.
pub struct Upload {
    store: Arc<Store>,
    key: Key,
    began_ns: u64,
    writer: Writer,
    file: Option<NamedTempFile>,
    reserved: u64,
}

impl Upload {
    /// Does no I/O yet.
    pub fn new(store: Arc<Store>, key: Key) -> Self {
        Self { store, key, began_ns: wall_ns(), writer: Writer::new(key), file: None, reserved: 0 }
    }

    /// Adds a full chunk, which is not the last.
    pub fn append(&mut self, chunk: Vec<u8>) -> io::Result<()> {
        self.file = Some(self.write(chunk)?);
        Ok(())
    }

    pub fn commit(mut self, last_chunk: Vec<u8>) -> io::Result<()> {
        let file = self.write(last_chunk)?;
        self.writer.finish(file.as_file())?;
        let (store, key, mut temporary) = (&self.store, self.key, file.into_temp_path());
        let _shard = store.shards[key.shard()].lock();
        in_directory(&store.shard_directory(key.shard()), || fs::rename(&temporary, store.path(key)))?;
        temporary.disable_cleanup(true);
        let mut ledger = store.ledger.lock();
        ledger.insert(key, self.reserved, wall_ns());
        ledger.release(std::mem::take(&mut self.reserved));
        Ok(())
    }

    /// Room is taken as bytes arrive, so that a client which only announces a large body evicts nothing.
    fn write(&mut self, chunk: Vec<u8>) -> io::Result<NamedTempFile> {
        let cost = ledger::cost(entry::file_size(self.writer.length() + chunk.len() as u64));
        self.store.reserve(cost - self.reserved, |ledger| ledger.victim_for(self.key, self.began_ns))?;
        self.reserved = cost;
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                let incoming = self.store.root.join("incoming");
                in_directory(&incoming, || NamedTempFile::new_in(&incoming))?
            }
        };
        self.writer.append(file.as_file(), chunk)?;
        Ok(file)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if self.reserved > 0 {
            self.store.ledger.lock().release(self.reserved);
        }
    }
}

/// Runs `action`, creating `directory` if it needs it: the cache may be deleted at any time.
fn in_directory<T>(directory: &Path, action: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match action() {
        Err(error) if error.kind() == ErrorKind::NotFound => create_directory(directory).and_then(|()| action()),
        result => result,
    }
}

fn needs_touch(metadata: &Metadata) -> bool {
    metadata.modified().is_ok_and(|used| used.elapsed().is_ok_and(|age| age > TOUCH_INTERVAL))
}

fn create_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
