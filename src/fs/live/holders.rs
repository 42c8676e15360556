//! Who holds locks through this mount. Each owner of locks on a file has a descriptor of its own in the source.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::custody::{Custody, Estate, Kept};
use super::handles::Handles;
use crate::fs::table::Kind;
use crate::fs::{HandleId, Lock, LockRequest, NodeId, Result};
use crate::source::{Errno, LockKind, RangeLock, SourceFile};

pub struct Holders {
    custody: Arc<Custody>,
    by_node: Mutex<HashMap<NodeId, Vec<Holder>>>,
    /// Wakes waiters when a lock of this mount goes.
    released: Arc<Condvar>,
    waiting: Mutex<()>,
}

/// A holder as the table holds it. A later release must be able to read this.
#[derive(Deserialize, Serialize)]
struct Record {
    owner: u64,
    is_whole: bool,
    /// The last one that it locked through; its locks go with that at the latest.
    handle: u64,
    pid: u32,
}

/// Its locks go when it is dropped, which waits for the source.
pub struct Holder {
    record: Record,
    file: Arc<SourceFile>,
    /// How many requests have given it a lock, since it last surely had none.
    grants: u32,
    released: Arc<Condvar>,
    kept: Kept,
}

impl Drop for Holder {
    fn drop(&mut self) {
        // The descriptor may be shared with a handle that stays open. If this fails, closing it unlocks.
        let _ = if self.record.is_whole {
            self.file.try_flock(LockKind::Unlock)
        } else {
            self.file.try_lock_range(RangeLock::RELEASE_ALL)
        };
        self.released.notify_all();
    }
}

impl Holder {
    fn makes(&self, request: &LockRequest) -> bool {
        self.record.owner == request.owner && self.record.is_whole == matches!(request.lock, Lock::Whole(_))
    }
}

impl Holders {
    pub fn restore(custody: &Arc<Custody>, estate: &mut Estate, handles: &Handles) -> Self {
        let (mut by_node, released) = (HashMap::<_, Vec<_>>::new(), Arc::<Condvar>::default());
        for (mut kept, record, _) in custody.inherit::<Record>(Kind::LOCK_HOLDER) {
            if let Ok(handle) = handles.get(HandleId(record.handle))
                && let Some(file) = estate.claim(&mut kept, Path::new("").into(), handle.user.clone())
            {
                let holder = Holder { record, file, grants: 1, released: released.clone(), kept };
                by_node.entry(handle.node).or_default().push(holder);
            }
        }
        Self { custody: custody.clone(), by_node: Mutex::new(by_node), released, waiting: Mutex::default() }
    }

    pub fn exist_on(&self, node: NodeId) -> bool {
        self.by_node.lock().contains_key(&node)
    }

    /// Gives the descriptor to lock through: `file`, unless another thread of the owner came first.
    pub fn add(&self, node: NodeId, request: &LockRequest, file: Arc<SourceFile>) -> Result<Arc<SourceFile>> {
        let (is_whole, pid) = if let Lock::Range(range) = request.lock { (false, range.pid) } else { (true, 0) };
        let record = Record { owner: request.owner, is_whole, handle: request.handle.0, pid };
        // Before it has a lock, so that no kill can take one away.
        let kept = self.custody.keep(Kind::LOCK_HOLDER, &record, Some(&file)).map_err(|_| Errno::NOLCK)?;
        let mut by_node = self.by_node.lock();
        let of_node = by_node.entry(node).or_default();
        if let Some(raced) = of_node.iter().find(|holder| holder.makes(request)) {
            return Ok(raced.file.clone());
        }
        of_node.push(Holder { record, file: file.clone(), grants: 0, released: self.released.clone(), kept });
        Ok(file)
    }

    fn with<T>(&self, node: NodeId, request: &LockRequest, change: impl FnOnce(&mut Holder) -> T) -> Option<T> {
        self.by_node.lock().get_mut(&node)?.iter_mut().find(|holder| holder.makes(request)).map(change)
    }

    pub fn file_of(&self, node: NodeId, request: &LockRequest) -> Option<Result<Arc<SourceFile>>> {
        self.with(node, request, |holder| {
            if holder.record.handle != request.handle.0 {
                holder.record.handle = request.handle.0;
                holder.kept.update(&holder.record).map_err(|_| Errno::NOLCK)?;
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
            self.released.notify_all();
        }
    }

    /// The pid of another holder on the file, if there is one.
    pub fn rival(&self, node: NodeId, request: &LockRequest) -> Option<u32> {
        self.by_node.lock().get(&node)?.iter().find(|holder| !holder.makes(request)).map(|holder| holder.record.pid)
    }

    pub fn wait_for_release(&self, at_most: Duration) {
        self.released.wait_for(&mut self.waiting.lock(), at_most);
    }

    pub fn take_those_of(&self, node: NodeId, handle: HandleId) -> Vec<Holder> {
        self.take(node, |holder| holder.record.handle == handle.0)
    }

    pub fn release_records(&self, node: NodeId, owner: u64) {
        self.take(node, |holder| holder.record.owner == owner && !holder.record.is_whole);
    }

    /// Undoes a request that succeeded. What the owner had before it stays, until the file is closed.
    pub fn release_if_first(&self, node: NodeId, request: &LockRequest) {
        self.take(node, |holder| holder.makes(request) && holder.grants <= 1);
    }

    fn take(&self, node: NodeId, which: impl Fn(&Holder) -> bool) -> Vec<Holder> {
        let mut by_node = self.by_node.lock();
        let Some(of_node) = by_node.get_mut(&node) else { return Vec::new() };
        let taken = of_node.extract_if(.., |holder| which(holder)).collect();
        if of_node.is_empty() {
            by_node.remove(&node);
        }
        taken
    }
}
