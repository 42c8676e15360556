//! How much is fetched for a read, and that the page cache holds it once.

use std::os::unix::fs::OpenOptionsExt;

use rand::prelude::*;

use super::*;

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

#[test]
fn readers_and_read_ahead_open_a_file_of_several_blocks_once_between_them() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[2 * MIB + 1; 64]);
    let slow = sandbox.slow_source(SlowOptions::delay_ms(20));
    let mount = sandbox.mount_source(slow.path(), &["--immutable"]);
    read_together(&mount, &data.files);
    // On a busy machine, a descriptor may be closed as idle before its last block is wanted.
    assert!((64..=70).contains(&slow.count(Call::Open)), "{} opens", slow.count(Call::Open));
    // The source would also count what its kernel read ahead, and dropped at such an open.
    assert_eq!(source_bytes(&mount), data.bytes());
}

/// Reads the files in shuffled order, with eight readers.
fn read_together(mount: &Mount, files: &[(PathBuf, Vec<u8>)]) {
    let mut files = files.to_vec();
    files.shuffle(&mut StdRng::seed_from_u64(1));
    std::thread::scope(|scope| {
        for share in files.chunks(files.len().div_ceil(8)) {
            scope.spawn(|| Dataset { files: share.to_vec() }.read_epoch(&mount.path, 1));
        }
    });
}

fn read_ahead(mount: &Mount, counter: &str) -> u64 {
    mount.stats().0["read_ahead"][counter].as_u64().unwrap()
}

/// Reads the files on a new mount with nothing cached, and gives what the source has sent by its end.
fn fetched_for(sandbox: &Sandbox, slow: &SlowSource, files: &[(PathBuf, Vec<u8>)], flags: &[&str]) -> u64 {
    let _ = fs::remove_dir_all(&sandbox.cache);
    slow.reset_counts();
    let mount = sandbox.mount_source(slow.path(), &[&["--immutable"], flags].concat());
    read_together(&mount, files);
    mount.unmount();
    slow.bytes_read()
}

#[test]
fn first_epoch_is_read_ahead_of_and_each_byte_is_fetched_once() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[4 * KIB; 800]);
    let slow = sandbox.slow_source(SlowOptions::delay_ms(20));
    let mount = sandbox.mount_source(slow.path(), &["--immutable"]);
    read_together(&mount, &data.files);
    let (fetched, used) = (read_ahead(&mount, "bytes_fetched"), read_ahead(&mount, "bytes_used"));
    assert!(used > data.bytes() / 8 && used <= fetched, "{used} of {fetched}");
    mount.unmount();
    assert_eq!(slow.bytes_read(), data.bytes());
}

#[test]
fn few_files_cost_their_own_bytes_and_more_at_most_nine_times_that() {
    let sandbox = Sandbox::new();
    let mut data = files_of(&sandbox, &[KIB; 2000]);
    data.files.shuffle(&mut StdRng::seed_from_u64(2));
    let slow = sandbox.slow_source(SlowOptions::delay_ms(20));
    assert_eq!(fetched_for(&sandbox, &slow, &data.files[..20], &[]), 20 * KIB as u64);
    let files = fetched_for(&sandbox, &slow, &data.files[..150], &[]) / KIB as u64;
    assert!((151..=9 * 150).contains(&files), "{files}");
}

#[test]
fn no_other_file_is_fetched_if_the_user_says_so_or_nothing_could_keep_it() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[KIB; 200]);
    let slow = sandbox.slow_source(SlowOptions::delay_ms(10));
    let no_room = ["--min-free=100%", "--memory-size=0"];
    for flags in [&["--read-ahead=off"][..], &["--read-ahead=sequential"], &no_room, &no_room[..1]] {
        assert_eq!(fetched_for(&sandbox, &slow, &data.files[60..140], flags), 80 * KIB as u64, "{flags:?}");
    }
}

#[test]
fn background_rate_caps_what_is_read_ahead() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[20 * KIB; 300]);
    let (slow, began) = (sandbox.slow_source(SlowOptions::delay_ms(10)), std::time::Instant::now());
    let files: Vec<_> = data.files.iter().step_by(3).cloned().collect();
    let ahead = fetched_for(&sandbox, &slow, &files, &["--background-rate=20KiB"]) / (20 * KIB as u64) - 100;
    assert!(ahead <= began.elapsed().as_secs() + 3, "{ahead} files in {:?}", began.elapsed());
}

#[test]
fn one_file_of_a_large_directory_costs_few_stats() {
    let sandbox = Sandbox::new();
    (0..6000).for_each(|index| drop(sandbox.write(format!("wide/{index}"), "x")));
    settle(&sandbox.source);
    let slow = sandbox.slow_source(SlowOptions::delay_ms(1));
    let mount = sandbox.mount_source(slow.path(), &["--immutable"]);
    assert_eq!(mount.read("wide/3000"), b"x");
    mount.unmount();
    assert!(slow.count(Call::Stat) <= 100);
}

#[test]
fn file_that_fails_or_differs_when_read_ahead_still_gives_its_reader_the_truth() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[10 * KIB; 700]);
    let slow = sandbox.slow_source(SlowOptions::delay_ms(20));
    let mount = sandbox.mount_source(slow.path(), &["--immutable"]);
    names_in(&mount.join("d00"));
    let ([(failing, content), (edited, _)], others) = data.files.split_first_chunk().unwrap();
    slow.inject(Call::Read, failing, Fault::Errno(libc::EIO));
    sandbox.write(edited, [7; 10 * KIB]);
    // Each miss in their directory brings it to the front, and the others earn the credit.
    let (others, mut unread) = (&others[..400], others[400..].iter());
    read_together(&mount, others);
    wait_until("both were tried", || {
        // Guesses go on only while the job reads new files.
        unread.next().map(|(name, _)| mount.read(name));
        [failing, edited].iter().all(|name| slow.count_under(Call::Read, name) > 0)
    });
    assert_eq!(errno(fs::read(mount.join(failing))), libc::EIO);
    slow.heal();
    assert!(mount.read(failing) == *content);
    assert_eq!(wait_for("the listing is corrected", || fs::read(mount.join(edited)).ok()), [7; 10 * KIB]);
}

#[test]
fn one_file_read_again_and_again_brings_in_no_other() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[20 * KIB; 200]);
    let slow = sandbox.slow_source(SlowOptions::delay_ms(3));
    // Without a tier that keeps it, each read is a miss.
    let mount = sandbox.mount_source(slow.path(), &["--immutable", "--memory-size=0"]);
    names_in(&mount.join("d00"));
    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(mount.join(&data.files[0].0)).unwrap();
    for _ in 0..50 {
        warmfs().arg("evict").arg(mount.join(&data.files[0].0)).succeed();
        file.read_exact_at(&mut [0; 20 * KIB], 0).unwrap();
    }
    assert!(slow.count_under(Call::Open, &data.files[0].0) > 32);
    assert_eq!(slow.bytes_read(), slow.bytes_read_under(&data.files[0].0));
}

#[test]
fn all_blocks_of_a_file_of_a_few_mib_start_at_once() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[3 * MIB]);
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &[]);
    slow.inject(Call::Read, "d00", Fault::Hang);
    let reader = program("cat").arg(mount.join(&data.files[0].0)).start();
    wait_until("every block is being read", || slow.hung_calls() >= 3);
    slow.heal();
    drop(reader);
    data.read_epoch(&mount.path, 0);
    assert_eq!(source_bytes(&mount), data.bytes());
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
