//! `/metrics`: the server's own counters, after the disk tier's and the latencies. None names a key.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::http::StatusCode;
use parking_lot::Mutex;

use crate::stats::{Snapshot, Tier};

static EVICTIONS: AtomicU64 = AtomicU64::new(0);
static RESPONSES: Mutex<BTreeMap<u16, u64>> = Mutex::new(BTreeMap::new());

pub fn count_eviction() {
    EVICTIONS.fetch_add(1, Relaxed);
}

pub fn count_response(status: StatusCode) {
    *RESPONSES.lock().entry(status.as_u16()).or_default() += 1;
}

pub fn prometheus(entries: u64) -> String {
    let mut snapshot = Snapshot::take();
    snapshot.tiers.retain(|name, _| name == Tier::Disk.name());
    let mut text = snapshot.prometheus();
    let mut family = |name: &str, kind: &str, help: &str, samples: &[(String, u64)]| {
        text += &format!("# HELP warmfs_server_{name} {help}\n# TYPE warmfs_server_{name} {kind}\n");
        text.extend(samples.iter().map(|(labels, value)| format!("warmfs_server_{name}{labels} {value}\n")));
    };
    family("entries", "gauge", "Bodies stored.", &[(String::new(), entries)]);
    family("evictions_total", "counter", "Bodies removed to make room.", &[(String::new(), EVICTIONS.load(Relaxed))]);
    let responses: Vec<_> =
        RESPONSES.lock().iter().map(|(code, count)| (format!("{{code=\"{code}\"}}"), *count)).collect();
    family("responses_total", "counter", "Responses by status.", &responses);
    text
}
