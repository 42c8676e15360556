//! The names that directories had when they were read.
//!
//! An offset is an index into the snapshot that its handle took when it began, so no entry is lost or doubled. That
//! snapshot outlasts the process.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;

use super::saved::{SavedRecord, SavedState};
use crate::clock;
use crate::fs::{HandleId, NodeId, Result, table};
use crate::source::{Kind, SourceDir};

/// The most names that are kept for directories that nobody has open.
const MAX_RECENT_NAMES: usize = 200_000;

/// The most that are open in the source and not read yet. Any other is opened again to be read.
const MAX_HELD_DIRECTORIES: NonZeroUsize = NonZeroUsize::new(64).unwrap();
/// For a name's length, its kind and its inode number.
const BYTES_PER_NAME: usize = 13;

pub struct Name {
    pub name: Box<OsStr>,
    pub kind: Kind,
    pub inode: u64,
}

pub struct Snapshot {
    pub began: u64,
    pub names: Vec<Name>,
    /// How many of the names have been looked up since.
    checked: AtomicUsize,
}

/// A handle and a run of its names, each with its file type and inode number.
type Record<N> = (u64, Vec<(N, u8, u64)>);

/// A snapshot, and its copy in the table.
type Reading = (Arc<Snapshot>, Vec<SavedRecord>);

pub struct Snapshots {
    saved_state: Arc<SavedState>,
    /// Those within the TTL, and how many names they hold.
    recent: Mutex<(LruCache<NodeId, Arc<Snapshot>>, usize)>,
    being_read: Mutex<HashMap<HandleId, Reading>>,
    /// With the time at which each was opened.
    held: Mutex<LruCache<HandleId, (SourceDir, u64)>>,
}

impl Snapshot {
    pub fn new(began: u64, names: Vec<Name>) -> Arc<Self> {
        Arc::new(Self { began, names, checked: AtomicUsize::new(0) })
    }

    pub fn is_checked_up_to(&self, end: usize) -> bool {
        end <= self.checked.load(Relaxed)
    }

    pub fn note_checked(&self, batch: &std::ops::Range<usize>) {
        let extend = |checked: usize| (batch.start <= checked).then_some(checked.max(batch.end));
        // A batch past a gap proves nothing.
        let _ = self.checked.fetch_update(Relaxed, Relaxed, extend);
    }
}

impl Snapshots {
    pub fn restore(saved_state: &Arc<SavedState>) -> Self {
        let mut left = HashMap::<_, (Vec<_>, Vec<_>)>::new();
        for (saved, (handle, run), _) in saved_state.inherit::<Record<Vec<u8>>>(table::Kind::DIRECTORY_NAMES) {
            let (names, records) = left.entry(HandleId(handle)).or_default();
            for (name, kind, inode) in run {
                let kind = Kind::from_raw_mode(u32::from(kind) << 12);
                names.push(Name { name: OsStr::from_bytes(&name).into(), kind, inode });
            }
            records.push(saved);
        }
        let being_read =
            left.into_iter().map(|(handle, (names, records))| (handle, (Snapshot::new(0, names), records)));
        let recent = Mutex::new((LruCache::unbounded(), 0));
        Self {
            saved_state: saved_state.clone(),
            recent,
            being_read: Mutex::new(being_read.collect()),
            held: Mutex::new(LruCache::new(MAX_HELD_DIRECTORIES)),
        }
    }

    pub fn hold_directory(&self, handle: HandleId, directory: SourceDir, opened: u64) {
        let displaced = self.held.lock().push(handle, (directory, opened));
        drop(displaced);
    }

    pub fn take_directory(&self, handle: HandleId) -> Option<(SourceDir, u64)> {
        self.held.lock().pop(&handle)
    }

    pub fn of_handle(&self, handle: HandleId) -> Option<Arc<Snapshot>> {
        self.being_read.lock().get(&handle).map(|(snapshot, _)| snapshot.clone())
    }

    pub fn begin_reading(&self, handle: HandleId, snapshot: &Arc<Snapshot>) -> Result<()> {
        self.end_reading(handle);
        let mut rest = &snapshot.names[..];
        let mut records = Vec::new();
        while !rest.is_empty() {
            let mut bytes = 16;
            let fits = |entry: &&Name| {
                bytes += entry.name.len() + BYTES_PER_NAME;
                bytes <= table::MAX_VALUE
            };
            let run;
            (run, rest) = rest.split_at(rest.iter().take_while(fits).count().max(1));
            let run = run
                .iter()
                .map(|Name { name, kind, inode }| (name.as_bytes(), (kind.as_raw_mode() >> 12) as u8, *inode));
            let record: Record<&[u8]> = (handle.0, run.collect());
            records.push(self.saved_state.save(table::Kind::DIRECTORY_NAMES, &record, None)?);
        }
        self.being_read.lock().insert(handle, (snapshot.clone(), records));
        Ok(())
    }

    pub fn end_reading(&self, handle: HandleId) {
        let ended = self.being_read.lock().remove(&handle);
        drop((ended, self.take_directory(handle)));
    }

    pub fn recent(&self, node: NodeId) -> Option<Arc<Snapshot>> {
        self.recent.lock().0.peek(&node).cloned()
    }

    pub fn remember(&self, node: NodeId, snapshot: Arc<Snapshot>) {
        let (recent, names) = &mut *self.recent.lock();
        *names += snapshot.names.len() + 1;
        *names -= recent.put(node, snapshot).map_or(0, |replaced| replaced.names.len() + 1);
        while *names > MAX_RECENT_NAMES
            && let Some((_, oldest)) = recent.pop_lru()
        {
            *names -= oldest.names.len() + 1;
        }
    }

    /// Also closes the directories that have been held for `unread`.
    pub fn expire(&self, ttl: Duration, unread: Duration) {
        let is_old = |(_, (_, opened)): &(_, &(_, u64))| clock::since(*opened) > unread;
        let old: Vec<HandleId> = self.held.lock().iter().filter(is_old).map(|(handle, _)| *handle).collect();
        for handle in old {
            self.take_directory(handle);
        }

        let (recent, names) = &mut *self.recent.lock();
        while let Some((_, oldest)) = recent.peek_lru().filter(|(_, oldest)| clock::since(oldest.began) > ttl) {
            *names -= oldest.names.len() + 1;
            recent.pop_lru();
        }
    }
}
