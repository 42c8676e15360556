//! One pass over a trace's events, gathering all that a report needs in bounded memory.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde::Deserialize;

use super::attribution::{Attribution, Findings};
use super::event::{Event, SpanArgs};
use super::passes::Passes;
use super::ranking::{Load, Ranking};
use super::remote::RemoteFailures;
use super::replay::Replay;
use super::timeline::Timeline;
use super::waits::Cause;
use super::{Caller, Report, Settings, SlowFile, TierUse, advice, reader, verdict};
use crate::cache::policy::Eviction;
use crate::stats::{Latencies, Op, Tier, read_ahead};

/// Other tools put step numbers in their span names. Those past the limit share one row.
const MAX_OPERATIONS: usize = 1000;
const OTHER_OPERATIONS: &str = "(other)";
const MAX_NAME_LENGTH: usize = 256;
/// Of spans written as a `B` and an `E` event, and of processes that dropped events.
const MAX_TRACKED: usize = 10_000;

/// A latency histogram coarse enough to draw, from 100 ns to 100 s.
#[derive(Clone)]
pub struct Distribution(pub [u64; 9 * Distribution::BINS_PER_DECADE]);

impl Distribution {
    pub const BINS_PER_DECADE: usize = 8;

    /// Where a latency falls, in bins.
    pub fn position(microseconds: f64) -> f64 {
        ((microseconds * 10.0).max(1.0).log10() * Self::BINS_PER_DECADE as f64)
            .min(9.0 * Self::BINS_PER_DECADE as f64 - 0.5)
    }
}

#[derive(Default)]
struct Analysis {
    operations: HashMap<String, (Latencies, Distribution)>,
    /// The track, name and start of each span that awaits its `E` event.
    begun: Vec<(String, String, i64)>,
    extent_ns: Option<(i64, i64)>,
    recorded_ns: u64,
    attribution: Attribution,
    tiers: [Load; 4],
    timeline: Timeline,
    files: Ranking,
    callers: Ranking,
    passes: Passes,
    failed_requests: u64,
    remote_failures: RemoteFailures,
    malformed_spans: u64,
    /// Each process gives a running total.
    dropped: HashMap<String, u64>,
    read_ahead: HashMap<String, read_ahead::Totals>,
    was_resumed: bool,
    ended_early: Option<String>,
    settings: Option<Settings>,
}

impl Default for Distribution {
    fn default() -> Self {
        Self([0; _])
    }
}

/// Reads a trace. Hit rates are also predicted at `cache_sizes`.
pub fn analyse(path: &Path, cache_sizes: &[u64]) -> anyhow::Result<Report> {
    let mut analysis = Analysis::default();
    let envelope = reader::read(path, |event| {
        analysis.event(event);
        Ok(())
    })?;
    Ok(analysis.report(path, envelope.cut_off, cache_sizes))
}

fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_NAME_LENGTH)]
}

impl Analysis {
    fn event(&mut self, event: &Event) {
        let track = || format!("{} {}", shortened(event.process()), shortened(event.thread()));
        match (&*event.phase, event.ts.map(|time| time.nanoseconds), event.dur.map(|time| time.nanoseconds)) {
            ("M", ..) => self.metadata(event),
            ("C", ..) if event.name == "read-ahead bytes" => self.read_ahead(event),
            ("X", Some(start_ns), Some(duration_ns @ 0..)) => {
                self.span(&event.name, event, start_ns, start_ns + duration_ns)
            }
            ("X", ..) => self.malformed_spans += 1,
            ("B", Some(start_ns), _) if self.begun.len() < MAX_TRACKED => {
                self.begun.push((track(), shortened(&event.name).to_owned(), start_ns));
            }
            ("E", Some(end_ns), _) => {
                let track = track();
                if let Some(index) = self.begun.iter().rposition(|begun| begun.0 == track) {
                    let (_, name, start_ns) = self.begun.remove(index);
                    self.span(&name, event, start_ns, end_ns.max(start_ns));
                }
            }
            _ => {}
        }
    }

    fn metadata(&mut self, event: &Event) {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Notice {
            dropped_events: u64,
            reason: String,
            recorded_ns: u64,
        }
        let notice = || event.args::<Notice>().unwrap_or_default();
        match &*event.name {
            "warmfs_settings" if self.settings.is_none() => self.settings = event.args(),
            "warmfs_checkpoint" => self.recorded_ns = self.recorded_ns.max(notice().recorded_ns),
            "warmfs_resumed" => self.was_resumed = true,
            "warmfs_ended_early" => self.ended_early = Some(shortened(&notice().reason).to_owned()),
            "warmfs_dropped" if self.dropped.len() < MAX_TRACKED => {
                self.dropped.insert(shortened(event.process()).to_owned(), notice().dropped_events);
            }
            _ => {}
        }
    }

    fn read_ahead(&mut self, event: &Event) {
        #[derive(Deserialize)]
        struct Sample {
            fetched: u64,
            used: u64,
        }
        if let Some(Sample { fetched, used }) = event.args().filter(|_| self.read_ahead.len() < MAX_TRACKED) {
            let totals = read_ahead::Totals { bytes_fetched: fetched, bytes_used: used, ..Default::default() };
            self.read_ahead.insert(shortened(event.process()).to_owned(), totals);
        }
    }

    fn span(&mut self, name: &str, event: &Event, start_ns: i64, end_ns: i64) {
        let duration_ns = end_ns.abs_diff(start_ns);
        let microseconds = duration_ns as f64 / 1e3;
        let (latencies, distribution) = self.operation(shortened(name));
        latencies.record(duration_ns);
        distribution.0[Distribution::position(microseconds) as usize] += 1;
        let (first, last) = self.extent_ns.unwrap_or((start_ns, end_ns));
        self.extent_ns = Some((first.min(start_ns), last.max(end_ns)));
        if name.starts_with("fs:") {
            let is_known = |tier: &str| Tier::ALL.iter().any(|known| known.name() == tier);
            let args = event.args().filter(|args: &SpanArgs| args.tier.is_none_or(is_known));
            self.malformed_spans += u64::from(args.is_none());
            let args = args.unwrap_or_default();
            let tier = self.request(name, event, &args, start_ns, end_ns);
            self.attribution.request(name, event, &args, tier, (start_ns, end_ns));
        } else {
            self.attribution.work(name, event, (start_ns, end_ns));
        }
        self.remote_failures.add(name, event);
    }

    fn operation(&mut self, mut name: &str) -> &mut (Latencies, Distribution) {
        let is_ours = || Op::ALL.iter().any(|op| op.name() == name);
        if self.operations.len() >= MAX_OPERATIONS && !self.operations.contains_key(name) && !is_ours() {
            name = OTHER_OPERATIONS;
        }
        self.operations.entry(name.to_owned()).or_default()
    }

    /// Counts one request of the kernel's, and returns the tier that answered it.
    fn request(&mut self, name: &str, event: &Event, args: &SpanArgs, start_ns: i64, end_ns: i64) -> Option<Tier> {
        let (path, microseconds) = (args.path_bytes(), end_ns.abs_diff(start_ns) as f64 / 1e3);
        let (is_read, size) = (name == Op::Read.name(), args.size.unwrap_or(0));
        let bytes_read = if is_read { size } else { 0 };
        if !path.is_empty() {
            self.files.add(&path, microseconds, bytes_read);
        }
        if let Some(pid) = args.pid {
            self.callers.add(&pid.to_be_bytes(), microseconds, bytes_read);
        }
        if let Some(errno) = args.errno {
            // Programs look for names that are not there all the time.
            self.failed_requests += u64::from(![libc::ENOENT, libc::ENODATA, libc::ENOSYS].contains(&errno));
            return None;
        }
        let file = (event.process(), &path);
        if name == Op::Open.name() {
            self.passes.open(file, start_ns, size);
        } else if is_read {
            self.passes.read(file, start_ns, args.file_size.unwrap_or(0), args.offset.unwrap_or(0), size);
        }
        let tier = Tier::ALL.into_iter().find(|tier| is_read && Some(tier.name()) == args.tier)?;
        self.tiers[tier as usize].add(microseconds, size);
        self.timeline.add(tier, start_ns, end_ns, size);
        Some(tier)
    }

    fn report(self, path: &Path, cut_off: bool, cache_sizes: &[u64]) -> Report {
        let replay = Replay::new(self.passes);
        let eviction = self.settings.as_ref().map_or(Eviction::Epoch, Settings::eviction);
        let sizes = cache_sizes.iter().copied().chain(self.settings.as_ref().and_then(|settings| settings.disk_size));
        let dropped_events = self.dropped.into_values().fold(0, u64::saturating_add);
        let spans: u64 = self.operations.values().filter_map(|(latencies, _)| Some(latencies.summary()?.count)).sum();
        let has_opens = self.operations.contains_key(Op::Open.name());
        let no_prediction = replay.lack(has_opens, dropped_events as f64 / spans.max(1) as f64);
        let duration_s = self.extent_ns.map_or(0.0, |(first, last)| last.abs_diff(first) as f64 / 1e9);
        let Findings { all, foreground, lookups_us, source_bytes, workers } = self.attribution.finish();
        let read_ahead = self.read_ahead.into_values().fold(read_ahead::Totals::default(), read_ahead::Totals::plus);
        let warnings = [
            self.was_resumed.then(|| {
                format!("the daemon was replaced during {}, and a moment of it may be missing", path.display())
            }),
            cut_off.then(|| reader::cut_off_warning(path)),
            self.ended_early.map(|reason| format!("{} ended before its run did: {reason}", path.display())),
            (self.malformed_spans > 0).then(|| {
                let (path, count) = (path.display(), self.malformed_spans);
                format!("{path} has {count} spans without a usable `ts`, `dur` or `args`, so its totals are low")
            }),
            (dropped_events > 0)
                .then(|| format!("{} lacks {dropped_events} dropped events, so its totals are low", path.display())),
        ];
        let tier_use = |tier: Tier| {
            let Load { requests, bytes_read, wait_us, .. } = self.tiers[tier as usize];
            (tier.name(), TierUse { hits: requests, bytes_read, wait_us })
        };
        let slow_file = |(path, load): (&[u8], Load)| SlowFile {
            path: String::from_utf8_lossy(path).into_owned(),
            path_hex: str::from_utf8(path).is_err().then(|| hex::encode(path)),
            load,
        };
        let caller = |(pid, load): (&[u8], Load)| Some(Caller { pid: u32::from_be_bytes(pid.try_into().ok()?), load });
        let (mut operations, mut distributions) = (BTreeMap::new(), BTreeMap::new());
        for (name, (latencies, distribution)) in self.operations {
            operations.extend(latencies.summary().map(|summary| (name.clone(), summary)));
            distributions.insert(name, distribution);
        }
        let mut report = Report {
            trace: path.display().to_string(),
            bottleneck: Cause::None,
            verdict: String::new(),
            advice: Vec::new(),
            warnings: warnings.into_iter().flatten().collect(),
            duration_s,
            recorded_s: duration_s.max(self.recorded_ns as f64 / 1e9),
            workers,
            dropped_events,
            failed_requests: self.failed_requests,
            cut_off,
            waits: foreground.waits(),
            lookups_us,
            lock_against_io: all.lock_against_io(),
            tiers: Tier::ALL.into_iter().map(tier_use).collect(),
            source: source_bytes,
            read_ahead,
            operations,
            slowest_files: self.files.longest().into_iter().map(slow_file).collect(),
            slowest_files_approximate: self.files.approximate,
            busiest_callers: self.callers.longest().into_iter().filter_map(caller).collect(),
            predicted_hit_rates: if no_prediction.is_none() { replay.predictions(eviction, sizes) } else { Vec::new() },
            no_prediction,
            working_set: replay.working_set,
            settings: self.settings,
            distributions,
            timeline: self.timeline,
        };
        report.bottleneck = verdict::bottleneck(&report, &foreground);
        report.verdict = verdict::verdict(&report, &foreground);
        // First, since it may be why the source was read at all.
        report.advice = self.remote_failures.advice().into_iter().chain(advice::advice(&report, &foreground)).collect();
        report
    }
}
