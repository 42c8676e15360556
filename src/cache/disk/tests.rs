//! The tier without a mount. Two `Disk`s on one directory stand for two processes, except for `fcntl` locks.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use rand::prelude::*;
use tempfile::TempDir;

use super::*;
use crate::cache::Block;
use crate::cache::block::PIECE_SIZE;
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

fn pinned(disk: &Disk, numbers: std::ops::Range<u32>) -> Vec<u32> {
    disk.cached_bytes_of(files(numbers.clone(), 1)).unwrap();
    numbers.filter(|number| disk.is_pinned(key(*number))).collect()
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

#[test]
fn miss_brings_a_lease_if_asked_and_anothers_block_is_a_hit() {
    let cache = scratch();
    let (disk, other) = (open(&cache, 8 * CAP), open(&cache, 8 * CAP));
    for item in [(0, SIZE, 0), (1, LARGE, 0), (1, LARGE, 2)].map(|at| item(at.0, at.1, at.2, Admission::ALWAYS)) {
        let get = |leasing| disk.get(&item, leasing);
        assert!(matches!(get(Leasing::No), Lookup::Miss(None)));
        assert!([Leasing::Try, Leasing::Wait].into_iter().all(|how| matches!(get(how), Lookup::Miss(Some(_)))));
        assert!(store(&other, &item));
        for leasing in [Leasing::Try, Leasing::Wait, Leasing::No] {
            assert!(get(leasing).block().unwrap().data() == &vec![7; item.address.length()]);
        }
        assert!(disk.may_have(item.address.key));
    }
    let asked = [(0, SIZE), (1, LARGE), (2, SIZE), (3, LARGE)].map(|(at, size)| (key(at), size));
    assert_eq!(disk.cached_bytes_of(asked.into()).unwrap(), [SIZE, BLOCK_SIZE + 5, 0, 0]);
}

#[test]
fn free_bytes_follow_puts_and_removals() {
    let cache = scratch();
    let disk = open(&cache, CAP);
    let empty = disk.free_bytes();
    assert!((10 * SIZE..CAP).contains(&empty));
    assert!((0..5).all(|number| put(&disk, number, Admission::FREE_ROOM)));
    assert!(disk.free_bytes() <= empty - 5 * SIZE);
    (0..5).for_each(|number| disk.remove(key(number)));
    wait_until(|| disk.free_bytes() == empty);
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

fn shuffled(numbers: std::ops::Range<u32>, seed: u64) -> Vec<u32> {
    let mut order: Vec<u32> = numbers.collect();
    order.shuffle(&mut StdRng::seed_from_u64(seed));
    order
}

fn allocated(cache: &TempDir) -> u64 {
    let files = walkdir::WalkDir::new(cache.path()).into_iter().flatten();
    files.filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum()
}

fn index_file(cache: &TempDir) -> PathBuf {
    directory::path_in(cache.path()).join("index-v1")
}

#[test]
fn pass_that_was_refused_is_not_offered_again_and_the_next_gets_in() {
    let cache = scratch();
    let disk = full(&cache);
    let first = item(20, SIZE, 0, new_pass());
    assert!(disk.would_keep(&first) && !store(&disk, &first));
    assert!(!disk.would_keep(&first) && !store(&disk, &first));
    let second = item(20, SIZE, 0, new_pass());
    assert!(disk.would_keep(&second) && store(&disk, &second));
    assert!(!disk.would_keep(&item(21, SIZE, 0, Admission::FREE_ROOM)));
}

#[test]
fn new_dataset_is_there_for_its_third_job_however_the_jobs_are_run() {
    // The old data fills the cache, overflows it, or leaves room for some of the new.
    for old in [0..10, 0..15, 0..8] {
        for runs_per_job in [1, 3] {
            let cache = scratch();
            run_job(&cache, CAP, old.clone());
            let job = |seed| -> usize {
                let order = shuffled(100..109, seed);
                order.chunks(9 / runs_per_job).map(|share| run_job(&cache, CAP, share.to_vec())).sum()
            };
            let hits = [1, 2, 3].map(job);
            assert!(hits[0] == 0 && hits[2] == 9, "{hits:?} after {old:?}, in {runs_per_job} runs each");
        }
    }
    let cache = scratch();
    let disk = open(&cache, CAP);
    for seed in 0..3 {
        read_all(&disk, shuffled(0..15, seed));
    }
    assert_eq!([3, 4, 5].map(|seed| read_all(&disk, shuffled(100..109, seed))), [0, 0, 9]);
}

#[test]
fn dataset_that_does_not_fit_hits_its_share_from_run_to_run() {
    for runs_per_epoch in [1, 4] {
        let cache = scratch();
        let epoch = |seed| -> usize {
            let order = shuffled(0..120, seed);
            order.chunks(120 / runs_per_epoch).map(|share| run_job(&cache, 6 * CAP, share.to_vec())).sum()
        };
        let hits = [0, 1, 2, 3, 4].map(epoch);
        let share = stored(&open(&cache, 6 * CAP), 0..120).len();
        assert!(share >= 60 && hits[1] * 100 >= share * 85, "{hits:?} of {share}");
        assert!(hits[2..].iter().all(|hits| hits * 100 >= share * 95), "{hits:?} of {share}");
    }
}

#[test]
fn ranks_that_read_the_same_file_together_make_one_pass() {
    let cache = scratch();
    full(&cache);
    let ranks = [(); 4].map(|()| open(&cache, CAP));
    let began = wall_ns();
    for (delay, rank) in (0..).zip(&ranks) {
        assert!(!put(rank, 20, Admission::Policy { pass: began + delay }));
        rank.flush();
    }
    assert!(put(&open(&cache, CAP), 20, new_pass()));
}

#[test]
fn guesses_that_nobody_read_go_first() {
    let cache = scratch();
    let disk = open(&cache, CAP);
    read_all(&disk, 0..4);
    // Read from memory, before it is stored.
    disk.touch(key(4));
    disk.flush();
    assert!((4..10).all(|number| put(&disk, number, Admission::FREE_ROOM)));
    disk.flush();
    disk.touch(key(5));
    assert_eq!(read_all(&disk, [6]), 1);
    assert!(disk.get(&item(7, SIZE, 0, Admission::FREE_ROOM), Leasing::No).block().is_some());
    assert!(!put(&disk, 10, Admission::FREE_ROOM));
    disk.flush();
    run_job(&cache, CAP, 20..25);
    assert_eq!(stored(&disk, 0..30), [0, 1, 2, 3, 4, 5, 6, 20, 21, 22]);
}

#[test]
fn write_that_needs_more_than_one_batch_of_victims_gets_in_at_last() {
    let cache = scratch();
    let disk = open(&cache, 14 << 20);
    for number in 0..3000 {
        store(&disk, &item(number, 1, 0, Admission::ALWAYS));
    }
    let reserve = || disk.space.reserve(key(u32::MAX), 12 << 20, Admission::ALWAYS).is_ok();
    assert_eq!([reserve(), reserve()], [false, true]);
}

#[test]
fn hits_and_refusals_write_nothing_until_their_batch() {
    let cache = scratch();
    let disk = full(&cache);
    let writes = || {
        let text = fs::read_to_string("/proc/thread-self/io").unwrap();
        text.lines().find_map(|line| line.strip_prefix("syscw: ")).unwrap().to_owned()
    };
    let (before, modified) = (writes(), fs::metadata(file_of(&cache, 0, "")).unwrap().modified().unwrap());
    assert_eq!(read_all(&disk, 0..200), 10);
    assert_eq!(writes(), before);
    assert_eq!(fs::metadata(file_of(&cache, 0, "")).unwrap().modified().unwrap(), modified);
}

#[test]
fn ghosts_of_a_huge_dataset_do_not_crowd_out_the_entries() {
    let cache = scratch();
    let disk = open(&cache, 4 * CAP);
    for thousand in 0..8 {
        read_all(&disk, thousand * 1000..(thousand + 1) * 1000);
        disk.flush();
    }
    assert!(fs::metadata(index_file(&cache)).unwrap().len() < 160 << 10);
    let (kept, bytes) = (stored(&disk, 0..8000), allocated(&cache));
    assert!(kept.iter().filter(|n| **n < 50).count() >= 40 && bytes <= 4 * CAP, "{bytes} bytes for {kept:?}");
}

#[test]
fn exceeded_quota_lowers_the_cap_for_later_mounts_too() {
    let cache = scratch();
    let disk = open(&cache, 100 * CAP);
    read_all(&disk, 0..20);
    disk.space.note_write_error(&rustix::io::Errno::DQUOT.into());
    disk.flush();
    assert_eq!(stored(&disk, 0..20), (6..20).collect::<Vec<_>>());
    run_job(&cache, 100 * CAP, 20..40);
    assert_eq!(stored(&disk, 0..40).len(), 14);
}

#[test]
fn locked_index_delays_no_hit_and_breaks_no_cap() {
    let cache = scratch();
    let disk = full(&cache);
    let holder = rusqlite::Connection::open(index_file(&cache)).unwrap();
    holder.execute_batch("BEGIN EXCLUSIVE").unwrap();
    assert_eq!(read_all(&disk, 0..10), 10);
    assert!((20..40).all(|number| !put(&disk, number, Admission::ALWAYS)));
    assert!(!disk.is_bypassed());
    drop(holder);
    assert!(put(&disk, 20, Admission::ALWAYS));
}

#[test]
fn entries_that_come_or_go_behind_the_index_are_noticed() {
    let (cache, elsewhere) = (scratch(), scratch());
    drop(full(&cache));
    run_job(&elsewhere, CAP, 100..105);
    for number in 100..105 {
        fs::copy(file_of(&elsewhere, number, ""), file_of(&cache, number, "")).unwrap();
    }
    let disk = open(&cache, CAP);
    wait_until(|| stored(&disk, 0..200).len() == 10);
    for number in stored(&disk, 0..200) {
        fs::remove_file(file_of(&cache, number, "")).unwrap();
    }
    wait_until(|| read_all(&disk, 200..210) == 10);
}

#[test]
fn racing_writers_of_two_processes_keep_the_cap_exactly() {
    let cache = scratch();
    let disks = [open(&cache, 4 * CAP), open(&cache, 4 * CAP)];
    std::thread::scope(|scope| {
        for writer in 0..8u32 {
            let disk = &disks[writer as usize % 2];
            let put = move |number| store(disk, &item(writer * 1000 + number, 1, 0, Admission::FREE_ROOM));
            scope.spawn(move || (0..200).filter(|number| put(*number)).count());
        }
    });
    let used = allocated(&cache);
    assert!((4 * CAP * 9 / 10..=4 * CAP).contains(&used), "{used}");
}

#[test]
fn replaced_version_goes_first_here_in_a_running_mount_and_in_a_later_one() {
    let cache = scratch();
    let (disk, running) = (full(&cache), open(&cache, CAP));
    disk.demote(key(5));
    assert!(!put(&disk, 20, Admission::FREE_ROOM) && put(&disk, 20, new_pass()));
    disk.demote(key(6));
    disk.flush();
    assert!(put(&running, 21, new_pass()));
    disk.demote(key(7));
    disk.flush();
    let later = open(&cache, CAP);
    assert!(put(&later, 22, new_pass()) && !put(&later, 23, new_pass()));
    assert_eq!(stored(&disk, 0..30), [0, 1, 2, 3, 4, 8, 9, 20, 21, 22]);
}

#[test]
fn pinned_files_get_in_and_no_mount_evicts_them() {
    let cache = scratch();
    let (disk, other) = (open(&cache, CAP), full(&cache));
    disk.pin(&[files(0..2, SIZE), files(20..23, SIZE)].concat()).unwrap();
    assert!(disk.would_keep(&item(20, SIZE, 0, Admission::FREE_ROOM)));
    assert!((20..23).all(|number| put(&disk, number, Admission::FREE_ROOM)));
    for (disk, numbers) in [(other, 100..120), (open(&cache, CAP), 200..220), (disk.clone(), 300..320)] {
        assert!(numbers.into_iter().all(|number| put(&disk, number, Admission::ALWAYS)));
        disk.flush();
        assert_eq!(stored(&disk, 0..30), [0, 1, 20, 21, 22]);
    }
    disk.unpin(&[key(0)]).unwrap();
    disk.demote(key(20));
    assert!((400..420).all(|number| put(&disk, number, Admission::ALWAYS)));
    assert_eq!(stored(&disk, 0..30), [1, 21, 22]);
    let survey = maintenance::info(cache.path()).unwrap();
    assert_eq!([survey.pinned_files, survey.pinned_bytes], [3, 3 * SIZE]);
    maintenance::clear(cache.path()).unwrap();
    assert!(pinned(&disk, 0..30).is_empty());
}

#[test]
fn pins_that_do_not_fit_together_are_refused_whole_and_those_that_do_are_stored() {
    let cache = scratch();
    let (disk, other) = (open(&cache, 3040 << 10), open(&cache, 3040 << 10));
    disk.pin(&files(0..1, LARGE)).unwrap();
    for too_much in [files(1..10, SIZE), files(1..2, u64::MAX)] {
        assert!(matches!(other.pin(&too_much), Err(PinError::DoesNotFit { limit: "--disk-size", .. })));
        assert!(!other.is_pinned(key(1)));
    }
    other.pin(&[files(0..1, LARGE), files(1..9, SIZE), files(1..9, SIZE)].concat()).unwrap();
    assert!((1..9).all(|number| put(&other, number, Admission::FREE_ROOM)));
    assert!((0..3).all(|index| store(&other, &item(0, LARGE, index, Admission::FREE_ROOM))));
}

#[test]
fn pins_outlive_a_damaged_log_its_compaction_and_a_damaged_index() {
    let cache = scratch();
    let (disk, other) = (open(&cache, 16 * CAP), open(&cache, 16 * CAP));
    let log = directory::path_in(cache.path()).join(pins::LOG);
    disk.pin(&files(0..1, 1)).unwrap();
    fs::write(&log, [fs::read(&log).unwrap(), vec![9; 50]].concat()).unwrap();
    disk.pin(&files(1..1000, 1)).unwrap();
    assert_eq!(pinned(&other, 0..1000).len(), 1000);
    disk.unpin(&(2..1000).map(key).collect::<Vec<_>>()).unwrap();
    assert_eq!(fs::metadata(&log).unwrap().len(), 2 * pins::RECORD_SIZE);
    assert_eq!(pinned(&other, 0..1000), [0, 1]);
    fs::write(index_file(&cache), [9; 5000]).unwrap();
    assert_eq!(pinned(&other, 0..1000), [0, 1]);
}

#[test]
fn large_entry_that_is_removed_whole_or_in_part_is_absent_and_not_damaged() {
    let cache = scratch();
    let (disk, item) = (open(&cache, 8 * CAP), item(0, LARGE, 1, Admission::ALWAYS));
    for suffixes in [&[".data"][..], &[".sums"], &[".sums", ".data"]] {
        assert!(store(&disk, &item) && disk.read_back(&item).is_some());
        suffixes.iter().for_each(|suffix| fs::remove_file(file_of(&cache, 0, suffix)).unwrap());
        assert!(matches!(disk.find(&item.address), Some(Found::Nothing)), "{suffixes:?}");
        assert!(!disk.has(&item.address));
    }
}

#[test]
fn full_cache_would_keep_the_repair_of_a_damaged_block() {
    let cache = scratch();
    let (disk, item) = (open(&cache, CAP + SIZE), item(0, LARGE, 0, Admission::FREE_ROOM));
    assert!(store(&disk, &item));
    wait_until(|| !disk.would_keep(&item));
    let data = File::options().write(true).open(file_of(&cache, 0, ".data")).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&data, b"wrong", 0).unwrap();
    assert!(matches!(disk.find(&item.address), Some(Found::Damaged)));
    assert!(disk.would_keep(&item) && store(&disk, &item) && disk.read_back(&item).is_some());
}

#[test]
fn every_call_is_bypassed_during_a_hang_and_what_was_put_off_is_done_after_it() {
    let cache = scratch();
    let (disk, item) = (open(&cache, CAP), item(0, SIZE, 0, Admission::ALWAYS));
    assert!(store(&disk, &item) && put(&disk, 1, Admission::ALWAYS));
    let call = disk.health.enter();
    disk.timed_out();
    let bypassed = || {
        assert!(matches!(disk.get(&item, Leasing::Try), Lookup::Miss(None)));
        assert!(!store(&disk, &item) && !disk.would_keep(&item) && disk.free_bytes() == 0);
        assert!(!disk.has(&item.address) && !disk.has_whole(key(0), SIZE) && disk.pin(&files(0..1, SIZE)).is_err());
        disk.remove(key(1));
    };
    std::thread::scope(|scope| drop(scope.spawn(bypassed)));
    assert!(disk.is_bypassed() && file_of(&cache, 1, "").exists());
    drop(call);
    wait_until(|| stored(&disk, 0..2) == [0]);
}

#[test]
fn file_that_another_process_removes_is_at_once_no_longer_whole() {
    let cache = scratch();
    let (disk, other) = (open(&cache, CAP), open(&cache, CAP));
    assert!(put(&disk, 0, Admission::ALWAYS) && put(&disk, 1, Admission::ALWAYS));
    assert_eq!(stored(&disk, 0..2), [0, 1]);
    other.remove(key(0));
    assert_eq!(stored(&disk, 0..2), [1]);
}

#[test]
fn put_that_brings_back_a_deleted_directory_opens_it_to_the_next() {
    let cache = scratch();
    let disk = open(&cache, CAP);
    let next = item(1, SIZE, 0, Admission::FREE_ROOM);
    fs::read_dir(cache.path()).unwrap().for_each(|entry| fs::remove_dir_all(entry.unwrap().path()).unwrap());
    disk.flush();
    assert!(!directory::path_in(cache.path()).exists());
    assert!(put(&disk, 0, new_pass()));
    wait_until(|| disk.would_keep(&next));
}

#[test]
fn scan_leaves_a_temporary_file_that_its_writer_is_about_to_lock() {
    let cache = scratch();
    let disk = open(&cache, CAP);
    let paths = [0, 1, 2].map(|count| cache.path().join(format!("mount-v1/0/{:032x}.1-{count}.tmp", 0)));
    paths.iter().zip(["", "", "begun"]).for_each(|(path, content)| fs::write(path, content).unwrap());
    File::open(&paths[1]).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    disk.space.request_scan();
    wait_until(|| !paths[1].exists() && !paths[2].exists());
    assert!(paths[0].exists());
}

#[test]
fn long_backlog_of_writes_holds_few_locks() {
    let cache = scratch();
    let disk = open(&cache, CAP);
    let miss = |number| disk.get(&item(number, SIZE, 0, Admission::ALWAYS), Leasing::Try);
    let is_leased = |lookup: &Lookup| matches!(lookup, Lookup::Miss(Some(_)));
    let backlog: Vec<_> = (0..2000).map(miss).collect();
    assert!((400..600).contains(&backlog.iter().filter(|lookup| is_leased(lookup)).count()));
    drop(backlog);
    assert!(is_leased(&miss(0)));
}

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

/// Damages one byte of the index after the other: the header's first, of which nearly every one matters.
fn store_despite_damage(rounds: impl Iterator<Item = u32>) {
    let cache = scratch();
    run_job(&cache, CAP, 0..15);
    for round in rounds {
        let mut random = StdRng::seed_from_u64(round.into());
        let mut index = fs::read(index_file(&cache)).unwrap();
        let page_end = 4096 * random.random_range(1..=index.len() / 4096);
        let at = if round < 100 { round as usize } else { page_end - random.random_range(1..300) };
        index[at] ^= random.random_range(1..=255u8);
        fs::write(index_file(&cache), index).unwrap();
        let disk = open(&cache, CAP);
        wait_until(|| put(&disk, 100 + round, Admission::ALWAYS));
        disk.flush();
        assert!(stored(&disk, 0..300).len() <= 10, "byte {at} in round {round}");
    }
}

#[test]
fn cache_stores_and_keeps_its_cap_whichever_byte_of_the_index_is_damaged() {
    std::thread::scope(|scope| {
        for first in 0..8 {
            scope.spawn(move || store_despite_damage((first..160).step_by(8)));
        }
    });
}

#[test]
fn file_that_just_fits_is_stored_whole_by_many_writers_at_once() {
    let cache = scratch();
    let (disk, size) = (open(&cache, 17 * BLOCK_SIZE), 16 * BLOCK_SIZE);
    std::thread::scope(|scope| {
        for index in 0..16 {
            let disk = &disk;
            scope.spawn(move || assert!(store(disk, &item(0, size, index, FITS_ONLY))));
        }
    });
    disk.flush();
    assert!(disk.has_whole(key(0), size) && disk.free_bytes() < BLOCK_SIZE);
}
