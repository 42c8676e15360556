//! The server's files: one for each key, renamed into place when whole, and evicted to make room.
//!
//! ```text
//! server-v1/lock                     held while a server runs
//! server-v1/incoming/                uploads; emptied at the start
//! server-v1/<first digit>/<key>      entries; the modification time is the last use
//! ```
//! Calls here may block unless they say otherwise. A GET goes straight to the file, so it never waits
//! for the scan.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::bail;
use bytes::Bytes;
use parking_lot::Mutex;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, Stat, fstat, openat2};
use rustix::io::ReadWriteFlags;
use tempfile::NamedTempFile;

use super::entry::{self, CHUNK_SIZE, Key, Reader, Writer};
use super::ledger::{Ledger, Limits};
use super::metrics;
use crate::cache::disk::volume::{self, Headroom, MinFree, Usage, at_least_zero, create_private_directory};
use crate::clock::wall_ns;
use crate::stats::Tier;

const SHARDS: usize = 16;
const MIN_FREE_INODES: i128 = 32;

pub struct Store {
    root: PathBuf,
    min_free: MinFree,
    /// Held while a file and its line in the ledger change together. Taken before `ledger`.
    shards: [Mutex<()>; SHARDS],
    /// Never held during I/O.
    ledger: Mutex<Ledger>,
    _lock: File,
}

impl Store {
    pub fn open(cache_dir: &Path, limits: Limits) -> anyhow::Result<Self> {
        let root = cache_dir.join("server-v1");
        create_private_directory(&root)?;
        let lock = File::options().append(true).create(true).mode(0o600).open(root.join("lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another `warmfs serve` is using it; give each server its own"),
            locked => locked?,
        }
        ignore_missing(fs::remove_dir_all(root.join("incoming")))?;
        create_private_directory(&root.join("incoming"))?;
        let min_free = limits.min_free;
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
        volume::list(File::open(directory)?, |name| {
            let Some(key) = Key::from_file_name(name) else { return };
            let _shard = self.shards[key.shard()].lock();
            if let Ok(stat) = rustix::fs::lstat(directory.join(name)) {
                let used = Usage::of(&stat).last_used.min(wall_ns());
                self.ledger.lock().insert(key, volume::cost(stat.st_size as u64), used);
            }
        })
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
        let is_simple = |of: &Stat| of.st_size as u64 <= entry::file_size(CHUNK_SIZE as u64) && !needs_touch(of);
        let size = fstat(&file).ok().filter(is_simple)?.st_size as u64;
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
        let stat = fstat(&file)?;
        if needs_touch(&stat) {
            // Failing costs only the entry's place in the queue after a restart.
            let _ = file.set_modified(SystemTime::now());
        }
        self.ledger.lock().touch(key, wall_ns());
        let reader = Reader::open(key, file, stat.st_size as u64, ReadWriteFlags::empty())
            .inspect_err(|error| self.discard(key, &stat, error));
        let Ok(reader) = reader else { return Ok(None) };
        let mut download = Download { store: self.clone(), key, stat, reader };
        Ok(download.next_chunk().ok().map(|first| (download, first)))
    }

    /// Removes an entry that could not be read, unless a PUT has replaced it meanwhile.
    fn discard(&self, key: Key, opened: &Stat, cause: &io::Error) {
        let path = self.path(key);
        log::warn!("removing {}: {cause}", path.display());
        Tier::Disk.count_error();
        let _shard = self.shards[key.shard()].lock();
        if rustix::fs::stat(&path).is_ok_and(|current| current.st_ino == opened.st_ino)
            && fs::remove_file(&path).is_ok()
        {
            self.ledger.lock().remove(key);
        }
    }

    /// Sets `bytes` aside, evicting the entries that `choose` names until they fit.
    fn reserve(&self, bytes: u64, choose: impl Fn(&mut Ledger) -> Option<Key>) -> io::Result<()> {
        // Measured once, since some filesystems take seconds to report freed space.
        let disk = in_directory(&self.root, || Ok(rustix::fs::statvfs(&self.root)?))?;
        let disk = Headroom::of(&disk, self.min_free);
        let short_of_inodes = disk.all_free_files < MIN_FREE_INODES;
        let mut lacking = at_least_zero(i128::from(bytes) - disk.bytes).max(short_of_inodes.into());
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
    stat: Stat,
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
            .inspect_err(|error| self.store.discard(self.key, &self.stat, error))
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
        let cost = volume::cost(entry::file_size(self.writer.length() + chunk.len() as u64));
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
        Err(error) if error.kind() == ErrorKind::NotFound => {
            create_private_directory(directory).and_then(|()| action())
        }
        result => result,
    }
}

fn needs_touch(stat: &Stat) -> bool {
    Usage::of(stat).needs_touch(wall_ns())
}

fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
