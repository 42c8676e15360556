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
    node.expect_nothing_left();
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

#[test]
fn refresh_reaches_the_runs_above_and_below_its_path_whatever_their_cache() {
    let node = node_with_data();
    let refreshes = ["source/d00/label", "source", "source --cache-dir home/own", "source --cache-dir home/other"];
    let begin = |(arguments, name)| {
        let script = format!(
            "for step in 0 1 2 3; do cat source/d00/label; await {name}$step; done; cat source/d00/label; await go"
        );
        (node.run(ALICE, arguments, &script).start(), name)
    };
    node.sandbox.write("d00/label", "first\n");
    let runs = [("--immutable source --cache-dir home/own", "outer"), ("--immutable source/d00", "inner")];
    let jobs = runs.map(begin);
    for (job, _) in &jobs {
        await_line(job, "first");
    }
    for (step, arguments) in refreshes.iter().enumerate() {
        let label = "new".repeat(step + 1);
        node.sandbox.write("d00/label", format!("{label}\n"));
        node.shell(ALICE, &format!("warmfs refresh {arguments}")).succeed();
        for (job, name) in &jobs {
            node.release(&format!("{name}{step}"));
            await_line(job, &label);
        }
    }
    node.release("go");
    for (job, _) in jobs {
        job.finish().expect_code(0);
    }
}

#[test]
fn status_and_evict_reach_a_runs_inner_directories_and_go_by_the_cache_that_is_named() {
    let node = node_with_data();
    // With no disk, only the run itself can know what it holds.
    let arguments = "--immutable source --writable source/d01 --read-ahead off --disk-size 0";
    let job = node.run(ALICE, arguments, "cat source/d00/f00000 source/d01/* >/dev/null; echo ready; await go").start();
    await_line(&job, "ready");
    wait_until("what was read is in memory", || cached_files(&node, "source") == 11);
    let status = node.shell(ALICE, "warmfs status --json source").run().json();
    let counts = [&status["files"], &status["cached_files"], &status["directories"][1]["cached_files"]];
    assert_eq!(counts, [110, 11, 10], "{status}");
    assert_eq!(cached_files(&node, "source --disk-size 0"), 11);

    let other = "WARMFS_CACHE_DIR=home/other warmfs prefetch source";
    node.shell(ALICE, other).run().expect_error(0, "name another cache");
    assert_eq!([cached_files(&node, "source"), cached_files(&node, "source --cache-dir home/other")], [11, 110]);
    node.shell(ALICE, "warmfs evict source").succeed();
    assert_eq!([cached_files(&node, "source"), cached_files(&node, "source --cache-dir home/other")], [0, 110]);
    node.release("go");
    job.finish().expect_code(0);
}

#[test]
fn flags_that_name_a_runs_own_cache_reach_the_run() {
    let node = node_with_data();
    let job = waiting_job(&node, "--immutable source --cache-dir home/own", "true");
    node.shell(ALICE, "ln -s own home/alias; warmfs prefetch source/d01 --cache-dir home/alias").succeed();
    let stats = stats_in(&node.shell(ALICE, "warmfs stats source --json").succeed());
    assert_eq!(stats.tier("source", "bytes_read"), 10 * KIB as u64);
    node.release("go");
    job.finish().expect_code(0);
}

#[test]
fn with_no_run_a_trace_fills_the_cache_for_the_directories_that_were_traced() {
    let node = node_with_data();
    node.sandbox.write("d00/deep/file", "deep");
    settle(&node.sandbox.source);
    let arguments = "--immutable source/d00 source/d01 --read-ahead off";
    let job = "cat source/d00/deep/file source/d00/f00001 source/d01/f00101 >/dev/null; warmfs stats source/d00 --json";
    node.run(ALICE, &format!("{arguments} --trace home/trace --disk-size 0"), job).succeed();
    for (path, count, left) in [("source/d00/deep", "1 file,", 2 * KIB), ("source", "2 files,", 0)] {
        node.expect_nothing_left();
        node.shell(ALICE, "warmfs cache clear").succeed();
        let summary = node.shell(ALICE, &format!("warmfs prefetch {path} --from-trace home/trace")).succeed();
        assert!(summary.starts_with(count), "{summary}");
        assert_eq!(stats_in(&node.run(ALICE, arguments, job).succeed()).tier("source", "bytes_read"), left as u64);
    }
}
