//! A source that fails or stalls: its errors reach the caller, and nothing else suffers.

use std::fs::{self, File};
use std::io::{Read, Write};

use procfs::process::{Process, all_processes};
use rustix::process::Signal;

use super::LONG_TTL;
use crate::support::*;

#[test]
fn errors_reach_the_caller_and_are_not_remembered() {
    let sandbox = Sandbox::new();
    let content = seeded_bytes(1, 2 * MIB);
    let calls = [Call::Stat, Call::Open, Call::Read, Call::List, Call::Readlink];
    for call in calls {
        sandbox.write(format!("{call:?}/file"), &content);
        std::os::unix::fs::symlink("file", sandbox.source.join(format!("{call:?}/link"))).unwrap();
    }
    let slow = sandbox.slow_source(SlowOptions::default());
    settle(&sandbox.source);
    for (flags, injected) in [(&LONG_TTL[..], libc::EIO), (&["--immutable"], libc::EHOSTDOWN)] {
        let mount = sandbox.mount_with(slow.path(), &sandbox.mountpoint, &sandbox.path(injected.to_string()), flags);
        for call in calls {
            let directory = mount.join(format!("{call:?}"));
            let visit = || {
                let names = fs::read_dir(&directory)?.collect::<Result<Vec<_>, _>>()?;
                Ok::<_, std::io::Error>((names.len(), fs::read(directory.join("link"))?))
            };
            slow.inject(call, format!("{call:?}"), Fault::Errno(injected));
            assert_eq!(errno(visit()), injected, "{call:?} with {flags:?}");
            slow.heal();
            assert!(visit().unwrap() == (2, content.clone()), "{call:?} with {flags:?}");
        }
        mount.unmount();
    }
}

#[test]
fn full_source_is_reported_at_write_fsync_and_close() {
    let sandbox = Sandbox::new();
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &LONG_TTL);
    let mut file = File::create(mount.join("file")).unwrap();
    file.write_all(b"accepted").unwrap();
    for call in [Call::Write, Call::Fsync, Call::Flush, Call::Change] {
        slow.inject(call, "", Fault::Errno(libc::ENOSPC));
    }
    assert_eq!(errno(file.write_all(b" refused")), libc::ENOSPC);
    assert_eq!([file.sync_all(), file.sync_data()].map(errno), [libc::ENOSPC; 2]);
    assert_eq!(errno(File::open(&mount.path).unwrap().sync_all()), libc::ENOSPC);
    assert_eq!(errno(nix::unistd::close(file)), libc::ENOSPC);
    assert_eq!(errno(fs::create_dir(mount.join("directory"))), libc::ENOSPC);
    slow.heal();
    assert_eq!((names_in(&mount.path).len(), mount.read("file")), (1, b"accepted".to_vec()));
}

#[test]
fn no_tier_keeps_refused_bytes() {
    let sandbox = Sandbox::new();
    let old = seeded_bytes(1, 64 * KIB);
    sandbox.write("file", &old);
    let (slow, small) = (sandbox.slow_source(SlowOptions::default()), sandbox.tmpfs("small", "size=1m"));
    settle(&sandbox.source);
    let mount = sandbox.mount_source(slow.path(), &LONG_TTL);
    let (file, mut bytes) = (File::options().read(true).write(true).open(mount.join("file")).unwrap(), old.clone());
    assert!(mount.read("file") == old);
    slow.inject(Call::Write, "file", Fault::Errno(libc::ENOSPC));
    assert_eq!(errno((&file).write_all(&[0; 10_000])), libc::ENOSPC);
    std::os::unix::fs::FileExt::read_exact_at(&file, &mut bytes, 0).unwrap();
    assert!(bytes == old && mount.read("file") == old);

    let mount = sandbox.mount_with(&small, &sandbox.directory("second"), &sandbox.cache, &LONG_TTL);
    assert_eq!(errno(fs::write(mount.join("file"), seeded_bytes(2, 3 * MIB))), libc::ENOSPC);
    assert!(mount.read("file") == fs::read(small.join("file")).unwrap());
}

#[test]
fn stalled_path_blocks_nothing_else_and_its_readers_can_be_killed() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 10, 1..=9000);
    for call in [Call::Read, Call::Open, Call::Stat] {
        sandbox.write(format!("{call:?}/stalled"), "late");
        sandbox.write(format!("{call:?}/beside"), "fine");
    }
    let slow = sandbox.slow_source(SlowOptions::default());
    settle(&sandbox.source);
    let cases = [(Call::Read, &[][..]), (Call::Open, &[]), (Call::Stat, &[]), (Call::Read, &["--immutable"])];
    for (case, (call, flags)) in cases.into_iter().enumerate() {
        let mount = sandbox.mount_with(slow.path(), &sandbox.mountpoint, &sandbox.path(case.to_string()), flags);
        dataset.read_epoch(&mount.path, 1);
        dataset.drop_pages(&mount.path);
        let stalled = format!("{call:?}/stalled");
        slow.inject(call, &stalled, Fault::Hang);
        let first = program("cat").arg(mount.join(&stalled)).start();
        wait_until("the source hangs", || slow.hung_calls() > 0);
        let readers: Vec<_> = (1..64).map(|_| program("cat").arg(mount.join(&stalled)).start()).collect();

        dataset.read_epoch(&mount.path, 2);
        assert_eq!(mount.read(format!("{call:?}/beside")), b"fine");
        first.signal(Signal::KILL);
        assert!(!first.finish().status.success());
        slow.heal();
        for reader in readers {
            assert_eq!(reader.finish().expect_code(0).stdout, "late", "{call:?} with {flags:?}");
        }
        mount.unmount();
    }
}

#[test]
fn harmless_signal_does_not_fail_a_slow_call() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "late");
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &[]);
    slow.inject(Call::Stat, "file", Fault::Hang);
    // Python does not retry stat after EINTR.
    let script = "signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
print(os.stat(sys.argv[1]).st_size)
signal.setitimer(signal.ITIMER_REAL, 0)";
    let reader = super::python(script).arg(mount.join("file")).start();
    wait_until("the source hangs", || slow.hung_calls() > 0);
    std::thread::sleep(std::time::Duration::from_millis(500));
    slow.heal();
    assert_eq!(reader.finish().expect_code(0).stdout, "4\n");
}

#[test]
fn entry_that_fails_hides_no_neighbour_and_is_no_absence() {
    let sandbox = Sandbox::new();
    ["bad/file", "good"].iter().for_each(|name| drop(sandbox.write(name, "text")));
    let slow = sandbox.slow_source(SlowOptions::default());
    settle(&sandbox.source);
    for kind in ["--ttl=1h", "--immutable"] {
        slow.inject(Call::Stat, "bad", Fault::Errno(libc::EIO));
        let mount = sandbox.mount_source(slow.path(), &[kind]);
        assert_eq!(names_in(&mount.path), ["bad", "good"]);
        assert_eq!(errno(fs::metadata(mount.join("bad"))), libc::EIO);
        assert_eq!(mount.read("good"), b"text");
        warmfs().arg("refresh").arg(&mount.path).run().expect_error(1, "in the source");
        slow.heal();
        assert_eq!(mount.read("bad/file"), b"text");
        mount.unmount();
    }
}

#[test]
fn directory_that_another_machine_made_first_is_there_after_eexist() {
    let sandbox = Sandbox::new();
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &LONG_TTL);
    slow.inject(Call::Change, "", Fault::Hang);
    std::thread::scope(|scope| {
        let made = scope.spawn(|| (errno(fs::create_dir(mount.join("run"))), mount.join("run").is_dir()));
        wait_until("the mkdir reaches the source", || slow.hung_calls() > 0);
        fs::create_dir(sandbox.source.join("run")).unwrap();
        slow.heal();
        assert_eq!(made.join().unwrap(), (libc::EEXIST, true));
    });
}

#[test]
fn starting_daemon_stays_in_its_process_group_and_ends_with_it() {
    let sandbox = Sandbox::new();
    let slow = sandbox.slow_source(SlowOptions::default());
    slow.inject(Call::List, "", Fault::Hang);
    let starting = warmfs().args(["mount", "--disk-size=0"]).arg(slow.path()).arg(&sandbox.mountpoint).start();
    wait_until("the daemon waits for the source", || slow.hung_calls() > 0);
    let is_child = |process: &Process| process.stat().is_ok_and(|stat| stat.ppid == starting.pid().as_raw_pid());
    let daemon = all_processes().unwrap().flatten().find(is_child).expect("the command has forked");
    rustix::process::kill_process_group(starting.pid(), Signal::TERM).unwrap();
    slow.heal();
    wait_until("the daemon has gone", || !daemon.is_alive());
    assert!(!is_mounted(&sandbox.mountpoint));
}

#[test]
fn open_file_stays_readable_when_the_source_refuses_only_its_stat() {
    let sandbox = Sandbox::new();
    let content = seeded_bytes(1, 2 * MIB);
    sandbox.write("file", &content);
    let slow = sandbox.slow_source(SlowOptions { attr_timeout: 5 * PATIENCE, ..SlowOptions::default() });
    let mount = sandbox.mount_source(slow.path(), &["--ttl", "0"]);
    let (mut file, mut bytes) = (File::open(mount.join("file")).unwrap(), Vec::new());
    // What NFSv4 does once another machine has removed it.
    slow.inject(Call::Stat, "file", Fault::Errno(libc::ESTALE));
    file.read_to_end(&mut bytes).unwrap();
    assert!(bytes == content);
}

#[test]
fn refused_stat_does_not_bring_back_the_bytes_from_before_a_write() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "old");
    let slow = sandbox.slow_source(SlowOptions { attr_timeout: 5 * PATIENCE, ..SlowOptions::default() });
    settle(&sandbox.source);
    let mount = sandbox.mount_source(slow.path(), &LONG_TTL);
    let reader = File::open(mount.join("file")).unwrap();
    assert_eq!(mount.read("file"), b"old");
    let releases = mount.stats().count("fs:release");
    File::options().write(true).open(mount.join("file")).unwrap().write_all(b"newer").unwrap();
    wait_until("the writer has closed", || mount.stats().count("fs:release") > releases);
    slow.inject(Call::Stat, "file", Fault::Errno(libc::ESTALE));
    let read = std::io::read_to_string(reader).map_err(|error| error.raw_os_error());
    assert!(matches!(read.as_deref(), Ok("newer") | Err(Some(libc::ESTALE))), "{read:?}");
}

#[test]
fn stalled_removal_delays_nothing_elsewhere() {
    let sandbox = Sandbox::new();
    sandbox.write("stalled/file", "");
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &["--ttl", "0"]);
    slow.inject(Call::Change, "stalled", Fault::Hang);
    let removal = program("rm").arg(mount.join("stalled/file")).start();
    wait_until("the removal hangs", || slow.hung_calls() > 0);
    // If each of these waited for it even a second, they would outlast the test's patience.
    let others = "echo text >other; exec 3<other; rm other; for _ in {1..70}; do stat - <&3; done";
    shell(others).current_dir(&mount.path).succeed();
    slow.heal();
    removal.finish().expect_code(0);
}

#[test]
fn directory_is_removed_once_the_hidden_name_of_a_closed_file_has_gone() {
    let sandbox = Sandbox::new();
    let leftover = sandbox.write("closing/.nfs0000000000000001", "");
    sandbox.write("full/file", "");
    sandbox.write("still-open/.nfs0000000000000002", "");
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &[]);
    slow.inject(Call::List, "closing", Fault::Hang);
    let removal = program("rmdir").arg(mount.join("closing")).start();
    wait_until("the first attempt has failed", || slow.hung_calls() > 0);
    fs::remove_file(leftover).unwrap();
    slow.heal();
    removal.finish().expect_code(0);
    assert_eq!(["full", "still-open"].map(|name| errno(fs::remove_dir(mount.join(name)))), [libc::ENOTEMPTY; 2]);
    assert_eq!(slow.count_under(Call::Change, "full"), 1);
}
