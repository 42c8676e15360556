//! The flags in force, as far as advice depends on them. A trace stores them as `warmfs_settings`.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Flags {
    pub source: String,
    /// In a run with `--writable` directories too.
    pub immutable: bool,
    pub trust_listings: bool,
    pub lookahead: bool,
    #[serde(deserialize_with = "crate::text::whole")]
    pub disk_size: Option<u64>,
    /// As typed after `--eviction`.
    pub eviction: String,
    pub remote: bool,
    /// As typed after `--read-ahead`.
    pub read_ahead: Option<String>,
}
