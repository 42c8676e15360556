//! Changes to a file's data. Each goes straight to the source, and is done when the source says so.

use super::Live;
use crate::fs::{HandleId, Kernel, Result};
use crate::source::{Errno, SourceFile};

/// The most that one request can report as copied.
const MAX_COPY: u64 = 1 << 30;

impl Live {
    /// Runs `change` on the handle's descriptor. Even one that fails may have changed the file.
    fn change_data<T>(&self, id: HandleId, change: impl FnOnce(&SourceFile) -> Result<T>) -> Result<T> {
        let handle = self.handles.get(id)?;
        let file = handle.writer.as_ref().ok_or(Errno::BADF)?;
        if !handle.has_written() {
            // Under one lock, or a close in between would count it out before it was counted in.
            let mut state = handle.state.lock();
            if let Some(open) = state.open.as_mut()
                && self.handles.note_write(id)
            {
                open.note_first_write();
            }
        }
        let result = change(file);
        let mut state = handle.state.lock();
        state.expire();
        let is_set_id = state.attrs.mode & (libc::S_ISUID | libc::S_ISGID) != 0;
        drop(state);
        if is_set_id {
            // The source may have cleared the bits, and after a write the kernel only doubts size and times.
            self.context.kernel.expire_attrs(handle.node);
        }
        result
    }

    /// The kernel grows the file by itself when it hears that bytes up to `end` have been written.
    fn note_written_up_to(&self, id: HandleId, end: u64) {
        if let Ok(handle) = self.handles.get(id) {
            handle.state.lock().pages.note_grown(end);
        }
    }

    pub(super) fn write_through(&self, id: HandleId, offset: u64, data: &[u8], append: bool) -> Result<usize> {
        let written = self.change_data(id, |file| file.write(offset, data, append));
        if let Ok(length) = written {
            self.note_written_up_to(id, offset + length as u64);
        }
        if written != Ok(data.len()) {
            // The kernel copied all of it into its pages before it asked us.
            let handle = self.handles.get(id)?;
            handle.state.lock().pages.spoil();
            self.drop_stale_pages_soon(handle.node, &handle.state);
        }
        written
    }

    pub(super) fn allocate_range(&self, id: HandleId, mode: u32, offset: u64, length: u64) -> Result<()> {
        self.change_data(id, |file| file.allocate(mode, offset, length))?;
        if mode & libc::FALLOC_FL_KEEP_SIZE as u32 == 0 {
            self.note_written_up_to(id, offset.saturating_add(length));
        }
        Ok(())
    }

    pub(super) fn copy_range(&self, from: (HandleId, u64), to: (HandleId, u64), length: u64) -> Result<usize> {
        let origin = self.descriptor_of(&*self.handles.get(from.0)?)?;
        let copied =
            self.change_data(to.0, |file| file.copy_from(&origin, from.1, to.1, length.min(MAX_COPY) as usize))?;
        if copied > 0 {
            self.note_written_up_to(to.0, to.1 + copied as u64);
        }
        Ok(copied)
    }
}
