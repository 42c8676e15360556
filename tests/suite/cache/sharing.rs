//! Many readers of one block, and many processes on one cache.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::thread;

use rustix::process::Signal;

use super::*;

fn read_together(mounts: &[&Mount], readers: usize, data: &Dataset) {
    thread::scope(|scope| {
        for (seed, mount) in mounts.iter().cycle().take(readers).enumerate() {
            scope.spawn(move || data.read_epoch(&mount.path, seed as u64));
        }
    });
}

/// Past the page cache, so that every reader asks the daemon for every block.
fn read_blocks_directly(root: &Path, data: &Dataset) {
    let mut buffer = vec![0; 2 * MIB];
    let aligned = buffer.as_ptr().align_offset(MIB);
    let block = &mut buffer[aligned..][..MIB];
    for (name, content) in &data.files {
        let mut file = File::options().read(true).custom_flags(libc::O_DIRECT).open(root.join(name)).unwrap();
        for expected in content.chunks(MIB) {
            let length = file.read(block).unwrap();
            assert!(block[..length] == *expected, "wrong bytes in {name:?}");
        }
    }
}

/// What the source sends to 64 readers on one mount, and on two.
fn bytes_for_herds(sandbox: &Sandbox, read: impl Fn(&Path, u64) + Sync) -> [u64; 3] {
    let slow = sandbox.slow_source(SlowOptions::delay_ms(5));
    [(1, &[][..]), (2, &[]), (2, &NO_MEMORY)].map(|(count, flags)| {
        let mounts: Vec<_> =
            (0..count).map(|index| mount_beside(sandbox, slow.path(), &format!("m{index}"), flags)).collect();
        thread::scope(|scope| {
            for (mount, seed) in mounts.iter().cycle().zip(0..64) {
                let read = &read;
                scope.spawn(move || read(&mount.path, seed));
            }
        });
        let bytes = mounts.iter().map(source_bytes).sum();
        mounts.into_iter().for_each(|mount| drop(mount.unmount()));
        cache_command(&sandbox.cache, "clear").expect_code(0);
        bytes
    })
}

#[test]
fn herd_reads_the_source_once_on_one_mount_and_on_two() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[100 * KIB, 100 * KIB, 3 * MIB]);
    assert_eq!(bytes_for_herds(&sandbox, |root, _| read_blocks_directly(root, &data)), [data.bytes(); 3]);
}

#[test]
fn herd_behind_the_page_cache_repeats_only_pieces_of_a_large_file() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[100 * KIB, 100 * KIB, 3 * MIB]);
    // The kernel cuts a herd's reads anywhere, and pieces that came alone come again with the rest of their block.
    for bytes in bytes_for_herds(&sandbox, |root, seed| data.read_epoch(root, seed)) {
        assert!((data.bytes()..data.bytes() + 3 * MIB as u64).contains(&bytes), "{bytes}");
    }
}

#[test]
fn running_mount_sees_anothers_entries_at_once() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[1, 100 * KIB, 3 * MIB]);
    let (live, immutable) = (sandbox.mount(&[]), mount_beside(&sandbox, &sandbox.source, "second", &NO_MEMORY));
    assert_eq!([epoch(&live, &data, 0), epoch(&immutable, &data, 1)], [data.bytes(), 0]);
}

#[test]
fn mounts_keep_one_limit_while_they_evict_each_others_entries() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[[150 * KIB; 80].as_slice(), &[2 * MIB + 1; 6]].concat());
    let cap = 8 * MIB as u64;
    for eviction in ["epoch", "lru"] {
        let flags = no_memory_and(&["--disk-size", "8MiB", "--eviction", eviction]);
        let mounts = ["a", "b", "c"].map(|name| mount_beside(&sandbox, &sandbox.source, name, &flags));
        for _ in 0..2 {
            read_together(&mounts.each_ref(), 3, &data);
            mounts.iter().for_each(|mount| data.drop_pages(&mount.path));
        }
        for mount in mounts {
            assert_eq!(mount.stats().tier("disk", "errors"), 0, "{}", mount.log());
            mount.unmount();
        }
        let used = allocated_bytes(&sandbox.cache);
        assert!((cap / 2..=cap * 11 / 10).contains(&used), "{used} bytes with {eviction}");
        cache_command(&sandbox.cache, "verify").expect_code(0);
    }
}

/// Has one mount hang in the source with the lock of a block, and another come for that block.
/// Gives the log of the latter.
fn second_reader_is_freed_after(strike: impl FnOnce(&Mount)) -> String {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[100 * KIB]);
    let (name, trace) = (&data.files[0].0, sandbox.path("trace.json"));
    let slow = sandbox.slow_source(SlowOptions::default());
    // The same files by a path that does not hang.
    let direct = SlowSource::mount(&sandbox.source, &sandbox.directory("direct"), SlowOptions::default()).unwrap();
    let holder = sandbox.mount_source(slow.path(), &["--namespace", "shared"]);
    let flags = ["--namespace", "shared", "--trace", trace.to_str().unwrap()];
    let waiter = mount_beside(&sandbox, direct.path(), "waiter", &flags);

    slow.inject(Call::Read, name, Fault::Hang);
    let _stuck = program("cksum").arg(holder.join(name)).start();
    wait_until("the holder is fetching", || slow.hung_calls() > 0);
    let reader = program("cmp").args([waiter.join(name), sandbox.source.join(name)]).start();
    wait_until("the waiter has missed", || waiter.stats().tier("disk", "misses") > 0);
    strike(&holder);
    reader.finish().expect_code(0);
    let log = waiter.unmount();
    let waits = Trace::read(&trace).named("cache.disk:get:lock");
    assert!(waits.iter().any(|span| span.args["path"].as_str() == name.to_str()), "{waits:?}");
    slow.heal();
    log
}

#[test]
fn reader_outlives_a_stopped_lock_holder() {
    second_reader_is_freed_after(|holder| holder.signal(Signal::STOP));
}

#[test]
fn reader_outlives_a_killed_lock_holder() {
    second_reader_is_freed_after(|holder| holder.signal(Signal::KILL));
}

#[test]
fn stuck_lock_holder_is_given_up_on() {
    assert_eq!(lines_with(&second_reader_is_freed_after(|_| ()), "has held a lock"), 1);
}

#[test]
fn stopped_holder_of_every_lock_stops_no_read_and_its_waits_are_traced() {
    holder_of_every_lock_is_not_waited_for("os.kill(os.getpid(), signal.SIGSTOP)");
}

/// As a killed worker is, while a thread of it waits in the kernel for the very read that needs its lock.
#[test]
fn half_dead_holder_of_every_lock_stops_no_read() {
    holder_of_every_lock_is_not_waited_for(
        "threading.Thread(target=signal.pause).start(); ctypes.CDLL(None).pthread_exit(0)",
    );
}

fn holder_of_every_lock_is_not_waited_for(its_end: &str) {
    const HOLD: &str = "import ctypes, fcntl, os, signal, sys, threading
locks = open(sys.argv[1], 'w')
fcntl.lockf(locks, fcntl.LOCK_EX)
print('held', flush=True)
";
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[[KIB; 50].as_slice(), &[3 * MIB]].concat());
    let trace = sandbox.path("trace.json");
    let mount = sandbox.mount(&no_memory_and(&["--trace", trace.to_str().unwrap()]));
    let holder =
        program("python3").args(["-c", &[HOLD, its_end].concat()]).arg(sandbox.cache.join("mount-v1/locks")).start();
    wait_until("the locks are held", || holder.stdout().contains("held"));
    shell(r#"diff -r "$1" "$2""#).args([&sandbox.source, &mount.path]).succeed();
    wait_until("a write has waited", || mount.stats().count("cache.disk:put:lock") > 0);
    drop(holder);
    wait_until_cached(&mount, &data);
    assert_eq!(lines_with(&mount.unmount(), "has held a lock"), 0, "the holder was waited out");
    assert!(!Trace::read(&trace).named("cache.disk:put:lock").is_empty());
}
