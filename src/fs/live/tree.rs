//! A live mount as a tree to walk: the source's own, which also takes note of hinted files.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::Live;
use crate::fetch::CachedFile;
use crate::fs::{Result, SourceTree};
use crate::readahead::prefetch::walk::{Located, Tree};
use crate::source::{Attrs, User};

pub struct LiveTree<'a> {
    live: &'a Live,
    source: SourceTree<'a>,
}

impl<'a> LiveTree<'a> {
    pub fn new(live: &'a Live, user: User) -> Self {
        live.hints.begin_use();
        Self { live, source: SourceTree { context: &live.context, user } }
    }
}

impl Tree for LiveTree<'_> {
    fn roots(&self) -> [&Path; 2] {
        self.source.roots()
    }

    fn stat_directory(&self, path: &Path) -> Result<Attrs> {
        self.source.stat_directory(path)
    }

    fn child(&self, parent: &Path, name: &OsStr) -> Result<(Attrs, Option<PathBuf>)> {
        self.source.child(parent, name)
    }

    fn children(&self, path: &Arc<Path>, each: &mut dyn FnMut(&OsStr, Result<Attrs>)) -> Result<()> {
        self.source.children(path, each)
    }

    fn file(&self, located: &Located) -> std::result::Result<Arc<CachedFile>, String> {
        self.source.file(located)
    }

    fn is_settled(&self, attrs: &Attrs, seen_for: Duration) -> bool {
        self.source.is_settled(attrs, seen_for)
    }

    fn recheck(&self, located: &Located) -> std::result::Result<Attrs, &'static str> {
        self.source.recheck(located)
    }

    fn expect_open(&self, located: &Located) {
        self.live.expect_open(&self.source.user, located);
    }
}
