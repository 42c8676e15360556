//! The kernel's second try. On ESTALE it looks the path up anew and repeats the call, but only once.
//!
//! No request says that it is a second try. So whatever a thread asks soon after an ESTALE counts as one,
//! which is safe for reading, since the kernel keeps no name past the TTL, but proves nothing to a writer.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use super::{Caller, NodeId};
use crate::source::SourceFile;

/// How long after an ESTALE the same thread's requests count as the second try.
pub const RETRY_WINDOW: Duration = Duration::from_secs(1);

/// By thread. Closing a file may wait for the source, so none is dropped under the lock.
pub struct Retries(Mutex<LruCache<u32, Retry>>);

#[derive(Clone)]
struct Retry {
    told: Instant,
    stale: NodeId,
    /// Opened by the latest lookup, so that the rest of the call cannot lose the same race.
    found: Option<(NodeId, Arc<SourceFile>)>,
}

impl Default for Retries {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(NonZeroUsize::MIN.saturating_add(255))))
    }
}

impl Retries {
    /// Notes that the caller is being told ESTALE about a node.
    pub fn expect(&self, caller: Caller, stale: NodeId) {
        let displaced = self.0.lock().push(caller.tid, Retry { told: Instant::now(), stale, found: None });
        drop(displaced);
    }

    fn of(&self, caller: Caller) -> Option<Retry> {
        self.0.lock().peek(&caller.tid).filter(|retry| retry.told.elapsed() < RETRY_WINDOW).cloned()
    }

    pub fn is_retrying(&self, caller: Caller) -> bool {
        self.of(caller).is_some()
    }

    /// Whether the caller is back for the very node that was stale, as one who names it by a descriptor is.
    pub fn insists_on(&self, caller: Caller, node: NodeId) -> bool {
        self.of(caller).is_some_and(|retry| retry.stale == node)
    }

    pub fn has_found(&self, caller: Caller, node: NodeId) -> bool {
        self.of(caller).and_then(|retry| retry.found).is_some_and(|(found, _)| found == node)
    }

    /// Keeps what a lookup of the second try found.
    pub fn hold(&self, caller: Caller, node: NodeId, file: SourceFile) {
        let file = Arc::new(file);
        let earlier = self.0.lock().peek_mut(&caller.tid).map(|retry| retry.found.replace((node, file.clone())));
        drop(earlier);
    }

    pub fn held(&self, node: NodeId) -> Option<Arc<SourceFile>> {
        let retries = self.0.lock();
        let mut found = retries.iter().filter_map(|(_, retry)| retry.found.as_ref());
        found.find(|(found, _)| *found == node).map(|(_, file)| file.clone())
    }

    /// For a caller whose second try is surely over.
    pub fn end(&self, caller: Caller) {
        let ended = self.0.lock().pop(&caller.tid);
        drop(ended);
    }

    pub fn end_older_than(&self, age: Duration) {
        let mut retries = self.0.lock();
        let mut ended = Vec::new();
        while retries.peek_lru().is_some_and(|(_, retry)| retry.told.elapsed() > age) {
            ended.push(retries.pop_lru());
        }
        drop(retries);
    }
}
