//! What real sources do: other filesystems below them, remounts, leases.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags, fcntl_setfl, openat};
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::support::*;

const MINUTE: SlowOptions = SlowOptions { delay: Duration::ZERO, attr_timeout: Duration::from_secs(60) };

fn appender(path: &Path) -> File {
    File::options().append(true).open(path).unwrap()
}

#[test]
fn appends_on_a_fuse_source_follow_those_of_other_machines() {
    let sandbox = Sandbox::new();
    let slow = sandbox.slow_source(MINUTE);
    let mount = sandbox.mount_source(slow.path(), &[]);
    for name in ["opened", "created", "switched"] {
        if name == "opened" {
            sandbox.write(name, "");
        }
        let mut log =
            File::options().create(true).write(true).append(name != "switched").open(mount.join(name)).unwrap();
        fcntl_setfl(&log, OFlags::APPEND).unwrap();
        log.write_all(b"A1 ").unwrap();
        appender(&sandbox.source.join(name)).write_all(b"B1 ").unwrap();
        log.write_all(b"A2").unwrap();
        assert_eq!(fs::read_to_string(sandbox.source.join(name)).unwrap(), "A1 B1 A2", "{name}");
    }
}

#[test]
fn an_appending_handle_still_writes_in_place_when_asked_to() {
    let sandbox = Sandbox::new();
    let behind = sandbox.write("log", "....");
    let slow = sandbox.slow_source(MINUTE);
    let mount = sandbox.mount_source(slow.path(), &[]);
    let mut log = File::options().read(true).append(true).open(mount.join("log")).unwrap();
    // From here on the source refuses to open it again.
    slow.inject(Call::Open, "log", Fault::Errno(libc::EACCES));
    log.write_all(b"A").unwrap();
    // SAFETY: nothing shortens the file while it is mapped.
    let mut mapping = unsafe { memmap2::MmapMut::map_mut(&log) }.unwrap();
    mapping[0] = b'm';
    mapping.flush().unwrap();
    fcntl_setfl(&log, OFlags::empty()).unwrap();
    log.write_all_at(b"p", 2).unwrap();
    assert_eq!(fs::read_to_string(behind).unwrap(), "m.p.A");
}

#[test]
fn an_append_needs_no_second_open_of_a_file_that_forbids_one() {
    let sandbox = Sandbox::new();
    let behind = sandbox.write("log", "....");
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &[]);
    let mut log = File::options().write(true).open(mount.join("log")).unwrap();
    slow.inject(Call::Open, "log", Fault::Errno(libc::EACCES));
    fcntl_setfl(&log, OFlags::APPEND).unwrap();
    log.write_all(b"A").unwrap();
    fcntl_setfl(&log, OFlags::empty()).unwrap();
    log.write_all_at(b"p", 0).unwrap();
    assert_eq!(fs::read_to_string(behind).unwrap(), "p...A");
}

#[test]
fn a_fuse_mount_below_a_local_source_stays_cached_though_its_inode_numbers_change() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "content");
    let (local, below) = (sandbox.directory("local"), sandbox.directory("local/bucket"));
    settle(&sandbox.path(""));
    for (offset, flags) in [(0, &["--immutable"][..]), (1 << 40, &["--immutable"]), (2 << 40, &[])] {
        let slow = SlowSource::mount(&sandbox.source, &below, SlowOptions::default()).unwrap();
        slow.set_inode_offset(offset);
        let mount = sandbox.mount_source(&local, flags);
        sandbox.warmfs().arg("prefetch").arg(&mount.path).succeed();
        assert_eq!(mount.read("bucket/file"), b"content");
        assert_eq!(slow.bytes_read(), if offset == 0 { 7 } else { 0 }, "{flags:?}");
        mount.unmount();
    }
}

#[test]
fn a_source_that_is_mounted_again_is_found_again() {
    for (options, flags, top) in [
        (SlowOptions::default(), &["--ttl", "0"][..], ""),
        (SlowOptions::default(), &["--immutable"], "data"),
        (MINUTE, &[], "data"),
        (MINUTE, &["--immutable"], ""),
    ] {
        let sandbox = Sandbox::new();
        for name in ["before", "during/file", "after/file"] {
            sandbox.write(Path::new(top).join(name), "real");
        }
        let bare = sandbox.directory(Path::new("slow").join(top).join("during"));
        fs::write(bare.join("file"), "bare").unwrap();
        let slow = sandbox.slow_source(options);
        let mount = sandbox.mount_source(&slow.path().join(top), flags);
        assert_eq!(mount.read("before"), b"real");

        drop(slow);
        assert!(fs::read(mount.join("during/file")).is_err(), "{flags:?}");
        assert!(fs::write(mount.join("during/checkpoint"), "lost").is_err());
        assert_eq!(names_in(&bare), ["file"]);

        let _slow = sandbox.slow_source(options);
        assert_eq!(names_in(&mount.join("after")), ["file"], "{flags:?}");
        for name in ["after/file", "during/file", "before"] {
            assert_eq!(mount.read(name), b"real", "{name} with {flags:?}");
        }
    }
}

#[test]
fn a_file_that_was_being_read_can_be_opened_again_once_the_source_is_back() {
    for flags in [&[][..], &["--immutable"]] {
        let sandbox = Sandbox::new();
        let content = seeded_bytes(1, 48 * MIB);
        sandbox.write("shard", &content);
        let slow = sandbox.slow_source(SlowOptions::default());
        let mount = sandbox.mount_source(slow.path(), flags);
        let mut read = [0; 16];
        File::open(mount.join("shard")).unwrap().read_exact_at(&mut read, 20 * MIB as u64).unwrap();
        drop(slow);
        let _slow = sandbox.slow_source(SlowOptions::default());
        File::open(mount.join("shard")).unwrap().read_exact_at(&mut read, 10 * MIB as u64).unwrap();
        assert_eq!(read, content[10 * MIB..][..16], "{flags:?}");
    }
}

#[test]
fn a_mount_below_the_source_is_found_again() {
    for flags in [&[][..], &["--immutable"]] {
        let sandbox = Sandbox::new();
        ["first", "second"].iter().for_each(|name| drop(sandbox.write(name, name)));
        let (local, below) = (sandbox.directory("local"), sandbox.directory("local/below"));
        let slow = SlowSource::mount(&sandbox.source, &below, SlowOptions::default()).unwrap();
        let mount = sandbox.mount_source(&local, flags);
        assert_eq!(mount.read("below/first"), b"first");
        // Keeps the old device number taken.
        let _held = File::open(&below).unwrap();
        drop(slow);
        let slow = SlowSource::mount(&sandbox.source, &below, SlowOptions::default()).unwrap();
        slow.set_inode_offset(1 << 40);
        assert_eq!(mount.read("below/second"), b"second", "{flags:?}");
    }
}

#[test]
fn the_bare_mount_point_of_a_mount_below_a_dataset_is_not_remembered_for_it() {
    let sandbox = Sandbox::new();
    ["first", "second"].iter().for_each(|name| drop(sandbox.write(name, name)));
    let (local, below) = (sandbox.directory("local"), sandbox.directory("local/below"));
    let slow = SlowSource::mount(&sandbox.source, &below, SlowOptions::default()).unwrap();
    slow.inject(Call::List, "", Fault::Errno(libc::EIO));
    let mount = sandbox.mount_source(&local, &["--immutable"]);
    assert_eq!(mount.read("below/first"), b"first");
    drop(slow);
    program("cat").arg(mount.join("below/second")).run().expect_error(1, "not connected");
    program("ls").arg(mount.join("below")).run().expect_error(2, "not connected");
    let slow = SlowSource::mount(&sandbox.source, &below, SlowOptions::default()).unwrap();
    assert_eq!(mount.read("below/second"), b"second");
    assert_eq!(names_in(&mount.join("below")), ["first", "second"]);
    drop(slow);
    warmfs().arg("refresh").arg(&mount.path).succeed();
    assert!(names_in(&mount.join("below")).is_empty());
}

#[test]
fn what_lies_deeper_in_a_mount_that_is_away_is_not_taken_for_deleted() {
    let sandbox = Sandbox::new();
    let names =
        ["listed/first", "listed/second", "listed/third", "listed/unseen/file", "entered/first", "entered/second"];
    names.iter().for_each(|name| drop(sandbox.write(name, name)));
    let (local, below) = (sandbox.directory("local"), sandbox.directory("local/below"));
    let slow = SlowSource::mount(&sandbox.source, &below, SlowOptions::default()).unwrap();
    slow.inject(Call::List, "entered", Fault::Errno(libc::EIO));
    let mount = sandbox.mount_source(&local, &["--immutable", "--read-ahead=off"]);
    let inside = |name| mount.join("below").join(name);
    assert_eq!(names_in(&inside("listed")), ["first", "second", "third", "unseen"]);
    assert_eq!(mount.read("below/entered/first"), b"entered/first");
    drop(slow);
    for name in ["listed/second", "listed/unseen/file", "entered/second"] {
        program("cat").arg(inside(name)).run().expect_error(1, "not connected");
    }
    program("ls").arg(inside("entered")).run().expect_error(2, "not connected");
    let _slow = SlowSource::mount(&sandbox.source, &below, SlowOptions::default()).unwrap();
    names.iter().for_each(|name| assert_eq!(fs::read_to_string(inside(name)).unwrap(), *name));
    assert!(!mount.unmount().contains("changed under an immutable mount"));
}

#[test]
fn a_bind_mount_below_a_renamed_dataset_is_away_only_once_it_is_unmounted() {
    let sandbox = Sandbox::new();
    ["first/file", "second/file", "third/file"].iter().for_each(|name| drop(sandbox.write(name, name)));
    let (local, renamed) = (sandbox.directory("local"), sandbox.path("renamed"));
    mount_bind(&sandbox.source, sandbox.directory("local/below")).unwrap();
    let mount = sandbox.mount_source(&local, &["--immutable", "--read-ahead=off"]);
    assert_eq!(mount.read("below/first/file"), b"first/file");
    fs::rename(&local, &renamed).unwrap();
    // Has the table read again.
    sandbox.tmpfs("unrelated", "size=1m");
    assert_eq!(mount.read("below/second/file"), b"second/file");
    unmount(renamed.join("below"), UnmountFlags::DETACH).unwrap();
    program("cat").arg(mount.join("below/third/file")).run().expect_error(1, "not connected");
}

#[test]
fn our_own_mount_is_never_taken_for_a_source_that_is_back() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "real");
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &[]);
    mount_bind(&mount.path, sandbox.directory("alias")).unwrap();
    drop(slow);
    mount_bind(sandbox.path("alias"), sandbox.path("slow")).unwrap();
    program("cat").arg(mount.join("file")).run().expect_error(1, "not connected");
    unmount(sandbox.path("slow"), UnmountFlags::DETACH).unwrap();
    let _slow = sandbox.slow_source(SlowOptions::default());
    assert_eq!(mount.read("file"), b"real");
}

fn control(file: &File, command: i32, argument: i32) -> i32 {
    // SAFETY: each command that the tests use takes an integer.
    let result = unsafe { libc::fcntl(file.as_raw_fd(), command, argument) };
    assert!(result >= 0, "{}", io::Error::last_os_error());
    result
}

#[test]
fn a_leased_file_makes_its_opener_wait() {
    const F_SETSIG: i32 = 10;
    for (flags, lease, script, expected) in [
        (&[][..], libc::F_RDLCK, "printf new >> $1; cat $1", "oldnew"),
        (&[], libc::F_RDLCK, "printf new > $1; cat $1", "new"),
        (&[], libc::F_RDLCK, "python3 -c 'import os, sys; os.truncate(sys.argv[1], 1)' $1; cat $1", "o"),
        (&[], libc::F_WRLCK, "cat $1", "old"),
        (&["--immutable"], libc::F_WRLCK, "cat $1", "old"),
    ] {
        let sandbox = Sandbox::new();
        // Written by another process, since a descriptor of ours could linger in a child and forbid the lease.
        shell("printf old > $1").arg(sandbox.source.join("file")).succeed();
        let mount = sandbox.mount(flags);
        let holder = File::open(sandbox.source.join("file")).unwrap();
        // SIGIO would end the tests.
        control(&holder, F_SETSIG, libc::SIGURG);
        control(&holder, libc::F_SETLEASE, lease);
        let mut opener = shell(script).arg(mount.join("file")).start();
        wait_until("the holder is asked to let go", || control(&holder, libc::F_GETLEASE, 0) != lease);
        // Time for an opener that does not wait to fail.
        thread::sleep(Duration::from_millis(100));
        assert!(opener.is_running(), "{script}: {}", opener.stderr());
        control(&holder, libc::F_SETLEASE, libc::F_UNLCK);
        assert_eq!(opener.finish().expect_code(0).stdout, expected);
    }
}

/// Mounts with a daemon to which `openat2` and `unshare` answer `errno`, as on an old kernel or in a container.
fn mount_under_seccomp(sandbox: &Sandbox, errno: i32, flags: &[&str]) -> Mount {
    let refused = BTreeMap::from([(libc::SYS_openat2, vec![]), (libc::SYS_unshare, vec![])]);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(refused, SeccompAction::Allow, SeccompAction::Errno(errno as u32), architecture);
    let filter: BpfProgram = filter.unwrap().try_into().unwrap();
    let mut command = sandbox.warmfs();
    command.arg("mount").args([&sandbox.source, &sandbox.mountpoint]).args(flags);
    // SAFETY: applying a compiled filter makes two system calls and allocates nothing.
    unsafe { command.pre_exec(move || seccompiler::apply_filter(&filter).map_err(|_| io::Error::last_os_error())) };
    Mount::start(&mut command, &sandbox.mountpoint)
}

#[test]
fn a_mount_reads_and_writes_without_openat2() {
    for errno in [libc::ENOSYS, libc::EPERM] {
        let sandbox = Sandbox::new();
        sandbox.write("a/b/file", "old");
        let mount = mount_under_seccomp(&sandbox, errno, &[]);
        let script = "umask 027; mkdir a/c; cp a/b/file a/c; echo new >> a/c/file; ln -s c a/link; cat a/link/file";
        assert_eq!(shell(script).current_dir(&mount.path).succeed(), "oldnew\n");
        assert_eq!(fs::metadata(sandbox.source.join("a/c/file")).unwrap().mode() & 0o777, 0o640);
    }
}

#[test]
fn a_swapped_in_link_leads_nowhere_without_openat2() {
    for flags in [&[][..], &["--immutable"]] {
        let sandbox = Sandbox::new();
        ["top/sub/file", "leaf/file"].iter().for_each(|name| drop(sandbox.write(name, "content")));
        let mount = mount_under_seccomp(&sandbox, libc::ENOSYS, flags);
        let directory = File::open(mount.join("top/sub")).unwrap();
        let leaf = rustix::fs::open(mount.join("leaf/file"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).unwrap();
        assert_eq!(fs::metadata(mount.join("top/sub/file")).unwrap().len(), 7);
        // The same files move out, so that no check of their identity can stand in for the walk's own.
        for name in ["top", "leaf/file"] {
            let outside = sandbox.path(name.replace('/', "-"));
            fs::rename(sandbox.source.join(name), &outside).unwrap();
            symlink(outside, sandbox.source.join(name)).unwrap();
        }
        let open = |name, flags| openat(&directory, name, flags | OFlags::CLOEXEC, Mode::RUSR).map(File::from);
        assert!(open("file", OFlags::RDONLY).map_err(io::Error::from).and_then(io::read_to_string).is_err());
        assert!(open("new", OFlags::WRONLY | OFlags::CREATE).is_err());
        let leaf = format!("/proc/self/fd/{}", leaf.as_raw_fd());
        assert!(fs::read(&leaf).is_err() && fs::set_permissions(&leaf, Permissions::from_mode(0o777)).is_err());
        assert_eq!(names_in(&sandbox.path("top/sub")), ["file"]);
    }
}

#[test]
fn a_long_list_is_read_whatever_its_line_ends() {
    let sandbox = Sandbox::new();
    let names: Vec<_> = (0..300).map(|number| format!("{number:0250}")).collect();
    names.iter().for_each(|name| drop(sandbox.write(name, "x")));
    settle(&sandbox.source);
    let mount = sandbox.mount(&["--immutable"]);
    for end in ["\r", "\r\n", "\n"] {
        let mut prefetch = sandbox.warmfs();
        prefetch.arg("prefetch").arg(&mount.path).args(["--files-from", "-"]);
        let summary = prefetch.start_with_input(names.join(end).as_bytes()).finish().expect_code(0).stdout;
        assert!(summary.starts_with("300 files"), "{summary}");
        let broken = [&names[0], "\0", &names[1]].join(end);
        prefetch.start_with_input(broken.as_bytes()).finish().expect_error(1, "line 2 has a NUL");
    }
}

#[test]
fn calls_to_the_slow_source_share_its_bandwidth() {
    let sandbox = Sandbox::new();
    let slow = sandbox.slow_source(SlowOptions::default());
    slow.set_bandwidth(MIB as u64);
    let (content, began) = (seeded_bytes(1, 128 * KIB), Instant::now());
    sandbox.write("read", &content);
    thread::scope(|scope| {
        scope.spawn(|| assert!(fs::read(slow.path().join("read")).unwrap() == content));
        fs::write(slow.path().join("written"), &content).unwrap();
    });
    assert!(began.elapsed() >= Duration::from_millis(250));
}
