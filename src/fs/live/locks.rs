//! `flock` and `fcntl` locks, taken on the source so that they exclude processes outside the mount.
//!
//! A lock that must wait is tried again and again rather than slept on, since only a signal could wake a thread
//! from that.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;

use super::Live;
use crate::fs::{HandleId, Kernel, Lock, LockRequest, NodeId, Result};
use crate::source::{Errno, LockKind, RangeLock, SourceFile};

const LONGEST_PAUSE: Duration = Duration::from_millis(20);
/// `close` returns before we hear of the release, so a lock of ours may be on its way out.
const RELEASE_GRACE: Duration = Duration::from_millis(20);

impl Live {
    pub(super) fn set_lock(&self, request: LockRequest, interrupted: Option<&AtomicBool>) -> Result<()> {
        let node = self.handles.get(request.handle)?.node;
        self.while_open(node, request.handle, || self.ask_for_lock(node, &request, interrupted))?;
        if request.lock.kind() != LockKind::Unlock {
            // Now, since a drop that came during the next request for attributes would void its reply.
            self.drop_stale_pages(node);
            // Whoever takes a lock expects to see what its last holder wrote, wherever that ran.
            self.nodes.lock().doubt(node);
            self.context.kernel.expire_attrs(node);
        }
        Ok(())
    }

    /// A killed caller closes its files while its request goes on, and nothing would close them again.
    fn while_open<T>(&self, node: NodeId, handle: HandleId, work: impl FnOnce() -> T) -> T {
        let result = work();
        if self.handles.get(handle).is_err() {
            self.holders.take_those_of(node, handle);
        }
        result
    }

    fn ask_for_lock(&self, node: NodeId, request: &LockRequest, interrupted: Option<&AtomicBool>) -> Result<()> {
        let (began, mut pause) = (Instant::now(), Duration::from_micros(200));
        loop {
            // Anew for each try, since another thread's `close` takes the owner's descriptor away.
            let file = match self.holders.file_of(node, request) {
                Some(file) => file?,
                None if request.lock.kind() == LockKind::Unlock => return Ok(()),
                None => self.add_holder(node, request)?,
            };
            let result = match request.lock {
                Lock::Whole(kind) => file.try_flock(kind),
                Lock::Range(range) => file.try_lock_range(range),
            };
            match (result, interrupted) {
                (Err(Errno::AGAIN), Some(interrupted)) if interrupted.load(Relaxed) => return Err(Errno::INTR),
                (Err(Errno::AGAIN), Some(_)) => {}
                (Err(Errno::AGAIN), None)
                    if began.elapsed() < RELEASE_GRACE && self.holders.rival(node, request).is_some() => {}
                (result, _) => return result.map(|()| self.holders.note_done(node, request)),
            }
            self.holders.wait_for_release(pause);
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    pub(super) fn undo_lock(&self, request: LockRequest) {
        if let Some(handle) = self.handles.get(request.handle).ok().filter(|_| request.lock.kind() != LockKind::Unlock)
        {
            self.holders.release_if_first(handle.node, &request);
        }
    }

    pub(super) fn conflicting_lock(&self, handle: HandleId, owner: u64, range: RangeLock) -> Result<RangeLock> {
        let (request, node) = (LockRequest { handle, owner, lock: Lock::Range(range) }, self.handles.get(handle)?.node);
        let file = || self.holders.file_of(node, &request).unwrap_or_else(|| self.add_holder(node, &request));
        let conflict = self.while_open(node, handle, file)?.conflicting_lock(range)?;
        // The source does not know the processes behind our descriptors.
        let pid = Some(conflict.pid).filter(|pid| *pid != 0).or_else(|| self.holders.rival(node, &request));
        Ok(RangeLock { pid: pid.unwrap_or(0), ..conflict })
    }

    fn add_holder(&self, node: NodeId, request: &LockRequest) -> Result<Arc<SourceFile>> {
        let handle = self.handles.get(request.handle)?;
        let reopen = |flags| self.descriptor_of(&handle)?.reopen(&handle.user, flags).map(Arc::new);
        let own = || handle.writer.clone().map_or_else(|| reopen(OFlags::RDONLY), Ok);
        let file = match request.lock {
            // The owner may go on to lock through its other descriptors, of either mode.
            Lock::Range(_) if !self.context.config.read_only => reopen(OFlags::RDWR).or_else(|_| own()),
            _ => own(),
        };
        self.holders.add(node, request, file?)
    }
}
