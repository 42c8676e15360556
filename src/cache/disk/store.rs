//! The disk as one of the pipeline's tiers.

use super::{Claim, Disk};
use crate::cache::Block;
use crate::cache::store::{Item, Lease, Leasing, Lookup, PutError, PutErrorKind, Store};
use crate::stats::Tier;

impl Disk {
    fn miss(&self, item: &Item, claim: Option<Claim>) -> Lookup {
        // Whoever held the lease before may have stored the block.
        match self.has(&item.address).then(|| self.get(&item.address, &item.path)).flatten() {
            Some(block) => Lookup::Hit(block),
            None => Lookup::Miss(claim.map(|claim| Box::new(claim) as Lease)),
        }
    }
}

impl Store for Disk {
    fn tier(&self) -> Tier {
        Tier::Disk
    }

    fn get(&self, item: &Item, leasing: Leasing) -> Lookup {
        let address = &item.address;
        if leasing == Leasing::Wait {
            return self.miss(item, self.claim(address, &item.path));
        }
        let early = (leasing == Leasing::Try && !self.may_have(address.key)).then(|| self.try_claim(address));
        if let Some(block) = self.get(address, &item.path) {
            return Lookup::Hit(block);
        }
        match (leasing, early) {
            (_, Some(Ok(claim))) => Lookup::Miss(claim.map(|claim| Box::new(claim) as Lease)),
            (Leasing::No, _) => Lookup::Miss(None),
            _ => self.try_claim(address).map_or(Lookup::Busy, |claim| self.miss(item, claim)),
        }
    }

    fn put(&self, item: &Item, block: &Block) -> Result<(), PutError> {
        if self.put(&item.address, block, item.admission, &item.path) {
            Ok(())
        } else if self.writes.is_tripped() {
            Err(PutError { kind: PutErrorKind::Bypassed, message: "the disk cache keeps failing".into() })
        } else {
            Err(PutError { kind: PutErrorKind::Refused, message: "the disk cache is full".into() })
        }
    }

    fn would_keep(&self, item: &Item) -> bool {
        self.space.would_admit(item.address.key, item.address.length() as u64, item.admission)
    }
}
