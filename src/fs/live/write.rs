//! Changes to a file's data. Each goes straight to the source, and is done when the source says so.

use super::Live;
use crate::fs::{HandleId, Kernel, Result};
use crate::source::{Errno, SourceFile};

/// The most that one request can report as copied.
const MAX_COPY: u64 = 1 << 30;

impl Live {
    /// Runs `change` on the handle's descriptor. Even one that fails may have changed the file.
    pub(super) fn change_data<T>(&self, id: HandleId, change: impl FnOnce(&SourceFile) -> Result<T>) -> Result<T> {
        let handle = self.handles.get(id)?;
        let file = handle.writer.as_ref().ok_or(Errno::BADF)?;
        if !handle.has_written() {
            // Under one lock, or a close in between would count it out before it was counted in.
            let mut nodes = self.nodes.lock();
            if let Some(open) = nodes.open_state_mut(handle.node).filter(|_| self.handles.note_write(id)) {
                open.note_first_write();
            }
        }
        let result = change(file);
        let mut nodes = self.nodes.lock();
        nodes.expire(handle.node);
        let is_set_id = nodes.get(handle.node).is_ok_and(|node| node.attrs.mode & (libc::S_ISUID | libc::S_ISGID) != 0);
        drop(nodes);
        if is_set_id {
            // The source may have cleared the bits, and after a write the kernel only doubts size and times.
            self.context.kernel.expire_attrs(handle.node);
        }
        result
    }

    pub(super) fn write_through(&self, handle: HandleId, offset: u64, data: &[u8], append: bool) -> Result<usize> {
        let written = self.change_data(handle, |file| file.write(offset, data, append));
        if written != Ok(data.len()) {
            // The kernel copied all of it into its pages before it asked us.
            let node = self.handles.get(handle)?.node;
            self.nodes.lock().get_mut(node)?.pages.spoil();
            self.drop_stale_pages_soon(node);
        }
        written
    }

    pub(super) fn copy_range(&self, from: (HandleId, u64), to: (HandleId, u64), length: u64) -> Result<usize> {
        let origin = self.descriptor_of(&*self.handles.get(from.0)?)?;
        self.change_data(to.0, |file| file.copy_from(&origin, from.1, to.1, length.min(MAX_COPY) as usize))
    }
}
