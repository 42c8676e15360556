//! Names the bottleneck in plain words, with what to try.

use super::Report;
use super::sections::percent;
use super::waits::{Cause, Ledger};
use crate::cache::policy::Eviction;
use crate::text;

/// Two processes that race over the same files take turns fetching, so each one's lock wait tops out
/// near half. Contention is named from this share on, though the source may have the larger one.
const CONTENDED_SHARE: f64 = 0.25;
/// A cause that took less of the run than this is not worth anyone's time.
const NEGLIGIBLE_SHARE: f64 = 0.05;
/// The least gain in hit rate that is worth advising.
const WORTHWHILE_GAIN: f64 = 0.05;

/// Fills in the bottleneck, the verdict and the advice.
pub fn judge(report: &mut Report, ledger: &Ledger) {
    let waits = report.waits;
    let largest = waits.by_cause().into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((Cause::None, 0.0));
    let contended = waits.share(waits.lock_us) >= CONTENDED_SHARE && ledger.is_slow(Cause::Lock);
    let (cause, microseconds) = if contended { (Cause::Lock, waits.lock_us) } else { largest };
    let matters = microseconds >= NEGLIGIBLE_SHARE * report.duration_s * 1e6 && ledger.is_slow(cause);
    report.bottleneck = if matters { cause } else { Cause::None };

    let (total, run) = (text::latency(waits.total_us), text::latency(report.duration_s * 1e6));
    let amount = format!("{} of the {total} spent waiting", percent(waits.share(microseconds)));
    let file_locks = ledger.file_locks.all_us > ledger.other_process.all_us;
    report.verdict = match report.bottleneck {
        Cause::None if waits.total_us == 0.0 => "This trace shows no waiting on warmfs or pfio.".into(),
        Cause::None => format!("No tier or lock holds the job up: requests took {total} in all, over {run}."),
        Cause::Source => format!("The source is the bottleneck: it caused {amount}."),
        Cause::Http => format!("The HTTP cache is the bottleneck: it caused {amount}."),
        Cause::Disk => format!("The cache's disk is the bottleneck: it caused {amount}."),
        Cause::Lock if ledger.is_pfio() => format!("The file cache's lock is the bottleneck: it caused {amount}."),
        Cause::Lock if file_locks => format!("The job's own file locks are the bottleneck: they caused {amount}."),
        Cause::Lock => format!("Contention is the bottleneck: {amount} was for blocks that another was fetching."),
    };
    let is_server = report.operations.keys().all(|name| name.starts_with("serve:"));
    report.advice = match report.bottleneck {
        Cause::None if waits.total_us == 0.0 => {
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
        Cause::Lock if file_locks => {
            vec!["See the busiest callers for who waits, and hold flock and fcntl locks for less time.".into()]
        }
        Cause::Lock => vec![
            "Run `warmfs prefetch` once before starting jobs that share a cache directory.".into(),
            "Let them read in different orders, so that they fetch different blocks at once.".into(),
        ],
    };
    let contention = if file_locks || ledger.is_pfio() { 0.0 } else { waits.share(waits.lock_us) };
    if contention >= NEGLIGIBLE_SHARE && ![Cause::Lock, Cause::None].contains(&report.bottleneck) {
        let share = percent(contention);
        report.advice.push(format!("Another {share} was for blocks that a second mount on this cache was fetching."));
    }
}

fn source_advice(report: &Report, ledger: &Ledger) -> Vec<String> {
    let immutable = report.settings.as_ref().is_some_and(|settings| settings.immutable);
    if ledger.source_writes.all_us > ledger.source_us() / 2.0 {
        return vec![
            "Most of it is writes, which go straight to the source. Keep scratch files on a local disk.".into(),
        ];
    }
    let mut advice = Vec::from_iter(size_advice(report));
    if ledger.source_metadata.all_us > ledger.source_us() / 3.0 && !immutable {
        advice.push(
            "Checking names is a large part. Mount with --immutable if no file is edited in place, or raise --ttl."
                .into(),
        );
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
