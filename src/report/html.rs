//! A report as one page that loads nothing and runs nothing. maud escapes all that comes from the trace.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::sections::Section;
use super::{Report, plots};
use crate::text::{percent, printable};

/// A table with more columns than this takes the page's whole width.
const NARROW_COLUMNS: usize = 5;

impl Report {
    pub fn html(&self, baseline: Option<&Report>) -> String {
        let plots = [
            ("Throughput by tier", "wide", plots::throughput(self)),
            ("Latency distributions", "", plots::latencies(self)),
            ("Hit rate against cache size", "", plots::hit_rates(self)),
        ];
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { "warmfs report: " (printable(&self.trace)) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    header { b { "warmfs report" } " " (self.overview()) }
                    main {
                        (self.verdict_card(baseline))
                        @for (title, class, plot) in plots {
                            @if let Some(plot) = plot { section class=(class) { h2 { (title) } (plot) } }
                        }
                        @for section in self.sections(baseline) { (table(&section)) }
                    }
                }
            }
        };
        page.into_string()
    }

    fn verdict_card(&self, baseline: Option<&Report>) -> Markup {
        let shares = self.waits.by_cause().map(|(cause, time)| (cause.label(), self.waits.share(time)));
        let warnings = self.warnings.iter().chain(baseline.into_iter().flat_map(|baseline| &baseline.warnings));
        html! {
            section.wide {
                @let (lead, finding) = self.verdict.split_once(". ").unwrap_or(("", &self.verdict));
                @if !lead.is_empty() { p.lead { (lead) "." } }
                h1 { (finding) }
                @if self.waits.total_us > 0.0 {
                    div.shares { @for (label, share) in shares { i class=(label) style={ "width:" (percent(share)) } {} } }
                    (plots::legend(shares.map(|(label, share)| (label, format!("{label} {}", percent(share))))))
                }
                ul { @for advice in &self.advice { li { (with_code(advice)) } } }
                @if let Some(basis) = self.basis() { p.note { (basis) } }
                @for warning in warnings { p.warning { (printable(warning)) } }
            }
        }
    }
}

/// Sets commands, which stand between backticks, and flags as code.
fn with_code(sentence: &str) -> Markup {
    html! {
        @for (index, part) in sentence.split('`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else {
                @for word in part.split_inclusive([' ', ',', '.']) {
                    @let (flag, rest) = word.split_at(word.trim_end_matches([' ', ',', '.']).len());
                    @if word.starts_with("--") { code { (flag) } (rest) } @else { (word) }
                }
            }
        }
    }
}

fn table(section: &Section) -> Markup {
    let (header, rows) = section.rows.split_at(1);
    html! {
        section.wide[header[0].len() > NARROW_COLUMNS] {
            h2 { (section.title) }
            @for line in section.note.lines() { p.note { (line) } }
            table {
                thead { tr { @for cell in &header[0] { th scope="col" { (cell) } } } }
                tbody { @for row in rows { tr { @for cell in row { td { (cell) } } } } }
            }
        }
    }
}
