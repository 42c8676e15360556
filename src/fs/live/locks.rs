//! `flock` and `fcntl` locks, taken on the source so that they exclude processes outside the mount.
//!
//! Each owner of locks on a file gets a descriptor of its own. A lock that must wait is tried again
//! and again rather than slept on, since only a signal could wake a thread from that.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::fs::OFlags;

use super::{Fs, HandleId, Lock, LockRequest, NodeId, Result};
use crate::source::{Errno, LockKind, RangeLock, SourceFile};

const LONGEST_PAUSE: Duration = Duration::from_millis(20);
/// `close` returns before we hear of the release, so a lock of ours may be on its way out.
const RELEASE_GRACE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Locks {
    holders: Mutex<HashMap<NodeId, Vec<Holder>>>,
    /// Wakes waiters when a lock of this mount goes.
    released: Arc<Condvar>,
    waiting: Mutex<()>,
}

pub struct Holder {
    owner: u64,
    is_whole: bool,
    /// The last one that it locked through; its locks go with that at the latest.
    handle: HandleId,
    pid: u32,
    file: Arc<SourceFile>,
    released: Arc<Condvar>,
}

impl Drop for Holder {
    fn drop(&mut self) {
        // The descriptor may be shared with a handle that stays open. If this fails, closing it unlocks.
        let _ = if self.is_whole {
            self.file.try_flock(LockKind::Unlock)
        } else {
            self.file.try_lock_range(RangeLock::RELEASE_ALL)
        };
        self.released.notify_all();
    }
}

impl Holder {
    fn makes(&self, request: &LockRequest) -> bool {
        self.owner == request.owner && self.is_whole == matches!(request.lock, Lock::Whole(_))
    }
}

impl Locks {
    pub fn exist_on(&self, node: NodeId) -> bool {
        self.holders.lock().contains_key(&node)
    }

    /// The locks go when what is returned is dropped.
    pub fn take_those_of(&self, node: NodeId, handle: HandleId) -> Vec<Holder> {
        self.take(node, |holder| holder.handle == handle)
    }

    pub fn release_records(&self, node: NodeId, owner: u64) {
        self.take(node, |holder| holder.owner == owner && !holder.is_whole);
    }

    fn take(&self, node: NodeId, which: impl Fn(&Holder) -> bool) -> Vec<Holder> {
        let mut holders = self.holders.lock();
        let Some(of_node) = holders.get_mut(&node) else { return Vec::new() };
        let taken = of_node.extract_if(.., |holder| which(holder)).collect();
        if of_node.is_empty() {
            holders.remove(&node);
        }
        taken
    }

    fn file_of(&self, node: NodeId, request: &LockRequest) -> Option<Arc<SourceFile>> {
        let mut holders = self.holders.lock();
        let holder = holders.get_mut(&node)?.iter_mut().find(|holder| holder.makes(request))?;
        holder.handle = request.handle;
        Some(holder.file.clone())
    }

    fn other_holder(&self, node: NodeId, request: &LockRequest) -> Option<u32> {
        self.holders.lock().get(&node)?.iter().find(|holder| !holder.makes(request)).map(|holder| holder.pid)
    }
}

impl Fs {
    /// With `interrupted`, waits until the lock is free or that is set. Otherwise EAGAIN if it is not free.
    pub fn lock(&self, request: LockRequest, interrupted: Option<&AtomicBool>) -> Result<()> {
        let node = self.handles.files.get(request.handle)?.node;
        let (Lock::Whole(kind) | Lock::Range(RangeLock { kind, .. })) = request.lock;
        let (began, mut pause) = (Instant::now(), Duration::from_micros(200));
        loop {
            // Anew for each try, since another thread's `close` takes the owner's descriptor away.
            let file = match self.locks.file_of(node, &request) {
                Some(file) => file,
                None if kind == LockKind::Unlock => return Ok(()),
                None => self.add_holder(node, &request)?,
            };
            let result = match request.lock {
                Lock::Whole(kind) => file.try_flock(kind),
                Lock::Range(range) => file.try_lock_range(range),
            };
            match (result, interrupted) {
                (Err(Errno::AGAIN), Some(interrupted)) if interrupted.load(Relaxed) => return Err(Errno::INTR),
                (Err(Errno::AGAIN), Some(_)) => {}
                (Err(Errno::AGAIN), None)
                    if began.elapsed() < RELEASE_GRACE && self.locks.other_holder(node, &request).is_some() => {}
                (Ok(()), _) => break,
                (Err(errno), _) => return Err(errno),
            }
            self.locks.released.wait_for(&mut self.locks.waiting.lock(), pause);
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
        if kind == LockKind::Unlock {
            self.locks.released.notify_all();
        } else {
            // Now, since a drop that came during the next request for attributes would void its reply.
            self.drop_stale_pages(node);
            // Whoever takes a lock expects to see what its last holder wrote, wherever that ran.
            self.nodes.lock().doubt(node);
            self.tell_kernel(|kernel| kernel.expire_attrs(node));
        }
        Ok(())
    }

    /// The lock that stands in the way of `range`.
    pub fn test_lock(&self, handle: HandleId, owner: u64, range: RangeLock) -> Result<RangeLock> {
        let (request, node) =
            (LockRequest { handle, owner, lock: Lock::Range(range) }, self.handles.files.get(handle)?.node);
        let file = self.locks.file_of(node, &request).map_or_else(|| self.add_holder(node, &request), Ok)?;
        let conflict = file.conflicting_lock(range)?;
        // The source does not know the processes behind our descriptors.
        let pid = Some(conflict.pid).filter(|pid| *pid != 0).or_else(|| self.locks.other_holder(node, &request));
        Ok(RangeLock { pid: pid.unwrap_or(0), ..conflict })
    }

    fn add_holder(&self, node: NodeId, request: &LockRequest) -> Result<Arc<SourceFile>> {
        let handle = self.handles.files.get(request.handle)?;
        let reopen = |flags| {
            let any = handle.writer.clone().map_or_else(|| self.reader(&handle.user, node), Ok)?;
            any.reopen(&handle.user, flags).map(Arc::new)
        };
        let (file, pid) = match (request.lock, &handle.writer) {
            (Lock::Whole(_), Some(writer)) => (writer.clone(), 0),
            (Lock::Whole(_), None) => (reopen(OFlags::RDONLY)?, 0),
            // The owner may go on to lock through its other descriptors, of either mode.
            (Lock::Range(range), writer) => {
                let both = if self.config.read_only { Err(Errno::ROFS) } else { reopen(OFlags::RDWR) };
                (both.or_else(|_| writer.clone().map_or_else(|| reopen(OFlags::RDONLY), Ok))?, range.pid)
            }
        };
        let mut holders = self.locks.holders.lock();
        let of_node = holders.entry(node).or_default();
        if let Some(raced) = of_node.iter().find(|holder| holder.makes(request)) {
            return Ok(raced.file.clone());
        }
        let (is_whole, released) = (matches!(request.lock, Lock::Whole(_)), self.locks.released.clone());
        of_node.push(Holder {
            owner: request.owner,
            is_whole,
            handle: request.handle,
            pid,
            file: file.clone(),
            released,
        });
        Ok(file)
    }
}
