//! `warmfs cache`: looks at a cache directory as one more process sharing it, so mounts may go on.

use std::path::Path;

use anyhow::{Context, ensure};
use serde::Serialize;

use super::directory::{self, Directory, Part};
use super::io::{self, ALIGNMENT};
use super::large;
use crate::cache::block::entry_size;
use crate::cache::{Address, Key};

#[derive(Default, Serialize)]
pub struct Survey {
    pub entries: u64,
    /// Allocated bytes.
    pub bytes: u64,
    pub removed_entries: u64,
    pub removed_bytes: u64,
    pub in_use: bool,
}

pub fn info(cache_dir: &Path) -> anyhow::Result<Survey> {
    survey(cache_dir, |_, _| false)
}

/// Removes the entries that are damaged or unreadable.
pub fn verify(cache_dir: &Path) -> anyhow::Result<Survey> {
    survey(cache_dir, |directory, key| !is_sound(directory, key).unwrap_or(false))
}

pub fn clear(cache_dir: &Path) -> anyhow::Result<Survey> {
    survey(cache_dir, |_, _| true)
}

fn survey(cache_dir: &Path, should_remove: impl Fn(&Directory, Key) -> bool) -> anyhow::Result<Survey> {
    if !directory::path_in(cache_dir).exists() {
        ensure!(cache_dir.is_dir() || !cache_dir.try_exists()?, "{} is not a directory", cache_dir.display());
        return Ok(Survey::default());
    }
    let directory = Directory::open(cache_dir).with_context(|| directory::unusable(cache_dir))?;
    let mut survey = Survey { in_use: directory.ledger.is_shared(), ..Survey::default() };
    let bytes = directory.scan(|key, _| {
        survey.entries += 1;
        if should_remove(&directory, key) {
            survey.removed_entries += 1;
            survey.removed_bytes += directory.remove(key).bytes;
        }
    })?;
    Ok(Survey { bytes, ..survey })
}

fn is_sound(directory: &Directory, key: Key) -> std::io::Result<bool> {
    if let Some(file) = directory.open_part(key, Part::Small, directory.direct)? {
        let (address, length) = (Address::record(key), file.metadata()?.len());
        return Ok(length <= entry_size(address.length(), ALIGNMENT) as u64
            && io::read(&file, directory.direct, 0, length as usize)?.decode(&address, ALIGNMENT).is_some());
    }
    if let Some(is_sound) = large::is_sound(directory, key)? {
        return Ok(is_sound);
    }
    // Data without checksums is no entry, and so no damage: each eviction passes through that state,
    // and so does a writer, who holds the lock meanwhile.
    if let Some(_lock) = directory.locks.lock_entry(key)
        && directory.stat(key, Part::Sums).is_err()
        && directory.stat(key, Part::Data).is_ok()
    {
        directory.remove(key);
    }
    Ok(true)
}
