//! What a cache that is too small keeps. Hits are source bytes avoided.

use std::ops::RangeInclusive;

use super::*;

const SMALL: (usize, RangeInclusive<usize>) = (120, 80 * KIB..=140 * KIB);
const LARGE: (usize, RangeInclusive<usize>) = (20, 2 * MIB..=3 * MIB);

fn dataset(sandbox: &Sandbox, name: &str, (count, sizes): (usize, RangeInclusive<usize>)) -> Dataset {
    let data = Dataset::create(&sandbox.source.join(name), name.len() as u64, sized(count, 10 * count), sizes);
    Dataset { files: data.files.into_iter().map(|(path, content)| (Path::new(name).join(path), content)).collect() }
}

/// The share of hits in each of these epochs, which are one job each on a new cache of `cap` bytes.
fn hit_shares(sandbox: &Sandbox, cap: u64, epochs: &[&Dataset], is_one_mount: bool) -> Vec<f64> {
    let cache = tempfile::tempdir_in(sandbox.path("")).unwrap();
    let cap_flag = cap.to_string();
    let flags = no_memory_and(&["--disk-size", &cap_flag]);
    let mut shares = Vec::new();
    for jobs in epochs.chunks(if is_one_mount { epochs.len() } else { 1 }) {
        let mount = sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, cache.path(), &flags);
        for data in jobs {
            shares.push(1.0 - epoch(&mount, data, shares.len() as u64) as f64 / data.bytes() as f64);
        }
        mount.unmount();
    }
    assert!(allocated_bytes(cache.path()) <= cap);
    println!("a cache of {cap} bytes, one mount: {is_one_mount}: hits {shares:.3?}");
    shares
}

fn share_that_fits_is_hit_and_a_new_dataset_moves_in(files: (usize, RangeInclusive<usize>)) {
    let sandbox = Sandbox::new();
    let old = dataset(&sandbox, "old", files.clone());
    let new = dataset(&sandbox, "newer", (files.0 * 2 / 5, files.1));
    settle(&sandbox.source);
    for is_one_mount in [true, false] {
        // Each attempt has a cache of its own.
        assert_in_four_attempts("half of the data is hit, and then the new data is there for its third job", || {
            let epochs = [&old, &old, &old, &old, &new, &new, &new];
            let shares = hit_shares(&sandbox, old.bytes() / 2, &epochs, is_one_mount);
            shares[2] >= 0.42 && shares[3] >= 0.42 && shares[6] >= 0.95
        });
    }
}

#[test]
fn epochs_over_small_files_hit_the_share_that_fits_and_move_on() {
    share_that_fits_is_hit_and_a_new_dataset_moves_in(SMALL);
}

#[test]
fn epochs_over_large_files_hit_the_share_that_fits_and_move_on() {
    share_that_fits_is_hit_and_a_new_dataset_moves_in(LARGE);
}

#[test]
fn guesses_do_not_crowd_out_the_files_that_a_job_reads() {
    let sandbox = Sandbox::new();
    let mut data = files_of(&sandbox, &[16_000; 1000]);
    data.files = data.files.into_iter().step_by(10).collect();
    let slow = sandbox.slow_source(SlowOptions::delay_ms(5));
    let job = |read_ahead| {
        let mount = sandbox.mount_source(slow.path(), &["--immutable", "--disk-size=3MiB", read_ahead]);
        mount.wait_until_indexed();
        let fetched = epoch(&mount, &data, 0);
        mount.unmount();
        fetched
    };
    assert!(job("--read-ahead=auto") > data.bytes(), "nothing was guessed");
    // A guess that was evicted may still have been read from memory, and is stored only by the next job.
    assert!(job("--read-ahead=off") < data.bytes() / 4);
    assert_eq!(job("--read-ahead=off"), 0);
}

#[test]
fn lru_admits_at_once_and_spares_what_was_just_used() {
    let sandbox = Sandbox::new();
    let mut files = files_of(&sandbox, &[500 * KIB; 5]).files.into_iter().map(|file| Dataset { files: vec![file] });
    let files: [Dataset; 5] = std::array::from_fn(|_| files.next().unwrap());
    let mount = sandbox.mount(&["--memory-size", "0", "--disk-size", "2200KiB", "--eviction", "lru"]);
    mount.wait_until_indexed();
    let is_hit = |index: usize| {
        let is_hit = epoch(&mount, &files[index], 0) == 0;
        wait_until_written(&mount, "disk", source_bytes(&mount));
        is_hit
    };
    assert_eq!([0, 1, 2, 3, 0, 4].map(is_hit), [false, false, false, false, true, false]);
    assert_eq!([4, 0, 2, 3, 1].map(is_hit), [true, true, true, true, false]);
}

#[test]
fn residents_of_an_earlier_mount_stay_for_a_day_and_then_yield_at_once() {
    let sandbox = Sandbox::new();
    let (old, new) = (dataset(&sandbox, "old", (2, MIB..=MIB)), dataset(&sandbox, "newer", (2, MIB..=MIB)));
    settle(&sandbox.source);
    let cap = (old.bytes() * 11 / 10).to_string();
    let flags = ["--memory-size", "0", "--disk-size", &cap];
    let fetched = [&old, &new, &old].map(|data| capped_epoch(&sandbox, data, &flags));
    assert_eq!(fetched, [old.bytes(), new.bytes(), 0]);

    // A new index takes the files' times for their last uses, and has no ghosts.
    shell(r#"rm "$1"/mount-v1/index-v1; find "$1" -type f -exec touch -d '25 hours ago' {} +"#)
        .arg(&sandbox.cache)
        .succeed();
    assert_eq!([&new, &new].map(|data| capped_epoch(&sandbox, data, &flags)), [new.bytes(), 0]);
}
