//! Turns what a loader does into figures. Every time that it is given is in nanoseconds of CLOCK_MONOTONIC.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::Number;

use super::Plan;
use super::processes::Processes;
use super::profiler::Profilers;
use super::report::{Epoch, Report, Sample, Throughput, TierHits, rate, seconds};
use super::spec::{Spec, Specs};
use crate::clock;
use crate::stats::{Latencies, Snapshot, Tier};

const PROFILER_WARNING: &str = "profilers cost time at every sample point, and the figures include it; \
                                leave out --profile, or raise --sampling-frequency, for the loader's true speed";

pub enum Batch {
    Files {
        files: u64,
        bytes: u64,
    },
    /// `new_spec` is `None` when the batch looks like the one before. `profile` is from the user's own profilers.
    Python {
        new_spec: Option<Spec>,
        profile: BTreeMap<String, Number>,
    },
}

pub struct Progress {
    /// 0 while the loader is being built.
    pub epoch: u64,
    pub epoch_steps: u64,
    pub total_steps: u64,
    /// In each epoch, if that is known.
    pub expected_steps: Option<u64>,
}

#[derive(Default)]
struct EpochRecord {
    start_ns: u64,
    iterator_ready_ns: Option<u64>,
    end_ns: Option<u64>,
    steps: u64,
    files: u64,
    bytes: u64,
    samples: Vec<Sample>,
    tiers: Option<BTreeMap<&'static str, TierHits>>,
}

pub struct Recorder {
    loader: String,
    sampling_frequency: u64,
    expected_steps: Option<u64>,
    profilers: Profilers,
    /// Both clocks at one moment. Reported times derive from it, so a step of the wall clock cannot bend them.
    created_ns: u64,
    created_wall_ns: u64,
    build_ns: Option<u64>,
    epochs: Vec<EpochRecord>,
    total_steps: u64,
    last_step_ns: u64,
    step_latencies: Latencies,
    specs: Specs,
    has_profile: bool,
    mounts: BTreeSet<String>,
    warnings: Vec<String>,
}

impl Recorder {
    pub fn new(loader: String, plan: &Plan, processes: Processes) -> Self {
        Self {
            loader,
            sampling_frequency: plan.sampling_frequency,
            expected_steps: plan.steps_per_epoch,
            profilers: Profilers::new(&plan.profilers, processes),
            created_ns: clock::monotonic_ns(),
            created_wall_ns: clock::wall_ns(),
            build_ns: None,
            epochs: Vec::new(),
            total_steps: 0,
            last_step_ns: 0,
            step_latencies: Latencies::default(),
            specs: Specs::default(),
            has_profile: false,
            mounts: BTreeSet::new(),
            warnings: Vec::new(),
        }
    }

    pub fn warn(&mut self, warning: String) {
        self.warnings.push(warning);
    }

    /// `length` is the number of steps in a whole epoch, if the loader knows.
    pub fn built(&mut self, build_ns: u64, length: Option<u64>) -> anyhow::Result<()> {
        self.build_ns = Some(build_ns);
        self.expected_steps = self.expected_steps.into_iter().chain(length).min();
        // Profilers that count since their last sample start here, and one that cannot work says so now.
        self.profilers.sample().map(drop)
    }

    pub fn begin_epoch(&mut self, time_ns: u64) {
        self.epochs.push(EpochRecord { start_ns: time_ns, ..EpochRecord::default() });
    }

    pub fn iterator_ready(&mut self, time_ns: u64) {
        self.last_step_ns = time_ns;
        if let Some(epoch) = self.epochs.last_mut() {
            epoch.iterator_ready_ns = Some(time_ns);
        }
    }

    pub fn step(&mut self, time_ns: u64, batch: Batch) -> anyhow::Result<()> {
        let epoch_number = self.epochs.len() as u64;
        let start_ns = self.start_ns();
        let wall_ns = self.wall_ns(time_ns);
        let Some(epoch) = self.epochs.last_mut() else { anyhow::bail!("the loader took a step outside any epoch") };
        let latency_ns = time_ns.saturating_sub(self.last_step_ns);
        self.last_step_ns = time_ns;
        self.step_latencies.record(latency_ns);
        self.total_steps += 1;
        epoch.steps += 1;
        let mut profile = match batch {
            Batch::Files { files, bytes } => {
                epoch.files += files;
                epoch.bytes += bytes;
                BTreeMap::new()
            }
            Batch::Python { new_spec, profile } => {
                self.specs.count(new_spec, epoch_number, epoch.steps);
                profile
            }
        };
        if epoch.steps == 1 || epoch.steps.is_multiple_of(self.sampling_frequency) {
            profile.extend(self.profilers.sample()?);
            self.has_profile |= !profile.is_empty();
            epoch.samples.push(Sample {
                time_ns: wall_ns,
                epoch_step: epoch.steps,
                global_step: self.total_steps,
                local_rate: rate(1, latency_ns),
                global_rate: rate(self.total_steps, time_ns.saturating_sub(start_ns)),
                profile,
            });
        }
        Ok(())
    }

    /// An epoch without a step measured nothing, and is an error.
    pub fn end_epoch(&mut self, time_ns: u64) -> anyhow::Result<()> {
        let number = self.epochs.len();
        if self.epochs.pop_if(|epoch| epoch.steps == 0).is_some() {
            anyhow::bail!("{} yielded nothing in epoch {number}; it must yield a batch each time", self.loader);
        }
        if let Some(epoch) = self.epochs.last_mut() {
            epoch.end_ns = Some(time_ns);
        }
        Ok(())
    }

    /// Adds to the latest epoch what a mount counted between two snapshots.
    pub fn count_hits(&mut self, before: &Snapshot, after: &Snapshot) {
        let Some(epoch) = self.epochs.last_mut() else { return };
        for tier in Tier::ALL {
            let (before, after) = (before.tier(tier), after.tier(tier));
            let total = epoch.tiers.get_or_insert_default().entry(tier.name()).or_default();
            total.hits += after.hits.saturating_sub(before.hits);
            total.bytes_read += after.bytes_read.saturating_sub(before.bytes_read);
        }
    }

    pub fn note_mount(&mut self, mountpoint: &Path) {
        self.mounts.insert(mountpoint.to_string_lossy().into());
    }

    pub fn progress(&self) -> Progress {
        Progress {
            epoch: self.epochs.len() as u64,
            epoch_steps: self.epochs.last().map_or(0, |epoch| epoch.steps),
            total_steps: self.total_steps,
            expected_steps: self.expected_steps,
        }
    }

    /// Whatever is still under way counts until now.
    pub fn report(&self, is_partial: bool) -> Report {
        let now_ns = clock::monotonic_ns();
        let end_ns = self.epochs.last().map_or(self.start_ns(), |epoch| epoch.end_ns.unwrap_or(now_ns));
        let total_ns = end_ns.saturating_sub(self.start_ns());
        let files = self.epochs.iter().map(|epoch| epoch.files).sum();
        let bytes = self.epochs.iter().map(|epoch| epoch.bytes).sum();
        let throughput = (files > 0).then(|| Throughput::new(files, bytes, total_ns));
        let steps_per_s = rate(self.total_steps, total_ns);
        let python_samples_per_s = self.specs.batch_size().map(|size| size as f64 * steps_per_s);
        let profiler_warning = self.has_profile.then(|| PROFILER_WARNING.to_owned());
        Report {
            loader: self.loader.clone(),
            is_partial,
            build_time_s: seconds(self.build_ns.unwrap_or(now_ns - self.created_ns)),
            total_time_s: seconds(total_ns),
            total_steps: self.total_steps,
            steps_per_s,
            samples_per_s: throughput.map(|throughput| throughput.files_per_s).or(python_samples_per_s),
            throughput,
            step_latency: self.step_latencies.summary(),
            start_time_ns: self.wall_ns(self.start_ns()),
            end_time_ns: self.wall_ns(end_ns),
            epochs: self.epochs.iter().map(|epoch| self.summarize(epoch, now_ns)).collect(),
            mounts: self.mounts.iter().cloned().collect(),
            batch_specs: self.specs.distinct().to_vec(),
            warnings: self.warnings.iter().cloned().chain(self.specs.warnings()).chain(profiler_warning).collect(),
            baseline: None,
        }
    }

    fn summarize(&self, epoch: &EpochRecord, now_ns: u64) -> Epoch {
        let end_ns = epoch.end_ns.unwrap_or(now_ns);
        let ready_ns = epoch.iterator_ready_ns.unwrap_or(end_ns);
        let whole_ns = end_ns.saturating_sub(epoch.start_ns);
        Epoch {
            steps: epoch.steps,
            iterator_creation_s: seconds(ready_ns.saturating_sub(epoch.start_ns)),
            iteration_s: seconds(end_ns.saturating_sub(ready_ns)),
            steps_per_s: rate(epoch.steps, whole_ns),
            throughput: (epoch.files > 0).then(|| Throughput::new(epoch.files, epoch.bytes, whole_ns)),
            start_time_ns: self.wall_ns(epoch.start_ns),
            end_time_ns: self.wall_ns(end_ns),
            tiers: epoch.tiers.clone(),
            samples: epoch.samples.clone(),
        }
    }

    fn start_ns(&self) -> u64 {
        self.epochs.first().map_or(self.created_ns, |epoch| epoch.start_ns)
    }

    fn wall_ns(&self, time_ns: u64) -> u64 {
        (self.created_wall_ns + time_ns).saturating_sub(self.created_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// Epochs that take a second to create their iterator, then a quarter of a second for each of eight steps.
    fn record(epochs: u64, sampling_frequency: u64) -> Report {
        let plan = Plan { epochs, steps_per_epoch: None, sampling_frequency, profilers: Vec::new() };
        let mut recorder = Recorder::new("data".into(), &plan, Processes::Own);
        recorder.built(7 * SECOND, None).unwrap();
        let mut now = clock::monotonic_ns();
        for _ in 0..epochs {
            recorder.begin_epoch(now);
            now += SECOND;
            recorder.iterator_ready(now);
            for _ in 0..8 {
                now += SECOND / 4;
                recorder.step(now, Batch::Files { files: 3, bytes: 6_000_000 }).unwrap();
            }
            recorder.end_epoch(now).unwrap();
        }
        recorder.report(false)
    }

    #[test]
    fn rates_follow_exactly_from_the_times() {
        let report = record(2, 4);
        assert_eq!((report.build_time_s, report.total_time_s, report.total_steps), (7.0, 6.0, 16));
        assert_eq!(report.end_time_ns - report.start_time_ns, 6 * SECOND);
        assert_eq!((report.steps_per_s, report.samples_per_s), (16.0 / 6.0, Some(8.0)));
        assert_eq!(report.throughput.unwrap().megabytes_per_s, 16.0);
        assert_eq!(report.step_latency.unwrap().mean_us, 250_000.0);
        let epoch = &report.epochs[1];
        assert_eq!((epoch.iterator_creation_s, epoch.iteration_s), (1.0, 2.0));
        let samples: Vec<_> =
            epoch.samples.iter().map(|at| (at.epoch_step, at.global_step, at.local_rate, at.global_rate)).collect();
        assert_eq!(samples, [(1, 9, 4.0, 9.0 / 4.25), (4, 12, 4.0, 12.0 / 5.0), (8, 16, 4.0, 16.0 / 6.0)]);
    }

    #[test]
    fn first_steps_are_sampled_once_at_any_frequency() {
        for (frequency, expected) in [(0, vec![1]), (1, (1..=8).collect()), (3, vec![1, 3, 6]), (100, vec![1])] {
            let steps: Vec<u64> = record(1, frequency).epochs[0].samples.iter().map(|at| at.epoch_step).collect();
            assert_eq!(steps, expected, "every {frequency}");
        }
    }
}
