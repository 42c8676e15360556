//! The few lines with which `warmfs run` ends. They rest on the counters alone, since there may be no trace.

use std::time::Duration;

use crate::stats::{Snapshot, Tier};
use crate::text;

/// Bytes by tier and the time waited. Each line ends in a newline.
pub fn closing_lines(snapshot: &Snapshot, wall_time: Duration, _is_immutable: bool) -> String {
    let bytes = Tier::ALL.map(|tier| format!("{} {}", tier.name(), text::size(snapshot.tier(tier).bytes_read)));
    let requests = snapshot.operations.iter().filter(|(name, _)| name.starts_with("fs:"));
    let waited = text::latency(requests.map(|(_, of)| of.mean_us * of.count as f64).sum());
    format!("warmfs: read from {}\nwarmfs: requests took {waited} in all, over {wall_time:.1?}\n", bytes.join(", "))
}
