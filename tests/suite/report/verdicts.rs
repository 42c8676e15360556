//! The verdict on shapes of trace that are hard to provoke from a real mount.

use serde_json::{Value, json};

use super::{metadata, pfio_text_of, read, report, save, span, text_of};
use crate::support::{Run, Sandbox};

fn call(name: &str, dur: f64) -> Value {
    span(name, 0.0, dur, json!({}))
}

#[track_caller]
fn assert_bottleneck(expected: &str, text: String) -> Value {
    let sandbox = Sandbox::new();
    let found = report(&save(&sandbox, "trace", text));
    assert_eq!(found["bottleneck"], expected, "{found:#}");
    found
}

#[test]
fn herd_behind_one_slow_fetch_blames_the_source_and_not_the_lock() {
    let mut events = vec![call("source:read", 9000.0)];
    events.extend((0..64).flat_map(|_| [read("a", "source", 0.0, 9100.0), call("fetch:lock", 9000.0)]));
    assert_bottleneck("source", text_of(&events));
}

#[test]
fn server_that_is_slow_to_miss_is_blamed_though_the_source_gave_the_bytes() {
    let events = [read("a", "source", 0.0, 9000.0), call("cache.http:get", 8000.0), call("source:read", 900.0)];
    assert_bottleneck("http", text_of(&events));
}

#[test]
fn background_work_is_not_blamed_for_reads_that_did_not_wait_for_it() {
    let background = ["source:read", "cache.http:put", "cache.disk:put:lock"].map(|name| call(name, 9000.0));
    let from_disk = [read("a", "disk", 0.0, 5000.0), call("cache.disk:get", 4900.0)];
    assert_bottleneck("disk", text_of(&[&background[..], &from_disk].concat()));
    assert_bottleneck("none", text_of(&[&background[..], &[read("a", "memory", 0.0, 900.0)]].concat()));
}

#[test]
fn lesser_contention_is_mentioned_beside_the_bottleneck() {
    let events = [
        call("fs:lookup", 850e3),
        call("source:stat", 850e3),
        read("a", "disk", 0.0, 150e3),
        call("cache.disk:get:lock", 150e3),
    ];
    let found = assert_bottleneck("source", text_of(&events));
    assert!(found["advice"].to_string().contains("15.0% of the waiting was for blocks"), "{found:#}");
}

#[test]
fn job_that_seldom_waits_has_no_bottleneck() {
    let events = [read("a", "source", 0.0, 1000.0), call("source:read", 990.0), read("a", "memory", 1e6, 5.0)];
    assert_bottleneck("none", text_of(&events));
}

#[test]
fn jobs_own_file_locks_are_told_from_contention_for_blocks() {
    let found = assert_bottleneck("lock", text_of(&[call("fs:lock", 9000.0), call("source:lock", 8900.0)]));
    assert!(found["verdict"].as_str().unwrap().contains("file locks"));
}

#[test]
fn cache_that_is_too_small_is_advised_to_grow_to_the_working_set() {
    let settings =
        json!({"source": "/data", "immutable": true, "disk_size": 40_960, "eviction": "lru", "remote": false});
    let mut events = vec![metadata("warmfs_settings", settings), call("source:read", 390e3)];
    events.extend((0..40).map(|index| read(&format!("f{}", index % 20), "source", f64::from(index) * 1e4, 1e4)));
    let found = assert_bottleneck("source", text_of(&events));
    let advice = "Raise --disk-size to 80KiB: the hit rate would go from 0.0% to 50.0%. \
                  At today's size, --eviction epoch would give 25.0%.";
    assert_eq!(found["advice"][0], advice);
}

#[test]
fn pfio_traces_are_judged_knowing_that_their_lock_spans_cover_holding() {
    let cache = |held| {
        let (get, lock) = ("pfio.cache.multiprocessfile:get", "pfio.cache.multiprocessfile:get:lock-6");
        pfio_text_of(&[call(get, 1000.0), call(lock, held)])
    };
    assert_bottleneck("disk", cache(950.0));
    assert_bottleneck("lock", cache(50.0));
    let http = [call("pfio.cache.http:get", 1000.0), call("pfio.cache.http.conn:get", 990.0)];
    assert_bottleneck("http", pfio_text_of(&http));
    let archive = [call("pfio.v2.Zip:read", 1000.0), call("pfio.v2.S3:read", 900.0)];
    let found = assert_bottleneck("source", pfio_text_of(&archive));
    assert_eq!((&found["waits"]["source_us"], &found["warnings"]), (&json!(1000.0), &json!([])));
}

#[test]
fn servers_trace_gets_no_advice_about_a_mounts_flags() {
    let settings = metadata("warmfs_settings", json!({"disk_size": 1, "eviction": "lru"}));
    let advice = assert_bottleneck("disk", text_of(&[settings, call("serve:get", 500e3)]))["advice"].to_string();
    assert!(advice.contains("Move the cache") && !advice.contains("--"), "{advice}");
}

#[test]
fn one_epoch_is_said_to_predict_nothing() {
    let sandbox = Sandbox::new();
    for (second, is_explained) in [("b", true), ("a", false)] {
        save(&sandbox, "trace", text_of(&[read("a", "source", 0.0, 900.0), read(second, "source", 1e3, 900.0)]));
        let text = sandbox.warmfs().args(["report", "trace", "--html", "page"]).succeed();
        assert_eq!(text.contains("record two epochs") && text.contains("\nany "), is_explained, "{text}");
        let page = std::fs::read_to_string(sandbox.path("page")).unwrap();
        assert_eq!(page.contains("Hit rate against cache size"), !is_explained);
    }
}

/// Sixteen workers that each read from the disk tier for `wait_us` of every 10 ms.
fn steps(wait_us: f64, caller: impl Fn(u32) -> Value) -> String {
    let events = (0..100).flat_map(|step| (0..16).map(move |worker| (step, worker))).flat_map(|(step, worker)| {
        let (path, ts) = (format!("{step}-{worker}"), f64::from(step) * 1e4);
        let mut request = read(&path, "disk", ts, wait_us);
        request["args"].as_object_mut().unwrap().extend(caller(worker).as_object().unwrap().clone());
        [span("cache.disk:get", ts, wait_us - 1.0, json!({"path": path})), request]
    });
    text_of(&Vec::from_iter(events))
}

#[test]
fn many_workers_that_each_wait_little_are_healthy_and_the_verdict_leads_with_their_share() {
    let callers: [fn(u32) -> Value; 3] =
        [|n| json!({"pid": 10 + n}), |n| json!({"tid": 10 + n}), |_| json!({"pid": 10})];
    for caller in callers {
        for (wait_us, bottleneck, share) in [(400.0, "none", "4.0%"), (6000.0, "disk", "60.2%")] {
            let found = assert_bottleneck(bottleneck, steps(wait_us, caller));
            let lead = format!("Workers waited {share} of their time.");
            assert!(found["verdict"].as_str().unwrap().starts_with(&lead), "{found:#}");
            assert_eq!(found["workers"]["count"], 16);
        }
    }
}

#[test]
fn moment_of_waiting_in_a_long_quiet_recording_is_no_bottleneck() {
    for (recorded_s, bottleneck) in [(0.1, "source"), (60.0, "none")] {
        let end = metadata("warmfs_checkpoint", json!({"recorded_ns": (recorded_s * 1e9) as u64}));
        assert_bottleneck(bottleneck, text_of(&[read("a", "source", 0.0, 9000.0), call("source:read", 8900.0), end]));
    }
}

#[test]
fn read_ahead_is_blamed_only_where_a_reader_waited_for_it() {
    let on = |name, path: &str, ts, dur| span(name, ts, dur, json!({"path": path, "size": 1 << 20}));
    let ahead = Vec::from_iter((0..64).map(|index| on("source:read", &format!("next-{index}"), 0.0, 9000.0)));
    assert_bottleneck("none", text_of(&ahead));

    let from_server = [on("cache.http:get", "a", 0.0, 4900.0), read("a", "http", 0.0, 5000.0)];
    let found = assert_bottleneck("http", text_of(&[&ahead[..], &from_server].concat()));
    assert_eq!(found["waits"]["source_us"], 0.0);
    assert_eq!(found["source"], json!({"bytes_read": 64 << 20, "bytes_awaited": 0}));
    assert!(!found["advice"].to_string().contains("times as much"), "{found:#}");

    let joined = [on("fetch:lock", "next-7", 4000.0, 5000.0), read("next-7", "source", 4000.0, 5100.0)];
    assert_bottleneck("source", text_of(&[&ahead[..], &joined].concat()));
    // Its block had come long before.
    assert_bottleneck("none", text_of(&[&ahead[..], &[read("next-7", "source", 20_000.0, 500.0)]].concat()));
}

#[test]
fn lookup_is_charged_to_the_listing_that_it_waited_for() {
    let on = |name, path: &str, dur| span(name, 0.0, dur, json!({"path": path}));
    let stats = Vec::from_iter((0..50).map(|index| on("source:stat", &format!("d/{index}"), 5000.0)));
    let lookup = on("fs:lookup", "d/wanted", 5000.0);
    assert_bottleneck("source", text_of(&[&stats[..], std::slice::from_ref(&lookup)].concat()));
    assert_bottleneck("http", text_of(&[&stats[..], &[on("cache.http:get", "d", 4900.0), lookup]].concat()));
}

#[test]
fn trace_that_lost_many_events_predicts_nothing() {
    for (dropped_events, is_predicted) in [(0, true), (2, false)] {
        let notice = metadata("warmfs_dropped", json!({"dropped_events": dropped_events}));
        let events = [read("a", "memory", 0.0, 1.0), read("a", "memory", 9.0, 1.0), notice];
        let found = assert_bottleneck("none", text_of(&events));
        assert_eq!(found["predicted_hit_rates"] != json!([]), is_predicted);
        assert_eq!(found["no_prediction"].to_string().contains("dropped"), !is_predicted);
    }
}
