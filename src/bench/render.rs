//! A report as text for people.

use std::collections::BTreeMap;

use super::PROFILERS;
use super::report::{Baseline, Epoch, Report};
use crate::stats::Tier;
use crate::text::{latency, printable, size, table};

const SHOWN_SPECS: usize = 10;
const SHOWN_SPEC_CHARACTERS: usize = 400;

pub fn render(report: &Report) -> String {
    let sections = [overall(report), epochs(report), tiers(report), samples(report), specs(report)];
    let mut sections = Vec::from(sections);
    if let Some(baseline) = &report.baseline {
        sections.extend([overall(&baseline.report), ratios(report, baseline)]);
    }
    sections.retain(|section| !section.is_empty());
    sections.join("\n")
}

fn overall(report: &Report) -> String {
    let mut lines = vec![
        ("build time", time(report.build_time_s)),
        ("total time", time(report.total_time_s)),
        ("steps", report.total_steps.to_string()),
        ("steps/s", number(report.steps_per_s)),
    ];
    match (report.throughput, report.samples_per_s) {
        (Some(read), _) => lines.extend([
            ("read", format!("{} files, {}", read.files, size(read.bytes))),
            ("files/s", number(read.files_per_s)),
            ("MB/s", number(read.megabytes_per_s)),
        ]),
        (None, Some(rate)) => lines.push(("samples/s", number(rate))),
        (None, None) if report.total_steps > 0 => {
            lines.push(("samples/s", "unknown: the batches have no one shape and leading dimension".into()));
        }
        (None, None) => {}
    }
    if let Some(of) = report.step_latency {
        let [min, p50, p95, p99, mean] = [of.min_us, of.p50_us, of.p95_us, of.p99_us, of.mean_us].map(latency);
        lines.push(("step latency", format!("min {min}, p50 {p50}, p95 {p95}, p99 {p99}, mean {mean}")));
    }
    let mark = if report.is_partial { " (partial: the run did not finish)" } else { "" };
    let lines: String = lines.iter().map(|(name, value)| format!("  {name:<14}{value}\n")).collect();
    format!("{}{mark}\n{lines}", printable(&report.loader))
}

fn epochs(report: &Report) -> String {
    let mut header = vec!["epoch", "steps", "sample points", "iterator creation", "iteration", "steps/s"];
    header.extend(report.throughput.iter().flat_map(|_| ["files/s", "MB/s"]));
    let rows = numbered(report).map(|(name, epoch)| {
        let mut row = vec![name, epoch.steps.to_string(), epoch.samples.len().to_string()];
        row.extend([time(epoch.iterator_creation_s), time(epoch.iteration_s), number(epoch.steps_per_s)]);
        row.extend(epoch.throughput.iter().flat_map(|read| [read.files_per_s, read.megabytes_per_s].map(number)));
        row
    });
    titled_table(&header, rows)
}

fn tiers(report: &Report) -> String {
    let rows = numbered(report).filter_map(|(name, epoch)| {
        let tiers = epoch.tiers.as_ref()?;
        let served: u64 = tiers.values().map(|tier| tier.bytes_read).sum();
        let unseen = epoch.throughput.map_or("-".into(), |read| size(read.bytes.saturating_sub(served)));
        let hits = Tier::ALL.iter().filter_map(|tier| tiers.get(tier.name()));
        let hits = hits.map(|tier| format!("{} ({})", tier.hits, size(tier.bytes_read)));
        Some([format!("epoch {name}"), unseen].into_iter().chain(hits).collect())
    });
    let header: Vec<&str> = ["hits", "page cache"].into_iter().chain(Tier::ALL.map(Tier::name)).collect();
    let mounts = report.mounts.iter().map(|mount| format!("counted by {}\n", crate::text::printable(mount)));
    titled_table(&header, rows) + &mounts.collect::<String>()
}

fn samples(report: &Report) -> String {
    let rows = numbered(report).flat_map(|(epoch_name, epoch)| {
        let mut profiles: BTreeMap<&str, Vec<f64>> = BTreeMap::new();
        for (name, value) in epoch.samples.iter().flat_map(|sample| &sample.profile) {
            profiles.entry(name).or_default().extend(value.as_f64());
        }
        let local = ("local steps/s", epoch.samples.iter().map(|sample| sample.local_rate).collect());
        let global = ("global steps/s", epoch.samples.iter().map(|sample| sample.global_rate).collect());
        let series = [local, global].into_iter().chain(profiles);
        series.filter_map(move |(name, values): (&str, Vec<f64>)| {
            let is_bytes = PROFILERS.iter().any(|kind| kind.name == name);
            let (min, max) = (values.iter().copied().reduce(f64::min)?, values.iter().copied().reduce(f64::max)?);
            let figures = [min, values.iter().sum::<f64>() / values.len() as f64, max];
            let figures = figures.map(|value| if is_bytes { size(value as u64) } else { number(value) });
            Some([format!("epoch {epoch_name}  {}", printable(name))].into_iter().chain(figures).collect())
        })
    });
    titled_table(&["at the sample points", "min", "mean", "max"], rows)
}

fn specs(report: &Report) -> String {
    if report.batch_specs.is_empty() {
        return String::new();
    }
    let mut text = String::from("batch specs\n");
    for batch in report.batch_specs.iter().take(SHOWN_SPECS) {
        let mut spec = printable(&batch.spec.to_string());
        if let Some((end, _)) = spec.char_indices().nth(SHOWN_SPEC_CHARACTERS) {
            spec.replace_range(end.., "...");
        }
        text += &format!("  {} x, first in epoch {}, step {}: {spec}\n", batch.count, batch.epoch, batch.epoch_step);
    }
    if report.batch_specs.len() > SHOWN_SPECS {
        text += &format!("  and {} more, which --json lists\n", report.batch_specs.len() - SHOWN_SPECS);
    }
    text
}

fn ratios(report: &Report, baseline: &Baseline) -> String {
    let epochs = numbered(report).zip(&baseline.report.epochs).zip(&baseline.epoch_ratios);
    let epochs = epochs.map(|(((name, ours), theirs), ratio)| (name, ours.throughput, theirs.throughput, *ratio));
    let all = ("all".to_owned(), report.throughput, baseline.report.throughput, baseline.ratio);
    let rows = epochs.chain([all]).filter_map(|(name, ours, theirs, ratio)| {
        Some(vec![name, number(ours?.files_per_s), number(theirs?.files_per_s), format!("{}x", number(ratio?))])
    });
    titled_table(&["epoch", "files/s", "baseline files/s", "ratio"], rows)
}

fn numbered(report: &Report) -> impl Iterator<Item = (String, &Epoch)> {
    report.epochs.iter().enumerate().map(|(index, epoch)| ((index + 1).to_string(), epoch))
}

/// Nothing, if there are no rows.
fn titled_table(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows: Vec<_> = [header.iter().map(|title| title.to_string()).collect()].into_iter().chain(rows).collect();
    if rows.len() > 1 { table(&rows) } else { String::new() }
}

fn time(seconds: f64) -> String {
    latency(seconds * 1e6)
}

/// At least three significant digits.
fn number(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 9.0) };
    format!("{value:.*}", decimals as usize)
}
