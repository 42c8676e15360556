//! What a job gains: the caches, the control commands, nesting, and the closing lines.

use super::*;

const READ_ALL: &str = "cat source/*/* | sha256sum";
const STATS: &str = "warmfs stats source --json";

/// Gives the node, its bytes, and what `READ_ALL` prints.
fn node_with_data() -> (Node, u64, String) {
    let node = Node::new();
    let data = Dataset::create(&node.sandbox.source, 1, 32, 64 * KIB..=64 * KIB);
    settle(&node.sandbox.source);
    let sum = node.shell(ROOT, READ_ALL).succeed();
    (node, data.bytes(), sum)
}

#[test]
fn second_run_reads_nothing_from_the_source_and_says_so() {
    let (node, _, sum) = node_with_data();
    let slow = node.sandbox.slow_source(SlowOptions::delay_ms(1));
    let run = |flags: &str| {
        slow.reset_counts();
        let finished = node.run(ALICE, &format!("slow {flags}"), &READ_ALL.replace("source", "slow")).run();
        node.expect_nothing_left();
        assert_eq!(finished.stdout, sum, "{}", finished.stderr);
        finished.expect_code(0).stderr
    };
    let cold = run("--immutable");
    assert!(cold.contains("2.0 MiB") && slow.bytes_read() > 0, "{cold}");
    let warm = run("--immutable");
    assert!(warm.contains("2.0 MiB") && warm.contains("waited"), "{warm}");
    assert!(warm.lines().count() <= 3 && slow.bytes_read() == 0, "{warm}");
    assert_eq!(run("--immutable --quiet"), "");
}

#[test]
fn jobs_run_at_once_outlive_each_other_and_share_the_disk() {
    let (node, bytes, sum) = node_with_data();
    let script = |index| format!("echo ready; await go-{index}; {READ_ALL}; {STATS}");
    let jobs: Vec<_> = (0..4).map(|index| node.run(ALICE, "source --immutable", &script(index)).start()).collect();
    jobs.iter().for_each(|job| await_line(job, "ready"));
    for (index, job) in jobs.into_iter().enumerate() {
        node.release(&format!("go-{index}"));
        let output = job.finish().expect_code(0).stdout;
        assert!(output.contains(&sum));
        assert_eq!(stats_in(&output).tier("source", "bytes_read"), if index == 0 { bytes } else { 0 });
    }
    node.expect_nothing_left();
}

#[test]
fn pending_puts_are_sent_before_run_returns() {
    let (node, bytes, sum) = node_with_data();
    let server = Serve::start(&node.sandbox.cache, &[]);
    let arguments =
        format!("source --immutable --disk-size 0 --remote-timeout 30s --remote-plain --remote {}", server.url());
    node.run(ALICE, &arguments, READ_ALL).succeed();
    assert_eq!(node.processes(), []);
    let output = node.run(ROOT, &arguments, &format!("{READ_ALL}; stat -c %u source/d00/f00000; {STATS}")).succeed();
    // Alice's listings hold the real owners, not those that she was shown.
    assert!(output.starts_with(&format!("{sum}0\n")), "{output}");
    assert_eq!(stats_in(&output).tier("source", "bytes_read"), 0);
    assert!(stats_in(&output).tier("http", "bytes_read") >= bytes);
}

#[test]
fn control_commands_work_inside() {
    let (node, bytes, _) = node_with_data();
    for user in [ALICE, ROOT] {
        let script = format!(
            "warmfs prefetch source/d00; warmfs refresh source; warmfs list | grep $TOP/source
            warmfs trace start source home/trace-$UID; {READ_ALL}; warmfs trace stop source
            warmfs upgrade source"
        );
        node.run(user, "source --immutable", &script).succeed();
        let trace = Trace::read(&node.sandbox.path(format!("home/trace-{}", user.uid)));
        assert!(trace.named("fs:read").len() >= 32 && trace.named("source:read").is_empty());
        let output = node.run(user, "source --immutable", &format!("{READ_ALL}; {STATS}")).succeed();
        assert!(stats_in(&output).tier("disk", "bytes_read") >= bytes);
        node.expect_nothing_left();
    }
}

#[test]
fn runs_nest_in_either_order_and_keep_their_caches() {
    let (node, _, sum) = node_with_data();
    node.shell(ROOT, "chgrp 4100 mount; chmod 770 mount").succeed();
    let script = format!("{READ_ALL}; touch source/new || echo $UID >>mount/log; warmfs stats mount; {STATS}");
    for user in [ALICE, ROOT] {
        for arguments in ["--immutable source -- warmfs run mount", "mount -- warmfs run --immutable source"] {
            let [_, warm] = [(); 2].map(|()| node.run(user, arguments, &script).succeed());
            assert!(warm.starts_with(&sum));
            assert_eq!(stats_in(&warm).tier("source", "bytes_read"), 0);
            node.expect_nothing_left();
        }
    }
    assert_eq!(node.read("mount/log"), "4001\n".repeat(4) + &"0\n".repeat(4));
}

#[test]
fn immutable_directory_nests_inside_a_live_one() {
    let node = Node::new();
    node.sandbox.write("data/file", "text");
    node.shell(ROOT, "chown -R 4001 source").succeed();
    let script = "cp source/data/file source/copy; touch source/data/new";
    node.run(ALICE, "source -- warmfs run --immutable source/data", script).run().expect_error(1, "Read-only");
    assert_eq!(node.read("source/copy"), "text");
    node.expect_nothing_left();
}

#[test]
fn several_directories_each_get_a_mount_and_share_one_summary() {
    let node = Node::new();
    node.sandbox.write("inner/file", "text");
    let script = "ln -s $TOP/source/inner/file home/link; cat home/link; warmfs list | grep -c $TOP/";
    node.shell(ROOT, "ln -s mount alias").succeed();
    let finished = node.run(ALICE, "source/inner alias source source/", script).run().expect_code(0);
    assert_eq!(finished.stdout, "text3\n");
    assert_eq!(finished.stderr.matches("waited").count(), 1, "{}", finished.stderr);
}
