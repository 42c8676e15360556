//! Mounts that a runtime has made for us, and mounts that are bound into a container.

use super::*;

/// As a container runtime does: under no name of ours, writable, and without the kernel's permission checks.
const MOUNT_DESCRIPTOR: &str =
    "exec 3<>/dev/fuse; mount -i -c -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0,allow_other runtime $TOP/mount";

#[test]
fn descriptor_is_served_with_permissions_and_ends_with_its_mount() {
    let node = Node::new();
    node.shell(ROOT, "echo text >source/file; echo secret >source/secret; chmod 600 source/secret").succeed();
    // Apptainer appends `/dev/fd/N -f`.
    for (flags, is_writable) in [("-f", true), ("--immutable -f", false), ("--read-only -f", false)] {
        let script = format!("{MOUNT_DESCRIPTOR}; echo ready; exec warmfs mount source /dev/fd/3 {flags}");
        let daemon = node.shell(ROOT, &script).start();
        await_line(&daemon, "ready");
        let output = node.shell(ROOT, "cat mount/file mount/secret; warmfs stats mount --json").succeed();
        assert!(output.starts_with("text\nsecret\n") && stats_in(&output).count("fs:read") >= 2, "{output}");
        node.shell(ALICE, "cat mount/file mount/secret").run().expect_error(1, "secret: Permission denied");
        for change in ["echo text >mount/file", "mkdir mount/new; rmdir mount/new", "chmod 644 mount/file"] {
            let finished = node.shell(ROOT, change).run();
            if is_writable {
                finished.expect_code(0)
            } else {
                finished.expect_error(1, "Read-only")
            };
        }
        node.shell(ROOT, "umount mount").succeed();
        daemon.finish().expect_code(0);
    }
    node.expect_nothing_left();
}

#[test]
fn descriptor_is_served_in_the_background_by_a_user_and_through_a_crash() {
    let node = Node::new();
    node.sandbox.write("file", "text");
    let serve =
        "XDG_CACHE_HOME=$TOP/home setpriv --reuid 4001 --regid 4001 --clear-groups warmfs mount source /dev/fd/3";
    node.shell(ROOT, &format!("{MOUNT_DESCRIPTOR}; {serve}")).succeed();
    let stats = || node.shell(ALICE, "warmfs stats mount --json").run().json();
    node.shell(ALICE, &format!("kill -KILL {}", stats()["pid"])).succeed();
    assert_eq!(node.shell(ALICE, "cat mount/file").succeed(), "text");
    assert_eq!(stats()["restarts"], 1);
    node.shell(ROOT, "umount mount").succeed();
    node.expect_nothing_left();
}

#[test]
fn unusable_descriptor_is_refused() {
    let node = Node::new();
    for (opening, cause) in [
        ("", "no such descriptor"),
        ("9</dev/null", "not a descriptor of /dev/fuse"),
        ("9<>/dev/fuse", "nothing is mounted"),
    ] {
        node.shell(ROOT, &format!("warmfs mount source /dev/fd/9 {opening}")).run().expect_error(1, cause);
    }
}

/// Has its own network, PIDs and `cache` directory, and sees only the mount's `d00`, at `data`.
fn in_container(node: &Node, user: User, script: &str) -> Command {
    node.sandbox.directory("data");
    let enter = format!(
        r#"mount --bind mount/d00 data; umount -l mount; mount -t tmpfs tmpfs cache
        exec setpriv --reuid {0} --regid {0} --clear-groups bash -euo pipefail -c "$0""#,
        user.uid
    );
    let mut command = node.shell(ROOT, r#"exec unshare --net --pid --kill-child --mount-proc bash -ec "$@""#);
    command.args([&enter, script]);
    command
}

#[test]
fn control_commands_reach_a_mount_from_a_container() {
    let node = Node::new();
    let data = Dataset::create(&node.sandbox.source, 2, 110, KIB..=KIB);
    settle(&node.sandbox.source);
    let mount = node.sandbox.mount(&["--immutable", "--read-ahead", "off"]);
    let script = "warmfs prefetch data >&2; warmfs refresh data >&2; warmfs list | grep $TOP/data >&2
        warmfs trace start data cache/trace >&2; cat data/* >/dev/null; warmfs trace stop data >&2
        grep -q fs:read cache/trace; warmfs stats data --json";
    let stats = Stats(in_container(&node, ROOT, script).run().json());
    assert_eq!(stats.0["pid"], mount.stats().0["pid"]);
    assert_eq!(stats.tier("source", "bytes_read"), data.bytes() / 110 * 100);
    assert!(!node.sandbox.cache.join("trace").exists());
    in_container(&node, ROOT, "warmfs upgrade data").run().expect_error(1, "from a container");
}

#[test]
fn other_users_in_a_container_may_query_but_not_control() {
    let node = Node::new();
    node.sandbox.write("d00/file", "text");
    let _mount = node.sandbox.mount(&["--allow-other"]);
    let stats = Stats(in_container(&node, ALICE, "cat data/file >&2; warmfs stats data --json").run().json());
    assert_eq!(stats.tier("source", "bytes_read"), 4);
    in_container(&node, ALICE, "warmfs trace start data cache/trace").run().expect_error(1, "permission denied");
}

#[test]
fn container_that_shares_our_network_traces_to_its_own_files_through_a_crash_and_cannot_upgrade() {
    let node = Node::new();
    node.sandbox.write("file", "text");
    let mount = node.sandbox.mount(&[]);
    let inside = |script: &str| {
        let script = format!("mount -t tmpfs tmpfs cache; {script}");
        node.shell(ROOT, &format!("exec unshare --pid --kill-child --mount-proc bash -ec '{script}'"))
    };
    let tracing = inside(
        "warmfs trace start mount cache/trace; touch started; until [ -e killed ]; do sleep 0.05; done
        cat mount/file; warmfs trace stop mount; grep -q fs:read cache/trace",
    )
    .start();
    wait_until("the trace starts", || node.sandbox.path("started").exists());
    crate::keeper::kill_worker(&mount);
    std::fs::write(node.sandbox.path("killed"), "").unwrap();
    tracing.finish().expect_code(0);
    assert!(!node.sandbox.cache.join("trace").exists());
    let worker = mount.worker_pid();
    inside("warmfs upgrade mount").run().expect_error(1, "from a container");
    assert_eq!(mount.worker_pid(), worker);
}
