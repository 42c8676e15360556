//! A live mount as a tree to walk: the source's own, which also takes note of hinted files.

use super::Live;
use crate::fs::SourceTree;
use crate::readahead::prefetch::walk::{Located, Tree};
use crate::source::User;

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
    fn below(&self) -> &dyn Tree {
        &self.source
    }

    fn expect_open(&self, located: &Located) {
        self.live.expect_open(&self.source.user, located);
    }
}
