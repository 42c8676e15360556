//! An immutable mount checks each file that is used: once, ahead of the job, and with the machines that start with it.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;
use std::{fs, thread};

use super::{describe, node};
use crate::support::*;

/// As a network client does, so that one stat is one call.
const KEEPS_ATTRIBUTES: SlowOptions = SlowOptions { delay: Duration::from_millis(2), attr_timeout: PATIENCE };

#[test]
fn new_mount_sees_what_was_changed_in_place_before_it_started() {
    let sandbox = Sandbox::new();
    let names = ["refs/main", "listed/labels", "listed/grows", "listed/mode"];
    names.iter().for_each(|name| drop(sandbox.write(name, "cat")));
    let server = Serve::start(&sandbox.directory("server"), &[]);
    let remote = ["--remote", &server.url()];
    settle(&sandbox.source);
    // The second leaves its checks on the server, where they must not count for later mounts.
    for name in ["first", "second"] {
        let mount = node(&sandbox, &sandbox.source, name, &remote);
        sandbox.warmfs().arg("prefetch").arg(&mount.path).succeed();
        mount.unmount();
    }
    shell("printf dog >refs/main; printf dog >listed/labels; echo s >>listed/grows; chmod 600 listed/mode")
        .current_dir(&sandbox.source)
        .succeed();
    // Each has the old listings on its disk, whatever the one before has withdrawn from the server.
    for (name, flags) in [("first", &[][..]), ("second", &remote), ("new", &remote)] {
        let mount = node(&sandbox, &sandbox.source, name, flags);
        assert_eq!(mount.read("refs/main"), b"dog", "{name}");
        assert_eq!(describe(&mount.path), describe(&sandbox.source), "{name}");
        program("diff").arg("-r").args([&sandbox.source, &mount.path]).succeed();
        mount.unmount();
    }
}

#[test]
fn second_job_checks_each_file_once_in_parallel_and_fetches_nothing() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 600, 1..=600);
    let slow = sandbox.slow_source(SlowOptions { delay: Duration::ZERO, ..KEEPS_ATTRIBUTES });
    settle(&sandbox.source);
    let first = node(&sandbox, slow.path(), "first", &[]);
    sandbox.warmfs().arg("prefetch").arg(&first.path).succeed();
    first.unmount();
    drop(slow);

    let slow = sandbox.slow_source(SlowOptions { delay: Duration::from_millis(10), ..KEEPS_ATTRIBUTES });
    let second = node(&sandbox, slow.path(), "first", &[]);
    slow.reset_counts();
    let inode_in_listing = fs::read_dir(second.join("d00")).unwrap().next().unwrap().unwrap();
    assert_eq!(std::os::unix::fs::DirEntryExt::ino(&inode_in_listing), inode_in_listing.metadata().unwrap().ino());
    dataset.read_epoch(&second.path, 1);
    assert_eq!([Call::Open, Call::Read, Call::List].map(|call| slow.count(call)), [0; 3]);
    assert!((600..=700).contains(&slow.count(Call::Stat)), "{} stats", slow.count(Call::Stat));
    assert!(slow.peak_concurrency() >= 8, "{}", slow.peak_concurrency());
    let stats = second.stats().count("source:stat");
    dataset.read_epoch(&second.path, 2);
    assert_eq!(second.stats().count("source:stat"), stats);
}

#[test]
fn four_machines_that_start_together_share_their_checks() {
    let _turn = take_precedence();
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 1000, 1..=100);
    let server = Serve::start(&sandbox.directory("server"), &[]);
    let flags = ["--remote", &server.url(), "--namespace", "data"];
    settle(&sandbox.source);
    let view = |name: &str| SlowSource::mount(&sandbox.source, &sandbox.directory(name), KEEPS_ATTRIBUTES).unwrap();
    let slow = view("slow");
    let first = node(&sandbox, slow.path(), "first", &flags);
    sandbox.warmfs().arg("prefetch").arg(&first.path).succeed();
    first.unmount();

    let mut names = (0..).map(|number| format!("machine{number}"));
    // A holder that is late with its lease has its checks repeated.
    assert_in_four_attempts("four machines check each file about once", || {
        let views: Vec<_> = names.by_ref().take(4).map(|name| (view(&name), name)).collect();
        let mounts: Vec<_> = views.iter().map(|(slow, name)| node(&sandbox, slow.path(), name, &flags)).collect();
        thread::scope(|scope| {
            for (mount, seed) in mounts.iter().zip(0..) {
                let dataset = &dataset;
                scope.spawn(move || dataset.read_epoch(&mount.path, seed));
            }
        });
        let stats: u64 = views.iter().map(|(slow, _)| slow.count(Call::Stat)).sum();
        println!("{stats} stats");
        assert!(stats >= 1000, "a file went unchecked");
        stats <= 1600
    });
}

#[test]
fn withdrawn_access_ends_on_a_running_mount_and_on_the_next() {
    let sandbox = Sandbox::new();
    let names = ["mode", "acl", "directory/file", "kept"];
    names.iter().for_each(|name| drop(sandbox.write(name, name)));
    settle(&sandbox.source);
    let readable =
        |mount: &Mount| names.map(|name| User::NOBODY.program("cat").arg(mount.join(name)).run().status.success());
    let earlier = node(&sandbox, &sandbox.source, "earlier", &["--allow-other"]);
    // A check counts for a minute, or for this if that is less.
    let running = node(&sandbox, &sandbox.source, "running", &["--allow-other", "--listing-max-age", "1s"]);
    for mount in [&earlier, &running] {
        describe(&mount.path);
        assert_eq!(readable(mount), [true; 4]);
    }
    earlier.unmount();
    shell("chmod 600 mode; setfacl -m u:65534:- acl; chmod 700 directory").current_dir(&sandbox.source).succeed();
    let next = node(&sandbox, &sandbox.source, "earlier", &["--allow-other"]);
    assert_eq!(readable(&next), [false, false, false, true]);
    wait_until("the running mount refuses", || readable(&running) == [false, false, false, true]);
    sandbox.warmfs().arg("unmount").arg(&next.path).succeed();
    program("chmod").arg("700").arg(&sandbox.source).succeed();
    wait_until("its root refuses too", || readable(&running) == [false; 4]);
}

#[test]
fn cached_bytes_go_only_to_users_whom_the_source_lets_open_the_file() {
    let sandbox = Sandbox::new();
    ["refused", "granted"].iter().for_each(|name| drop(sandbox.write(name, name)));
    let slow = sandbox.slow_source(SlowOptions::default());
    settle(&sandbox.source);
    let mount = node(&sandbox, slow.path(), "first", &["--allow-other"]);
    assert_eq!([mount.read("refused"), mount.read("granted")], [b"refused", b"granted"]);
    // As an NFSv4 ACL does, with no trace in the mode.
    slow.inject(Call::Open, "refused", Fault::Errno(libc::EACCES));
    let cat = |name| User::NOBODY.program("cat").arg(mount.join(name)).run();
    cat("refused").expect_error(1, "Permission denied");
    slow.reset_counts();
    (0..3).for_each(|_| assert_eq!(cat("granted").stdout, "granted"));
    assert_eq!([Call::Open, Call::Read].map(|call| slow.count(call)), [1, 0]);
}
