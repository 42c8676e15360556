//! A file of several blocks: a sparse data file with each byte at its own offset, and its checksums beside it.

use std::fs::File;
use std::io::{ErrorKind, Result};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{OFlags, Stat, fstat};

use super::buffers::ALIGNMENT;
use super::directory::{Directory, Part};
use super::open_files::OpenEntry;
use super::space::Space;
use super::sums::{Slot, Sums, stamp_of};
use super::volume::Usage;
use super::{Found, io};
use crate::cache::store::Admission;
use crate::cache::{Address, BLOCK_SIZE, Block, Key};
use crate::stats::Op;
use crate::trace::Span;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fault {
    /// Not damage: a removal that overlaps the entry's creation can leave the checksums alone.
    NoData,
    Entry,
    /// The other blocks may be sound.
    Block(Address),
}

/// The block, and what the checksum file and the filesystem's map of the data may grow by.
pub fn most_bytes(length: usize) -> u64 {
    (length.next_multiple_of(ALIGNMENT) + 2 * ALIGNMENT) as u64
}

fn read_block(directory: &Directory, data: &File, address: &Address, sum: u64) -> Result<Option<Block>> {
    let _span = Span::start(Op::DiskReadData);
    Ok(io::read(data, directory.direct, address.offset(), address.length())?.verify(address, address.length(), sum))
}

/// The entry's open files and the data's attributes, if neither has been unlinked.
fn still_open(directory: &Directory, key: Key) -> Option<(Sums, Arc<OpenEntry>, Stat)> {
    let files = directory.open_files.get(key)?;
    let (sums, data) = (Sums::read(key, files.sums.clone()).ok()?, fstat(&files.data).ok()?);
    (sums.stat.st_nlink > 0 && data.st_nlink > 0).then_some((sums, files, data))
}

pub fn read(directory: &Directory, space: &Space, address: &Address, file_size: u64) -> Result<Found<Block>> {
    let (index_span, key) = (Span::start(Op::DiskReadIndex), address.key);
    let (sums, files, data_stat) = match still_open(directory, key) {
        Some(open) => open,
        None => {
            let Some(sums) = Sums::open(directory, key, OFlags::RDONLY)? else {
                space.note_absent(key);
                return Ok(Found::Nothing);
            };
            let Some(data) = directory.open_part(key, Part::Data, directory.direct)? else {
                return discard(directory, space, &sums, Fault::NoData);
            };
            let (stat, files) = (fstat(&data)?, Arc::new(OpenEntry { key, sums: sums.file.clone(), data }));
            directory.open_files.keep(files.clone());
            (sums, files, stat)
        }
    };
    if sums.file_size() != Some(file_size) || data_stat.st_size as u64 != file_size {
        return discard(directory, space, &sums, Fault::Entry);
    }
    let sum = match sums.slot(address.index)? {
        Slot::Present(sum) => sum,
        slot => {
            space.index.set_damaged(address, slot == Slot::Damaged);
            return Ok(Found::Nothing);
        }
    };
    drop(index_span);
    let Some(block) = read_block(directory, &files.data, address, sum)? else {
        return discard(directory, space, &sums, Fault::Block(*address));
    };
    space.note_hit(key, Usage::of(&sums.stat), &sums.file);
    Ok(Found::Sound(block))
}

/// Takes out what is wrong, and tells whether that was damage.
fn discard<T>(directory: &Directory, space: &Space, sums: &Sums, fault: Fault) -> Result<Found<T>> {
    let key = sums.key();
    directory.open_files.close(key);
    if sums.is_evicted()? {
        return Ok(Found::Nothing);
    }
    let mark = |index| Sums::open(directory, key, OFlags::RDWR).ok()??.set(index, Slot::Damaged).ok();
    match fault {
        Fault::Block(address) if mark(address.index).is_some() => space.index.set_damaged(&address, true),
        _ => {
            // The reader of another block may have found the same, and its writer replaced the entry by now.
            let _lock = directory.locks.lock_entry(key);
            if !sums.is_evicted()? {
                space.evict(directory, key);
            }
        }
    }
    space.request_rescan();
    Ok(if fault == Fault::NoData { Found::Nothing } else { Found::Damaged })
}

/// Checks the blocks that are listed as present, up to the first that is wrong.
fn find_fault(directory: &Directory, sums: &Sums) -> Result<Option<Fault>> {
    let Some(data) = directory.open_part(sums.key(), Part::Data, directory.direct)? else {
        return Ok(Some(Fault::NoData));
    };
    let file_size = data.metadata()?.len();
    if sums.file_size() != Some(file_size) {
        return Ok(Some(Fault::Entry));
    }
    for index in 0..file_size.div_ceil(BLOCK_SIZE) {
        let address = Address::in_file(sums.key(), file_size, index);
        if let Slot::Present(sum) = sums.slot(index)?
            && read_block(directory, &data, &address, sum)?.is_none()
        {
            return Ok(Some(Fault::Block(address)));
        }
        directory.watchdog.note_progress();
    }
    Ok(None)
}

fn slot(directory: &Directory, address: &Address, file_size: u64) -> Option<Slot> {
    Sums::open_for(directory, address.key, file_size, OFlags::RDONLY).ok()??.slot(address.index).ok()
}

pub fn has(directory: &Directory, address: &Address, file_size: u64) -> bool {
    matches!(slot(directory, address, file_size), Some(Slot::Present(_)))
}

pub fn cached_bytes(directory: &Directory, key: Key, file_size: u64) -> Option<u64> {
    Sums::open_for(directory, key, file_size, OFlags::RDONLY).ok()??.present_bytes().ok()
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
    let room = match space.reserve(directory, key, most_bytes(length), admission)? {
        Some(room) => room,
        None if slot(directory, address, file_size) == Some(Slot::Damaged) => space.reuse(directory, key),
        None => return Ok(false),
    };
    let Some(_lock) = directory.locks.lock_entry(key) else { return Ok(false) };
    let allocated = |sums: &Stat, data: &Stat| Usage::of(sums).bytes + Usage::of(data).bytes;
    let (bytes_before, (sums, data, data_before)) = match open_to_write(directory, key, file_size)? {
        Some(entry) => (allocated(&entry.0.stat, &entry.2), entry),
        None => match create(directory, key, file_size) {
            Err(error) if error.kind() == ErrorKind::FileTooLarge => return Ok(false),
            created => (0, created?),
        },
    };
    {
        let _span = Span::start(Op::DiskWriteData);
        io::write(&data, directory.direct, address.offset(), length, |buffer| buffer.extend_from_slice(block.data()))?;
    }
    let _span = Span::start(Op::DiskWriteIndex);
    sums.set(address.index, Slot::Present(block.checksum()))?;
    let (data_after, sums_after) = (fstat(&data)?, fstat(&sums.file)?);
    if data_after.st_nlink == 0 {
        // Evicted meanwhile, perhaps before there were checksums to take along.
        space.evict(directory, key);
        space.request_rescan();
        return Ok(false);
    }
    if sums.stamp_matches(&data_before) {
        sums.set_stamp(&data_after)?;
    }
    room.commit(allocated(&sums_after, &data_after).saturating_sub(bytes_before));
    space.index.set_damaged(address, false);
    Ok(true)
}

fn open_to_write(directory: &Directory, key: Key, file_size: u64) -> Result<Option<(Sums, File, Stat)>> {
    let Some(sums) = Sums::open_for(directory, key, file_size, OFlags::RDWR)? else { return Ok(None) };
    let Some(data) = directory.open_part(key, Part::Data, OFlags::RDWR | directory.direct)? else { return Ok(None) };
    let stat = fstat(&data)?;
    Ok((stat.st_size as u64 == file_size).then_some((sums, data, stat)))
}

fn create(directory: &Directory, key: Key, file_size: u64) -> Result<(Sums, File, Stat)> {
    directory.entry(key).remove();
    let data = directory.publish(key, Part::Data, directory.direct, |data| data.set_len(file_size))?;
    let stat = fstat(&data)?;
    Ok((Sums::create(directory, key, &stat)?, data, stat))
}

/// The data file, if it is complete and right. Reads all of it unless the stamp matches.
pub fn open_verified(directory: &Directory, space: &Space, key: Key, file_size: u64) -> Result<Found<File>> {
    // The workers of a job open one file together, and all but the first then find its stamp.
    static VERIFYING: [Mutex<()>; 256] = [const { Mutex::new(()) }; 256];
    let Some(_turn) = directory.watchdog.lock(&VERIFYING[usize::from(key.0[0])]) else { return Ok(Found::Nothing) };
    // Open the data first, so that a replacement's checksums cannot validate the old file.
    let Some(data) = directory.open_part(key, Part::Data, OFlags::RDONLY)? else { return Ok(Found::Nothing) };
    let Some(sums) = Sums::open_for(directory, key, file_size, OFlags::RDWR)?.filter(Sums::is_complete) else {
        return Ok(Found::Nothing);
    };
    let stat = fstat(&data)?;
    if !sums.stamp_matches(&stat) {
        if let Some(fault) = find_fault(directory, &sums)? {
            return discard(directory, space, &sums, fault);
        }
        // A block that a reader has marked meanwhile was passed over.
        let after = fstat(&data)?;
        if after.st_nlink == 0 || stamp_of(&after) != stamp_of(&stat) || !sums.is_complete() {
            return Ok(Found::Nothing);
        }
        sums.set_stamp(&stat)?;
    }
    space.note_hit(key, Usage::of(&sums.stat), &sums.file);
    Ok(Found::Sound(data))
}

/// `None` unless both files are there.
pub fn is_sound(directory: &Directory, key: Key) -> Result<Option<bool>> {
    let Some(sums) = Sums::open(directory, key, OFlags::RDONLY)? else { return Ok(None) };
    Ok(match find_fault(directory, &sums)? {
        Some(Fault::NoData) => None,
        fault => Some(fault.is_none() || sums.is_evicted()?),
    })
}
