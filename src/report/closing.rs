//! The few lines with which `warmfs run` ends. They rest on the counters alone, since there may be no trace.

use std::time::Duration;

use super::rules;
use crate::stats::{Snapshot, Tier};
use crate::text::{latency, printable, size};

/// What `warmfs run` prints at its end. Each line ends in a newline.
pub fn summary(snapshot: &Snapshot, wall_time: Duration, flags: &crate::stats::Flags) -> String {
    closing_lines(snapshot, wall_time, flags.immutable)
}

/// Bytes by tier, the time waited, and at most one piece of advice. Each line ends in a newline.
pub fn closing_lines(snapshot: &Snapshot, wall_time: Duration, is_immutable: bool) -> String {
    let tiers = Tier::ALL.map(|tier| format!("{} {}", tier.name(), size(snapshot.tier(tier).bytes_read)));
    let mut bytes = format!("read from {}", tiers.join(", "));
    if snapshot.read_ahead.bytes_fetched > 0 {
        bytes += &format!("; read-ahead: {}", snapshot.read_ahead);
    }
    let time_in = |counts: fn(&str) -> bool| {
        let operations = snapshot.operations.iter().filter(|(name, _)| counts(name));
        operations.map(|(_, of)| of.mean_us * of.count as f64).sum::<f64>()
    };
    let waited_us = time_in(|name| name.starts_with("fs:"));
    let waited = format!("waited {}, summed over all threads, in a run of {wall_time:.1?}", latency(waited_us));
    let restarts = (snapshot.restarts > 0).then(|| "these figures count from the daemon's last restart".to_owned());

    // The counters do not tell the workers apart, but none of them waited longer than all together.
    let may_be_slowed = waited_us >= rules::HEALTHY_SHARE * wall_time.as_secs_f64() * 1e6;
    let lookup_share = if may_be_slowed && !is_immutable { time_in(rules::is_lookup) / waited_us } else { 0.0 };
    let advice = bypassed_tier(snapshot)
        .or_else(|| rules::lookup_advice(lookup_share))
        .or_else(|| rules::read_ahead_advice(snapshot.read_ahead, is_immutable));
    [bytes, waited].into_iter().chain(restarts).chain(advice).map(|line| format!("warmfs: {line}\n")).collect()
}

fn bypassed_tier(snapshot: &Snapshot) -> Option<String> {
    let tier = Tier::ALL.into_iter().find(|&tier| snapshot.tier(tier).bypassed)?;
    let cause = snapshot.tier(tier).last_error.map(|error| format!(": {}", printable(&error))).unwrap_or_default();
    Some(format!("The {} tier was being bypassed{cause}", tier.name()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Of a run of ten seconds that waited a quarter of a second to read 3 MiB, and `lookups_s` for lookups.
    fn lines(lookups_s: f64, is_immutable: bool, change: impl FnOnce(&mut Value)) -> Vec<String> {
        let took = |seconds: f64| {
            json!(crate::stats::LatencySummary { count: 100, mean_us: seconds * 1e4, ..Default::default() })
        };
        let mut snapshot = json!({
            "tiers": {"disk": {"bytes_read": 1 << 20}, "source": {"bytes_read": 2 << 20}},
            "operations": {"fs:read": took(0.25), "fs:lookup": took(lookups_s), "source:read": took(60.0)},
        });
        change(&mut snapshot);
        let text = closing_lines(&serde_json::from_value(snapshot).unwrap(), Duration::from_secs(10), is_immutable);
        text.lines().map(|line| line.strip_prefix("warmfs: ").unwrap().to_owned()).collect()
    }

    #[test]
    fn healthy_run_gets_its_figures_and_no_advice() {
        let bytes = "read from memory 0 B, disk 1.0 MiB, http 0 B, source 2.0 MiB";
        assert_eq!(lines(0.5, false, |_| ()), [bytes, "waited 750.0ms, summed over all threads, in a run of 10.0s"]);
    }

    #[test]
    fn lookups_are_named_on_a_live_mount_only() {
        assert!(lines(4.75, false, |_| ())[2].starts_with("Checking names took 95.0%"));
        assert_eq!(lines(4.75, true, |_| ()).len(), 2);
    }

    #[test]
    fn read_ahead_is_named_only_if_most_of_it_went_unused() {
        let using = |used: u64, is_immutable| {
            lines(0.0, is_immutable, |all| {
                all["read_ahead"] = json!({"bytes_fetched": 8 << 20, "bytes_used": used << 20})
            })
        };
        assert!(using(1, true)[2].contains("7.0 MiB went unused") && using(1, true)[2].contains("sequential"));
        assert!(using(1, false)[2].contains("--read-ahead off"));
        assert!(using(6, true).len() == 2 && using(6, true)[0].ends_with("8.0 MiB fetched, 6.0 MiB used"));
    }

    #[test]
    fn bypassed_tier_comes_before_other_advice() {
        let found =
            lines(5.0, false, |all| all["tiers"]["http"] = json!({"bypassed": true, "last_error": "no\nanswer"}));
        assert_eq!(found[2..], ["The http tier was being bypassed: no\\nanswer"]);
    }
}
