//! How a block is named and stored on the remote: plain, with a checksum, or sealed.

use super::seal::{self, Seal};
use crate::cache::block::{Unchecked, entry_size};
use crate::cache::{Address, Block};

pub enum Codec {
    Plain,
    Sealed(Seal),
}

impl Codec {
    /// In hex.
    pub fn name(&self, address: &Address) -> String {
        match self {
            Self::Plain => format!("{}{:08x}", address.entry_key(), address.index),
            Self::Sealed(seal) => seal.name(address),
        }
    }

    /// How much longer an entry is than its block.
    pub fn overhead(&self) -> usize {
        match self {
            Self::Plain => entry_size(0, 1),
            Self::Sealed(_) => seal::OVERHEAD,
        }
    }

    pub fn encode(&self, address: &Address, block: &Block) -> Option<Vec<u8>> {
        match self {
            Self::Plain => {
                let mut entry = Vec::with_capacity(entry_size(block.data().len(), 1));
                block.encode(1, &mut entry);
                Some(entry)
            }
            Self::Sealed(seal) => seal.seal(address, block),
        }
    }

    /// The block keeps the entry's buffer.
    pub fn decode(&self, address: &Address, entry: Vec<u8>) -> Option<Block> {
        match self {
            Self::Plain => Unchecked { buffer: entry, start: 0 }.decode(address, 1),
            Self::Sealed(seal) => seal.open(address, entry),
        }
    }

    /// What an entry that does not decode may be.
    pub fn fault(&self) -> &'static str {
        match self {
            Self::Plain => "damaged",
            Self::Sealed(_) => "damaged or forged",
        }
    }
}
