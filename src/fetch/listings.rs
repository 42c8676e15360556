//! Listings in the disk and HTTP tiers.
//!
//! The blocks of a long listing are fetched like a file's. Its head can be replaced, so every tier is asked for it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::job::lanes_of;
use super::scheduler::Lane;
use super::{Access, CachedFile, Fetcher};
use crate::cache::listing::Listing;
use crate::cache::listing_head::Head;
use crate::cache::store::{Admission, Item, Lease, Leasing, Lookup, PutError, Store};
use crate::cache::{Address, BLOCK_SIZE, Block, Key, Namespace};
use crate::clock::wall_ns;
use crate::stats::Tier;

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
    /// The tiers that have another head, or none.
    lacking: Vec<Arc<dyn Store>>,
}

impl StoredListing<'_> {
    fn item(&self, address: Address) -> Item {
        Item { address, path: self.path.clone(), is_public: self.is_public, admission: Admission::ALWAYS }
    }

    /// `None` if the tier hangs.
    fn call<T: Send + 'static>(
        &self,
        store: &Arc<dyn Store>,
        lane: Lane,
        call: impl FnOnce(&dyn Store) -> T + Send + 'static,
    ) -> Option<T> {
        let store = Some(store.clone()).filter(|store| !store.is_hung())?;
        self.fetcher.call(lane, move || call(&*store))
    }

    fn get(&self, store: &Arc<dyn Store>, key: Key, leasing: Leasing) -> Lookup {
        let item = self.item(Address::record(key));
        let lookup = self.call(store, lanes_of(&**store).0, move |store| store.get(&item, leasing));
        lookup.unwrap_or(Lookup::Miss(None))
    }

    /// Only a failure of the remote is an error.
    fn put(&self, store: &Arc<dyn Store>, item: Item, block: &Block) -> Result<(), PutError> {
        let (tiers, key, is_record) = (&self.fetcher.tiers, item.address.key, item.address.file_size.is_none());
        if store.tier() == Tier::Http && tiers.http_for(0).is_some_and(|http| !http.accepts(item.is_public)) {
            return Ok(());
        }
        let block = block.clone();
        let result = self.call(store, lanes_of(&**store).1, move |store| store.put(&item, &block));
        if store.tier() == Tier::Http {
            return result.unwrap_or(Ok(()));
        }
        if is_record && !matches!(result, Some(Ok(()))) {
            // The head that it was to replace must not outlive it.
            tiers.disk_for(0).into_iter().for_each(|disk| disk.remove(key));
        }
        Ok(())
    }

    /// The newer of the remote's head and the disk's, so that one refresh reaches every later mount. A caller who
    /// `will_build` what is missing may get the remote's lease, and other machines then wait for that build.
    pub fn find(&self, max_age: Duration, will_build: bool) -> (Option<Found>, Option<Lease>) {
        let (now, mut heads, mut lease) = (wall_ns(), Vec::<(_, Option<(Block, Head)>)>::new(), None);
        for store in self.fetcher.tiers.stores() {
            let wants_lease = will_build && store.tier() == Tier::Http && heads.iter().all(|(_, head)| head.is_none());
            let record = match self.get(store, self.key, if wants_lease { Leasing::Try } else { Leasing::No }) {
                Lookup::Hit(record) => Some(record),
                Lookup::Miss(granted) => {
                    lease = granted;
                    None
                }
                Lookup::Busy => None,
            };
            let head = record.as_ref().and_then(|record| Some(Head::decode(record.data())?.0));
            heads.push((store, record.zip(head).filter(|(_, head)| head.built < now + MAX_CLOCK_SKEW_NS)));
        }
        let newest = heads.iter().filter_map(|(_, head)| head.clone()).max_by_key(|(_, head)| head.built);
        let fresh = newest.filter(|(_, head)| Duration::from_nanos(now.saturating_sub(head.built)) < max_age);
        let found = fresh.map(|(record, head)| {
            let lacking = heads.iter().filter(|(_, held)| held.as_ref().is_none_or(|(_, held)| *held != head));
            Found { head, record, lacking: lacking.map(|(store, _)| Arc::clone(store)).collect() }
        });
        (found, lease)
    }

    /// Reads the listing, and keeps it on disk if it came from the remote.
    pub fn read(&self, found: &Found) -> Option<Listing> {
        let (length, hash) = found.head.content?;
        let mut bytes = Head::decode(found.record.data())?.1.to_vec();
        let (key, path) = (self.namespace.content(&hash), self.path.clone());
        let file = Arc::new(CachedFile { key, size: length, path, is_public: self.is_public, origin: None });
        while (bytes.len() as u64) < length {
            let offset = bytes.len() as u64;
            let access = Access { admission: Admission::ALWAYS, is_sequential: true };
            let served = self.fetcher.read_and_wait(&file, offset..offset + BYTES_AT_ONCE, access)?;
            served.parts.iter().for_each(|part| bytes.extend_from_slice(part));
        }
        let listing = Some(bytes).filter(|bytes| blake3::hash(bytes) == hash).and_then(Listing::decode)?;
        for disk in found.lacking.iter().filter(|store| store.tier() == Tier::Disk) {
            self.put(disk, self.item(Address::record(self.key)), &found.record).ok()?;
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
        let is_everywhere = !newer.head.spans_blocks() && newer.lacking.is_empty();
        if is_everywhere { Ok(true) } else { self.write(Some(listing), newer.head.built).map(|()| true) }
    }

    /// Stores `listing`, or with `None` withdraws the stored one. The disk gets it even if a PUT fails.
    pub fn write(&self, listing: Option<&Listing>, built: u64) -> Result<(), PutError> {
        let head = Head::new(built, listing.map(Listing::bytes));
        let (bytes, mut result) = (listing.map_or(&[][..], Listing::bytes), Ok(()));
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
        for store in self.fetcher.tiers.stores() {
            if store.tier() == Tier::Disk || result.is_ok() {
                let put = self.put(store, item.clone(), &block);
                *result = result.clone().and(put);
            }
        }
    }

    /// A record that goes with the listing, and that never changes.
    pub fn read_record(&self, key: Key) -> Option<Block> {
        let stores = self.fetcher.tiers.stores();
        let get = |(position, store)| Some((position, self.get(store, key, Leasing::No).block()?));
        let (position, record) = stores.iter().enumerate().find_map(get)?;
        stores[..position]
            .iter()
            .try_for_each(|store| self.put(store, self.item(Address::record(key)), &record))
            .ok()?;
        Some(record)
    }

    pub fn write_record(&self, key: Key, data: Vec<u8>) -> Result<(), PutError> {
        let mut result = Ok(());
        self.put_everywhere(self.item(Address::record(key)), data, &mut result);
        result
    }
}
