//! A cache disk that hangs or is cleared, and a prefetch that is given too much.

use std::fs;
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;

use rustix::process::Signal;

use crate::support::*;

fn run(verb: &str, path: &Path) -> Finished {
    warmfs().arg(verb).arg(path).run()
}

fn clear(sandbox: &Sandbox) {
    warmfs().args(["cache", "clear", "--cache-dir"]).arg(&sandbox.cache).succeed();
}

#[test]
fn reads_go_past_a_stopped_cache_disk_and_return_to_it() {
    for mode in ["--immutable", "--read-only"] {
        let sandbox = Sandbox::new();
        let data = Dataset::create(&sandbox.source, 0, 32, KIB..=MIB * 3 / 2);
        settle(&sandbox.source);
        let disk = sandbox.directory("disk");
        let bindfs = program("bindfs").arg("-f").args([&sandbox.cache, &disk]).start();
        wait_until("bindfs has mounted", || is_mounted(&disk));
        let mount = sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, &disk, &[mode, "--memory-size=0"]);
        run("prefetch", &mount.path).expect_code(0);
        bindfs.signal(Signal::STOP);
        let read_all = r#"cd "$1"; find . -type f | xargs -P 32 -I {} cmp {} "$2/{}""#;
        shell(read_all).args([&sandbox.source, &mount.path]).succeed();
        let tier = || mount.stats().0["tiers"]["disk"].clone();
        wait_until("stats tell of it", || tier()["bypassed"] == true && tier()["last_error"].is_string());
        for verb in ["status", "evict"] {
            run(verb, &mount.path).expect_error(1, "the disk cache does not answer");
        }
        bindfs.signal(Signal::CONT);
        wait_until("an epoch comes from the disk again", || {
            let before = mount.stats().tier("source", "bytes_read");
            data.drop_pages(&mount.path);
            data.read_epoch(&mount.path, 0);
            mount.stats().tier("source", "bytes_read") == before
        });
        bindfs.signal(Signal::STOP);
        assert!(mount.unmount().contains("does not answer"));
    }
}

#[test]
fn entries_cleared_under_a_reader_are_no_damage() {
    let sandbox = Sandbox::new();
    let content = seeded_bytes(0, 24 * MIB);
    settle(&sandbox.write("large", &content));
    let mount = sandbox.mount(&["--immutable", "--memory-size=0", "--read-ahead=off"]);
    let file = fs::File::open(mount.join("large")).unwrap();
    for (index, expected) in content.chunks(MIB).enumerate() {
        match index % 8 {
            0 => drop(run("prefetch", &mount.path).expect_code(0)),
            4 => clear(&sandbox),
            _ => {}
        }
        let mut block = vec![0; MIB];
        file.read_exact_at(&mut block, (index * MIB) as u64).unwrap();
        assert!(block == expected);
    }
    let stats = mount.stats();
    assert!(stats.tier("disk", "hits") > 0 && stats.tier("disk", "errors") == 0, "{stats:?}");
    assert!(!mount.log().contains("damaged"), "{}", mount.log());
}

#[test]
fn messages_about_the_top_directory_name_it() {
    let sandbox = Sandbox::new();
    sandbox.write("empty", "");
    settle(&sandbox.source);
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &["--immutable"]);
    run("prefetch", &mount.path).expect_code(0);
    mount.unmount();
    shell("truncate -s 10 mount-v1/?/*").current_dir(&sandbox.cache).succeed();
    for (flags, log) in [(&["--immutable"][..], "damaged entry for the top directory;"), (&[], "")] {
        let mount = sandbox.mount_source(slow.path(), flags);
        slow.inject(Call::List, "", Fault::Errno(libc::EIO));
        for verb in ["prefetch", "status", "evict"] {
            run(verb, &mount.path).expect_error(1, &format!("{}: Input/output error", mount.path.display()));
        }
        slow.inject(Call::Stat, "", Fault::Errno(libc::EIO));
        run("refresh", &mount.path)
            .expect_error(1, &format!("cannot look at {} in the source:", slow.path().display()));
        slow.heal();
        assert!(mount.unmount().contains(log));
    }
}

#[test]
fn list_is_fetched_as_it_comes_however_long_it_is() {
    let sandbox = Sandbox::new();
    settle(&sandbox.write("file", "12345"));
    let mount = sandbox.mount(&["--immutable"]);
    let endless = r#"yes file | (ulimit -d 131072; exec "$1" prefetch "$2" --files-from -)"#;
    let mut prefetch = shell(endless).arg(WARMFS).arg(&mount.path).start();
    wait_until("the file is stored", || !prefetch.is_running() || mount.stats().tier("source", "bytes_read") == 5);
    assert!(prefetch.is_running(), "{}", prefetch.stderr());
}

#[test]
fn long_list_with_cr_line_ends_is_read_to_its_end_and_a_bad_line_is_named() {
    let sandbox = Sandbox::new();
    ["first", "last"].into_iter().for_each(|name| drop(sandbox.write(name, "12345")));
    let mount = sandbox.mount(&["--immutable"]);
    let prefetch = |list: String| {
        warmfs().args(["prefetch", "--files-from", "-"]).arg(&mount.path).start_with_input(list.as_bytes()).finish()
    };
    assert!(prefetch("first\r".repeat(12_000) + "last\r").expect_code(0).stdout.starts_with("2 files, 10 B"));
    prefetch("first\r".repeat(3) + &"x".repeat(MIB)).expect_error(1, "line 4 is longer than 64 KiB");
}

#[test]
fn prefetch_of_what_cannot_fit_stops_near_the_cap() {
    for name in ["huge", "many"] {
        let sandbox = Sandbox::new();
        let sparse = "truncate -s 20G huge; mkdir many; truncate -s 3M many/{1..100}";
        shell(sparse).current_dir(&sandbox.source).succeed();
        let mount = sandbox.mount(&["--immutable", "--disk-size=16MiB"]);
        let finished = warmfs().args(["prefetch", "--jobs=4"]).arg(mount.join(name)).run().expect_code(1);
        assert!(finished.stdout.contains("did not fit in the disk cache"), "{finished:?}");
        let read = mount.stats().tier("source", "bytes_read") as usize;
        assert!((12 * MIB..=24 * MIB).contains(&read), "{read} bytes of {name}");
    }
}

#[test]
fn link_that_leaves_the_source_is_named_with_the_directory_to_mount() {
    let sandbox = Sandbox::new();
    sandbox.write("blobs/abc", "12345");
    let snapshot = sandbox.directory("source/snapshots/main");
    symlink("../../blobs/abc", snapshot.join("model.bin")).unwrap();
    let advice =
        format!("model.bin: it leads out of the mount, to {0}/blobs/abc; mount {0} to", sandbox.source.display());
    for flags in [&["--immutable"][..], &[]] {
        let mount = sandbox.mount_source(&snapshot, flags);
        for path in [&mount.path, &mount.join("model.bin")] {
            run("prefetch", path).expect_error(1, &advice);
        }
        mount.unmount();
    }
    let mount = sandbox.mount(&["--immutable"]);
    assert!(run("prefetch", &mount.join("snapshots/main")).expect_code(0).stdout.starts_with("1 file, 5 B"));
}
