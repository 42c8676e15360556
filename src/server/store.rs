//! The server's files: one for each key, renamed into place when whole, and evicted to make room.
//!
//! ```text
//! server-v1/lock                     held while a server runs
//! server-v1/incoming/                uploads; emptied at the start
//! server-v1/<first digit>/<key>      entries
//! ```
//! Their index and their limits are those of a mount's cache: [`Space`]. Calls here may block unless they say otherwise.
//! A GET goes straight to the file, so it never waits for the index.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::bail;
use bytes::Bytes;
use parking_lot::Mutex;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, Stat, fstat, openat2};
use rustix::io::ReadWriteFlags;
use tempfile::NamedTempFile;

use super::entry::{self, CHUNK_SIZE, Key, Reader, Writer};
use super::metrics;
use crate::cache::disk::space::{self, NoRoom, Settings, Space, Written};
use crate::cache::disk::volume::{self, MinFree, create_private_directory};
use crate::cache::policy::Eviction;
use crate::cache::store::Admission;
use crate::clock::wall_ns;
use crate::stats::Tier;

const SHARDS: usize = 16;
/// What an empty store's directories and index take does not count, so that a body as large as the cap nearly fits.
const EXEMPT_BYTES: u64 = 192 << 10;

#[derive(Clone, Copy)]
pub struct Limits {
    pub capacity: Option<u64>,
    pub min_free: MinFree,
    pub eviction: Eviction,
}

pub struct Store {
    root: PathBuf,
    pub space: Space,
    /// Held while an entry is replaced, so that it is not removed for the damage of the one before.
    shards: [Mutex<()>; SHARDS],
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
        match fs::remove_dir_all(root.join("incoming")) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed?,
        }
        create_private_directory(&root.join("incoming"))?;
        let mut settings =
            Settings::new(space::Limits { size: limits.capacity, min_free: limits.min_free }, limits.eviction);
        settings.exempt_bytes = EXEMPT_BYTES;
        settings.on_eviction = metrics::count_eviction;
        Ok(Self { space: Space::new(&root, settings), root, shards: Default::default(), _lock: lock })
    }

    /// Never blocks.
    pub fn entries(&self) -> u64 {
        self.space.entries()
    }

    /// The whole body under `key`, if it is one chunk and the kernel has it in memory. This never
    /// blocks, and so needs no other thread. `None` leaves the question to [`Store::get`].
    pub fn get_without_waiting(&self, key: Key) -> Option<Bytes> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let file = File::from(openat2(CWD, self.path(key), flags, Mode::empty(), ResolveFlags::CACHED).ok()?);
        let size = fstat(&file).ok()?.st_size as u64;
        if size > entry::file_size(CHUNK_SIZE as u64) {
            return None;
        }
        let mut reader = Reader::open(key, file, size, ReadWriteFlags::NOWAIT).ok()?;
        let body = reader.next_chunk(ReadWriteFlags::NOWAIT).ok()?;
        self.space.note_hit(key.into(), true, None);
        Some(body)
    }

    /// The body under `key` and its first chunk. A damaged entry is removed, and is a miss.
    pub fn get(self: &Arc<Self>, key: Key) -> io::Result<Option<(Download, Bytes)>> {
        let file = match File::open(self.path(key)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let stat = fstat(&file)?;
        self.space.note_hit(key.into(), true, None);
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
            self.space.note_removed(key.into());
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
    is_replacement: bool,
}

impl Upload {
    /// Does no I/O yet.
    pub fn new(store: Arc<Store>, key: Key) -> Self {
        Self {
            store,
            key,
            began_ns: wall_ns(),
            writer: Writer::new(key),
            file: None,
            reserved: 0,
            is_replacement: false,
        }
    }

    /// Adds a full chunk, which is not the last.
    pub fn append(&mut self, chunk: Vec<u8>) -> io::Result<()> {
        self.file = Some(self.write(chunk)?);
        Ok(())
    }

    pub fn commit(mut self, last_chunk: Vec<u8>) -> io::Result<()> {
        let file = self.write(last_chunk)?;
        self.writer.finish(file.as_file())?;
        let mut temporary = file.into_temp_path();
        let store = &self.store;
        let _shard = store.shards[self.key.shard()].lock();
        in_directory(&store.shard_directory(self.key.shard()), || fs::rename(&temporary, store.path(self.key)))?;
        temporary.disable_cleanup(true);
        store.space.note_written(Written {
            key: self.key.into(),
            reserved_bytes: std::mem::take(&mut self.reserved),
            added_bytes: entry::file_size(self.writer.length()),
            is_new: !self.is_replacement,
            is_wanted: true,
            source: None,
        });
        Ok(())
    }

    fn write(&mut self, chunk: Vec<u8>) -> io::Result<NamedTempFile> {
        if self.file.is_none() {
            self.is_replacement = self.store.path(self.key).exists();
        }
        // Room is taken as bytes arrive, so that a client which only announces a large body evicts nothing.
        self.reserve(volume::cost(entry::file_size(self.writer.length() + chunk.len() as u64)))?;
        self.write_reserved(chunk).inspect_err(|error| self.store.space.note_write_error(error))
    }

    fn reserve(&mut self, total: u64) -> io::Result<()> {
        // A replacement always gets in: refusing it would keep a body that its client knows is wrong.
        let admission = if self.is_replacement { Admission::ALWAYS } else { Admission::Policy { pass: self.began_ns } };
        match self.store.space.reserve(self.key.into(), total - self.reserved, admission) {
            Ok(()) => self.reserved = total,
            Err(NoRoom::Failed(error)) => return Err(error),
            Err(refusal) => return Err(io::Error::new(ErrorKind::StorageFull, refusal)),
        }
        Ok(())
    }

    fn write_reserved(&mut self, chunk: Vec<u8>) -> io::Result<NamedTempFile> {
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
        self.store.space.release(self.reserved);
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
