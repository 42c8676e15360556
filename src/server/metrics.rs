//! `/metrics`: the server's own counters, after the disk tier's and the latencies. None names a key.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::http::StatusCode;
use parking_lot::Mutex;

use crate::stats::{Snapshot, Tier};

pub static LEASES: Counter = Counter(AtomicU64::new(0));
pub static TAKEOVERS: Counter = Counter(AtomicU64::new(0));
pub static HELD: Counter = Counter(AtomicU64::new(0));
static EVICTIONS: Counter = Counter(AtomicU64::new(0));
static RESPONSES: Mutex<BTreeMap<u16, u64>> = Mutex::new(BTreeMap::new());

pub struct Counter(AtomicU64);

impl Counter {
    pub fn count(&self) {
        self.0.fetch_add(1, Relaxed);
    }
}

pub fn count_eviction() {
    EVICTIONS.count();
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
    for (name, help, counter) in [
        ("evictions_total", "Bodies removed to make room.", &EVICTIONS),
        ("leases_total", "Misses that were answered with a new lease.", &LEASES),
        ("lease_takeovers_total", "Leases taken from a holder that was silent or slow.", &TAKEOVERS),
        ("held_total", "GETs that waited for another mount's PUT.", &HELD),
    ] {
        family(name, "counter", help, &[(String::new(), counter.0.load(Relaxed))]);
    }
    let responses: Vec<_> =
        RESPONSES.lock().iter().map(|(code, count)| (format!("{{code=\"{code}\"}}"), *count)).collect();
    family("responses_total", "counter", "Responses by status.", &responses);
    text
}
