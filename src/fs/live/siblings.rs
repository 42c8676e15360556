//! Read-ahead across the small files of a directory, on an immutable mount.
//!
//! A first epoch waits for each file in turn, in an order that nobody can predict. But a job that has
//! fetched most of a directory will want the rest. So from then on, each of its reads starts a few
//! others. They add no more bytes than the job has read there, and stop when it does.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::{Fs, NodeId};
use crate::cache::BLOCK_SIZE;
use crate::cache::listing::Entry;
use crate::fs::live::fetch::CachedFile;
use crate::source::{Kind, User};

/// Fewer files than this are no dataset, whatever their share of the directory.
const MIN_FETCHED: usize = 32;
/// How many entries each read looks at. About half of them have been fetched already.
const STRIDE: usize = 16;
const MAX_DIRECTORIES: NonZeroUsize = NonZeroUsize::new(65_536).unwrap();

pub struct Siblings(Mutex<LruCache<NodeId, Progress>>);

#[derive(Default)]
struct Progress {
    fetched_files: usize,
    /// The bytes that readers have fetched, less those fetched ahead of them.
    credit: u64,
    /// The first position in the listing that has not been looked at.
    next: usize,
}

impl Default for Siblings {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_DIRECTORIES)))
    }
}

impl Siblings {
    /// Returns how many files have been fetched there.
    fn note_fetch(&self, directory: NodeId, bytes: u64) -> usize {
        let mut directories = self.0.lock();
        let progress = directories.get_or_insert_mut(directory, Progress::default);
        progress.credit += bytes;
        progress.fetched_files += 1;
        progress.fetched_files
    }

    fn next_stride(&self, directory: NodeId, entries: usize) -> Option<Range<usize>> {
        let mut directories = self.0.lock();
        let progress = directories.peek_mut(&directory).filter(|progress| progress.next < entries)?;
        progress.next += STRIDE;
        Some(progress.next - STRIDE..progress.next)
    }

    fn spend(&self, directory: NodeId, bytes: u64) -> bool {
        let mut directories = self.0.lock();
        let progress = directories.peek_mut(&directory).filter(|progress| progress.credit >= bytes);
        progress.map(|progress| progress.credit -= bytes).is_some()
    }
}

impl Fs {
    /// Notes that a reader's small file came from the source. Never waits for it.
    pub(super) fn read_siblings_ahead(self: &Arc<Self>, user: &User, id: NodeId, fetched: &CachedFile) -> Option<()> {
        let mut nodes = self.nodes.lock();
        let node = nodes.get_mut(id).ok().filter(|node| !node.was_fetched)?;
        node.was_fetched = true;
        let (parent, path) = (node.link.as_ref()?.parent, fetched.path.parent()?);
        drop(nodes);
        let fetched_files = self.siblings.note_fetch(parent, fetched.version.size);
        let listing = self.listings.loaded(path)?;
        if fetched_files < MIN_FETCHED || fetched_files <= listing.len() / 2 || !self.fetcher.has_time_for_guesses() {
            return None;
        }
        let stride = self.siblings.next_stride(parent, listing.len())?;
        let is_searchable = self.listings.known(path)?.is_searchable();
        let entries = listing.entries_from(stride.start).take(stride.len());
        let files = entries.filter_map(|entry| self.small_file(user, path, is_searchable, &entry)).collect();
        let fs = self.clone();
        self.fetcher.guess(files, move |bytes| fs.siblings.spend(parent, bytes));
        Some(())
    }

    /// `None` unless the entry is a settled file of one block.
    fn small_file(&self, user: &User, directory: &Path, is_searchable: bool, entry: &Entry) -> Option<CachedFile> {
        let (attrs, keys) = (&entry.attrs, &self.config.keys);
        let is_small = attrs.kind() == Kind::RegularFile && (1..=BLOCK_SIZE).contains(&attrs.size);
        if !is_small || !keys.has_version(attrs) || !self.source.is_settled(attrs, Duration::ZERO) {
            return None;
        }
        let path: Arc<Path> = directory.join(entry.name()).into();
        let (source, user, same_path) = (self.source.clone(), user.clone(), path.clone());
        Some(CachedFile {
            key: keys.of_file(&source, &path, attrs),
            version: source.version(attrs),
            path,
            is_public: is_searchable && attrs.others_may_read(),
            open: Box::new(move || source.open_file(&user, &same_path, OFlags::RDONLY).map(Arc::new)),
        })
    }
}
