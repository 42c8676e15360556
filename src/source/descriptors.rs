//! A bounded pool of open source files, so that reading a file block by block opens it once.

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use super::SourceFile;

const MAX_DESCRIPTORS: u64 = 4096;

/// Closing a file may wait for the source, so each method lets go of the lock before it drops one.
pub struct Descriptors<K: Hash + Eq>(Mutex<LruCache<K, (Arc<SourceFile>, Instant)>>);

impl<K: Hash + Eq + Copy> Descriptors<K> {
    pub fn new() -> Self {
        let allowed = crate::service::descriptor_limit();
        let capacity = NonZeroUsize::new((allowed / 4).min(MAX_DESCRIPTORS) as usize).unwrap_or(NonZeroUsize::MIN);
        Self(Mutex::new(LruCache::new(capacity)))
    }

    pub fn get(&self, key: K) -> Option<Arc<SourceFile>> {
        let mut pool = self.0.lock();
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

    pub fn put(&self, key: K, file: Arc<SourceFile>) {
        let displaced = self.0.lock().push(key, (file, Instant::now()));
        drop(displaced);
    }

    pub fn take(&self, key: K) -> Option<Arc<SourceFile>> {
        self.0.lock().pop(&key).map(|(file, _)| file)
    }

    /// The keys of the files that have gone unused for `time`.
    pub fn idle_for(&self, time: Duration) -> Vec<K> {
        self.0.lock().iter().rev().take_while(|(_, (_, used))| used.elapsed() > time).map(|(key, _)| *key).collect()
    }
}
