//! Blocks that are stored and read in pieces.

use super::*;
use crate::cache::block::PIECE_SIZE;

/// The pieces of the large file 0 that hold these bytes, which lie in one block.
fn part(bytes: std::ops::Range<u64>) -> Item {
    let block = item(0, LARGE, bytes.start / BLOCK_SIZE, Admission::ALWAYS);
    Item { address: block.address.part(&bytes), ..block }
}

fn content(item: &Item) -> Vec<u8> {
    (item.address.offset()..).take(item.address.length()).map(|offset| (offset % 251) as u8).collect()
}

fn put_part(disk: &Disk, bytes: std::ops::Range<u64>) {
    let item = part(bytes);
    disk.put(&item, &Block::from_source(&item.address, content(&item))).unwrap();
}

fn hits(disk: &Disk, bytes: std::ops::Range<u64>) -> bool {
    let item = part(bytes);
    let block = disk.get(&item, Leasing::No).block();
    assert!(block.as_ref().is_none_or(|block| block.data() == &content(&item)));
    assert_eq!(disk.has(&item.address), block.is_some());
    block.is_some()
}

/// The bytes that this thread reads during `action`, and the calls that it makes for them.
fn reads_during(action: impl FnOnce()) -> (u64, u64) {
    let counts = || {
        let (file, mut text) = (File::open("/proc/thread-self/io").unwrap(), [0; 512]);
        let length = std::os::unix::fs::FileExt::read_at(&file, &mut text, 0).unwrap();
        let words: Vec<_> = str::from_utf8(&text[..length]).unwrap().split_whitespace().collect();
        (words[1].parse::<u64>().unwrap(), words[5].parse::<u64>().unwrap())
    };
    let before = counts();
    action();
    let after = counts();
    (after.0 - before.0, after.1 - before.1 - 1)
}

#[test]
fn get_hits_if_all_its_pieces_are_there_however_they_were_stored() {
    let cache = scratch();
    let (disk, other) = (open(&cache, 8 * CAP), open(&cache, 8 * CAP));
    put_part(&other, PIECE_SIZE..3 * PIECE_SIZE);
    put_part(&disk, 3 * PIECE_SIZE..4 * PIECE_SIZE);
    assert!(hits(&disk, 2 * PIECE_SIZE..4 * PIECE_SIZE) && hits(&disk, PIECE_SIZE..PIECE_SIZE + 1));
    assert!(!hits(&disk, 0..2 * PIECE_SIZE) && !hits(&disk, 0..BLOCK_SIZE) && !hits(&disk, LARGE - 1..LARGE));
    assert_eq!(disk.cached_bytes_of(files(0..1, LARGE)), Some(vec![3 * PIECE_SIZE]));
    assert!(maintenance::info(cache.path()).unwrap().bytes < 20 * PIECE_SIZE);

    put_part(&other, BLOCK_SIZE..2 * BLOCK_SIZE);
    put_part(&other, LARGE - 1..LARGE);
    put_part(&other, 2 * PIECE_SIZE..BLOCK_SIZE);
    assert!(hits(&disk, BLOCK_SIZE + 70_000..BLOCK_SIZE + 90_000) && hits(&disk, LARGE - 1..LARGE));
    assert!(!disk.has_whole(key(0), LARGE) && disk.verified_file(key(0), LARGE).is_none());
    assert!(!disk.is_known_whole(key(0), LARGE));
    put_part(&disk, 0..1);
    assert!(hits(&disk, 0..BLOCK_SIZE) && disk.has_whole(key(0), LARGE));
    assert!(disk.is_known_whole(key(0), LARGE) && disk.verified_file(key(0), LARGE).is_some());
    assert_eq!(maintenance::verify(cache.path()).unwrap().removed_entries, 0);
}

#[test]
fn small_get_reads_about_its_own_size_even_from_a_block_stored_without_pieces() {
    let cache = scratch();
    let disk = open(&cache, 8 * CAP);
    put_part(&disk, 0..BLOCK_SIZE);
    fs::remove_file(file_of(&cache, 0, ".pieces")).unwrap();
    put_part(&disk, BLOCK_SIZE..2 * BLOCK_SIZE);
    assert!(hits(&disk, 0..BLOCK_SIZE) && hits(&disk, 500_000..500_001));
    let items: Vec<_> = (0..100).map(|step| part(step * 20_000..step * 20_000 + 1)).collect();
    let (bytes, calls) = reads_during(|| assert!(items.iter().all(|item| disk.read_back(item).is_some())));
    assert!((100 * PIECE_SIZE..101 * PIECE_SIZE).contains(&bytes) && calls < 220, "{bytes} bytes, {calls} calls");
}

#[test]
fn damaged_piece_is_never_served_and_costs_only_itself() {
    let cache = scratch();
    let disk = open(&cache, 8 * CAP);
    let damage = |suffix, offset| {
        let file = File::options().write(true).open(file_of(&cache, 0, suffix)).unwrap();
        std::os::unix::fs::FileExt::write_all_at(&file, b"wrong", offset).unwrap();
    };
    put_part(&disk, 0..BLOCK_SIZE);
    for (suffix, offset) in [(".data", PIECE_SIZE + 9), (".pieces", 8)] {
        damage(suffix, offset);
        assert!(!hits(&disk, PIECE_SIZE..PIECE_SIZE + 1) && !hits(&disk, 0..BLOCK_SIZE));
        assert!(hits(&disk, 0..PIECE_SIZE) && hits(&disk, 2 * PIECE_SIZE..BLOCK_SIZE));
        put_part(&disk, PIECE_SIZE..PIECE_SIZE + 1);
        assert!(hits(&disk, 0..BLOCK_SIZE));
    }
    put_part(&disk, BLOCK_SIZE..BLOCK_SIZE + 1);
    damage(".data", BLOCK_SIZE);
    assert_eq!(maintenance::verify(cache.path()).unwrap().removed_entries, 1);
}
