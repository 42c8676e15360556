//! Sealed entries: with a secret, the remote sees no content and no name, and can forge neither.
//!
//! Each entry has a name and an AES-256-GCM key of its own, both derived from the secret and the block's
//! address. So an entry opens under no other name. docs/formats.md has the format.

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, MAX_TAG_LEN, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};

use crate::cache::key::{KeyMask, Secret};
use crate::cache::{Address, Block};

/// How much longer an entry is than its block.
pub(super) const OVERHEAD: usize = MAX_TAG_LEN + NONCE_LEN;

pub struct Seal {
    names: [u8; 32],
    keys: [u8; 32],
    /// Taken off each key, so that machines share entries whether or not their disks need a mask.
    mask: KeyMask,
}

impl Seal {
    pub fn new(secret: &Secret) -> Self {
        Self {
            names: secret.derive("warmfs sealed v1 entry name"),
            keys: secret.derive("warmfs sealed v1 entry key"),
            mask: KeyMask::default(),
        }
    }

    /// For the keys of [`Namespace::masked`](crate::cache::Namespace::masked).
    pub fn for_masked_keys(secret: &Secret) -> Self {
        Self { mask: KeyMask::of(secret), ..Self::new(secret) }
    }

    /// 64 hex digits, where a plain entry's name has 40.
    pub(super) fn name(&self, address: &Address) -> String {
        hex::encode(self.derive(&self.names, address))
    }

    /// `None` if the system has no random numbers to give.
    pub fn seal(&self, address: &Address, block: &Block) -> Option<Vec<u8>> {
        let mut nonce = [0; NONCE_LEN];
        SystemRandom::new().fill(&mut nonce).ok()?;
        let mut entry = Vec::with_capacity(block.data().len() + OVERHEAD);
        entry.extend_from_slice(block.data());
        self.key(address)?
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut entry)
            .ok()?;
        entry.extend(nonce);
        Some(entry)
    }

    pub fn open(&self, address: &Address, mut entry: Vec<u8>) -> Option<Block> {
        let (sealed, nonce) = entry.split_last_chunk_mut()?;
        let length =
            self.key(address)?.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), sealed).ok()?.len();
        let fits = if address.file_size.is_some() { length == address.length() } else { length <= address.length() };
        entry.truncate(length);
        fits.then(|| Block::from_source(address, entry))
    }

    fn key(&self, address: &Address) -> Option<LessSafeKey> {
        UnboundKey::new(&AES_256_GCM, &self.derive(&self.keys, address)).ok().map(LessSafeKey::new)
    }

    fn derive(&self, from: &[u8; 32], address: &Address) -> [u8; 32] {
        let mut unmasked = *address;
        unmasked.key = self.mask.toggle(address.key);
        let mut hasher = blake3::Hasher::new_keyed(from);
        hasher.update(&unmasked.entry_key().0).update(&address.index.to_le_bytes());
        hasher.finalize().into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::cache::{BLOCK_SIZE, Key};

    fn seal_of(secret: &str) -> Seal {
        Seal::new(&Secret::parse(secret.repeat(32).as_bytes()).unwrap())
    }

    fn sealed(data: &[u8]) -> (Address, Vec<u8>) {
        let address = Address::in_file(Key([7; 16]), data.len() as u64, 0);
        (address, seal_of("a").seal(&address, &Block::from_source(&address, data.to_vec())).unwrap())
    }

    #[test]
    fn no_two_entries_share_a_nonce() {
        assert_ne!(sealed(b"same").1, sealed(b"same").1);
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn entry_opens_with_its_own_secret_and_address_only(data in vec(any::<u8>(), 0..2000)) {
            let (address, entry) = sealed(&data);
            for own in [address, Address::record(address.key)] {
                prop_assert_eq!(seal_of("a").open(&own, entry.clone()).unwrap().data().to_vec(), data.clone());
            }
            let other_size = Address::in_file(address.key, data.len() as u64 + 1, 0);
            let other_index = Address::in_file(address.key, data.len() as u64 + BLOCK_SIZE, 1);
            for other in [Address::in_file(Key([8; 16]), data.len() as u64, 0), other_size, other_index] {
                prop_assert!(seal_of("a").open(&other, entry.clone()).is_none());
            }
            prop_assert!(seal_of("b").open(&address, entry).is_none());
        }

        #[test]
        fn changed_entry_never_opens(data in vec(any::<u8>(), 0..100), at: prop::sample::Index, flip in 1..=255u8) {
            let (address, entry) = sealed(&data);
            let at = at.index(entry.len());
            let mut flipped = entry.clone();
            flipped[at] ^= flip;
            for changed in [&flipped, &entry[..at], &entry[at + 1..], &[&entry[..], &[flip]].concat()] {
                prop_assert!(seal_of("a").open(&Address::record(address.key), changed.to_vec()).is_none());
            }
        }
    }
}
