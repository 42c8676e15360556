//! The rules of advice, which `warmfs report` and the closing lines of `warmfs run` share.
//!
//! A rule names a cause and what ends it. None advises what was passed, and one that gives up a check says so.
//! A test in tests/suite/report follows each, and finds the cause gone.

use super::evidence::{Evidence, NEGLIGIBLE_SHARE};
use super::waits::{Cause, Kind};
use crate::stats::Op;
use crate::text::{latency, percent, size};

/// A job that waited less than this, all threads together, is not worth a change of flags.
const NEGLIGIBLE_WAIT_US: f64 = 250_000.0;
/// Less than this is no burden on a source.
const NEGLIGIBLE_BYTES: u64 = 1 << 20;
/// A job that opens fewer files reads no dataset: it lists a directory, or loads a checkpoint.
const MANY_FILES: u64 = 100;
/// The least gain in hit rate that is worth advising.
const WORTHWHILE_GAIN: f64 = 0.05;
/// No local SSD takes this long for an entry.
const SLOW_DISK_US: f64 = 3000.0;
/// What an entry may take on the disk beyond its bytes.
const ENTRY_OVERHEAD: u64 = 8 << 10;

/// The more a remedy is likely to gain, the earlier it stands.
const RULES: [fn(&Evidence) -> Option<String>; 13] = [
    writes,
    lookahead,
    cache_too_small,
    names_on_a_live_mount,
    checks_on_an_immutable_mount,
    unused_read_ahead,
    slow_remote,
    slow_disk,
    file_locks,
    contention,
    cold_cache,
    no_remote,
    pfio,
];

pub fn advice(evidence: &Evidence) -> Vec<String> {
    // A tier that fails is a fault, whether or not this job felt it.
    let mut advice = Vec::from_iter(evidence.failure.clone());
    if evidence.bottleneck != Cause::None && evidence.waits().total_us >= NEGLIGIBLE_WAIT_US {
        advice.extend(RULES.iter().filter_map(|rule| rule(evidence)));
    }
    advice
}

fn is_mostly_writes(evidence: &Evidence) -> bool {
    evidence.bottleneck == Cause::Source && evidence.times[Kind::SourceWrite].all_us > evidence.times.source_us() / 2.0
}

/// Whether the job waited for what only a fetch from elsewhere, or a check there, could give it.
fn waited_for_reading(evidence: &Evidence) -> bool {
    matches!(evidence.bottleneck, Cause::Source | Cause::Http) && !is_mostly_writes(evidence)
}

/// Whether the source's bytes, and not only its names, are what the job lacked.
fn waited_for_source_data(evidence: &Evidence) -> bool {
    let has_data = evidence.times[Kind::SourceData].all_us >= evidence.times.source_us() / 10.0;
    evidence.bottleneck == Cause::Source && !is_mostly_writes(evidence) && has_data && evidence.lookup_share() <= 0.9
}

fn writes(evidence: &Evidence) -> Option<String> {
    let advice = "Most of the waiting was for writes, which go straight to the source. \
                  Write to a local disk what need not outlive the job.";
    is_mostly_writes(evidence).then(|| advice.into())
}

fn lookahead(evidence: &Evidence) -> Option<String> {
    let hints = evidence.read_ahead;
    let was_passed = evidence.flags?.lookahead;
    if !waited_for_reading(evidence) {
        return None;
    }
    if hints.hinted_files > 0 {
        return unread_hints(evidence).or_else(|| late_hints(evidence));
    }
    if was_passed {
        let why = "Lookahead could not help: no DataLoader named a file. It needs a dataset with an index, \
                   whose samples are files. Any other can call warmfs.hint().";
        return Some(why.into());
    }
    let advice = "PyTorch waited for its files. With `warmfs run --lookahead`, each DataLoader's are fetched \
                  before it asks.";
    evidence.pytorch_waited.then(|| advice.into())
}

fn unread_hints(evidence: &Evidence) -> Option<String> {
    let hints = evidence.read_ahead;
    let advice = "No hint matched a read. Name the files exactly as the job opens them, with no newline at the end. \
                  A file that has just changed is not fetched ahead.";
    (hints.hinted_ready == 0 && hints.hinted_late == 0).then(|| advice.into())
}

fn late_hints(evidence: &Evidence) -> Option<String> {
    let (flags, hints) = (evidence.flags?, evidence.read_ahead);
    if hints.hinted_late <= hints.hinted_ready / 4 {
        return None;
    }
    let fits_on_disk = has_room(evidence) && flags.disk_size.is_none_or(|cap| hints.bytes_fetched <= cap);
    let remote_would_serve = flags.remote && evidence.bottleneck == Cause::Source;
    let remedy = if fits_on_disk || remote_would_serve {
        "Run `warmfs prefetch` on its directory beforehand."
    } else {
        "Later passes need a disk cache that holds them all."
    };
    Some(format!(
        "{} hinted files came late: the job takes them faster than they can be fetched. {remedy}",
        hints.hinted_late
    ))
}

/// Whether there is a disk cache, and no sign that it is too small.
fn has_room(evidence: &Evidence) -> bool {
    evidence.flags.is_some_and(|flags| flags.disk_size != Some(0)) && cache_too_small(evidence).is_none()
}

fn cache_too_small(evidence: &Evidence) -> Option<String> {
    if !waited_for_reading(evidence) {
        return None;
    }
    let bytes = evidence.distinct_bytes_without_room;
    if bytes < NEGLIGIBLE_BYTES {
        return predicted_gain(evidence);
    }
    // Only its replay tells a trace's repeated reads from the first.
    let remedy = predicted_gain(evidence).or_else(|| more_room(evidence))?;
    Some(format!("The disk cache was full, and kept {} out. {remedy}", size(bytes)))
}

/// A full cache keeps what it has, which may be another job's.
fn more_room(evidence: &Evidence) -> Option<String> {
    let remedy = match evidence.flags?.disk_size {
        Some(cap) => {
            let overhead = evidence.count(Op::DiskPut).saturating_mul(ENTRY_OVERHEAD);
            let of_all_epochs = evidence.bytes_without_room.saturating_add(overhead) as f64;
            let share = evidence.distinct_bytes_without_room as f64 / evidence.bytes_without_room as f64;
            let enough = cap.saturating_add((of_all_epochs * share) as u64);
            format!("raise --disk-size to {}", size_flag(enough))
        }
        None => "move it to a disk with more room".into(),
    };
    Some(format!("Make room with `warmfs cache clear`, or {remedy}."))
}

fn predicted_gain(evidence: &Evidence) -> Option<String> {
    let (flags, (working_set, predictions)) = (evidence.flags?, evidence.replayed?);
    let now = predictions.iter().find(|point| Some(point.cache_size) == flags.disk_size)?;
    if working_set.repeated_share - now.hit_rate < WORTHWHILE_GAIN {
        return None;
    }
    let mut advice = format!(
        "Raise --disk-size to {}: the hit rate would go from {} to {}.",
        size_flag(working_set.disk_bytes),
        percent(now.hit_rate),
        percent(working_set.repeated_share)
    );
    if now.epoch_hit_rate - now.hit_rate >= WORTHWHILE_GAIN {
        advice += &format!(" At today's size, --eviction epoch would give {}.", percent(now.epoch_hit_rate));
    }
    Some(advice)
}

/// A size to type after a flag: whole units, and never less than `bytes`.
fn size_flag(bytes: u64) -> String {
    let power = ((bytes / 10).checked_ilog(1024).unwrap_or(0) as usize).min(4);
    format!("{}{}", bytes.div_ceil(1 << (10 * power)), ["", "KiB", "MiB", "GiB", "TiB"][power])
}

fn is_mostly_lookups(evidence: &Evidence) -> bool {
    evidence.bottleneck == Cause::Source && evidence.lookup_share() >= 0.5
}

fn names_on_a_live_mount(evidence: &Evidence) -> Option<String> {
    let reads_a_dataset = evidence.count(Op::Open) >= MANY_FILES && !evidence.changed_files();
    (!evidence.flags?.immutable && reads_a_dataset && is_mostly_lookups(evidence)).then(|| {
        format!(
            "Checking names took {} of the waiting. If no file changes while the job runs, use --immutable: \
             it checks each once, so it misses later changes, and refuses writes.",
            percent(evidence.lookup_share())
        )
    })
}

fn checks_on_an_immutable_mount(evidence: &Evidence) -> Option<String> {
    let flags = evidence.flags?;
    let checks = evidence.count(Op::SourceStat);
    // Until listings and data are stored, there is nothing to trust.
    let is_warm = evidence.count(Op::SourceList) == 0 && evidence.count(Op::SourceRead) < checks / 10;
    let could_skip_checks = flags.immutable && !flags.trust_listings && !evidence.changed_files();
    (could_skip_checks && is_warm && checks >= MANY_FILES && is_mostly_lookups(evidence)).then(|| {
        format!(
            "Checking files took {} of the waiting. If none is ever edited in place, use --trust-listings: \
             it checks only directories, so it misses such an edit, even one made before the job.",
            percent(evidence.lookup_share())
        )
    })
}

fn unused_read_ahead(evidence: &Evidence) -> Option<String> {
    let (flags, totals) = (evidence.flags?, evidence.read_ahead);
    let is_wasted = totals.bytes_unused() >= NEGLIGIBLE_BYTES && totals.bytes_unused() > totals.bytes_used;
    if !is_wasted || totals.hinted_files > 0 {
        return None;
    }
    // `sequential` ends only the guesses across files, and those fetch few blocks of each.
    let fetched_many_files = evidence.count(Op::SourceRead) <= 2 * evidence.count(Op::SourceOpen);
    let mode = match flags.read_ahead.as_deref()? {
        "off" => return None,
        "auto" if flags.immutable && fetched_many_files => "sequential",
        _ => "off",
    };
    Some(format!(
        "Of the {} read ahead, {} went unused. Unless a later job reads it, use --read-ahead {mode}.",
        size(totals.bytes_fetched),
        size(totals.bytes_unused())
    ))
}

fn slow_remote(evidence: &Evidence) -> Option<String> {
    let get_us = evidence.mean_us(Op::HttpGet).filter(|_| evidence.bottleneck == Cause::Http)?;
    let remedy = if evidence.mean_us(Op::SourceRead).is_some_and(|read_us| read_us < get_us) {
        "The source answers sooner, so go without the remote"
    } else if evidence.mean_us(Op::HttpGetBody) > evidence.mean_us(Op::HttpGetRequest) {
        "Most of that is the body, so it needs more bandwidth"
    } else {
        "Most of that is before the first byte, so it needs a nearer or less busy server"
    };
    Some(format!("The remote takes {} for an entry. {remedy}.", latency(get_us)))
}

fn slow_disk(evidence: &Evidence) -> Option<String> {
    let get_us = evidence.mean_us(Op::DiskGet).or(evidence.mean_us(Op::ServeGet))?;
    (evidence.bottleneck == Cause::Disk && get_us >= SLOW_DISK_US).then(|| {
        format!("The cache's disk takes {} for an entry. Move the cache to a faster or less busy one.", latency(get_us))
    })
}

fn file_locks(evidence: &Evidence) -> Option<String> {
    let advice = "The job's processes wait for each other's flock and fcntl locks. Hold them for less time.";
    (evidence.bottleneck == Cause::Lock && evidence.times.waits_for_file_locks()).then(|| advice.into())
}

fn contention(evidence: &Evidence) -> Option<String> {
    let share = evidence.waits().share(evidence.waits().lock_us);
    let is_about_blocks = !evidence.times.waits_for_file_locks() && !evidence.times.is_pfio();
    (is_about_blocks && share >= NEGLIGIBLE_SHARE).then(|| {
        format!(
            "{} of the waiting was for blocks that another job on this cache was fetching. \
             Run `warmfs prefetch` once before them.",
            percent(share)
        )
    })
}

fn cold_cache(evidence: &Evidence) -> Option<String> {
    let advice = "Fill the cache before the job starts: `warmfs prefetch --from-trace` takes this trace.";
    (evidence.replayed.is_some() && has_room(evidence) && waited_for_source_data(evidence)).then(|| advice.into())
}

/// Every first job waits for the source, so this is no matter for its closing lines.
fn no_remote(evidence: &Evidence) -> Option<String> {
    let advice = "If other machines read the same files, share one cache with --remote.";
    (evidence.replayed.is_some() && !evidence.flags?.remote && waited_for_source_data(evidence)).then(|| advice.into())
}

fn pfio(evidence: &Evidence) -> Option<String> {
    let advice = match evidence.bottleneck {
        Cause::Http => "Check the cache server's load and the network, or cache on a local disk in front of it.",
        Cause::Disk => "Put the cache file on a faster disk.",
        Cause::Lock => "Each put locks out every reader: fill the cache once, then preserve and preload it.",
        Cause::Source | Cause::None => "Cache the dataset locally, with pfio's file cache or a warmfs mount.",
    };
    evidence.times.is_pfio().then(|| advice.into())
}
