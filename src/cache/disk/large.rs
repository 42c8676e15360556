//! A file of several blocks: a sparse data file with each byte at its own offset, and its checksums beside it.
//!
//! The checksum file is a header (magic, file size, their checksum, a stamp) and then eight bytes per
//! block, all zeros for an absent one and all ones for a damaged one. The stamp is a digest of the data
//! file's identity and times, taken when all its present blocks were known to be right. While it
//! matches, passthrough need not read them again.

use std::fs::File;
use std::io::Result;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use parking_lot::Mutex;
use rustix::fs::{OFlags, Stat, fstat};

use super::directory::{Directory, Part, Usage};
use super::io::{self, ALIGNMENT};
use super::space::{Admission, Space};
use super::{Damage, Found};
use crate::cache::block::{checksum, number_at};
use crate::cache::{Address, BLOCK_SIZE, Block, Key};
use crate::stats::Op;
use crate::trace::Span;

const MAGIC: [u8; 8] = *b"warmsum\x01";
const STAMP_OFFSET: usize = 24;
const HEADER_SIZE: usize = 32;
const ABSENT: u64 = 0;
/// Absent too, but its room is taken already, so that even a full cache lets it be repaired.
const DAMAGED: u64 = u64::MAX;

/// An open checksum file whose header is sound.
struct Sums {
    file: File,
    stat: Stat,
    file_size: u64,
    stamp: u64,
}

enum Opened {
    Sums(Box<Sums>),
    Nothing,
    Damaged,
}

fn header(key: Key, file_size: u64) -> Vec<u8> {
    let size = file_size.to_le_bytes();
    [MAGIC, size, checksum(&[&key.0, &size]).to_le_bytes()].concat()
}

fn is_present(sum: u64) -> bool {
    sum != ABSENT && sum != DAMAGED
}

fn sum_offset(index: u64) -> u64 {
    HEADER_SIZE as u64 + 8 * index
}

/// The file size and the stamp, if this is the header of a checksum file of `length` bytes for `key`.
fn decode_header(key: Key, bytes: &[u8], length: u64) -> Option<(u64, u64)> {
    let file_size = number_at(bytes, MAGIC.len())?;
    let sound = bytes.starts_with(&header(key, file_size)) && length == sum_offset(file_size.div_ceil(BLOCK_SIZE));
    Some((file_size, number_at(bytes, STAMP_OFFSET).filter(|_| sound)?))
}

fn stamp_of(data: &Stat) -> u64 {
    // After a power cut the stamp may have reached the disk without the data, so it dies with the boot.
    static BOOT: LazyLock<Vec<u8>> = LazyLock::new(|| {
        std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| rand::random::<[u8; 16]>().into())
    });
    let identity = format!("{:?}", (data.st_dev, data.st_ino, data.st_size, data.st_ctime, data.st_ctime_nsec));
    checksum(&[&BOOT, identity.as_bytes()])
}

impl Sums {
    fn open(directory: &Directory, key: Key, flags: OFlags) -> Result<Opened> {
        let Some(file) = directory.open_part(key, Part::Sums, flags)? else { return Ok(Opened::Nothing) };
        let (stat, mut bytes) = (fstat(&file)?, [0; HEADER_SIZE]);
        let read = file.read_at(&mut bytes, 0)?;
        Ok(match decode_header(key, &bytes[..read], stat.st_size as u64) {
            Some((file_size, stamp)) => Opened::Sums(Box::new(Self { file, stat, file_size, stamp })),
            None => Opened::Damaged,
        })
    }

    fn open_for(directory: &Directory, key: Key, file_size: u64, flags: OFlags) -> Result<Option<Self>> {
        Ok(match Self::open(directory, key, flags)? {
            Opened::Sums(sums) if sums.file_size == file_size => Some(*sums),
            _ => None,
        })
    }

    fn blocks(&self) -> std::ops::Range<u64> {
        0..self.file_size.div_ceil(BLOCK_SIZE)
    }

    fn slot(&self, index: u64) -> Result<u64> {
        let mut bytes = [0; 8];
        self.file.read_at(&mut bytes, sum_offset(index))?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn get(&self, index: u64) -> Result<Option<u64>> {
        Ok(Some(self.slot(index)?).filter(|sum| is_present(*sum)))
    }

    fn set(&self, index: u64, sum: u64) -> Result<()> {
        self.file.write_all_at(&sum.to_le_bytes(), sum_offset(index))
    }

    /// Eviction takes the checksums first, so a data file that disagrees with these may be gone or a newer one.
    fn is_evicted(&self) -> Result<bool> {
        Ok(fstat(&self.file)?.st_nlink == 0)
    }

    fn blame<T>(&self, damage: Damage) -> Result<Found<T>> {
        Ok(if self.is_evicted()? { Found::Nothing } else { Found::Damaged(damage) })
    }

    fn is_complete(&self) -> bool {
        let mut chunk = [0; 4096];
        self.blocks().step_by(chunk.len() / 8).all(|first| {
            let chunk = &mut chunk[..((self.blocks().end - first) * 8).min(4096) as usize];
            self.file.read_exact_at(chunk, sum_offset(first)).is_ok()
                && chunk.as_chunks().0.iter().all(|sum| is_present(u64::from_le_bytes(*sum)))
        })
    }

    fn set_stamp(&self, data: &Stat) -> Result<()> {
        self.file.write_all_at(&stamp_of(data).to_le_bytes(), STAMP_OFFSET as u64)
    }

    fn usage_with(&self, data: &Stat) -> Usage {
        let own = Usage::of(&self.stat);
        Usage { bytes: own.bytes + Usage::of(data).bytes, files: 2, last_used: own.last_used }
    }

    /// Checks the blocks that are listed as present, up to the first that is wrong.
    fn find_damage(&self, directory: &Directory, key: Key) -> Result<Option<Damage>> {
        let data = match directory.open_part(key, Part::Data, directory.direct)? {
            Some(data) if data.metadata()?.len() == self.file_size => data,
            _ => return Ok(Some(Damage::Entry)),
        };
        for index in self.blocks() {
            let address = Address::in_file(key, self.file_size, index);
            if let Some(sum) = self.get(index)?
                && read_block(directory, &data, &address, sum)?.is_none()
            {
                return Ok(Some(Damage::Block(index)));
            }
        }
        Ok(None)
    }
}

fn read_block(directory: &Directory, data: &File, address: &Address, sum: u64) -> Result<Option<Block>> {
    let _span = Span::start(Op::DiskReadData);
    Ok(io::read(data, directory.direct, address.offset(), address.length())?.verify(address, address.length(), sum))
}

pub fn read(directory: &Directory, space: &Space, address: &Address, file_size: u64) -> Result<Found<Block>> {
    let index_span = Span::start(Op::DiskReadIndex);
    let sums = match Sums::open(directory, address.key, OFlags::RDONLY)? {
        Opened::Sums(sums) if sums.file_size == file_size => sums,
        Opened::Nothing => {
            space.note_absent(address.key);
            return Ok(Found::Nothing);
        }
        _ => return Ok(Found::Damaged(Damage::Entry)),
    };
    let Some(sum) = sums.get(address.index)? else { return Ok(Found::Nothing) };
    let Some(data) = directory.open_part(address.key, Part::Data, directory.direct)? else {
        return sums.blame(Damage::Entry);
    };
    let stat = fstat(&data)?;
    if stat.st_size as u64 != file_size {
        return sums.blame(Damage::Entry);
    }
    drop(index_span);
    let Some(block) = read_block(directory, &data, address, sum)? else {
        return sums.blame(Damage::Block(address.index));
    };
    space.note_hit(address.key, sums.usage_with(&stat), &sums.file);
    Ok(Found::Sound(block))
}

/// Takes one block out of the entry, and keeps the others. False if that cannot be done.
pub fn mark_damaged(directory: &Directory, key: Key, index: u64) -> bool {
    matches!(Sums::open(directory, key, OFlags::RDWR), Ok(Opened::Sums(sums)) if sums.set(index, DAMAGED).is_ok())
}

fn is_marked_damaged(directory: &Directory, address: &Address) -> bool {
    let sums = Sums::open(directory, address.key, OFlags::RDONLY);
    matches!(sums, Ok(Opened::Sums(sums)) if matches!(sums.slot(address.index), Ok(DAMAGED)))
}

pub fn has(directory: &Directory, address: &Address, file_size: u64) -> bool {
    let sums = Sums::open_for(directory, address.key, file_size, OFlags::RDONLY);
    matches!(sums, Ok(Some(sums)) if matches!(sums.get(address.index), Ok(Some(_))))
}

pub fn has_whole(directory: &Directory, key: Key, file_size: u64) -> bool {
    matches!(Sums::open_for(directory, key, file_size, OFlags::RDONLY), Ok(Some(sums)) if sums.is_complete())
}

pub fn write(
    directory: &Directory,
    space: &Space,
    address: &Address,
    file_size: u64,
    block: &Block,
    admission: Admission,
) -> Result<bool> {
    let (key, length) = (address.key, block.data().len());
    // The block, and what the checksum file and the filesystem's map of the data may grow by.
    let most = (length.next_multiple_of(ALIGNMENT) + 2 * ALIGNMENT) as u64;
    let room = match space.reserve(directory, key, most, admission)? {
        Some(room) => room,
        None if is_marked_damaged(directory, address) => space.reuse(directory, key),
        None => return Ok(false),
    };
    let Some(_lock) = directory.locks.lock_entry(key) else { return Ok(false) };

    let flags = OFlags::RDWR | directory.direct;
    let (sums, data, bytes_before) = match (
        Sums::open_for(directory, key, file_size, OFlags::RDWR)?,
        directory.open_part(key, Part::Data, flags)?,
    ) {
        (Some(sums), Some(data)) if data.metadata()?.len() == file_size => {
            let bytes = sums.usage_with(&fstat(&data)?).bytes;
            (sums, data, bytes)
        }
        _ => match create(directory, key, file_size) {
            Err(error) if error.kind() == std::io::ErrorKind::FileTooLarge => return Ok(false),
            created => created.map(|(sums, data)| (sums, data, 0))?,
        },
    };
    let untouched = sums.stamp == stamp_of(&fstat(&data)?);
    {
        let _span = Span::start(Op::DiskWriteData);
        io::write(&data, directory.direct, address.offset(), length, |buffer| buffer.extend_from_slice(block.data()))?;
    }
    let _span = Span::start(Op::DiskWriteIndex);
    sums.set(address.index, block.checksum())?;
    let (data_stat, sums_stat) = (fstat(&data)?, fstat(&sums.file)?);
    if untouched {
        sums.set_stamp(&data_stat)?;
    }
    let evicted_meanwhile = data_stat.st_nlink == 0;
    if !evicted_meanwhile {
        let bytes = Usage::of(&data_stat).bytes + Usage::of(&sums_stat).bytes;
        room.commit(bytes.saturating_sub(bytes_before), bytes);
    }
    Ok(!evicted_meanwhile)
}

fn create(directory: &Directory, key: Key, file_size: u64) -> Result<(Sums, File)> {
    directory.remove(key);
    let data = directory.publish(key, Part::Data, directory.direct, |data| data.set_len(file_size))?;
    let stamp = stamp_of(&fstat(&data)?);
    let file = directory.publish(key, Part::Sums, OFlags::empty(), |sums| {
        sums.set_len(sum_offset(file_size.div_ceil(BLOCK_SIZE)))?;
        sums.write_all_at(&[&header(key, file_size)[..], &stamp.to_le_bytes()].concat(), 0)
    })?;
    Ok((Sums { stat: fstat(&file)?, file, file_size, stamp }, data))
}

/// The data file, if it is complete and right. Reads all of it unless the stamp vouches for it.
pub fn open_verified(directory: &Directory, space: &Space, key: Key, file_size: u64) -> Result<Found<File>> {
    // The workers of a job open one file together, and all but the first then find its stamp.
    static VERIFYING: [Mutex<()>; 256] = [const { Mutex::new(()) }; 256];
    let _turn = VERIFYING[usize::from(key.0[0])].lock();
    // In this order, so that a data file that replaces this one cannot lend it its checksums' verdict.
    let Some(data) = directory.open_part(key, Part::Data, OFlags::RDONLY)? else { return Ok(Found::Nothing) };
    let Some(sums) = Sums::open_for(directory, key, file_size, OFlags::RDWR)?.filter(Sums::is_complete) else {
        return Ok(Found::Nothing);
    };
    let stat = fstat(&data)?;
    if sums.stamp != stamp_of(&stat) {
        if let Some(damage) = sums.find_damage(directory, key)? {
            return sums.blame(damage);
        }
        // A block that a reader has marked meanwhile was passed over.
        let after = fstat(&data)?;
        if after.st_nlink == 0 || stamp_of(&after) != stamp_of(&stat) || !sums.is_complete() {
            return Ok(Found::Nothing);
        }
        sums.set_stamp(&stat)?;
    }
    space.note_hit(key, sums.usage_with(&stat), &sums.file);
    Ok(Found::Sound(data))
}

/// `None` if there is no checksum file.
pub fn is_sound(directory: &Directory, key: Key) -> Result<Option<bool>> {
    Ok(match Sums::open(directory, key, OFlags::RDONLY)? {
        Opened::Sums(sums) => Some(sums.find_damage(directory, key)?.is_none() || sums.is_evicted()?),
        Opened::Nothing => None,
        Opened::Damaged => Some(false),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn only_an_undamaged_header_decodes(size: u64, at in 0..STAMP_OFFSET, flip in 1..=255u8, noise: Vec<u8>) {
            let (key, length) = (Key([1; 16]), sum_offset(size.div_ceil(BLOCK_SIZE)));
            let mut bytes = [header(key, size), vec![0; 8]].concat();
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
