//! The trait, over the methods of the other files here.

use std::sync::atomic::AtomicBool;

use rustix::fs::{OFlags, RenameFlags, SeekFrom, StatVfs};

use super::*;
use crate::readahead::PrefetchHandle;
use crate::source::{AttrChanges, NewEntry, RangeLock};

impl Fs {
    fn shared(&self) -> Arc<Self> {
        self.this.upgrade().expect("the caller holds one")
    }
}

impl Filesystem for Fs {
    fn config(&self) -> &Config {
        &self.config
    }
    fn needs(&self) -> Needs {
        Needs { sees_changes: !self.config.immutable }
    }
    fn prefetch(
        &self,
        paths: &mut dyn Iterator<Item = PathBuf>,
        jobs: usize,
        handle: &PrefetchHandle,
    ) -> anyhow::Result<()> {
        prefetch::Prefetch::new(self.shared(), handle).run(paths, jobs)
    }
    fn try_lookup(&self, _: Caller, parent: NodeId, name: &OsStr) -> Option<Entry> {
        self.try_lookup(parent, name)
    }
    fn try_stat(&self, _: Caller, node: NodeId) -> Option<Stat> {
        self.try_stat(node)
    }
    fn try_xattr(&self, node: NodeId, _: &OsStr) -> Option<Result<Vec<u8>>> {
        self.lacks_xattrs(node).then_some(Err(Errno::NODATA))
    }
    fn try_xattr_names(&self, node: NodeId) -> Option<Vec<u8>> {
        self.lacks_xattrs(node).then(Vec::new)
    }
    fn release(&self, handle: HandleId) -> Option<Box<dyn Send>> {
        Some(Box::new(self.release(handle)?))
    }
    fn attach(&self, kernel: Box<dyn Kernel>) {
        Self::attach(self, kernel)
    }
    fn drain(&self, deadline: Instant) -> bool {
        Self::drain(self, deadline)
    }
    fn path_of(&self, node: NodeId, name: Option<&OsStr>) -> Option<Arc<Path>> {
        Self::path_of(self, node, name)
    }
    fn refresh(&self, path: &Path) -> anyhow::Result<()> {
        Self::refresh(self, path)
    }
    fn lookup(&self, caller: Caller, parent: NodeId, name: &OsStr) -> Result<Entry> {
        Self::lookup(self, caller, parent, name)
    }
    fn forget(&self, node: NodeId, lookups: u64) {
        Self::forget(self, node, lookups)
    }
    fn stat(&self, caller: Caller, node: NodeId) -> Result<Stat> {
        Self::stat(self, caller, node)
    }
    fn try_read_link(&self, node: NodeId) -> Option<Vec<u8>> {
        Self::try_read_link(self, node)
    }
    fn read_link(&self, caller: Caller, node: NodeId) -> Result<Vec<u8>> {
        Self::read_link(self, caller, node)
    }
    fn statfs(&self) -> Result<StatVfs> {
        Self::statfs(self)
    }
    fn xattr(&self, caller: Caller, node: NodeId, name: &OsStr) -> Result<Vec<u8>> {
        Self::xattr(self, caller, node, name)
    }
    fn xattr_names(&self, caller: Caller, node: NodeId) -> Result<Vec<u8>> {
        Self::xattr_names(self, caller, node)
    }
    fn try_open(&self, caller: Caller, node: NodeId, flags: OFlags) -> Option<Opened> {
        Self::try_open(self, caller, node, flags)
    }
    fn open(&self, caller: Caller, node: NodeId, flags: OFlags) -> Result<Opened> {
        Self::open(self, caller, node, flags)
    }
    fn read(&self, caller: Caller, node: NodeId, handle: HandleId, flags: OFlags, range: (u64, u32), done: ReadDone) {
        Self::read(&self.shared(), caller, node, handle, flags, range, done)
    }
    fn seek(&self, caller: Caller, node: NodeId, to: SeekFrom) -> Result<u64> {
        Self::seek(self, caller, node, to)
    }
    fn try_open_directory(&self, node: NodeId) -> Option<HandleId> {
        Self::try_open_directory(self, node)
    }
    fn open_directory(&self, caller: Caller, node: NodeId) -> Result<HandleId> {
        Self::open_directory(self, caller, node)
    }
    fn try_read_directory(&self, caller: Caller, node: NodeId, offset: u64, bytes: usize) -> Option<Vec<DirEntry>> {
        Self::try_read_directory(self, caller, node, offset, bytes)
    }
    fn read_directory(
        &self,
        caller: Caller,
        node: NodeId,
        handle: HandleId,
        offset: u64,
        bytes: usize,
    ) -> Result<Vec<DirEntry>> {
        Self::read_directory(self, caller, node, handle, offset, bytes)
    }
    fn release_directory(&self, handle: HandleId) {
        Self::release_directory(self, handle)
    }
    fn set_attrs(&self, caller: Caller, node: NodeId, handle: Option<HandleId>, changes: &AttrChanges) -> Result<Stat> {
        Self::set_attrs(&self.shared(), caller, node, handle, changes)
    }
    fn set_xattr(&self, caller: Caller, node: NodeId, name: &OsStr, value: Option<(&[u8], u32)>) -> Result<()> {
        Self::set_xattr(self, caller, node, name, value)
    }
    fn create(
        &self,
        caller: Caller,
        at: (NodeId, Option<&OsStr>),
        flags: OFlags,
        mode: (u32, u32),
    ) -> Result<(Entry, Opened)> {
        Self::create(&self.shared(), caller, at, flags, mode)
    }
    fn make(&self, caller: Caller, parent: NodeId, name: &OsStr, entry: &NewEntry) -> Result<Entry> {
        Self::make(&self.shared(), caller, parent, name, entry)
    }
    fn link(&self, caller: Caller, node: NodeId, parent: NodeId, name: &OsStr) -> Result<Entry> {
        Self::link(&self.shared(), caller, node, parent, name)
    }
    fn remove(&self, caller: Caller, parent: NodeId, name: &OsStr, is_dir: bool) -> Result<()> {
        Self::remove(&self.shared(), caller, parent, name, is_dir)
    }
    fn rename(&self, caller: Caller, from: (NodeId, &OsStr), to: (NodeId, &OsStr), flags: RenameFlags) -> Result<()> {
        Self::rename(&self.shared(), caller, from, to, flags)
    }
    fn write(&self, handle: HandleId, offset: u64, data: &[u8], append: bool) -> Result<usize> {
        Self::write(&self.shared(), handle, offset, data, append)
    }
    fn allocate(&self, handle: HandleId, mode: u32, offset: u64, length: u64) -> Result<()> {
        Self::allocate(self, handle, mode, offset, length)
    }
    fn copy(&self, from: (HandleId, u64), to: (HandleId, u64), length: u64) -> Result<usize> {
        Self::copy(self, from, to, length)
    }
    fn flush(&self, handle: HandleId, owner: u64) -> Result<()> {
        Self::flush(self, handle, owner)
    }
    fn sync(&self, handle: HandleId, data_only: bool) -> Result<()> {
        Self::sync(self, handle, data_only)
    }
    fn sync_directory(&self, caller: Caller, node: NodeId, data_only: bool) -> Result<()> {
        Self::sync_directory(self, caller, node, data_only)
    }
    fn paths_open_for_writing(&self) -> Vec<PathBuf> {
        Self::paths_open_for_writing(self)
    }
    fn lock(&self, request: LockRequest, interrupted: Option<&AtomicBool>) -> Result<()> {
        Self::lock(self, request, interrupted)
    }
    fn test_lock(&self, handle: HandleId, owner: u64, range: RangeLock) -> Result<RangeLock> {
        Self::test_lock(self, handle, owner, range)
    }
}
