//! Blocks, and the entry that stores one: its data, zero padding, then a trailer.
//!
//! A [`Block`] is made either from the source's bytes or by passing its checksum, so holding one is
//! the proof. The checksum covers key and index too: a valid answer to the wrong question fails.

use std::borrow::Borrow;
use std::ops::Range;
use std::sync::OnceLock;

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};

use super::Key;

pub const BLOCK_SIZE: u64 = 1 << 20;
/// The least that is fetched, stored and checked of a file that has several blocks.
pub const PIECE_SIZE: u64 = 16 << 10;
pub const PIECES_PER_BLOCK: u8 = (BLOCK_SIZE / PIECE_SIZE) as u8;

const MAGIC: [u8; 8] = *b"warmfs\x00\x01";
/// Magic, data length and checksum.
pub(super) const TRAILER_SIZE: usize = 24;

/// Names one block, or a run of pieces in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub key: Key,
    pub index: u64,
    /// `None` for a record, which is one block of a length that the reader does not know.
    pub file_size: Option<u64>,
    first_piece: u8,
    end_piece: u8,
}

impl Address {
    pub fn in_file(key: Key, file_size: u64, index: u64) -> Self {
        Self { index, file_size: Some(file_size), ..Self::record(key) }
    }

    pub fn record(key: Key) -> Self {
        Self { key, index: 0, file_size: None, first_piece: 0, end_piece: PIECES_PER_BLOCK }
    }

    /// The pieces of this block that hold `bytes`, which are offsets in the file. A file of one block has no parts.
    pub fn part(&self, bytes: &Range<u64>) -> Self {
        let block = self.whole();
        if block.large_file_size().is_none() {
            return block;
        }
        let start = bytes.start.saturating_sub(block.offset()).min(BLOCK_SIZE - 1);
        let end = bytes.end.saturating_sub(block.offset()).clamp(start + 1, BLOCK_SIZE);
        let end = end.next_multiple_of(PIECE_SIZE);
        // A file's last block is short, and must have one address however it was reached.
        let end = if end >= block.length() as u64 { BLOCK_SIZE } else { end };
        Self { first_piece: (start / PIECE_SIZE) as u8, end_piece: (end / PIECE_SIZE) as u8, ..block }
    }

    pub fn whole(&self) -> Self {
        Self { first_piece: 0, end_piece: PIECES_PER_BLOCK, ..*self }
    }

    pub fn is_whole(&self) -> bool {
        *self == self.whole()
    }

    /// Whether it covers all of another address of the same block.
    pub fn contains(&self, part: &Self) -> bool {
        self.first_piece <= part.first_piece && part.end_piece <= self.end_piece
    }

    /// Where it begins in the file.
    pub fn offset(&self) -> u64 {
        self.index * BLOCK_SIZE + u64::from(self.first_piece) * PIECE_SIZE
    }

    /// For a record, the most that it can be.
    pub fn length(&self) -> usize {
        let most = u64::from(self.end_piece - self.first_piece) * PIECE_SIZE;
        self.file_size.map_or(most, |size| size.saturating_sub(self.offset()).min(most)) as usize
    }

    /// The key that names, checks and seals its entry. A part has its own, so that it never passes for another.
    pub fn entry_key(&self) -> Key {
        if self.is_whole() { self.key } else { self.key.of_part(self.first_piece, self.end_piece) }
    }

    /// The size of the file, if it has more blocks than this one.
    pub fn large_file_size(&self) -> Option<u64> {
        self.file_size.filter(|size| *size > BLOCK_SIZE)
    }
}

#[derive(Clone)]
pub struct Block {
    data: Bytes,
    entry_key: Key,
    index: u64,
    /// Computed when first needed: the disk sums a large file piece by piece instead.
    checksum: OnceLock<u64>,
    /// The size of the allocation that `data` keeps alive.
    footprint: usize,
}

/// Never 0, which marks an absent block in a list of checksums.
pub fn checksum(parts: &[&[u8]]) -> u64 {
    let mut digest = Digest::new(CrcAlgorithm::Crc64Nvme);
    parts.iter().for_each(|part| digest.update(part));
    digest.finalize().max(1)
}

/// The little-endian number at `offset`, if the bytes reach that far.
pub(super) fn number_at(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// Bytes from a tier that are not yet to be believed: the end of `buffer`, from `start` on.
pub struct Unchecked<B = Vec<u8>> {
    pub buffer: B,
    pub start: usize,
}

impl<B: Borrow<Vec<u8>> + AsRef<[u8]> + Send + 'static> Unchecked<B> {
    /// Takes the first `length` bytes as the block at `address`, if they have this checksum.
    pub fn verify(self, address: &Address, length: usize, expected: u64) -> Option<Block> {
        self.assume_sound(address, length).filter(|block| block.checksum() == expected)
    }

    /// For a tier that has checksums of its own for a file's bytes.
    pub(super) fn verify_with(self, address: &Address, is_sound: impl FnOnce(&[u8]) -> bool) -> Option<Block> {
        self.assume_sound(address, address.length()).filter(|block| is_sound(&block.data))
    }

    fn assume_sound(self, address: &Address, length: usize) -> Option<Block> {
        const WORTH_A_COPY: usize = 16 << 10;
        let fits = if address.file_size.is_some() { length == address.length() } else { length <= address.length() };
        let range = self.start..self.start.checked_add(length).filter(|_| fits)?;
        let data = self.buffer.as_ref().get(range.clone())?;
        if length < WORTH_A_COPY {
            return Some(Block::from_source(address, data.to_vec()));
        }
        let footprint = self.buffer.borrow().capacity();
        Some(Block::new(address, Bytes::from_owner(self.buffer).slice(range), footprint))
    }

    /// Reads an entry that is padded to a multiple of `alignment`.
    pub fn decode(self, address: &Address, alignment: usize) -> Option<Block> {
        let entry = self.buffer.as_ref().get(self.start..)?;
        let (padded, trailer) = entry.split_last_chunk::<TRAILER_SIZE>()?;
        let length = usize::try_from(number_at(trailer, 8)?).ok()?;
        let well_formed = trailer.starts_with(&MAGIC)
            && padded.get(length..)?.iter().all(|byte| *byte == 0)
            && entry.len() == entry_size(length, alignment);
        let checksum = number_at(trailer, 16).filter(|_| well_formed)?;
        self.verify(address, length, checksum)
    }
}

pub(super) fn entry_size(length: usize, alignment: usize) -> usize {
    (length + TRAILER_SIZE).next_multiple_of(alignment)
}

impl Block {
    pub fn from_source(address: &Address, data: Vec<u8>) -> Self {
        let footprint = data.capacity();
        Self::new(address, data.into(), footprint)
    }

    fn new(address: &Address, data: Bytes, footprint: usize) -> Self {
        Self { data, entry_key: address.entry_key(), index: address.index, checksum: OnceLock::new(), footprint }
    }

    pub fn data(&self) -> &Bytes {
        &self.data
    }

    pub fn footprint(&self) -> usize {
        self.footprint
    }

    pub(super) fn checksum(&self) -> u64 {
        *self.checksum.get_or_init(|| checksum(&[&self.entry_key.0, &self.index.to_le_bytes(), &self.data]))
    }

    /// Appends the entry, padded to a multiple of `alignment`.
    pub fn encode(&self, alignment: usize, out: &mut Vec<u8>) {
        let trailer_start = out.len() + entry_size(self.data.len(), alignment) - TRAILER_SIZE;
        out.extend_from_slice(&self.data);
        out.resize(trailer_start, 0);
        out.extend([MAGIC, (self.data.len() as u64).to_le_bytes(), self.checksum().to_le_bytes()].as_flattened());
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn encoded(data: &[u8], alignment: usize) -> (Address, Vec<u8>) {
        let (address, mut entry) = (Address::in_file(Key([7; 16]), data.len() as u64, 0), Vec::new());
        Block::from_source(&address, data.to_vec()).encode(alignment, &mut entry);
        (address, entry)
    }

    fn decode(entry: &[u8], address: &Address, alignment: usize) -> Option<Block> {
        Unchecked { buffer: entry.to_vec(), start: 0 }.decode(address, alignment)
    }

    fn alignments() -> impl Strategy<Value = usize> {
        prop_oneof![Just(1), Just(4096)]
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn entry_answers_its_own_address_only(data in vec(any::<u8>(), 0..20_000), alignment in alignments()) {
            let (address, entry) = encoded(&data, alignment);
            for own in [address, Address::record(address.key)] {
                prop_assert_eq!(decode(&entry, &own, alignment).unwrap().data, &data);
            }
            let other_size = Address::in_file(address.key, data.len() as u64 + 1, 0);
            let other_index = Address::in_file(address.key, data.len() as u64 + BLOCK_SIZE, 1);
            for other in [Address { key: Key([8; 16]), ..address }, other_size, other_index] {
                prop_assert!(decode(&entry, &other, alignment).is_none());
            }
        }

        #[test]
        fn damaged_entry_never_verifies(
            data in vec(any::<u8>(), 0..100), alignment in alignments(), at: prop::sample::Index, flip in 1..=255u8,
        ) {
            let (address, entry) = encoded(&data, alignment);
            let at = at.index(entry.len());
            let mut flipped = entry.clone();
            flipped[at] ^= flip;
            for damaged in [&flipped, &entry[..at], &entry[at + 1..], &vec![0; entry.len()], &[&entry[..], &[flip]].concat()] {
                prop_assert!(decode(damaged, &Address::record(address.key), alignment).is_none());
            }
        }

        #[test]
        fn arbitrary_bytes_never_verify(body in vec(any::<u8>(), 0..100), length in prop_oneof![0..100u64, any::<u64>()], sum: u64) {
            let with_trailer = [&body[..], &MAGIC, &length.to_le_bytes(), &sum.to_le_bytes()].concat();
            for entry in [body, with_trailer] {
                prop_assert!(decode(&entry, &Address::record(Key([7; 16])), 1).is_none());
            }
        }
    }
}
