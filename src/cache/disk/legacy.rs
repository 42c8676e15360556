//! What src/fs/live/fetch calls, until it uses [`Store`].

use std::path::Path;

use super::{Admission, Claim, Contended, Disk};
use crate::cache::store::{Item, Leasing, Store};
use crate::cache::{Address, Block};

fn item(address: &Address, path: &Path, admission: Admission) -> Item {
    Item { address: *address, path: path.into(), is_public: false, admission }
}

impl Disk {
    pub fn get(&self, address: &Address, path: &Path) -> Option<Block> {
        Store::get(self, &item(address, path, Admission::FREE_ROOM), Leasing::No).block()
    }

    pub fn put(&self, address: &Address, block: &Block, admission: Admission, path: &Path) -> bool {
        Store::put(self, &item(address, path, admission), block).is_ok()
    }

    pub fn has_room(&self, bytes: u64) -> bool {
        bytes <= self.free_bytes()
    }

    pub fn try_claim(&self, address: &Address) -> Result<Option<Claim>, Contended> {
        self.try_lease(address)
    }

    pub fn claim(&self, address: &Address, path: &Path) -> Option<Claim> {
        self.wait_for_lease(address, path)
    }
}
