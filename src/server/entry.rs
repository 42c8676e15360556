//! The stored form of one body. It never changes: a new format gets a new directory.
//!
//! ```text
//! "warmfsS1"   body length (u64)   then for each chunk, at least one:   bytes   checksum (u64)
//! ```
//! Numbers are little-endian. A checksum is the CRC-64/NVME of the key and of the body up to that
//! point, so a chunk of another entry or of an earlier body fails too. Nothing is synced: whatever a
//! power cut leaves fails these checks. Only checked bytes leave a [`Reader`].

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use rustix::io::{ReadWriteFlags, preadv2};

/// Holds a mount's block with its header, so that such a request needs the disk once.
pub const CHUNK_SIZE: usize = 1280 * 1024;
pub const CHECKSUM_SIZE: usize = 8;
const MAGIC: [u8; 8] = *b"warmfsS1";
const HEADER_SIZE: u64 = 16;

/// The first half of the BLAKE3 hash of a request's target. No part of a target reaches a file name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key([u8; 16]);

impl Key {
    pub fn of(target: &[u8]) -> Self {
        let hash = blake3::hash(target);
        Self(std::array::from_fn(|index| hash.as_bytes()[index]))
    }

    pub fn file_name(self) -> String {
        hex::encode(self.0)
    }

    /// The first hexadecimal digit.
    pub fn shard(self) -> usize {
        usize::from(self.0[0] >> 4)
    }

    fn digest(self) -> Digest {
        let mut digest = Digest::new(CrcAlgorithm::Crc64Nvme);
        digest.update(&self.0);
        digest
    }
}

impl From<Key> for crate::cache::Key {
    fn from(key: Key) -> Self {
        Self(key.0)
    }
}

/// The size of the file that holds a body of this length.
pub fn file_size(length: u64) -> u64 {
    let chunks = length.div_ceil(CHUNK_SIZE as u64).max(1);
    length.saturating_add(HEADER_SIZE + chunks * CHECKSUM_SIZE as u64)
}

pub struct Writer {
    digest: Digest,
    length: u64,
    offset: u64,
}

impl Writer {
    pub fn new(key: Key) -> Self {
        Self { digest: key.digest(), length: 0, offset: HEADER_SIZE }
    }

    /// Of the body so far.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// Every chunk but the last must be full, and only that of an empty body may be empty.
    pub fn append(&mut self, file: &File, mut chunk: Vec<u8>) -> io::Result<()> {
        self.digest.update(&chunk);
        self.length += chunk.len() as u64;
        chunk.extend(self.digest.finalize().to_le_bytes());
        file.write_all_at(&chunk, self.offset)?;
        self.offset += chunk.len() as u64;
        Ok(())
    }

    pub fn finish(&self, file: &File) -> io::Result<()> {
        file.write_all_at([MAGIC, self.length.to_le_bytes()].as_flattened(), 0)
    }
}

pub struct Reader {
    file: File,
    digest: Digest,
    length: u64,
    remaining: u64,
    offset: u64,
}

impl Reader {
    /// `size` is that of the file. `flags` are for the reads that this call makes.
    pub fn open(key: Key, file: File, size: u64, flags: ReadWriteFlags) -> io::Result<Self> {
        let mut header = [[0; 8]; 2];
        read_exact(&file, header.as_flattened_mut(), 0, flags)?;
        let length = u64::from_le_bytes(header[1]);
        if header[0] != MAGIC || file_size(length) != size {
            return Err(damaged());
        }
        Ok(Self { file, digest: key.digest(), length, remaining: length, offset: HEADER_SIZE })
    }

    /// Of the whole body.
    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn is_finished(&self) -> bool {
        self.offset == file_size(self.length)
    }

    pub fn next_chunk(&mut self, flags: ReadWriteFlags) -> io::Result<Bytes> {
        let size = self.remaining.min(CHUNK_SIZE as u64) as usize;
        let mut stored = vec![0; size + CHECKSUM_SIZE];
        read_exact(&self.file, &mut stored, self.offset, flags)?;
        self.digest.update(&stored[..size]);
        if stored[size..] != self.digest.finalize().to_le_bytes() {
            return Err(damaged());
        }
        self.remaining -= size as u64;
        self.offset += (size + CHECKSUM_SIZE) as u64;
        stored.truncate(size);
        Ok(stored.into())
    }
}

fn read_exact(file: &File, buffer: &mut [u8], offset: u64, flags: ReadWriteFlags) -> io::Result<()> {
    let mut filled = 0;
    while filled < buffer.len() {
        match preadv2(file, &mut [IoSliceMut::new(&mut buffer[filled..])], offset + filled as u64, flags)? {
            0 => return Err(damaged()),
            read => filled += read,
        }
    }
    Ok(())
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the entry is damaged")
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    fn encode(key: Key, body: &[u8]) -> Vec<u8> {
        let (mut file, mut writer) = (tempfile::tempfile().unwrap(), Writer::new(key));
        for chunk in body.chunks(CHUNK_SIZE).chain(body.is_empty().then_some(body)) {
            writer.append(&file, chunk.to_vec()).unwrap();
        }
        writer.finish(&file).unwrap();
        let mut stored = Vec::new();
        file.read_to_end(&mut stored).unwrap();
        stored
    }

    fn decode(key: Key, stored: &[u8]) -> io::Result<Vec<u8>> {
        let mut file = tempfile::tempfile()?;
        file.write_all(stored)?;
        let mut reader = Reader::open(key, file, stored.len() as u64, ReadWriteFlags::empty())?;
        let mut body = Vec::new();
        while !reader.is_finished() {
            body.extend_from_slice(&reader.next_chunk(ReadWriteFlags::empty())?);
        }
        Ok(body)
    }

    #[test]
    fn bodies_round_trip_at_every_chunk_boundary() {
        for length in [0, 1, CHUNK_SIZE - 1, CHUNK_SIZE, CHUNK_SIZE + 1, 2 * CHUNK_SIZE] {
            let (key, body) = (Key::of(b"/a"), vec![7; length]);
            assert!(decode(key, &encode(key, &body)).unwrap() == body, "{length}");
        }
    }

    #[test]
    fn every_flipped_bit_and_every_truncation_is_noticed() {
        let key = Key::of(b"/a");
        for stored in [encode(key, b""), encode(key, b"some body")] {
            for bit in 0..stored.len() * 8 {
                let mut flipped = stored.clone();
                flipped[bit / 8] ^= 1 << (bit % 8);
                assert!(decode(key, &flipped).is_err(), "bit {bit}");
                assert!(decode(key, &stored[..bit / 8]).is_err(), "length {}", bit / 8);
            }
            assert!(decode(Key::of(b"/b"), &stored).is_err());
        }
    }

    #[test]
    fn chunks_of_two_bodies_do_not_make_a_third() {
        let key = Key::of(b"/a");
        let (old, new) = (encode(key, &vec![1; CHUNK_SIZE + 1]), encode(key, &vec![2; CHUNK_SIZE + 1]));
        let boundary = file_size(CHUNK_SIZE as u64) as usize;
        assert!(decode(key, &[&new[..boundary], &old[boundary..]].concat()).is_err());
    }
}
