//! What to fetch before it is asked for.

use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ReadAheadMode {
    /// Ahead of sequential readers, and up to 8 times what a job has read from a slow source
    Auto,
    /// The same, but never a file that nobody has read from
    Sequential,
    /// Only what is asked for
    Off,
}

/// A running prefetch, as the command that started it sees it.
#[derive(Default)]
pub struct PrefetchHandle {
    pub progress: Mutex<Progress>,
    pub is_cancelled: AtomicBool,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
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
