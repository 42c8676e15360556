//! The trait: what takes a line or two is here, and the rest is in the files by subject.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use rustix::fs::{OFlags, RenameFlags, SeekFrom};
use tokio::sync::Notify;

use super::Live;
use super::reach::Intent;
use super::tree::LiveTree;
use crate::fs::{
    ACCESS_ACL, Caller, Context, DirEntry, Entry, Filesystem, HandleId, LockRequest, Needs, NodeId, Opened, ReadDone,
    Result, Stat, Touched, is_writing,
};
use crate::readahead::prefetch::walk::Tree;
use crate::source::access::{Reason, or_as_daemon};
use crate::source::{AttrChanges, NewEntry, RangeLock, User};

impl Filesystem for Live {
    fn context(&self) -> &Context {
        &self.context
    }

    fn needs(&self) -> Needs {
        Needs { sees_changes: true }
    }

    fn drain(&self, deadline: Instant) -> bool {
        self.context.read_ahead.stop();
        self.profiles.drain(deadline) & self.context.fetcher.drain(deadline)
    }

    fn path_of(&self, node: NodeId, name: Option<&OsStr>) -> Option<Arc<Path>> {
        let mut path = self.nodes.read().path(node).ok()?;
        path.extend(name);
        Some(path.into())
    }

    fn node_at(&self, path: &Path) -> Option<NodeId> {
        self.nodes.read().find(path)
    }

    fn refresh(&self, path: &Path) -> anyhow::Result<()> {
        self.reconcile_tree(path)
    }

    fn tree(&self, user: User) -> Box<dyn Tree + '_> {
        Box::new(LiveTree::new(self, user))
    }

    fn lists_attrs(&self) -> bool {
        !self.timeouts.is_default()
    }

    fn lose_reply(&self, touched: Touched) -> Option<Box<dyn Send>> {
        Some(Box::new(self.note_lost_reply(touched)))
    }

    fn inherit_change(&self, touched: Touched) {
        self.note_inherited_change(touched);
    }

    fn try_lookup(&self, caller: Caller, parent: NodeId, name: &OsStr) -> Option<Entry> {
        self.profiles.note_lookup(caller.into(), || self.path_of(parent, Some(name)));
        self.look_up_hinted(caller, parent, name)
    }

    fn lookup(&self, caller: Caller, parent: NodeId, name: &OsStr) -> Result<Entry> {
        self.look_up(caller, parent, name)
    }

    fn forget(&self, node: NodeId, lookups: u64) {
        let mut nodes = self.nodes.write();
        if nodes.forget(node, lookups) {
            self.timeouts.forget(node);
        }
    }

    fn try_stat(&self, _: Caller, node: NodeId) -> Option<Stat> {
        self.stat_without_source(node)
    }

    fn stat(&self, caller: Caller, node: NodeId) -> Result<Stat> {
        self.checked_stat(caller, node)
    }

    fn read_link(&self, caller: Caller, node: NodeId) -> Result<Vec<u8>> {
        let link = match self.take_just_looked_up(node) {
            Some(link) => link,
            None => Arc::new(self.open_node(caller, &self.user(caller, &[node]), node, OFlags::PATH, Intent::Look)?.0),
        };
        self.update(node, |state| {
            if !self.is_settled(state) {
                state.pages.note_uncached_read();
            }
        });
        Ok(self.by_name(caller, node, link.read_link())?.into_vec())
    }

    fn try_xattr(&self, node: NodeId, name: &OsStr) -> Option<Result<Vec<u8>>> {
        if name == ACCESS_ACL { self.known_acl(node) } else { None }
    }

    fn xattr(&self, caller: Caller, node: NodeId, name: &OsStr) -> Result<Vec<u8>> {
        self.get_xattr(caller, node, name)
    }

    fn xattr_names(&self, caller: Caller, node: NodeId) -> Result<Vec<u8>> {
        self.read_xattrs(caller, node, |file, user| file.xattr_names(user))
    }

    fn try_open(&self, caller: Caller, node: NodeId, flags: OFlags) -> Option<Opened> {
        self.context.read_ahead.hints.note_open(|| self.path_of(node, None));
        if !is_writing(flags) {
            self.profiles.note_read(caller.into(), 0..0, || self.path_of(node, None));
        }
        self.open_if_fresh(caller, node, flags)
    }

    fn open(&self, caller: Caller, node: NodeId, flags: OFlags) -> Result<Opened> {
        self.open_in_source(caller, node, flags)
    }

    fn read(&self, caller: Caller, node: NodeId, handle: HandleId, range: (u64, u32), done: ReadDone) {
        let (offset, length) = range;
        self.profiles
            .note_read(caller.into(), offset..offset.saturating_add(length.into()), || self.path_of(node, None));
        self.start_read(caller, handle, range, done);
    }

    fn seek(&self, caller: Caller, node: NodeId, to: SeekFrom) -> Result<u64> {
        self.checked_stat(caller, node)?;
        or_as_daemon(&self.user(caller, &[node]), Reason::AlreadyOpen, |user| self.reader(user, node))?.seek(to)
    }

    fn release(&self, handle: HandleId) -> Option<Box<dyn Send>> {
        self.close(handle)
    }

    fn try_open_directory(&self, node: NodeId) -> Option<HandleId> {
        self.recent_snapshot(node).map(|_| HandleId(self.saved_state.new_id()))
    }

    fn open_directory(&self, caller: Caller, node: NodeId) -> Result<HandleId> {
        if let Some(path) = self.path_of(node, None) {
            self.profiles.note_listing(caller.into(), &path);
        }
        self.open_to_list(caller, node)
    }

    fn read_directory(
        &self,
        caller: Caller,
        node: NodeId,
        handle: HandleId,
        offset: u64,
        bytes: usize,
    ) -> Result<Vec<DirEntry>> {
        self.list(caller, (node, handle), offset, bytes)
    }

    fn release_directory(&self, handle: HandleId) {
        self.snapshots.end_reading(handle);
    }

    fn set_attrs(&self, caller: Caller, node: NodeId, handle: Option<HandleId>, changes: &AttrChanges) -> Result<Stat> {
        self.change_attrs(caller, node, handle, changes)
    }

    fn set_xattr(&self, caller: Caller, node: NodeId, name: &OsStr, value: Option<(&[u8], u32)>) -> Result<()> {
        self.change_xattr(caller, node, name, value)
    }

    fn create(
        &self,
        caller: Caller,
        at: (NodeId, Option<&OsStr>),
        flags: OFlags,
        mode: (u32, u32),
    ) -> Result<(Entry, Opened)> {
        self.create_file(caller, at, flags, mode)
    }

    fn make(&self, caller: Caller, parent: NodeId, name: &OsStr, entry: &NewEntry) -> Result<Entry> {
        self.make_entry(caller, parent, name, entry)
    }

    fn link(&self, caller: Caller, node: NodeId, parent: NodeId, name: &OsStr) -> Result<Entry> {
        self.add_name(caller, node, parent, name)
    }

    fn remove(&self, caller: Caller, parent: NodeId, name: &OsStr, is_dir: bool) -> Result<()> {
        self.remove_name(caller, parent, name, is_dir)
    }

    fn rename(&self, caller: Caller, from: (NodeId, &OsStr), to: (NodeId, &OsStr), flags: RenameFlags) -> Result<()> {
        self.move_name(caller, from, to, flags)
    }

    fn write(&self, handle: HandleId, offset: u64, data: &[u8], append: bool) -> Result<usize> {
        self.write_through(handle, offset, data, append)
    }

    fn allocate(&self, handle: HandleId, mode: u32, offset: u64, length: u64) -> Result<()> {
        self.allocate_range(handle, mode, offset, length)
    }

    fn copy(&self, from: (HandleId, u64), to: (HandleId, u64), length: u64) -> Result<usize> {
        self.copy_range(from, to, length)
    }

    fn flush(&self, handle: HandleId, owner: u64) -> Result<()> {
        let handle = self.handles.get(handle)?;
        let flushed = handle.writer.as_ref().map_or(Ok(()), |file| file.flush());
        self.lock_owners.release_records(handle.node, owner);
        flushed
    }

    fn sync(&self, handle: HandleId, data_only: bool) -> Result<()> {
        if self.config().read_only { Ok(()) } else { self.descriptor_of(&*self.handles.get(handle)?)?.sync(data_only) }
    }

    fn sync_directory(&self, caller: Caller, node: NodeId, data_only: bool) -> Result<()> {
        if self.config().read_only { Ok(()) } else { self.open_dir(&self.user(caller, &[node]), node)?.sync(data_only) }
    }

    fn paths_open_for_writing(&self) -> Vec<PathBuf> {
        let written = self.handles.nodes().into_iter().filter(|(_, state)| state.lock().writer().is_some());
        written.filter_map(|(node, _)| self.nodes.read().path(node).ok()).collect()
    }

    fn lock_now(&self, request: LockRequest) -> Result<()> {
        self.set_lock_after_releases(request)
    }

    fn try_lock(&self, request: LockRequest) -> Result<()> {
        self.set_lock(request)
    }

    fn lock_releases(&self) -> Option<Arc<Notify>> {
        Some(self.lock_owners.released.clone())
    }

    fn abandon_lock(&self, request: LockRequest) {
        self.undo_lock(request);
    }

    fn test_lock(&self, handle: HandleId, owner: u64, range: RangeLock) -> Result<RangeLock> {
        self.conflicting_lock(handle, owner, range)
    }
}
