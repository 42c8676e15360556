//! `warmfs evict`, and the eviction of replaced versions.

use std::io::Read;

use super::*;

#[test]
fn drops_a_tree_from_disk_memory_and_page_cache_and_leaves_the_rest() {
    for mode in MODES {
        let sandbox = Sandbox::new();
        sandbox.write("drop/large", seeded_bytes(9, 3 * MIB));
        fill(&sandbox, &[("drop", 2), ("keep", 2)]);
        let mount = sandbox.mount(mode);
        let read_all = || shell(r#"diff -r "$1" "$2""#).args([&sandbox.source, &mount.path]).succeed();
        read_all();
        on(&mount.path, "prefetch --pin").succeed();
        let (on_disk, fetched) = (allocated_bytes(&sandbox.cache), mount.stats().tier("source", "bytes_read"));
        let evicted =
            on(&mount.join("missing"), "evict").arg(mount.join("drop")).run().expect_error(1, "missing: No such");
        assert_eq!(evicted.stdout, "5.0 MiB evicted, 5.0 MiB unpinned\n");
        assert_eq!(status(&mount.path), [5, 7 * MIB, 2, 2 * MIB, 2 * MIB]);
        assert!(allocated_bytes(&sandbox.cache) + 4 * MIB as u64 <= on_disk);
        read_all();
        assert_eq!(mount.stats().tier("source", "bytes_read") - fetched, 5 * MIB as u64);
        assert_eq!(mount.stats().tier("disk", "errors"), 0);
    }
}

#[test]
fn reader_goes_on_through_an_eviction() {
    let sandbox = Sandbox::new();
    let content = seeded_bytes(0, 6 * MIB);
    settle(&sandbox.write("large", &content));
    let mount = sandbox.mount(&["--immutable", "--memory-size=0"]);
    on(&mount.path, "prefetch").succeed();
    let (mut file, mut read) = (fs::File::open(mount.join("large")).unwrap(), vec![0; MIB]);
    file.read_exact(&mut read).unwrap();
    on(&mount.path, "evict").succeed();
    file.read_to_end(&mut read).unwrap();
    assert!(read == content);
}

#[test]
fn replaced_and_deleted_versions_go_before_older_data_and_lose_their_pins() {
    for mode in MODES {
        let sandbox = Sandbox::new();
        sandbox.write("checkpoint", seeded_bytes(0, 3 * MIB));
        fill(&sandbox, &[("data", 3), ("deleted", 2), ("new", 2)]);
        let flags = [mode, &["--disk-size=9MiB", "--memory-size=0", "--eviction=lru", "--read-ahead=off"]].concat();
        let mount = sandbox.mount(&flags);
        on(&mount.join("data"), "prefetch").succeed();
        for name in ["checkpoint", "deleted/0", "deleted/1"] {
            on(&mount.join(name), "prefetch --pin").succeed();
        }
        fs::rename(sandbox.write("next", seeded_bytes(1, 3 * MIB)), sandbox.source.join("checkpoint")).unwrap();
        shell("rm deleted/*").current_dir(&sandbox.source).succeed();
        on(&mount.path, "refresh").succeed();
        // The next mount must know it too.
        mount.unmount();
        assert_eq!(on(&sandbox.cache, "cache info --json --cache-dir").run().json()["pinned_bytes"], 0, "{mode:?}");
        let mount = sandbox.mount(&flags);
        on(&mount.join("checkpoint"), "prefetch").arg(mount.join("new")).succeed();
        assert_eq!(status(&mount.path), [6, 8 * MIB, 6, 8 * MIB, 0], "{mode:?}");
    }
}

#[test]
fn prefetch_into_a_full_cache_waits_until_a_new_mount_has_listed_it() {
    for loses_index in [false, true] {
        let sandbox = Sandbox::new();
        fill(&sandbox, &[("old", 2), ("new", 2)]);
        let mount = sandbox.mount(&[]);
        on(&mount.join("old"), "prefetch").succeed();
        mount.unmount();
        if loses_index {
            shell("rm mount-v1/index*").current_dir(&sandbox.cache).succeed();
        }
        let disk = SlowSource::mount(&sandbox.cache, &sandbox.directory("disk"), SlowOptions::delay_ms(1)).unwrap();
        let mount = sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, disk.path(), &["--disk-size=2500KiB"]);
        on(&mount.join("new"), "prefetch").succeed();
        assert_eq!(status(&mount.join("new")), [2, 2 * MIB, 2, 2 * MIB, 0], "{loses_index}");
    }
}

#[test]
fn saves_through_the_mount_do_not_push_the_data_out() {
    let sandbox = Sandbox::new();
    fill(&sandbox, &[("data", 3)]);
    let mount = sandbox.mount(&["--disk-size=8MiB", "--memory-size=0", "--eviction=lru"]);
    on(&mount.join("data"), "prefetch").succeed();
    for (save, name) in (0..).zip(["checkpoint", "next", "checkpoint"]) {
        fs::write(mount.join(name), seeded_bytes(save, 3 * MIB)).unwrap();
        fs::rename(mount.join(name), mount.join("checkpoint")).unwrap();
        on(&mount.join("checkpoint"), "prefetch").succeed();
        assert_eq!(status(&mount.path), [4, 6 * MIB, 4, 6 * MIB, 0], "save {save}");
    }
}
