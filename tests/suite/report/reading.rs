//! What a report says about a trace whose contents are known, and about damaged ones.

use rand::prelude::*;
use serde_json::{Value, json};

use super::{gzipped, metadata, number, read, report, save, span, text_of};
use crate::support::{Run, Sandbox, WARMFS, shell};

#[test]
fn percentiles_match_a_sorted_list_within_one_percent() {
    let (sandbox, mut random) = (Sandbox::new(), StdRng::seed_from_u64(1));
    let mut durations: Vec<f64> =
        (0..10_000).map(|_| 10f64.powf(random.random_range(2.0..10.0)).round() / 1e3).collect();
    let events: Vec<_> = durations.iter().map(|&dur| span("source:read", 0.0, dur, json!({}))).collect();
    let found = &report(&save(&sandbox, "trace", text_of(&events)))["operations"]["source:read"];
    durations.sort_by(f64::total_cmp);
    let mean = durations.iter().sum::<f64>() / 1e4;
    let ranks = [("min_us", 0), ("p50_us", 4999), ("p95_us", 9499), ("p99_us", 9899), ("max_us", 9999)];
    for (field, expected) in ranks.map(|(field, rank)| (field, durations[rank])).into_iter().chain([("mean_us", mean)])
    {
        assert!((number(&found[field]) / expected - 1.0).abs() < 0.01, "{field}: {found} against {expected}");
    }
    assert_eq!(found["count"], 10_000);
}

#[test]
fn tiers_files_callers_and_losses_are_totalled() {
    let sandbox = Sandbox::new();
    let events = [
        read("a", "source", 0.0, 300.0),
        read("b", "http", 300.0, 350.0),
        read("a", "source", 700.0, 100.0),
        span("fs:open", 800.0, 500.0, json!({"path": "\u{fffd}", "path_hex": "ff", "pid": 8, "errno": libc::EIO})),
        span("fs:lookup", 1300.0, 1.0, json!({"path": "absent", "pid": 8, "errno": libc::ENOENT})),
        metadata("warmfs_dropped", json!({"dropped_events": 2})),
        metadata("warmfs_dropped", json!({"dropped_events": 5})),
    ];
    let found = report(&save(&sandbox, "trace", text_of(&events)));
    assert_eq!(found["tiers"]["source"], json!({"hits": 2, "bytes_read": 2000, "wait_us": 400.0}));
    assert_eq!(found["slowest_files"][0]["path_hex"], "ff");
    let second = json!({"path": "a", "requests": 2, "bytes_read": 2000, "wait_us": 400.0, "max_us": 300.0});
    assert_eq!(found["slowest_files"][1], second);
    assert_eq!([&found["busiest_callers"][0]["pid"], &found["busiest_callers"][1]["pid"]], [7, 8]);
    assert_eq!([&found["dropped_events"], &found["failed_requests"], &found["working_set"]["files"]], [5, 1, 2]);
    assert!(found["warnings"][0].as_str().unwrap().contains("5 dropped events"));
}

#[test]
fn gzip_pipes_and_rewritten_numbers_read_like_the_plain_file() {
    let sandbox = Sandbox::new();
    let text = text_of(&[read("a", "disk", 1.0, 2.0), read("b", "disk", 4.0, 3.0)]);
    let expected = report(&save(&sandbox, "trace", &text));
    for content in [gzipped(&text), text.replace("1000", "1000.0").into(), text.replace("1000", "\"1000\"").into()] {
        assert_eq!(report(&save(&sandbox, "trace", content)), expected);
    }
    let piped =
        shell(r#"gzip < "$2" | "$1" report --json /dev/stdin"#).arg(WARMFS).arg(sandbox.path("trace")).run().json();
    assert_eq!(piped["tiers"], expected["tiers"]);
}

#[test]
fn every_number_may_be_written_as_a_float_or_a_string_and_any_other_is_warned_of() {
    fn rewritten(value: &Value, rewrite: fn(u64) -> Value) -> Value {
        match value {
            Value::Array(items) => items.iter().map(|item| rewritten(item, rewrite)).collect(),
            Value::Object(members) => members.iter().map(|(key, item)| (key, rewritten(item, rewrite))).collect(),
            _ => value.as_u64().map_or(value.clone(), rewrite),
        }
    }
    let sandbox = Sandbox::new();
    let settings = json!({
        "source": "/data", "immutable": true, "disk_size": 40_960, "eviction": "lru", "remote": false, "read_ahead": "auto",
    });
    let totals = json!({"fetched": 9 << 20, "used": 12});
    let mut events = vec![
        metadata("warmfs_settings", settings),
        metadata("warmfs_dropped", json!({"dropped_events": 1})),
        metadata("warmfs_checkpoint", json!({"recorded_ns": 900_000_000})),
        json!({"name": "read-ahead bytes", "ph": "C", "ts": 1, "pid": 1, "tid": 0, "args": totals}),
        span("source:read", 0.0, 390e3, json!({"offset": 0, "size": 1000})),
    ];
    events.extend((0..40).map(|index| read(&format!("f{}", index % 20), "source", f64::from(index) * 1e4, 1e4)));
    let events = Value::from(events);
    let report_of = |events: Value| report(&save(&sandbox, "trace", events.to_string()));
    let expected = report_of(events.clone());
    assert!(["--disk-size", "--read-ahead"].iter().all(|flag| expected["advice"].to_string().contains(flag)));
    assert_eq!(report_of(rewritten(&events, |number| json!(number as f64))), expected);
    assert_eq!(report_of(rewritten(&events, |number| json!(number.to_string()))), expected);
    let fractions = report_of(rewritten(&events, |number| json!(number as f64 + 0.5)));
    assert!(fractions["warnings"].to_string().contains("4 settings or counters"), "{fractions:#}");
}

#[test]
fn spans_given_as_begin_and_end_are_paired_on_their_own_thread() {
    let sandbox = Sandbox::new();
    let edge = |ph, name, tid, ts| json!({"ph": ph, "name": name, "pid": 1, "tid": tid, "ts": ts});
    let events = [
        edge("B", "outer", 1, 0),
        edge("B", "other", 2, 1),
        edge("B", "inner", 1, 2),
        edge("E", "", 1, 5),
        edge("E", "", 1, 9),
    ];
    let found = &report(&save(&sandbox, "trace", text_of(&events)))["operations"];
    assert_eq!([&found["inner"]["max_us"], &found["outer"]["max_us"]], [3.0, 9.0]);
    assert!(found["other"].is_null());
}

#[test]
fn endless_span_names_share_a_row_and_do_not_crowd_out_ours() {
    let sandbox = Sandbox::new();
    let mut events: Vec<_> = (0..1500).map(|step| span(&format!("step {step}"), 0.0, 1.0, json!({}))).collect();
    events.push(read("a", "disk", 0.0, 1.0));
    let found = &report(&save(&sandbox, "trace", text_of(&events)))["operations"];
    assert_eq!([&found["(other)"]["count"], &found["fs:read"]["count"]], [500, 1]);
}

#[test]
fn cut_off_trace_gives_what_it_has_with_a_warning() {
    let sandbox = Sandbox::new();
    let text = text_of(&Vec::from_iter((0..5000).map(|index| read(&format!("f{index}"), "disk", 0.0, 1.0))));
    for content in [text.as_bytes(), &gzipped(&text)] {
        save(&sandbox, "trace", &content[..content.len() / 2 + 9]);
        let found =
            sandbox.warmfs().args(["report", "trace", "--json"]).run().expect_error(0, "trace is cut off").json();
        assert!((2000.0..3000.0).contains(&number(&found["operations"]["fs:read"]["count"])), "{found}");
    }
}

#[test]
fn spans_that_cannot_be_counted_are_not_passed_over_in_silence() {
    let sandbox = Sandbox::new();
    let events = [
        read("a", "tape", 0.0, 1.0),
        read("a", "disk", 0.0, -1.0),
        span("fs:read", 0.0, 1.0, json!({"size": "much"})),
        json!({"name": "fs:read", "ph": "X"}),
    ];
    save(&sandbox, "trace", text_of(&events));
    sandbox.warmfs().args(["report", "trace"]).run().expect_error(0, "has 4 spans without a usable");
}

#[test]
fn what_is_no_trace_is_an_error_with_the_position() {
    let sandbox = Sandbox::new();
    save(&sandbox, "broken", "[\n{\"ph\":\"X\"},\n{\"ph\":nope}]");
    save(&sandbox, "empty", "");
    for (name, cause) in [
        ("broken", "the trace broken: line 3, column 8"),
        ("empty", "it is empty"),
        ("missing", "No such file"),
        ("source", "Is a directory"),
        ("/dev/zero", "line 1, column 1"),
    ] {
        let failed = sandbox.warmfs().args(["report", name, "--html", "page"]).run().expect_error(1, cause);
        assert!(failed.stdout.is_empty() && !sandbox.path("page").exists());
    }
}

#[test]
fn extreme_numbers_and_an_empty_trace_still_give_every_output() {
    let sandbox = Sandbox::new();
    let sized = |offset: i64, size: i64, file_size: i64| {
        let args = json!({"path": "a", "offset": offset, "size": size, "file_size": file_size, "tier": "disk"});
        [span("fs:read", 4e15, 4e15, args.clone()), span("fs:open", -4e15, 0.0, args)]
    };
    let extremes = [sized(i64::MAX, i64::MAX, i64::MAX), sized(1 << 42, 1, 0), sized(0, 0, 0), sized(0, i64::MAX, 1)];
    save(&sandbox, "extreme", text_of(&extremes.concat()));
    save(&sandbox, "empty", "[]");
    for (trace, baseline) in [("extreme", "empty"), ("empty", "extreme")] {
        sandbox
            .warmfs()
            .args(["report", trace, "--baseline", baseline, "--html", "page", "--disk-size", "0,1"])
            .succeed();
        let page = std::fs::read_to_string(sandbox.path("page")).unwrap();
        assert!(page.contains("<td>fs:read</td>") && !page.contains("NaN"));
    }
    assert_eq!(report(&sandbox.path("empty"))["bottleneck"], "none");
}

#[test]
fn baseline_stands_beside_the_trace_with_the_change_in_percent() {
    let sandbox = Sandbox::new();
    save(&sandbox, "before", text_of(&[read("a", "source", 0.0, 400.0), span("source:read", 0.0, 1.0, json!({}))]));
    save(&sandbox, "after", text_of(&[read("a", "disk", 0.0, 100.0)]));
    let arguments = ["report", "after", "--baseline", "before"];
    let found = sandbox.warmfs().args(arguments).arg("--json").run().json();
    assert_eq!(found["baseline"]["operations"]["fs:read"]["p50_us"], 400.0);
    assert_eq!(found["change_percent"]["operations"]["fs:read"]["p50_us"], -75.0);
    assert!(found["change_percent"]["tiers"]["disk"]["hits"].is_null());
    let words = sandbox.warmfs().args(arguments).succeed().split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        words.contains("fs:read 1 1 +0.0% 400.0µs 100.0µs -75.0%") && words.contains("source:read 1 - -"),
        "{words}"
    );
}
