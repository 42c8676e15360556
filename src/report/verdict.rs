//! Says how much of its time a worker waited, and names the bottleneck in plain words.

use super::Report;
use super::evidence::HEALTHY_SHARE;
use super::waits::{Cause, TimeByKind};
use crate::text::{latency, percent};

impl Report {
    /// Whether the workers waited long enough for a remedy to matter.
    pub(super) fn is_slowed(&self) -> bool {
        // A job that the page cache serves may show only a few requests, close together.
        let waited_s = self.workers.waiting_share * self.workers.active_s;
        self.workers.waiting_share >= HEALTHY_SHARE && waited_s >= (self.recorded_s / 100.0).min(1.0)
    }

    /// What the share in the verdict is a share of.
    pub(super) fn basis(&self) -> Option<String> {
        let (count, active) = (self.workers.count, latency(self.workers.active_s * 1e6));
        let plural = if count == 1 { "" } else { "s" };
        let mut text = format!("{count} worker{plural}, over the {active} from the first request to the last.");
        if self.workers.active_s < self.recorded_s / 2.0 {
            let recorded = latency(self.recorded_s * 1e6);
            text += &format!(" In the rest of the {recorded} recorded, they were idle or the page cache served them.");
        }
        (count > 0).then_some(text)
    }
}

pub fn verdict(report: &Report, times: &TimeByKind) -> String {
    let waits = report.waits;
    let lead = format!("Workers waited {} of their time", percent(report.workers.waiting_share));
    let caused = waits.by_cause().into_iter().find(|(cause, _)| *cause == report.bottleneck);
    let culprit = match report.bottleneck {
        Cause::None if waits.total_us == 0.0 => {
            return "This trace shows no waiting on warmfs or pfio, or the page cache answered every read.".into();
        }
        Cause::None if report.is_slowed() => return format!("{lead}, but no one tier or lock is slow."),
        Cause::None if report.workers.waiting_share >= HEALTHY_SHARE => {
            return format!("{lead}, but only for a moment. No tier or lock holds the job up.");
        }
        Cause::None => return format!("{lead}. No tier or lock holds the job up."),
        Cause::Source => "The source is",
        Cause::Http => "The HTTP cache is",
        Cause::Disk => "The cache's disk is",
        Cause::Lock if times.is_pfio() => "The file cache's lock is",
        Cause::Lock if times.waits_for_file_locks() => "The job's own file locks are",
        Cause::Lock => "Contention for blocks that another was fetching is",
    };
    let share = percent(waits.share(caused.map_or(0.0, |(_, microseconds)| microseconds)));
    format!("{lead}. {culprit} the bottleneck, with {share} of the waiting.")
}
