//! The log through which the processes that share a cache learn of pins and of replaced versions.
//!
//! Records are appended, and a key's last one counts. When most are outdated, a file with only the pins takes the
//! log's place. A writer holds the pin lock exclusively; readers and evictors share it.

use std::fs::File;
use std::io::{BufWriter, Result, Write};
use std::os::unix::fs::FileExt;

use rustc_hash::FxHashSet;
use rustix::fs::{self, AtFlags, OFlags, fstat};
use rustix::io::Errno;

use super::directory::{Directory, PINS};
use super::index::Index;
use super::volume::Usage;
use crate::cache::Key;
use crate::cache::block::{checksum, number_at};

pub const RECORD_SIZE: u64 = 32;
const CHUNK_SIZE: u64 = 4096 * RECORD_SIZE;
const TOLERATED_OUTDATED_RECORDS: u64 = 1024;
const REPLACEMENT: &str = "pins.new";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// With the file's size, which is not 0.
    Pin(Key, u64),
    Unpin(Key),
    /// Unpins too.
    Demote(Key),
}

impl Record {
    pub fn encode(self) -> [u8; RECORD_SIZE as usize] {
        let (key, value) = match self {
            Self::Pin(key, size) => (key, size),
            Self::Unpin(key) => (key, 0),
            Self::Demote(key) => (key, u64::MAX),
        };
        let mut bytes = [0; RECORD_SIZE as usize];
        bytes[..16].copy_from_slice(&key.0);
        bytes[16..24].copy_from_slice(&value.to_le_bytes());
        let sum = checksum(&[&bytes[..24]]);
        bytes[24..].copy_from_slice(&sum.to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let key = Key(*bytes.first_chunk()?);
        let record = match number_at(bytes, 16)? {
            0 => Self::Unpin(key),
            u64::MAX => Self::Demote(key),
            size => Self::Pin(key, size),
        };
        (record.encode() == bytes).then_some(record)
    }
}

/// How far this process has read.
#[derive(Default)]
pub struct PinLog {
    /// With its inode number, which no other file can get while this one is open.
    file: Option<(File, u64)>,
    offset: u64,
}

/// The inode number of the log, and the length of its whole records.
fn locate(directory: &Directory) -> Result<Option<(u64, u64)>> {
    match directory.stat_name(PINS) {
        Ok(stat) => Ok(Some((stat.st_ino, stat.st_size as u64 / RECORD_SIZE * RECORD_SIZE))),
        Err(Errno::NOENT) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

fn allocated(directory: &Directory) -> u64 {
    directory.stat_name(PINS).map_or(0, |stat| Usage::of(&stat).bytes)
}

fn write(directory: &Directory, file: &File, records: impl Iterator<Item = Record>) -> Result<()> {
    let mut writer = BufWriter::with_capacity(CHUNK_SIZE as usize, file);
    for record in records {
        writer.write_all(&record.encode())?;
        directory.watchdog.note_progress();
    }
    writer.flush()
}

/// Drops every pin.
pub fn clear(directory: &Directory) -> Result<()> {
    let (_lock, bytes) = (directory.locks.lock_pins(), allocated(directory));
    for name in [PINS, REPLACEMENT] {
        match fs::unlinkat(&directory.root, name, AtFlags::empty()) {
            Err(Errno::NOENT) => {}
            removed => removed?,
        }
    }
    directory.ledger.remove(bytes);
    Ok(())
}

impl PinLog {
    fn position(&self) -> Option<(u64, u64)> {
        self.file.as_ref().map(|(_, inode)| (*inode, self.offset))
    }

    pub fn is_current(&self, directory: &Directory) -> Result<bool> {
        Ok(locate(directory)? == self.position())
    }

    /// Applies to `index` what has been logged since the last call.
    pub fn catch_up(&mut self, directory: &Directory, index: &Index) -> Result<()> {
        let found = locate(directory)?;
        if found == self.position() {
            return Ok(());
        }
        if matches!((found, self.position()), (Some(now), Some(before)) if now.0 == before.0 && now.1 > before.1) {
            return self.read_up_to(found.map_or(0, |(_, end)| end), directory, index, drop);
        }
        // Not cleared first, or a pin that stays would seem gone for a moment.
        let mut dropped: FxHashSet<Key> = index.pins().map(|(key, _)| key).collect();
        let mut log = Self::default();
        if let Some((inode, end)) = found {
            log.file = Some((directory.open_name(PINS, OFlags::RDONLY)?, inode));
            log.read_up_to(end, directory, index, |key| _ = dropped.remove(&key))?;
        }
        for key in dropped {
            index.unpin(key);
            directory.watchdog.note_progress();
        }
        *self = log;
        Ok(())
    }

    fn read_up_to(
        &mut self,
        end: u64,
        directory: &Directory,
        index: &Index,
        mut on_pin: impl FnMut(Key),
    ) -> Result<()> {
        let Some((file, _)) = &self.file else { return Ok(()) };
        while self.offset < end {
            let mut chunk = vec![0; (end - self.offset).min(CHUNK_SIZE) as usize];
            file.read_exact_at(&mut chunk, self.offset)?;
            for record in chunk.chunks(RECORD_SIZE as usize).filter_map(Record::decode) {
                match record {
                    Record::Pin(key, size) => {
                        index.pin(key, size);
                        on_pin(key);
                    }
                    Record::Unpin(key) => _ = index.unpin(key),
                    Record::Demote(key) => {
                        index.unpin(key);
                        index.demote(key);
                    }
                }
            }
            self.offset += chunk.len() as u64;
            directory.watchdog.note_progress();
        }
        Ok(())
    }

    /// Logs all the records or none, and applies them to `index`.
    pub fn append(&mut self, directory: &Directory, index: &Index, records: &[Record]) -> Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let before = allocated(directory);
        let file = directory.open_name(PINS, OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE)?;
        // A crash may have left a part of a record.
        let end = fstat(&file)?.st_size as u64 / RECORD_SIZE * RECORD_SIZE;
        file.set_len(end)?;
        write(directory, &file, records.iter().copied()).inspect_err(|_| _ = file.set_len(end))?;
        directory.ledger.add(allocated(directory).saturating_sub(before));
        self.catch_up(directory, index)?;
        if self.offset / RECORD_SIZE > 2 * index.pin_count() + TOLERATED_OUTDATED_RECORDS
            && self.compact(directory, index).is_err()
        {
            // The long log is still right, and the next append tries again.
            let _ = fs::unlinkat(&directory.root, REPLACEMENT, AtFlags::empty());
        }
        Ok(())
    }

    fn compact(&mut self, directory: &Directory, index: &Index) -> Result<()> {
        let file = directory.open_name(REPLACEMENT, OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC)?;
        write(directory, &file, index.pins().map(|(key, size)| Record::Pin(key, size)))?;
        let (stat, replaced) = (fstat(&file)?, allocated(directory));
        fs::renameat(&directory.root, REPLACEMENT, &directory.root, PINS)?;
        directory.ledger.remove(replaced);
        directory.ledger.add(Usage::of(&stat).bytes);
        *self = Self { file: Some((file, stat.st_ino)), offset: stat.st_size as u64 };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn only_an_undamaged_record_decodes(key: [u8; 16], size in 1..u64::MAX, at in 0..32usize, flip in 1..=255u8) {
            for record in [Record::Pin(Key(key), size), Record::Unpin(Key(key)), Record::Demote(Key(key))] {
                let mut bytes = record.encode();
                prop_assert_eq!(Record::decode(&bytes), Some(record));
                bytes[at] ^= flip;
                for damaged in [&bytes[..], &bytes[..at], &[0; 32]] {
                    prop_assert_eq!(Record::decode(damaged), None);
                }
            }
        }
    }
}
