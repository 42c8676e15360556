//! Who holds locks through this mount. Each owner of locks on a file has a descriptor of its own in the source.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::handles::Handles;
use super::saved::{InheritedDescriptors, SavedRecord, SavedState};
use crate::fs::table::Kind;
use crate::fs::{HandleId, Lock, LockRequest, NodeId, Result};
use crate::sharded::Sharded;
use crate::source::{Errno, LockKind, RangeLock, SourceFile};

pub struct LockOwners {
    saved_state: Arc<SavedState>,
    by_node: Sharded<HashMap<NodeId, Vec<LockOwner>>>,
    /// Wakes waiters when a lock of this mount goes.
    pub released: Arc<Notify>,
}

/// A holder as the table holds it.
#[derive(Deserialize, Serialize)]
struct Record {
    owner: u64,
    is_whole: bool,
    /// The last one that it locked through; its locks go with that at the latest.
    handle: u64,
    pid: u32,
}

/// Its locks go when it is dropped, which waits for the source.
pub struct LockOwner {
    record: Record,
    file: Arc<SourceFile>,
    /// How many requests have given it a lock, since it last surely had none.
    grants: u32,
    released: Arc<Notify>,
    saved: SavedRecord,
}

impl Drop for LockOwner {
    fn drop(&mut self) {
        // The descriptor may be shared with a handle that stays open. If this fails, closing it unlocks.
        let _ = if self.record.is_whole {
            self.file.try_flock(LockKind::Unlock)
        } else {
            self.file.try_lock_range(RangeLock::RELEASE_ALL)
        };
        self.released.notify_waiters();
    }
}

impl LockOwner {
    fn makes(&self, request: &LockRequest) -> bool {
        self.record.owner == request.owner && self.record.is_whole == matches!(request.lock, Lock::Whole(_))
    }
}

impl LockOwners {
    pub fn restore(saved_state: &Arc<SavedState>, inherited: &mut InheritedDescriptors, handles: &Handles) -> Self {
        let by_node = Sharded::<HashMap<_, Vec<_>>>::default();
        let released = Arc::<Notify>::default();
        for (mut saved, record, _) in saved_state.inherit::<Record>(Kind::LOCK_HOLDER) {
            if let Ok(handle) = handles.get(HandleId(record.handle))
                && let Some(file) = inherited.claim(&mut saved, Path::new("").into(), handle.user.clone())
            {
                let holder = LockOwner { record, file, grants: 1, released: released.clone(), saved };
                by_node.lock(&handle.node).entry(handle.node).or_default().push(holder);
            }
        }
        Self { saved_state: saved_state.clone(), by_node, released }
    }

    pub fn exist_on(&self, node: NodeId) -> bool {
        self.by_node.lock(&node).contains_key(&node)
    }

    /// Gives the descriptor to lock through: `file`, unless another thread of the owner came first.
    pub fn add(&self, node: NodeId, request: &LockRequest, file: Arc<SourceFile>) -> Result<Arc<SourceFile>> {
        let (is_whole, pid) = if let Lock::Range(range) = request.lock { (false, range.pid) } else { (true, 0) };
        let record = Record { owner: request.owner, is_whole, handle: request.handle.0, pid };
        // Before it has a lock, so that no kill can take one away.
        let saved = self.saved_state.save(Kind::LOCK_HOLDER, &record, Some(&file)).map_err(|_| Errno::NOLCK)?;
        let mut by_node = self.by_node.lock(&node);
        let of_node = by_node.entry(node).or_default();
        if let Some(raced) = of_node.iter().find(|holder| holder.makes(request)) {
            return Ok(raced.file.clone());
        }
        of_node.push(LockOwner { record, file: file.clone(), grants: 0, released: self.released.clone(), saved });
        Ok(file)
    }

    fn with<T>(&self, node: NodeId, request: &LockRequest, change: impl FnOnce(&mut LockOwner) -> T) -> Option<T> {
        self.by_node.lock(&node).get_mut(&node)?.iter_mut().find(|holder| holder.makes(request)).map(change)
    }

    pub fn file_of(&self, node: NodeId, request: &LockRequest) -> Option<Result<Arc<SourceFile>>> {
        self.with(node, request, |holder| {
            if holder.record.handle != request.handle.0 {
                holder.record.handle = request.handle.0;
                holder.saved.update(&holder.record).map_err(|_| Errno::NOLCK)?;
            }
            Ok(holder.file.clone())
        })
    }

    /// Notes that the source has done as `request` asked.
    pub fn note_done(&self, node: NodeId, request: &LockRequest) {
        self.with(node, request, |holder| match request.lock {
            Lock::Whole(LockKind::Unlock) => holder.grants = 0,
            lock => holder.grants = holder.grants.saturating_add((lock.kind() != LockKind::Unlock).into()),
        });
        if request.lock.kind() == LockKind::Unlock {
            self.released.notify_waiters();
        }
    }

    /// The pid of another holder on the file, if there is one.
    pub fn rival(&self, node: NodeId, request: &LockRequest) -> Option<u32> {
        self.by_node
            .lock(&node)
            .get(&node)?
            .iter()
            .find(|holder| !holder.makes(request))
            .map(|holder| holder.record.pid)
    }

    pub fn take_those_of(&self, node: NodeId, handle: HandleId) -> Vec<LockOwner> {
        self.take(node, |holder| holder.record.handle == handle.0)
    }

    pub fn release_records(&self, node: NodeId, owner: u64) {
        self.take(node, |holder| holder.record.owner == owner && !holder.record.is_whole);
    }

    /// Undoes a request that succeeded. What the owner had before it stays, until the file is closed.
    pub fn release_if_first(&self, node: NodeId, request: &LockRequest) {
        self.take(node, |holder| holder.makes(request) && holder.grants <= 1);
    }

    fn take(&self, node: NodeId, which: impl Fn(&LockOwner) -> bool) -> Vec<LockOwner> {
        let mut by_node = self.by_node.lock(&node);
        let Some(of_node) = by_node.get_mut(&node) else { return Vec::new() };
        let taken = of_node.extract_if(.., |holder| which(holder)).collect();
        if of_node.is_empty() {
            by_node.remove(&node);
        }
        taken
    }
}
