//! The log of pins. The index has a copy of them, but could not rebuild that from the entries.
//!
//! Records are appended, and a key's last one counts. A writer holds the index's lock.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, BufWriter, ErrorKind, Read, Result, Write};

use rustix::fs::{self, OFlags};
use rustix::io::Errno;

use super::deadline::note_progress;
use super::files::Files;
use crate::cache::Key;
use crate::cache::block::{checksum, number_at};

pub const LOG: &str = "pins";
pub const RECORD_SIZE: u64 = 32;
const BUFFER_SIZE: usize = 128 << 10;
const TOLERATED_OUTDATED_RECORDS: u64 = 1024;
const REPLACEMENT: &str = "pins.new";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// With the file's size, which is not 0.
    Pin(Key, u64),
    Unpin(Key),
}

impl Record {
    pub fn encode(self) -> [u8; RECORD_SIZE as usize] {
        let (key, size) = match self {
            Self::Pin(key, size) => (key, size),
            Self::Unpin(key) => (key, 0),
        };
        let mut bytes = [0; RECORD_SIZE as usize];
        bytes[..16].copy_from_slice(&key.0);
        bytes[16..24].copy_from_slice(&size.to_le_bytes());
        let sum = checksum(&[&bytes[..24]]);
        bytes[24..].copy_from_slice(&sum.to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let key = Key(*bytes.first_chunk()?);
        if number_at(bytes, 24)? != checksum(&[&bytes[..24]]) {
            return None;
        }
        Some(match number_at(bytes, 16)? {
            0 | u64::MAX => Self::Unpin(key),
            size => Self::Pin(key, size),
        })
    }
}

/// The pinned files and their sizes.
pub fn read(files: &Files) -> Result<BTreeMap<Key, u64>> {
    let mut pins = BTreeMap::new();
    let mut log = match files.open_name(LOG, OFlags::RDONLY) {
        Err(Errno::NOENT) => return Ok(pins),
        opened => BufReader::with_capacity(BUFFER_SIZE, opened?),
    };
    loop {
        let mut bytes = [0; RECORD_SIZE as usize];
        match log.read_exact(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(pins),
            read => read?,
        }
        match Record::decode(&bytes) {
            Some(Record::Pin(key, size)) => _ = pins.insert(key, size),
            Some(Record::Unpin(key)) => _ = pins.remove(&key),
            None => {}
        }
        note_progress();
    }
}

/// Logs all the records or none. With them, `pin_count` files are pinned.
pub fn append(files: &Files, records: &[Record], pin_count: u64) -> Result<()> {
    let log = files.open_name(LOG, OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE)?;
    // A crash may have left a part of a record.
    let logged = log.metadata()?.len() / RECORD_SIZE;
    log.set_len(logged * RECORD_SIZE)?;
    if let Err(error) = write(&log, records.iter().copied()) {
        log.set_len(logged * RECORD_SIZE)?;
        return Err(error);
    }
    let is_mostly_outdated = logged + records.len() as u64 > 2 * pin_count + TOLERATED_OUTDATED_RECORDS;
    if is_mostly_outdated && compact(files).is_err() {
        // The long log is still right, and the next append tries again.
        let _ = files.remove_name(REPLACEMENT);
    }
    Ok(())
}

/// Drops every pin.
pub fn clear(files: &Files) -> Result<()> {
    files.remove_name(LOG)?;
    files.remove_name(REPLACEMENT)
}

fn compact(files: &Files) -> Result<()> {
    let replacement = files.open_name(REPLACEMENT, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
    write(&replacement, read(files)?.into_iter().map(|(key, size)| Record::Pin(key, size)))?;
    Ok(fs::renameat(&files.root, REPLACEMENT, &files.root, LOG)?)
}

fn write(file: &File, records: impl Iterator<Item = Record>) -> Result<()> {
    let mut writer = BufWriter::with_capacity(BUFFER_SIZE, file);
    for record in records {
        writer.write_all(&record.encode())?;
        note_progress();
    }
    writer.flush()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn only_an_undamaged_record_decodes(key: [u8; 16], size in 1..u64::MAX, at in 0..32usize, flip in 1..=255u8) {
            for record in [Record::Pin(Key(key), size), Record::Unpin(Key(key))] {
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
