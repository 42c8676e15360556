//! What a live mount's open files leave for a successor: records in the table, and descriptors with the keeper.
//!
//! A descriptor is with the keeper before its record exists, and until after that has gone. So a kill at any moment
//! leaves at worst a descriptor that no record names, which the successor gives up.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::clock::monotonic_ns;
use crate::fs::table::{Kind, Table};
use crate::fs::{Handover, Keeper, Result};
use crate::source::{Errno, Source, SourceFile, User};

pub struct SavedState {
    table: Arc<Table>,
    keeper: Arc<dyn Keeper>,
    next_id: AtomicU64,
}

/// One record, and perhaps a descriptor. Both go when it is dropped, which waits if there is a descriptor.
pub struct SavedRecord {
    saved_state: Arc<SavedState>,
    kind: Kind,
    pub id: u64,
    has_descriptor: bool,
}

/// The descriptors that earlier processes left, until each is claimed.
pub struct InheritedDescriptors {
    source: Arc<Source>,
    saved_state: Arc<SavedState>,
    descriptors: HashMap<u64, OwnedFd>,
}

impl SavedState {
    pub fn take_over(
        Handover { table, descriptors, keeper }: Handover,
        source: &Arc<Source>,
    ) -> (Arc<Self>, InheritedDescriptors) {
        // From the clock, so that no id is used again: the kernel may send a close that was done already.
        let saved_state = Arc::new(Self { table, keeper, next_id: AtomicU64::new(monotonic_ns()) });
        (saved_state.clone(), InheritedDescriptors { source: source.clone(), saved_state, descriptors })
    }

    pub fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// Waits for the keeper only if there is a `file`.
    pub fn save(
        self: &Arc<Self>,
        kind: Kind,
        record: &impl Serialize,
        file: Option<&SourceFile>,
    ) -> Result<SavedRecord> {
        let id = self.new_id();
        if let Some(file) = file {
            self.keeper.hold(id, file.descriptor()).map_err(|_| Errno::MFILE)?;
        }
        let saved = SavedRecord { saved_state: self.clone(), kind, id, has_descriptor: file.is_some() };
        saved.update(record).map(|()| saved)
    }

    /// The records of a kind that an earlier process left, oldest first, each with whether it is marked.
    pub fn inherit<T: DeserializeOwned>(self: &Arc<Self>, kind: Kind) -> Vec<(SavedRecord, T, bool)> {
        let mut found = Vec::new();
        self.table.for_each(kind, |id, count, bytes| {
            if let Ok(record) = postcard::from_bytes(bytes) {
                found.push((id, record, count > 0));
            }
        });
        found.sort_unstable_by_key(|(id, ..)| *id);
        let saved = |id| SavedRecord { saved_state: self.clone(), kind, id, has_descriptor: false };
        found.into_iter().map(|(id, record, is_marked)| (saved(id), record, is_marked)).collect()
    }
}

impl SavedRecord {
    pub fn update(&self, record: &impl Serialize) -> Result<()> {
        self.saved_state.table.lock(self.kind, self.id).set(record).map_err(|_| Errno::NOMEM)
    }

    pub fn mark(&self) {
        self.saved_state.table.lock(self.kind, self.id).set_count(1);
    }

    /// Removes the record at once, for a caller who cannot wait for the rest.
    pub fn remove_record(&self) {
        self.saved_state.table.lock(self.kind, self.id).remove();
    }
}

impl Drop for SavedRecord {
    fn drop(&mut self) {
        self.remove_record();
        if self.has_descriptor {
            self.saved_state.keeper.release(self.id);
        }
    }
}

impl InheritedDescriptors {
    /// The descriptor that was kept with a record.
    pub fn claim(&mut self, saved: &mut SavedRecord, path: Arc<Path>, user: User) -> Option<Arc<SourceFile>> {
        let descriptor = self.descriptors.remove(&saved.id)?;
        saved.has_descriptor = true;
        Some(Arc::new(self.source.adopt(descriptor, path, user)))
    }

    /// Closes what nobody has claimed, and so drops its locks. May wait for the source.
    pub fn release_rest(self) {
        for id in self.descriptors.keys() {
            self.saved_state.keeper.release(*id);
        }
    }
}
