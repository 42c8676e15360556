//! Gets, puts and leases, on a disk that may lose files or hang.

use super::*;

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
