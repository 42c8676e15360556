//! A file of several blocks: a sparse data file with each byte at its own offset, and its checksums beside it.
//!
//! A whole block is checked against the checksum file, and a part of one against the piece file. Data is written
//! first, then the block's checksum once all its pieces are there, and last the pieces' checksums.

use std::fs::File;
use std::io::{ErrorKind, Result};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{OFlags, Stat, fstat};

use super::deadline::note_progress;
use super::directory::Directory;
use super::files::Part;
use super::open_files::OpenEntry;
use super::pieces::Pieces;
use super::space::{Space, Written};
use super::sums::{self, Slot, Sums, stamp_of};
use super::{Found, io};
use crate::cache::buffers::ALIGNMENT;
use crate::cache::{Address, BLOCK_SIZE, Block, Key};
use crate::stats::Op;
use crate::trace::Span;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fault {
    /// Not damage: a removal that overlaps the entry's creation can leave the checksums alone.
    NoData,
    Entry,
    /// The rest of the file may be sound.
    At(Address),
}

/// The data, and what the two files of checksums and the filesystem's map of the data may grow by.
pub fn most_bytes(length: usize) -> u64 {
    (length.next_multiple_of(ALIGNMENT) + 4 * ALIGNMENT) as u64
}

fn blocks(key: Key, file_size: u64) -> impl Iterator<Item = Address> {
    (0..file_size.div_ceil(BLOCK_SIZE)).map(move |index| Address::in_file(key, file_size, index))
}

fn read_block(directory: &Directory, data: &File, address: &Address, sum: u64) -> Result<Option<Block>> {
    let _span = Span::start(Op::DiskReadData);
    Ok(io::read(data, directory.direct, address.offset(), address.length())?.verify(address, address.length(), sum))
}

fn read_pieces(directory: &Directory, data: &File, address: &Address, pieces: &Pieces) -> Result<Option<Block>> {
    let _span = Span::start(Op::DiskReadData);
    let bytes = io::read(data, directory.direct, address.offset(), address.length())?;
    Ok(bytes.verify_with(address, |data| pieces.agree_with(data)))
}

pub fn read(directory: &Directory, space: &Space, address: &Address, file_size: u64) -> Result<Found<Block>> {
    let key = address.key;
    // What passes its checksum is right even in an unlinked file, so a small hit spares itself the calls that ask.
    if let Some(entry) = directory.open_files.get(key)
        && (!address.is_whole() || entry.is_unchanged())
    {
        let found = read_open(directory, space, &entry, address)?;
        if !matches!(found, Found::Nothing) || (entry.pieces.is_some() && entry.is_unchanged()) {
            return Ok(found);
        }
    }
    let index_span = Span::start(Op::DiskReadIndex);
    let Some(sums) = Sums::open(directory, key, OFlags::RDONLY)? else {
        directory.open_files.close(key);
        return Ok(Found::Nothing);
    };
    let Some(data) = directory.files.open_part(key, Part::Data, directory.direct)? else {
        return discard(directory, space, &sums, Fault::NoData);
    };
    if sums.file_size() != Some(file_size) || data.metadata()?.len() != file_size {
        return discard(directory, space, &sums, Fault::Entry);
    }
    let pieces = directory.files.open_part(key, Part::Pieces, OFlags::RDONLY)?;
    let entry = Arc::new(OpenEntry { sums, pieces, data });
    directory.open_files.keep(entry.clone());
    drop(index_span);
    read_open(directory, space, &entry, address)
}

/// What can vouch for the bytes at an address.
enum Proof {
    Block(u64),
    Pieces(Pieces),
    None { needs_repair: bool },
}

fn find_proof(sums: &Sums, piece_file: Option<&File>, address: &Address) -> Result<Proof> {
    if address.is_whole()
        && let Slot::Present(sum) = sums.slot(address.index)?
    {
        return Ok(Proof::Block(sum));
    }
    let pieces = Pieces::read(piece_file, address)?;
    if pieces.are_present() {
        return Ok(Proof::Pieces(pieces));
    }
    Ok(match sums.slot(address.index)? {
        Slot::Present(sum) => Proof::Block(sum),
        slot => Proof::None { needs_repair: slot == Slot::Damaged || pieces.need_repair() },
    })
}

fn read_open(directory: &Directory, space: &Space, entry: &OpenEntry, address: &Address) -> Result<Found<Block>> {
    let index_span = Span::start(Op::DiskReadIndex);
    let proof = find_proof(&entry.sums, entry.pieces.as_ref(), address)?;
    drop(index_span);
    let (checked, block) = match proof {
        Proof::None { needs_repair } => {
            if needs_repair {
                directory.repairs.insert(address.key, address.index);
            }
            return Ok(Found::Nothing);
        }
        Proof::Pieces(pieces) => (*address, read_pieces(directory, &entry.data, address, &pieces)?),
        Proof::Block(sum) => (address.whole(), read_block(directory, &entry.data, &address.whole(), sum)?),
    };
    let Some(block) = block else {
        if !entry.is_unchanged() {
            return Ok(Found::Nothing);
        }
        return discard(directory, space, &entry.sums, Fault::At(checked));
    };
    if checked == *address {
        return Ok(Found::Sound(block));
    }
    // The block was stored without checksums for its pieces. If they cannot be added, it is read whole again.
    let _ = add_piece_checksums(directory, space, &entry.sums, &checked, &block);
    let start = (address.offset() - checked.offset()) as usize;
    let part = block.data().get(start..start + address.length());
    Ok(part.map_or(Found::Nothing, |part| Found::Sound(Block::from_source(address, part.to_vec()))))
}

fn add_piece_checksums(
    directory: &Directory,
    space: &Space,
    sums: &Sums,
    address: &Address,
    block: &Block,
) -> Result<()> {
    let file = directory.files.create_part(address.key, Part::Pieces)?;
    space.note_written(Written::nothing(address.key));
    // Otherwise the file may belong to a newer entry, which lacks this block.
    if !sums.is_evicted()? {
        Pieces::of(address, block.data()).write(&file)?;
    }
    Ok(())
}

fn remove(directory: &Directory, space: &Space, key: Key) {
    // What cannot be removed is found wrong again.
    let _ = directory.remove_entry(key);
    space.note_removed(key);
}

fn mark_damaged(directory: &Directory, address: &Address) -> Result<()> {
    let sums = Sums::open(directory, address.key, OFlags::RDWR)?.ok_or(ErrorKind::NotFound)?;
    if sums.slot(address.index)?.is_present() {
        sums.set(address.index, Slot::Damaged)?;
    }
    if let Some(file) = directory.files.open_part(address.key, Part::Pieces, OFlags::RDWR)? {
        let mut pieces = Pieces::read(Some(&file), address)?;
        pieces.mark_damaged();
        pieces.write(&file)?;
    }
    Ok(())
}

/// Takes out what is wrong, and tells whether that was damage.
fn discard<T>(directory: &Directory, space: &Space, sums: &Sums, fault: Fault) -> Result<Found<T>> {
    let key = sums.key();
    directory.open_files.close(key);
    if sums.is_evicted()? {
        return Ok(Found::Nothing);
    }
    match fault {
        Fault::At(address) if mark_damaged(directory, &address).is_ok() => directory.repairs.insert(key, address.index),
        _ => {
            // The reader of another block may have found the same, and its writer replaced the entry by now.
            let _lock = directory.locks.lock_entry(key);
            if !sums.is_evicted()? {
                remove(directory, space, key);
            }
        }
    }
    Ok(if fault == Fault::NoData { Found::Nothing } else { Found::Damaged })
}

/// Checks the blocks and pieces that are listed as present, up to the first that is wrong.
fn find_fault(directory: &Directory, sums: &Sums) -> Result<Option<Fault>> {
    let Some(data) = directory.files.open_part(sums.key(), Part::Data, directory.direct)? else {
        return Ok(Some(Fault::NoData));
    };
    let file_size = data.metadata()?.len();
    if sums.file_size() != Some(file_size) {
        return Ok(Some(Fault::Entry));
    }
    let piece_file = directory.files.open_part(sums.key(), Part::Pieces, OFlags::RDONLY)?;
    for address in blocks(sums.key(), file_size) {
        let pieces = Pieces::read(piece_file.as_ref(), &address)?;
        let is_sound = match sums.slot(address.index)? {
            Slot::Present(sum) => match read_block(directory, &data, &address, sum)? {
                Some(block) => pieces.block_checksum() == Some(sum) || pieces.agree_with(block.data()),
                None => false,
            },
            _ if pieces.present_bytes() == 0 => true,
            _ => read_pieces(directory, &data, &address, &pieces)?.is_some(),
        };
        if !is_sound {
            return Ok(Some(Fault::At(address)));
        }
        note_progress();
    }
    Ok(None)
}

fn stored_proof(directory: &Directory, address: &Address, file_size: u64) -> Option<Proof> {
    let sums = Sums::open_for(directory, address.key, file_size, OFlags::RDONLY).ok()??;
    let piece_file = directory.files.open_part(address.key, Part::Pieces, OFlags::RDONLY).ok()?;
    find_proof(&sums, piece_file.as_ref(), address).ok()
}

pub fn has(directory: &Directory, address: &Address, file_size: u64) -> bool {
    matches!(stored_proof(directory, address, file_size), Some(Proof::Block(_) | Proof::Pieces(_)))
}

pub fn has_whole(directory: &Directory, key: Key, file_size: u64) -> bool {
    matches!(Sums::open_for(directory, key, file_size, OFlags::RDONLY), Ok(Some(sums)) if sums.is_complete())
}

/// Goes only by what the kernel has in memory.
pub fn is_known_whole(directory: &Directory, key: Key, file_size: u64) -> bool {
    let file = directory.open_without_waiting(key, Part::Sums);
    file.is_some_and(|file| sums::is_known_complete(&file, key, file_size))
}

pub fn cached_bytes(directory: &Directory, key: Key, file_size: u64) -> Result<u64> {
    let Some(sums) = Sums::open_for(directory, key, file_size, OFlags::RDONLY)? else { return Ok(0) };
    let piece_file = directory.files.open_part(key, Part::Pieces, OFlags::RDONLY)?;
    let mut bytes = 0;
    for (address, slot) in blocks(key, file_size).zip(sums.slots()?) {
        bytes += match slot {
            Slot::Present(_) => address.length() as u64,
            _ => Pieces::read(piece_file.as_ref(), &address)?.present_bytes(),
        };
        note_progress();
    }
    Ok(bytes)
}

/// Whether the bytes were found damaged, so that storing them again takes no new room.
pub fn needs_repair(directory: &Directory, address: &Address) -> bool {
    let Some(file_size) = address.large_file_size() else { return false };
    directory.repairs.contains(address.key, address.index)
        && matches!(stored_proof(directory, address, file_size), Some(Proof::None { needs_repair: true }))
}

/// Returns how many of the bytes were new, or `None` if they were not stored.
pub fn write(
    directory: &Directory,
    space: &Space,
    address: &Address,
    file_size: u64,
    block: &Block,
) -> Result<Option<u64>> {
    let key = address.key;
    let length = block.data().len();
    let pieces = Pieces::of(address, block.data());
    let Some(_lock) = directory.locks.lock_entry(key) else { return Ok(None) };
    let (sums, data, data_before) = match open_to_write(directory, key, file_size)? {
        Some(entry) => entry,
        None => match create(directory, space, key, file_size) {
            Err(error) if error.kind() == ErrorKind::FileTooLarge => return Ok(None),
            created => created?,
        },
    };
    let piece_file = directory.files.create_part(key, Part::Pieces)?;
    {
        let _span = Span::start(Op::DiskWriteData);
        io::write(&data, directory.direct, address.offset(), length, |buffer| buffer.extend_from_slice(block.data()))?;
    }
    let _span = Span::start(Op::DiskWriteIndex);
    let mut block_pieces = Pieces::read(Some(&piece_file), &address.whole())?;
    let bytes_before = block_pieces.written_bytes();
    block_pieces.overlay(&pieces);
    if let Some(sum) = block_pieces.block_checksum() {
        sums.set(address.index, Slot::Present(sum))?;
        directory.repairs.remove(key, address.index);
    }
    pieces.write(&piece_file)?;
    let data_after = fstat(&data)?;
    if data_after.st_nlink == 0 {
        // Evicted meanwhile, perhaps before there were checksums to take along.
        remove(directory, space, key);
        return Ok(None);
    }
    if !address.is_whole() {
        // This write may have completed a block whose other pieces it knows only by their checksums.
        sums.clear_stamp()?;
    } else if sums.stamp_matches(&data_before) {
        sums.set_stamp(&data_after)?;
    }
    Ok(Some(block_pieces.written_bytes() - bytes_before))
}

fn open_to_write(directory: &Directory, key: Key, file_size: u64) -> Result<Option<(Sums, File, Stat)>> {
    let Some(sums) = Sums::open_for(directory, key, file_size, OFlags::RDWR)? else { return Ok(None) };
    let Some(data) = directory.files.open_part(key, Part::Data, OFlags::RDWR | directory.direct)? else {
        return Ok(None);
    };
    let stat = fstat(&data)?;
    Ok((stat.st_size as u64 == file_size).then_some((sums, data, stat)))
}

fn create(directory: &Directory, space: &Space, key: Key, file_size: u64) -> Result<(Sums, File, Stat)> {
    if directory.remove_entry(key)?.files > 0 {
        space.note_removed(key);
    }
    let data = directory.files.publish(key, Part::Data, directory.direct, |data| data.set_len(file_size))?;
    let stat = fstat(&data)?;
    Ok((Sums::create(directory, key, &stat)?, data, stat))
}

/// The data file, if it is complete and right. Reads all of it unless the stamp matches.
pub fn open_verified(directory: &Directory, space: &Space, key: Key, file_size: u64) -> Result<Found<File>> {
    // The workers of a job open one file together, and all but the first then find its stamp.
    static VERIFYING: [Mutex<()>; 256] = [const { Mutex::new(()) }; 256];
    let _turn = loop {
        // Whoever has it runs under a deadline of its own.
        note_progress();
        if let Some(turn) = VERIFYING[usize::from(key.0[0])].try_lock_for(Duration::from_millis(100)) {
            break turn;
        }
        if directory.health.is_hung() {
            return Ok(Found::Nothing);
        }
    };
    // Open the data first, so that a replacement's checksums cannot validate the old file.
    let Some(data) = directory.files.open_part(key, Part::Data, OFlags::RDONLY)? else { return Ok(Found::Nothing) };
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
