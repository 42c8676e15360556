//! `warmfs stats` in each of its forms, and who may ask.

use std::fs;
use std::process::Command;

use rustix::process::Signal;

use crate::support::{MIB, Mount, Run, Sandbox, User, WARMFS, drop_pages, seeded_bytes, settle, shell, wait_until};

/// A mount that has read three one-block files from the source, and one of them again from memory.
fn used_mount(sandbox: &Sandbox) -> Mount {
    for name in ["a", "b", "c"] {
        sandbox.write(name, seeded_bytes(1, 1024));
    }
    sandbox.write("unread", seeded_bytes(2, MIB));
    settle(&sandbox.source);
    let mount = sandbox.mount(&["--immutable"]);
    for name in ["a", "b", "c", "a"] {
        mount.read(name);
        drop_pages(&mount.join(name));
    }
    wait_until("the last read is counted", || mount.stats().count("fs:read") == 4);
    mount
}

fn stats(sandbox: &Sandbox, flags: &[&str]) -> Command {
    let mut command = sandbox.warmfs();
    command.args(["stats", "mount"]).args(flags);
    command
}

fn row<'a>(table: &'a str, name: &str) -> Vec<&'a str> {
    let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.find(|row| row.first() == Some(&name)).unwrap_or_else(|| panic!("no row {name} in\n{table}"))
}

#[test]
fn table_json_and_prometheus_give_the_same_counts() {
    let sandbox = Sandbox::new();
    let mount = used_mount(&sandbox);
    let json = mount.stats();
    assert_eq!([json.tier("source", "hits"), json.tier("source", "bytes_read")], [3, 3072]);
    assert_eq!([json.tier("memory", "hits"), json.tier("http", "misses"), json.tier("disk", "errors")], [1, 0, 0]);
    let reads = &json.0["operations"]["fs:read"];
    let times = ["min_us", "p50_us", "p95_us", "p99_us", "max_us"].map(|field| reads[field].as_f64().unwrap());
    assert!(times[0] > 0.0 && times.is_sorted() && (times[0]..=times[4]).contains(&reads["mean_us"].as_f64().unwrap()));

    assert_eq!((&json.0["version"], &json.0["restarts"]), (&env!("CARGO_PKG_VERSION").into(), &0.into()));
    assert!(fs::read_to_string(format!("/proc/{}/cmdline", json.0["pid"])).unwrap().contains("warmfs"));
    for counter in ["bytes_fetched", "bytes_used", "hinted_files", "hinted_ready", "hinted_late"] {
        assert_eq!(json.0["read_ahead"][counter], 0);
    }
    assert!(json.0["tiers"]["disk"]["bypassed"] == false && json.0["tiers"]["disk"]["last_error"].is_null());

    let brief = stats(&sandbox, &[]).succeed();
    assert_eq!(row(&brief, "source")[..3], ["source", "3.0", "KiB"]);
    assert_eq!(brief.lines().count(), 5, "a healthy mount has only its tiers to show:\n{brief}");

    let table = stats(&sandbox, &["--all"]).succeed();
    assert_eq!(row(&table, "source")[..7], ["source", "3", "0", "0", "0", "3.0", "KiB"]);
    assert_eq!(row(&table, "fs:read")[1], "4");
    assert_eq!(row(&table, "read-ahead:")[1..4], ["0", "B", "fetched,"]);

    let metrics = stats(&sandbox, &["--prometheus"]).succeed();
    assert_eq!(row(&metrics, r#"warmfs_tier_read_bytes_total{tier="source"}"#)[1], "3072");
    assert_eq!(row(&metrics, r#"warmfs_operation_duration_seconds_count{operation="fs:read"}"#)[1], "4");
    assert_eq!(row(&metrics, "warmfs_read_ahead_fetched_bytes_total")[1], "0");
    let mut family = "none";
    for line in metrics.lines().filter(|line| !line.starts_with("# HELP ")) {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["#", "TYPE", name, "counter" | "gauge" | "summary"] => family = name,
            [sample, value] => assert!(sample.starts_with(family) && value.parse::<f64>().is_ok(), "{line}"),
            _ => panic!("not Prometheus text: {line}"),
        }
    }
}

#[test]
fn watch_shows_throughput_and_ends_with_its_user_its_reader_or_its_mount() {
    let sandbox = Sandbox::new();
    let mount = used_mount(&sandbox);
    let [interrupted, outliving] = [(); 2].map(|()| stats(&sandbox, &["--watch"]).start());
    wait_until("both show a frame", || {
        [&interrupted, &outliving].iter().all(|watch| watch.stdout().contains("throughput"))
    });
    mount.read("unread");
    let is_flowing = |line: &str| line.starts_with("source ") && line.ends_with("iB/s");
    wait_until("a frame shows the read", || interrupted.stdout().lines().any(is_flowing));
    interrupted.signal(Signal::INT);
    assert!(!interrupted.finish().expect_code(130).stdout.contains('\x1b'), "a pipe is no terminal");
    let piped = shell(r#""$1" stats "$2" --watch | head -n 2"#).arg(WARMFS).arg(&mount.path).run().expect_code(0);
    assert_eq!(piped.stderr, "");
    mount.unmount();
    outliving.finish().expect_code(1);
}

#[test]
fn other_users_may_read_the_files_and_the_stats_but_not_control_the_mount() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "content");
    let mount = sandbox.mount(&["--allow-other", "--trace", "trace"]);
    let (binary, second) = (sandbox.path("warmfs"), sandbox.path("second"));
    shell(r#"cp "$1" "$2""#).arg(WARMFS).arg(&binary).succeed();
    assert_eq!(User::NOBODY.program("cat").arg(mount.join("file")).succeed(), "content");
    let as_nobody = |arguments: &[&str]| User::NOBODY.program(&binary).args(arguments).run();
    let [mountpoint, file] = [&mount.path, &second].map(|path| path.to_str().unwrap());
    for arguments in [&["trace", "stop", mountpoint][..], &["trace", "start", mountpoint, file]] {
        assert_eq!(as_nobody(arguments).expect_error(1, "owner").stdout, "");
    }
    as_nobody(&["stats", mountpoint]).expect_code(0);
    assert!(!fs::exists(second).unwrap());
    sandbox.warmfs().args(["trace", "stop", "mount"]).succeed();
}

#[test]
fn wrong_places_and_flags_are_refused() {
    let sandbox = Sandbox::new();
    stats(&sandbox, &[]).run().expect_error(1, "warmfs mount");
    let _mount = sandbox.mount(&[]);
    stats(&sandbox, &["--json"]).succeed();
    stats(&sandbox, &["--json", "--watch"]).run().expect_code(2);
}
