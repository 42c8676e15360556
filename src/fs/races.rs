//! Telling a path that is wrong from one that is moving.
//!
//! Two things move a path under an operation. Our own renames and removals can be held off for one more
//! attempt. A file that is replaced earns ESTALE, on which the kernel tries the whole call again, once.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::{Mutex, RwLock};

use super::{Caller, NodeId, Result};
use crate::source::{Errno, SourceFile};

/// How long moves and the operations that they disturbed wait for each other, since either may hang.
const MOVE_PATIENCE: Duration = Duration::from_secs(2);
/// How long after an ESTALE the same thread's requests count as the kernel's second try.
const RETRY_WINDOW: Duration = Duration::from_secs(1);

/// The changes of ours that take a name away.
#[derive(Default)]
pub struct Moves {
    begun: AtomicU64,
    ended: AtomicU64,
    /// Shared by moves. Whoever holds it alone finds the table and the source in agreement.
    running: RwLock<()>,
}

impl Moves {
    /// `change` is both the call to the source and what the table makes of it.
    pub fn run<T>(&self, change: impl FnOnce() -> T) -> T {
        let _shared = self.running.try_read_for(MOVE_PATIENCE);
        self.begun.fetch_add(1, SeqCst);
        let result = change();
        self.ended.fetch_add(1, SeqCst);
        result
    }

    /// Runs `attempt`, and if a move may be why it found nothing, once more with moves held off.
    pub fn despite<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let ended_before = self.ended.load(SeqCst);
        match attempt() {
            Err(Errno::STALE) if self.begun.load(SeqCst) != ended_before => {
                let _alone = self.running.try_write_for(MOVE_PATIENCE);
                attempt()
            }
            result => result,
        }
    }
}

/// By thread. Closing a file may wait for the source, so none is dropped under the lock.
pub struct Retries(Mutex<LruCache<u32, Retry>>);

struct Retry {
    told: Instant,
    node: NodeId,
    /// Opened by the second try's lookup, so that the rest of the call cannot lose the same race.
    file: Option<Arc<SourceFile>>,
}

impl Default for Retries {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(NonZeroUsize::MIN.saturating_add(255))))
    }
}

impl Retries {
    /// Notes that the caller is being told ESTALE about `node`.
    pub fn expect(&self, caller: Caller, node: NodeId) {
        let displaced = self.0.lock().push(caller.tid, Retry { told: Instant::now(), node, file: None });
        drop(displaced);
    }

    /// The node that the caller is trying for a second time.
    pub fn of(&self, caller: Caller) -> Option<NodeId> {
        self.0.lock().peek(&caller.tid).filter(|retry| retry.told.elapsed() < RETRY_WINDOW).map(|retry| retry.node)
    }

    /// Keeps what the second try's lookup found.
    pub fn hold(&self, caller: Caller, node: NodeId, file: SourceFile) {
        let file = Arc::new(file);
        let earlier = self.0.lock().peek_mut(&caller.tid).map(|retry| {
            retry.node = node;
            retry.file.replace(file.clone())
        });
        drop(earlier);
    }

    pub fn held(&self, node: NodeId) -> Option<Arc<SourceFile>> {
        self.0.lock().iter().filter(|(_, retry)| retry.node == node).find_map(|(_, retry)| retry.file.clone())
    }

    /// On NFS, a file that is removed while we hold it stays in its directory under a hidden name.
    pub fn let_go(&self, caller: Caller) {
        let file = self.0.lock().peek_mut(&caller.tid).and_then(|retry| retry.file.take());
        drop(file);
    }

    pub fn expire(&self) {
        let mut retries = self.0.lock();
        let mut over = Vec::new();
        while retries.peek_lru().is_some_and(|(_, retry)| retry.told.elapsed() > 2 * RETRY_WINDOW) {
            over.push(retries.pop_lru());
        }
        drop(retries);
    }
}
