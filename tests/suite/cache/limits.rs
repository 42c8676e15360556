//! The limits on disk space, inodes, memory and descriptors.

use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use rustix::fs::statvfs;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;

fn free_bytes(disk: &Path) -> usize {
    statvfs(disk).map(|disk| disk.f_bavail * disk.f_frsize).unwrap() as usize
}

/// The most that the cache is seen to take while `work` runs.
fn peak_usage(cache: &Path, work: impl FnOnce() + Send) -> usize {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let (worker, mut peak) = (scope.spawn(work), 0);
        while !is_done.swap(worker.is_finished(), Relaxed) {
            let began = Instant::now();
            peak = allocated_bytes(cache).max(peak);
            thread::sleep(began.elapsed() * 4);
        }
        peak as usize
    })
}

#[test]
fn open_file_far_over_the_cap_keeps_to_it_and_hits_what_fits() {
    let sandbox = Sandbox::new();
    let size = sized(40, 400) * MIB;
    let data = files_of(&sandbox, &[size]);
    let cap = (size / 5).to_string();
    for eviction in ["epoch", "lru"] {
        let flags = ["--memory-size", "0", "--disk-size", &cap, "--eviction", eviction];
        // Each attempt has a cache of its own.
        assert_in_four_attempts("what fits is hit", || {
            let cache = tempfile::tempdir_in(sandbox.path("")).unwrap();
            let mount = sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, cache.path(), &flags);
            let held = File::open(mount.join(&data.files[0].0)).unwrap();
            let mut fetched = [0; 2];
            let peak = peak_usage(cache.path(), || fetched = [0, 1].map(|seed| epoch(&mount, &data, seed)));
            assert!(peak <= size / 5, "{peak} bytes with {eviction}");
            println!("{eviction}: fetched {fetched:?}");
            drop(held);
            mount.unmount();
            fetched[1] <= (size - size / 5 + MIB + size / 200) as u64
        });
    }
}

#[test]
fn one_byte_files_count_by_what_they_allocate() {
    let sandbox = Sandbox::new();
    let count = sized(1000, 100_000);
    let data = Dataset::create(&sandbox.source, 1, count, 1..=1);
    settle(&sandbox.source);
    let cap = count * KIB;
    let mount = sandbox.mount(&no_memory_and(&["--disk-size", &cap.to_string()]));
    let peak = peak_usage(&sandbox.cache, || {
        wait_until("the cache is nearly full", || {
            epoch(&mount, &data, 0);
            allocated_bytes(&sandbox.cache) as usize >= cap * 8 / 10
        });
        // Whatever would pass the cap gets its chance.
        epoch(&mount, &data, 1);
    });
    assert!(peak <= cap * 11 / 10, "{peak} bytes for a cap of {cap}");
}

#[test]
fn file_ten_times_the_cache_disk_reads_and_leaves_min_free() {
    let sandbox = Sandbox::new();
    let size = sized(40, 200) * MIB;
    let data = files_of(&sandbox, &[size]);
    let two_mebibytes = 2 * MIB;
    for (name, min_free, left) in [("none", "0", 0), ("bytes", "2MiB", two_mebibytes), ("share", "50%", size / 20)] {
        let disk = sandbox.tmpfs(name, &format!("size={}", size / 10));
        let mount =
            sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, &disk, &no_memory_and(&["--min-free", min_free]));
        epoch(&mount, &data, 0);
        assert_short(&mount.unmount());
        assert!((left..left + two_mebibytes).contains(&free_bytes(&disk)), "{min_free}: {}", free_bytes(&disk));
    }
}

#[test]
fn min_free_leaves_the_same_share_of_the_inodes() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[100; 200]);
    for (min_free, left) in [("0", 0), ("30%", 30), ("10MiB", 50)] {
        let disk = sandbox.tmpfs(min_free, "size=20m,nr_inodes=100");
        let mount =
            sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, &disk, &no_memory_and(&["--min-free", min_free]));
        epoch(&mount, &data, 0);
        let free = || statvfs(&disk).unwrap().f_favail;
        wait_until("the cache takes its share and no more", || (left..left + 5).contains(&free()));
        assert!(epoch(&mount, &data, 1) < data.bytes());
        assert_short(&mount.unmount());
    }
}

#[test]
fn cache_yields_to_a_neighbour_and_resumes_when_it_leaves() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[200 * KIB; 20]);
    let disk = sandbox.tmpfs("disk", "size=10m");
    let flags = no_memory_and(&["--min-free", "2MiB"]);
    let mount = sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, &disk.join("cache"), &flags);
    wait_until_cached(&mount, &data);
    let fill = || shell(r#"! cat /dev/zero >>"$1/neighbour""#).arg(&disk).succeed();
    fill();
    wait_until("the cache makes room", || free_bytes(&disk) >= 2 * MIB);
    wait_until("the neighbour has it all", || fill().is_empty() && cache_files(&disk, "").is_empty());
    assert_eq!(epoch(&mount, &data, 1), data.bytes());
    fs::remove_file(disk.join("neighbour")).unwrap();
    wait_until_cached(&mount, &data);
    assert_short(&mount.unmount());
}

#[test]
fn disk_that_is_full_before_the_first_mount_is_used_once_it_has_room() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[10, 2 * MIB]);
    let disk = sandbox.tmpfs("disk", "size=10m,nr_inodes=50");
    shell(r#"mkdir "$1/neighbour"; ! touch "$1"/neighbour/{1..50}"#).arg(&disk).succeed();
    let mount = sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, &disk.join("cache"), &NO_MEMORY);
    assert_eq!(epoch(&mount, &data, 0), data.bytes());
    assert!(mount.log().contains("No space left"));
    fs::remove_dir_all(disk.join("neighbour")).unwrap();
    wait_until_cached(&mount, &data);
    assert_short(&mount.unmount());
}

#[test]
fn entries_that_no_index_lists_shrink_to_a_lower_cap() {
    let sandbox = Sandbox::new();
    sandbox.mount(&[]).unmount();
    let count = sized(2000, 500_000);
    plant_entries(&sandbox.cache.join("mount-v1"), count);
    let cap = (count * 3 * KIB) as u64;
    let mount = sandbox.mount(&["--disk-size", &cap.to_string()]);
    wait_until("the cache has shrunk", || {
        let used = mount.stats().tier("disk", "used_bytes");
        (cap * 9 / 10..=cap).contains(&used) && allocated_bytes(&sandbox.cache.join("mount-v1")) <= cap
    });
    mount.unmount();
    assert!(allocated_bytes(&sandbox.cache.join("mount-v1")) > cap * 9 / 10);
}

#[test]
fn exceeded_quota_makes_the_cache_give_room_back() {
    let sandbox = Sandbox::new();
    let mut stored = files_of(&sandbox, &[100 * KIB; 60]);
    let refused = Dataset { files: stored.files.split_off(40) };
    let disk = SlowSource::mount(&sandbox.cache, &sandbox.directory("disk"), SlowOptions::default()).unwrap();
    let mount = sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, disk.path(), &["--memory-size=0"]);
    epoch(&mount, &stored, 0);
    wait_until_written(&mount, "disk", stored.bytes());
    disk.inject(Call::Write, "mount-v1", Fault::Errno(libc::EDQUOT));
    epoch(&mount, &refused, 0);
    wait_until("the cache has shrunk", || cache_files(&sandbox.cache, "").len() <= 32);
    disk.heal();
    epoch(&mount, &refused, 1);
    mount.unmount();
    assert!((1..=32).contains(&cache_files(&sandbox.cache, "").len()));
}

#[test]
fn memory_size_covers_read_ahead_and_pending_puts() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[sized(16, 128) * MIB; 8]);
    let server = ScriptedServer::start(|request| if request.method == "PUT" { Answer::Silent } else { Answer::Store });
    let mount =
        sandbox.mount(&["--immutable", "--memory-size", "16MiB", "--remote", &server.url(), "--remote-timeout", "1m"]);
    let before = memory_of(&mount, "RssAnon");
    let mapped = memory_of(&mount, "VmRSS") - before;
    thread::scope(|scope| {
        for (name, content) in &data.files {
            let mount = &mount;
            scope.spawn(move || assert!(mount.read(name) == *content));
        }
    });
    let grown = memory_of(&mount, "VmHWM") - mapped - before;
    println!("grew by {} MiB", grown / MIB);
    // The tier, the allowance, and the copies that the threads who write and send are working on.
    assert!(grown < (16 + 32 + 32) * MIB, "grew by {grown} bytes");
}

#[test]
fn memory_tier_serves_what_fits_without_a_disk() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[100 * KIB, 3 * MIB]);
    for (memory, fetched_again) in [("8MiB", 0), ("0", data.bytes())] {
        let mount = sandbox.mount(&["--immutable", "--disk-size", "0", "--memory-size", memory]);
        assert_eq!([epoch(&mount, &data, 0), epoch(&mount, &data, 1)], [data.bytes(), fetched_again]);
        assert_eq!(mount.stats().tier("memory", "bytes_read"), data.bytes() - fetched_again);
    }
    assert!(names_in(&sandbox.cache).is_empty());
}

#[test]
fn half_read_open_files_need_neither_descriptors_nor_memory() {
    let sandbox = Sandbox::new();
    let allowed = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: allowed, maximum: allowed }).unwrap();
    let names: Vec<String> = (0..sized(300, 3000)).map(|index| index.to_string()).collect();
    for name in &names {
        File::options()
            .write(true)
            .open(sandbox.write(name, name))
            .unwrap()
            .set_len(sized(512, 3072) as u64 * 1024)
            .unwrap();
    }
    settle(&sandbox.source);
    let mut command = program("prlimit");
    command.args(["--nofile=128", WARMFS, "mount", "--memory-size=0", "--disk-size=20MiB", "--cache-dir"]);
    let mount = Mount::start(command.args([&sandbox.cache, &sandbox.source, &sandbox.mountpoint]), &sandbox.mountpoint);
    let before = memory_of(&mount, "VmRSS");
    let half_read = |name: &String| {
        let (mut file, mut start) = (File::open(mount.join(name)).unwrap(), vec![0; name.len()]);
        file.read_exact(&mut start).unwrap();
        assert_eq!(start, name.as_bytes());
        file
    };
    for file in names.iter().map(half_read).collect::<Vec<_>>().iter().step_by(10) {
        file.read_exact_at(&mut [0], file.metadata().unwrap().len() - 1).unwrap();
    }
    assert_eq!(mount.stats().tier("disk", "errors"), 0);
    assert!(memory_of(&mount, "VmHWM") - before < 64 * MIB);
}
