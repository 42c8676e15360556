//! The tier without a mount. Two `Disk`s on one directory stand for two processes, except for `fcntl` locks.

mod admission;
mod entries;
mod index;
mod limits;
mod parts;
mod pinning;

use std::fs;
use std::time::Instant;

use tempfile::TempDir;

use super::*;
use crate::cache::Block;
use crate::cache::store::{Admission, Item, Leasing, Lookup};
use crate::clock::wall_ns;

const SIZE: u64 = 100_000;
const LARGE: u64 = 2 * BLOCK_SIZE + 5;
/// Holds ten entries of `SIZE`.
const CAP: u64 = 1100 << 10;

/// Displaces nothing but replaced versions, and is no guess.
const FITS_ONLY: Admission = Admission::Displace { before: 1 };

fn key(number: u32) -> Key {
    Key::from_hash(blake3::hash(&number.to_le_bytes()).as_bytes())
}

fn item(number: u32, size: u64, index: u64, admission: Admission) -> Item {
    let address = Address::in_file(key(number), size, index);
    Item { address, source: None, path: Path::new("file").into(), is_public: true, admission }
}

fn store(disk: &Disk, item: &Item) -> bool {
    disk.put(item, &Block::from_source(&item.address, vec![7; item.address.length()])).is_ok()
}

fn put(disk: &Disk, number: u32, admission: Admission) -> bool {
    store(disk, &item(number, SIZE, 0, admission))
}

fn stored(disk: &Disk, numbers: std::ops::Range<u32>) -> Vec<u32> {
    numbers.filter(|number| disk.has_whole(key(*number), SIZE)).collect()
}

fn files(numbers: std::ops::Range<u32>, size: u64) -> Vec<(Key, u64)> {
    numbers.map(|number| (key(number), size)).collect()
}

#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(30), "gave up waiting");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// In memory, where other tests' load cannot make the disk seem hung.
fn scratch() -> TempDir {
    TempDir::new_in("/dev/shm").unwrap()
}

fn open(cache: &TempDir, cap: u64) -> Arc<Disk> {
    let disk = Disk::open(cache.path(), Limits { size: Some(cap), min_free: MinFree::Bytes(0) }, Eviction::Epoch);
    let disk = disk.unwrap();
    disk.wait_until_indexed();
    disk
}

/// Holds the entries 0 to 9.
fn full(cache: &TempDir) -> Arc<Disk> {
    let disk = open(cache, CAP);
    assert_eq!((0..12).filter(|number| put(&disk, *number, FITS_ONLY)).count(), 10);
    disk.flush();
    disk
}

fn file_of(cache: &TempDir, number: u32, suffix: &str) -> PathBuf {
    let key = key(number).to_string();
    directory::path_in(cache.path()).join(&key[..1]).join(key + suffix)
}

fn new_pass() -> Admission {
    Admission::Policy { pass: wall_ns() }
}

/// Reads each file as a job would, and returns how many were hits.
fn read_all(disk: &Disk, numbers: impl IntoIterator<Item = u32>) -> usize {
    let mut hits = 0;
    for number in numbers {
        let item = item(number, SIZE, 0, new_pass());
        if disk.get(&item, Leasing::No).block().is_some() {
            hits += 1;
        } else if disk.would_keep(&item) {
            store(disk, &item);
        }
    }
    hits
}

/// The same in a process of its own.
fn run_job(cache: &TempDir, cap: u64, numbers: impl IntoIterator<Item = u32>) -> usize {
    let disk = open(cache, cap);
    let hits = read_all(&disk, numbers);
    disk.flush();
    hits
}

fn index_file(cache: &TempDir) -> PathBuf {
    directory::path_in(cache.path()).join("index-v1")
}
