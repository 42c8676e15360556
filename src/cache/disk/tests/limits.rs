//! The cap and the quota hold, and leave no room unused.

use std::os::unix::fs::MetadataExt;

use super::*;
use crate::cache::store::PutErrorKind;

/// For writers that race. On a busy machine one may give up waiting for another's lock, which says nothing of room.
fn store_unless_refused(disk: &Disk, item: &Item) -> bool {
    let block = Block::from_source(&item.address, vec![7; item.address.length()]);
    let mut outcome = Ok(());
    wait_until(|| {
        outcome = disk.put(item, &block).map_err(|error| error.kind);
        matches!(outcome, Ok(()) | Err(PutErrorKind::Refused))
    });
    outcome.is_ok()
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

/// Without the index's journal, which takes room only while the janitor happens to be in a transaction.
fn allocated(cache: &TempDir) -> u64 {
    let files = walkdir::WalkDir::new(cache.path()).into_iter().flatten();
    let lasting = files.filter(|file| file.file_name() != "index-v1-journal");
    lasting.filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum()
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
    let (kept, bytes) = (stored(&disk, 0..50).len(), allocated(&cache));
    assert!(kept >= 40, "{kept} entries");
    assert!(bytes <= 4 * CAP, "{bytes} bytes");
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
fn racing_writers_of_two_processes_keep_the_cap_exactly() {
    let cache = scratch();
    let disks = [open(&cache, 4 * CAP), open(&cache, 4 * CAP)];
    std::thread::scope(|scope| {
        for writer in 0..8u32 {
            let disk = &disks[writer as usize % 2];
            let put =
                move |number| store_unless_refused(disk, &item(writer * 1000 + number, 1, 0, Admission::FREE_ROOM));
            scope.spawn(move || (0..200).filter(|number| put(*number)).count());
        }
    });
    let used = allocated(&cache);
    assert!((4 * CAP * 9 / 10..=4 * CAP).contains(&used), "{used}");
}

#[test]
fn file_that_just_fits_is_stored_whole_by_many_writers_at_once() {
    let cache = scratch();
    let (disk, size) = (open(&cache, 17 * BLOCK_SIZE), 16 * BLOCK_SIZE);
    std::thread::scope(|scope| {
        for index in 0..16 {
            let disk = &disk;
            scope.spawn(move || assert!(store_unless_refused(disk, &item(0, size, index, FITS_ONLY))));
        }
    });
    disk.flush();
    assert!(disk.has_whole(key(0), size) && disk.free_bytes() < BLOCK_SIZE);
}
