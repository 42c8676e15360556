//! The trait between the FUSE adapter and the two filesystems.
//!
//! A method named `try_…` answers from memory, or returns `None`; it is fit for a FUSE thread. So are `forget`,
//! `read`, `release` and `release_directory`. Every other method may wait for the source.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use rustix::fs::{OFlags, RenameFlags, SeekFrom};
use tokio::sync::Notify;

use super::{
    Caller, Config, Context, DirEntry, Entry, HandleId, LockRequest, NodeId, Opened, Result, SourceTree, Stat, Touched,
};
use crate::fetch::Served;
use crate::readahead::prefetch::walk::Tree;
use crate::source::{AttrChanges, Errno, NewEntry, RangeLock, User};

/// Gets the bytes, and the size of the file.
pub type ReadDone = Box<dyn FnOnce(Result<(Served, u64)>) + Send>;

/// What a filesystem needs of the kernel.
#[derive(Clone, Copy)]
pub struct Needs {
    /// Its files change, so it must hear of opens, closes and locks, and the kernel must drop outdated pages.
    pub sees_changes: bool,
}

/// The kernel's caches of this mount. None of these may be called under one of our locks.
///
/// After any of them, the kernel ignores the size in the replies that it is waiting for.
pub trait Kernel: Send + Sync {
    /// Never waits.
    fn expire_attrs(&self, node: NodeId);
    /// Waits for reads and writes of the file, so no handler of those may call it.
    fn drop_pages(&self, node: NodeId);
    /// Waits for every request in the directory, so no handler may call it.
    fn forget_name(&self, parent: NodeId, name: &OsStr);
    /// The same, but a name that turns out to be right stays what it was to those who use it.
    fn expire_name(&self, parent: NodeId, name: &OsStr) {
        self.forget_name(parent, name);
    }
}

/// The methods that have a body are those that a read-only filesystem without handles can leave out.
pub trait Filesystem: Send + Sync {
    fn context(&self) -> &Context;
    fn config(&self) -> &Config {
        &self.context().config
    }
    fn needs(&self) -> Needs;
    /// Waits for what is on its way to the disk and the remote. False if time ran out.
    fn drain(&self, deadline: Instant) -> bool {
        self.context().read_ahead.stop();
        self.context().fetcher.drain(deadline)
    }
    /// The path of a node, or of a name in it, for the trace.
    fn path_of(&self, node: NodeId, name: Option<&OsStr>) -> Option<Arc<Path>>;
    /// The node that the kernel has for a path, if any.
    fn node_at(&self, path: &Path) -> Option<NodeId>;
    /// Forgets what we and the kernel know at and below a path. Goes on past a failure, and returns the first.
    fn refresh(&self, path: &Path) -> anyhow::Result<()>;
    /// The files by path, as `user` sees them.
    fn tree(&self, user: User) -> Box<dyn Tree + '_> {
        Box::new(SourceTree { context: self.context(), user })
    }

    /// Whether listed names come with their attributes.
    fn lists_attrs(&self) -> bool {
        true
    }
    /// The kernel will not hear the result of a change that has begun. Drop what this gives once that has ended.
    /// Never waits.
    fn lose_reply(&self, _: Touched) -> Option<Box<dyn Send>> {
        None
    }
    /// The same for a change that an earlier worker began.
    fn inherit_change(&self, _: Touched) {}

    fn try_lookup(&self, _: Caller, _parent: NodeId, _name: &OsStr) -> Option<Entry> {
        None
    }
    fn lookup(&self, caller: Caller, parent: NodeId, name: &OsStr) -> Result<Entry>;
    fn forget(&self, node: NodeId, lookups: u64);
    fn try_stat(&self, caller: Caller, node: NodeId) -> Option<Stat>;
    fn stat(&self, caller: Caller, node: NodeId) -> Result<Stat>;
    fn try_read_link(&self, _: NodeId) -> Option<Vec<u8>> {
        None
    }
    fn read_link(&self, caller: Caller, node: NodeId) -> Result<Vec<u8>>;
    fn try_xattr(&self, _: NodeId, _name: &OsStr) -> Option<Result<Vec<u8>>> {
        None
    }
    fn xattr(&self, caller: Caller, node: NodeId, name: &OsStr) -> Result<Vec<u8>>;
    fn try_xattr_names(&self, _: NodeId) -> Option<Vec<u8>> {
        None
    }
    fn xattr_names(&self, caller: Caller, node: NodeId) -> Result<Vec<u8>>;

    fn try_open(&self, caller: Caller, node: NodeId, flags: OFlags) -> Option<Opened>;
    fn open(&self, caller: Caller, node: NodeId, flags: OFlags) -> Result<Opened>;
    /// `done` is called at once on a hit, and otherwise later.
    fn read(&self, caller: Caller, node: NodeId, handle: HandleId, range: (u64, u32), done: ReadDone);
    /// Finds the next data or hole.
    fn seek(&self, caller: Caller, node: NodeId, to: SeekFrom) -> Result<u64>;
    /// Closes the handle. What is returned closes descriptors of the source when dropped, and so may wait.
    fn release(&self, _: HandleId) -> Option<Box<dyn Send>> {
        None
    }

    fn try_open_directory(&self, _: NodeId) -> Option<HandleId> {
        None
    }
    fn open_directory(&self, _: Caller, _: NodeId) -> Result<HandleId> {
        Ok(HandleId::NONE)
    }
    /// The entries from `offset` on that fit in `bytes`.
    fn try_read_directory(&self, _: Caller, _: NodeId, _offset: u64, _bytes: usize) -> Option<Vec<DirEntry>> {
        None
    }
    fn read_directory(
        &self,
        caller: Caller,
        node: NodeId,
        handle: HandleId,
        offset: u64,
        bytes: usize,
    ) -> Result<Vec<DirEntry>>;
    fn release_directory(&self, _: HandleId) {}

    fn set_attrs(&self, _: Caller, _: NodeId, _: Option<HandleId>, _: &AttrChanges) -> Result<Stat> {
        Err(Errno::ROFS)
    }
    /// Sets the attribute, or with `None` removes it.
    fn set_xattr(&self, _: Caller, _: NodeId, _name: &OsStr, _value: Option<(&[u8], u32)>) -> Result<()> {
        Err(Errno::ROFS)
    }
    /// Creates and opens a file. Without a name, it is an `O_TMPFILE`.
    fn create(
        &self,
        _: Caller,
        _at: (NodeId, Option<&OsStr>),
        _: OFlags,
        _mode_and_umask: (u32, u32),
    ) -> Result<(Entry, Opened)> {
        Err(Errno::ROFS)
    }
    fn make(&self, _: Caller, _parent: NodeId, _name: &OsStr, _: &NewEntry) -> Result<Entry> {
        Err(Errno::ROFS)
    }
    fn link(&self, _: Caller, _: NodeId, _parent: NodeId, _name: &OsStr) -> Result<Entry> {
        Err(Errno::ROFS)
    }
    fn remove(&self, _: Caller, _parent: NodeId, _name: &OsStr, _is_dir: bool) -> Result<()> {
        Err(Errno::ROFS)
    }
    fn rename(&self, _: Caller, _from: (NodeId, &OsStr), _to: (NodeId, &OsStr), _: RenameFlags) -> Result<()> {
        Err(Errno::ROFS)
    }
    fn write(&self, _: HandleId, _offset: u64, _data: &[u8], _append: bool) -> Result<usize> {
        Err(Errno::ROFS)
    }
    fn allocate(&self, _: HandleId, _mode: u32, _offset: u64, _length: u64) -> Result<()> {
        Err(Errno::ROFS)
    }
    fn copy(&self, _from: (HandleId, u64), _to: (HandleId, u64), _length: u64) -> Result<usize> {
        Err(Errno::ROFS)
    }
    /// Runs at each `close`: drops the process's record locks, and reports the source's late errors.
    fn flush(&self, _: HandleId, _owner: u64) -> Result<()> {
        Ok(())
    }
    fn sync(&self, _: HandleId, _data_only: bool) -> Result<()> {
        Ok(())
    }
    fn sync_directory(&self, _: Caller, _: NodeId, _data_only: bool) -> Result<()> {
        Ok(())
    }
    /// The files that may have dirty pages in a shared mapping.
    fn paths_open_for_writing(&self) -> Vec<PathBuf> {
        Vec::new()
    }
    /// For a caller who will not wait. EAGAIN if the lock is not free.
    fn lock_now(&self, request: LockRequest) -> Result<()> {
        self.try_lock(request)
    }
    /// The same for one who will try again.
    fn try_lock(&self, _: LockRequest) -> Result<()> {
        Err(Errno::NOLCK)
    }
    /// Tells of each lock that is given up through this mount. `None` if it has no locks.
    fn lock_releases(&self) -> Option<Arc<Notify>> {
        None
    }
    /// Undoes a lock whose caller will never hear that it succeeded.
    fn abandon_lock(&self, _: LockRequest) {}
    /// The lock that stands in the way of `range`.
    fn test_lock(&self, _: HandleId, _owner: u64, _range: RangeLock) -> Result<RangeLock> {
        Err(Errno::NOLCK)
    }
}
