//! A map in a memfd, which is whole whenever its process is killed, and which the next process takes over.
//!
//! A record has a kind, a key, a count and a value. A value is never changed in place: the new cell is
//! written, then published by one store, and then the old one is freed. A kill between the last two leaves
//! both, and the later generation counts. The index is in ordinary memory, and is rebuilt on opening.
//! `cells` has the layout.

mod cells;

use std::hash::BuildHasher;
use std::io;
use std::os::fd::OwnedFd;

use hashbrown::HashTable;
use parking_lot::MutexGuard;
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

pub use cells::MAX_VALUE;
use cells::{Arena, Cell, Pages};

use crate::sharded::{SHARDS, Sharded};

/// Each kind has keys of its own. The numbers are part of the layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kind(u8);

impl Kind {
    pub const NODE: Self = Self(1);
    pub const FILE_HANDLE: Self = Self(2);
    pub const DIRECTORY_NAMES: Self = Self(3);
    pub const LOCK_HOLDER: Self = Self(4);
    pub const PASSTHROUGH: Self = Self(5);
    pub const READER_BACKUP: Self = Self(6);
    pub const MOVE: Self = Self(7);
    pub const ABSENCE: Self = Self(8);
    pub const TTL: Self = Self(9);

    fn bit(self) -> u64 {
        1 << (self.0 % 64)
    }
}

pub struct Table {
    pages: Pages,
    shards: Sharded<Shard>,
}

#[derive(Default)]
struct Shard {
    index: HashTable<Cell>,
    arena: Arena,
    /// One bit for each kind that it has had, since most kinds are rare.
    kinds: u64,
}

/// One key, with its shard locked. Whoever holds one must not ask for another.
pub struct Record<'a> {
    pages: &'a Pages,
    shard: MutexGuard<'a, Shard>,
    name: (Kind, u64),
    cell: Option<Cell>,
}

fn hash(name: (Kind, u64)) -> u64 {
    FxBuildHasher.hash_one(name)
}

/// Part of the layout, so it must not follow a library's hash.
fn shard_of((kind, key): (Kind, u64)) -> usize {
    const { assert!(SHARDS == 1 << 6) };
    (key.wrapping_add(kind.0.into()).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58) as usize
}

impl Table {
    /// The memfd of an empty table.
    pub fn create() -> io::Result<OwnedFd> {
        Ok(rustix::fs::memfd_create("warmfs-table", rustix::fs::MemfdFlags::CLOEXEC)?)
    }

    /// Whether this release can take the table over. Another process may be using it meanwhile.
    pub fn check(memfd: &OwnedFd) -> io::Result<()> {
        cells::check_version(memfd)
    }

    /// Takes the table over. No other process may use it from here on.
    pub fn open(memfd: OwnedFd) -> io::Result<Self> {
        let table = Self { pages: Pages::open(memfd)?, shards: Sharded::default() };
        let mut shards: Vec<_> = table.shards.each().collect();
        let pages = &table.pages;
        let mut superseded = Vec::new();
        let mut records = vec![Vec::new(); SHARDS];
        pages.recover(|shard, page| records[shard].extend(shards[shard].arena.adopt(pages, shard, page)));
        for (shard, cells) in records.into_iter().enumerate() {
            // An index that grows reads every cell again, in no order.
            let Shard { index, kinds, .. } = &mut *shards[shard];
            *index = HashTable::with_capacity(cells.len());
            for cell in cells {
                let name = pages.name(cell);
                *kinds |= name.0.bit();
                match index.find_mut(hash(name), |other| pages.name(*other) == name) {
                    Some(other) if pages.is_later(cell, *other) => {
                        superseded.push((shard, std::mem::replace(other, cell)))
                    }
                    Some(_) => superseded.push((shard, cell)),
                    None => _ = index.insert_unique(hash(name), cell, |cell| hash(pages.name(*cell))),
                }
            }
        }
        for (shard, cell) in superseded {
            shards[shard].arena.free(pages, cell);
        }
        drop(shards);
        Ok(table)
    }

    pub fn lock(&self, kind: Kind, key: u64) -> Record<'_> {
        let name = (kind, key);
        let pages = &self.pages;
        let shard = self.shards.lock_shard(shard_of(name));
        let cell = shard.index.find(hash(name), |cell| pages.name(*cell) == name).copied();
        Record { pages, shard, name, cell }
    }

    /// How many records there are, of every kind.
    pub fn len(&self) -> usize {
        self.shards.each().map(|shard| shard.index.len()).sum()
    }

    /// Calls `each` with the key, the count and the encoded value of every record of a kind, under its lock.
    pub fn for_each(&self, kind: Kind, mut each: impl FnMut(u64, u64, &[u8])) {
        for shard in self.shards.each() {
            if shard.kinds & kind.bit() == 0 {
                continue;
            }
            // In the order of memory, which is several times as fast.
            let mut cells: Vec<_> = shard.index.iter().copied().collect();
            cells.sort_unstable();
            for cell in cells.into_iter().filter(|cell| self.pages.name(*cell).0 == kind) {
                each(self.pages.name(cell).1, self.pages.count(cell), self.pages.value(cell));
            }
        }
    }
}

impl Record<'_> {
    pub fn exists(&self) -> bool {
        self.cell.is_some()
    }

    pub fn get<'a, T: Deserialize<'a>>(&'a self) -> Option<T> {
        postcard::from_bytes(self.pages.value(self.cell?)).ok()
    }

    /// Keeps the count, which starts at 0. Fails for a value of over [`MAX_VALUE`] bytes, or without memory.
    pub fn set(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.set_encoded(postcard::to_slice(value, &mut [0; MAX_VALUE]).map_err(|_| io::ErrorKind::InvalidInput)?)
    }

    /// The same, for a value that borrowed from the old one and so had to be encoded first.
    pub fn set_encoded(&mut self, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() > MAX_VALUE {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let pages = self.pages;
        let name = self.name;
        let Shard { index, arena, kinds } = &mut *self.shard;
        let cell = arena.allocate(pages, bytes.len())?;
        *kinds |= name.0.bit();
        pages.publish(cell, name, bytes, self.cell);
        match self.cell.replace(cell) {
            Some(old) => {
                if let Some(entry) = index.find_mut(hash(name), |cell| *cell == old) {
                    *entry = cell;
                }
                arena.free(pages, old);
            }
            None => _ = index.insert_unique(hash(name), cell, |cell| hash(pages.name(*cell))),
        }
        Ok(())
    }

    pub fn count(&self) -> u64 {
        self.cell.map_or(0, |cell| self.pages.count(cell))
    }

    /// One store, and so cheaper than a new value. Does nothing if there is no record.
    pub fn set_count(&mut self, count: u64) {
        if let Some(cell) = self.cell {
            self.pages.set_count(cell, count);
        }
    }

    pub fn remove(&mut self) {
        let (Some(cell), pages) = (self.cell.take(), self.pages) else { return };
        let Shard { index, arena, .. } = &mut *self.shard;
        if let Ok(entry) = index.find_entry(hash(self.name), |other| *other == cell) {
            entry.remove();
        }
        arena.free(pages, cell);
        if index.capacity() > 8 * index.len().max(64) {
            index.shrink_to_fit(|cell| hash(pages.name(*cell)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::fs::File;
    use std::os::unix::fs::{FileExt, MetadataExt};

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn new_table() -> (File, Table) {
        let memfd = File::from(Table::create().unwrap());
        let table = reopen(&memfd);
        (memfd, table)
    }

    fn reopen(memfd: &File) -> Table {
        Table::open(memfd.try_clone().unwrap().into()).unwrap()
    }

    fn contents(table: &Table) -> BTreeMap<u64, (u64, Vec<u8>)> {
        let mut found = BTreeMap::new();
        table.for_each(Kind::NODE, |key, count, value| {
            assert!(found.insert(key, (count, postcard::from_bytes(value).unwrap())).is_none());
        });
        found
    }

    #[test]
    fn kill_between_publishing_a_value_and_freeing_the_old_one_leaves_the_new() {
        let (memfd, table) = new_table();
        let mut record = table.lock(Kind::NODE, 7);
        record.set(&vec![1u8]).unwrap();
        record.set_count(3);
        let cell = record.shard.arena.allocate(&table.pages, 2).unwrap();
        table.pages.publish(cell, record.name, &[1, 2], record.cell);
        drop(record);
        let successor = reopen(&memfd);
        assert_eq!(contents(&successor), BTreeMap::from([(7, (3, vec![2]))]));
        successor.lock(Kind::NODE, 7).remove();
        assert_eq!(contents(&reopen(&memfd)), BTreeMap::new());
    }

    #[test]
    fn memory_is_given_back_when_the_records_go() {
        let (memfd, table) = new_table();
        (0..50_000).for_each(|key| table.lock(Kind::NODE, key).set(&vec![0u8; 200]).unwrap());
        let full = memfd.metadata().unwrap().blocks();
        (0..50_000).for_each(|key| table.lock(Kind::NODE, key).remove());
        assert!(memfd.metadata().unwrap().blocks() < full / 8);
    }

    #[test]
    fn records_belong_to_the_shards_that_the_layout_states() {
        let names = [(Kind::NODE, 0), (Kind::NODE, 1), (Kind::MOVE, 1 << 40), (Kind::FILE_HANDLE, u64::MAX)];
        assert_eq!(names.map(shard_of), [39, 15, 39, 39]);
    }

    #[test]
    fn table_of_another_layout_is_refused() {
        let (memfd, _table) = new_table();
        memfd.write_all_at(&[9], 7).unwrap();
        assert!(Table::open(memfd.into()).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, ..crate::seeded_cases() })]

        #[test]
        fn successor_finds_what_a_plain_map_holds(steps in vec((0..6u8, 0..40u64, 0..1500usize), 0..300)) {
            let ((memfd, mut table), mut model) = (new_table(), BTreeMap::new());
            for (action, key, size) in steps {
                match action {
                    0 => _ = (table.lock(Kind::NODE, key).remove(), model.remove(&key)),
                    1 if size < 300 => table = reopen(&memfd),
                    _ => {
                        let (mut record, value) = (table.lock(Kind::NODE, key), vec![size as u8; size]);
                        record.set(&value).unwrap();
                        record.set_count(record.count() + 1);
                        model.insert(key, (model.get(&key).map_or(0, |(count, _)| *count) + 1, value));
                    }
                }
            }
            prop_assert_eq!(contents(&reopen(&memfd)), model);
        }

        #[test]
        fn damaged_table_opens_and_stays_usable(noise in vec((8..200_000u64, any::<u8>()), 0..2000)) {
            let (memfd, table) = new_table();
            (0..500).for_each(|key| table.lock(Kind::NODE, key).set(&key).unwrap());
            noise.iter().for_each(|(at, byte)| memfd.write_all_at(&[*byte], *at).unwrap());
            let table = reopen(&memfd);
            for key in 0..500 {
                table.lock(Kind::NODE, key).set(&(key + 1)).unwrap();
            }
            prop_assert!((0..500).all(|key| table.lock(Kind::NODE, key).get() == Some(key + 1)));
        }
    }
}
