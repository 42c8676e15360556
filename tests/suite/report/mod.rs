//! `warmfs report` and `warmfs trace merge`.

mod advice;
mod closing;
mod merge;
mod mounts;
mod outputs;
mod page;
mod reading;
mod verdicts;

use std::io::Write;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::support::{Run, Sandbox, warmfs};

fn span(name: &str, ts: f64, dur: f64, args: Value) -> Value {
    json!({"name": name, "ph": "X", "ts": ts, "dur": dur, "pid": 1, "tid": 1, "args": args})
}

fn metadata(name: &str, args: Value) -> Value {
    json!({"name": name, "ph": "M", "pid": 1, "tid": 0, "args": args})
}

/// A read of a whole file of 1000 bytes.
fn read(path: &str, tier: &str, ts: f64, dur: f64) -> Value {
    span(
        "fs:read",
        ts,
        dur,
        json!({"path": path, "pid": 7, "offset": 0, "size": 1000, "file_size": 1000, "tier": tier}),
    )
}

fn save(sandbox: &Sandbox, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    std::fs::write(sandbox.path(name), content).unwrap();
    sandbox.path(name)
}

fn text_of(events: &[Value]) -> String {
    serde_json::to_string(events).unwrap()
}

/// As pytorch-pfn-extras writes: indented, never closed, and ending in a comma.
fn pfio_text_of(events: &[Value]) -> String {
    events.iter().fold("[".into(), |text, event| format!("{text}\n{event:#},"))
}

fn gzipped(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[track_caller]
fn report(trace: &Path) -> Value {
    warmfs().args(["report", "--json"]).arg(trace).run().json()
}

#[track_caller]
fn number(value: &Value) -> f64 {
    value.as_f64().expect("a number")
}
