//! A file of one block: one self-describing entry, renamed into place.

use std::fs::File;
use std::io::Result;

use super::directory::Directory;
use super::files::Part;
use super::space::Space;
use super::{Found, io};
use crate::cache::block::entry_size;
use crate::cache::buffers::ALIGNMENT;
use crate::cache::{Address, Block};
use crate::stats::Op;
use crate::trace::Span;

/// What the entry of a block of this length takes.
pub fn bytes(length: usize) -> u64 {
    entry_size(length, ALIGNMENT) as u64
}

pub fn read(directory: &Directory, space: &Space, address: &Address) -> Result<Found<Block>> {
    let index_span = Span::start(Op::DiskReadIndex);
    let Some(file) = directory.files.open_part(address.key, Part::Small, directory.direct)? else {
        return Ok(Found::Nothing);
    };
    drop(index_span);
    let _span = Span::start(Op::DiskReadData);
    if let Some(block) = decode(directory, &file, address)? {
        return Ok(Found::Sound(block));
    }
    // If it cannot be removed, the next put replaces it.
    let _ = directory.remove_entry(address.key);
    space.note_removed(address.key);
    Ok(Found::Damaged)
}

/// `None` if the entry is damaged.
pub fn decode(directory: &Directory, file: &File, address: &Address) -> Result<Option<Block>> {
    let size = rustix::fs::fstat(file)?.st_size as u64;
    if size > bytes(address.length()) {
        return Ok(None);
    }
    Ok(io::read(file, directory.direct, 0, size as usize)?.decode(address, ALIGNMENT))
}

/// Returns how many bytes it wrote.
pub fn write(directory: &Directory, address: &Address, block: &Block) -> Result<u64> {
    let size = entry_size(block.data().len(), ALIGNMENT);
    let mut index_span = None;
    directory.files.publish(address.key, Part::Small, directory.direct, |file| {
        let data_span = Span::start(Op::DiskWriteData);
        io::write(file, directory.direct, 0, size, |buffer| block.encode(ALIGNMENT, buffer))?;
        drop(data_span);
        index_span = Some(Span::start(Op::DiskWriteIndex));
        Ok(())
    })?;
    Ok(size as u64)
}
