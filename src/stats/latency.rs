//! A latency distribution, and its summary as every command prints it.

use std::collections::BTreeMap;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::text;

/// Percentiles are within 0.4%; count, minimum, maximum and mean are exact.
#[derive(Clone, Debug)]
pub struct Latencies {
    histogram: Histogram<u64>,
    min_ns: u64,
    max_ns: u64,
    total_ns: u128,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct LatencySummary {
    pub count: u64,
    pub min_us: f64,
    pub p50_us: f64,
    pub p95_us: f64,
    pub p99_us: f64,
    pub max_us: f64,
    pub mean_us: f64,
}

impl LatencySummary {
    pub fn total_us(&self) -> f64 {
        self.mean_us * self.count as f64
    }
}

impl Default for Latencies {
    fn default() -> Self {
        let histogram = Histogram::new(2).expect("two significant digits are within the crate's range");
        Self { histogram, min_ns: u64::MAX, max_ns: 0, total_ns: 0 }
    }
}

impl Latencies {
    pub fn record(&mut self, nanoseconds: u64) {
        if self.histogram.record(nanoseconds).is_err() {
            self.histogram.saturating_record(nanoseconds);
        }
        self.min_ns = self.min_ns.min(nanoseconds);
        self.max_ns = self.max_ns.max(nanoseconds);
        self.total_ns += u128::from(nanoseconds);
    }

    pub fn add(&mut self, other: &Self) {
        // It fails only for a histogram that cannot grow.
        let _ = self.histogram.add(&other.histogram);
        self.min_ns = self.min_ns.min(other.min_ns);
        self.max_ns = self.max_ns.max(other.max_ns);
        self.total_ns += other.total_ns;
    }

    /// `None` until something is recorded.
    pub fn summary(&self) -> Option<LatencySummary> {
        let count = self.histogram.len();
        let percentile = |quantile| {
            let middle = self.histogram.median_equivalent(self.histogram.value_at_quantile(quantile));
            middle.clamp(self.min_ns, self.max_ns) as f64 / 1e3
        };
        (count > 0).then(|| LatencySummary {
            count,
            min_us: self.min_ns as f64 / 1e3,
            p50_us: percentile(0.50),
            p95_us: percentile(0.95),
            p99_us: percentile(0.99),
            max_us: self.max_ns as f64 / 1e3,
            mean_us: self.total_ns as f64 / count as f64 / 1e3,
        })
    }
}

/// One row for each operation.
pub fn latency_table(operations: &BTreeMap<String, LatencySummary>) -> String {
    let mut rows = vec![["operation", "count", "min", "p50", "p95", "p99", "max", "mean"].map(String::from).to_vec()];
    for (name, of) in operations {
        let times = [of.min_us, of.p50_us, of.p95_us, of.p99_us, of.max_us, of.mean_us].map(text::latency);
        rows.push([text::printable(name), of.count.to_string()].into_iter().chain(times).collect());
    }
    text::table(&rows)
}
