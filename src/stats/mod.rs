//! Counters and latency histograms. They are always on, and global: a process serves one mount.

mod latency;
mod op;
mod prometheus;
mod tier;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use latency::{Latencies, LatencySummary, latency_table};
pub use op::Op;
pub use tier::{Tier, TierTotals};

static LATENCIES: LazyLock<Vec<Mutex<Latencies>>> =
    LazyLock::new(|| Op::ALL.iter().map(|_| Mutex::default()).collect());

pub fn record(op: Op, nanoseconds: u64) {
    LATENCIES[op as usize].lock().record(nanoseconds);
}

/// Everything counted since the process began. This is the JSON of `warmfs stats`.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Snapshot {
    pub tiers: BTreeMap<String, TierTotals>,
    pub operations: BTreeMap<String, LatencySummary>,
}

impl Snapshot {
    pub fn take() -> Self {
        let summary = |op: &Op| Some((op.name().to_owned(), LATENCIES[*op as usize].lock().summary()?));
        Self {
            tiers: Tier::ALL.iter().map(|tier| (tier.name().to_owned(), tier.totals())).collect(),
            operations: Op::ALL.iter().filter_map(summary).collect(),
        }
    }

    pub fn tier(&self, tier: Tier) -> TierTotals {
        self.tiers.get(tier.name()).copied().unwrap_or_default()
    }
}
