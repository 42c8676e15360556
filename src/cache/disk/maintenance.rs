//! `warmfs cache`: looks at a cache directory as one more process sharing it, so mounts may go on.
//!
//! It goes by the files themselves, so it also works while the index is locked or cannot be written.

use std::cmp::Reverse;
use std::io;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use serde::Serialize;

use super::directory::{self, Directory};
use super::files::{Part, SHARDS};
use super::health::Health;
use super::space::{Settings, Space, users};
use super::volume::Usage;
use super::{Limits, MinFree, large, pins, small};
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
    /// Only from [`info`]. The largest first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub directories: Option<Vec<SourceDirectory>>,
}

/// What the cache holds of one source directory.
#[derive(Serialize)]
pub struct SourceDirectory {
    /// `None` for the entries that the index has only from a scan.
    pub path: Option<String>,
    pub entries: u64,
    pub bytes: u64,
    /// Seconds since 1970. `None` if no job has read any of it.
    pub last_used: Option<u64>,
}

pub fn info(cache_dir: &Path) -> anyhow::Result<Survey> {
    let Some(directory) = open(cache_dir)? else {
        return Ok(Survey { directories: Some(Vec::new()), ..Survey::default() });
    };
    let directories = source_directories(cache_dir).unwrap_or_else(|error| {
        log::warn!("cannot tell which directories the cache in {} holds: {error}", cache_dir.display());
        Vec::new()
    });
    Ok(Survey { directories: Some(directories), ..survey(&directory, |_| false)? })
}

/// Removes the entries that are damaged or unreadable.
pub fn verify(cache_dir: &Path) -> anyhow::Result<Survey> {
    let Some(directory) = open(cache_dir)? else { return Ok(Survey::default()) };
    let survey = survey(&directory, |key| !is_sound(&directory, key).unwrap_or(false))?;
    rescan(cache_dir);
    Ok(survey)
}

/// Removes every entry and every pin.
pub fn clear(cache_dir: &Path) -> anyhow::Result<Survey> {
    let Some(directory) = open(cache_dir)? else { return Ok(Survey::default()) };
    let survey = survey(&directory, |_| true)?;
    pins::clear(&directory.files).context("cannot drop the pins")?;
    rescan(cache_dir);
    Ok(survey)
}

/// `None` if there is no cache.
fn open(cache_dir: &Path) -> anyhow::Result<Option<Directory>> {
    if !directory::path_in(cache_dir).exists() {
        ensure!(cache_dir.is_dir() || !cache_dir.try_exists()?, "{} is not a directory", cache_dir.display());
        return Ok(None);
    }
    let health = Arc::new(Health::new(cache_dir));
    Directory::open(cache_dir, &health).map(Some).with_context(|| directory::unusable(cache_dir))
}

fn index_of(cache_dir: &Path) -> Space {
    let no_limits = Limits { size: None, min_free: MinFree::Bytes(0) };
    Space::new(&directory::path_in(cache_dir), Settings::new(no_limits, Eviction::Lru))
}

fn rescan(cache_dir: &Path) {
    let index = index_of(cache_dir);
    index.request_scan();
    // Otherwise the next mount finds that files have gone.
    let _ = index.bring_up_to_date();
}

fn source_directories(cache_dir: &Path) -> io::Result<Vec<SourceDirectory>> {
    let index = index_of(cache_dir);
    index.bring_up_to_date()?;
    let mut directories = Vec::new();
    for source in index.usage_by_source()? {
        directories.push(SourceDirectory {
            path: source.path.map(|path| path.to_string_lossy().into_owned()),
            entries: source.entries,
            bytes: source.bytes,
            last_used: source.last_used.map(|nanoseconds| nanoseconds / 1_000_000_000),
        });
    }
    directories.sort_by_key(|directory| (Reverse(directory.bytes), directory.path.clone()));
    Ok(directories)
}

/// Counts what there is before it is removed.
fn survey(directory: &Directory, should_remove: impl Fn(Key) -> bool) -> anyhow::Result<Survey> {
    let files = &directory.files;
    let pins = pins::read(files).context("cannot read the pins")?;
    let mut survey = Survey {
        bytes: own_bytes(directory)?,
        in_use: users::is_in_use(files),
        pinned_files: pins.len() as u64,
        pinned_bytes: pins.values().fold(0, |total, size| total.saturating_add(*size)),
        ..Survey::default()
    };
    for shard in SHARDS {
        for key in files.list(shard)?.into_keys() {
            survey.entries += 1;
            survey.bytes += files.entry(key).usage().bytes;
            if should_remove(key) {
                survey.removed_entries += 1;
                survey.removed_bytes += directory.remove_entry(key).context("cannot remove an entry")?.bytes;
            }
        }
    }
    Ok(survey)
}

/// What the cache takes besides its entries.
fn own_bytes(directory: &Directory) -> io::Result<u64> {
    let mut bytes = 0;
    for file in rustix::fs::Dir::read_from(&directory.files.root)? {
        let file = file?;
        if let Ok(name) = file.file_name().to_str()
            && name != ".."
            && let Ok(stat) = directory.files.stat_name(name)
        {
            bytes += Usage::of(&stat).bytes;
        }
    }
    Ok(bytes)
}

fn is_sound(directory: &Directory, key: Key) -> io::Result<bool> {
    let files = &directory.files;
    if let Some(file) = files.open_part(key, Part::Small, directory.direct)? {
        return Ok(small::decode(directory, &file, &Address::record(key))?.is_some());
    }
    if let Some(is_sound) = large::is_sound(directory, key)? {
        return Ok(is_sound);
    }
    // Some files without the others are no entry, and so no damage: each eviction passes through that state,
    // and so does a writer, who holds the lock meanwhile.
    if let Some(_lock) = directory.locks.lock_entry(key)
        && (files.stat(key, Part::Sums).is_err() || files.stat(key, Part::Data).is_err())
        && files.stat(key, Part::Small).is_err()
    {
        directory.remove_entry(key)?;
    }
    Ok(true)
}
