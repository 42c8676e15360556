//! Several directories in one run.

use super::*;

#[test]
fn writable_directory_inside_an_immutable_one_outlasts_a_refresh_a_crash_and_an_upgrade() {
    let script = r#"save() { echo $1 >>source/runs/out/log; ! touch source/new source/runs/out/data/new 2>/dev/null; }
        save start; warmfs refresh source; save refreshed
        kill -KILL "$(warmfs stats source --json | sed -n 's/.*"pid": \(.*\),/\1/p')"; save restarted
        warmfs upgrade source; save upgraded
        cat source/file source/runs/out/{data/file,log}"#;
    for (user, environment) in [(ALICE, None), (BOB, Some(("WARMFS_NO_RESEND", "1"))), (ROOT, None)] {
        let node = Node::new();
        node.sandbox.write("file", "outer\n");
        node.sandbox.write("runs/out/data/file", "inner\n");
        node.shell(ROOT, &format!("chown -R {} source", user.uid)).succeed();
        let arguments = "--immutable source/runs/out/data source --writable source/runs/out";
        let output = node.run(user, arguments, script).envs(environment).succeed();
        assert_eq!(output, "outer\ninner\nstart\nrefreshed\nrestarted\nupgraded\n");
        assert_eq!(names_in(&node.sandbox.source.join("runs/out/data")), ["file"]);
        node.expect_nothing_left();
    }
}

#[test]
fn directories_share_one_worker_one_memory_budget_and_one_trace() {
    let node = Node::new();
    for name in ["data/one", "env/two", "out/three"] {
        node.sandbox.write(name, seeded_bytes(1, 4 * MIB));
    }
    settle(&node.sandbox.source);
    let arguments = "--immutable source/data source/env --writable source/out --memory-size 6M --trace home/trace";
    let script = "cat source/*/* >/dev/null; warmfs list --json >home/list; warmfs stats source/env --json";
    let stats = stats_in(&node.run(ALICE, arguments, script).succeed());
    node.expect_nothing_left();
    assert_eq!(stats.tier("source", "bytes_read"), 12 * MIB as u64);
    assert!(stats.tier("memory", "used_bytes") <= 6 * MIB as u64);
    assert_eq!(node.read("home/list").matches(&format!("\"pid\": {},", stats.0["pid"])).count(), 3);
    let trace = node.read("home/trace");
    assert!(["one", "two", "three"].iter().all(|name| trace.contains(&format!("{name}\""))));
    let prefetched = node.shell(ALICE, "warmfs prefetch source/env --from-trace home/trace").succeed();
    assert!(prefetched.starts_with("1 file,"), "{prefetched}");
}

#[test]
fn trace_replaces_no_file_of_the_users() {
    let node = Node::new();
    node.shell(ALICE, "echo results >home/results.json").succeed();
    for command in ["true", "no-such-program"] {
        let mut run = node.shell(ALICE, &format!("warmfs run source --trace home/results.json -- {command}"));
        run.run().expect_error(1, "cannot write the trace");
        assert_eq!(node.read("home/results.json"), "results\n");
    }
    for _ in 0..2 {
        node.run(ALICE, "source --trace home/trace", "true").succeed();
    }
}

#[test]
fn short_help_has_the_few_flags_that_a_job_needs_and_the_long_one_begins_with_them() {
    let [short, long] = ["-h", "--help"].map(|flag| warmfs().args(["run", flag]).succeed());
    let flags = |help: &str| -> Vec<String> {
        let lines = help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"));
        lines.filter_map(|line| line.split(' ').find(|word| word.starts_with("--")).map(String::from)).collect()
    };
    let (short, long) = (flags(&short), flags(&long));
    assert!(short.starts_with(&["--immutable".into(), "--writable".into()]) && short.len() < 10, "{short:?}");
    assert!(long.starts_with(&short) && long.contains(&"--eviction".into()), "{long:?}");
}

#[test]
fn cache_inside_a_directory_never_holds_its_own_files() {
    let node = Node::new();
    node.sandbox.write("data", seeded_bytes(1, 4 * MIB));
    node.shell(ROOT, "chown 4001 source; ln -s source alias").succeed();
    let read_all = "find source -type f -size +1M -exec cat {} + | wc -c";
    for (mode, expected) in [("", None), ("", Some(8 * MIB)), ("--immutable", Some(8 * MIB))] {
        settle(&node.sandbox.source);
        let read = node.run(ALICE, &format!("source {mode} --cache-dir alias/cache"), read_all).succeed();
        node.expect_nothing_left();
        assert!(expected.is_none_or(|bytes| read.trim().parse::<usize>().unwrap() >= bytes), "{read}");
        let stored = allocated_bytes(&node.sandbox.source.join("cache")) as usize;
        assert!((4 * MIB..6 * MIB).contains(&stored), "{stored}");
    }
}
