//! The plots of the HTML report, as inline SVG. Each is `None` when the trace has nothing for it.

use maud::{Markup, html};

use super::Report;
use super::analysis::Distribution;
use super::replay::Prediction;
use crate::stats::Tier;
use crate::text::{self, percent};

const MAX_DISTRIBUTIONS: usize = 9;
const MAX_LABEL_LENGTH: usize = 26;

/// The area inside the axes, and the values at its right and top edges.
struct Frame {
    left: f64,
    width: f64,
    height: f64,
    x_max: f64,
    y_max: f64,
}

impl Frame {
    const TOP: f64 = 18.0;

    fn x(&self, value: f64) -> f64 {
        rounded(self.left + self.width * value / self.x_max)
    }

    fn y(&self, value: f64) -> f64 {
        rounded(Self::TOP + self.height * (1.0 - value / self.y_max))
    }

    fn draw(&self, label: &str, x_ticks: &[(f64, String)], y_ticks: &[(f64, String)], marks: Markup) -> Markup {
        let view_box = format!("0 0 {} {}", self.left + self.width + 30.0, self.y(0.0) + 22.0);
        html! {
            svg viewBox=(view_box) role="img" aria-label=(label) {
                @for (value, text) in y_ticks {
                    line x1=(self.left) x2=(self.x(self.x_max)) y1=(self.y(*value)) y2=(self.y(*value)) {}
                    text x=(self.left - 8.0) y=(self.y(*value) + 2.0) text-anchor="end" { (text) }
                }
                @for (value, text) in x_ticks {
                    line x1=(self.x(*value)) x2=(self.x(*value)) y1=(Self::TOP) y2=(self.y(0.0) + 4.0) {}
                    text x=(self.x(*value)) y=(self.y(0.0) + 18.0) text-anchor="middle" { (text) }
                }
                (marks)
            }
        }
    }

    /// A rectangle between two corners, given as values.
    fn bar(&self, class: &str, (left, bottom): (f64, f64), (right, top): (f64, f64)) -> Markup {
        let (width, height) = (rounded(self.x(right) - self.x(left)), rounded(self.y(bottom) - self.y(top)));
        html! { rect class=(class) x=(self.x(left)) y=(self.y(top)) width=(width) height=(height) shape-rendering="crispEdges" {} }
    }
}

fn rounded(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

/// Round values from 0 to at most `max`, labelled in the largest of `units` that `max` reaches.
fn ticks(max: f64, most: f64, units: &[(f64, &str)]) -> Vec<(f64, String)> {
    let (unit, suffix) = *units.iter().rfind(|(unit, _)| max >= *unit).unwrap_or(&units[0]);
    let least_step = max / unit / most;
    let decade = 10f64.powf(least_step.log10().floor());
    let step = [1.0, 2.0, 5.0].into_iter().find(|factor| factor * decade >= least_step).unwrap_or(10.0) * decade;
    let values = (0..=(max / unit / step) as usize).map(|index| index as f64 * step);
    values.map(|value| (value * unit, format!("{}{suffix}", (value * 1e4).round() / 1e4))).collect()
}

fn byte_ticks(max: f64, suffix: &str) -> Vec<(f64, String)> {
    let names = ["B", "KiB", "MiB", "GiB", "TiB"].map(|name| format!(" {name}{suffix}"));
    let units: Vec<_> = names.iter().zip(0..).map(|(name, power)| (1024f64.powi(power), name.as_str())).collect();
    ticks(max, 5.0, &units)
}

/// Entries are a colour's class and its text.
pub fn legend(entries: impl IntoIterator<Item = (&'static str, String)>) -> Markup {
    html! { p.legend { @for (class, text) in entries { span { i class=(class) {} (text) } " " } } }
}

pub fn throughput(report: &Report) -> Option<Markup> {
    let (rates, interval) = (report.timeline.rates(), report.timeline.interval_seconds());
    let peak = rates.iter().map(|tiers| tiers.iter().sum()).reduce(f64::max).filter(|&peak| peak > 0.0)?;
    let frame = Frame { left: 76.0, width: 976.0, height: 150.0, x_max: rates.len() as f64 * interval, y_max: peak };
    let mut bars = Vec::new();
    for (index, tiers) in rates.iter().enumerate() {
        let (start, mut below) = (index as f64 * interval, 0.0);
        for tier in Tier::ALL.into_iter().rev().filter(|&tier| tiers[tier as usize] > 0.0) {
            bars.push(frame.bar(tier.name(), (start, below), (start + interval, below + tiers[tier as usize])));
            below += tiers[tier as usize];
        }
    }
    let times = ticks(frame.x_max, 10.0, &[(1e-3, " ms"), (1.0, " s"), (60.0, " min"), (3600.0, " h")]);
    let total = |tier: Tier| (tier.name(), format!("{} {}", tier.name(), text::size(report.timeline.total(tier))));
    Some(html! {
        (frame.draw("Bytes that each tier sent per second", &times, &byte_ticks(peak, "/s"), html! { @for bar in bars { (bar) } }))
        (legend(Tier::ALL.map(total)))
    })
}

/// A histogram for each of the operations that took longest, on one logarithmic axis.
pub fn latencies(report: &Report) -> Option<Markup> {
    const DECADES: [&str; 10] = ["100ns", "1µs", "10µs", "100µs", "1ms", "10ms", "100ms", "1s", "10s", "100s"];
    let mut shown = Vec::from_iter(&report.operations);
    shown.sort_by(|(_, a), (_, b)| b.total_us().total_cmp(&a.total_us()));
    shown.truncate(MAX_DISTRIBUTIONS);
    let decade = |microseconds| Distribution::position(microseconds) as usize / Distribution::BINS_PER_DECADE;
    let first = shown.iter().map(|(_, of)| decade(of.min_us)).min()?;
    let last = shown.iter().map(|(_, of)| decade(of.max_us)).max()? + 1;
    let [origin, end] = [first, last].map(|decade| decade * Distribution::BINS_PER_DECADE);
    let frame =
        Frame { left: 176.0, width: 310.0, height: 220.0, x_max: (end - origin) as f64, y_max: shown.len() as f64 };
    let (mut labels, mut marks) = (Vec::new(), Vec::new());
    for (row, (name, summary)) in shown.into_iter().rev().enumerate() {
        let (base, counts) = (row as f64, &report.distributions.get(name)?.0[origin..end]);
        let tallest = *counts.iter().max()? as f64;
        for (bin, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            // Even one call shows, since the tail is what people look for.
            let height = 0.06 + 0.76 * count as f64 / tallest;
            marks.push(frame.bar(colour(name), (bin as f64, base), (bin as f64 + 1.0, base + height)));
        }
        let median = frame.x(Distribution::position(summary.p50_us) - origin as f64);
        marks.push(html! { line.mark x1=(median) x2=(median) y1=(frame.y(base)) y2=(frame.y(base + 0.9)) {} });
        labels.push((base, tail(&text::printable(name))));
    }
    let times: Vec<_> = (first..=last)
        .map(|decade| (((decade - first) * Distribution::BINS_PER_DECADE) as f64, DECADES[decade].to_owned()))
        .collect();
    Some(html! {
        (frame.draw("Latency histogram of each operation", &times, &labels, html! { @for mark in marks { (mark) } }))
        p.legend { "The operations that took longest in all. A line marks the median." }
    })
}

/// The end of a long name, which says more than its beginning.
fn tail(name: &str) -> String {
    match name.chars().count().saturating_sub(MAX_LABEL_LENGTH) {
        0 => name.to_owned(),
        excess => "…".chars().chain(name.chars().skip(excess + 1)).collect(),
    }
}

fn colour(operation: &str) -> &'static str {
    let stem = operation.strip_prefix("cache.").unwrap_or(operation);
    let tier = Tier::ALL.into_iter().map(Tier::name).find(|tier| stem.starts_with(tier));
    if operation.ends_with(":lock") { "lock" } else { tier.unwrap_or("other") }
}

pub fn hit_rates(report: &Report) -> Option<Markup> {
    // The curve is flat beyond the working set, and a far larger size would squeeze it into a corner.
    let limit = report.working_set.disk_bytes.saturating_mul(2);
    let points: Vec<&Prediction> =
        report.predicted_hit_rates.iter().filter(|point| point.cache_size <= limit).collect();
    let frame = Frame { left: 44.0, width: 442.0, height: 220.0, x_max: points.last()?.cache_size as f64, y_max: 1.0 };
    let curve = |class: &str, rate: fn(&Prediction) -> f64| {
        let place = |point: &Prediction| (frame.x(point.cache_size as f64), frame.y(rate(point)));
        let corners = [(frame.x(0.0), frame.y(0.0))].into_iter().chain(points.iter().map(|point| place(point)));
        html! {
            g class=(class) {
                polyline points={ @for (x, y) in corners { (x) "," (y) " " } } {}
                @for point in &points {
                    circle cx=(place(point).0) cy=(place(point).1) r="3.5" {
                        title { (class) " at " (text::size(point.cache_size)) ": " (percent(rate(point))) }
                    }
                }
            }
        }
    };
    let traced = report.settings.as_ref().and_then(|settings| settings.disk_size).filter(|&size| size <= limit);
    let marks = html! {
        @if let Some(x) = traced.map(|size| frame.x(size as f64)) {
            line.mark x1=(x) x2=(x) y1=(frame.y(1.0)) y2=(frame.y(0.0)) stroke-dasharray="3 3" {}
            text x=(x) y=(frame.y(1.0) - 6.0) text-anchor="middle" { "as traced" }
        }
        (curve("lru", |point| point.lru_hit_rate))
        (curve("epoch", |point| point.epoch_hit_rate))
    };
    let shares = [0, 25, 50, 75, 100].map(|share| (f64::from(share) / 100.0, format!("{share}%")));
    Some(html! {
        (frame.draw("Predicted hit rate at each size of the disk cache", &byte_ticks(frame.x_max, ""), &shares, marks))
        (legend(["epoch", "lru"].map(|policy| (policy, format!("--eviction {policy}")))))
    })
}
