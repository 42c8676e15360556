//! The source as a tree to walk, for commands that name paths instead of nodes.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::{Context, Opener, Result};
use crate::cache::BLOCK_SIZE;
use crate::cache::store::PutError;
use crate::fetch::CachedFile;
use crate::fetch::scheduler::{Lane, Priority, Scheduler};
use crate::readahead::prefetch::walk::{Located, Tree};
use crate::source::{Attrs, Kind, Source, SourceFile, User};

pub struct SourceTree<'a> {
    pub context: &'a Context,
    pub user: User,
}

/// Opens a file that has no node. One of several blocks stays open for as long as its blocks are wanted.
struct ByPath {
    source: Arc<Source>,
    user: User,
    path: Arc<Path>,
    kept: Option<Mutex<Option<Arc<SourceFile>>>>,
}

impl ByPath {
    fn cached_file(context: &Context, user: &User, Located { path, attrs, is_reachable }: &Located) -> Arc<CachedFile> {
        let kept = (attrs.size > BLOCK_SIZE).then(Mutex::default);
        let opener = Self { source: context.source.clone(), user: user.clone(), path: path.clone(), kept };
        context.cached_file(path.clone(), attrs, *is_reachable, opener)
    }
}

impl Drop for ByPath {
    fn drop(&mut self) {
        // Closing may wait for the source, and the last to hold the file may be a task.
        if let Some(file) = self.kept.take().and_then(Mutex::into_inner) {
            Scheduler::global().run(Lane::Metadata, move || drop(file));
        }
    }
}

impl Opener for ByPath {
    fn open(&self) -> Result<Arc<SourceFile>> {
        let open = || self.source.open_file(&self.user, &self.path, OFlags::RDONLY).map(Arc::new);
        let Some(mut kept) = self.kept.as_ref().map(Mutex::lock) else { return open() };
        let file = kept.take().filter(|file| !file.is_disconnected()).map_or_else(open, Ok)?;
        Ok(kept.insert(file).clone())
    }
}

// The lowest tree: a method that it left to the default would call itself.
#[deny(clippy::missing_trait_methods)]
impl Tree for SourceTree<'_> {
    fn below(&self) -> &dyn Tree {
        self
    }

    fn roots(&self) -> [&Path; 2] {
        [&self.context.config.mountpoint, self.context.source.path()]
    }

    fn stat_directory(&self, path: &Path) -> Result<Attrs> {
        self.context.source.stat(&self.user, path)
    }

    fn child(&self, parent: &Path, name: &OsStr) -> Result<(Attrs, Option<PathBuf>)> {
        let source = &self.context.source;
        let path = parent.join(name).into();
        let attrs = Source::stat(source, &self.user, Arc::as_ref(&path))?;
        let read_link = || source.open_file(&self.user, &path, OFlags::PATH)?.read_link();
        Ok((attrs, (attrs.kind() == Kind::Symlink).then(read_link).transpose()?.map(PathBuf::from)))
    }

    fn children(&self, path: &Arc<Path>, each: &mut dyn FnMut(&OsStr, Result<Attrs>)) -> Result<()> {
        let dir = self.context.source.open_dir(&self.user, path)?;
        let mut names = Vec::new();
        dir.list(|name, _| names.push(name.to_owned()))?;
        for batch in names.chunks(4096) {
            let found = self
                .context
                .fetcher
                .scheduler
                .map(Lane::Source, Priority::Background, batch, |name| dir.stat_child(name));
            for (name, found) in batch.iter().zip(found) {
                each(name, found);
            }
        }
        Ok(())
    }

    fn file(&self, located: &Located) -> std::result::Result<Arc<CachedFile>, String> {
        if !self.context.config.keys.has_version(&located.attrs) {
            return Err("its ctime is 0, so it is cached only under an explicit --namespace".into());
        }
        Ok(ByPath::cached_file(self.context, &self.user, located))
    }

    fn is_settled(&self, attrs: &Attrs, seen_for: Duration) -> bool {
        self.context.source.is_settled(attrs, seen_for)
    }

    fn recheck(&self, _: &Located) -> std::result::Result<Attrs, &'static str> {
        Err("it changed while it was read")
    }

    fn expect_open(&self, _: &Located) {}

    fn publish(&self, _: &Path) -> std::result::Result<(), PutError> {
        Ok(())
    }
}
