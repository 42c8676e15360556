//! What a cache that is too small keeps. Hits are source bytes avoided.

use std::ops::RangeInclusive;

use super::*;

const SMALL: (usize, RangeInclusive<usize>) = (120, 80 * KIB..=140 * KIB);
const LARGE: (usize, RangeInclusive<usize>) = (20, 2 * MIB..=3 * MIB);

fn dataset(sandbox: &Sandbox, name: &str, (count, sizes): (usize, RangeInclusive<usize>)) -> Dataset {
    let data = Dataset::create(&sandbox.source.join(name), name.len() as u64, sized(count, 10 * count), sizes);
    Dataset { files: data.files.into_iter().map(|(path, content)| (Path::new(name).join(path), content)).collect() }
}

fn hit_share(mount: &Mount, data: &Dataset, seed: u64) -> f64 {
    1.0 - epoch(mount, data, seed) as f64 / data.bytes() as f64
}

fn share_that_fits_is_hit_and_a_new_dataset_moves_in(files: (usize, RangeInclusive<usize>)) {
    let sandbox = Sandbox::new();
    let (old, new) = (dataset(&sandbox, "old", files.clone()), dataset(&sandbox, "newer", (files.0 * 2 / 5, files.1)));
    settle(&sandbox.source);
    for percent in [25, 50, 75] {
        let (cap, cache) = (old.bytes() * percent / 100, sandbox.path(format!("cache-{percent}")));
        let cap_flag = cap.to_string();
        let mount = sandbox.mount_with(
            &sandbox.source,
            &sandbox.mountpoint,
            &cache,
            &no_memory_and(&["--disk-size", &cap_flag]),
        );
        (0..2).for_each(|seed| _ = epoch(&mount, &old, seed));
        assert_despite_reclaim("three epochs in a row hit the share that fits", || {
            let hits: Vec<f64> = (2..5).map(|seed| hit_share(&mount, &old, seed)).collect();
            println!("cache of {percent}%: hits {hits:.3?}");
            hits.iter().all(|share| *share >= 0.009 * percent as f64)
        });
        if percent == 50 {
            let hits: Vec<f64> = (0..5).map(|seed| hit_share(&mount, &new, seed)).collect();
            println!("new dataset: hits {hits:.3?}");
            assert!(hits[4] >= 0.9, "{hits:?}");
        }
        mount.unmount();
        assert!(allocated_bytes(&cache) <= cap * 11 / 10);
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
fn lru_admits_at_once_and_spares_what_was_just_used() {
    let sandbox = Sandbox::new();
    let mut files = files_of(&sandbox, &[500 * KIB; 5]).files.into_iter().map(|file| Dataset { files: vec![file] });
    let files: [Dataset; 5] = std::array::from_fn(|_| files.next().unwrap());
    let mount = sandbox.mount(&["--memory-size", "0", "--disk-size", "2200KiB", "--eviction", "lru"]);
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
    let fetched = [&old, &new, &old].map(|data| mounted_epoch(&sandbox, data, &flags));
    assert!(fetched[2] == 0, "{fetched:?}");

    shell(r#"find "$1" -type f -exec touch -d '25 hours ago' {} +"#).arg(&sandbox.cache).succeed();
    // Each mount is too short for the policy to see a second use.
    wait_until("short jobs move the new data in", || mounted_epoch(&sandbox, &new, &flags) == 0);
}
