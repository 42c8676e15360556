//! `warmfs bench`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::error::ErrorKind;

use crate::bench::{self, Bench, DirectoryLoader, Ending, PROFILERS, Plan, ProfilerKind, PythonLoader, Traceback};
use crate::text::printable;

const MAX_WORKERS: u64 = 4096;

/// Measure a data loader: a built-in one on any directory, or your own in Python
#[derive(clap::Args)]
#[command(
    allow_negative_numbers = true,
    after_help = "Example:\n  warmfs bench /mnt/imagenet --epochs 3 --baseline /nfs/imagenet\n  \
                  warmfs bench --python train:make_loader --profile memory_pss"
)]
pub struct Args {
    /// Read every file below this directory, in shuffled batches
    #[arg(value_name = "DIR", required_unless_present = "python", conflicts_with = "python")]
    directory: Option<PathBuf>,
    /// Iterate over what this function returns, such as a torch DataLoader
    #[arg(long, value_name = "MODULE:FUNCTION", value_parser = function)]
    python: Option<String>,
    /// The Python that runs the loader
    #[arg(long, value_name = "PROGRAM", default_value = "python3", conflicts_with = "directory")]
    interpreter: OsString,
    /// Passes over the data
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count::<1, { u64::MAX }>)]
    epochs: u64,
    /// End each epoch after at most this many steps
    #[arg(long, value_name = "N", value_parser = count::<1, { u64::MAX }>)]
    steps_per_epoch: Option<u64>,
    /// Files in a step
    #[arg(long, value_name = "N", default_value_t = 32, conflicts_with = "python")]
    #[arg(value_parser = count::<1, { usize::MAX as u64 }>)]
    batch_size: u64,
    /// Threads that read files
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = count::<1, MAX_WORKERS>, conflicts_with = "python")]
    workers: u64,
    /// Decides the order of the files
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = count::<0, { u64::MAX }>, conflicts_with = "python")]
    seed: u64,
    /// Sample rates and profilers at each epoch's first step and every Nth; 0 samples first steps only
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = count::<0, { u64::MAX }>)]
    sampling_frequency: u64,
    /// What else to sample: memory_uss, memory_pss, memory_swap, io_read_chars, or with --python a MODULE:FUNCTION
    /// that returns a number
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = profiler)]
    profile: Vec<Profiler>,
    /// Run the same on this directory afterwards, and print the ratios
    #[arg(long, value_name = "DIR", conflicts_with = "python")]
    baseline: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone)]
enum Profiler {
    BuiltIn(&'static ProfilerKind),
    Python(String),
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let is_json = self.json;
        let outcome = self.measure()?;
        if let Some(report) = &outcome.report {
            super::print(&if is_json { serde_json::to_string_pretty(report)? + "\n" } else { bench::render(report) })?;
            report.all_warnings().for_each(|warning| tell(&format!("warmfs: warning: {warning}")));
        }
        match outcome.ending {
            Ending::Finished => Ok(ExitCode::SUCCESS),
            Ending::Interrupted => Ok(ExitCode::from(super::INTERRUPTED)),
            Ending::Failed(error) => {
                error.downcast_ref().iter().flat_map(|traceback: &&Traceback| traceback.text.lines()).for_each(tell);
                Err(error)
            }
        }
    }

    fn measure(self) -> anyhow::Result<bench::Outcome> {
        let (mut profilers, mut python_profilers) = (Vec::new(), Vec::new());
        for profiler in self.profile {
            match profiler {
                Profiler::BuiltIn(kind) => profilers.push(kind),
                Profiler::Python(function) => python_profilers.push(function),
            }
        }
        if let (None, Some(function)) = (&self.python, python_profilers.first()) {
            let message = format!("--profile {function} needs a --python loader to run in\n");
            clap::Error::raw(ErrorKind::ArgumentConflict, message).exit();
        }
        let Self { epochs, steps_per_epoch, sampling_frequency, interpreter, seed, .. } = self;
        let bench = Bench::new(Plan { epochs, steps_per_epoch, sampling_frequency, profilers })?;
        if let Some(function) = self.python {
            return bench.python(&PythonLoader { interpreter, function, profilers: python_profilers });
        }
        let loader = DirectoryLoader { batch_size: self.batch_size as usize, workers: self.workers as usize, seed };
        bench.directory(loader, &self.directory.unwrap_or_default(), self.baseline.as_deref())
    }
}

fn tell(line: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

fn count<const MIN: u64, const MAX: u64>(text: &str) -> Result<u64, String> {
    text.parse().ok().filter(|count| (MIN..=MAX).contains(count)).ok_or_else(|| match MAX {
        u64::MAX => format!("expected a whole number, {MIN} or more"),
        _ => format!("expected a whole number from {MIN} to {MAX}"),
    })
}

fn function(text: &str) -> Result<String, String> {
    let is_dotted_name = |name: &str| name.split('.').all(|part| !part.is_empty() && !part.contains(['/', ':']));
    match text.split_once(':') {
        Some((module, function)) if is_dotted_name(module) && is_dotted_name(function) => Ok(text.to_owned()),
        _ => Err("expected MODULE:FUNCTION, such as data.train:make_loader for a function in data/train.py".into()),
    }
}

fn profiler(text: &str) -> Result<Profiler, String> {
    let built_in = PROFILERS.iter().find(|kind| kind.name == text.trim()).map(Profiler::BuiltIn);
    built_in.or_else(|| function(text.trim()).ok().map(Profiler::Python)).ok_or_else(|| {
        let known: Vec<&str> = PROFILERS.iter().map(|kind| kind.name).collect();
        format!("unknown profiler; choose from {}, or give MODULE:FUNCTION", known.join(", "))
    })
}
