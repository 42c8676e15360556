//! Reading a Chrome trace.

use std::path::Path;

use serde_json::Value;

pub struct Trace {
    pub events: Vec<Value>,
}

/// A complete event. Times are in microseconds.
#[derive(Clone, Debug, serde::Deserialize)]
pub struct Span {
    pub name: String,
    pub ts: f64,
    pub dur: f64,
    pub pid: Value,
    pub tid: Value,
    #[serde(default)]
    pub args: Value,
}

impl Trace {
    #[track_caller]
    pub fn read(path: &Path) -> Self {
        // A read that overlaps an append may see half of it.
        Self { events: super::wait_for("the trace parses", || serde_json::from_slice(&std::fs::read(path).ok()?).ok()) }
    }

    pub fn spans(&self) -> Vec<Span> {
        let complete = self.events.iter().filter(|event| event["ph"] == "X");
        complete.map(|event| serde_json::from_value(event.clone()).unwrap()).collect()
    }

    pub fn named(&self, name: &str) -> Vec<Span> {
        self.spans().into_iter().filter(|span| span.name == name).collect()
    }
}
