//! What to try: first for the bottleneck, then for waste, which burdens the source even if nobody waits.

use super::sections::percent;
use super::verdict::{NEGLIGIBLE_SHARE, waits_for_file_locks};
use super::waits::{Cause, Kind, Ledger};
use super::{Report, rules};
use crate::cache::policy::Eviction;
use crate::text::size;

/// The least gain in hit rate that is worth advising.
const WORTHWHILE_GAIN: f64 = 0.05;
/// Reading this many times what was asked for is more than rounding up to blocks explains.
const AMPLIFIED: f64 = 3.0;

pub fn advice(report: &Report, ledger: &Ledger) -> Vec<String> {
    let mut advice = Vec::new();
    if report.is_slowed() && !report.is_immutable() {
        advice.extend(rules::lookup_advice(report.waits.share(report.lookups_us)));
    }
    advice.extend(amplification_advice(report));
    if advice.is_empty() || report.bottleneck != Cause::None {
        advice.extend(bottleneck_advice(report, ledger));
    }
    let is_about_blocks = !waits_for_file_locks(ledger) && !ledger.is_pfio();
    let contention = if is_about_blocks { report.waits.share(report.waits.lock_us) } else { 0.0 };
    if contention >= NEGLIGIBLE_SHARE && ![Cause::Lock, Cause::None].contains(&report.bottleneck) {
        let share = percent(contention);
        advice.push(format!("Another {share} was for blocks that a second mount on this cache was fetching."));
    }
    let mode = report.settings.as_ref().and_then(|settings| settings.read_ahead.as_deref());
    advice.extend(rules::read_ahead_advice(report.read_ahead, report.is_immutable() && mode != Some("sequential")));
    advice
}

fn bottleneck_advice(report: &Report, ledger: &Ledger) -> Vec<String> {
    let is_server = report.operations.keys().all(|name| name.starts_with("serve:"));
    match report.bottleneck {
        Cause::None if report.waits.total_us == 0.0 => {
            vec!["Reads that the page cache answers never show. If the job ran, look at decoding and compute.".into()]
        }
        Cause::None => {
            vec!["Look at decoding and compute: `warmfs trace merge` puts the job's own trace beside this.".into()]
        }
        cause if ledger.is_pfio() => vec![pfio_advice(cause).into()],
        Cause::Source => source_advice(report, ledger),
        Cause::Http => http_advice(report),
        Cause::Disk => vec![
            "Put --cache-dir on a faster disk, or on one that nothing else is using.".into(),
            format!(
                "Leave more memory free for the page cache{}.",
                if is_server { "" } else { ", or raise --memory-size" }
            ),
        ],
        Cause::Lock if waits_for_file_locks(ledger) => {
            vec!["See the busiest callers for who waits, and hold flock and fcntl locks for less time.".into()]
        }
        Cause::Lock => vec![
            "Run `warmfs prefetch` once before starting jobs that share a cache directory.".into(),
            "Let them read in different orders, so that they fetch different blocks at once.".into(),
        ],
    }
}

/// Small reads, scattered over a large file, each wait for a whole block.
fn amplification_advice(report: &Report) -> Option<String> {
    let asked = report.tiers.values().map(|tier| tier.bytes_read).fold(0, u64::saturating_add);
    let (fetched, set) = (report.source.bytes_awaited, &report.working_set);
    let times = fetched as f64 / asked as f64;
    if asked == 0 || times < AMPLIFIED || fetched - asked < 4 * rules::NEGLIGIBLE_BYTES {
        return None;
    }
    let disk_size = report.settings.as_ref().and_then(|settings| settings.disk_size);
    let remedy = if fetched as f64 > 1.5 * set.bytes as f64 && disk_size.is_none_or(|size| size < set.disk_bytes) {
        format!("Blocks were fetched again and again: --disk-size {} would keep them.", size_flag(set.disk_bytes))
    } else {
        "Small reads each fetched a block. Unless the job comes back for the rest, use --max-file-size 1MiB, \
         which leaves larger files uncached."
            .into()
    };
    Some(format!(
        "The job asked for {} and waited for {} from the source, {times:.0} times as much. {remedy}",
        size(asked),
        size(fetched)
    ))
}

fn source_advice(report: &Report, ledger: &Ledger) -> Vec<String> {
    if ledger[Kind::SourceWrite].all_us > ledger.source_us() / 2.0 {
        return vec![
            "Most of it is writes, which go straight to the source. Keep scratch files on a local disk.".into(),
        ];
    }
    let mut advice = Vec::from_iter(size_advice(report));
    // A live mount checks names with the source whatever its caches hold.
    let is_mostly_lookups = rules::lookup_advice(report.waits.share(report.lookups_us)).is_some();
    let is_only_lookups = report.waits.share(report.lookups_us) > 0.9;
    let has_little_data = is_only_lookups || ledger[Kind::SourceData].all_us < ledger.source_us() / 10.0;
    if !report.is_immutable() && is_mostly_lookups && has_little_data {
        return advice;
    }
    if report.settings.as_ref().is_some_and(|settings| settings.read_ahead.as_deref() == Some("off")) {
        advice.push("Read-ahead is off. With --read-ahead auto, data is fetched before the job asks for it.".into());
    }
    advice.push("Fill the cache before the job starts: `warmfs prefetch --from-trace` takes this trace.".into());
    if report.settings.as_ref().is_some_and(|settings| !settings.remote) {
        advice.push("If other machines read the same files, share one cache with --remote.".into());
    }
    advice
}

fn http_advice(report: &Report) -> Vec<String> {
    let mut advice = Vec::from_iter(size_advice(report));
    let mean = |name: &str| report.operations.get(name).map(|operation| operation.mean_us);
    advice.push(if mean("cache.http:get:body") > mean("cache.http:get:request") {
        "Most of it is receiving bodies: check the bandwidth to the server.".into()
    } else {
        "Most of it passes before the first byte: check the server's load, and the distance to it.".into()
    });
    if mean("source:read").is_some_and(|source| Some(source) < mean("cache.http:get")) {
        advice.push("The source answers faster than the server: drop --remote, or lower --remote-timeout.".into());
    }
    advice
}

fn size_advice(report: &Report) -> Option<String> {
    let settings = report.settings.as_ref()?;
    let now = report.predicted_hit_rates.iter().find(|point| Some(point.cache_size) == settings.disk_size)?;
    let (best, needed) = (report.working_set.repeated_share, size_flag(report.working_set.disk_bytes));
    let mut advice = (best - now.hit_rate >= WORTHWHILE_GAIN).then(|| {
        format!(
            "Raise --disk-size to {needed}: the hit rate would go from {} to {}.",
            percent(now.hit_rate),
            percent(best)
        )
    })?;
    if settings.eviction() == Eviction::Lru && now.epoch_hit_rate - now.hit_rate >= WORTHWHILE_GAIN {
        advice += &format!(" At today's size, --eviction epoch would give {}.", percent(now.epoch_hit_rate));
    }
    Some(advice)
}

/// A size to type after a flag: whole units, and never less than `bytes`.
fn size_flag(bytes: u64) -> String {
    let power = ((bytes / 10).checked_ilog(1024).unwrap_or(0) as usize).min(4);
    format!("{}{}", bytes.div_ceil(1 << (10 * power)), ["", "KiB", "MiB", "GiB", "TiB"][power])
}

fn pfio_advice(cause: Cause) -> &'static str {
    match cause {
        Cause::Http => "Check the cache server's load and the network, or cache on a local disk in front of it.",
        Cause::Disk => "Put the cache file on a faster disk.",
        Cause::Lock => "Each put locks out every reader: fill the cache once, then preserve and preload it.",
        Cause::Source | Cause::None => "Cache the dataset locally, with pfio's file cache or a warmfs mount.",
    }
}
