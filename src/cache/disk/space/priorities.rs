//! Exceptions to the order of use: pinned entries are never evicted, and replaced versions go first.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::fstatvfs;

use super::{FILES_PER_WRITE, SCAN_PATIENCE, Space};
use crate::cache::block::TRAILER_SIZE;
use crate::cache::disk::directory::Directory;
use crate::cache::disk::pins::{self, PinLog, RECORD_SIZE, Record};
use crate::cache::disk::volume::{Headroom, at_least_zero, cost};
use crate::cache::disk::{hung, pieces, sums};
use crate::cache::{BLOCK_SIZE, Key};
use crate::text::size;

const MAX_QUEUED_DEMOTIONS: usize = 1 << 18;
/// The directories, the ledger, and what writes reserve beyond their need.
const OVERHEAD: u64 = 160 << 10;

#[derive(Debug, thiserror::Error)]
pub enum PinError {
    #[error(
        "all pinned files together need {}, but {limit} leaves the cache {}; change it, or drop pins with `warmfs evict`",
        size(*needed), size(*room)
    )]
    DoesNotFit { needed: u64, room: u64, limit: &'static str },
    #[error(
        "all pinned files together need {needed} inodes, but --min-free leaves the cache {room}; \
         change it, or drop pins with `warmfs evict`"
    )]
    TooManyFiles { needed: u64, room: u64 },
    #[error("cannot record pins in the cache directory: {0}")]
    Failed(#[from] io::Error),
}

/// The bytes and the inodes that a pinned file of this size takes.
fn footprint(size: u64) -> (u64, u64) {
    if size <= BLOCK_SIZE {
        (cost(size + TRAILER_SIZE as u64) + RECORD_SIZE, 1)
    } else {
        // One more page for the filesystem's map of the data.
        (cost(size).saturating_add(cost(sums::length(size)) + cost(pieces::length(size)) + RECORD_SIZE + 4096), 3)
    }
}

impl Space {
    pub fn pin(&self, directory: &Directory, mut files: Vec<(Key, u64)>) -> Result<(), PinError> {
        self.learn_of_others_entries(directory)?;
        let mut pins = directory.watchdog.lock(&self.evicting).ok_or_else(hung)?;
        self.publish_demotions(directory, &mut pins);
        let _lock = directory.locks.lock_pins();
        pins.catch_up(directory, &self.index)?;
        files.retain(|(key, size)| {
            directory.watchdog.note_progress();
            *size > 0 && !self.index.is_pinned(*key)
        });
        self.check_fit(directory, self.index.pins().chain(files.iter().copied()))?;
        let records: Vec<_> = files.into_iter().map(|(key, size)| Record::Pin(key, size)).collect();
        Ok(pins.append(directory, &self.index, &records)?)
    }

    /// Pinned files can only displace entries that we know of.
    fn learn_of_others_entries(&self, directory: &Directory) -> io::Result<()> {
        let scanned = directory.watchdog.wait(SCAN_PATIENCE, |pause| self.scanned.try_lock_for(pause));
        match scanned {
            Some(mut scanned) if *scanned != Some(directory.ledger.others()) => {
                self.scan_in_turn(directory, &mut scanned)
            }
            _ => Ok(()),
        }
    }

    fn check_fit(&self, directory: &Directory, pins: impl Iterator<Item = (Key, u64)>) -> Result<(), PinError> {
        let (needed, needed_files) = pins.fold((OVERHEAD, FILES_PER_WRITE as u64), |total, (_, size)| {
            directory.watchdog.note_progress();
            let (bytes, files) = footprint(size);
            (total.0.saturating_add(bytes), total.1 + files)
        });
        // All that the cache holds is either pinned, or yields.
        let disk = Headroom::of(&fstatvfs(&directory.root).map_err(io::Error::from)?, self.limits.min_free);
        let (room, limit) =
            match (self.limits.size, at_least_zero(disk.bytes + i128::from(directory.ledger.total().bytes()))) {
                (Some(cap), on_disk) if cap <= on_disk => (cap, "--disk-size"),
                (_, on_disk) => (on_disk, "--min-free"),
            };
        if needed > room {
            return Err(PinError::DoesNotFit { needed, room, limit });
        }
        let room = at_least_zero(disk.files + i128::from(self.index.entries()));
        if needed_files > room { Err(PinError::TooManyFiles { needed: needed_files, room }) } else { Ok(()) }
    }

    pub fn unpin(&self, directory: &Directory, keys: &[Key]) -> io::Result<()> {
        let mut pins = directory.watchdog.lock(&self.evicting).ok_or_else(hung)?;
        let _lock = directory.locks.lock_pins();
        pins.catch_up(directory, &self.index)?;
        let keys = keys.iter().inspect(|_| directory.watchdog.note_progress());
        let records: Vec<_> = keys.filter(|key| self.index.is_pinned(**key)).map(|key| Record::Unpin(*key)).collect();
        pins.append(directory, &self.index, &records)
    }

    pub fn unpin_all(&self, directory: &Directory) -> io::Result<()> {
        let mut log = directory.watchdog.lock(&self.evicting).ok_or_else(hung)?;
        pins::clear(directory)?;
        let _lock = directory.locks.share_pins();
        log.catch_up(directory, &self.index)
    }

    /// Other processes hear of it at the next [`Space::exchange_priorities`]. No I/O.
    pub fn demote(&self, key: Key) {
        let was_pinned = self.index.unpin(key);
        self.index.demote(key);
        if was_pinned || self.demotions.0.len() < MAX_QUEUED_DEMOTIONS {
            // We hold the receiver too.
            let _ = self.demotions.0.send((key, was_pinned));
        }
    }

    /// Tells other processes of our demotions, and learns of their pins and demotions.
    pub fn exchange_priorities(&self, directory: &Directory) -> io::Result<()> {
        let Some(mut pins) = directory.watchdog.lock(&self.evicting) else { return Ok(()) };
        self.publish_demotions(directory, &mut pins);
        if !pins.is_current(directory)? {
            let _lock = directory.locks.share_pins();
            pins.catch_up(directory, &self.index)?;
        }
        Ok(())
    }

    /// Never fails, since eviction must go on when the disk is too full for the log.
    pub(super) fn publish_demotions(&self, directory: &Directory, pins: &mut PinLog) {
        if self.demotions.1.is_empty() {
            return;
        }
        // Later mounts go by the files' times. Running ones have read those already, and need the log.
        let is_shared = self.is_shared.load(Relaxed) || directory.ledger.is_shared();
        let _lock = directory.locks.lock_pins();
        let caught_up = pins.catch_up(directory, &self.index);
        let publish = |(key, was_pinned)| {
            directory.watchdog.note_progress();
            let is_stored = directory.entry(key).backdate();
            // A scan or a failed eviction may have seen the old time meanwhile.
            self.index.demote(key);
            (was_pinned || self.index.is_pinned(key) || (is_stored && is_shared)).then_some(Record::Demote(key))
        };
        let records: Vec<_> = self.demotions.1.try_iter().take(self.demotions.1.len()).filter_map(publish).collect();
        if let Err(error) = caught_up.and_then(|()| pins.append(directory, &self.index, &records)) {
            log::warn!("cannot tell other mounts of replaced files in the disk cache: {error}");
        }
    }
}
