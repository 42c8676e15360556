//! The one record of the index that is not about a single file: its totals, and how far they can be believed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cache::block::checksum;

const ALL_SHARDS: u16 = u16::MAX;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    /// What the listed entries take.
    pub entry_bytes: u64,
    pub entries: u64,
    pub ghosts: u64,
    pub pins: u64,
    /// The room that each process may fill before it lists what it wrote, by the process's id in `users`.
    pub allowances: BTreeMap<u64, u64>,
    /// The allowances of processes that died. A scan finds what they wrote.
    pub abandoned_bytes: u64,
    pub directory_bytes: u64,
    /// Of the directories and of the log of pins, when the index last knew of every change to them.
    pub directory_fingerprint: u64,
    pub pins_fingerprint: u64,
    /// False while the directories may hold any amount that is not listed.
    pub is_counted: bool,
    /// A bit for each directory that the current scan has yet to list.
    pub unscanned_shards: u16,
    pub scan_number: u64,
    /// What the cache may take since a write exceeded the quota, and when that was. 0 is "never".
    pub quota_cap: u64,
    pub quota_exceeded: u64,
}

impl State {
    pub fn encode(&self) -> Vec<u8> {
        // Only a full buffer could make it fail, and a vector has no end.
        let mut bytes = postcard::to_stdvec(self).unwrap_or_default();
        bytes.extend(checksum(&[&bytes]).to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (fields, sum) = bytes.split_last_chunk()?;
        if u64::from_le_bytes(*sum) != checksum(&[fields]) {
            return None;
        }
        postcard::from_bytes(fields).ok()
    }

    pub fn begin_scan(&mut self) {
        self.unscanned_shards = ALL_SHARDS;
        self.scan_number = self.scan_number.wrapping_add(1);
    }

    pub fn is_scanning(&self) -> bool {
        self.unscanned_shards != 0
    }

    pub fn promised_bytes(&self) -> u64 {
        self.allowances.values().fold(0, |total, bytes| total.saturating_add(*bytes))
    }
}
