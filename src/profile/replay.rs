//! Taking a profile's steps ahead of the job: their names in parallel, and then their bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lru::LruCache;

use super::follower::Due;
use super::steps::{Action, Step};
use crate::fetch::CachedFile;
use crate::fetch::scheduler::{Lane, Priority, Scheduler};
use crate::readahead::ReadAhead;
use crate::source::User;

/// More than a replay can be ahead by.
const FILES_KEPT: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// A filesystem, as a replay uses it. Each call may wait for the source, acts as `user`, and changes no later answer.
pub trait Replayer: Send + Sync {
    /// How many steps ahead of the job it is worth being.
    fn max_lead(&self) -> usize;
    /// Gets ready for the directory to be listed.
    fn list(&self, user: &User, directory: &Arc<Path>);
    /// Gets ready for lookups of these sorted names. Returns those files that can be cached and read, or
    /// `None` if the user cannot get into the directory.
    fn look_up(&self, user: &User, directory: &Arc<Path>, names: &[&OsStr]) -> Option<Vec<Arc<CachedFile>>>;
}

/// What one segment wants of one directory.
#[derive(Default)]
struct Visit<'a> {
    lists: bool,
    names: BTreeSet<&'a OsStr>,
}

/// The files that a replay has looked up, until their reads are due.
pub struct FoundFiles(LruCache<PathBuf, Arc<CachedFile>>);

impl Default for FoundFiles {
    fn default() -> Self {
        Self(LruCache::sparse(FILES_KEPT))
    }
}

pub fn replay(replayer: &dyn Replayer, read_ahead: &ReadAhead, user: &User, due: &Due, files: &mut FoundFiles) {
    // From the top down, since the check of a directory's name saves a stat of the directory.
    for visits in visits_by_depth(&due.segments).values() {
        let visits = Vec::from_iter(visits);
        let visit = |((directory, _), visit): &(&(&Path, usize), &Visit)| {
            let directory = Arc::from(*directory);
            if visit.lists {
                replayer.list(user, &directory);
            }
            replayer.look_up(user, &directory, &Vec::from_iter(visit.names.iter().copied())).unwrap_or_default()
        };
        for file in Scheduler::global().map(Lane::Source, Priority::Background, &visits, visit).into_iter().flatten() {
            files.0.put(file.path.to_path_buf(), file);
        }
    }
    // A file that was only opened has nothing to fetch.
    for step in due.reads.iter().filter(|step| step.bytes() > 0) {
        if let (Action::Read(reads), Some(file)) = (&step.action, files.0.get(&*step.path)) {
            read_ahead.replay(file.clone(), reads.ranges().to_vec());
        }
    }
}

/// By depth, and then by directory and segment.
fn visits_by_depth(segments: &[Vec<Step>]) -> BTreeMap<usize, BTreeMap<(&Path, usize), Visit<'_>>> {
    let mut by_depth = BTreeMap::<_, BTreeMap<_, Visit>>::new();
    for (segment, steps) in segments.iter().enumerate() {
        for step in steps {
            let lists = step.action == Action::List;
            let directory = if lists { &step.path } else { step.path.parent().unwrap_or(&step.path) };
            let visit = by_depth.entry(directory.iter().count()).or_default().entry((directory, segment)).or_default();
            if lists {
                visit.lists = true;
            } else {
                visit.names.extend(step.path.file_name());
            }
        }
    }
    by_depth
}
