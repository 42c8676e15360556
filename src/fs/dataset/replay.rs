//! A dataset as a start-up profile is replayed on it. What is checked here costs the job's own lookups no call.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Arc, Weak};

use super::directory::Directory;
use super::files::Files;
use crate::fetch::CachedFile;
use crate::fetch::scheduler::Priority;
use crate::profile::Replayer;
use crate::source::User;

/// Checks fall back on the daemon's rights, since the kernel decides who sees them. A replay has no such excuse.
fn enter(files: &Files, user: &User, path: &Path) -> Option<Arc<Directory>> {
    let mut entered = None;
    for above in Vec::from_iter(path.ancestors()).into_iter().rev() {
        let directory = files.listings.directory(user, above).ok()?;
        if !user.is_daemon() && !user.may_search(&directory.latest().0) {
            return None;
        }
        entered = Some(directory);
    }
    entered
}

impl Replayer for Weak<Files> {
    /// Checks last, so only the waste of a wrong profile limits it.
    fn max_lead(&self) -> usize {
        512
    }

    fn list(&self, user: &User, path: &Arc<Path>) {
        if let Some(files) = self.upgrade()
            && let Some(directory) = enter(&files, user, path)
            && user.may_read(&directory.attrs)
        {
            // The job tries again, and gets the error.
            let _ = files.listings.load(user, &directory, Priority::Background);
        }
    }

    fn look_up(&self, user: &User, path: &Arc<Path>, names: &[&OsStr]) -> Option<Vec<Arc<CachedFile>>> {
        let files = self.upgrade()?;
        let directory = enter(&files, user, path)?;
        files.listings.load_if_quick(user, &directory);
        files.lookups.check(user, &directory, names, Priority::Background);
        let file = |name: &&OsStr| {
            let child = files.listings.checker.known(&directory, name)??;
            files.unread_file(user, &directory, name, &child)
        };
        Some(names.iter().filter_map(file).collect())
    }
}
