//! Stats ahead of a program that goes through a listing in order, as `ls -l`, `du` and `find -size` do.
//!
//! Each of its calls still asks the source. Ours only fill the cache of the source's client, in parallel, and so are made
//! only where that has one. Lustre's client does the same.

use std::ffi::OsStr;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use lru::LruCache;

use super::Live;
use super::snapshots::{Name, Snapshot};
use crate::clock::{self, monotonic_ns};
use crate::fetch::scheduler::{Lane, Priority};
use crate::fs::NodeId;
use crate::sharded::Sharded;
use crate::source::{Kind, SourceDir, User};

/// So many lookups in the listing's order are no chance.
const LOOKUPS_IN_ORDER: usize = 3;
/// Enough to hide the source's latency, and little to waste on a program that stops.
const WINDOW: usize = 64;
/// A source that answers sooner costs less than the request that asks it.
const SLOW_STAT: Duration = Duration::from_micros(300);
/// How long a client that has shown no cache is taken to have none.
const NO_CACHE_MEMORY: Duration = Duration::from_secs(30);
const DIRECTORIES_PER_SHARD: NonZeroUsize = NonZeroUsize::new(8).unwrap();

pub struct StatAhead {
    listed: Sharded<LruCache<NodeId, Progress>>,
    /// When the source's client last took as long to repeat a stat as to make it, or 0.
    showed_no_cache: AtomicU64,
}

/// How far a program has come in a listing.
struct Progress {
    snapshot: Arc<Snapshot>,
    next: usize,
    lookups_in_order: usize,
    /// The names before this one have had their stat.
    begun: usize,
    used: Instant,
}

impl StatAhead {
    pub fn new() -> Self {
        Self { listed: Sharded::new(|| LruCache::new(DIRECTORIES_PER_SHARD)), showed_no_cache: AtomicU64::new(0) }
    }

    pub fn note_listing(&self, directory: NodeId, snapshot: Arc<Snapshot>) {
        let showed_no_cache = self.showed_no_cache.load(Relaxed);
        if showed_no_cache == 0 || clock::since(showed_no_cache) > NO_CACHE_MEMORY {
            let progress = Progress { snapshot, next: 0, lookups_in_order: 0, begun: 0, used: Instant::now() };
            self.listed.lock(&directory).put(directory, progress);
        }
    }

    pub fn drop_idle(&self, idle: Duration) {
        for mut listed in self.listed.each() {
            while listed.peek_lru().is_some_and(|(_, progress)| progress.used.elapsed() > idle) {
                listed.pop_lru();
            }
        }
    }

    /// The names to stat now, if any.
    fn advance(&self, directory: NodeId, name: &OsStr) -> Option<(Arc<Snapshot>, Range<usize>)> {
        let mut listed = self.listed.lock(&directory);
        let progress = listed.get_mut(&directory)?;
        let names = &progress.snapshot.names;
        // The kernel may know a directory's name already, and `ls` passes over hidden ones.
        let may_be_skipped =
            |entry: &Name| entry.kind == Kind::Directory || entry.name.as_encoded_bytes().starts_with(b".");
        let upcoming = &names[progress.next..];
        let skipped = upcoming.iter().take(WINDOW).position(|entry| &*entry.name == name || !may_be_skipped(entry))?;
        if &*upcoming[skipped].name != name {
            return None;
        }
        progress.next += skipped + 1;
        progress.lookups_in_order += 1;
        progress.used = Instant::now();

        let batch = progress.begun.max(progress.next)..names.len().min(progress.next + WINDOW);
        let is_running_low = progress.begun < progress.next + WINDOW / 2;
        if progress.lookups_in_order < LOOKUPS_IN_ORDER || !is_running_low || batch.is_empty() {
            return None;
        }
        progress.begun = batch.end;
        Some((progress.snapshot.clone(), batch))
    }
}

impl Live {
    pub(super) fn stat_ahead_of(&self, user: &User, directory: NodeId, name: &OsStr) {
        let Some((snapshot, batch)) = self.stat_ahead.advance(directory, name) else { return };
        let (live, user) = (self.shared(), user.clone());
        self.context.fetcher.scheduler.run_as(Priority::Background, Lane::Source, move || {
            let Some((last, others)) = snapshot.names[batch].split_last() else { return };
            let Ok(dir) = live.open_dir(&user, directory) else { return };
            if live.is_worth_asking_ahead(&dir, directory, &last.name) {
                let scheduler = &live.context.fetcher.scheduler;
                scheduler.map(Lane::Source, Priority::Background, others, |entry| dir.stat_child(&entry.name).is_ok());
            }
        });
    }

    /// Nothing tells whether a client caches, so this asks it for one name twice.
    fn is_worth_asking_ahead(&self, dir: &SourceDir, directory: NodeId, name: &OsStr) -> bool {
        let time_stat = || {
            let began = Instant::now();
            let _ = dir.stat_child(name);
            began.elapsed()
        };
        let first = time_stat();
        if first < SLOW_STAT {
            return false;
        }
        // A second chance, since this thread may have lost its processor.
        let is_quick = |took: Duration| took < SLOW_STAT && took < first / 4;
        let has_cache = is_quick(time_stat()) || is_quick(time_stat());
        if !has_cache {
            self.stat_ahead.showed_no_cache.store(monotonic_ns(), Relaxed);
            self.stat_ahead.listed.lock(&directory).pop(&directory);
        }
        has_cache
    }
}
