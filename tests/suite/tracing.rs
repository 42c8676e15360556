//! What a mount's trace holds, and how tracing starts and ends.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::thread;

use serde_json::Value;

use crate::support::{
    Call, Dataset, Fault, KIB, MIB, Mount, Nginx, Run, Sandbox, SlowOptions, SlowSource, Span, Trace, drop_pages,
    seeded_bytes, settle, wait_until,
};

fn bytes(spans: &[Span], keep: impl Fn(&Value) -> bool) -> u64 {
    spans.iter().filter(|span| keep(&span.args)).filter_map(|span| span.args["size"].as_u64()).sum()
}

/// Perfetto drops a span that overlaps another on its track without lying inside it.
fn assert_spans_nest(trace: &Trace) {
    let mut tracks: HashMap<String, Vec<(i64, i64, String)>> = HashMap::new();
    for Span { name, ts, dur, pid, tid, .. } in trace.spans() {
        let [start, duration] = [ts, dur].map(|microseconds| (microseconds * 1e3).round() as i64);
        tracks.entry(format!("{pid} {tid}")).or_default().push((start, start + duration, name));
    }
    for mut spans in tracks.into_values() {
        spans.sort_by_key(|&(start, end, _)| (start, -end));
        let mut open: Vec<(i64, i64, String)> = Vec::new();
        for span in spans {
            open.retain(|outer| outer.1 > span.0);
            assert!(open.last().is_none_or(|outer| span.1 <= outer.1), "{span:?} sticks out of {open:?}");
            open.push(span);
        }
    }
}

/// Each lookup of a new name is a request, and so a span.
fn make_spans(mount: &Mount, count: usize) {
    for index in 0..count {
        assert!(!mount.join(format!("absent-{index:0200}")).exists());
    }
}

#[test]
fn cold_then_warm_run_leaves_every_stage_with_its_paths_and_bytes() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 12, KIB..=3 * MIB);
    settle(&sandbox.source);
    let (slow, nginx) = (sandbox.slow_source(SlowOptions::default()), Nginx::start(&sandbox));
    let mount = sandbox.mount_source(slow.path(), &["--remote", &nginx.url(), "--ttl", "0", "--trace", "trace"]);
    dataset.read_epoch(&mount.path, 1);
    dataset.drop_pages(&mount.path);
    dataset.read_epoch(&mount.path, 2);
    let path = sandbox.path("trace");
    wait_until("the running trace has every read", || {
        bytes(&Trace::read(&path).named("fs:read"), |_| true) == 2 * dataset.bytes()
    });
    mount.unmount();

    let trace = Trace::read(&path);
    let [opens, reads, fetches] = ["fs:open", "fs:read", "source:read"].map(|name| trace.named(name));
    for (name, content) in &dataset.files {
        let (is_file, size) = (|args: &Value| args["path"] == name.to_str().unwrap(), content.len() as u64);
        assert_eq!(bytes(&opens, is_file), 3 * size, "{name:?}");
        assert_eq!(bytes(&fetches, is_file), size, "{name:?}");
        assert_eq!(bytes(&reads, |args| is_file(args) && args["file_size"] == size), 2 * size, "{name:?}");
    }
    assert_eq!(bytes(&reads, |args| args["tier"] == "source"), dataset.bytes());
    assert_eq!(bytes(&reads, |args| args["tier"] == "memory"), dataset.bytes());
    assert!(opens.iter().all(|open| open.args["pid"] == std::process::id()));
    for name in
        ["fs:lookup", "fs:stat", "cache.http:get:request", "cache.http:put:request", "cache.disk:put:write_data"]
    {
        assert!(!trace.named(name).is_empty(), "no {name}");
    }
    let has_sample = |name: &str, tier: &str| {
        trace.events.iter().any(|event| event["name"] == name && event["args"][tier].as_f64() > Some(0.0))
    };
    assert!(has_sample("throughput MB/s", "source") && has_sample("cache fill bytes", "disk"));
    assert_spans_nest(&trace);
    assert_eq!(fs::metadata(path).unwrap().mode() & 0o777, 0o600);
}

#[test]
fn readers_of_one_cold_block_show_as_lock_waits_and_their_spans_nest() {
    let sandbox = Sandbox::new();
    sandbox.write("shared", seeded_bytes(1, MIB));
    settle(&sandbox.source);
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &["--trace", "trace"]);
    let file = fs::File::open(mount.join("shared")).unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random).unwrap();
    slow.inject(Call::Read, "shared", Fault::Hang);
    // Advice starts a read of each page without waiting for it.
    for page in 0..8 {
        rustix::fs::fadvise(&file, page << 17, std::num::NonZeroU64::new(4096), rustix::fs::Advice::WillNeed).unwrap();
    }
    wait_until("the fetch hangs", || slow.hung_calls() > 0);
    thread::sleep(std::time::Duration::from_millis(300));
    slow.heal();
    drop(file);
    assert_eq!(mount.read("shared").len(), MIB);
    mount.unmount();

    let trace = Trace::read(&sandbox.path("trace"));
    let waits = trace.named("fetch:lock");
    assert!(waits.iter().any(|wait| wait.dur > 50_000.0 && wait.args["path"] == "shared"), "{waits:?}");
    assert_eq!(bytes(&trace.named("source:read"), |_| true), MIB as u64);
    assert_spans_nest(&trace);
}

#[test]
fn odd_names_and_errors_keep_the_trace_valid_and_exact() {
    let sandbox = Sandbox::new();
    let names = [&b"quote\" back\\slash\nline"[..], b"latin-\xe9"].map(OsStr::from_bytes);
    names.iter().for_each(|name| drop(sandbox.write(name, "x")));
    let mount = sandbox.mount(&["--trace", "trace"]);
    names.iter().for_each(|name| drop(mount.read(name)));
    assert!(!mount.join("absent").exists());
    mount.unmount();
    let trace = Trace::read(&sandbox.path("trace"));
    let opens = trace.named("fs:open");
    assert_eq!(opens[0].args["path"], names[0].to_str().unwrap());
    assert_eq!(opens[1].args["path_hex"], hex::encode(names[1].as_bytes()));
    assert!(
        trace.named("fs:lookup").iter().any(|span| span.args["path"] == "absent" && span.args["errno"] == libc::ENOENT)
    );
}

#[test]
fn start_and_stop_record_only_what_lies_between_them() {
    let sandbox = Sandbox::new();
    for name in ["before", "during", "after"] {
        sandbox.write(name, name);
    }
    let mount = sandbox.mount(&["--immutable"]);
    let trace = |arguments: &[&str]| sandbox.warmfs().arg("trace").args(arguments).run();
    trace(&["stop", "mount"]).expect_error(1, "not tracing");
    trace(&["start", "mount", "absent/trace"]).expect_error(1, "No such file");
    trace(&["start", "source", "trace"]).expect_code(1);
    mount.read("before");
    fs::write(sandbox.path("trace"), "").unwrap();
    trace(&["start", "mount", "trace"]).expect_error(0, "opens will not show");
    trace(&["start", "mount", "second"]).expect_error(1, "already tracing");
    mount.read("during");
    trace(&["stop", "mount"]).expect_code(0);
    mount.read("after");
    trace(&["start", "mount", "second"]).expect_code(0);
    drop_pages(&mount.join("before"));
    mount.read("before");
    mount.unmount();
    for (file, expected) in [("trace", "during"), ("second", "before")] {
        let reads = Trace::read(&sandbox.path(file)).named("fs:read");
        assert_eq!(Vec::from_iter(reads.iter().map(|read| &read.args["path"])), [expected]);
        assert_eq!(fs::metadata(sandbox.path(file)).unwrap().mode() & 0o777, 0o600);
    }
}

#[test]
fn size_cap_ends_the_trace_and_not_the_mount() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "content");
    let mount = sandbox.mount(&["--trace", "first", "--trace-max-size", "64KiB"]);
    make_spans(&mount, 300);
    wait_until("the log says so", || mount.log().contains("size cap"));
    sandbox.warmfs().args(["trace", "start", "mount", "tiny", "--max-size", "10"]).run().expect_code(2);
    sandbox.warmfs().args(["trace", "start", "mount", "second", "--max-size", "64KiB"]).succeed();
    make_spans(&mount, 600);
    assert!(sandbox.warmfs().args(["trace", "stop", "mount"]).succeed().contains("size cap"));
    assert_eq!(mount.read("file"), b"content");
    for name in ["first", "second"] {
        assert!(fs::metadata(sandbox.path(name)).unwrap().len() <= 64 << 10);
        assert!(Trace::read(&sandbox.path(name)).spans().len() > 20);
        sandbox.warmfs().args(["report", name]).run().expect_error(0, "size cap");
    }
}

#[test]
fn full_disk_ends_the_trace_and_not_the_mount() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "content");
    let small = sandbox.tmpfs("small", "size=64k");
    let mount = sandbox.mount(&["--trace", "small/trace"]);
    make_spans(&mount, 600);
    wait_until("the log says so", || mount.log().contains("No space left"));
    assert_eq!(mount.read("file"), b"content");
    mount.unmount();
    assert!(Trace::read(&small.join("trace")).spans().len() > 20);
    sandbox.warmfs().args(["report", "small/trace"]).run().expect_error(0, "No space left");
}

#[test]
fn trace_whose_disk_hangs_holds_up_no_request() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "content");
    let disk = SlowSource::mount(&sandbox.directory("backing"), &sandbox.directory("disk"), SlowOptions::default());
    let disk = disk.unwrap();
    let mount = sandbox.mount(&["--trace", "disk/trace"]);
    disk.inject(Call::Write, "trace", Fault::Hang);
    make_spans(&mount, 10);
    wait_until("the writer hangs", || disk.hung_calls() > 0);
    make_spans(&mount, 100);
    assert_eq!(mount.read("file"), b"content");
    disk.heal();

    // A successor reads the end of the trace before it goes on with it.
    wait_until("all is written", || !Trace::read(&sandbox.path("backing/trace")).named("fs:read").is_empty());
    disk.inject(Call::Stat, "trace", Fault::Hang);
    rustix::process::kill_process(mount.find_worker().unwrap(), rustix::process::Signal::KILL).unwrap();
    wait_until("the successor's writer hangs", || disk.hung_calls() > 0);
    assert!(!mount.join("while-hung").exists());
    disk.heal();
    mount.unmount();
    let lookups = Trace::read(&sandbox.path("backing/trace")).named("fs:lookup");
    assert!(lookups.iter().any(|lookup| lookup.args["path"] == "while-hung"), "the trace was given up");
}

#[test]
fn second_mount_cannot_overwrite_a_running_trace() {
    let sandbox = Sandbox::new();
    let first = sandbox.mount(&["--trace", "trace"]);
    let _second = sandbox.mount_with(&sandbox.source, &sandbox.directory("second"), &sandbox.cache, &[]);
    make_spans(&first, 10);
    sandbox.warmfs().args(["trace", "start", "second", "trace"]).run().expect_error(1, "another process is tracing");
    first.unmount();
    assert!(Trace::read(&sandbox.path("trace")).named("fs:lookup").len() >= 10);
}

#[test]
fn trace_of_a_killed_mount_parses() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&["--trace", "trace"]);
    make_spans(&mount, 10);
    wait_until("the spans are flushed", || Trace::read(&sandbox.path("trace")).named("fs:lookup").len() >= 10);
    mount.crash();
    assert!(Trace::read(&sandbox.path("trace")).named("fs:lookup").len() >= 10);
}
