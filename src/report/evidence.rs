//! What is known of a job, from a trace or from the counters alone. The rules of advice go by nothing else.

use std::collections::BTreeMap;

use super::replay::{Prediction, WorkingSet};
use super::waits::{Cause, TimeByKind, Waits};
use crate::stats::{Flags, LatencySummary, Op, read_ahead};

/// A worker that waits for less of its time than this has little to gain.
pub const HEALTHY_SHARE: f64 = 0.1;
/// A cause that took less of a worker's time than this is not worth anyone's.
pub const NEGLIGIBLE_SHARE: f64 = 0.05;
/// Two processes that race over the same files take turns fetching, so each one's lock wait tops out
/// near half. Contention is named from this share on, though the source may have the larger one.
const CONTENDED_SHARE: f64 = 0.25;

pub struct Evidence<'a> {
    /// `None` for a trace of pfio's or of a server's.
    pub flags: Option<&'a Flags>,
    /// Requests, and the work that they waited for.
    pub times: &'a TimeByKind,
    pub bottleneck: Cause,
    pub operations: &'a BTreeMap<String, LatencySummary>,
    pub read_ahead: read_ahead::Totals,
    pub bytes_without_room: u64,
    /// The same with each block counted once, as far as that is known.
    pub distinct_bytes_without_room: u64,
    pub pytorch_waited: bool,
    /// A sentence about a tier that does not work.
    pub failure: Option<String>,
    /// Only a trace has it.
    pub replayed: Option<(&'a WorkingSet, &'a [Prediction])>,
}

/// Whether a request is about names and attributes, for which a live mount asks the source.
fn is_lookup(name: &str) -> bool {
    [Op::Lookup, Op::Stat, Op::Open, Op::Opendir, Op::Readdir, Op::Readlink, Op::Getxattr, Op::Listxattr]
        .iter()
        .any(|op| op.name() == name)
}

/// What held up workers that waited for `waiting_share` of their time.
pub fn bottleneck(times: &TimeByKind, waiting_share: f64) -> Cause {
    let waits = times.waits();
    let largest = waits.by_cause().into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((Cause::None, 0.0));
    let is_contended = waits.share(waits.lock_us) >= CONTENDED_SHARE && times.is_slow(Cause::Lock);
    let (cause, microseconds) = if is_contended { (Cause::Lock, waits.lock_us) } else { largest };
    let matters = waiting_share >= HEALTHY_SHARE && waiting_share * waits.share(microseconds) >= NEGLIGIBLE_SHARE;
    if matters && times.is_slow(cause) { cause } else { Cause::None }
}

impl Evidence<'_> {
    pub fn waits(&self) -> Waits {
        self.times.waits()
    }

    pub fn count(&self, op: Op) -> u64 {
        self.operations.get(op.name()).map_or(0, |summary| summary.count)
    }

    pub fn mean_us(&self, op: Op) -> Option<f64> {
        self.operations.get(op.name()).map(|summary| summary.mean_us)
    }

    /// The part of the waiting that was for names and attributes.
    pub fn lookup_share(&self) -> f64 {
        self.waits().share(lookups_us(self.operations))
    }

    /// Whether the job tried anything that a read-only mount would refuse.
    pub fn changed_files(&self) -> bool {
        use Op::*;
        let names = [Create, Mkdir, Mknod, Symlink, Link, Unlink, Rmdir, Rename];
        let contents = [Write, Fallocate, Copy, Setattr, Setxattr, Removexattr];
        names.into_iter().chain(contents).any(|op| self.count(op) > 0)
    }
}

pub fn lookups_us(operations: &BTreeMap<String, LatencySummary>) -> f64 {
    operations.iter().filter(|(name, _)| is_lookup(name)).map(|(_, summary)| summary.total_us()).sum()
}
