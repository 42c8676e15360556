//! Tells the work that a request waited for from read-ahead and prefetch, which make the same spans.
//!
//! Work was awaited if a request for the same path was in progress at the time. Either may end first, so
//! work is kept for a while, for a request to claim.

use std::hash::BuildHasher;

use lru::LruCache;
use rustc_hash::FxBuildHasher;

use super::waits::Kind;

/// Of paths and of unclaimed work together. Past it, the oldest work is taken not to have been awaited.
const MAX_KEPT: usize = 100_000;
const MAX_KEPT_FOR_PATH: usize = 256;

#[derive(Clone, Copy)]
pub struct Work {
    pub kind: Kind,
    pub start_ns: i64,
    pub end_ns: i64,
    /// Read from the source.
    pub bytes: u64,
}

#[derive(Default)]
struct Activity {
    latest_request: Option<(i64, i64)>,
    unclaimed: Vec<Work>,
}

pub struct Awaited {
    paths: LruCache<u64, Activity, FxBuildHasher>,
    unclaimed: usize,
}

impl Default for Awaited {
    fn default() -> Self {
        Self { paths: LruCache::unbounded_with_hasher(FxBuildHasher), unclaimed: 0 }
    }
}

impl Work {
    pub fn microseconds(&self) -> f64 {
        self.end_ns.abs_diff(self.start_ns) as f64 / 1e3
    }

    fn overlaps(&self, (start_ns, end_ns): (i64, i64)) -> bool {
        self.start_ns < end_ns && start_ns < self.end_ns
    }
}

impl Awaited {
    /// Gives the work back if it is known already to have been awaited.
    pub fn work(&mut self, process: &str, path: &[u8], work: Work) -> Option<Work> {
        let activity = self.activity(process, path);
        if activity.latest_request.is_some_and(|request| work.overlaps(request)) {
            return Some(work);
        }
        let is_full = activity.unclaimed.len() == MAX_KEPT_FOR_PATH;
        if is_full {
            activity.unclaimed.remove(0);
        }
        activity.unclaimed.reserve_exact(1);
        activity.unclaimed.push(work);
        self.unclaimed += usize::from(!is_full);
        None
    }

    /// The work on `path` that this request waited for, and that no other has claimed.
    pub fn request(&mut self, process: &str, path: &[u8], during: (i64, i64)) -> Vec<Work> {
        let activity = self.activity(process, path);
        activity.latest_request = Some(during);
        let claimed: Vec<Work> = activity.unclaimed.extract_if(.., |work| work.overlaps(during)).collect();
        activity.unclaimed.shrink_to_fit();
        self.unclaimed -= claimed.len();
        claimed
    }

    fn activity(&mut self, process: &str, path: &[u8]) -> &mut Activity {
        while self.paths.len() + self.unclaimed > MAX_KEPT
            && let Some((_, oldest)) = self.paths.pop_lru()
        {
            self.unclaimed -= oldest.unclaimed.len();
        }
        self.paths.get_or_insert_mut(FxBuildHasher.hash_one((process, path)), Activity::default)
    }
}
