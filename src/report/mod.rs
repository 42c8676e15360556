//! Reading traces back: where the time went, and several traces on one timeline.
//!
//! `reader` streams events, `analysis` reduces them to a [`Report`] in bounded memory, and `sections`
//! words it as the tables that both the terminal and `html` show.

mod advice;
mod analysis;
mod attribution;
mod awaited;
mod closing;
mod event;
mod evidence;
mod files;
mod html;
mod merge;
mod output;
mod passes;
mod plots;
mod ranges;
mod ranking;
mod reader;
mod remote;
mod replay;
mod sections;
mod timeline;
mod verdict;
mod waits;
mod window;
mod workers;

use std::collections::BTreeMap;

use serde::Serialize;

pub use analysis::analyse;
pub use closing::summary;
pub use files::{FilesRead, files_read_in};
pub use merge::merge;
pub use output::Output;

use crate::stats::{Flags, LatencySummary, read_ahead};

/// This is the JSON of `warmfs report`.
#[derive(Serialize)]
pub struct Report {
    trace: String,
    bottleneck: waits::Cause,
    verdict: String,
    advice: Vec<String>,
    pub warnings: Vec<String>,
    /// From the first span to the last.
    duration_s: f64,
    /// With the quiet time before and after, where the trace tells it.
    recorded_s: f64,
    workers: workers::WorkerTime,
    dropped_events: u64,
    failed_requests: u64,
    cut_off: bool,
    settings: Option<Flags>,
    waits: waits::Waits,
    /// The part of the waiting that was for names and attributes.
    lookups_us: f64,
    lock_against_io: Option<waits::LockAgainstIo>,
    tiers: BTreeMap<&'static str, TierUse>,
    source: attribution::SourceBytes,
    read_ahead: read_ahead::Totals,
    /// What a full disk tier did not keep.
    bytes_without_room: u64,
    pytorch_waited: bool,
    operations: BTreeMap<String, LatencySummary>,
    slowest_files: Vec<SlowFile>,
    slowest_files_approximate: bool,
    busiest_callers: Vec<Caller>,
    working_set: replay::WorkingSet,
    predicted_hit_rates: Vec<replay::Prediction>,
    /// What the trace lacks for a prediction, and how to record it.
    no_prediction: Option<&'static str>,
    #[serde(skip)]
    distributions: BTreeMap<String, analysis::Distribution>,
    #[serde(skip)]
    timeline: timeline::Timeline,
}

/// The reads that one tier answered.
#[derive(Serialize)]
struct TierUse {
    hits: u64,
    bytes_read: u64,
    wait_us: f64,
}

#[derive(Serialize)]
struct SlowFile {
    path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    path_hex: Option<String>,
    #[serde(flatten)]
    load: ranking::Load,
}

#[derive(Serialize)]
struct Caller {
    pid: u32,
    #[serde(flatten)]
    load: ranking::Load,
}

impl Report {
    pub fn json(&self, baseline: Option<&Report>) -> serde_json::Result<String> {
        #[derive(Serialize)]
        struct Compared<'a> {
            #[serde(flatten)]
            report: &'a Report,
            baseline: &'a Report,
            change_percent: serde_json::Value,
        }
        let Some(baseline) = baseline else { return serde_json::to_string_pretty(self) };
        let figures = |report: &Report| {
            let Report { duration_s, workers, waits, tiers, source, read_ahead, operations, .. } = report;
            serde_json::json!({
                "duration_s": duration_s, "workers": workers, "waits": waits, "tiers": tiers,
                "source": source, "read_ahead": read_ahead, "operations": operations,
            })
        };
        let change_percent = changes(&figures(baseline), &figures(self));
        serde_json::to_string_pretty(&Compared { report: self, baseline, change_percent })
    }
}

/// `None` where there was nothing to change from.
fn change_percent(before: f64, after: f64) -> Option<f64> {
    if before == after { Some(0.0) } else { (before != 0.0).then(|| (after / before - 1.0) * 100.0) }
}

/// The change of each number that both have, in the same shape.
fn changes(before: &serde_json::Value, after: &serde_json::Value) -> serde_json::Value {
    match after.as_object() {
        Some(members) => {
            members.iter().filter_map(|(key, after)| Some((key.clone(), changes(before.get(key)?, after)))).collect()
        }
        None => before.as_f64().zip(after.as_f64()).and_then(|(before, after)| change_percent(before, after)).into(),
    }
}
