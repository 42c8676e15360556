//! A snapshot in the Prometheus text format.

use super::{Snapshot, TierTotals};

type Metric = (&'static str, &'static str, &'static str, fn(&TierTotals) -> u64);

const TIER_METRICS: [Metric; 9] = [
    ("hits_total", "counter", "Reads that the tier answered.", |tier| tier.hits),
    ("misses_total", "counter", "Reads that the tier could not answer.", |tier| tier.misses),
    ("errors_total", "counter", "Failed calls and damaged entries.", |tier| tier.errors),
    ("read_bytes_total", "counter", "Bytes read from the tier.", |tier| tier.bytes_read),
    ("written_bytes_total", "counter", "Bytes written to the tier.", |tier| tier.bytes_written),
    ("dropped_total", "counter", "Blocks offered to the tier and not stored.", |tier| tier.dropped),
    ("no_room_bytes_total", "counter", "Bytes not stored since the tier was full.", |tier| tier.bytes_without_room),
    ("used_bytes", "gauge", "Bytes that the tier holds.", |tier| tier.used_bytes),
    ("bypassed", "gauge", "1 while reads go past the tier.", |tier| tier.bypassed.into()),
];

impl Snapshot {
    /// All of a mount's metrics.
    pub fn prometheus_of_mount(&self) -> String {
        let ahead = self.read_ahead;
        let mut text = self.prometheus();
        for (name, help, value) in [
            ("read_ahead_fetched_bytes_total", "Bytes fetched before anyone asked for them.", ahead.bytes_fetched),
            ("read_ahead_used_bytes_total", "Bytes read ahead that were then asked for.", ahead.bytes_used),
            ("hinted_files_total", "Files that a job said it would read.", ahead.hinted_files),
            ("hinted_ready_total", "First reads of hinted files that found their bytes there.", ahead.hinted_ready),
            ("hinted_late_total", "First reads of hinted files that had to wait.", ahead.hinted_late),
            ("restarts_total", "Times that the process which answers requests was replaced.", self.restarts),
        ] {
            text += &format!("# HELP warmfs_{name} {help}\n# TYPE warmfs_{name} counter\nwarmfs_{name} {value}\n");
        }
        text
    }

    /// The tiers and the latencies, which a server has too.
    pub fn prometheus(&self) -> String {
        let mut text = String::new();
        for (name, kind, help, value) in TIER_METRICS {
            text += &format!("# HELP warmfs_tier_{name} {help}\n# TYPE warmfs_tier_{name} {kind}\n");
            for (tier, totals) in &self.tiers {
                text += &format!("warmfs_tier_{name}{{tier=\"{tier}\"}} {}\n", value(totals));
            }
        }
        let name = "warmfs_operation_duration_seconds";
        text += &format!("# HELP {name} Latency of each operation.\n# TYPE {name} summary\n");
        for (operation, of) in &self.operations {
            let label = format!("operation=\"{operation}\"");
            for (quantile, microseconds) in [(0.5, of.p50_us), (0.95, of.p95_us), (0.99, of.p99_us)] {
                text += &format!("{name}{{{label},quantile=\"{quantile}\"}} {}\n", microseconds / 1e6);
            }
            text += &format!("{name}_sum{{{label}}} {}\n", of.total_us() / 1e6);
            text += &format!("{name}_count{{{label}}} {}\n", of.count);
        }
        text
    }
}
