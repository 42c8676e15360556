//! The files that are open.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::custody::{Custody, Estate, Kept};
use super::nodes::Nodes;
use crate::fs::table::{Kind, MAX_VALUE};
use crate::fs::{HandleId, NodeId, Result};
use crate::sharded::Sharded;
use crate::source::{Errno, SourceFile, User};

/// How much of a record the user may take, and how much the path.
const FIELD_ROOM: usize = MAX_VALUE / 2 - 16;

pub struct FileHandle {
    pub node: NodeId,
    pub user: User,
    /// Only a writer has a descriptor of its own; readers share the pool's.
    pub writer: Option<Arc<SourceFile>>,
    pub is_readable: bool,
    /// The node's `changed` time, if the file was settled when opened. Once the handle is used, the
    /// kernel has dropped any older pages.
    pub settled_version: Option<u64>,
    has_written: AtomicBool,
}

/// A handle as the table holds it, marked once it has written. A later release must be able to read this.
#[derive(Deserialize, Serialize)]
struct Record {
    node: NodeId,
    user: Vec<u8>,
    is_readable: bool,
    cached_as: Option<Vec<u8>>,
}

pub struct Handles {
    custody: Arc<Custody>,
    open: Sharded<FxHashMap<HandleId, (Arc<FileHandle>, Kept)>>,
}

impl FileHandle {
    pub fn new(node: NodeId, user: User, writer: Option<Arc<SourceFile>>, is_readable: bool) -> Self {
        Self { node, user, writer, is_readable, settled_version: None, has_written: AtomicBool::new(false) }
    }

    pub fn has_written(&self) -> bool {
        self.has_written.load(Relaxed)
    }
}

impl Handles {
    /// Also opens their nodes again.
    pub fn restore(custody: &Arc<Custody>, estate: &mut Estate, nodes: &mut Nodes) -> Self {
        let handles = Self { custody: custody.clone(), open: Sharded::default() };
        for (mut kept, record, has_written) in custody.inherit::<Record>(Kind::FILE_HANDLE) {
            let Some(user) = User::from_bytes(&record.user) else { continue };
            let Ok(node) = nodes.get_mut(record.node) else { continue };
            // Our predecessor may have known them to be.
            node.pages.spoil();
            let writer = estate.claim(&mut kept, nodes.path(record.node).unwrap_or_default().into(), user.clone());
            let handle = FileHandle::new(record.node, user, writer, record.is_readable);
            handle.has_written.store(has_written, Relaxed);
            let cached_as = record.cached_as.map(|path| Path::new(std::ffi::OsStr::from_bytes(&path)).into());
            nodes.note_opened(&handle, cached_as);
            handles.insert(handle, kept);
        }
        for (mut kept, node, _) in custody.inherit::<NodeId>(Kind::READER_BACKUP) {
            let path = nodes.path(node).unwrap_or_default().into();
            if let Some(open) = nodes.open_state_mut(node).filter(|open| open.backup.is_none())
                && let Some(file) = estate.claim(&mut kept, path, User::default())
            {
                let _none = (open.pin(file), open.backup.replace(kept));
            }
        }
        handles
    }

    /// Makes a handle outlast this process. Waits for the keeper if it is a writer's.
    pub fn keep(&self, handle: &FileHandle, cached_as: Option<&Path>) -> Result<Kept> {
        let cached_as = cached_as.map(|path| path.as_os_str().as_bytes()).filter(|path| path.len() <= FIELD_ROOM);
        let (node, user, is_readable) = (handle.node, handle.user.to_bytes(FIELD_ROOM), handle.is_readable);
        let record = Record { node, user, is_readable, cached_as: cached_as.map(Vec::from) };
        self.custody.keep(Kind::FILE_HANDLE, &record, handle.writer.as_deref())
    }

    pub fn insert(&self, handle: FileHandle, kept: Kept) -> HandleId {
        let id = HandleId(kept.id);
        self.open.lock(&id).insert(id, (Arc::new(handle), kept));
        id
    }

    pub fn get(&self, id: HandleId) -> Result<Arc<FileHandle>> {
        self.open.lock(&id).get(&id).map(|(handle, _)| handle.clone()).ok_or(Errno::BADF)
    }

    /// Notes that the handle is about to write. True the first time.
    pub fn note_write(&self, id: HandleId) -> bool {
        let open = self.open.lock(&id);
        open.get(&id)
            .filter(|(handle, _)| !handle.has_written.swap(true, Relaxed))
            .map(|(_, kept)| kept.mark())
            .is_some()
    }

    pub fn remove(&self, id: HandleId) -> Option<(Arc<FileHandle>, Kept)> {
        let removed = self.open.lock(&id).remove(&id);
        removed.inspect(|(_, kept)| kept.disown())
    }
}
