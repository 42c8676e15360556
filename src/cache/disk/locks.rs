//! Locks between the processes that share a cache: bytes of an empty file for each thing locked.
//!
//! They are classic `fcntl` locks because those name their holder, so a stopped one is not waited
//! for, and the kernel frees those of a dead one. They only save work: checksums keep us right.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use parking_lot::{Mutex, MutexGuard};

use super::deadline::note_progress;
use super::health::Health;
use super::pieces;
use crate::cache::{Address, Key};
use crate::source::process_status;
use crate::stats::Op;
use crate::trace::Span;

const PATIENCE: Duration = Duration::from_secs(3);
/// How long a holder that outlasted our patience is not waited for again.
const STUCK_PERIOD: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_millis(4);
const MAX_HELD: usize = 512;

pub struct Locks {
    file: File,
    /// A process's own `fcntl` locks do not exclude its threads.
    entries: [Mutex<()>; 64],
    stuck: Mutex<Vec<(i32, Instant)>>,
    health: Arc<Health>,
    /// Bytes that could not be unlocked while the disk hung.
    postponed: Mutex<Vec<Range<u64>>>,
}

/// Held by this process until dropped.
pub struct FileLock {
    locks: Arc<Locks>,
    bytes: Range<u64>,
}

/// Another process holds it.
pub struct Contended;

pub fn lock_on(kind: i32, bytes: &Range<u64>) -> libc::flock {
    let length = bytes.end - bytes.start;
    libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: bytes.start as _,
        l_len: length as _,
        l_pid: 0,
    }
}

/// Another process that holds a lock on some of these bytes.
pub fn holder_of(file: &File, bytes: &Range<u64>) -> nix::Result<Option<i32>> {
    let mut lock = lock_on(libc::F_WRLCK, bytes);
    fcntl(file, FcntlArg::F_GETLK(&mut lock))?;
    Ok((i32::from(lock.l_type) != libc::F_UNLCK).then_some(lock.l_pid))
}

/// A killed worker counts too: it keeps its locks until its last thread has left the kernel, which may wait for our reader.
pub fn is_stopped(process: i32) -> bool {
    process_status(process as u32, "State").is_some_and(|state| state.starts_with(['T', 'Z']))
}

/// The byte that stands for a key's entry.
fn entry_byte(key: Key) -> Range<u64> {
    let start = (key.prefix() >> 3) * 2;
    start..start + 1
}

/// A byte for each piece, so that only fetches that overlap wait for each other.
fn piece_bytes(address: &Address) -> Range<u64> {
    let first = entry_byte(address.key).start + 2;
    let pieces = if address.large_file_size().is_some() { pieces::numbers(address) } else { 0..1 };
    first + pieces.start..first + pieces.end
}

impl Locks {
    pub fn new(file: File, health: Arc<Health>) -> Arc<Self> {
        let entries = [const { Mutex::new(()) }; 64];
        Arc::new(Self { file, entries, stuck: Mutex::default(), health, postponed: Mutex::default() })
    }

    pub fn try_lock_block(self: &Arc<Self>, address: &Address) -> Result<FileLock, Contended> {
        self.try_lock(piece_bytes(address))
    }

    pub fn lock_block(self: &Arc<Self>, address: &Address) -> Option<FileLock> {
        self.wait_for(piece_bytes(address))
    }

    /// Makes this thread the only writer of a large entry.
    pub fn lock_entry(self: &Arc<Self>, key: Key) -> Option<(FileLock, MutexGuard<'_, ()>)> {
        let among_threads = &self.entries[key.prefix() as usize % self.entries.len()];
        if let Some(guard) = among_threads.try_lock()
            && let Ok(lock) = self.try_lock(entry_byte(key))
        {
            return Some((lock, guard));
        }
        let _span = Span::start(Op::DiskPutLock);
        let guard = among_threads.try_lock_for(PATIENCE)?;
        Some((self.wait_for(entry_byte(key))?, guard))
    }

    pub fn release_postponed(&self) {
        let postponed = std::mem::take(&mut *self.postponed.lock());
        for bytes in postponed {
            self.unlock(bytes);
        }
    }

    fn unlock(&self, bytes: Range<u64>) {
        match self.health.enter() {
            // If it cannot be unlocked, others wait out their patience.
            Some(_in_flight) => _ = fcntl(&self.file, FcntlArg::F_SETLK(&lock_on(libc::F_UNLCK, &bytes))),
            None => self.postponed.lock().push(bytes),
        }
    }

    fn try_lock(self: &Arc<Self>, bytes: Range<u64>) -> Result<FileLock, Contended> {
        match fcntl(&self.file, FcntlArg::F_SETLK(&lock_on(libc::F_WRLCK, &bytes))) {
            Err(Errno::EAGAIN | Errno::EACCES) => Err(Contended),
            // Where locks do not work, each process goes its own way.
            _ => Ok(FileLock { locks: self.clone(), bytes }),
        }
    }

    fn wait_for(self: &Arc<Self>, bytes: Range<u64>) -> Option<FileLock> {
        let began = Instant::now();
        let mut pause = Duration::from_micros(250);
        while !self.health.is_hung() {
            if let Ok(lock) = self.try_lock(bytes.clone()) {
                return Some(lock);
            }
            note_progress();
            if let Some(holder) = holder_of(&self.file, &bytes).ok()?
                && pause == LONGEST_PAUSE
                && self.is_stuck(holder, began)
            {
                return None;
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
        None
    }

    fn is_stuck(&self, holder: i32, waiting_since: Instant) -> bool {
        let mut stuck = self.stuck.lock();
        stuck.retain(|(_, since)| since.elapsed() < STUCK_PERIOD);
        let is_known = stuck.iter().any(|(pid, _)| *pid == holder);
        let is_late = waiting_since.elapsed() > PATIENCE;
        if is_late && !is_known {
            log::warn!("process {holder} has held a lock of the disk cache for over {PATIENCE:?}; going on without it");
            stuck.push((holder, Instant::now()));
        }
        is_known || is_late || is_stopped(holder)
    }
}

impl FileLock {
    /// The kernel walks all of a file's locks for each call, so a long backlog of writes must not hold one each.
    pub fn is_worth_holding(&self) -> bool {
        Arc::strong_count(&self.locks) <= MAX_HELD
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        self.locks.unlock(self.bytes.clone());
    }
}
