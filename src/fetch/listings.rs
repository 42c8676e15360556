//! Listings in the disk and HTTP tiers.
//!
//! The blocks of a long listing are fetched like a file's. Its head can be replaced, so every tier is asked for it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::{CachedFile, Fetcher};
use crate::cache::listing::Listing;
use crate::cache::listing_head::Head;
use crate::cache::store::{Admission, Item, Lease, Lookup, PutError};
use crate::cache::{Address, BLOCK_SIZE, Block, Key, Namespace};
use crate::clock::wall_ns;

/// A head from further in the future would outlive its expiry, and outrank every refresh.
const MAX_CLOCK_SKEW_NS: u64 = 300 * 1_000_000_000;
const BYTES_AT_ONCE: u64 = 8 * BLOCK_SIZE;

/// The stored listing of one version of one directory.
pub struct StoredListing<'a> {
    pub fetcher: &'a Arc<Fetcher>,
    pub namespace: &'a Namespace,
    pub key: Key,
    pub path: &'a Arc<Path>,
    /// Whether the mode bits let others list the directory.
    pub is_public: bool,
}

/// A head that is sound and has not expired.
pub struct Found {
    pub head: Head,
    record: Block,
    /// Whether that tier is in use, and has another head or none.
    disk_lacks_it: bool,
    remote_lacks_it: bool,
}

impl StoredListing<'_> {
    fn item(&self, address: Address) -> Item {
        Item { address, source: None, path: self.path.clone(), is_public: self.is_public, admission: Admission::ALWAYS }
    }

    fn record_item(&self, key: Key) -> Item {
        self.item(Address::record(key))
    }

    fn put_on_disk(&self, item: Item, block: &Block) {
        let address = item.address;
        let is_stored = self.fetcher.put_on_disk(item, block.clone());
        if !is_stored
            && address.file_size.is_none()
            && let Some(disk) = self.fetcher.tiers.disk()
        {
            // The head that it was to replace must not outlive it.
            disk.remove(address.key);
        }
    }

    /// The newer of the remote's head and the disk's, so that one refresh reaches every later mount. A caller who
    /// `will_build` what is missing may get the remote's lease, and other machines then wait for that build.
    pub fn find(&self, max_age: Duration, will_build: bool) -> (Option<Found>, Option<Lease>) {
        let now = wall_ns();
        let decode = |record: Block| {
            let (head, _) = Head::decode(record.data())?;
            (head.built < now + MAX_CLOCK_SKEW_NS).then_some((head, record))
        };
        let on_disk = self.fetcher.get_from_disk(self.record_item(self.key)).and_then(decode);
        let wants_lease = will_build && on_disk.is_none();
        let (on_remote, lease) = match self.fetcher.get_from_remote(&self.record_item(self.key), wants_lease) {
            Lookup::Hit(record) => (decode(record), None),
            Lookup::Miss(lease) => (None, lease),
            Lookup::Busy => (None, None),
        };

        let newest = on_disk.iter().chain(&on_remote).max_by_key(|(head, _)| head.built);
        let fresh = newest.filter(|(head, _)| Duration::from_nanos(now.saturating_sub(head.built)) < max_age);
        let Some((head, record)) = fresh.cloned() else { return (None, lease) };
        let lacks_it = |held: &Option<(Head, Block)>| held.as_ref().is_none_or(|(held, _)| *held != head);
        let disk_lacks_it = self.fetcher.tiers.disk().is_some() && lacks_it(&on_disk);
        let remote_lacks_it = self.fetcher.tiers.remote().is_some() && lacks_it(&on_remote);
        (Some(Found { head, record, disk_lacks_it, remote_lacks_it }), lease)
    }

    /// Reads the listing, and keeps it on disk if it came from the remote.
    pub fn read(&self, found: &Found) -> Option<Listing> {
        let (length, hash) = found.head.content?;
        let mut bytes = Head::decode(found.record.data())?.1.to_vec();
        let (key, path) = (self.namespace.content(&hash), self.path.clone());
        let file =
            Arc::new(CachedFile { key, size: length, source: None, path, is_public: self.is_public, origin: None });
        while (bytes.len() as u64) < length {
            let offset = bytes.len() as u64;
            for part in self.fetcher.read_and_wait(&file, offset..offset + BYTES_AT_ONCE)?.parts {
                bytes.extend_from_slice(&part);
            }
        }
        if blake3::hash(&bytes) != hash {
            return None;
        }
        let listing = Listing::decode(bytes)?;
        if found.disk_lacks_it {
            self.put_on_disk(self.record_item(self.key), &found.record);
        }
        Some(listing)
    }

    /// Sees that every tier has `listing`. False if a refresh has replaced it since it was built,
    /// which storing it would undo.
    pub fn offer(&self, listing: &Listing, built: u64) -> Result<bool, PutError> {
        let Some(newer) = self.find(Duration::MAX, false).0.filter(|found| found.head.built >= built) else {
            return self.write(Some(listing), built).map(|()| true);
        };
        if newer.head != Head::new(newer.head.built, Some(listing.bytes())) {
            return Ok(false);
        }
        // A head says nothing of whether the blocks that it names are still there.
        let is_everywhere = !newer.head.spans_blocks() && !newer.disk_lacks_it && !newer.remote_lacks_it;
        if is_everywhere { Ok(true) } else { self.write(Some(listing), newer.head.built).map(|()| true) }
    }

    /// Stores `listing`, or with `None` withdraws the stored one. The disk gets it even if a PUT fails.
    pub fn write(&self, listing: Option<&Listing>, built: u64) -> Result<(), PutError> {
        let head = Head::new(built, listing.map(Listing::bytes));
        let bytes = listing.map_or(&[][..], Listing::bytes);
        let mut result = Ok(());
        if let Some((length, hash)) = head.content.filter(|_| head.spans_blocks()) {
            for (chunk, index) in bytes.chunks(BLOCK_SIZE as usize).zip(0..) {
                let item = self.item(Address::in_file(self.namespace.content(&hash), length, index));
                self.put_everywhere(item, chunk.to_vec(), &mut result);
            }
        }
        // Last, so that no head names blocks that are not there yet. A withdrawal gives nothing away.
        let item = Item { is_public: self.is_public || listing.is_none(), ..self.item(Address::record(self.key)) };
        self.put_everywhere(item, head.encode(bytes), &mut result);
        result
    }

    fn put_everywhere(&self, item: Item, data: Vec<u8>, result: &mut Result<(), PutError>) {
        let block = Block::from_source(&item.address, data);
        self.put_on_disk(item.clone(), &block);
        if result.is_ok() {
            *result = self.fetcher.put_on_remote(&item, &block);
        }
    }

    /// A record that goes with the listing, and that never changes.
    pub fn read_record(&self, key: Key) -> Option<Block> {
        if let Some(record) = self.fetcher.get_from_disk(self.record_item(key)) {
            return Some(record);
        }
        let record = self.fetcher.get_from_remote(&self.record_item(key), false).block()?;
        self.put_on_disk(self.record_item(key), &record);
        Some(record)
    }

    pub fn write_record(&self, key: Key, data: Vec<u8>) -> Result<(), PutError> {
        let mut result = Ok(());
        self.put_everywhere(self.item(Address::record(key)), data, &mut result);
        result
    }
}
