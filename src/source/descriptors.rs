//! A bounded pool of open source files, so that reading a file block by block opens it once.

use std::collections::HashMap;
use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use super::{Result, SourceFile};

const MAX_DESCRIPTORS: u64 = 4096;

/// Closing a file may wait for the source, so each method lets go of the lock before it drops one.
pub struct Descriptors<K: Hash + Eq> {
    pool: Mutex<LruCache<K, (Arc<SourceFile>, Instant)>>,
    /// Each is locked while its file is being opened.
    turns: Mutex<HashMap<K, Arc<Mutex<()>>>>,
}

impl<K: Hash + Eq + Copy> Descriptors<K> {
    pub fn new() -> Self {
        Self::with_capacity(MAX_DESCRIPTORS.min(crate::service::descriptor_limit() / 4))
    }

    /// A second pool, which takes a small part of what the process may have open.
    pub fn of_at_most(most: u64) -> Self {
        Self::with_capacity(most.min(crate::service::descriptor_limit() / 32))
    }

    fn with_capacity(capacity: u64) -> Self {
        let capacity = NonZeroUsize::new(capacity as usize).unwrap_or(NonZeroUsize::MIN);
        Self { pool: Mutex::new(LruCache::new(capacity)), turns: Mutex::default() }
    }

    pub fn get(&self, key: K) -> Option<Arc<SourceFile>> {
        let mut pool = self.pool.lock();
        let (file, used) = pool.get_mut(&key)?;
        if file.is_disconnected() {
            let dead = pool.pop(&key);
            drop(pool);
            drop(dead);
            return None;
        }
        *used = Instant::now();
        Some(file.clone())
    }

    /// Those who come together open it once. Each open makes a FUSE source's client drop what it is reading.
    pub fn get_or_open(&self, key: K, open: impl FnOnce() -> Result<SourceFile>) -> Result<Arc<SourceFile>> {
        if let Some(file) = self.get(key) {
            return Ok(file);
        }
        let turn = self.turns.lock().entry(key).or_default().clone();
        let _opening = turn.lock();
        let opened = self.get(key).map_or_else(|| open().map(Arc::new).inspect(|file| self.put(key, file.clone())), Ok);
        self.turns.lock().remove(&key);
        opened
    }

    pub fn put(&self, key: K, file: Arc<SourceFile>) {
        let displaced = self.pool.lock().push(key, (file, Instant::now()));
        drop(displaced);
    }

    pub fn take(&self, key: K) -> Option<Arc<SourceFile>> {
        self.pool.lock().pop(&key).map(|(file, _)| file)
    }

    /// The keys of the files that have gone unused for `time`.
    pub fn idle_for(&self, time: Duration) -> Vec<K> {
        self.pool.lock().iter().rev().take_while(|(_, (_, used))| used.elapsed() > time).map(|(key, _)| *key).collect()
    }
}
