//! How much is fetched for a read, and that the page cache holds it once.

use std::os::unix::fs::OpenOptionsExt;

use rand::prelude::*;

use super::*;

/// A settled file of zeros that takes no room.
fn huge_file(sandbox: &Sandbox) {
    File::create(sandbox.source.join("huge")).unwrap().set_len(1 << 40).unwrap();
    settle(&sandbox.source);
}

#[test]
fn scattered_reads_of_a_huge_file_fetch_only_their_blocks() {
    let sandbox = Sandbox::new();
    huge_file(&sandbox);
    let mut random = StdRng::seed_from_u64(1);
    for flags in [&[][..], &["--immutable"]] {
        let mount = sandbox.mount(flags);
        let file = File::open(mount.join("huge")).unwrap();
        file.read_exact_at(&mut [0; 4096], 0).unwrap();
        assert!(source_bytes(&mount) <= MIB as u64);
        for _ in 0..30 {
            file.read_exact_at(&mut [0; 4096], random.random_range(0..1 << 28) * 4096).unwrap();
        }
        assert!(source_bytes(&mount) <= 33 * MIB as u64, "{} with {flags:?}", source_bytes(&mount));
    }
    assert!(allocated_bytes(&sandbox.cache) < 70 * MIB as u64);
}

#[test]
fn each_of_several_streams_in_one_file_is_read_ahead_of() {
    const STREAM: u64 = 4 * MIB as u64;
    let sandbox = Sandbox::new();
    huge_file(&sandbox);
    let mount = sandbox.mount(&["--immutable", "--trace=trace"]);
    let (file, starts) = (File::open(mount.join("huge")).unwrap(), [1u64, 2, 3].map(|index| index << 30));
    // So that all reading ahead is ours, and none the kernel's.
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random).unwrap();
    for offset in (0..STREAM).step_by(256 * KIB) {
        starts.iter().for_each(|start| file.read_exact_at(&mut [0; 256 * KIB], start + offset).unwrap());
    }
    wait_until("every stream has blocks fetched that nobody asked for", || {
        let reads = Trace::read(&sandbox.path("trace")).named("source:read");
        starts.iter().all(|start| reads.iter().any(|span| span.args["offset"] == start + 2 * STREAM))
    });
    assert!(source_bytes(&mount) <= 3 * (STREAM + 32 * MIB as u64));
}

#[test]
fn sequential_read_fetches_in_parallel_and_each_block_once() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[24 * MIB + 1]);
    let slow = sandbox.slow_source(SlowOptions::delay_ms(20));
    for memory in ["--memory-size=256MiB", "--memory-size=0"] {
        slow.reset_counts();
        let mount = sandbox.mount_source(slow.path(), &["--immutable", "--disk-size=0", memory]);
        assert_eq!(epoch(&mount, &data, 0), data.bytes(), "{memory}");
        assert!(slow.peak_concurrency() >= 6, "{} calls at once with {memory}", slow.peak_concurrency());
    }
}

/// Reads these of the files on a new mount, and gives how many files the source was asked to open by its end.
fn opens_after_reading(sandbox: &Sandbox, slow: &SlowSource, files: &[(PathBuf, Vec<u8>)], flags: &[&str]) -> u64 {
    let _ = fs::remove_dir_all(&sandbox.cache);
    slow.reset_counts();
    let mount = sandbox.mount_source(slow.path(), &[&["--immutable"], flags].concat());
    names_in(&mount.join("d00"));
    Dataset { files: files.to_vec() }.read_epoch(&mount.path, 1);
    mount.unmount();
    slow.count(Call::Open)
}

/// With a pause after half, since nothing is read ahead while the disk lags behind.
fn read_most_of(mount: &Mount, data: &Dataset) {
    let [half, more] = [0..50, 50..70].map(|part| Dataset { files: data.files[part].to_vec() });
    half.read_epoch(&mount.path, 1);
    wait_until_written(mount, "disk", half.bytes());
    more.read_epoch(&mount.path, 1);
}

#[test]
fn rest_of_a_directory_is_read_ahead_once_most_of_it_has_been() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[10 * KIB; 100]);
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &["--immutable"]);
    names_in(&mount.join("d00"));
    read_most_of(&mount, &data);
    wait_until_written(&mount, "disk", data.bytes());
    wait_until("the rest is fetched", || slow.bytes_read() >= data.bytes());
    data.read_epoch(&mount.path, 2);
    assert_eq!((slow.count(Call::Open), slow.bytes_read()), (100, data.bytes()));
}

#[test]
fn files_are_not_read_ahead_for_half_a_directory_nor_beyond_the_bytes_read_nor_without_free_room() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[&[KIB; 80][..], &[100 * KIB; 40]].concat());
    let slow = sandbox.slow_source(SlowOptions::default());
    assert_eq!(opens_after_reading(&sandbox, &slow, &data.files[60..], &[]), 60);
    assert_eq!(opens_after_reading(&sandbox, &slow, &data.files[..80], &[]), 80);
    for no_room in ["--disk-size=0", "--min-free=100%"] {
        assert_eq!(opens_after_reading(&sandbox, &slow, &data.files[40..], &[no_room]), 80, "{no_room}");
    }
}

#[test]
fn one_file_read_again_and_again_brings_in_no_other() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[400 * KIB; 40]);
    let mount = sandbox.mount(&["--immutable"]);
    names_in(&mount.join("d00"));
    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(mount.join(&data.files[0].0)).unwrap();
    (0..90).for_each(|_| file.read_exact_at(&mut [0; 512], 0).unwrap());
    assert_eq!(source_bytes(&mount), 400 * KIB as u64);
}

#[test]
fn file_that_fails_or_differs_when_read_ahead_still_gives_its_reader_the_truth() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[10 * KIB; 100]);
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &["--immutable"]);
    names_in(&mount.join("d00"));
    let [(failing, content), (edited, _)] = data.files.last_chunk().unwrap();
    slow.inject(Call::Read, failing, Fault::Errno(libc::EIO));
    sandbox.write(edited, [7; 10 * KIB]);
    read_most_of(&mount, &data);
    wait_until("both were tried", || [failing, edited].iter().all(|name| slow.count_under(Call::Read, name) > 0));
    assert_eq!(errno(fs::read(mount.join(failing))), libc::EIO);
    slow.heal();
    assert!(mount.read(failing) == *content);
    assert_eq!(wait_for("the listing is corrected", || fs::read(mount.join(edited)).ok()), [7; 10 * KIB]);
}

#[test]
fn cache_files_stay_out_of_the_page_cache() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[100 * KIB + 1, MIB, 2 * MIB - 1, 4 * MIB]);
    // The temporary directory may be a tmpfs, which is nothing but page cache.
    let cache = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for expected in [data.bytes(), 0] {
        let mount = sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, cache.path(), &[]);
        assert_eq!(epoch(&mount, &data, 0), expected);
        mount.unmount();
        let files = [cache_files(cache.path(), ""), cache_files(cache.path(), ".data")].concat();
        let pages = program("fincore").args(["--noheadings", "--output=PAGES"]).args(files).succeed();
        let pages: Vec<u64> = pages.split_whitespace().map(|count| count.parse().unwrap()).collect();
        assert!(pages.len() == 4 && pages.iter().sum::<u64>() <= 1, "{pages:?}");
    }
}
