//! The built-in loader.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::Signal;
use serde_json::json;

use super::{assert_close, column, number, partial_report};
use crate::support::{Call, Dataset, Fault, KIB, MIB, Run, Sandbox, SlowOptions, settle, wait_until, warmfs};

fn bench(directory: &Path, flags: &str) -> Command {
    let mut command = warmfs();
    command.arg("bench").arg(directory).args(flags.split_whitespace());
    command
}

#[test]
fn every_file_is_read_once_an_epoch_and_the_last_small_batch_is_a_step() {
    let sandbox = Sandbox::new();
    let bytes = Dataset::create(&sandbox.source, 1, 104, 0..=4 * KIB).bytes() + 3 * MIB as u64;
    sandbox.write("large", vec![7; 3 * MIB]);
    let slow = sandbox.slow_source(SlowOptions::default());

    let report = bench(slow.path(), "--epochs 2 --batch-size 10 --sampling-frequency 5 --json").run().json();
    assert_eq!((slow.count(Call::Open), slow.count_under(Call::Open, "large")), (210, 2));
    assert_eq!(column(&report["epochs"], "steps"), json!([11, 11]));
    assert_eq!(column(&report["epochs"], "bytes"), json!([bytes, bytes]));
    assert_eq!(column(&report["epochs"][1]["samples"], "epoch_step"), json!([1, 5, 10]));
    assert_eq!(column(&report["epochs"][1]["samples"], "global_step"), json!([12, 16, 21]));
    assert_eq!((&report["is_partial"], &report["step_latency"]["count"]), (&json!(false), &json!(22)));
    let seconds = number(&report["total_time_s"]);
    assert_close(&report["steps_per_s"], 22.0 / seconds);
    assert_close(&report["samples_per_s"], 210.0 / seconds);
    assert_close(&report["megabytes_per_s"], 2.0 * bytes as f64 / 1e6 / seconds);
    assert!(report["epochs"][0].get("tiers").is_none());
}

#[test]
fn the_seed_decides_the_order_and_each_epoch_has_its_own() {
    let sandbox = Sandbox::new();
    // With sizes that are powers of two, the bytes read tell which files were.
    for bit in 0..16 {
        sandbox.write(format!("{bit}"), vec![0; 1 << bit]);
    }
    let first_batches = |seed: u64| {
        let flags = format!("--seed {seed} --epochs 2 --batch-size 4 --steps-per-epoch 2 --json");
        column(&bench(&sandbox.source, &flags).run().json()["epochs"], "bytes")
    };
    let batches = first_batches(1);
    assert_eq!(batches[0].as_u64().unwrap().count_ones(), 8);
    assert_ne!(batches[0], batches[1]);
    assert_eq!(batches, first_batches(1));
    assert_ne!(batches, first_batches(2));
}

#[test]
fn workers_read_at_once_and_ctrl_c_reports_even_when_they_hang() {
    let sandbox = Sandbox::new();
    Dataset::create(&sandbox.source, 1, 20, 1..=10);
    let slow = sandbox.slow_source(SlowOptions::default());
    slow.inject(Call::Open, "", Fault::Hang);

    let process = bench(slow.path(), "--workers 5 --json").start();
    wait_until("five workers hang", || slow.hung_calls() == 5);
    process.signal(Signal::INT);
    wait_until("the report is printed", || process.stdout().ends_with("\n}\n"));
    assert_eq!(slow.hung_calls(), 5);
    slow.heal();
    assert_eq!(column(&partial_report(process.finish(), 130)["epochs"], "steps"), json!([0]));
}

#[test]
fn a_read_error_names_the_file_and_keeps_the_figures() {
    let sandbox = Sandbox::new();
    Dataset::create(&sandbox.source, 1, 20, 1..=10);
    let slow = sandbox.slow_source(SlowOptions::default());
    slow.inject(Call::Read, "d00/f00007", Fault::Errno(libc::EIO));

    let finished = bench(slow.path(), "--workers 1 --batch-size 1 --json").run();
    let finished = finished.expect_error(1, "d00/f00007: Input/output error");
    let message = finished.stderr.clone();
    let steps = number(&partial_report(finished, 1)["total_steps"]);
    assert!(message.contains(&format!("epoch 1, step {}:", steps + 1.0)), "{message}");
}

#[test]
fn links_and_odd_names_are_read_while_pipes_loops_and_dangling_links_are_not() {
    let sandbox = Sandbox::new();
    sandbox.write(OsStr::from_bytes(b"new\nline \xff"), "1");
    fs::write(sandbox.directory("elsewhere").join("blob"), "22").unwrap();
    for (target, name) in [("../elsewhere/blob", "file"), ("../elsewhere", "tree"), (".", "loop"), ("no", "dangling")] {
        symlink(target, sandbox.source.join(name)).unwrap();
    }
    mkfifoat(CWD, sandbox.source.join("pipe"), Mode::RUSR).unwrap();

    let report = bench(&sandbox.source, "--json").run().expect_error(0, "paths left out: 2").json();
    assert_eq!((&report["files"], &report["bytes"]), (&json!(3), &json!(5)));
}

#[test]
fn a_baseline_gets_the_same_run_and_a_ratio() {
    let sandbox = Sandbox::new();
    Dataset::create(&sandbox.source, 1, 10, 1..=KIB);
    let slow = sandbox.slow_source(SlowOptions::delay_ms(1));
    let flags = format!("--epochs 2 --batch-size 3 --steps-per-epoch 2 --baseline {}", slow.path().display());

    let report = bench(&sandbox.source, &flags).arg("--json").run().json();
    let baseline = &report["baseline"];
    assert_eq!(slow.count(Call::Open), 12);
    assert_eq!(column(&report["epochs"], "bytes"), column(&baseline["epochs"], "bytes"));
    let ratio = |ours: &serde_json::Value, theirs: &serde_json::Value| {
        number(&ours["files_per_s"]) / number(&theirs["files_per_s"])
    };
    assert_close(&baseline["ratio"], ratio(&report, baseline));
    assert_close(&baseline["epoch_ratios"][1], ratio(&report["epochs"][1], &baseline["epochs"][1]));

    let text = bench(&sandbox.source, &flags).succeed();
    for part in ["12 files", "MB/s", "p99", "sample points", "local steps/s", "baseline files/s"] {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

#[test]
fn on_a_mount_each_epoch_has_its_own_hits_by_tier() {
    let sandbox = Sandbox::new();
    let bytes = Dataset::create(&sandbox.source, 1, 20, 1..=4 * KIB).bytes();
    settle(&sandbox.source);
    let bytes_from = |tier: &str, report: &serde_json::Value| {
        column(&column(&column(&report["epochs"], "tiers"), tier), "bytes_read")
    };

    let mount = sandbox.mount(&["--immutable"]);
    let report = bench(&mount.join("d00"), "--epochs 2 --json").run().json();
    assert_eq!(bytes_from("source", &report), json!([bytes, 0]));
    assert_eq!(report["epochs"][0]["tiers"]["source"]["hits"], 20);
    assert!(bench(&mount.path, "").succeed().contains("page cache"));
    mount.unmount();

    let mount = sandbox.mount(&["--immutable"]);
    let report = bench(&mount.path, "--json").run().json();
    assert_eq!((bytes_from("disk", &report), bytes_from("source", &report)), (json!([bytes]), json!([0])));
}

#[test]
fn io_read_chars_counts_the_bytes_since_the_last_sample() {
    let sandbox = Sandbox::new();
    Dataset::create(&sandbox.source, 1, 6, MIB..=MIB);
    let flags = "--workers 1 --batch-size 1 --sampling-frequency 3 --profile io_read_chars --json";
    let report = bench(&sandbox.source, flags).run().expect_error(0, "profilers cost time").json();
    let read = column(&column(&report["epochs"][0]["samples"], "profile"), "io_read_chars");
    let mebibytes: Vec<_> = read.as_array().unwrap().iter().map(|bytes| bytes.as_u64().unwrap() >> 20).collect();
    assert_eq!(mebibytes, [1, 2, 3]);
}

#[test]
fn bad_input_gets_one_clear_error_and_no_report() {
    let sandbox = Sandbox::new();
    let file = sandbox.write("file", "data");
    for (directory, flags, code, cause) in [
        (&sandbox.source, "--epochs 0", 2, "1 or more"),
        (&sandbox.source, "--steps-per-epoch -1", 2, "1 or more"),
        (&sandbox.source, "--batch-size 0", 2, "1 or more"),
        (&sandbox.source, "--workers 100000", 2, "from 1 to 4096"),
        (&sandbox.source, "--sampling-frequency -5", 2, "0 or more"),
        (&sandbox.source, "--profile memory_pss,cpu", 2, "memory_uss, memory_pss, memory_swap, io_read_chars"),
        (&sandbox.source, "--profile my:own", 2, "needs a --python loader"),
        (&sandbox.source, "--python my:loader", 2, "cannot be used with"),
        (&sandbox.source, "--baseline /dev/null/missing", 1, "cannot open the directory /dev/null/missing"),
        (&sandbox.cache, "", 1, "holds no files"),
        (&file, "", 1, "Not a directory"),
    ] {
        assert_eq!(bench(directory, flags).run().expect_error(code, cause).stdout, "", "{flags}");
    }
}
