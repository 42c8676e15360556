//! What a run measured. This is the JSON of `warmfs bench`.
//!
//! Epochs and steps count from 1, rates are per second, and `_ns` times are nanoseconds since 1970.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Number;

use super::spec::BatchSpec;
use crate::stats::LatencySummary;

#[derive(Serialize)]
pub struct Report {
    /// The directory, or `MODULE:FUNCTION`.
    pub loader: String,
    pub is_partial: bool,
    pub build_time_s: f64,
    /// From the start of the first epoch to the end of the last: building is not in it.
    pub total_time_s: f64,
    pub total_steps: u64,
    pub steps_per_s: f64,
    pub samples_per_s: Option<f64>,
    #[serde(flatten)]
    pub throughput: Option<Throughput>,
    pub step_latency: Option<LatencySummary>,
    pub start_time_ns: u64,
    pub end_time_ns: u64,
    pub epochs: Vec<Epoch>,
    /// Those whose hits a Python loader's epochs add up.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<String>,
    pub batch_specs: Vec<BatchSpec>,
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Box<Baseline>>,
}

#[derive(Serialize)]
pub struct Epoch {
    pub steps: u64,
    pub iterator_creation_s: f64,
    pub iteration_s: f64,
    pub steps_per_s: f64,
    #[serde(flatten)]
    pub throughput: Option<Throughput>,
    pub start_time_ns: u64,
    pub end_time_ns: u64,
    /// Only on a warmfs mount.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tiers: Option<BTreeMap<&'static str, TierHits>>,
    pub samples: Vec<Sample>,
}

#[derive(Clone, Serialize)]
pub struct Sample {
    pub time_ns: u64,
    pub epoch_step: u64,
    pub global_step: u64,
    pub local_rate: f64,
    pub global_rate: f64,
    pub profile: BTreeMap<String, Number>,
}

/// What the built-in loader read.
#[derive(Clone, Copy, Serialize)]
pub struct Throughput {
    pub files: u64,
    pub bytes: u64,
    pub files_per_s: f64,
    pub megabytes_per_s: f64,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct TierHits {
    pub hits: u64,
    pub bytes_read: u64,
}

#[derive(Serialize)]
pub struct Baseline {
    #[serde(flatten)]
    pub report: Report,
    /// The measured directory's files per second over the baseline's: above 1, it is the faster.
    pub ratio: Option<f64>,
    pub epoch_ratios: Vec<Option<f64>>,
}

impl Throughput {
    pub fn new(files: u64, bytes: u64, nanoseconds: u64) -> Self {
        Self { files, bytes, files_per_s: rate(files, nanoseconds), megabytes_per_s: rate(bytes, nanoseconds) / 1e6 }
    }
}

impl Baseline {
    pub fn of(measured: &Report, report: Report) -> Self {
        let ratio = |measured: Option<Throughput>, baseline: Option<Throughput>| {
            Some(measured?.files_per_s / baseline?.files_per_s).filter(|ratio| ratio.is_finite())
        };
        let epochs = measured.epochs.iter().zip(&report.epochs);
        let epoch_ratios = epochs.map(|(measured, baseline)| ratio(measured.throughput, baseline.throughput)).collect();
        Self { ratio: ratio(measured.throughput, report.throughput), epoch_ratios, report }
    }
}

impl Report {
    /// This run's warnings, and those that only the baseline gave.
    pub fn all_warnings(&self) -> impl Iterator<Item = &String> {
        let others = self.baseline.iter().flat_map(|baseline| &baseline.report.warnings);
        self.warnings.iter().chain(others.filter(|warning| !self.warnings.contains(warning)))
    }
}

/// Always finite, which JSON needs.
pub fn rate(count: u64, nanoseconds: u64) -> f64 {
    count as f64 / seconds(nanoseconds.max(1))
}

pub fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}
