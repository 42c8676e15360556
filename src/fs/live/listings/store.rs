//! Listings in the disk and HTTP tiers.
//!
//! Editing a file does not change its directory's version, so unlike data a listing can be replaced,
//! and expires. The replaceable part is one record, the head: when it was built, its length and its
//! hash, followed by the listing if that fits. A longer one is stored like a file, keyed by its hash.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cache::disk::Admission;
use crate::cache::http::Failure;
use crate::cache::listing::{self, Listing};
use crate::cache::{Address, BLOCK_SIZE, Block, Key, Stores};
use crate::clock::wall_ns;
use crate::workers::map_blocking;

const MAX_INLINE: usize = BLOCK_SIZE as usize - 64;
/// A head from further in the future would outlive its expiry, and outrank every refresh.
const MAX_CLOCK_SKEW_NS: u64 = 300 * 1_000_000_000;
const ALWAYS: Admission = Admission::Displace { before: u64::MAX };

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
struct Head {
    /// Wall-clock nanoseconds.
    built: u64,
    /// Length and BLAKE3 hash. `None` withdraws what was stored before.
    content: Option<(u64, [u8; 32])>,
}

/// The stored listing of one version of one directory.
pub struct StoredListing<'a> {
    pub stores: &'a Stores,
    pub key: Key,
    pub path: &'a Arc<Path>,
    /// Whether the mode bits let others list the directory.
    pub is_public: bool,
}

/// A head that is sound and has not expired.
pub struct Found {
    record: Block,
    head: Head,
    is_on_disk: bool,
    is_on_remote: bool,
}

impl Found {
    pub fn built(&self) -> u64 {
        self.head.built
    }

    /// Whether reading the listing takes more requests.
    pub fn spans_blocks(&self) -> bool {
        self.head.content.is_some_and(|(length, _)| length > MAX_INLINE as u64)
    }
}

fn decode_head(record: &[u8]) -> Option<(Head, &[u8])> {
    let (head, inline) = postcard::take_from_bytes::<Head>(record).ok()?;
    let length = head.content.map_or(0, |(length, _)| length);
    let inline_length = if length > MAX_INLINE as u64 { 0 } else { length };
    (length <= listing::MAX_SIZE as u64 && inline.len() as u64 == inline_length).then_some((head, inline))
}

fn content_of(listing: &[u8]) -> (u64, [u8; 32]) {
    (listing.len() as u64, blake3::hash(listing).into())
}

fn block_addresses(length: u64, hash: &[u8; 32]) -> Vec<Address> {
    (0..length.div_ceil(BLOCK_SIZE)).map(|index| Address::in_file(Key::from_hash(hash), length, index)).collect()
}

impl StoredListing<'_> {
    /// The newer of the remote's head and the disk's, so that one refresh reaches every later mount.
    pub fn find(&self, max_age: Duration) -> Option<Found> {
        let (address, now) = (Address::record(self.key), wall_ns());
        let sound = |record: Option<Block>| {
            let head = decode_head(record.as_ref()?.data())?.0;
            record.filter(|_| head.built < now + MAX_CLOCK_SKEW_NS).map(|record| (record, head))
        };
        let remote = sound(self.stores.http.as_ref().and_then(|http| http.get(&address, self.path)));
        let disk = sound(self.stores.disk.as_ref().and_then(|disk| disk.get(&address, self.path)));
        let (record, head) = disk.iter().chain(&remote).max_by_key(|(_, head)| head.built)?.clone();
        let [is_on_disk, is_on_remote] = [disk, remote].map(|tier| tier.is_some_and(|(_, held)| held == head));
        let is_fresh = Duration::from_nanos(now.saturating_sub(head.built)) < max_age;
        is_fresh.then(|| Found { record, head, is_on_disk, is_on_remote })
    }

    /// Reads the listing, and keeps it on disk if it came from the remote.
    pub fn read(&self, found: &Found) -> Option<Listing> {
        let (length, hash) = found.head.content?;
        let mut bytes = decode_head(found.record.data())?.1.to_vec();
        if found.spans_blocks() {
            for addresses in block_addresses(length, &hash).chunks(8) {
                for block in map_blocking(addresses, |address| self.get_block(address)) {
                    bytes.extend_from_slice(block?.data());
                }
            }
        }
        let listing = Some(bytes).filter(|bytes| blake3::hash(bytes) == hash).and_then(Listing::decode)?;
        if !found.is_on_disk {
            self.put_on_disk(&Address::record(self.key), &found.record);
        }
        Some(listing)
    }

    fn get_block(&self, address: &Address) -> Option<Block> {
        let on_disk = self.stores.disk.as_ref().and_then(|disk| disk.get(address, self.path));
        on_disk.or_else(|| {
            self.stores.http.as_ref()?.get(address, self.path).inspect(|block| self.put_on_disk(address, block))
        })
    }

    fn put_on_disk(&self, address: &Address, block: &Block) {
        if let Some(disk) = &self.stores.disk
            && !disk.put(address, block, ALWAYS, self.path)
            && address.file_size.is_none()
        {
            // The head that it was to replace must not outlive it.
            disk.remove(address.key);
        }
    }

    /// Sees that every tier has `listing`. False if a refresh has replaced it since it was built,
    /// which storing it would undo.
    pub fn offer(&self, listing: &Listing, built: u64) -> Result<bool, Failure> {
        let Some(newer) = self.find(Duration::MAX).filter(|found| found.built() >= built) else {
            return self.write(Some(listing), built).map(|()| true);
        };
        if newer.head.content != Some(content_of(listing.bytes())) {
            return Ok(false);
        }
        // A head says nothing of whether the blocks that it names are still there.
        let is_everywhere = !newer.spans_blocks()
            && (newer.is_on_disk || self.stores.disk.is_none())
            && (newer.is_on_remote || self.stores.http.is_none());
        if is_everywhere { Ok(true) } else { self.write(Some(listing), newer.built()).map(|()| true) }
    }

    /// Stores `listing`, or with `None` withdraws the stored one. The disk gets it even if a PUT fails.
    pub fn write(&self, listing: Option<&Listing>, built: u64) -> Result<(), Failure> {
        let bytes = listing.map(Listing::bytes);
        let content = bytes.map(content_of);
        let http = self.stores.http.as_ref().filter(|http| http.accepts(self.is_public || listing.is_none()));
        let mut result = Ok(());
        let mut put = |address: Address, data: Vec<u8>| {
            let block = Block::from_source(&address, data);
            self.put_on_disk(&address, &block);
            if let Some(http) = http.filter(|_| result.is_ok()) {
                result = http.put(&address, &block, self.path);
            }
        };
        let mut record = postcard::to_stdvec(&Head { built, content }).unwrap_or_default();
        match bytes.zip(content) {
            Some((bytes, (length, hash))) if bytes.len() > MAX_INLINE => {
                let chunks = bytes.chunks(BLOCK_SIZE as usize);
                block_addresses(length, &hash)
                    .into_iter()
                    .zip(chunks)
                    .for_each(|(address, chunk)| put(address, chunk.to_vec()));
            }
            _ => record.extend_from_slice(bytes.unwrap_or_default()),
        }
        // Last, so that no head names blocks that are not there yet.
        put(Address::record(self.key), record);
        result
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn head_never_promises_more_than_the_limit(built: u64, length in prop_oneof![0..4u64, any::<u64>()], tail: Vec<u8>) {
            let head = postcard::to_stdvec(&Head { built, content: Some((length, [0; 32])) }).unwrap();
            for record in [[&head[..], &tail].concat(), head, tail] {
                if let Some((Head { content: Some((length, _)), .. }, inline)) = decode_head(&record) {
                    prop_assert!(length <= listing::MAX_SIZE as u64);
                    prop_assert!(inline.len() as u64 == length || length > MAX_INLINE as u64);
                }
            }
        }
    }
}
