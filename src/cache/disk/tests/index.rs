//! The index costs a hit nothing, and may be locked, behind or damaged.

use rand::prelude::*;

use super::*;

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
