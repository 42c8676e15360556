//! The files and directories that are open on a live mount. An immutable mount needs no handles.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::directories::Snapshot;
use super::{HandleId, NodeId, Result};
use crate::source::{Errno, SourceFile, User};

pub struct FileHandle {
    pub node: NodeId,
    pub user: User,
    /// Only a writer has a descriptor of its own; readers share the pool's.
    pub writer: Option<Arc<SourceFile>>,
    pub is_readable: bool,
    /// The node's `changed` time, if the file was settled when opened. Once the handle is used, the
    /// kernel has dropped any older pages.
    pub settled_version: Option<u64>,
    pub has_written: AtomicBool,
}

/// The names that a directory had when this handle began reading it.
pub type DirHandle = Mutex<Option<Arc<Snapshot>>>;

#[derive(Default)]
pub struct Handles {
    pub files: Table<FileHandle>,
    pub directories: Table<DirHandle>,
}

pub struct Table<T> {
    handles: Mutex<HashMap<HandleId, Arc<T>>>,
    last_id: AtomicU64,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { handles: Mutex::default(), last_id: AtomicU64::new(HandleId::NONE.0) }
    }
}

impl<T> Table<T> {
    pub fn insert(&self, handle: T) -> HandleId {
        let id = HandleId(self.last_id.fetch_add(1, Relaxed) + 1);
        self.handles.lock().insert(id, Arc::new(handle));
        id
    }

    pub fn get(&self, id: HandleId) -> Result<Arc<T>> {
        self.handles.lock().get(&id).cloned().ok_or(Errno::BADF)
    }

    pub fn remove(&self, id: HandleId) -> Option<Arc<T>> {
        self.handles.lock().remove(&id)
    }
}
