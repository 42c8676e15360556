//! What a node has while it is open.

use std::path::Path;
use std::sync::Arc;

use super::handles::FileHandle;
use super::saved::SavedRecord;
use crate::cache::Key;
use crate::source::{Attrs, SourceFile};

#[derive(Default)]
pub struct OpenState {
    handles: u32,
    /// Handles that have written. Some sources show a write in the version only when it is closed.
    dirty_handles: u32,
    writers: Vec<Arc<SourceFile>>,
    /// Opened for reading before the file lost its name or its permissions.
    pinned: Option<Arc<SourceFile>>,
    /// The keeper's duplicate of a reader's descriptor, which a successor pins.
    pub backup: Option<SavedRecord>,
    /// Opened from the cache alone, as this, which still finds its blocks once the name is gone.
    pub cached_as: Option<(Arc<Path>, Attrs)>,
    /// Whether it has been opened in the source since, or that has been tried.
    has_sought_descriptor: bool,
    /// Its latest version that is no longer in the source, to be evicted first once nobody reads it.
    pub outdated: Option<(Arc<Path>, Attrs)>,
    pub cacheable: Option<Arc<Cacheable>>,
    /// Those that wait for the kernel to learn that the file has shrunk.
    pub reads_awaiting_size: u32,
}

/// A settled version of a file, as the caches know it.
pub struct Cacheable {
    pub key: Key,
    pub path: Arc<Path>,
    pub attrs: Attrs,
    /// Whether the mode bits let others search every directory above it.
    pub is_reachable: bool,
    /// The node's `checked` time when this was worked out.
    pub checked: u64,
}

impl OpenState {
    pub fn add(&mut self, handle: &FileHandle) {
        self.handles += 1;
        self.dirty_handles += u32::from(handle.has_written());
        self.writers.extend(handle.writer.clone());
    }

    /// True if it was the last.
    pub fn remove(&mut self, handle: &FileHandle) -> bool {
        self.handles -= 1;
        self.dirty_handles = self.dirty_handles.saturating_sub(handle.has_written().into());
        self.writers.retain(|writer| handle.writer.as_ref().is_none_or(|own| !Arc::ptr_eq(own, writer)));
        self.handles == 0
    }

    /// True once, and only for a file that was opened from the cache alone.
    pub fn begin_holding(&mut self) -> bool {
        self.cached_as.is_some() && !std::mem::replace(&mut self.has_sought_descriptor, true)
    }

    pub fn note_first_write(&mut self) {
        self.dirty_handles += 1;
    }

    pub fn is_dirty(&self) -> bool {
        self.dirty_handles > 0
    }

    pub fn has_readers(&self) -> bool {
        self.handles as usize > self.writers.len()
    }

    pub fn writer(&self) -> Option<Arc<SourceFile>> {
        self.writers.iter().find(|file| !file.is_disconnected()).cloned()
    }

    pub fn pinned(&self) -> Option<Arc<SourceFile>> {
        self.pinned.clone().filter(|file| !file.is_disconnected())
    }

    /// Gives the descriptor that it replaces, which must not be closed under a lock.
    #[must_use]
    pub fn pin(&mut self, file: Arc<SourceFile>) -> Option<Arc<SourceFile>> {
        self.pinned.replace(file)
    }

    /// Whether dropping this may wait for the source or the keeper.
    pub fn has_descriptors(&self) -> bool {
        self.pinned.is_some() || self.backup.is_some() || !self.writers.is_empty()
    }
}
