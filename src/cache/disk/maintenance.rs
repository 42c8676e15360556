//! `warmfs cache`: looks at a cache directory as one more process sharing it, so mounts may go on.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use serde::Serialize;

use super::buffers::ALIGNMENT;
use super::directory::{self, Directory, Part};
use super::index::Index;
use super::pins::{self, PinLog};
use super::{io, large, small};
use crate::cache::policy::Eviction;
use crate::cache::{Address, Key};

#[derive(Default, Serialize)]
pub struct Survey {
    pub entries: u64,
    /// Allocated bytes.
    pub bytes: u64,
    pub removed_entries: u64,
    pub removed_bytes: u64,
    pub in_use: bool,
    pub pinned_files: u64,
    /// The sizes of those files, stored yet or not.
    pub pinned_bytes: u64,
}

pub fn info(cache_dir: &Path) -> anyhow::Result<Survey> {
    survey(cache_dir, |_| Ok(()), |_, _| false)
}

/// Removes the entries that are damaged or unreadable.
pub fn verify(cache_dir: &Path) -> anyhow::Result<Survey> {
    survey(cache_dir, |_| Ok(()), |directory, key| !is_sound(directory, key).unwrap_or(false))
}

/// Removes every entry and every pin.
pub fn clear(cache_dir: &Path) -> anyhow::Result<Survey> {
    survey(cache_dir, pins::clear, |_, _| true)
}

/// Counts what there is before it is removed.
fn survey(
    cache_dir: &Path,
    change_pins: fn(&Directory) -> std::io::Result<()>,
    should_remove: impl Fn(&Directory, Key) -> bool,
) -> anyhow::Result<Survey> {
    if !directory::path_in(cache_dir).exists() {
        ensure!(cache_dir.is_dir() || !cache_dir.try_exists()?, "{} is not a directory", cache_dir.display());
        return Ok(Survey::default());
    }
    let directory = Directory::open(cache_dir, &Arc::default()).with_context(|| directory::unusable(cache_dir))?;
    let mut survey = Survey { in_use: directory.ledger.is_shared(), ..Survey::default() };
    let pins = read_pins(&directory).context("cannot read the pins")?;
    survey.pinned_files = pins.pin_count();
    survey.pinned_bytes = pins.pins().fold(0, |total, (_, size)| total.saturating_add(size));
    change_pins(&directory).context("cannot drop the pins")?;
    let bytes = directory.scan(|key, _| {
        survey.entries += 1;
        if should_remove(&directory, key) {
            survey.removed_entries += 1;
            survey.removed_bytes += directory.entry(key).remove().bytes;
        }
    })?;
    Ok(Survey { bytes, ..survey })
}

fn read_pins(directory: &Directory) -> std::io::Result<Index> {
    let (_lock, index) = (directory.locks.share_pins(), Index::new(Eviction::Lru));
    PinLog::default().catch_up(directory, &index)?;
    Ok(index)
}

fn is_sound(directory: &Directory, key: Key) -> std::io::Result<bool> {
    if let Some(file) = directory.open_part(key, Part::Small, directory.direct)? {
        let (address, length) = (Address::record(key), file.metadata()?.len());
        return Ok(length <= small::bytes(address.length())
            && io::read(&file, directory.direct, 0, length as usize)?.decode(&address, ALIGNMENT).is_some());
    }
    if let Some(is_sound) = large::is_sound(directory, key)? {
        return Ok(is_sound);
    }
    // One file without the other is no entry, and so no damage: each eviction passes through that state,
    // and so does a writer, who holds the lock meanwhile.
    if let Some(_lock) = directory.locks.lock_entry(key)
        && (directory.stat(key, Part::Sums).is_err() || directory.stat(key, Part::Data).is_err())
        && directory.stat(key, Part::Small).is_err()
    {
        directory.entry(key).remove();
    }
    Ok(true)
}
