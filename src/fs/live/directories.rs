//! Reading directories, always with attributes, so that a walk costs no request per file.
//!
//! An offset is an index into a list of names that does not change: an immutable mount's listing, or
//! the snapshot that a live handle took when it began. So no entry is lost or doubled.

use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;

use super::{Caller, DirEntry, Entry, Fs, HandleId, NodeId, Result};
use crate::cache::listing::Listing;
use crate::clock::{self, monotonic_ns};
use crate::source::{Errno, Kind, User};
use crate::workers::map_blocking;

/// `.` and `..` come first.
const DOTS: u64 = 2;
/// The most names that are kept for directories that nobody has open.
const MAX_KEPT_NAMES: usize = 200_000;

/// The names of a directory at one time.
pub struct Snapshot {
    began: u64,
    names: Vec<(Box<OsStr>, Kind)>,
    /// How many of the names have been looked up since.
    checked: AtomicUsize,
}

/// Snapshots that are within the TTL, and how many names they hold.
pub struct Snapshots(Mutex<(LruCache<NodeId, Arc<Snapshot>>, usize)>);

impl Default for Snapshots {
    fn default() -> Self {
        Self(Mutex::new((LruCache::unbounded(), 0)))
    }
}

impl Snapshots {
    fn put(&self, node: NodeId, snapshot: Arc<Snapshot>) {
        let (kept, names) = &mut *self.0.lock();
        *names += snapshot.names.len() + 1;
        *names -= kept.put(node, snapshot).map_or(0, |replaced| replaced.names.len() + 1);
        while *names > MAX_KEPT_NAMES
            && let Some((_, oldest)) = kept.pop_lru()
        {
            *names -= oldest.names.len() + 1;
        }
    }

    pub fn expire(&self, ttl: Duration) {
        let (kept, names) = &mut *self.0.lock();
        while let Some((_, oldest)) = kept.peek_lru().filter(|(_, oldest)| clock::since(oldest.began) > ttl) {
            *names -= oldest.names.len() + 1;
            kept.pop_lru();
        }
    }
}

/// Counts down the bytes of the kernel's buffer.
struct Room(usize);

impl Room {
    fn take(&mut self, name: &OsStr) -> bool {
        const HEADER: usize = 152;
        self.0.checked_sub((HEADER + name.len()).next_multiple_of(8)).map(|left| self.0 = left).is_some()
    }
}

impl Fs {
    pub fn try_open_directory(&self, node: NodeId) -> Option<HandleId> {
        self.kept_snapshot(node).map(|_| self.handles.directories.insert(Mutex::default()))
    }

    /// If another directory has the name by now, this is the last moment at which the kernel would look it up anew.
    pub fn open_directory(&self, caller: Caller, node: NodeId) -> Result<HandleId> {
        let user = self.user(caller);
        match self.by_path(node, |path| Ok(((), self.source.stat_like_open(&user, path)?))) {
            Err(Errno::STALE) if !self.is_removed(node) => Err(Errno::STALE),
            // Whatever else is wrong shows when it is read.
            _ => Ok(self.handles.directories.insert(Mutex::default())),
        }
    }

    pub fn release_directory(&self, handle: HandleId) {
        self.handles.directories.remove(handle);
    }

    /// The entries from `offset` on that fit in `bytes`.
    pub fn try_read_directory(&self, caller: Caller, node: NodeId, offset: u64, bytes: usize) -> Option<Vec<DirEntry>> {
        let path = self.config.immutable.then(|| self.nodes.lock().path(node).ok())??;
        if offset == 0 {
            self.walk_ahead(caller, node, &path);
        }
        Some(self.read_listing(node, &path, &*self.listings.loaded(&path)?, offset, Room(bytes)))
    }

    pub fn read_directory(
        &self,
        caller: Caller,
        node: NodeId,
        handle: HandleId,
        offset: u64,
        bytes: usize,
    ) -> Result<Vec<DirEntry>> {
        let user = self.user(caller);
        if self.config.immutable {
            let path = self.nodes.lock().path(node)?;
            return Ok(self.read_listing(node, &path, &*self.listings.load(&user, &path)?, offset, Room(bytes)));
        }
        let handle = self.handles.directories.get(handle)?;
        let begun = handle.lock().clone().filter(|_| offset > 0);
        let snapshot = begun.map_or_else(|| self.snapshot(&user, node), Ok)?;
        *handle.lock() = Some(snapshot.clone());

        let mut room = Room(bytes);
        let mut entries = self.dots(node, offset, &mut room);
        let mut next = offset.saturating_sub(DOTS) as usize;
        // An empty answer ends the listing, so names that have vanished must not make one.
        loop {
            let rest = snapshot.names.get(next..).unwrap_or_default();
            let count = rest.iter().take_while(|(name, _)| room.take(name)).count();
            entries.extend(self.look_up_batch(&user, node, &snapshot, next..next + count)?);
            next += count;
            if count == 0 || !entries.is_empty() {
                return Ok(entries);
            }
            room = Room(bytes);
        }
    }

    fn dots(&self, node: NodeId, offset: u64, room: &mut Room) -> Vec<DirEntry> {
        let parent = self.nodes.lock().links(node).next().map_or(node, |link| link.parent);
        let dots = [(1, ".", node), (2, "..", parent)].into_iter();
        dots.filter(|(next_offset, name, _)| *next_offset > offset && room.take(name.as_ref()))
            .map(|(next_offset, name, node)| DirEntry {
                name: name.into(),
                kind: Kind::Directory,
                next_offset,
                dot: Some(node),
                entry: None,
            })
            .collect()
    }

    fn read_listing(
        &self,
        node: NodeId,
        path: &std::path::Path,
        listing: &Listing,
        offset: u64,
        mut room: Room,
    ) -> Vec<DirEntry> {
        let mut entries = self.dots(node, offset, &mut room);
        let first = offset.saturating_sub(DOTS);
        let fitting = listing.entries_from(first as usize).take_while(|listed| room.take(listed.name()));
        entries.extend(fitting.zip(first..).map(|(listed, index)| {
            named(listed.name(), listed.attrs.kind(), index, self.enter_listed(node, path, &listed))
        }));
        entries
    }

    fn kept_snapshot(&self, node: NodeId) -> Option<Arc<Snapshot>> {
        let changed = self.nodes.lock().get(node).ok()?.changed;
        let kept = self.snapshots.0.lock().0.peek(&node).cloned();
        kept.filter(|kept| kept.began > changed && !self.ttl_since(kept.began).is_zero())
    }

    fn snapshot(&self, user: &User, node: NodeId) -> Result<Arc<Snapshot>> {
        if let Some(kept) = self.kept_snapshot(node) {
            return Ok(kept);
        }
        let (began, mut names) = (monotonic_ns(), Vec::new());
        self.open_dir(user, node)?.list(|name, kind| names.push((name.into(), kind)))?;
        let snapshot = Arc::new(Snapshot { began, names, checked: AtomicUsize::new(0) });
        self.snapshots.put(node, snapshot.clone());
        Ok(snapshot)
    }

    fn look_up_batch(
        &self,
        user: &User,
        parent: NodeId,
        snapshot: &Snapshot,
        batch: std::ops::Range<usize>,
    ) -> Result<Vec<DirEntry>> {
        let Some(names) = snapshot.names.get(batch.clone()).filter(|names| !names.is_empty()) else {
            return Ok(Vec::new());
        };
        let known =
            (batch.end <= snapshot.checked.load(Relaxed)).then(|| self.known_entries(parent, names, snapshot.began));
        let results = match known.flatten() {
            Some(entries) => entries.into_iter().map(Ok).collect(),
            None => match self.look_up_all(user, parent, names) {
                // The directory has gone since it was read. Its names stand for this listing, but for no later one.
                Err(Errno::STALE) => {
                    self.nodes.lock().expire(parent);
                    vec![Err(Errno::STALE); names.len()]
                }
                results => results?,
            },
        };
        let _ = snapshot
            .checked
            .fetch_update(Relaxed, Relaxed, |checked| (batch.start <= checked).then_some(checked.max(batch.end)));
        let entries =
            names.iter().zip(results).zip(batch).filter(|((_, result), _)| !matches!(result, Err(Errno::NOENT)));
        Ok(entries.map(|(((name, kind), result), index)| named(name, *kind, index as u64, result.ok())).collect())
    }

    /// The entries for all of `names`, if none needs the source.
    fn known_entries(&self, parent: NodeId, names: &[(Box<OsStr>, Kind)], began: u64) -> Option<Vec<Entry>> {
        let ttl = Some(self.ttl_since(began)).filter(|ttl| !ttl.is_zero())?;
        let mut nodes = self.nodes.lock();
        let stats: Vec<_> =
            names.iter().map(|(name, _)| self.fresh(&nodes, nodes.child(parent, name)?)).collect::<Option<_>>()?;
        stats.iter().for_each(|stat| nodes.retain(stat.node));
        Some(stats.into_iter().map(|stat| Entry { stat: Some(stat), ttl }).collect())
    }

    fn look_up_all(&self, user: &User, parent: NodeId, names: &[(Box<OsStr>, Kind)]) -> Result<Vec<Result<Entry>>> {
        let (began, dir) = (monotonic_ns(), self.open_dir(user, parent)?);
        let found = map_blocking(names, |(name, _)| dir.stat_child(name));
        Ok(names.iter().zip(found).map(|((name, _), attrs)| Ok(self.enter(parent, name, &attrs?, began))).collect())
    }
}

fn named(name: &OsStr, kind: Kind, index: u64, entry: Option<Entry>) -> DirEntry {
    DirEntry { name: name.to_owned(), kind, next_offset: index + DOTS + 1, dot: None, entry }
}
