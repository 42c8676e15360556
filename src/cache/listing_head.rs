//! The head of a stored listing.
//!
//! Editing a file does not change its directory's version, so unlike data a listing can be replaced,
//! and expires. The replaceable part is one record, the head: when it was built, its length and its
//! hash, followed by the listing if that fits. A longer one is stored like a file, keyed by its hash.

use serde::{Deserialize, Serialize};

use super::{BLOCK_SIZE, listing};

const MAX_INLINE: u64 = BLOCK_SIZE - 64;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Head {
    /// Wall-clock nanoseconds.
    pub built: u64,
    /// Length and BLAKE3 hash. `None` withdraws what was stored before.
    pub content: Option<(u64, [u8; 32])>,
}

impl Head {
    pub fn new(built: u64, listing: Option<&[u8]>) -> Self {
        Self { built, content: listing.map(|bytes| (bytes.len() as u64, blake3::hash(bytes).into())) }
    }

    /// Whether the listing is in blocks of its own.
    pub fn spans_blocks(&self) -> bool {
        self.content.is_some_and(|(length, _)| length > MAX_INLINE)
    }

    pub fn encode(&self, listing: &[u8]) -> Vec<u8> {
        [&postcard::to_stdvec(self).unwrap_or_default()[..], if self.spans_blocks() { &[][..] } else { listing }]
            .concat()
    }

    /// The head, and what follows it.
    pub fn decode(record: &[u8]) -> Option<(Self, &[u8])> {
        let (head, inline) = postcard::take_from_bytes::<Self>(record).ok()?;
        let length = head.content.map_or(0, |(length, _)| length);
        let inline_length = if head.spans_blocks() { 0 } else { length };
        (length <= listing::MAX_SIZE as u64 && inline.len() as u64 == inline_length).then_some((head, inline))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn head_decodes_with_exactly_its_listing(built: u64, listing: Vec<u8>) {
            let head = Head::new(built, Some(&listing));
            let record = head.encode(&listing);
            prop_assert_eq!(Head::decode(&record), Some((head, &listing[..])));
            prop_assert_eq!(Head::decode(&record[..record.len() - 1]), None);
            prop_assert!(Head::decode(&[&record[..], &[0]].concat()).is_none());
        }

        #[test]
        fn head_never_promises_more_than_the_limit(built: u64, length in prop_oneof![MAX_INLINE + 1..1 << 31, 1 << 30..u64::MAX]) {
            let head = Head { built, content: Some((length, [0; 32])) };
            let decoded = Head::decode(&head.encode(&[])).map(|(head, _)| head);
            prop_assert_eq!(decoded, (length <= listing::MAX_SIZE as u64).then_some(head));
        }
    }
}
