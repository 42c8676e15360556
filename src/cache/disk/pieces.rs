//! The checksums of a large entry's pieces, so that a small read need not check a whole block.
//!
//! The file has eight bytes for each piece, and no header: the piece's CRC, masked with a digest of the key and the
//! piece's number, so that a sound piece in another place fails. The checksum of a block follows from the CRCs of its
//! pieces, so each byte is summed once.

use std::fs::File;
use std::io::Result;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use crc_fast::CrcAlgorithm::Crc64Nvme;

use super::sums::Slot;
use crate::cache::block::{PIECE_SIZE, checksum};
use crate::cache::{Address, Key};

const SLOT_SIZE: u64 = 8;
/// CRC-64/NVME's polynomial. As in the CRC itself, the top bit stands for x^0.
const POLYNOMIAL: u64 = 0x9a6c_9329_ac4b_c9b5;
const ONE: u64 = 1 << 63;

/// The numbers of the pieces that an address names, counted from the start of the file.
pub fn numbers(address: &Address) -> Range<u64> {
    let end = address.offset() + address.length() as u64;
    address.offset() / PIECE_SIZE..end.div_ceil(PIECE_SIZE)
}

/// The most that the piece file of a file of this size can hold.
pub fn length(file_size: u64) -> u64 {
    file_size.div_ceil(PIECE_SIZE) * SLOT_SIZE
}

fn crc(bytes: &[u8]) -> u64 {
    crc_fast::checksum(Crc64Nvme, bytes)
}

fn mask(key: Key, number: u64) -> u64 {
    checksum(&[&key.0, &number.to_le_bytes()])
}

/// The product of two polynomials, modulo the CRC's.
fn multiply(left: u64, mut right: u64) -> u64 {
    let mut product = 0;
    for bit in (0..64).rev() {
        product ^= right * (left >> bit & 1);
        right = (right >> 1) ^ (POLYNOMIAL * (right & 1));
    }
    product
}

/// The CRC of two runs of bytes in a row.
fn concatenate(first: u64, second: u64, second_length: u64) -> u64 {
    // The library takes longer for this than to sum a piece, so its answer for the usual length is kept.
    static PIECE_FACTOR: LazyLock<u64> = LazyLock::new(|| crc_fast::checksum_combine(Crc64Nvme, ONE, 0, PIECE_SIZE));
    if second_length == PIECE_SIZE {
        multiply(first, *PIECE_FACTOR) ^ second
    } else {
        crc_fast::checksum_combine(Crc64Nvme, first, second, second_length)
    }
}

/// The slots of the pieces that one address names.
pub struct Pieces {
    address: Address,
    slots: Vec<Slot>,
}

impl Pieces {
    /// For `data`, which is what `address` names.
    pub fn of(address: &Address, data: &[u8]) -> Self {
        let mut slots = Vec::new();
        for (number, piece) in numbers(address).zip(data.chunks(PIECE_SIZE as usize)) {
            slots.push(Slot::Present(crc(piece) ^ mask(address.key, number)));
        }
        Self { address: *address, slots }
    }

    /// An entry that has no piece file has no pieces.
    pub fn read(file: Option<&File>, address: &Address) -> Result<Self> {
        let numbers = numbers(address);
        let mut bytes = vec![[0; SLOT_SIZE as usize]; numbers.clone().count()];
        if let Some(file) = file {
            // What lies past the file's end stays zero, which is absent.
            file.read_at(bytes.as_flattened_mut(), numbers.start * SLOT_SIZE)?;
        }
        Ok(Self { address: *address, slots: bytes.into_iter().map(Slot::decode).collect() })
    }

    pub fn write(&self, file: &File) -> Result<()> {
        let bytes: Vec<u8> = self.slots.iter().flat_map(|slot| slot.encode()).collect();
        file.write_all_at(&bytes, numbers(&self.address).start * SLOT_SIZE)
    }

    pub fn are_present(&self) -> bool {
        self.slots.iter().all(|slot| slot.is_present())
    }

    /// Whether some are damaged, and storing them all again would take no new room.
    pub fn need_repair(&self) -> bool {
        self.slots.contains(&Slot::Damaged) && !self.slots.contains(&Slot::Absent)
    }

    pub fn mark_damaged(&mut self) {
        for slot in self.slots.iter_mut().filter(|slot| slot.is_present()) {
            *slot = Slot::Damaged;
        }
    }

    /// Whether `data` agrees with each slot that is present.
    pub fn agree_with(&self, data: &[u8]) -> bool {
        let actual = Self::of(&self.address, data);
        self.slots.iter().zip(actual.slots).all(|(stored, actual)| !stored.is_present() || *stored == actual)
    }

    /// Takes over the slots of `part`, which lies within these pieces.
    pub fn overlay(&mut self, part: &Self) {
        let skipped = (numbers(&part.address).start - numbers(&self.address).start) as usize;
        for (slot, new) in self.slots.iter_mut().skip(skipped).zip(&part.slots) {
            *slot = *new;
        }
    }

    /// Each piece's number, length and slot.
    fn each(&self) -> impl Iterator<Item = (u64, u64, Slot)> {
        let end = self.address.offset() + self.address.length() as u64;
        let describe = move |(number, slot): (u64, &Slot)| (number, PIECE_SIZE.min(end - number * PIECE_SIZE), *slot);
        numbers(&self.address).zip(&self.slots).map(describe)
    }

    pub fn present_bytes(&self) -> u64 {
        self.each().filter(|(_, _, slot)| slot.is_present()).map(|(_, length, _)| length).sum()
    }

    /// Those that are present, and those that are damaged.
    pub fn written_bytes(&self) -> u64 {
        self.each().filter(|(_, _, slot)| *slot != Slot::Absent).map(|(_, length, _)| length).sum()
    }

    /// The checksum of the block, if these are all its pieces and each is present.
    pub fn block_checksum(&self) -> Option<u64> {
        if !self.address.is_whole() || !self.are_present() {
            return None;
        }
        let key = self.address.key;
        let mut sum = crc(&[&key.0[..], &self.address.index.to_le_bytes()].concat());
        for (number, length, slot) in self.each() {
            let Slot::Present(masked) = slot else { return None };
            sum = concatenate(sum, masked ^ mask(key, number), length);
        }
        Some(sum.max(1))
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::cache::{BLOCK_SIZE, Block};

    fn random_block(length: u64) -> (Address, Vec<u8>) {
        let mut data = vec![0; length as usize];
        StdRng::seed_from_u64(length).fill_bytes(&mut data);
        (Address::in_file(Key([3; 16]), 5 * BLOCK_SIZE + length, 5), data)
    }

    #[test]
    fn pieces_add_up_to_the_checksum_of_their_block() {
        for length in [1, PIECE_SIZE - 1, PIECE_SIZE, PIECE_SIZE + 1, 7 * PIECE_SIZE, BLOCK_SIZE - 1, BLOCK_SIZE] {
            let (address, data) = random_block(length);
            let combined = Pieces::of(&address, &data).block_checksum();
            assert_eq!(combined, Some(Block::from_source(&address, data).checksum()), "{length}");
        }
    }

    #[test]
    fn sound_piece_fails_under_another_key_or_in_another_place() {
        let (address, data) = random_block(PIECE_SIZE);
        let pieces = Pieces::of(&address, &data);
        assert!(pieces.agree_with(&data));
        let other_key = Address::in_file(Key([4; 16]), 5 * BLOCK_SIZE + PIECE_SIZE, 5);
        let other_place = Address::in_file(address.key, 6 * BLOCK_SIZE + PIECE_SIZE, 6);
        for address in [other_key, other_place] {
            assert!(!Pieces { address, slots: pieces.slots.clone() }.agree_with(&data));
        }
    }
}
