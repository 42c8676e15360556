//! The checksum file of a large entry.
//!
//! It is a header (magic, file size, their checksum, a stamp) and then eight bytes per block, all zeros for an absent
//! one and all ones for a damaged one. The stamp is a digest of the data file's identity and times, taken when all
//! its present blocks were known to be right. While it matches, passthrough need not read them again.

use std::fs::File;
use std::io::{IoSliceMut, Result};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};

use rustix::fs::{OFlags, Stat, fstat};
use rustix::io::{Errno, ReadWriteFlags, preadv2};

use super::directory::Directory;
use super::files::Part;
use crate::cache::block::{checksum, number_at};
use crate::cache::{BLOCK_SIZE, Key};

const MAGIC: [u8; 8] = *b"warmsum\x01";
const STAMP_OFFSET: usize = 24;
const HEADER_SIZE: usize = 32;
const NO_STAMP: u64 = 0;
const ABSENT: u64 = 0;
const DAMAGED: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    Present(u64),
    Absent,
    /// Absent too, but its room is taken already, so that even a full cache lets it be repaired.
    Damaged,
}

impl Slot {
    pub fn is_present(self) -> bool {
        matches!(self, Self::Present(_))
    }

    pub fn encode(self) -> [u8; 8] {
        let value = match self {
            Self::Present(sum) => sum,
            Self::Absent => ABSENT,
            Self::Damaged => DAMAGED,
        };
        value.to_le_bytes()
    }

    pub fn decode(bytes: [u8; 8]) -> Self {
        match u64::from_le_bytes(bytes) {
            ABSENT => Self::Absent,
            DAMAGED => Self::Damaged,
            sum => Self::Present(sum),
        }
    }
}

/// An open checksum file, as it was when its header was read.
pub struct Sums {
    pub file: Arc<File>,
    pub stat: Stat,
    key: Key,
    /// The file's size and the stamp. `None` if damaged.
    header: Option<(u64, u64)>,
}

pub fn header(key: Key, file_size: u64) -> [[u8; 8]; 3] {
    let size = file_size.to_le_bytes();
    [MAGIC, size, checksum(&[&key.0, &size]).to_le_bytes()]
}

fn slot_offset(index: u64) -> u64 {
    HEADER_SIZE as u64 + 8 * index
}

/// Of the checksum file for a file of this size.
pub fn length(file_size: u64) -> u64 {
    slot_offset(file_size.div_ceil(BLOCK_SIZE))
}

/// The file size and the stamp, if this is the header of a checksum file of `own_length` bytes for `key`.
fn decode_header(key: Key, bytes: &[u8], own_length: u64) -> Option<(u64, u64)> {
    let file_size = number_at(bytes, MAGIC.len())?;
    let sound = bytes.starts_with(header(key, file_size).as_flattened()) && own_length == length(file_size);
    Some((file_size, number_at(bytes, STAMP_OFFSET).filter(|_| sound)?))
}

/// Whether the checksum file lists every block. False if it is not in the page cache.
pub fn is_known_complete(file: &File, key: Key, file_size: u64) -> bool {
    let own_length = length(file_size);
    if !file.metadata().is_ok_and(|found| found.len() == own_length) {
        return false;
    }
    let mut bytes = vec![0; own_length as usize];
    let read = match preadv2(file, &mut [IoSliceMut::new(&mut bytes)], 0, ReadWriteFlags::NOWAIT) {
        // Such as tmpfs, which has no disk to wait for.
        Err(Errno::OPNOTSUPP) => rustix::io::pread(file, &mut bytes[..], 0),
        read => read,
    };
    let (slots, _) = bytes[HEADER_SIZE..].as_chunks();
    read == Ok(bytes.len())
        && bytes.starts_with(header(key, file_size).as_flattened())
        && slots.iter().all(|slot| Slot::decode(*slot).is_present())
}

pub fn stamp_of(data: &Stat) -> u64 {
    // After a power cut the stamp may have reached the disk without the data, so it dies with the boot.
    static BOOT: LazyLock<Vec<u8>> = LazyLock::new(|| {
        std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| rand::random::<[u8; 16]>().into())
    });
    let identity = format!("{:?}", (data.st_dev, data.st_ino, data.st_size, data.st_ctime, data.st_ctime_nsec));
    checksum(&[&BOOT, identity.as_bytes()])
}

impl Sums {
    pub fn read(key: Key, file: Arc<File>) -> Result<Self> {
        let (stat, mut bytes) = (fstat(&file)?, [0; HEADER_SIZE]);
        let read = file.read_at(&mut bytes, 0)?;
        Ok(Self { header: decode_header(key, &bytes[..read], stat.st_size as u64), file, stat, key })
    }

    pub fn open(directory: &Directory, key: Key, flags: OFlags) -> Result<Option<Self>> {
        directory.files.open_part(key, Part::Sums, flags)?.map(|file| Self::read(key, file.into())).transpose()
    }

    /// `None` unless it is sound, and for a file of this size.
    pub fn open_for(directory: &Directory, key: Key, file_size: u64, flags: OFlags) -> Result<Option<Self>> {
        Ok(Self::open(directory, key, flags)?.filter(|sums| sums.file_size() == Some(file_size)))
    }

    /// For a new data file, which holds no block yet.
    pub fn create(directory: &Directory, key: Key, data: &Stat) -> Result<Self> {
        let (file_size, stamp) = (data.st_size as u64, stamp_of(data));
        let file = directory.files.publish(key, Part::Sums, OFlags::empty(), |sums| {
            sums.set_len(length(file_size))?;
            sums.write_all_at(&[header(key, file_size).as_flattened(), &stamp.to_le_bytes()].concat(), 0)
        })?;
        Ok(Self { stat: fstat(&file)?, file: file.into(), key, header: Some((file_size, stamp)) })
    }

    pub fn key(&self) -> Key {
        self.key
    }

    /// `None` if the header is damaged.
    pub fn file_size(&self) -> Option<u64> {
        self.header.map(|(file_size, _)| file_size)
    }

    pub fn slot(&self, index: u64) -> Result<Slot> {
        let mut bytes = [0; 8];
        self.file.read_at(&mut bytes, slot_offset(index))?;
        Ok(Slot::decode(bytes))
    }

    pub fn set(&self, index: u64, slot: Slot) -> Result<()> {
        self.file.write_all_at(&slot.encode(), slot_offset(index))
    }

    /// One for each block. None if the header is damaged.
    pub fn slots(&self) -> Result<Vec<Slot>> {
        let blocks = self.file_size().unwrap_or(0).div_ceil(BLOCK_SIZE);
        let mut bytes = vec![[0; 8]; blocks as usize];
        self.file.read_exact_at(bytes.as_flattened_mut(), slot_offset(0))?;
        Ok(bytes.into_iter().map(Slot::decode).collect())
    }

    pub fn is_complete(&self) -> bool {
        self.header.is_some() && self.slots().is_ok_and(|slots| slots.into_iter().all(Slot::is_present))
    }

    /// Eviction takes the checksums first, so a data file that disagrees with these may be gone or a newer one.
    pub fn is_evicted(&self) -> Result<bool> {
        Ok(fstat(&self.file)?.st_nlink == 0)
    }

    pub fn stamp_matches(&self, data: &Stat) -> bool {
        self.header.is_some_and(|(_, stamp)| stamp == stamp_of(data))
    }

    pub fn clear_stamp(&self) -> Result<()> {
        if self.header.is_some_and(|(_, stamp)| stamp == NO_STAMP) {
            return Ok(());
        }
        self.file.write_all_at(&NO_STAMP.to_le_bytes(), STAMP_OFFSET as u64)
    }

    pub fn set_stamp(&self, data: &Stat) -> Result<()> {
        self.file.write_all_at(&stamp_of(data).to_le_bytes(), STAMP_OFFSET as u64)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn only_an_undamaged_header_decodes(size: u64, at in 0..STAMP_OFFSET, flip in 1..=255u8, noise: Vec<u8>) {
            let (key, length) = (Key([1; 16]), length(size));
            let mut bytes = [header(key, size).as_flattened(), &[0; 8]].concat();
            prop_assert_eq!(decode_header(key, &bytes, length), Some((size, 0)));
            prop_assert_eq!(decode_header(Key([2; 16]), &bytes, length), None);
            prop_assert_eq!(decode_header(key, &bytes, length - 1), None);
            prop_assert_eq!(decode_header(key, &bytes[..at], length), None);
            prop_assert_eq!(decode_header(key, &noise, length), None);
            bytes[at] ^= flip;
            prop_assert_eq!(decode_header(key, &bytes, length), None);
        }
    }
}
