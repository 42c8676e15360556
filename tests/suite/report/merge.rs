//! `warmfs trace merge`, on traces in the forms that pytorch-pfn-extras and torch.profiler write.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{gzipped, metadata, pfio_text_of, read, report, save, span, text_of};
use crate::support::{Run, Sandbox, names_in, shell, wait_until};

/// The wall clock when the monotonic one read 500 s.
const WALL_NS: i64 = 1_798_203_272_000_000_123;
/// Its step begins 10.5 µs after that.
const TORCH: &str = r#"
 {
    "schemaVersion": 1, "deviceProperties": [], "displayTimeUnit": "ms",
    "baseTimeNanoseconds": 1790857026000000000,
    "traceEvents": [
  {"ph": "M", "name": "process_name", "ts": 0.000, "pid": 1, "tid": 0, "args": {"name": "python"}},
  {
    "ph": "X", "cat": "cpu_op", "name": "step", "pid": 1, "tid": 1, "ts": 7346246000010.623, "dur": 100.301
    ,
    "args": { "ts": 5, "Input type": ["a  b"] }
  },
  {"ph": "s", "id": 3, "pid": 1, "tid": 1, "ts": 7346246000011.000, "cat": "ac2g", "name": "ac2g"},
  {"ph": "X", "name": "PyTorch Profiler (0)", "pid": "Spans", "tid": "PyTorch Profiler", "ts": 7346246000011, "dur": 9}
  ],"traceName": "torch.json" }"#;

fn save_traces(sandbox: &Sandbox) {
    let clock = metadata("warmfs_clock", json!({"monotonic_ns": 500_000_000_000_i64, "wall_ns": WALL_NS}));
    save(sandbox, "ours", text_of(&[clock, read("a", "disk", 500_000_030.001, 5.0)]));
    save(sandbox, "pfio", pfio_text_of(&[span("pfio.v2.Local:read", 500_000_020.25, 50.0, json!({}))]));
    save(sandbox, "torch", gzipped(TORCH));
}

/// The merged trace, and the warnings.
fn merge(sandbox: &Sandbox, inputs: &[&str]) -> (Value, String) {
    let finished = sandbox.warmfs().args(["trace", "merge", "-o", "merged"]).args(inputs).run().expect_code(0);
    (serde_json::from_slice(&fs::read(sandbox.path("merged")).unwrap()).unwrap(), finished.stderr)
}

fn named<'a>(merged: &'a Value, name: &str) -> Vec<&'a Value> {
    merged["traceEvents"].as_array().unwrap().iter().filter(|event| event["name"] == name).collect()
}

#[test]
fn three_kinds_of_trace_meet_on_one_clock_to_the_nanosecond() {
    let sandbox = Sandbox::new();
    save_traces(&sandbox);
    let (merged, warnings) = merge(&sandbox, &["pfio", "torch", "ours"]);
    let spans = ["step", "pfio.v2.Local:read", "fs:read", "PyTorch Profiler (0)"].map(|name| named(&merged, name)[0]);
    assert_eq!(spans.map(|span| &span["ts"]), [0.0, 9.75, 19.501, 0.377]);
    assert_eq!(merged["baseTimeNanoseconds"], WALL_NS + 10_500);
    assert_eq!((&spans[0]["dur"], &spans[0]["args"]), (&json!(100.301), &json!({"ts": 5, "Input type": ["a  b"]})));
    let processes: HashSet<_> = spans.iter().map(|span| span["pid"].as_u64().unwrap()).collect();
    assert_eq!((processes.len(), named(&merged, "process_name").len()), (4, 4));
    assert_eq!(warnings, "");
    assert_eq!(fs::metadata(sandbox.path("merged")).unwrap().mode() & 0o777, 0o600);
}

#[test]
fn merged_trace_can_be_gzipped_reported_on_and_merged_again() {
    let sandbox = Sandbox::new();
    save_traces(&sandbox);
    sandbox.warmfs().args(["trace", "merge", "ours", "torch", "-o", "two.json.gz"]).succeed();
    shell(r#"gzip --test "$1""#).arg(sandbox.path("two.json.gz")).succeed();
    assert_eq!(report(&sandbox.path("two.json.gz"))["tiers"]["disk"]["bytes_read"], 1000);
    let (merged, _) = merge(&sandbox, &["two.json.gz", "pfio"]);
    assert_eq!(
        ["step", "pfio.v2.Local:read", "fs:read"].map(|name| &named(&merged, name)[0]["ts"]),
        [0.0, 9.75, 19.501]
    );
}

#[test]
fn older_torch_trace_without_a_base_is_taken_for_wall_clock_time() {
    let sandbox = Sandbox::new();
    save_traces(&sandbox);
    save(&sandbox, "old", r#"{"traceEvents":[{"ph":"X","name":"step","ts":1798203272000020.124,"dur":50}]}"#);
    assert_eq!(named(&merge(&sandbox, &["ours", "old"]).0, "fs:read")[0]["ts"], 10.0);
}

#[test]
fn arrows_of_two_ranks_do_not_join() {
    let sandbox = Sandbox::new();
    save_traces(&sandbox);
    let (merged, _) = merge(&sandbox, &["torch", "torch"]);
    assert_ne!(named(&merged, "ac2g")[0]["id"], named(&merged, "ac2g")[1]["id"]);
}

#[test]
fn doubtful_inputs_each_get_a_warning() {
    let sandbox = Sandbox::new();
    save_traces(&sandbox);
    assert!(merge(&sandbox, &["pfio", "torch"]).1.contains("no warmfs trace links the clock of pfio"));
    save(&sandbox, "cut", &TORCH[..TORCH.find("ac2g").unwrap()]);
    save(&sandbox, "later", text_of(&[span("step", 9e9, 1.0, json!({}))]));
    let (merged, warnings) = merge(&sandbox, &["ours", "cut", "later"]);
    assert!(warnings.contains("cut is cut off") && warnings.contains("later overlaps no other"), "{warnings}");
    assert_eq!(named(&merged, "step").len(), 2);
}

#[test]
fn failure_leaves_inputs_and_an_earlier_result_as_they_were() {
    let sandbox = Sandbox::new();
    save_traces(&sandbox);
    let small = sandbox.tmpfs("small", "size=16k");
    sandbox.warmfs().args(["trace", "merge", "ours", "-o", "small/merged"]).succeed();
    let earlier = fs::read(small.join("merged")).unwrap();
    save(&sandbox, "broken", "[{\"ph\":\"X\"},?");
    save(&sandbox, "large", text_of(&vec![read("a", "disk", 0.0, 1.0); 1000]));
    fs::hard_link(sandbox.path("ours"), sandbox.path("twin")).unwrap();
    for (input, output, cause) in [
        ("broken", "small/merged", "the trace broken: line 1, column 13"),
        ("large", "small/merged", "cannot write small/merged: No space left"),
        ("/dev/zero", "small/merged", "not a regular file"),
        ("pfio", "twin", "it is an input"),
        ("pfio", "absent/merged", "cannot write absent/merged: No such file"),
        ("pfio", "small", "Is a directory"),
    ] {
        sandbox.warmfs().args(["trace", "merge", "ours", input, "-o", output]).run().expect_error(1, cause);
    }
    assert_eq!(names_in(&small), ["merged"]);
    assert_eq!(fs::read(small.join("merged")).unwrap(), earlier);
    assert_eq!(report(&sandbox.path("twin"))["operations"]["fs:read"]["count"], 1);
}

#[test]
fn interruption_leaves_no_half_file() {
    let sandbox = Sandbox::new();
    let results = sandbox.directory("results");
    shell(r#"mkfifo "$1""#).arg(sandbox.path("silent")).succeed();
    let reporting = sandbox.warmfs().args(["report", "silent", "--html", "results/page"]).start();
    wait_until("the output is begun", || !names_in(&results).is_empty());
    reporting.signal(Signal::INT);
    reporting.finish().expect_code(130);
    assert!(names_in(&results).is_empty());
}

#[test]
fn output_that_is_a_pipe_is_written_and_not_replaced() {
    let sandbox = Sandbox::new();
    save_traces(&sandbox);
    let merged = sandbox.warmfs().args(["trace", "merge", "ours", "-o", "/proc/self/fd/1"]).run().json();
    assert_eq!(named(&merged, "fs:read").len(), 1);
}
