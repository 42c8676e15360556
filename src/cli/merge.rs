//! `warmfs trace merge`.

use std::path::PathBuf;
use std::process::ExitCode;

/// Put traces of warmfs, pytorch-pfn-extras and torch.profiler on one timeline
#[derive(clap::Args)]
#[command(after_help = "Example:\n  warmfs trace merge warmfs.json torch.json.gz -o timeline.json")]
pub struct Args {
    /// The traces to merge, plain or gzipped
    #[arg(required = true, value_name = "FILE")]
    traces: Vec<PathBuf>,
    /// Where to write the merged trace; gzipped if the name ends in .gz
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        super::report::warn(&crate::report::merge(&self.traces, &self.output)?);
        Ok(ExitCode::SUCCESS)
    }
}
