//! `warmfs report`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use crate::report::{Output, analyse};
use crate::text::printable;

/// Say where the time in a trace went, and what to try
#[derive(clap::Args)]
#[command(after_help = "Example:\n  warmfs report trace.json --html report.html")]
pub struct Args {
    /// A Chrome trace of warmfs or pfio, plain or gzipped
    trace: PathBuf,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Set an earlier trace beside this one, with the change in percent
    #[arg(long, value_name = "TRACE")]
    baseline: Option<PathBuf>,
    /// Also predict the hit rate at these sizes of the disk cache
    #[arg(long, value_name = "SIZE", value_delimiter = ',', value_parser = super::values::size)]
    disk_size: Vec<u64>,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let inputs: Vec<PathBuf> = [self.trace.clone()].into_iter().chain(self.baseline.clone()).collect();
        let page = self.html.map(|path| Output::create(&path, &inputs)).transpose()?;
        let baseline = self.baseline.map(|path| analyse(&path, &self.disk_size)).transpose()?;
        let report = analyse(&self.trace, &self.disk_size)?;
        let baseline = baseline.as_ref();
        if let Some(mut page) = page {
            page.write_all(report.html(baseline).as_bytes())?;
            page.finish()?;
        }
        super::print(&if self.json { report.json(baseline)? + "\n" } else { report.text(baseline) })?;
        baseline.into_iter().chain([&report]).for_each(|report| warn(&report.warnings));
        Ok(ExitCode::SUCCESS)
    }
}

/// Not through the log, which would let only the first one out.
pub(super) fn warn(warnings: &[String]) {
    for warning in warnings {
        let _ = writeln!(io::stderr(), "warmfs: warning: {}", printable(warning));
    }
}
