//! The read side: the mount looks like its source, and a second reading does not touch the source.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::Path;

use super::{LONG_TTL, python};
use crate::support::*;

const BOTH_KINDS: [&[&str]; 2] = [&[], &["--immutable"]];

fn describe(root: &Path) -> String {
    shell(r"find . -printf '%p %y %m %s %n %U %G %T@ %C@ %l\n' | sort").current_dir(root).succeed()
}

#[test]
fn real_tree_equals_its_mount() {
    let (sandbox, tree) = (Sandbox::new(), Path::new("/usr/include"));
    assert!(files_under(tree).len() > 1000, "libc6-dev's headers are missing");
    for flags in BOTH_KINDS {
        let mount = sandbox.mount_source(tree, &[flags, &["--read-only"]].concat());
        let diff = program("diff").args(["-r", "--no-dereference"]).args([tree, &mount.path]).start();
        // Tens of thousands of requests, each of which waits for a core on a busy machine.
        diff.finish_within(3 * PATIENCE).expect_code(0);
        assert!(describe(tree) == describe(&mount.path), "attributes differ with {flags:?}");
        mount.unmount();
    }
}

#[test]
fn program_runs_from_a_cold_mount() {
    let sandbox = Sandbox::new();
    fs::copy("/bin/echo", sandbox.source.join("echo")).unwrap();
    for flags in BOTH_KINDS {
        let mount = sandbox.mount(flags);
        assert_eq!(program(mount.join("echo")).arg("hello").succeed(), "hello\n");
        mount.unmount();
    }
}

#[test]
fn reads_and_mappings_are_right_at_every_block_border() {
    let sandbox = Sandbox::new();
    let sizes = [0, 1, 4095, 4096, MIB - 1, MIB, MIB + 1, 3 * MIB + 17];
    for size in sizes {
        sandbox.write(size.to_string(), seeded_bytes(1, size));
    }
    settle(&sandbox.source);
    for flags in BOTH_KINDS {
        let mount = sandbox.mount(flags);
        for size in sizes {
            let (file, content) = (File::open(mount.join(size.to_string())).unwrap(), seeded_bytes(1, size));
            for offset in [size + 5000, size, size.saturating_sub(3), MIB - 2, 0] {
                let mut buffer = vec![0; 9000];
                let length = file.read_at(&mut buffer, offset as u64).unwrap();
                assert!(buffer[..length] == content[offset.min(size)..(offset + 9000).min(size)], "{size} at {offset}");
            }
        }
        let name = sizes[7].to_string();
        drop_pages(&mount.join(&name));
        let compare = "mapped, plain = (open(path, 'rb') for path in sys.argv[1:])
assert mmap.mmap(mapped.fileno(), 0, prot=mmap.PROT_READ)[:] == plain.read()";
        python(compare).args([mount.join(&name), sandbox.source.join(&name)]).succeed();
        mount.unmount();
    }
}

#[test]
fn links_special_files_and_statfs_are_the_sources() {
    let sandbox = Sandbox::new();
    let source = sandbox.tmpfs("small", "size=8m");
    let make =
        "echo text >file; ln file twin; ln -s file near; ln -s /nowhere far; mkfifo pipe; mknod device c 300 70000
        touch -d '1960-01-01 00:00:00.25' old; touch -d '2400-01-01' future";
    shell(make).current_dir(&source).succeed();
    symlink("x".repeat(4095), source.join("long")).unwrap();
    for flags in BOTH_KINDS {
        let mount = sandbox.mount_source(&source, flags);
        assert_eq!(describe(&mount.path), describe(&source));
        assert_eq!(mount.read("near"), b"text\n");
        let stat = |name| fs::metadata(mount.join(name)).unwrap();
        assert_eq!(stat("file").ino(), stat("twin").ino());
        assert_eq!(stat("device").rdev(), rustix::fs::makedev(300, 70000));
        let space = rustix::fs::statvfs(&mount.path).unwrap();
        assert_eq!((space.f_blocks * space.f_frsize, space.f_namemax), (8 << 20, 255));
        mount.unmount();
    }
}

#[test]
fn remount_and_second_machine_read_nothing_from_the_source() {
    let sandbox = Sandbox::new();
    let small = Dataset::create(&sandbox.source, 1, 60, 0..=200 * KIB);
    let large = seeded_bytes(2, 5 * MIB + 1);
    sandbox.write("large", &large);
    let slow = sandbox.slow_source(SlowOptions::default());
    settle(&sandbox.source);
    for (kind, flags) in BOTH_KINDS.into_iter().enumerate() {
        let nginx = Nginx::start(&sandbox);
        let source_bytes = |machine: &str, remote: &[&str]| {
            slow.reset_counts();
            let cache = sandbox.path(format!("cache-{kind}-{machine}"));
            let mount = sandbox.mount_with(slow.path(), &sandbox.mountpoint, &cache, &[flags, remote].concat());
            small.read_epoch(&mount.path, 1);
            assert!(mount.read("large") == large);
            mount.unmount();
            slow.bytes_read()
        };
        let remote = ["--remote", &nginx.url(), "--remote-timeout=30s"];
        assert!(source_bytes("first", &remote) >= small.bytes() + large.len() as u64);
        assert_eq!(source_bytes("first", &[]), 0, "after a remount with {flags:?}");
        assert_eq!(source_bytes("second", &remote), 0, "on a second machine with {flags:?}");
    }
}

#[test]
fn within_the_ttl_the_source_is_not_asked_again() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 20, 1..=9000);
    let slow = sandbox.slow_source(SlowOptions::default());
    settle(&sandbox.source);
    let mount = sandbox.mount_source(slow.path(), &LONG_TTL);
    let visit = || {
        assert_eq!(names_in(&mount.join("d00")).len(), 20);
        dataset.read_epoch(&mount.path, 1);
        assert_eq!(errno(fs::metadata(mount.join("d00/missing"))), libc::ENOENT);
    };
    visit();
    // A block's last stat follows its reader's answer.
    wait_until("every block is stored", || mount.stats().tier("disk", "bytes_written") >= dataset.bytes());
    slow.reset_counts();
    assert_in_four_attempts("the kernel keeps its pages", || {
        let reads = mount.stats().count("fs:read");
        visit();
        mount.stats().count("fs:read") == reads
    });
    assert_eq!(Call::ALL.map(|call| slow.count(call)), [0; Call::ALL.len()]);
}

#[test]
fn warm_immutable_files_cost_no_request() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 50, 1..=9000);
    settle(&sandbox.source);
    let mount = sandbox.mount(&["--immutable"]);
    let requests = || ["fs:lookup", "fs:stat", "fs:open", "fs:read"].map(|name| mount.stats().count(name));
    dataset.read_epoch(&mount.path, 1);
    let cold = requests();
    assert!(cold[3] >= 50);
    assert_in_four_attempts("an epoch costs no request", || {
        let before = requests();
        dataset.read_epoch(&mount.path, 2);
        requests() == before
    });
    assert_eq!(requests()[..3], cold[..3]);
}

#[test]
fn every_name_keeps_its_own_bytes_in_every_tier() {
    let sandbox = Sandbox::new();
    let names: [&[u8]; 14] = [
        &[b'n'; 255],
        b"new\nline",
        b"\"quoted\"",
        b"back\\slash",
        b"a?b#c",
        b"a",
        b"%41",
        b"A",
        b"\xff\xfe",
        b"\xff\xfd",
        "\u{e9}".as_bytes(),
        "e\u{301}".as_bytes(),
        b" ",
        b"...",
    ];
    let mut names = names.map(|name| OsString::from_vec(name.to_vec()));
    names.sort();
    for (seed, name) in names.iter().enumerate() {
        sandbox.write(Path::new(name).join(name), seeded_bytes(seed as u64, 5000));
    }
    let (nginx, trace) = (Nginx::start(&sandbox), sandbox.path("trace.json"));
    settle(&sandbox.source);
    for (cache, tier) in [("first", "source"), ("first", "disk"), ("second", "http")] {
        let flags = ["--remote", &nginx.url(), "--remote-timeout=30s", "--trace", trace.to_str().unwrap()];
        let mount = sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, &sandbox.path(cache), &flags);
        assert_eq!(names_in(&mount.path), names);
        for (seed, name) in names.iter().enumerate() {
            for _ in ["from the tier", "from memory"] {
                assert!(
                    mount.read(Path::new(name).join(name)) == seeded_bytes(seed as u64, 5000),
                    "{name:?} in {tier}"
                );
                drop_pages(&mount.join(name).join(name));
            }
        }
        assert!(mount.stats().tier(tier, "hits") >= names.len() as u64, "{tier}");
        mount.unmount();
        assert!(Trace::read(&trace).named("fs:read").len() >= names.len());
    }
}

#[test]
fn tree_deeper_than_path_max_is_usable() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&[]);
    let descend = "for _ in range(40):
    os.makedirs('d' * 200, exist_ok=True)
    os.chdir('d' * 200)\n";
    python(&format!("{descend}open('file', 'w').write('deep')")).current_dir(&mount.path).succeed();
    for root in [&sandbox.source, &mount.path] {
        assert_eq!(python(&format!("{descend}print(open('file').read())")).current_dir(root).succeed(), "deep\n");
    }
}

#[test]
fn filesystems_mounted_below_the_source_keep_their_files_apart() {
    let sandbox = Sandbox::new();
    // Each tmpfs numbers its inodes from the same start.
    for name in ["one", "two"] {
        let directory = sandbox.tmpfs(&format!("source/{name}"), "size=1m");
        fs::write(directory.join("file"), name).unwrap();
        fs::hard_link(directory.join("file"), directory.join("twin")).unwrap();
    }
    let mount = sandbox.mount(&LONG_TTL);
    assert_eq!([mount.read("one/file"), mount.read("two/twin")], [b"one", b"two"]);
    assert_eq!(errno(fs::rename(mount.join("one/file"), mount.join("two/moved"))), libc::EXDEV);
}
