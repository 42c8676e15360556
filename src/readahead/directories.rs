//! Read-ahead of directories, each of which costs the first who enters it a stat of the source.
//!
//! Each directory that a job waits for earns the stats and stored listings of a few nearby, subdirectories of its own
//! first. And once a walk has gone from one subdirectory to the next, the following ones are listed ahead of it.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use crate::source::User;

const LOADS_PER_WAIT: usize = 8;
const MAX_LOADS_AT_ONCE: usize = 32;
const MAX_PENDING: usize = 1024;
const LAPSES_AFTER: Duration = Duration::from_secs(1);
/// How many entries of the parent, past the one being listed, are listed at most.
const MAX_WALK_WINDOW: usize = 16;
const MAX_WALKS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// Which directories to load next.
#[derive(Default)]
pub struct Nearby(Mutex<Queue>);

#[derive(Default)]
struct Queue {
    /// The nearest first.
    pending: VecDeque<(User, Arc<Path>)>,
    credit: usize,
    earned_at: Option<Instant>,
    running: usize,
}

impl Nearby {
    pub fn earn(&self) {
        let mut state = self.0.lock();
        let kept = if state.has_lapsed() { 0 } else { state.credit };
        state.credit = (kept + LOADS_PER_WAIT).min(MAX_PENDING);
        state.earned_at = Some(Instant::now());
    }

    /// Adds the subdirectories of one that the job has entered, or behind the others, those of one that it has not.
    pub fn add(&self, user: &User, directories: impl Iterator<Item = Arc<Path>>, is_near: bool) {
        let directories: Vec<_> = directories.take(MAX_PENDING / 4).map(|path| (user.clone(), path)).collect();
        let pending = &mut self.0.lock().pending;
        if is_near {
            for directory in directories.into_iter().rev() {
                pending.push_front(directory);
            }
        } else {
            pending.extend(directories);
        }
        pending.truncate(MAX_PENDING);
    }

    /// The next load that is needed and paid for. The caller reports its end.
    pub fn begin(&self, is_needed: impl Fn(&Path) -> bool) -> Option<(User, Arc<Path>)> {
        let mut state = self.0.lock();
        if state.credit == 0 || state.running == MAX_LOADS_AT_ONCE || state.has_lapsed() {
            return None;
        }
        let next = std::iter::from_fn(|| state.pending.pop_front()).find(|(_, path)| is_needed(path))?;
        state.credit -= 1;
        state.running += 1;
        Some(next)
    }

    pub fn end(&self) {
        self.0.lock().running -= 1;
    }
}

impl Queue {
    fn has_lapsed(&self) -> bool {
        self.earned_at.is_none_or(|earned| earned.elapsed() > LAPSES_AFTER)
    }
}

/// By the directory that was listed. Positions are in its listing.
pub struct Walks(Mutex<LruCache<Arc<Path>, Walk>>);

#[derive(Default)]
struct Walk {
    last: Option<usize>,
    /// The window of the step before, which has been seen to.
    window: Range<usize>,
}

impl Default for Walks {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_WALKS)))
    }
}

impl Walks {
    /// Notes that a directory is being listed from its start.
    pub fn note_listed(&self, path: &Arc<Path>) {
        self.0.lock().put(path.clone(), Walk::default());
    }

    /// Notes that the subdirectory at this position in `parent` is being listed. Returns the positions to list next,
    /// the nearest first. `has_directory` says whether a range of positions holds one.
    pub fn step(&self, parent: &Path, position: usize, has_directory: impl FnOnce(Range<usize>) -> bool) -> Vec<usize> {
        let mut walks = self.0.lock();
        let Some(walk) = walks.get_mut(parent) else { return Vec::new() };
        let Some(last) = walk.last.replace(position).filter(|last| *last != position) else { return Vec::new() };
        let before = std::mem::take(&mut walk.window);
        // A walk leaves out no directory, or few. An import picks here and there.
        let passed_over = last.min(position) + 1..last.max(position);
        if !before.contains(&position) && has_directory(passed_over) {
            return Vec::new();
        }
        let length = (2 * before.len()).clamp(2, MAX_WALK_WINDOW);
        // Walkers that keep a stack go backwards.
        walk.window = if position > last {
            position + 1..position + 1 + length
        } else {
            position.saturating_sub(length)..position
        };
        let mut ahead: Vec<usize> = walk.window.clone().filter(|ahead| !before.contains(ahead)).collect();
        ahead.sort_by_key(|ahead| ahead.abs_diff(position));
        ahead
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: impl AsRef<Path>) -> Arc<Path> {
        text.as_ref().into()
    }

    #[test]
    fn waiting_for_a_directory_buys_eight_loads_of_the_nearest_that_are_needed() {
        let (checks, user) = (Nearby::default(), User::default());
        checks.add(&user, (0..20).map(|number| path(format!("far{number}"))), false);
        checks.add(&user, ["known", "near"].map(path).into_iter(), true);
        let begin = || checks.begin(|path| path != "known").map(|(_, path)| path);
        assert_eq!(begin(), None);
        checks.earn();
        let begun: Vec<_> = std::iter::from_fn(begin).collect();
        assert_eq!((begun.len(), &begun[..2]), (8, &["near", "far0"].map(path)[..]));
    }

    fn listed_ahead(positions: &[usize]) -> Vec<usize> {
        let walks = Walks::default();
        walks.note_listed(&path("top"));
        positions.iter().flat_map(|position| walks.step(&path("top"), *position, |range| !range.is_empty())).collect()
    }

    #[test]
    fn walk_is_followed_ever_further_in_either_direction() {
        assert_eq!(listed_ahead(&[30, 31, 32]), [32, 33, 34, 35, 36]);
        assert_eq!(listed_ahead(&[30, 29, 28]), [28, 27, 26, 25, 24]);
        assert_eq!(listed_ahead(&Vec::from_iter(0..10)), Vec::from_iter(2..10 + MAX_WALK_WINDOW));
    }

    #[test]
    fn picking_directories_here_and_there_lists_no_other() {
        assert!(listed_ahead(&[30, 3, 17, 40]).is_empty());
    }
}
