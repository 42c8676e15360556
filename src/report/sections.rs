//! A report as titled tables, and those as text for a terminal.

use std::collections::BTreeSet;

use super::ranking::Load;
use super::{Report, change_percent};
use crate::stats::{LatencySummary, Op, Tier};
use crate::text::{self, latency, percent, printable, size};

pub struct Section {
    pub title: &'static str,
    pub note: String,
    /// The first is the header. Names from the trace are already printable.
    pub rows: Vec<Vec<String>>,
}

fn section(title: &'static str, note: &str, header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Section {
    let header = header.iter().map(|&cell| cell.to_owned()).collect();
    Section { title, note: note.to_owned(), rows: [header].into_iter().chain(rows).collect() }
}

fn load_row(name: String, load: &Load) -> Vec<String> {
    vec![name, load.requests.to_string(), size(load.bytes_read), latency(load.wait_us), latency(load.max_us)]
}

/// A figure before and after, and its change.
fn compared(before: Option<f64>, after: Option<f64>, show: fn(f64) -> String) -> [String; 3] {
    let change = before.zip(after).and_then(|(before, after)| change_percent(before, after));
    [before.map(show), after.map(show), change.map(|change| format!("{change:+.1}%"))]
        .map(|cell| cell.unwrap_or("-".into()))
}

impl Report {
    pub fn text(&self, baseline: Option<&Report>) -> String {
        let mut text = format!("{}\n", self.verdict);
        for advice in &self.advice {
            text += &format!("  - {advice}\n");
        }
        text += &format!("\n{}\n", self.overview());
        text.extend(self.basis().map(|basis| basis + "\n"));
        for Section { title, note, rows } in self.sections(baseline) {
            let note = if note.is_empty() { note } else { format!("{note}\n") };
            text += &format!("\n== {title} ==\n{note}{}", text::table(&rows));
        }
        text
    }

    pub(super) fn overview(&self) -> String {
        let spans: u64 = self.operations.values().map(|operation| operation.count).sum();
        format!(
            "{}: {spans} spans over {}, {} dropped events, {} failed requests",
            printable(&self.trace),
            latency(self.duration_s * 1e6),
            self.dropped_events,
            self.failed_requests,
        )
    }

    /// Those that have something to show.
    pub(super) fn sections(&self, baseline: Option<&Report>) -> Vec<Section> {
        let mut sections = Vec::new();
        if let Some(baseline) = baseline {
            sections.extend([self.totals_against(baseline), self.operations_against(baseline)]);
        }
        sections.extend([self.causes(), self.tiers(), self.source_reads(), self.hints()]);
        sections.extend([self.lock_against_io(), self.cache_sizes()]);
        sections.extend([self.operations(), self.files(), self.callers()]);
        sections.retain(|section| section.rows.len() > 1);
        sections
    }

    fn causes(&self) -> Section {
        let causes = self.waits.by_cause().into_iter().filter(|_| self.waits.total_us > 0.0);
        let rows =
            causes.map(|(cause, time)| vec![cause.label().into(), latency(time), percent(self.waits.share(time))]);
        let note = "Summed over threads. \"other\" is the memory tier and warmfs itself.";
        section("Where the waiting went", note, &["cause", "time", "share"], rows)
    }

    fn tiers(&self) -> Section {
        let total: f64 = self.tiers.values().map(|tier| tier.bytes_read as f64).sum();
        let rows = Tier::ALL.into_iter().filter(|_| total > 0.0).map(|tier| {
            let of = &self.tiers[tier.name()];
            let share = percent(of.bytes_read as f64 / total);
            vec![tier.name().into(), of.hits.to_string(), size(of.bytes_read), share, latency(of.wait_us)]
        });
        let note = "What programs asked for. Reads that the page cache answered never reach warmfs.";
        section("Reads by tier", note, &["tier", "hits", "bytes", "share", "time"], rows)
    }

    fn source_reads(&self) -> Section {
        let (source, ahead) = (self.source, self.read_ahead);
        let from_source =
            [("sent by the source", source.bytes_read), ("of that, while a request waited", source.bytes_awaited)];
        let read_ahead = [("read ahead", ahead.bytes_fetched), ("of that, used", ahead.bytes_used)];
        let rows = [from_source, read_ahead].into_iter().filter(|pair| pair[0].1 > 0).flatten();
        let note = "Prefetch counts only in the first. Read-ahead may come from the remote.";
        section(
            "Source and read-ahead",
            note,
            &["", "bytes"],
            rows.map(|(label, bytes)| vec![label.into(), size(bytes)]),
        )
    }

    fn hints(&self) -> Section {
        let hints = self.read_ahead;
        let counts =
            [("hinted", hints.hinted_files), ("ready in time", hints.hinted_ready), ("late", hints.hinted_late)];
        let rows = counts.into_iter().filter(|_| hints.hinted_files > 0);
        let rows = rows.map(|(label, count)| vec![label.into(), count.to_string()]);
        section("Hints", "From lookahead, warmfs.hint and `prefetch --follow`.", &["", "files"], rows)
    }

    fn lock_against_io(&self) -> Section {
        let times = self.lock_against_io.into_iter().flat_map(|times| {
            [
                ("lock: another reader's fetch", times.other_reader_us),
                ("lock: another process's fetch", times.other_process_us),
                ("lock: flock and fcntl", times.file_locks_us),
                ("queue: a worker or a buffer", times.queue_us),
                ("I/O: disk", times.disk_us),
                ("I/O: http", times.http_us),
                ("I/O: source", times.source_us),
            ]
        });
        let rows = times.map(|(label, time)| vec![label.into(), latency(time)]);
        section("Lock wait against I/O", "Read-ahead and prefetch included.", &["spent in", "time"], rows)
    }

    fn cache_sizes(&self) -> Section {
        let set = &self.working_set;
        let traced_size = self.settings.as_ref().and_then(|settings| settings.disk_size);
        let meaning = self.no_prediction.unwrap_or(if self.operations.contains_key(Op::Open.name()) {
            "Rates are shares of all bytes read, starting from an empty cache."
        } else {
            "Rates are shares of the bytes that got past the page cache, starting from an empty cache."
        });
        let note = format!(
            "The working set is {}{} in {} files{}, and needs {} of disk.\n{meaning}",
            if set.sampled { "about " } else { "" },
            size(set.bytes),
            set.files,
            if set.partial { " (in the first part of this long trace)" } else { "" },
            size(set.disk_bytes),
        );
        let rows = self.predicted_hit_rates.iter().map(|point| {
            let mark = if Some(point.cache_size) == traced_size { " (as traced)" } else { "" };
            vec![size(point.cache_size) + mark, percent(point.epoch_hit_rate), percent(point.lru_hit_rate)]
        });
        let mut rows: Vec<_> = rows.collect();
        if self.no_prediction.is_some() && set.files > 0 {
            rows = vec![["any", "unknown", "unknown"].map(String::from).to_vec()];
        }
        section("Predicted hit rate", &note, &["--disk-size", "epoch", "lru"], rows)
    }

    fn operations(&self) -> Section {
        let rows = self.operations.iter().map(|(name, of)| {
            let times = [of.min_us, of.p50_us, of.p95_us, of.p99_us, of.max_us, of.mean_us].map(latency);
            [printable(name), of.count.to_string()].into_iter().chain(times).collect()
        });
        section("Operations", "", &["operation", "count", "min", "p50", "p95", "p99", "max", "mean"], rows)
    }

    fn files(&self) -> Section {
        let rows = self.slowest_files.iter().map(|file| {
            let bytes = file.path_hex.as_ref().and_then(|digits| hex::decode(digits).ok());
            load_row(bytes.map_or_else(|| printable(&file.path), |bytes| bytes.escape_ascii().to_string()), &file.load)
        });
        let note =
            if self.slowest_files_approximate { "Too many files to count them all: totals may be low." } else { "" };
        section("Slowest files", note, &["file", "requests", "read", "time", "longest"], rows)
    }

    fn callers(&self) -> Section {
        let rows = self.busiest_callers.iter().map(|caller| load_row(caller.pid.to_string(), &caller.load));
        section("Busiest callers", "", &["pid", "requests", "read", "time", "longest"], rows)
    }

    fn totals_against(&self, baseline: &Report) -> Section {
        let row = |label: String, before: f64, after: f64, show| {
            [label].into_iter().chain(compared(Some(before), Some(after), show)).collect::<Vec<_>>()
        };
        let mut rows = vec![
            row("duration".into(), baseline.duration_s * 1e6, self.duration_s * 1e6, latency),
            row("a worker's time waiting".into(), baseline.workers.waiting_share, self.workers.waiting_share, percent),
            row("waiting".into(), baseline.waits.total_us, self.waits.total_us, latency),
        ];
        for ((cause, before), (_, after)) in baseline.waits.by_cause().into_iter().zip(self.waits.by_cause()) {
            rows.push(row(format!("waiting: {}", cause.label()), before, after, latency));
        }
        for tier in Tier::ALL.map(Tier::name) {
            let [before, after] = [baseline, self].map(|report| report.tiers[tier].bytes_read as f64);
            rows.push(row(format!("read from {tier}"), before, after, |bytes| size(bytes as u64)));
        }
        let note = format!("{}\n{}", baseline.overview(), baseline.verdict);
        section("Against the baseline", &note, &["", "baseline", "this trace", "change"], rows)
    }

    fn operations_against(&self, baseline: &Report) -> Section {
        let names: BTreeSet<&String> = baseline.operations.keys().chain(self.operations.keys()).collect();
        let rows = names.into_iter().map(|name| {
            let cells = |figure: fn(&LatencySummary) -> f64, show| {
                compared(baseline.operations.get(name).map(figure), self.operations.get(name).map(figure), show)
            };
            let count = cells(|of| of.count as f64, (|count| count.to_string()) as fn(f64) -> String);
            let figures = [
                count,
                cells(|of| of.p50_us, latency),
                cells(|of| of.p99_us, latency),
                cells(|of| of.mean_us, latency),
            ];
            [printable(name)].into_iter().chain(figures.into_iter().flatten()).collect()
        });
        let header = [
            "operation",
            "count",
            "now",
            "change",
            "p50",
            "now",
            "change",
            "p99",
            "now",
            "change",
            "mean",
            "now",
            "change",
        ];
        section("Operations against the baseline", "", &header, rows)
    }
}
