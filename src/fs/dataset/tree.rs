//! A dataset as a tree to walk: from its listings, and from the source only where those lack something.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::directory::Directory;
use super::listings::{Listings, Stores};
use crate::fetch::CachedFile;
use crate::fetch::scheduler::Priority;
use crate::fs::{Result, SourceTree};
use crate::readahead::prefetch::walk::{Located, Tree};
use crate::source::{Attrs, Errno, Kind};

pub struct ListedTree<'a> {
    pub listings: &'a Arc<Listings>,
    pub source: SourceTree<'a>,
}

impl ListedTree<'_> {
    fn loaded(&self, path: &Path) -> Result<Arc<Directory>> {
        let directory = self.listings.directory(&self.source.user, path)?;
        self.listings.load(&self.source.user, &directory, Priority::Prefetch)?;
        Ok(directory)
    }
}

impl Tree for ListedTree<'_> {
    fn roots(&self) -> [&Path; 2] {
        self.source.roots()
    }

    fn stat_directory(&self, path: &Path) -> Result<Attrs> {
        Ok(self.listings.directory(&self.source.user, path)?.attrs)
    }

    fn child(&self, parent: &Path, name: &OsStr) -> Result<(Attrs, Option<PathBuf>)> {
        let child = self.listings.child(&self.source.user, &self.loaded(parent)?, name)?.ok_or(Errno::NOENT)?;
        match child.attrs.kind() {
            Kind::Symlink if child.target.is_empty() => self.source.child(parent, name),
            kind => Ok((child.attrs, (kind == Kind::Symlink).then(|| child.target.into()))),
        }
    }

    fn children(&self, path: &Arc<Path>, each: &mut dyn FnMut(&OsStr, Result<Attrs>)) -> Result<()> {
        for (entry, child) in self.loaded(path)?.children_from(0) {
            let stat = || self.source.child(path, entry.name()).map(|(attrs, _)| attrs);
            each(entry.name(), child.map_or_else(stat, |child| Ok(child.attrs)));
        }
        Ok(())
    }

    fn file(&self, located: &Located) -> std::result::Result<Arc<CachedFile>, String> {
        self.source.file(located)
    }

    fn is_settled(&self, attrs: &Attrs, seen_for: Duration) -> bool {
        self.source.is_settled(attrs, seen_for)
    }

    fn recheck(&self, Located { path, attrs, .. }: &Located) -> std::result::Result<Attrs, &'static str> {
        let found = self.listings.context.source.stat_uncached(&self.source.user, path).ok();
        let alike =
            found.filter(|found| (found.kind(), found.size, found.mtime) == (attrs.kind(), attrs.size, attrs.mtime));
        let found = alike.ok_or("it differs from its listing; run `warmfs refresh` first")?;
        if let Some((parent, name)) = path.parent().zip(path.file_name()) {
            self.listings.correct(&parent.into(), name, attrs);
        }
        Ok(found)
    }

    fn publish(&self, directory: &Path) -> Stores {
        // A directory that cannot be listed has been reported by the walk.
        self.listings.publish(&self.source.user, directory).unwrap_or(Ok(()))
    }
}
