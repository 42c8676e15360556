//! The few lines with which `warmfs run` ends. They rest on the counters alone, since there may be no trace.

use std::time::Duration;

use super::advice::advice;
use super::evidence::{self, Evidence};
use super::waits::{Kind, TimeByKind};
use crate::stats::{Flags, Op, Snapshot, Tier};
use crate::text::{latency, printable, size};

/// Whoever wants the rest records a trace.
const MAX_ADVICE: usize = 2;

/// One line of figures, and advice if the job waited. Each line ends in a newline.
pub fn summary(snapshot: &Snapshot, wall_time: Duration, flags: &Flags) -> String {
    let times = times(snapshot);
    let waited_us = times.waits().total_us;
    // The counters do not tell the workers apart, but none of them waited longer than all together.
    let waiting_share = waited_us / (wall_time.as_secs_f64() * 1e6);
    let evidence = Evidence {
        flags: Some(flags),
        times: &times,
        bottleneck: evidence::bottleneck(&times, waiting_share.min(1.0)),
        operations: &snapshot.operations,
        read_ahead: snapshot.read_ahead,
        bytes_without_room: snapshot.tier(Tier::Disk).bytes_without_room,
        distinct_bytes_without_room: snapshot.tier(Tier::Disk).distinct_bytes_without_room,
        pytorch_waited: snapshot.pytorch_waited,
        failure: bypassed_tier(snapshot),
        replayed: None,
    };
    let mut lines = vec![figures(snapshot, waited_us, wall_time)];
    lines.extend(advice(&evidence).into_iter().take(MAX_ADVICE));
    lines.iter().map(|line| format!("warmfs: {line}\n")).collect()
}

/// Counters cannot tell which work a request waited for, so all of it is taken to explain the requests' time.
fn times(snapshot: &Snapshot) -> TimeByKind {
    let mut times = TimeByKind::default();
    // `close` returns without waiting for the release.
    for (name, summary) in snapshot.operations.iter().filter(|(name, _)| *name != Op::Release.name()) {
        let kind = if name.starts_with("fs:") { Some(Kind::of_request(name, None)) } else { Kind::of_work(name) };
        if let Some(kind) = kind {
            times.add_calls(kind, summary.count, summary.mean_us);
        }
    }
    if times.requests_us() == 0.0 { TimeByKind::default() } else { times }
}

fn figures(snapshot: &Snapshot, waited_us: f64, wall_time: Duration) -> String {
    let mut read = format!("read {} from the source", size(snapshot.tier(Tier::Source).bytes_read));
    for (tier, name) in [(Tier::Http, "the remote"), (Tier::Disk, "the disk cache")] {
        let bytes = snapshot.tier(tier).bytes_read;
        if bytes > 0 {
            read += &format!(", {} from {name}", size(bytes));
        }
    }
    let mut parts = vec![read];
    parts.extend(crate::stats::hints_ready(snapshot.read_ahead));
    parts.push(format!("threads waited {} in a run of {wall_time:.1?}", latency(waited_us)));
    if snapshot.restarts > 0 {
        parts.push("counted since the daemon's last restart".into());
    }
    parts.join("; ")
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

    fn took(count: u64, seconds: f64) -> Value {
        json!(crate::stats::LatencySummary { count, mean_us: seconds * 1e6 / count as f64, ..Default::default() })
    }

    /// Of a run of ten seconds whose reads waited `waited_s` for one large file.
    fn lines(waited_s: f64, flags: Value, change: impl FnOnce(&mut Value)) -> Vec<String> {
        let mut snapshot = json!({
            "tiers": {"disk": {"bytes_read": 1 << 20}, "source": {"bytes_read": 2 << 20}},
            "operations": {"fs:read": took(500, waited_s), "source:open": took(1, 0.01), "source:read": took(900, 60.0)},
        });
        change(&mut snapshot);
        let (snapshot, flags) = (serde_json::from_value(snapshot).unwrap(), serde_json::from_value(flags).unwrap());
        let text = summary(&snapshot, Duration::from_secs(10), &flags);
        text.lines().map(|line| line.strip_prefix("warmfs: ").unwrap().to_owned()).collect()
    }

    fn wasteful(snapshot: &mut Value) {
        snapshot["read_ahead"] = json!({"bytes_fetched": 8 << 20, "bytes_used": 1 << 20});
    }

    #[test]
    fn job_that_hardly_waited_gets_one_line_whatever_else_is_amiss() {
        let found = lines(0.5, json!({"read_ahead": "auto"}), |snapshot| {
            wasteful(snapshot);
            snapshot["pytorch_waited"] = true.into();
            snapshot["tiers"]["disk"]["bytes_without_room"] = (1 << 30).into();
            snapshot["tiers"]["disk"]["distinct_bytes_without_room"] = (1 << 30).into();
        });
        let figures =
            "read 2.0 MiB from the source, 1.0 MiB from the disk cache; threads waited 500.0ms in a run of 10.0s";
        assert_eq!(found, [figures]);
    }

    #[test]
    fn waste_within_one_file_is_never_told_sequential_nor_what_was_passed() {
        let under = |mode: &str| lines(5.0, json!({"immutable": true, "read_ahead": mode}), wasteful);
        assert!(under("auto")[1].ends_with("use --read-ahead off."));
        assert!(under("sequential")[1].ends_with("use --read-ahead off."));
        assert_eq!(under("off").len(), 1);
    }

    #[test]
    fn lookahead_is_advised_once_and_then_accounted_for() {
        let with = |lookahead: bool, ready: u64, late: u64| {
            lines(5.0, json!({"lookahead": lookahead}), |snapshot| {
                snapshot["pytorch_waited"] = true.into();
                snapshot["read_ahead"] =
                    json!({"hinted_files": ready + late, "hinted_ready": ready, "hinted_late": late});
            })
        };
        assert!(with(false, 0, 0)[1].contains("--lookahead"));
        assert!(with(true, 0, 0)[1].contains("no DataLoader named a file"));
        assert!(with(true, 10, 90)[1].starts_with("90 hinted files came late"));
        let [figures] = &with(true, 99, 1)[..] else { panic!("advice for a job whose hints held") };
        assert!(figures.contains("99 of 100 hinted reads were ready in time"), "{figures}");
    }

    #[test]
    fn late_hints_are_told_to_prefetch_only_if_a_tier_would_keep_the_files() {
        let is_told = |flags: Value| {
            let hints = json!({"hinted_files": 90, "hinted_late": 90, "bytes_fetched": 9000});
            lines(5.0, flags, |snapshot| snapshot["read_ahead"] = hints)[1].contains("prefetch")
        };
        assert_eq!([0, 8000, 10_000].map(|size| is_told(json!({"disk_size": size}))), [false, false, true]);
        assert!(is_told(json!({})) && is_told(json!({"disk_size": 0, "remote": true})));
    }

    #[test]
    fn bypassed_tier_is_told_to_any_job() {
        let found =
            lines(0.0, json!({}), |all| all["tiers"]["http"] = json!({"bypassed": true, "last_error": "no\nanswer"}));
        assert_eq!(found[1..], ["The http tier was being bypassed: no\\nanswer"]);
    }
}
