//! Changes to a file's data. Each goes straight to the source, and is done when the source says so.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::node::Pages;
use super::{Caller, Fs, HandleId, NodeId, Result};
use crate::source::{Errno, SourceFile};

/// The most that one request can report as copied.
const MAX_COPY: u64 = 1 << 30;

impl Fs {
    /// Runs `change` on the handle's descriptor. Even one that fails may have changed the file.
    pub(super) fn change_data<T>(&self, id: HandleId, change: impl FnOnce(&SourceFile) -> Result<T>) -> Result<T> {
        let handle = self.handles.files.get(id)?;
        let file = handle.writer.as_ref().ok_or(Errno::BADF)?;
        if !handle.has_written.swap(true, Relaxed)
            && let Some(open) = self.nodes.lock().open.get_mut(&handle.node)
        {
            open.dirty_handles += 1;
        }
        let result = change(file);
        let mut nodes = self.nodes.lock();
        nodes.expire(handle.node);
        let is_set_id = nodes.get(handle.node).is_ok_and(|node| node.attrs.mode & (libc::S_ISUID | libc::S_ISGID) != 0);
        drop(nodes);
        if is_set_id {
            // The source may have cleared the bits, and after a write the kernel only doubts size and times.
            self.tell_kernel(|kernel| kernel.expire_attrs(handle.node));
        }
        result
    }

    pub fn write(self: &Arc<Self>, handle: HandleId, offset: u64, data: &[u8], append: bool) -> Result<usize> {
        let written = self.change_data(handle, |file| file.write(offset, data, append));
        if written != Ok(data.len()) {
            // The kernel copied all of it into its pages before it asked us.
            let node = self.handles.files.get(handle)?.node;
            self.nodes.lock().get_mut(node)?.pages = Pages::Stale;
            self.drop_stale_pages_soon(node);
        }
        written
    }

    pub fn allocate(&self, handle: HandleId, mode: u32, offset: u64, length: u64) -> Result<()> {
        self.change_data(handle, |file| file.allocate(mode, offset, length))
    }

    pub fn copy(
        &self,
        (from, from_offset): (HandleId, u64),
        (to, offset): (HandleId, u64),
        length: u64,
    ) -> Result<usize> {
        let from = self.handles.files.get(from)?;
        let from = from.writer.clone().map_or_else(|| self.reader(&from.user, from.node), Ok)?;
        self.change_data(to, |file| file.copy_from(&from, from_offset, offset, length.min(MAX_COPY) as usize))
    }

    /// Runs at each `close`: drops the process's record locks, and reports the source's late errors.
    pub fn flush(&self, id: HandleId, owner: u64) -> Result<()> {
        let handle = self.handles.files.get(id)?;
        let flushed = handle.writer.as_ref().map_or(Ok(()), |file| file.flush());
        self.locks.release_records(handle.node, owner);
        flushed
    }

    /// The files that may have dirty pages in a shared mapping.
    pub fn paths_open_for_writing(&self) -> Vec<PathBuf> {
        let nodes = self.nodes.lock();
        let written = nodes.open.iter().filter(|(_, open)| !open.writers.is_empty());
        written.filter_map(|(node, _)| nodes.path(*node).ok()).collect()
    }

    pub fn sync(&self, id: HandleId, data_only: bool) -> Result<()> {
        if self.config.read_only {
            return Ok(());
        }
        let handle = self.handles.files.get(id)?;
        handle.writer.clone().map_or_else(|| self.reader(&handle.user, handle.node), Ok)?.sync(data_only)
    }

    pub fn sync_directory(&self, caller: Caller, node: NodeId, data_only: bool) -> Result<()> {
        if self.config.read_only { Ok(()) } else { self.open_dir(&self.user(caller), node)?.sync(data_only) }
    }
}
