//! A file of one block: one self-describing entry, renamed into place.

use std::io::Result;

use super::directory::{Directory, Part, Usage};
use super::io::{self, ALIGNMENT};
use super::space::{Admission, Space};
use super::{Damage, Found};
use crate::cache::block::entry_size;
use crate::cache::{Address, Block};
use crate::stats::Op;
use crate::trace::Span;

pub fn read(directory: &Directory, space: &Space, address: &Address) -> Result<Found<Block>> {
    let index_span = Span::start(Op::DiskReadIndex);
    let Some(file) = directory.open_part(address.key, Part::Small, directory.direct)? else {
        space.note_absent(address.key);
        return Ok(Found::Nothing);
    };
    let stat = rustix::fs::fstat(&file)?;
    drop(index_span);
    if stat.st_size as u64 > entry_size(address.length(), ALIGNMENT) as u64 {
        return Ok(Found::Damaged(Damage::Entry));
    }
    let _span = Span::start(Op::DiskReadData);
    let entry = io::read(&file, directory.direct, 0, stat.st_size as usize)?;
    let Some(block) = entry.decode(address, ALIGNMENT) else { return Ok(Found::Damaged(Damage::Entry)) };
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
    let bytes = Usage::of(&rustix::fs::fstat(&file)?).bytes;
    room.commit(bytes, bytes);
    Ok(true)
}
