//! What `warmfs mount` says is wrong.

use super::*;

/// Gives the warnings of a mount, which must work all the same.
#[track_caller]
fn warnings_of(sandbox: &Sandbox, flags: &[&str]) -> String {
    sandbox.write("file", "content");
    let mut command = sandbox.warmfs();
    let mounted = command.args(["mount", "source", "mount", "--log-file=log"]).args(flags).run().expect_code(0);
    let mount = Mount::adopt(&sandbox.mountpoint);
    assert_eq!(mount.read("file"), b"content");
    mount.unmount();
    mounted.stderr
}

#[test]
fn remote_that_is_down_silent_or_refuses_the_token_is_named() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("right"), "right-token").unwrap();
    fs::write(sandbox.path("wrong"), "wrong-token").unwrap();
    let server = Serve::start(&sandbox.directory("served"), &["--token-file", sandbox.path("right").to_str().unwrap()]);
    let url = server.url();
    // On a busy machine, a sound server may miss the deadline.
    let says = |flags: &[&str], is_right: fn(&str) -> bool| {
        wait_until("the mount says so", || is_right(&warnings_of(&sandbox, &[&["--remote", &url], flags].concat())));
    };
    says(&["--token-file=right"], str::is_empty);
    for flags in [&["--token-file=wrong"][..], &[]] {
        says(flags, |text| text.contains("401") && text.contains("--token-file") && !text.contains("read-only"));
    }
    server.process.signal(rustix::process::Signal::STOP);
    says(&["--remote-timeout=1h"], |text| text.contains("cannot use the remote: no answer within 800ms"));
    drop(server);
    says(&[], |text| text.contains("cannot use the remote: cannot connect"));
}

#[test]
fn cache_directory_that_is_given_twice_or_is_not_local_is_named() {
    let sandbox = Sandbox::new();
    assert_eq!(warnings_of(&sandbox, &["--cache-dir=cache"]), "");
    assert!(warnings_of(&sandbox, &["--cache-dir", "first", "--cache-dir=last"]).contains("only the last counts"));
    assert!(sandbox.path("last").exists() && !sandbox.path("first").exists());
    let _disk = SlowSource::mount(&sandbox.cache, &sandbox.directory("disk"), SlowOptions::default()).unwrap();
    assert!(warnings_of(&sandbox, &["--cache-dir=disk"]).contains("network or FUSE filesystem"));
}

#[test]
fn closed_device_is_told_from_a_mount_point_that_the_user_may_not_write() {
    let sandbox = Sandbox::new();
    let mount = || as_user(&sandbox, User::NOBODY, "./warmfs mount source mount --disk-size=0").run();
    set_fuse_mode(&sandbox, "600");
    mount().expect_error(1, "/dev/fuse is closed to this user");
    set_fuse_mode(&sandbox, "666");
    assert!(!mount().expect_error(1, "you may not write to the mount point").stderr.contains("/dev/fuse"));
}
