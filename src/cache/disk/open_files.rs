//! The files of the large entries that are being read, kept open from one block to the next.

use std::fs::File;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use rustix::process::{Resource, getrlimit};

use super::sums::Sums;
use crate::cache::Key;

/// Any of them may have been unlinked since it was opened.
pub struct OpenEntry {
    pub sums: Sums,
    pub pieces: Option<File>,
    pub data: File,
}

impl OpenEntry {
    /// Whether the files still have their names, their lengths and a sound header.
    pub fn is_unchanged(&self) -> bool {
        let Ok(sums) = Sums::read(self.sums.key(), self.sums.file.clone()) else { return false };
        let Ok(data) = rustix::fs::fstat(&self.data) else { return false };
        sums.stat.st_nlink > 0 && data.st_nlink > 0 && sums.file_size() == Some(data.st_size as u64)
    }
}

/// Each key has one place, which it takes from whoever had it.
pub struct OpenFiles(Box<[ArcSwapOption<OpenEntry>]>);

impl Default for OpenFiles {
    fn default() -> Self {
        let places = getrlimit(Resource::Nofile).current.map_or(u64::MAX, |descriptors| descriptors / 64);
        Self((0..places.clamp(1, 128)).map(|_| ArcSwapOption::empty()).collect())
    }
}

impl OpenFiles {
    fn place(&self, key: Key) -> &ArcSwapOption<OpenEntry> {
        &self.0[key.prefix() as usize % self.0.len()]
    }

    pub fn get(&self, key: Key) -> Option<Arc<OpenEntry>> {
        self.place(key).load_full().filter(|entry| entry.sums.key() == key)
    }

    pub fn keep(&self, entry: Arc<OpenEntry>) {
        self.place(entry.sums.key()).store(Some(entry));
    }

    pub fn close(&self, key: Key) {
        if self.get(key).is_some() {
            self.place(key).store(None);
        }
    }

    /// An open file keeps its room even after another process has evicted it, so this is called often.
    pub fn close_all(&self) {
        for place in &self.0 {
            if place.load().is_some() {
                place.store(None);
            }
        }
    }
}
