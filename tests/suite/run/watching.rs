//! Commands from another shell: on a run, and on the cache of a directory that has none.

use super::*;

fn node_with_data() -> Node {
    let node = Node::new();
    Dataset::create(&node.sandbox.source, 2, 110, KIB..=KIB);
    settle(&node.sandbox.source);
    node
}

fn waiting_job(node: &Node, arguments: &str, then: &str) -> Process {
    let job = node.run(ALICE, arguments, &format!("ls source/d00 >/dev/null; echo ready; await go; {then}")).start();
    await_line(&job, "ready");
    job
}

fn cached_files(node: &Node, arguments: &str) -> u64 {
    node.shell(ALICE, &format!("warmfs status --json {arguments}")).run().json()["cached_files"].as_u64().unwrap()
}

#[test]
fn another_shell_lists_watches_and_steers_a_run() {
    let node = node_with_data();
    let job = waiting_job(&node, "--immutable source --read-ahead off --job week", "cat source/d00/new");
    let listed = |user| {
        let rows = node.shell(user, "warmfs list --json").run().json();
        let is_ours = |row: &&serde_json::Value| row["mountpoint"] == node.sandbox.source.to_str().unwrap();
        rows.as_array().unwrap().iter().find(is_ours).cloned()
    };
    let row = listed(ALICE).unwrap();
    assert!(row["run"]["job"] == "week" && row["immutable"] == true && listed(BOB).is_none(), "{row}");
    node.shell(BOB, "warmfs stats source").run().expect_error(1, "nor in a run of yours");

    let script = "warmfs trace start source home/trace; warmfs prefetch source/d00; warmfs trace stop source
        warmfs stats source/d00 --json";
    let stats = stats_in(&node.shell(ALICE, script).succeed());
    assert_eq!((&stats.0["pid"], stats.tier("source", "bytes_read")), (&row["pid"], 100 * KIB as u64));
    assert!(!Trace::read(&node.sandbox.path("home/trace")).named("source:read").is_empty());
    assert_eq!(cached_files(&node, "source"), 100);
    node.shell(ALICE, "warmfs evict source/d00/f00000").succeed();
    assert_eq!(cached_files(&node, "source/d00"), 99);

    node.sandbox.write("d00/new", "new");
    node.shell(ALICE, "warmfs refresh source/d00/new").succeed();
    node.release("go");
    assert_eq!(job.finish().expect_code(0).stdout, "ready\nnew");
    assert!(listed(ALICE).is_none());
}

#[test]
fn of_several_runs_on_a_directory_one_can_be_chosen_and_a_refresh_reaches_all() {
    let node = node_with_data();
    let begin = |name| waiting_job(&node, &format!("--immutable source --job {name}"), "cat source/d00/new");
    let jobs = ["older", "newer"].map(begin);
    let stats = |choice: &str| node.shell(ALICE, "warmfs stats source --json").env("WARMFS_RUN", choice).run();
    let pid = |choice: &str| stats(choice).json()["pid"].to_string();
    assert_eq!(stats("").expect_error(0, "2 runs").json()["pid"].to_string(), pid("newer"));
    assert!(pid("older") != pid("newer") && pid(&pid("older")) == pid("older"));
    stats("other").expect_error(1, "names no run");

    node.sandbox.write("d00/new", "new");
    node.shell(ALICE, "warmfs refresh source").succeed();
    node.release("go");
    for job in jobs {
        assert_eq!(job.finish().expect_code(0).stdout, "ready\nnew");
    }
}

#[test]
fn with_no_run_commands_work_on_the_cache_that_a_run_then_uses() {
    let node = node_with_data();
    // They need no FUSE.
    let set_device_mode = |mode| fs::set_permissions(node.sandbox.path("devices/fuse"), Permissions::from_mode(mode));
    set_device_mode(0o600).unwrap();
    assert_eq!(cached_files(&node, "source"), 0);
    node.shell(ALICE, "warmfs prefetch source; warmfs refresh source").succeed();
    assert_eq!([cached_files(&node, "source"), cached_files(&node, "source --cache-dir home/other")], [110, 0]);

    set_device_mode(0o666).unwrap();
    for arguments in ["--immutable source", "source"] {
        let output = node.run(ALICE, arguments, "cat source/*/* >/dev/null; warmfs stats source --json").succeed();
        assert_eq!(stats_in(&output).tier("source", "bytes_read"), 0);
    }
    node.shell(ALICE, "warmfs evict source").succeed();
    assert_eq!(cached_files(&node, "source"), 0);
    node.expect_nothing_left();
}
