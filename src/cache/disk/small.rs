//! A file of one block: one self-describing entry, renamed into place.

use std::io::Result;

use super::buffers::ALIGNMENT;
use super::directory::{Directory, Part};
use super::space::Space;
use super::volume::Usage;
use super::{Found, io};
use crate::cache::block::entry_size;
use crate::cache::store::Admission;
use crate::cache::{Address, Block};
use crate::stats::Op;
use crate::trace::Span;

/// What the entry of a block of this length takes.
pub fn bytes(length: usize) -> u64 {
    entry_size(length, ALIGNMENT) as u64
}

pub fn read(directory: &Directory, space: &Space, address: &Address) -> Result<Found<Block>> {
    let index_span = Span::start(Op::DiskReadIndex);
    let Some(file) = directory.open_part(address.key, Part::Small, directory.direct)? else {
        space.note_absent(address.key);
        return Ok(Found::Nothing);
    };
    let stat = rustix::fs::fstat(&file)?;
    drop(index_span);
    let _span = Span::start(Op::DiskReadData);
    let is_plausible = stat.st_size as u64 <= bytes(address.length());
    let entry = is_plausible.then(|| io::read(&file, directory.direct, 0, stat.st_size as usize)).transpose()?;
    let Some(block) = entry.and_then(|entry| entry.decode(address, ALIGNMENT)) else {
        space.evict(directory, address.key);
        space.request_rescan();
        return Ok(Found::Damaged);
    };
    space.note_hit(address.key, Usage::of(&stat), &file);
    Ok(Found::Sound(block))
}

pub fn write(
    directory: &Directory,
    space: &Space,
    address: &Address,
    block: &Block,
    admission: Admission,
) -> Result<bool> {
    let size = entry_size(block.data().len(), ALIGNMENT);
    let Some(room) = space.reserve(directory, address.key, size as u64, admission)? else { return Ok(false) };
    let mut index_span = None;
    let file = directory.publish(address.key, Part::Small, directory.direct, |file| {
        let data_span = Span::start(Op::DiskWriteData);
        io::write(file, directory.direct, 0, size, |buffer| block.encode(ALIGNMENT, buffer))?;
        drop(data_span);
        index_span = Some(Span::start(Op::DiskWriteIndex));
        Ok(())
    })?;
    room.commit(Usage::of(&rustix::fs::fstat(&file)?).bytes);
    Ok(true)
}
