//! Counters and latency histograms. They are always on, and global: a process serves one mount, or one run.
//!
//! Each CPU records into a part of its own, and a snapshot adds the parts up.

pub mod callers;
mod distinct;
mod flags;
mod latency;
mod op;
mod per_cpu;
mod prometheus;
pub mod read_ahead;
#[cfg(test)]
mod tests;
mod tier;

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use flags::Flags;
pub use latency::{Latencies, LatencySummary, latency_table};
pub use op::Op;
pub use per_cpu::PerCpu;
pub use tier::{Tier, TierTotals};

/// One CPU's histograms, each made when its operation is first timed there.
struct Histograms([Mutex<Option<Box<Latencies>>>; Op::ALL.len()]);

impl Default for Histograms {
    fn default() -> Self {
        Self([const { Mutex::new(None) }; _])
    }
}

static HISTOGRAMS: LazyLock<PerCpu<Histograms>> = LazyLock::new(PerCpu::default);
static RESTARTS: AtomicU64 = AtomicU64::new(0);

pub fn record(op: Op, nanoseconds: u64) {
    HISTOGRAMS.local().0[op as usize].lock().get_or_insert_default().record(nanoseconds);
}

/// How many processes served this mount before this one.
pub fn set_restarts(restarts: u64) {
    RESTARTS.store(restarts, Relaxed);
}

/// How well hints worked, in words. `None` if there were none.
pub fn hints_ready(totals: read_ahead::Totals) -> Option<String> {
    let reads = totals.hinted_ready.saturating_add(totals.hinted_late);
    match (totals.hinted_files, reads) {
        (0, _) => None,
        (hinted, 0) => Some(format!("no read was seen of any hinted file ({hinted} hinted)")),
        _ => Some(format!("{} of {reads} hinted reads were ready in time", totals.hinted_ready)),
    }
}

fn summary(op: Op) -> Option<LatencySummary> {
    let mut all = Latencies::default();
    for histograms in HISTOGRAMS.iter() {
        // Copied, so that nobody waits for the addition.
        let part = histograms.0[op as usize].lock().clone();
        if let Some(part) = part {
            all.add(&part);
        }
    }
    all.summary()
}

/// Everything counted since the process began. This is the JSON of `warmfs stats`.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Snapshot {
    /// The process that answers requests.
    pub pid: u32,
    pub version: String,
    pub restarts: u64,
    /// Whether a program that had to wait was found to use PyTorch.
    pub pytorch_waited: bool,
    pub tiers: BTreeMap<String, TierTotals>,
    pub read_ahead: read_ahead::Totals,
    pub operations: BTreeMap<String, LatencySummary>,
}

impl Snapshot {
    pub fn take() -> Self {
        Self {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            restarts: RESTARTS.load(Relaxed),
            pytorch_waited: callers::pytorch_waited(),
            tiers: Tier::ALL.iter().map(|tier| (tier.name().to_owned(), tier.totals())).collect(),
            read_ahead: read_ahead::totals(),
            operations: Op::ALL.iter().filter_map(|&op| Some((op.name().to_owned(), summary(op)?))).collect(),
        }
    }

    pub fn tier(&self, tier: Tier) -> TierTotals {
        self.tiers.get(tier.name()).cloned().unwrap_or_default()
    }
}
