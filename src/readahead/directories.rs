//! Read-ahead of directories, each of which costs the first who enters it a stat of the source.
//!
//! Each directory that a job enters earns 8 checks of others, its own subdirectories first: a check is that stat,
//! and loading the listing if one is stored. And once a walk has listed a directory and two of its subdirectories,
//! the next ones are listed ahead of it.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use crate::source::User;

const CHECKS_PER_ENTERED: usize = 8;
const MAX_CHECKS_AT_ONCE: usize = 32;
const MAX_PENDING: usize = 1024;
const LAPSES_AFTER: Duration = Duration::from_secs(1);
/// How many entries of the parent, past the one being listed, are loaded.
const WALK_WINDOW: usize = 16;

/// Which directories to check next.
#[derive(Default)]
pub struct Checks(Mutex<CheckState>);

#[derive(Default)]
struct CheckState {
    /// The nearest first.
    pending: VecDeque<(User, Arc<Path>)>,
    credit: usize,
    earned_at: Option<Instant>,
    running: usize,
}

impl Checks {
    pub fn earn(&self) {
        let mut state = self.0.lock();
        let kept = if state.has_lapsed() { 0 } else { state.credit };
        (state.credit, state.earned_at) = ((kept + CHECKS_PER_ENTERED).min(MAX_PENDING), Some(Instant::now()));
    }

    /// Adds the subdirectories of one that the job has entered, or behind the others, those of one that it has not.
    pub fn add(&self, user: &User, directories: impl Iterator<Item = Arc<Path>>, is_near: bool) {
        let directories: Vec<_> = directories.take(MAX_PENDING / 4).map(|path| (user.clone(), path)).collect();
        let pending = &mut self.0.lock().pending;
        if is_near {
            directories.into_iter().rev().for_each(|directory| pending.push_front(directory));
        } else {
            pending.extend(directories);
        }
        pending.truncate(MAX_PENDING);
    }

    /// The next check that is needed and paid for. The caller reports its end.
    pub fn begin(&self, is_needed: impl Fn(&Path) -> bool) -> Option<(User, Arc<Path>)> {
        let mut state = self.0.lock();
        if state.credit == 0 || state.running == MAX_CHECKS_AT_ONCE || state.has_lapsed() {
            return None;
        }
        let next = std::iter::from_fn(|| state.pending.pop_front()).find(|(_, path)| is_needed(path))?;
        (state.credit, state.running) = (state.credit - 1, state.running + 1);
        Some(next)
    }

    pub fn end(&self) {
        self.0.lock().running -= 1;
    }
}

impl CheckState {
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
        Self(Mutex::new(LruCache::sparse(NonZeroUsize::MIN.saturating_add(4095))))
    }
}

impl Walks {
    /// Notes that a directory, at this position in its parent, is being listed from its start. Returns the positions
    /// to list next, the nearest first. Walkers that keep a stack go backwards.
    pub fn step(&self, path: &Arc<Path>, position: Option<usize>) -> Vec<usize> {
        let mut walks = self.0.lock();
        walks.put(path.clone(), Walk::default());
        let Some((walk, position)) = path.parent().and_then(|parent| walks.get_mut(parent)).zip(position) else {
            return Vec::new();
        };
        let window = match position.cmp(&walk.last.replace(position).unwrap_or(position)) {
            std::cmp::Ordering::Greater => position + 1..position + 1 + WALK_WINDOW,
            std::cmp::Ordering::Less => position.saturating_sub(WALK_WINDOW)..position,
            std::cmp::Ordering::Equal => return Vec::new(),
        };
        let before = std::mem::replace(&mut walk.window, window.clone());
        let mut ahead: Vec<usize> = window.filter(|ahead| !before.contains(ahead)).collect();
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
    fn entering_a_directory_buys_eight_checks_of_the_nearest_that_are_needed() {
        let (checks, user) = (Checks::default(), User::default());
        checks.add(&user, (0..20).map(|number| path(format!("far{number}"))), false);
        checks.add(&user, ["known", "near"].map(path).into_iter(), true);
        let begin = || checks.begin(|path| path != "known").map(|(_, path)| path);
        assert_eq!(begin(), None);
        checks.earn();
        let begun: Vec<_> = std::iter::from_fn(begin).collect();
        assert_eq!((begun.len(), &begun[..2]), (8, &["near", "far0"].map(path)[..]));
    }

    #[test]
    fn walk_is_followed_from_its_second_subdirectory_in_either_direction() {
        for (second, nearest) in [(31, 32), (29, 28)] {
            let walks = Walks::default();
            assert!(walks.step(&path("top"), None).is_empty() && walks.step(&path("top/a"), Some(30)).is_empty());
            let ahead = walks.step(&path("top/b"), Some(second));
            assert_eq!((ahead.len(), ahead[0]), (WALK_WINDOW, nearest));
        }
    }
}
