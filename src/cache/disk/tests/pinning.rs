//! Pinned files stay, whichever process needs room.

use super::*;

fn pinned(disk: &Disk, numbers: std::ops::Range<u32>) -> Vec<u32> {
    disk.cached_bytes_of(files(numbers.clone(), 1)).unwrap();
    numbers.filter(|number| disk.is_pinned(key(*number))).collect()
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
