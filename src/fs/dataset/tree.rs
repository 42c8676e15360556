//! A dataset as a tree to walk. What a walk finds has been checked, and so costs the job's own lookup no call.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::child::may_hold_same_bytes;
use super::files::Files;
use super::listings::PutResult;
use crate::fetch::scheduler::Priority;
use crate::fs::{Result, SourceTree};
use crate::readahead::prefetch::walk::{Located, Tree};
use crate::source::{Attrs, Errno, Kind};

pub struct ListedTree<'a> {
    pub files: &'a Files,
    pub source: SourceTree<'a>,
}

impl Tree for ListedTree<'_> {
    fn below(&self) -> &dyn Tree {
        &self.source
    }

    fn stat_directory(&self, path: &Path) -> Result<Attrs> {
        Ok(self.files.listings.directory(&self.source.user, path)?.latest().0)
    }

    fn child(&self, parent: &Path, name: &OsStr) -> Result<(Attrs, Option<PathBuf>)> {
        let directory = self.files.listings.directory(&self.source.user, parent)?;
        let child = self.files.lookups.find_named(&self.source.user, &directory, name)?.ok_or(Errno::NOENT)?;
        Ok((child.attrs, (child.attrs.kind() == Kind::Symlink).then(|| child.target.into())))
    }

    fn children(&self, path: &Arc<Path>, each: &mut dyn FnMut(&OsStr, Result<Attrs>)) -> Result<()> {
        let Files { listings, lookups, .. } = self.files;
        let user = &self.source.user;
        let directory = listings.directory(user, path)?;
        listings.load(user, &directory, Priority::Background)?;
        lookups.check_all(user, &directory, Priority::Background);
        for entry in directory.entries_from(0) {
            let child = lookups.find_with_batch(user, &directory, entry.name());
            each(entry.name(), child.and_then(|child| Ok(child.ok_or(Errno::NOENT)?.attrs)));
        }
        Ok(())
    }

    fn recheck(&self, Located { path, attrs, .. }: &Located) -> std::result::Result<Attrs, &'static str> {
        let found = self.files.context.source.stat_uncached(&self.source.user, path).ok();
        let alike = found.filter(|found| may_hold_same_bytes(attrs, found));
        let found = alike.ok_or("it differs from its listing; run `warmfs refresh` first")?;
        if let Some((parent, name)) = path.parent().zip(path.file_name()) {
            self.files.listings.correct(&parent.into(), name, attrs);
        }
        Ok(found)
    }

    fn publish(&self, directory: &Path) -> PutResult {
        // A directory that cannot be listed has been reported by the walk.
        self.files.listings.publish(&self.source.user, directory).unwrap_or(Ok(()))
    }
}
