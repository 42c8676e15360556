//! Reads and writes that stay out of the page cache, which is to hold each byte once: as the mount's.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, OFlags, fadvise, fcntl_setfl};

use crate::cache::block::Unchecked;
use crate::cache::buffers::{ALIGNMENT, Buffer};

/// Reads `length` bytes rounded up to the alignment, or up to the end of the file.
pub fn read(file: &File, flags: OFlags, offset: u64, length: usize) -> io::Result<Unchecked<Buffer>> {
    let length = length.next_multiple_of(ALIGNMENT);
    let mut buffer = Buffer::aligned(length);
    let start = buffer.0.len();
    let read = rustix::io::pread(file, &mut buffer.0.spare_capacity_mut()[..length], offset)?.0.len();
    // SAFETY: the kernel has filled that many bytes. Zeroing them first would cost a pass over each block.
    unsafe { buffer.0.set_len(start + read) };
    drop_pages(file, flags, offset, length);
    Ok(Unchecked { buffer, start })
}

/// Writes the `length` bytes that `fill` appends to its buffer.
pub fn write(
    file: &File,
    flags: OFlags,
    offset: u64,
    length: usize,
    fill: impl FnOnce(&mut Vec<u8>),
) -> io::Result<()> {
    let mut buffer = Buffer::aligned(length);
    let start = buffer.0.len();
    fill(&mut buffer.0);
    let (pages, tail) = buffer.0[start..].split_at(length - length % ALIGNMENT);
    file.write_all_at(pages, offset)?;
    if !tail.is_empty() {
        // Advice does not drop dirty pages, so no more than this one goes through the page cache.
        fcntl_setfl(file, flags - OFlags::DIRECT)?;
        file.write_all_at(tail, offset + pages.len() as u64)?;
    }
    drop_pages(file, flags, offset, length);
    Ok(())
}

fn drop_pages(file: &File, flags: OFlags, offset: u64, length: usize) {
    if !flags.contains(OFlags::DIRECT) {
        // Only advice: nothing depends on it.
        let _ = fadvise(file, offset, NonZeroU64::new(length as u64), Advice::DontNeed);
    }
}
