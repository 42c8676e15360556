//! What a full cache lets in, and what yields to it.

use rand::prelude::*;

use super::*;

fn shuffled(numbers: std::ops::Range<u32>, seed: u64) -> Vec<u32> {
    let mut order: Vec<u32> = numbers.collect();
    order.shuffle(&mut StdRng::seed_from_u64(seed));
    order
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
