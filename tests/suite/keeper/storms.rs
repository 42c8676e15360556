//! Kills and upgrades at random moments, under every kind of load at once.

use std::fs::{self, File};
use std::thread::sleep;
use std::time::Duration;

use rand::RngExt;
use rustix::mount::{mount_bind, mount_move};
use rustix::process::Signal;

use super::end_worker;
use crate::support::*;

const READERS: &[&str] = &["read", "read_mapping", "list_directory"];
const WRITERS: &[&str] = &["append", "change_names", "lock", "read_unlinked", "read_renamed"];
const ROOT: User = User { uid: 0, gid: 0, groups: &[] };

#[derive(Clone, Copy, PartialEq)]
enum Blow {
    Kill,
    Upgrade,
}

fn storm(blow: Blow, user: User, flags: &str, can_resend: bool) {
    let sandbox = Sandbox::new();
    Dataset::create(&sandbox.source, 1, 100, 0..=100 * KIB);
    sandbox.write("big", seeded_bytes(2, 5 * MIB));
    // The checkout and /dev/fuse may be closed to other users.
    let devices = sandbox.tmpfs("dev", "size=1m");
    shell("cp -a /dev/{null,urandom,fuse} .; chmod 666 fuse").current_dir(&devices).succeed();
    mount_move(devices, "/dev").unwrap();
    File::create(sandbox.path("warmfs")).unwrap();
    mount_bind(WARMFS, sandbox.path("warmfs")).unwrap();
    shell(&format!("chown -R {}:{} source cache mount", user.uid, user.gid)).current_dir(sandbox.path("")).succeed();
    settle(&sandbox.source);
    let warmfs = |arguments: &str| {
        let mut command = user.program("./warmfs");
        command.args(arguments.split(' ')).envs((!can_resend).then_some(("WARMFS_NO_RESEND", "1")));
        command.current_dir(sandbox.path(""));
        command
    };
    let mut start = warmfs(&format!("mount source mount --cache-dir=cache --log-file=cache/log {flags}"));
    let mount = Mount::start(&mut start, &sandbox.mountpoint).logging_to(sandbox.cache.join("log"));

    let tolerance = match (blow, can_resend) {
        (Blow::Upgrade, _) => "nothing",
        (Blow::Kill, true) => "changes",
        (Blow::Kill, false) => "old-kernel",
    };
    let mut roles = READERS.to_vec();
    if !flags.contains("--immutable") {
        roles.extend(WRITERS.iter().chain((tolerance != "old-kernel").then_some(&"write_mapping")));
    }
    let start = |role: &&str| {
        let places = [&mount.path, &sandbox.source, &sandbox.path("stop")];
        user.program("/usr/bin/python3").args(["-c", include_str!("load.py"), role]).args(places).arg(tolerance).start()
    };
    let mut loads: Vec<_> = roles.iter().map(start).collect();
    let mut await_progress = || {
        for (role, load) in roles.iter().zip(&mut loads) {
            let before = load.stdout().len();
            wait_until(role, || load.stdout().len() > before + 1 || !load.is_running());
            assert!(load.is_running(), "{role} ended:\n{}", load.stderr());
        }
    };

    let (blows, mut random) = (sized(12, 200), rand::rng());
    await_progress();
    for index in 0..blows {
        sleep(Duration::from_millis(random.random_range(0..120)));
        match blow {
            Blow::Kill => end_worker(&mount, Signal::KILL),
            Blow::Upgrade => drop(warmfs("upgrade mount").succeed()),
        }
        // Otherwise the next kill may well hit a worker that is starting.
        if index % 4 != 1 || !can_resend {
            await_progress();
        }
        if index % 4 == 3 && blow == Blow::Kill {
            // Five quick deaths would end the mount.
            sleep(Duration::from_secs(1));
        }
    }
    await_progress();
    fs::write(sandbox.path("stop"), "").unwrap();
    for (role, load) in roles.iter().zip(loads) {
        let has_failed = load.finish().expect_code(0).stdout.contains('x');
        assert!(!(has_failed && flags == "--immutable" && *role == "read"), "a dataset's file could not be read");
    }
    let restarts = if blow == Blow::Kill { blows } else { 0 };
    assert_eq!(warmfs("stats mount --json").run().json()["restarts"], restarts);
    // A kill just before the reply to an open leaves a handle that the kernel will never close.
    wait_until("the keeper has let go of the files", || {
        let held = fs::read_dir(format!("/proc/{}/fd", mount.pid())).unwrap().flatten();
        let paths = held.filter_map(|entry| fs::read_link(entry.path()).ok());
        paths.filter(|path| path.parent() == Some(&sandbox.source)).count() <= restarts / 3
    });
    assert!(!mount.unmount().contains("panicked"));
    if flags.contains("--trace") {
        assert!(!Trace::read(&sandbox.cache.join("trace.json")).named("fs:write").is_empty());
    }
}

#[test]
fn kills_fail_no_read_and_double_no_change() {
    storm(Blow::Kill, ROOT, "--ttl=100ms --trace=cache/trace.json", true);
}

#[test]
fn kills_fail_no_read_and_double_no_change_without_root() {
    storm(Blow::Kill, User::NOBODY, "--ttl=1h", true);
}

#[test]
fn kills_fail_nothing_on_a_dataset() {
    storm(Blow::Kill, ROOT, "--immutable", true);
}

#[test]
fn kills_fail_nothing_on_a_dataset_without_root() {
    storm(Blow::Kill, User::NOBODY, "--immutable", true);
}

#[test]
fn kills_fail_nothing_that_the_kernel_reads_by_itself() {
    storm(Blow::Kill, ROOT, "--immutable --passthrough", true);
}

#[test]
fn kills_hang_nothing_where_the_kernel_cannot_resend() {
    storm(Blow::Kill, ROOT, "--ttl=1s", false);
}

#[test]
fn kills_fail_no_read_of_a_dataset_where_the_kernel_cannot_resend() {
    storm(Blow::Kill, ROOT, "--immutable", false);
}

#[test]
fn upgrades_fail_nothing() {
    storm(Blow::Upgrade, ROOT, "--ttl=100ms", true);
}

#[test]
fn upgrades_fail_nothing_on_a_dataset_without_root() {
    storm(Blow::Upgrade, User::NOBODY, "--immutable", true);
}

#[test]
fn upgrades_fail_nothing_where_the_kernel_cannot_resend() {
    storm(Blow::Upgrade, User::NOBODY, "--ttl=1s", false);
}
