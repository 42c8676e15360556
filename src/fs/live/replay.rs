//! A live mount as a start-up profile is replayed on it.
//!
//! The job's own calls still go to the source. A replay fetches the bytes, and has the source's client learn the names,
//! so that it can answer those calls from its cache.

use std::ffi::{OsStr, OsString};
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use crate::fetch::CachedFile;
use crate::fetch::scheduler::{Lane, Priority};
use crate::fs::{Context, SourceTree};
use crate::profile::Replayer;
use crate::readahead::prefetch::walk::{Located, Tree};
use crate::source::{Kind, SourceDir, User};

/// A directory with more is no part of a program, and listing it would cost more than a replay saves.
const MAX_NAMES: usize = 8192;
const DIRECTORIES_KEPT: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const NAMES_KEPT_FOR: Duration = Duration::from_secs(5);

type DirectoryOfUser = (User, Arc<Path>);
type Names = Arc<OnceLock<FxHashSet<OsString>>>;

pub struct SourceReplayer {
    context: Context,
    /// Each with when it was read.
    names: Mutex<LruCache<DirectoryOfUser, (Names, Instant)>>,
}

impl SourceReplayer {
    pub fn new(context: Context) -> Self {
        Self { context, names: Mutex::new(LruCache::sparse(DIRECTORIES_KEPT)) }
    }

    fn recent_names(&self, user: &User, path: &Arc<Path>) -> Names {
        let key = (user.clone(), path.clone());
        let mut kept = self.names.lock();
        if let Some((names, _)) = kept.get(&key).filter(|(_, read)| read.elapsed() < NAMES_KEPT_FOR) {
            return names.clone();
        }
        let names = Names::default();
        kept.put(key, (names.clone(), Instant::now()));
        names
    }
}

/// As many as can be had.
fn read_names(dir: &SourceDir) -> FxHashSet<OsString> {
    let mut names = FxHashSet::default();
    let _ = dir.list_while(|name, _| {
        names.insert(name.to_owned());
        names.len() < MAX_NAMES
    });
    names
}

impl Replayer for SourceReplayer {
    /// Some clients keep attributes for only a second.
    fn max_lead(&self) -> usize {
        192
    }

    /// A client asks its server whenever a directory is opened, so nothing can be done ahead.
    fn list(&self, _: &User, _: &Arc<Path>) {}

    fn look_up(&self, user: &User, path: &Arc<Path>, names: &[&OsStr]) -> Option<Vec<Arc<CachedFile>>> {
        let source = &self.context.source;
        let dir = source.open_dir(user, path).ok()?;
        // What others are changing, the job must be the first to ask about.
        if names.is_empty() || !source.is_settled(&dir.stat().ok()?, Duration::ZERO) {
            return Some(Vec::new());
        }
        // So too a name that is not there: the client would remember that, and hide a checkpoint that comes meanwhile.
        let listed = self.recent_names(user, path);
        let listed = listed.get_or_init(|| read_names(&dir));
        let present: Vec<_> = names.iter().filter(|name| listed.contains(**name)).collect();
        let tree = SourceTree { context: &self.context, user: user.clone() };
        let file = |name: &&&OsStr| {
            let attrs = dir.stat_child(name).ok()?;
            if attrs.kind() != Kind::RegularFile || !source.is_settled(&attrs, Duration::ZERO) || !user.may_read(&attrs)
            {
                return None;
            }
            // Before a file goes to a public remote, that tier looks at the directories above it.
            tree.file(&Located { path: path.join(name).into(), attrs, is_reachable: true }).ok()
        };
        let files = self.context.fetcher.scheduler.map(Lane::Source, Priority::Background, &present, file);
        Some(files.into_iter().flatten().collect())
    }
}
