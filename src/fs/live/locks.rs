//! `flock` and `fcntl` locks, taken on the source so that they exclude processes outside the mount.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;

use super::Live;
use crate::fs::{HandleId, Kernel, Lock, LockRequest, NodeId, Result};
use crate::source::{Errno, LockKind, RangeLock, SourceFile};

/// `close` returns before we hear of the release, so a lock of ours may be on its way out.
const RELEASE_GRACE: Duration = Duration::from_millis(20);

impl Live {
    pub(super) fn set_lock_after_releases(&self, request: LockRequest) -> Result<()> {
        let node = self.handles.get(request.handle)?.node;
        let began = Instant::now();
        loop {
            let result = self.set_lock(request);
            let may_be_released =
                || began.elapsed() < RELEASE_GRACE && self.lock_owners.rival(node, &request).is_some();
            if result != Err(Errno::AGAIN) || !may_be_released() {
                return result;
            }
            std::thread::sleep(RELEASE_GRACE / 20);
        }
    }

    pub(super) fn set_lock(&self, request: LockRequest) -> Result<()> {
        let handle = self.handles.get(request.handle)?;
        let node = handle.node;
        self.while_open(node, request.handle, || self.ask_for_lock(node, &request))?;
        if request.lock.kind() != LockKind::Unlock {
            // Now, since a drop that came during the next request for attributes would void its reply.
            self.drop_stale_pages(node, &handle.state);
            // Whoever takes a lock expects to see what its last holder wrote, wherever that ran and to whichever files.
            self.end_timeouts();
            handle.state.lock().doubt();
            self.context.kernel.expire_attrs(node);
        }
        Ok(())
    }

    /// A killed caller closes its files while its request goes on, and nothing would close them again.
    fn while_open<T>(&self, node: NodeId, handle: HandleId, work: impl FnOnce() -> T) -> T {
        let result = work();
        if self.handles.get(handle).is_err() {
            self.lock_owners.take_those_of(node, handle);
        }
        result
    }

    fn ask_for_lock(&self, node: NodeId, request: &LockRequest) -> Result<()> {
        let file = match self.lock_owners.file_of(node, request) {
            Some(file) => file?,
            None if request.lock.kind() == LockKind::Unlock => return Ok(()),
            None => self.add_lock_owner(node, request)?,
        };
        match request.lock {
            Lock::Whole(kind) => file.try_flock(kind)?,
            Lock::Range(range) => file.try_lock_range(range)?,
        }
        self.lock_owners.note_done(node, request);
        Ok(())
    }

    pub(super) fn undo_lock(&self, request: LockRequest) {
        if let Some(handle) = self.handles.get(request.handle).ok().filter(|_| request.lock.kind() != LockKind::Unlock)
        {
            self.lock_owners.release_if_first(handle.node, &request);
        }
    }

    pub(super) fn conflicting_lock(&self, handle: HandleId, owner: u64, range: RangeLock) -> Result<RangeLock> {
        let request = LockRequest { handle, owner, lock: Lock::Range(range) };
        let node = self.handles.get(handle)?.node;
        let file = || self.lock_owners.file_of(node, &request).unwrap_or_else(|| self.add_lock_owner(node, &request));
        let conflict = self.while_open(node, handle, file)?.conflicting_lock(range)?;
        // The source does not know the processes behind our descriptors.
        let pid = Some(conflict.pid).filter(|pid| *pid != 0).or_else(|| self.lock_owners.rival(node, &request));
        Ok(RangeLock { pid: pid.unwrap_or(0), ..conflict })
    }

    fn add_lock_owner(&self, node: NodeId, request: &LockRequest) -> Result<Arc<SourceFile>> {
        let handle = self.handles.get(request.handle)?;
        let reopen = |flags| self.descriptor_of(&handle)?.reopen(&handle.user, flags).map(Arc::new);
        let own = || handle.writer.clone().map_or_else(|| reopen(OFlags::RDONLY), Ok);
        let file = match request.lock {
            // The owner may go on to lock through its other descriptors, of either mode.
            Lock::Range(_) if !self.context.config.read_only => reopen(OFlags::RDWR).or_else(|_| own()),
            _ => own(),
        };
        self.lock_owners.add(node, request, file?)
    }
}
