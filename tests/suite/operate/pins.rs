//! `warmfs prefetch --pin`.

use super::*;

const SMALL: [&str; 4] = ["--immutable", "--disk-size=8MiB", "--memory-size=0", "--eviction=lru"];

#[test]
fn pins_hold_across_remounts_and_for_other_mounts_until_evicted() {
    let sandbox = Sandbox::new();
    fill(&sandbox, &[("kept", 4), ("flood", 12)]);
    let mount_on = |name| sandbox.mount_with(&sandbox.source, &sandbox.directory(name), &sandbox.cache, &SMALL);
    let (mount, beside) = (mount_on("first"), mount_on("beside"));
    on(&mount.join("kept"), "prefetch --pin").succeed();
    mount.unmount();
    let mount = mount_on("again");
    for flooding in [&mount, &beside] {
        shell("cat flood/* >/dev/null").current_dir(&flooding.path).succeed();
        on(&flooding.join("flood"), "prefetch").run().expect_code(1);
        assert_eq!(status(&flooding.join("kept")), [4, 4 * MIB, 4, 4 * MIB, 4 * MIB]);
    }
    // A walk that meets an eviction counts both the old entry and the new.
    wait_until("the cache is within its cap", || allocated_bytes(&sandbox.cache) <= 8 * MIB as u64);
    on(&beside.join("kept"), "evict").succeed();
    assert_eq!(status(&mount.join("kept")), [4, 4 * MIB, 0, 0, 0]);
}

#[test]
fn pin_that_cannot_fit_is_refused_before_it_fetches_and_one_that_can_displaces_the_rest() {
    let sandbox = Sandbox::new();
    sandbox.write("large", seeded_bytes(0, 2 * MIB));
    fill(&sandbox, &[("first", 5), ("second", 5), ("unpinned", 7)]);
    let mount = sandbox.mount(&[&SMALL[..], &["--max-file-size=1MiB"]].concat());
    on(&mount.join("unpinned"), "prefetch").succeed();
    on(&mount.join("first"), "prefetch --pin").succeed();
    on(&mount.join("first"), "prefetch --pin").succeed();
    on(&mount.join("second"), "prefetch --pin").run().expect_error(1, "--disk-size");
    on(&mount.join("large"), "prefetch --pin").run().expect_error(1, "large: it is larger than --max-file-size");
    assert_eq!((mount.stats().tier("source", "bytes_read"), status(&mount.path)[4]), (12 * MIB as u64, 5 * MIB));
    on(&mount.join("first"), "evict").succeed();
    on(&mount.join("second"), "prefetch --pin --files-from -").start_with_input(b"0\n1\n").finish().expect_code(0);
    assert_eq!(status(&mount.join("second")), [5, 5 * MIB, 2, 2 * MIB, 2 * MIB]);
}

#[test]
fn mount_without_a_disk_tier_refuses_pins() {
    let (sandbox, server) = (Sandbox::new(), ScriptedServer::start(|_| Answer::Store));
    let mount = sandbox.mount(&["--disk-size=0", "--remote", &server.url()]);
    on(&mount.path, "prefetch").succeed();
    on(&mount.path, "prefetch --pin").run().expect_error(1, "no disk tier");
}

#[test]
fn pin_moves_to_the_version_that_was_stored() {
    let sandbox = Sandbox::new();
    fill(&sandbox, &[("d", 1)]);
    let mount = sandbox.mount(&SMALL);
    assert_eq!(status(&mount.path)[0], 1);
    shell("chmod 444 d/0").current_dir(&sandbox.source).succeed();
    on(&mount.path, "prefetch --pin").succeed();
    assert_eq!(status(&mount.path), [1, MIB, 1, MIB, MIB]);
    assert_eq!(on(&sandbox.cache, "cache info --json --cache-dir").run().json()["pinned_files"], 1);
}

#[test]
fn pins_of_files_that_are_gone_can_be_dropped_without_losing_data() {
    let sandbox = Sandbox::new();
    fill(&sandbox, &[("gone", 4), ("kept", 2), ("new", 4)]);
    let mount = sandbox.mount(&SMALL);
    on(&mount.join("gone"), "prefetch --pin").arg(mount.join("kept")).succeed();
    mount.unmount();
    fs::remove_dir_all(sandbox.source.join("gone")).unwrap();
    let mount = sandbox.mount(&SMALL);
    on(&mount.path, "prefetch --pin").run().expect_error(1, "nothing was pinned");
    on(&mount.path, "evict --unpin-all").succeed();
    assert_eq!(status(&mount.path), [6, 6 * MIB, 2, 2 * MIB, 0]);
    on(&mount.path, "prefetch --pin").succeed();
    assert_eq!((status(&mount.path)[4], mount.stats().tier("source", "bytes_read")), (6 * MIB, 4 * MIB as u64));
}
