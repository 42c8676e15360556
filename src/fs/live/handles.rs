//! The files that are open.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::node::SharedState;
use super::nodes::Nodes;
use super::saved::{InheritedDescriptors, SavedRecord, SavedState};
use crate::fs::table::{Kind, MAX_VALUE};
use crate::fs::{HandleId, NodeId, Result};
use crate::sharded::Sharded;
use crate::source::{Errno, SourceFile, User};

/// How much of a record the user may take, and how much the path.
const FIELD_ROOM: usize = MAX_VALUE / 2 - 24;

pub struct FileHandle {
    pub node: NodeId,
    pub state: SharedState,
    pub user: User,
    /// Only a writer has a descriptor of its own; readers share the pool's.
    pub writer: Option<Arc<SourceFile>>,
    pub is_readable: bool,
    /// Its reads bypass the kernel's pages.
    pub is_direct: bool,
    /// The process that opened it, if it can be mapped for writing and we know.
    pub process: u32,
    opened: Instant,
    /// The node's `changed` time, if the file was settled when opened. Once the handle is used, the
    /// kernel has dropped any older pages.
    pub settled_version: Option<u64>,
    has_written: AtomicBool,
}

/// A handle as the table holds it, marked once it has written.
#[derive(Deserialize, Serialize)]
struct Record {
    node: NodeId,
    user: Vec<u8>,
    flags: u32,
    process: u32,
    cached_as: Option<Vec<u8>>,
}

pub struct Handles {
    saved_state: Arc<SavedState>,
    open: Sharded<FxHashMap<HandleId, (Arc<FileHandle>, SavedRecord)>>,
}

impl FileHandle {
    pub fn new(node: NodeId, state: SharedState, user: User, writer: Option<Arc<SourceFile>>, flags: OFlags) -> Self {
        Self {
            node,
            state,
            user,
            writer,
            is_readable: !flags.contains(OFlags::WRONLY),
            is_direct: flags.contains(OFlags::DIRECT),
            process: 0,
            opened: Instant::now(),
            settled_version: None,
            has_written: AtomicBool::new(false),
        }
    }

    /// The process that may have dirtied pages through it. One that is closed at once writes its own back.
    pub fn mapper(&self) -> Option<u32> {
        let is_mappable = self.writer.is_some() && self.is_readable;
        (is_mappable && self.is_lasting()).then_some(self.process)
    }

    pub fn is_lasting(&self) -> bool {
        self.opened.elapsed() > Duration::from_secs(1)
    }

    pub fn has_written(&self) -> bool {
        self.has_written.load(Relaxed)
    }
}

impl Handles {
    /// Also opens their nodes again.
    pub fn restore(saved_state: &Arc<SavedState>, inherited: &mut InheritedDescriptors, nodes: &Nodes) -> Self {
        let handles = Self { saved_state: saved_state.clone(), open: Sharded::default() };
        for (mut saved, record, has_written) in saved_state.inherit::<Record>(Kind::FILE_HANDLE) {
            let Some(user) = User::from_bytes(&record.user) else { continue };
            let Ok(shared) = nodes.state(record.node) else { continue };
            let writer = inherited.claim(&mut saved, nodes.path(record.node).unwrap_or_default().into(), user.clone());
            let flags = OFlags::from_bits_retain(record.flags);
            let mut handle = FileHandle::new(record.node, shared.clone(), user, writer, flags);
            handle.process = record.process;
            handle.has_written.store(has_written, Relaxed);

            let mut state = shared.lock();
            // Our predecessor may have known them to be.
            state.pages.spoil();
            let attrs = state.attrs;
            let open = state.open.get_or_insert_default();
            open.add(&handle);
            if let Some(path) = record.cached_as {
                open.cached_as = Some((Path::new(OsStr::from_bytes(&path)).into(), attrs));
            }
            handles.insert(handle, saved);
        }
        for (mut saved, node, _) in saved_state.inherit::<NodeId>(Kind::READER_BACKUP) {
            let path = nodes.path(node).unwrap_or_default().into();
            if let Ok(mut state) = nodes.get(node)
                && let Some(open) = state.open.as_mut().filter(|open| open.backup.is_none())
                && let Some(file) = inherited.claim(&mut saved, path, User::default())
            {
                let _none = open.pin(file);
                open.backup = Some(saved);
            }
        }
        handles
    }

    /// Makes a handle outlast this process. Waits for the keeper if it is a writer's.
    pub fn save(&self, handle: &FileHandle, cached_as: Option<&Path>) -> Result<SavedRecord> {
        let cached_as = cached_as.map(|path| path.as_os_str().as_bytes()).filter(|path| path.len() <= FIELD_ROOM);
        let mut flags = OFlags::empty();
        flags.set(OFlags::WRONLY, !handle.is_readable);
        flags.set(OFlags::DIRECT, handle.is_direct);
        let record = Record {
            node: handle.node,
            user: handle.user.to_bytes(FIELD_ROOM),
            flags: flags.bits(),
            process: handle.process,
            cached_as: cached_as.map(Vec::from),
        };
        self.saved_state.save(Kind::FILE_HANDLE, &record, handle.writer.as_deref())
    }

    pub fn all(&self) -> Vec<Arc<FileHandle>> {
        let mut all = Vec::new();
        for shard in self.open.each() {
            all.extend(shard.values().map(|(handle, _)| handle.clone()));
        }
        all
    }

    /// Each node that is open, once.
    pub fn nodes(&self) -> FxHashMap<NodeId, SharedState> {
        let mut nodes = FxHashMap::default();
        for shard in self.open.each() {
            nodes.extend(shard.values().map(|(handle, _)| (handle.node, handle.state.clone())));
        }
        nodes
    }

    pub fn insert(&self, handle: FileHandle, saved: SavedRecord) -> HandleId {
        let id = HandleId(saved.id);
        self.open.lock(&id).insert(id, (Arc::new(handle), saved));
        id
    }

    pub fn get(&self, id: HandleId) -> Result<Arc<FileHandle>> {
        self.open.lock(&id).get(&id).map(|(handle, _)| handle.clone()).ok_or(Errno::BADF)
    }

    /// Notes that the handle is about to write. True the first time.
    pub fn note_write(&self, id: HandleId) -> bool {
        let open = self.open.lock(&id);
        let Some((handle, saved)) = open.get(&id) else { return false };
        let is_first = !handle.has_written.swap(true, Relaxed);
        if is_first {
            saved.mark();
        }
        is_first
    }

    pub fn remove(&self, id: HandleId) -> Option<(Arc<FileHandle>, SavedRecord)> {
        let removed = self.open.lock(&id).remove(&id);
        removed.inspect(|(_, saved)| saved.remove_record())
    }
}
