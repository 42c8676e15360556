//! `warmfs status`.

use std::os::unix::fs::{FileExt, symlink};

use super::*;

#[test]
fn counts_whole_and_partial_files_by_subdirectory_and_each_file_once() {
    for mode in MODES {
        let sandbox = Sandbox::new();
        sandbox.write("large", seeded_bytes(0, 8 * MIB));
        let link = "mkdir empty links; ln train/0 train/twin; ln -s ../train/1 links/1";
        fill(&sandbox, &[("train", 2), ("val/deep", 2)]);
        shell(link).current_dir(&sandbox.source).succeed();
        settle(&sandbox.source);
        let mount = sandbox.mount(&[mode, &["--read-ahead=off"]].concat());
        assert_eq!(status(&mount.path), [5, 12 * MIB, 0, 0, 0]);
        on(&mount.join("train"), "prefetch").succeed();
        let large = fs::File::open(mount.join("large")).unwrap();
        // So that the kernel reads nothing ahead.
        rustix::fs::fadvise(&large, 0, None, rustix::fs::Advice::Random).unwrap();
        large.read_exact_at(&mut vec![0; MIB], 4 * MIB as u64).unwrap();

        let all = on(&mount.path, "status --json").run().json();
        assert_eq!(totals(&all), [5, 12 * MIB, 2, 3 * MIB, 0]);
        let rows =
            all["directories"].as_array().unwrap().iter().map(|row| (row["name"].as_str().unwrap(), totals(row)));
        let (train, val) = ([2, 2 * MIB, 2, 2 * MIB, 0], [2, 2 * MIB, 0, 0, 0]);
        let expected = [("empty", [0; 5]), ("links", [1, MIB, 1, MIB, 0]), ("train", train), ("val", val)];
        assert_eq!(rows.collect::<Vec<_>>(), expected);
        assert_eq!(status(&mount.join("large")), [1, 8 * MIB, 0, MIB, 0]);
        let table = on(&mount.path, "status").succeed();
        assert!(
            table.contains("100%  [####################]\nval/") && table.ends_with("25%  [#####...............]\n"),
            "{table}"
        );
    }
}

#[test]
fn trusted_listings_spare_the_source_every_call_on_a_file() {
    let sandbox = Sandbox::new();
    let data = Dataset::create(&sandbox.source, 0, 1100, 10..=10);
    settle(&sandbox.source);
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &["--immutable"]);
    on(&mount.path, "prefetch").succeed();
    mount.unmount();
    let mount = sandbox.mount_source(slow.path(), &["--immutable", "--trust-listings"]);
    slow.reset_counts();
    assert_eq!(status(&mount.path), [1100, 11000, 1100, 11000, 0]);
    assert!(data.files.iter().all(|(name, _)| slow.count_under(Call::Stat, name) == 0));
    assert_eq!([Call::Open, Call::Read, Call::List].map(|call| slow.count(call)), [0; 3]);
}

#[test]
fn follows_memory_alone_and_what_other_processes_do_to_the_disk() {
    let sandbox = Sandbox::new();
    fill(&sandbox, &[("d", 2)]);
    let mount_on = |name, flags| sandbox.mount_with(&sandbox.source, &sandbox.directory(name), &sandbox.cache, flags);
    let in_memory = mount_on("in-memory", &["--disk-size=0"]);
    in_memory.read("d/0");
    assert_eq!(status(&in_memory.path), [2, 2 * MIB, 1, MIB, 0]);
    let (mount, beside) = (mount_on("first", &[]), mount_on("beside", &[]));
    on(&beside.path, "prefetch").succeed();
    assert_eq!(status(&mount.path)[3], 2 * MIB);
    on(&sandbox.cache, "cache clear --cache-dir").succeed();
    assert_eq!(status(&mount.path)[3], 0);
}

#[test]
fn what_cannot_be_counted_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("good/file", "12345");
    sandbox.write("bad/file", "12345");
    symlink("../elsewhere", sandbox.source.join("out")).unwrap();
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &[]);
    slow.inject(Call::List, "bad", Fault::Errno(libc::EIO));
    let partial = on(&mount.path, "status --json").run().expect_error(1, "mount/bad: Input/output error");
    assert!(partial.stderr.contains("mount/out: it leads out of the mount"), "{partial:?}");
    assert_eq!(totals(&serde_json::from_str(&partial.stdout).unwrap()), [1, 5, 0, 0, 0]);
    assert_eq!(on(&mount.join("missing"), "status").run().expect_error(1, "mount/missing: No such file").stdout, "");
    on(&sandbox.path("missing"), "status").run().expect_error(1, "No such file");
}
