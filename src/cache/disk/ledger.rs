//! How many bytes the cache holds, agreed between processes without a lock.
//!
//! Each process owns one slot of a small file, and counts there what it has added and removed. The
//! sum over all slots, those of dead processes included, is the total. A process adds before it
//! writes and reads the sum afterwards, so two cannot both take the last room. The file is read and
//! written, not mapped: a mapping would turn its truncation into a SIGBUS.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use parking_lot::Mutex;

use super::locks::byte_range;
use crate::cache::block::{checksum, number_at};

const SLOT_SIZE: usize = 24;
const MAX_SLOTS: usize = 4096;
const SLOTS_PER_READ: usize = 128;

/// Both only grow, and wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub added: u64,
    pub removed: u64,
}

impl Tally {
    pub fn bytes(self) -> u64 {
        (self.added.wrapping_sub(self.removed) as i64).max(0) as u64
    }

    fn plus(self, other: Self) -> Self {
        Self { added: self.added.wrapping_add(other.added), removed: self.removed.wrapping_add(other.removed) }
    }

    pub fn since(self, earlier: Self) -> Self {
        Self { added: self.added.wrapping_sub(earlier.added), removed: self.removed.wrapping_sub(earlier.removed) }
    }

    fn encode(self) -> [[u8; 8]; 3] {
        let (added, removed) = (self.added.to_le_bytes(), self.removed.to_le_bytes());
        [added, removed, checksum(&[&added, &removed]).to_le_bytes()]
    }

    fn decode(slot: &[u8]) -> Option<Self> {
        let tally = Self { added: number_at(slot, 0)?, removed: number_at(slot, 8)? };
        (tally.encode().as_flattened() == slot).then_some(tally)
    }
}

pub struct Ledger {
    file: File,
    slot: usize,
    own: Mutex<Tally>,
}

impl Ledger {
    /// Takes the first slot that no living process owns, and carries on its count.
    pub fn join(file: File) -> io::Result<Self> {
        for slot in 0..MAX_SLOTS {
            match fcntl(&file, FcntlArg::F_OFD_SETLK(&byte_range(libc::F_WRLCK, slot as u64, 1))) {
                Err(Errno::EAGAIN | Errno::EACCES) => continue,
                locked => locked?,
            };
            let ledger = Self { file, slot, own: Mutex::default() };
            let slots = ledger.slots();
            *ledger.own.lock() = slots.get(slot).copied().flatten().unwrap_or_default();
            if slot >= slots.len() {
                // Now, so that a scan counts the ledger's own room, and a later slot leaves no gap.
                ledger.write(slot, Tally::default());
            }
            return Ok(ledger);
        }
        Err(io::Error::other(format!("{MAX_SLOTS} processes use it already")))
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Whether another living process uses the cache.
    pub fn is_shared(&self) -> bool {
        let mut probe = byte_range(libc::F_WRLCK, 0, MAX_SLOTS as u64);
        fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut probe)).is_ok() && i32::from(probe.l_type) != libc::F_UNLCK
    }

    pub fn add(&self, bytes: u64) {
        self.count(Tally { added: bytes, removed: 0 });
    }

    pub fn remove(&self, bytes: u64) {
        self.count(Tally { added: 0, removed: bytes });
    }

    fn count(&self, change: Tally) {
        if change != Tally::default() {
            let mut own = self.own.lock();
            *own = own.plus(change);
            self.write(self.slot, *own);
        }
    }

    fn write(&self, slot: usize, tally: Tally) {
        // On a full disk this fails, and `mend` catches up later. Our own count stays right meanwhile.
        let _ = self.file.write_all_at(tally.encode().as_flattened(), (slot * SLOT_SIZE) as u64);
    }

    pub fn total(&self) -> Tally {
        self.others().plus(*self.own.lock())
    }

    pub fn others(&self) -> Tally {
        let slots = self.slots().into_iter().enumerate().filter(|(slot, _)| *slot != self.slot);
        slots.filter_map(|(_, tally)| tally).fold(Tally::default(), Tally::plus)
    }

    /// Whether every slot is readable and something has been counted.
    pub fn is_credible(&self) -> bool {
        self.slots().iter().all(Option::is_some) && self.total().bytes() > 0
    }

    /// Rewrites what is damaged. True if anything was, and so the total needs a scan.
    pub fn mend(&self) -> bool {
        let own = self.own.lock();
        let slots = self.slots();
        let damaged: Vec<usize> = (0..slots.len()).filter(|slot| slots[*slot].is_none()).collect();
        // A living owner puts its count back when it next looks.
        damaged.iter().for_each(|slot| self.write(*slot, Tally::default()));
        let lost = slots.get(self.slot).copied().flatten().unwrap_or_default() != *own;
        if lost {
            self.write(self.slot, *own);
        }
        lost || !damaged.is_empty()
    }

    fn slots(&self) -> Vec<Option<Tally>> {
        let read = || {
            let (mut slots, mut bytes) = (Vec::new(), [0; SLOTS_PER_READ * SLOT_SIZE]);
            for first in (0..MAX_SLOTS).step_by(SLOTS_PER_READ) {
                let read = self.file.read_at(&mut bytes, (first * SLOT_SIZE) as u64).unwrap_or(0);
                slots.extend(bytes[..read].chunks(SLOT_SIZE).map(Tally::decode));
                if read < bytes.len() {
                    break;
                }
            }
            slots
        };
        // A read can catch a slot half written.
        Some(read()).filter(|slots| slots.iter().all(Option::is_some)).unwrap_or_else(read)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn total_covers_the_living_and_the_dead() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let join = || Ledger::join(file.reopen().unwrap()).unwrap();
        let (first, second) = (join(), join());
        first.add(100);
        second.remove(30);
        assert!(second.is_shared());
        drop(first);
        assert_eq!(second.total().bytes(), 70);
        assert_eq!(join().total().bytes(), 70);
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn only_an_undamaged_slot_decodes(added: u64, removed: u64, at in 0..SLOT_SIZE, flip in 1..=255u8, noise: Vec<u8>) {
            let mut slot = Tally { added, removed }.encode().concat();
            prop_assert_eq!(Tally::decode(&slot), Some(Tally { added, removed }));
            slot[at] ^= flip;
            for damaged in [&slot, &slot[..at], &noise, &[0; SLOT_SIZE]] {
                prop_assert_eq!(Tally::decode(damaged), None);
            }
        }
    }
}
