//! How a mount begins and ends.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn mount_answers_as_soon_as_the_command_returns() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    let script = r#"for _ in $(seq 10); do
        output=$("$1" mount source mount --cache-dir cache --log-file log 2>&1 3>&1) && cat mount/file
        "$1" stats mount >/dev/null; "$1" unmount mount
    done"#;
    assert_eq!(shell(script).arg(WARMFS).current_dir(sandbox.path("")).succeed(), "x".repeat(10));
}

#[test]
fn daemon_keeps_no_hold_on_where_it_was_started() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    let start = sandbox.tmpfs("start", "size=1m");
    let mut command = sandbox.warmfs();
    command.args([
        "mount",
        "../source",
        "../mount/",
        "--cache-dir=../cache",
        "--trace=../trace.json",
        "--log-file=../log",
    ]);
    command.current_dir(&start).succeed();
    rustix::mount::unmount(&start, rustix::mount::UnmountFlags::empty()).unwrap();
    assert_eq!(fs::read(sandbox.mountpoint.join("file")).unwrap(), b"x");
    wait_until("it unmounts", || sandbox.warmfs().args(["unmount", "mount/"]).run().status.success());
    assert!(!Trace::read(&sandbox.path("trace.json")).named("fs:read").is_empty());
}

#[test]
fn mount_inside_itself_works_or_is_refused_at_once() {
    let sandbox = Sandbox::new();
    sandbox.write("inner/file", "x");
    std::os::unix::fs::symlink("mount", sandbox.path("alias")).unwrap();
    for (source, mountpoint, cache, trace) in [
        ("source", "source/inner", "cache", "trace"),
        ("source", "source", "cache", "trace"),
        ("source/inner", "source", "cache", "trace"),
        ("source", "mount", "source/cache", "trace"),
        ("source", "mount", "mount/cache", "trace"),
        ("source", "mount", "alias/cache", "trace"),
        ("source", "mount", "cache", "mount/trace"),
    ] {
        let mut command = sandbox.warmfs();
        let finished =
            command.args(["mount", source, mountpoint, "--cache-dir", cache, "--trace", trace, "--log-file=log"]).run();
        let mountpoint = sandbox.path(mountpoint);
        if finished.status.success() {
            let mount = Mount::adopt(&mountpoint);
            assert_eq!(shell("find . -name file -exec cat {} +").current_dir(&mountpoint).succeed(), "x");
            mount.unmount();
        } else {
            finished.expect_error(1, "inside");
            assert!(!is_mounted(&mountpoint));
        }
    }
}

#[test]
fn mount_that_reappears_below_its_source_is_not_entered() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    let again = sandbox.directory("source/again");
    let mount = sandbox.mount(&[]);
    rustix::mount::mount_bind(&mount.path, &again).unwrap();
    let found = shell("find . -maxdepth 4 -name file").current_dir(&mount.path).run();
    assert_eq!(found.stdout, "./file\n");
}

#[test]
fn dead_mount_point_is_recovered_by_mounting_or_unmounting() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    sandbox.mount(&[]).crash();
    assert_eq!(errno(fs::read(sandbox.mountpoint.join("file"))), libc::ENOTCONN);
    let mount = sandbox.mount(&[]);
    assert_eq!(mount.read("file"), b"x");
    let _still_open = File::open(mount.join("file")).unwrap();
    mount.crash();
    sandbox.warmfs().args(["unmount", "mount"]).succeed();
    assert!(!is_mounted(&sandbox.mountpoint));
}

#[test]
fn mounting_twice_is_refused_and_spares_the_first() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    let mount = sandbox.mount(&[]);
    sandbox.warmfs().args(["mount", "source", "mount", "--log-file=log"]).run().expect_error(1, "already");
    assert_eq!(mount.read("file"), b"x");
    mount.unmount();
}

#[test]
fn busy_mount_is_not_unmounted() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&[]);
    let mut file = File::create(mount.join("file")).unwrap();
    sandbox.warmfs().args(["unmount", "mount"]).run().expect_error(1, "busy");
    file.write_all(b"x").unwrap();
    drop(file);
    mount.unmount();
}

#[test]
fn signals_unmount_and_flush_even_when_busy() {
    let sandbox = Sandbox::new();
    let slow = sandbox.slow_source(SlowOptions::default());
    sandbox.write("stalled", "x");
    slow.inject(Call::Read, "stalled", Fault::Hang);
    for signal in [Signal::TERM, Signal::INT, Signal::HUP] {
        let daemon = sandbox.warmfs().args(["mount", "-f", "slow", "mount", "--trace=trace.json", "--grace=0"]).start();
        wait_until("it mounts", || is_mounted(&sandbox.mountpoint));
        let mut file = File::create(sandbox.mountpoint.join("file")).unwrap();
        file.write_all(b"written").unwrap();
        let reader = (signal == Signal::HUP).then(|| program("cat").arg(sandbox.mountpoint.join("stalled")).start());
        wait_until("the source hangs", || reader.is_none() || slow.hung_calls() > 0);

        daemon.signal(signal);
        let status = daemon.finish().status;
        assert!(matches!(status.code(), Some(0 | 130)), "{signal:?} ended it with {:?}", status.signal());
        assert!(!is_mounted(&sandbox.mountpoint));
        assert!(reader.is_none_or(|reader| !reader.finish().status.success()));
        assert_eq!(fs::read(sandbox.source.join("file")).unwrap(), b"written");
        assert_eq!(Trace::read(&sandbox.path("trace.json")).named("fs:write").len(), 1);
    }
}

#[test]
fn sigterm_saves_what_a_shared_mapping_holds() {
    let sandbox = Sandbox::new();
    let path = sandbox.write("file", "old");
    let mount = sandbox.mount(&["--grace", "0"]);
    let script = "file = open(sys.argv[1], 'r+b')\nmapping = mmap.mmap(file.fileno(), 0)\nmapping[:] = b'new'\nprint('dirty')\nsignal.pause()";
    let writer = super::python(script).arg(mount.join("file")).start();
    wait_until("the page is dirty", || writer.stdout().contains("dirty"));
    mount.signal(Signal::TERM);
    wait_until("the daemon exits", || !mount.is_running());
    assert_eq!(fs::read(path).unwrap(), b"new");
}

#[test]
fn daemon_ends_when_others_unmount_it() {
    let sandbox = Sandbox::new();
    for unmounter in [&["umount"][..], &["fusermount3", "-u"]] {
        let mount = sandbox.mount(&[]);
        program(unmounter[0]).args(&unmounter[1..]).arg(&mount.path).succeed();
        wait_until("the daemon exits", || !mount.is_running());
    }
}

#[test]
fn ending_daemon_spares_a_newer_mount_on_its_mount_point() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    let old = sandbox.mount(&[]);
    let _keeps_it_alive = File::open(old.join("file")).unwrap();
    program("umount").arg("--lazy").arg(&old.path).succeed();
    sandbox.warmfs().args(["mount", "source", "mount", "--log-file=log"]).succeed();
    old.signal(Signal::TERM);
    wait_until("the old daemon exits", || !old.is_running());
    assert_eq!(Mount::adopt(&sandbox.mountpoint).read("file"), b"x");
}
