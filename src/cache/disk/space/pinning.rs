//! Pins: files that no process evicts, and that displace whatever is not pinned.

use std::io;

use super::Space;
use super::database::Result;
use super::index::IfMissing;
use super::room::FILES_PER_WRITE;
use super::update::Update;
use crate::cache::block::TRAILER_SIZE;
use crate::cache::disk::pins::{self, RECORD_SIZE, Record};
use crate::cache::disk::volume::{PAGE_SIZE, at_least_zero, cost};
use crate::cache::disk::{pieces, sums};
use crate::cache::{BLOCK_SIZE, Key};
use crate::text::size;

/// What writes reserve beyond their need, and a page or two for the log and the directories to grow by.
const MARGIN: u64 = 32 << 10;
/// A pinned file's record in the log, its rows in the index, and as much again for the index's journal.
const BOOKKEEPING: u64 = RECORD_SIZE + 256;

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
    let (bytes, files) = if size <= BLOCK_SIZE {
        (cost(size + TRAILER_SIZE as u64), 1)
    } else {
        // One more page for the filesystem's map of the data.
        (cost(size).saturating_add(cost(sums::length(size)) + cost(pieces::length(size)) + PAGE_SIZE), 3)
    };
    // Writers leave a share of the cache to the ghosts.
    (bytes.saturating_add(BOOKKEEPING + bytes / 128), files)
}

/// Why the pins that there are and the `new` ones do not fit together, if they do not.
fn find_misfit(update: &Update, new: &[(Key, u64)]) -> Result<Option<PinError>> {
    let tables = &update.transaction.tables;
    let mut needed = MARGIN;
    let mut needed_files = FILES_PER_WRITE as u64;
    for (_, size) in tables.pins()?.iter().chain(new) {
        let (bytes, files) = footprint(*size);
        needed = needed.saturating_add(bytes);
        needed_files += files;
    }
    // All that the cache holds is either pinned, or yields.
    let free = update.measure()?;
    let state = &tables.state;
    let taken = i128::from(state.entry_bytes) + i128::from(state.promised_bytes()) + i128::from(state.abandoned_bytes);
    let room = at_least_zero(free.bytes_for_writes() + taken);
    if needed > room {
        return Ok(Some(PinError::DoesNotFit { needed, room, limit: free.limit }));
    }
    let room = at_least_zero(free.files + i128::from(state.entries));
    Ok((needed_files > room).then_some(PinError::TooManyFiles { needed: needed_files, room }))
}

impl Space {
    /// Pins all of these files, none empty and each given once with its size, or none.
    pub fn pin(&self, files: &[(Key, u64)]) -> std::result::Result<(), PinError> {
        let misfit = self.change_pins(|update| {
            let mut new = Vec::new();
            for &(key, size) in files {
                if !update.transaction.tables.is_pinned(key)? {
                    new.push((key, size));
                }
            }
            let misfit = find_misfit(update, &new)?;
            if misfit.is_none() {
                let records: Vec<_> = new.into_iter().map(|(key, size)| Record::Pin(key, size)).collect();
                update.change_pins(&records)?;
            }
            Ok(misfit)
        })?;
        misfit.map_or(Ok(()), Err)
    }

    pub fn unpin(&self, keys: &[Key]) -> io::Result<()> {
        self.change_pins(|update| {
            let records: Vec<_> = pinned_among(update, keys)?.into_iter().map(Record::Unpin).collect();
            update.change_pins(&records)
        })
    }

    pub fn unpin_all(&self) -> io::Result<()> {
        self.change_pins(|update| {
            pins::clear(update.transaction.files)?;
            update.catch_up_with_pins()
        })
    }

    pub fn pinned_among(&self, keys: &[Key]) -> io::Result<Vec<Key>> {
        Ok(self.update(&mut *self.lock()?, IfMissing::Fail, |update, _| pinned_among(update, keys))?)
    }

    fn change_pins<T>(&self, mut change: impl FnMut(&mut Update) -> Result<T>) -> io::Result<T> {
        Ok(self.update(&mut *self.lock()?, IfMissing::Create, |update, _| change(update))?)
    }
}

fn pinned_among(update: &Update, keys: &[Key]) -> Result<Vec<Key>> {
    let mut pinned = Vec::new();
    for &key in keys {
        if update.transaction.tables.is_pinned(key)? {
            pinned.push(key);
        }
    }
    Ok(pinned)
}
