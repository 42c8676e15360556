//! How far a prefetch has come, for the command that started it.

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::fetch::{Cancel, Outcome};
use crate::stats::Tier;

const MAX_MESSAGES: usize = 20;

/// A running prefetch, as the command that started it sees it.
#[derive(Default)]
pub struct PrefetchHandle {
    pub progress: Mutex<Progress>,
    pub is_cancelled: Cancel,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Progress {
    pub files_found: u64,
    pub bytes_found: u64,
    pub files_done: u64,
    pub bytes_done: u64,
    pub bytes_from_source: u64,
    pub bytes_from_remote: u64,
    pub bytes_from_disk: u64,
    /// Refused by the disk tier, or with no disk tier to take them.
    pub bytes_not_on_disk: u64,
    pub bytes_in_no_tier: u64,
    pub bytes_kept_private: u64,
    pub failed_paths: u64,
    pub failed_puts: u64,
    pub has_disk: bool,
    /// The first few failures.
    pub messages: Vec<String>,
}

impl Progress {
    pub(super) fn note_file(&mut self, size: u64) {
        self.files_found += 1;
        self.bytes_found += size;
    }

    /// `outcome` is `None` for a block that no tier would have kept. `is_private` if it may not go to the remote.
    pub(super) fn note_block(&mut self, bytes: u64, outcome: Option<&Outcome>, is_private: bool) {
        self.bytes_done += bytes;
        match outcome.map(|outcome| outcome.from) {
            Some(Tier::Source) => self.bytes_from_source += bytes,
            Some(Tier::Http) => self.bytes_from_remote += bytes,
            Some(Tier::Disk) => self.bytes_from_disk += bytes,
            Some(Tier::Memory) | None => {}
        }
        let is_on_disk = outcome.is_some_and(|outcome| outcome.is_on_disk);
        let is_on_remote = outcome.is_some_and(|outcome| outcome.remote == Ok(true));
        if !is_on_disk {
            self.bytes_not_on_disk += bytes;
        }
        if !is_on_disk && !is_on_remote {
            self.bytes_in_no_tier += bytes;
        }
        if is_private && !is_on_remote {
            self.bytes_kept_private += bytes;
        }
        if let Some(Outcome { remote: Err(cause), .. }) = outcome {
            self.note_failed_put(cause);
        }
    }

    pub(super) fn note_failed_path(&mut self, message: String) {
        self.failed_paths += 1;
        if self.messages.len() < MAX_MESSAGES {
            self.messages.push(message);
        }
    }

    pub(super) fn note_failed_put(&mut self, cause: &str) {
        self.failed_puts += 1;
        if self.failed_puts == 1 {
            self.messages.push(format!("a PUT failed: {cause}"));
        }
    }
}
