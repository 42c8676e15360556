//! One pass over a trace's events, gathering all that a report needs in bounded memory.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde::Deserialize;

use super::attribution::{Attribution, Findings};
use super::event::{Event, SpanArgs};
use super::evidence::{self, Evidence};
use super::passes::Passes;
use super::ranking::{Load, Ranking};
use super::remote::RemoteFailures;
use super::replay::Replay;
use super::timeline::Timeline;
use super::waits::Cause;
use super::{Caller, Report, SlowFile, TierUse, advice, reader, verdict};
use crate::cache::policy::Eviction;
use crate::stats::{Flags, Latencies, Op, Tier, read_ahead};
use crate::text::required_whole;
use crate::trace::read_ahead_sample::{self, ReadAheadSample};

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
    bytes_without_room: u64,
    pytorch_waited: bool,
    directories: Vec<String>,
    was_resumed: bool,
    ended_early: Option<String>,
    settings: Option<Flags>,
    /// Notices and counters of our own that cannot be read.
    malformed_notices: u64,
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
            ("C", ..) if event.name == read_ahead_sample::NAME => self.read_ahead(event),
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
            #[serde(deserialize_with = "required_whole")]
            dropped_events: u64,
            reason: String,
            #[serde(deserialize_with = "required_whole")]
            recorded_ns: u64,
            #[serde(deserialize_with = "required_whole")]
            bytes_without_room: u64,
            pytorch_waited: bool,
        }
        match &*event.name {
            "warmfs_settings" if self.settings.is_none() => {
                self.directories = event.directories().unwrap_or_default();
                // A server's settings name no source, and none of the flags that advice is about.
                self.settings = self.own_args(event).filter(|flags: &Flags| !flags.source.is_empty());
            }
            "warmfs_checkpoint" => {
                let notice: Notice = self.own_args(event).unwrap_or_default();
                self.recorded_ns = self.recorded_ns.max(notice.recorded_ns);
                self.bytes_without_room = self.bytes_without_room.max(notice.bytes_without_room);
                self.pytorch_waited |= notice.pytorch_waited;
            }
            "warmfs_resumed" => self.was_resumed = true,
            "warmfs_ended_early" => {
                let notice: Notice = self.own_args(event).unwrap_or_default();
                self.ended_early = Some(shortened(&notice.reason).to_owned());
            }
            "warmfs_dropped" if self.dropped.len() < MAX_TRACKED => {
                let notice: Notice = self.own_args(event).unwrap_or_default();
                self.dropped.insert(shortened(event.process()).to_owned(), notice.dropped_events);
            }
            _ => {}
        }
    }

    fn read_ahead(&mut self, event: &Event) {
        if let Some(sample) = self.own_args::<ReadAheadSample>(event)
            && self.read_ahead.len() < MAX_TRACKED
        {
            self.read_ahead.insert(shortened(event.process()).to_owned(), sample.into());
        }
    }

    /// The `args` of an event that only warmfs writes, so that another shape is worth a warning.
    fn own_args<'a, T: Deserialize<'a>>(&mut self, event: &Event<'a>) -> Option<T> {
        let args = event.args();
        self.malformed_notices += u64::from(args.is_none());
        args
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
            self.fetch(name, event, start_ns, end_ns);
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
        let path = args.path_bytes();
        let microseconds = end_ns.abs_diff(start_ns) as f64 / 1e3;
        let is_read = name == Op::Read.name();
        let size = args.size.unwrap_or(0);
        let bytes_read = if is_read { size } else { 0 };
        if !path.is_empty() {
            let name: Cow<[u8]> = match self.directories.get(args.directory()) {
                Some(directory) if self.directories.len() > 1 => [directory.as_bytes(), &path].join(&b'/').into(),
                _ => Cow::Borrowed(&path),
            };
            self.files.add(&name, microseconds, bytes_read);
        }
        if let Some(pid) = args.pid {
            self.callers.add(&pid.to_be_bytes(), microseconds, bytes_read);
        }
        if let Some(errno) = args.errno {
            // Programs look for names that are not there all the time.
            self.failed_requests += u64::from(![libc::ENOENT, libc::ENODATA, libc::ENOSYS].contains(&errno));
            return None;
        }
        let file = (event.process(), args.directory(), &path);
        if name == Op::Open.name() {
            self.passes.open(file, start_ns, size);
        } else if is_read {
            self.passes.read(file, start_ns, args.file_size.unwrap_or(0), args.offset.unwrap_or(0), size);
        }
        let tier = Tier::ALL.into_iter().find(|tier| is_read && Some(tier.name()) == args.tier)?;
        self.tiers[tier as usize].add(microseconds, size);
        if tier <= Tier::Disk {
            self.timeline.add(tier, start_ns, end_ns, size);
        }
        Some(tier)
    }

    /// Counts what the source or the remote really sent, which may be far more than was asked for.
    fn fetch(&mut self, name: &str, event: &Event, start_ns: i64, end_ns: i64) {
        let tier = match name {
            _ if name == Op::SourceRead.name() => Tier::Source,
            _ if name == Op::HttpGet.name() => Tier::Http,
            _ => return,
        };
        let Some(args) = event.args::<SpanArgs>() else {
            self.malformed_spans += 1;
            return;
        };
        let Some(size) = args.size else { return };
        self.timeline.add(tier, start_ns, end_ns, size);
        if let Some(offset) = args.offset {
            self.passes.fetch((event.process(), args.directory(), &args.path_bytes()), offset, size);
        }
    }

    fn dropped_events(&self) -> u64 {
        self.dropped.values().copied().fold(0, u64::saturating_add)
    }

    fn warnings(&self, path: &Path, cut_off: bool) -> Vec<String> {
        let name = path.display();
        let mut warnings = Vec::new();
        if self.was_resumed {
            warnings.push(format!("the daemon was replaced during {name}, and a moment of it may be missing"));
        }
        if cut_off {
            warnings.push(reader::cut_off_warning(path));
        }
        if let Some(reason) = &self.ended_early {
            warnings.push(format!("{name} ended before its run did: {reason}"));
        }
        if let count @ 1.. = self.malformed_spans {
            warnings.push(format!(
                "{name} has {count} spans without a usable `ts`, `dur` or `args`, so its totals are low"
            ));
        }
        if let count @ 1.. = self.malformed_notices {
            warnings
                .push(format!("{name} has {count} settings or counters that cannot be read, so advice may be wrong"));
        }
        if let count @ 1.. = self.dropped_events() {
            warnings.push(format!("{name} lacks {count} dropped events, so its totals are low"));
        }
        warnings
    }

    fn report(self, path: &Path, cut_off: bool, cache_sizes: &[u64]) -> Report {
        let warnings = self.warnings(path, cut_off);
        let dropped_events = self.dropped_events();
        let replay = Replay::new(self.passes);
        let eviction = self.settings.as_ref().and_then(|flags| clap::ValueEnum::from_str(&flags.eviction, true).ok());
        let eviction = eviction.unwrap_or(Eviction::Epoch);
        let sizes = cache_sizes.iter().copied().chain(self.settings.as_ref().and_then(|settings| settings.disk_size));
        let spans: u64 = self.operations.values().filter_map(|(latencies, _)| Some(latencies.summary()?.count)).sum();
        let has_opens = self.operations.contains_key(Op::Open.name());
        let no_prediction = replay.why_no_prediction(has_opens, dropped_events as f64 / spans.max(1) as f64);
        let duration_s = self.extent_ns.map_or(0.0, |(first, last)| last.abs_diff(first) as f64 / 1e9);
        let Findings { all, foreground, source_bytes, workers } = self.attribution.finish();
        let read_ahead = self.read_ahead.into_values().fold(read_ahead::Totals::default(), read_ahead::Totals::plus);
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
            warnings,
            duration_s,
            recorded_s: duration_s.max(self.recorded_ns as f64 / 1e9),
            workers,
            dropped_events,
            failed_requests: self.failed_requests,
            cut_off,
            waits: foreground.waits(),
            lookups_us: evidence::lookups_us(&operations),
            lock_against_io: all.lock_against_io(),
            tiers: Tier::ALL.into_iter().map(tier_use).collect(),
            source: source_bytes,
            read_ahead,
            bytes_without_room: self.bytes_without_room,
            pytorch_waited: self.pytorch_waited,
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
        if report.is_slowed() {
            report.bottleneck = evidence::bottleneck(&foreground, report.workers.waiting_share);
        }
        report.verdict = verdict::verdict(&report, &foreground);
        report.advice = advice::advice(&Evidence {
            flags: report.settings.as_ref(),
            times: &foreground,
            bottleneck: report.bottleneck,
            operations: &report.operations,
            read_ahead,
            bytes_without_room: report.bytes_without_room,
            distinct_bytes_without_room: report.bytes_without_room,
            pytorch_waited: report.pytorch_waited,
            failure: self.remote_failures.advice(),
            replayed: Some((&report.working_set, &report.predicted_hit_rates)),
        });
        report
    }
}
