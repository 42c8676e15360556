//! The data-loader benchmark.
//!
//! A loader, built in ([`directory`]) or the user's own ([`python`]), runs on its own thread and tells a [`Recorder`]
//! what happens. The calling thread only watches, so Ctrl-C gets a report even when the loader hangs.

mod directory;
mod mounts;
mod processes;
mod profiler;
mod python;
mod recorder;
mod render;
mod report;
mod spec;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Context, anyhow};
use crossbeam_channel::RecvTimeoutError;
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

pub use directory::DirectoryLoader;
use processes::Processes;
pub use profiler::{PROFILERS, ProfilerKind};
pub use python::{PythonLoader, Traceback};
use recorder::Recorder;
pub use render::render;
use report::{Baseline, Report};

use crate::signals::on_signal;

const WATCH_INTERVAL: Duration = Duration::from_millis(100);

/// What to measure, whichever the loader.
#[derive(Clone)]
pub struct Plan {
    pub epochs: u64,
    pub steps_per_epoch: Option<u64>,
    /// 0 samples first steps only.
    pub sampling_frequency: u64,
    pub profilers: Vec<&'static ProfilerKind>,
}

pub enum Ending {
    Finished,
    Interrupted,
    Failed(anyhow::Error),
}

pub struct Outcome {
    /// `None` when the loader failed before there was anything to measure.
    pub report: Option<Report>,
    pub ending: Ending,
}

type SharedRecorder = Arc<Mutex<Recorder>>;

pub struct Bench {
    plan: Plan,
    is_interrupted: Arc<AtomicBool>,
}

impl Bench {
    /// From here on, SIGINT and SIGTERM end a run instead of the process.
    pub fn new(plan: Plan) -> anyhow::Result<Self> {
        let is_interrupted = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&is_interrupted);
        on_signal(&[libc::SIGINT, libc::SIGTERM], move |_| flag.store(true, Relaxed))
            .context("cannot handle signals")?;
        Ok(Self { plan, is_interrupted })
    }

    /// Measures `directory`, then `baseline`. In this order, whatever the two have in common is warm for the baseline.
    pub fn directory(
        &self,
        loader: DirectoryLoader,
        directory: &Path,
        baseline: Option<&Path>,
    ) -> anyhow::Result<Outcome> {
        let measure = |root: directory::Root| {
            let plan = self.plan.clone();
            self.measure(root.name(), Processes::Own, move |recorder| loader.run(root, &plan, recorder))
        };
        let root = directory::Root::open(directory)?;
        let baseline = baseline.map(directory::Root::open).transpose()?;
        let mut outcome = measure(root)?;
        if let (Some(baseline), Some(report), Ending::Finished) = (baseline, &mut outcome.report, &outcome.ending) {
            let other = measure(baseline)?;
            report.is_partial = !matches!(other.ending, Ending::Finished);
            report.baseline = other.report.map(|other| Box::new(Baseline::of(report, other)));
            outcome.ending = other.ending;
        }
        Ok(outcome)
    }

    pub fn python(&self, loader: &PythonLoader) -> anyhow::Result<Outcome> {
        let (driver, events) = loader.start(&self.plan)?;
        let outcome = self.measure(loader.function.clone(), driver.processes(), |recorder| events.relay(recorder));
        driver.stop(outcome.as_ref().is_ok_and(|outcome| matches!(outcome.ending, Ending::Interrupted)));
        outcome
    }

    fn measure(
        &self,
        name: String,
        processes: Processes,
        load: impl FnOnce(&SharedRecorder) -> anyhow::Result<Ending> + Send + 'static,
    ) -> anyhow::Result<Outcome> {
        let recorder = Arc::new(Mutex::new(Recorder::new(name, &self.plan, processes)));
        let (sender, ended) = crossbeam_channel::bounded(1);
        let shared = Arc::clone(&recorder);
        let loader = move || drop(sender.send(load(&shared).unwrap_or_else(Ending::Failed)));
        thread::Builder::new().name("loader".into()).spawn(loader).context("cannot start the loader's thread")?;

        let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template("{msg} {wide_bar} {elapsed}")?);
        let ending = loop {
            match ended.recv_timeout(WATCH_INTERVAL) {
                // A terminal's Ctrl-C reaches the loader too, which may then fail in any way.
                _ if self.is_interrupted.load(Relaxed) => break Ending::Interrupted,
                Ok(ending) => break ending,
                Err(RecvTimeoutError::Disconnected) => break Ending::Failed(anyhow!("the loader's thread died")),
                Err(RecvTimeoutError::Timeout) => show_progress(&bar, &recorder, self.plan.epochs),
            }
        };
        let report = recorder.lock().report(!matches!(ending, Ending::Finished));
        bar.finish_and_clear();
        let is_worth_showing = !report.epochs.is_empty() || matches!(ending, Ending::Interrupted);
        Ok(Outcome { report: is_worth_showing.then_some(report), ending })
    }
}

fn show_progress(bar: &ProgressBar, recorder: &SharedRecorder, epochs: u64) {
    let progress = recorder.lock().progress();
    if let Some(steps) = progress.expected_steps {
        bar.set_length(steps.saturating_mul(epochs));
        bar.set_position(progress.total_steps);
    }
    bar.set_message(match progress.epoch {
        0 => "building the loader".to_owned(),
        epoch => format!("epoch {epoch}/{epochs}, step {}", progress.epoch_steps),
    });
}
