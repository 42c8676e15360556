//! Reading a dataset's files, and what happens when one turns out to differ from its listing.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::OFlags;

use super::listings::Listings;
use super::nodes::{Node, Nodes};
use crate::cache::{BLOCK_SIZE, Key};
use crate::fetch::scheduler::Lane;
use crate::fetch::{CachedFile, FetchError, Served};
use crate::fs::{Caller, Context, Kernel, NodeId, Opener, ReadDone, Result};
use crate::readahead::prefetch::walk::Located;
use crate::source::{Attrs, Descriptors, Errno, SourceFile, User};

/// How often one read follows a file to a new version.
const MAX_ATTEMPTS: u8 = 4;

pub struct Files {
    pub context: Context,
    pub nodes: Nodes,
    pub listings: Arc<Listings>,
    /// Of files of several blocks. Each had the key's version when it was opened.
    descriptors: Descriptors<Key>,
}

/// One request's way to a file.
#[derive(Clone)]
struct Reader {
    files: Arc<Files>,
    node: Node,
    caller: Caller,
    user: User,
}

struct Guessed {
    files: Arc<Files>,
    user: User,
    located: Located,
}

struct Read {
    caller: Caller,
    id: NodeId,
    range: (u64, u32),
    attempts: u8,
    done: ReadDone,
}

impl Files {
    pub fn new(context: Context) -> Arc<Self> {
        let (nodes, listings) =
            (Nodes::new(context.source.clone(), context.table.clone()), Listings::new(context.clone()));
        Arc::new(Self { context, nodes, listings, descriptors: Descriptors::new() })
    }

    pub fn close_idle(&self, time: Duration) {
        self.descriptors.idle_for(time).into_iter().for_each(|key| drop(self.descriptors.take(key)));
    }

    /// `None` unless its version stands for its bytes.
    pub fn key(&self, node: &Node) -> Option<Key> {
        self.is_settled(node).then(|| self.context.config.keys.of_file(&self.context.source, &node.path, &node.attrs))
    }

    fn is_settled(&self, node: &Node) -> bool {
        self.context.config.keys.has_version(&node.attrs)
            && self.context.source.is_settled(&node.attrs, node.seen_for())
    }

    fn reader(self: &Arc<Self>, caller: Caller, node: Node) -> Reader {
        Reader { files: self.clone(), node, caller, user: self.context.user(caller) }
    }

    pub fn open(self: &Arc<Self>, caller: Caller, node: Node) -> Result<Arc<SourceFile>> {
        self.reader(caller, node).open()
    }

    fn pool_key(&self, path: &Path, attrs: &Attrs) -> Option<Key> {
        (attrs.size > BLOCK_SIZE).then(|| self.context.config.keys.of_file(&self.context.source, path, attrs))
    }

    fn open_version(
        &self,
        path: &Path,
        attrs: &Attrs,
        open: impl FnOnce() -> Result<SourceFile>,
    ) -> Result<Arc<SourceFile>> {
        // A small file is read once and checked afterwards, so it needs neither the pool nor a stat beforehand.
        let Some(key) = self.pool_key(path, attrs) else { return open().map(Arc::new) };
        self.descriptors.get_or_open(key, || {
            let (source, file) = (&self.context.source, open()?);
            if source.version(&file.stat()?) == source.version(attrs) { Ok(file) } else { Err(Errno::STALE) }
        })
    }

    /// A file that nobody has asked for yet. Its later readers share its descriptor.
    pub fn guess(self: &Arc<Self>, user: &User, located: Located) -> Arc<CachedFile> {
        let Located { path, attrs, is_reachable } = located.clone();
        self.context.cached_file(
            path,
            &attrs,
            is_reachable,
            Guessed { files: self.clone(), user: user.clone(), located },
        )
    }

    pub fn read(self: &Arc<Self>, caller: Caller, id: NodeId, range: (u64, u32), done: ReadDone) {
        self.attempt(Read { caller, id, range, attempts: 0, done });
    }

    fn attempt(self: &Arc<Self>, read: Read) {
        let Some(node) = self.nodes.get(read.id).ok().filter(|_| read.attempts < MAX_ATTEMPTS) else {
            // So that the very next open asks, gets ESTALE, and looks the name up again.
            self.context.kernel.expire_attrs(read.id);
            return (read.done)(Err(Errno::STALE));
        };
        let ((offset, length), is_settled, reader) =
            (read.range, self.is_settled(&node), self.reader(read.caller, node));
        let (file, user, length) = (reader.cached_file(), reader.user.clone(), u64::from(length));
        let then = move |served| reader.answer(served, Read { attempts: read.attempts + 1, ..read });
        if is_settled {
            self.context.read_ahead.read(file, &user, offset, length, Box::new(then));
        } else {
            self.context.fetcher.read_uncached(
                &file,
                offset..offset.saturating_add(length),
                Box::new(|served, _| then(served)),
            );
        }
    }

    /// Ends a node whose file is not what its listing says. Never waits.
    pub fn retire(&self, id: NodeId) {
        let names = self.nodes.under_names(id, usize::MAX);
        self.nodes.retire(id);
        self.context.kernel.expire_attrs(id);
        for node in names {
            log::warn!("{} changed under an immutable mount", node.path.display());
            self.key(&node).into_iter().for_each(|key| self.context.fetcher.demote(key));
            self.listings.correct(&node.parent.path, node.name(), &node.attrs);
            self.context.kernel.forget_name_soon(node.parent.id, node.name());
        }
    }
}

impl Reader {
    fn cached_file(&self) -> Arc<CachedFile> {
        let Node { path, attrs, parent, .. } = &self.node;
        self.files.context.cached_file(path.clone(), attrs, parent.is_searchable(), self.clone())
    }

    fn answer(self, served: std::result::Result<Served, FetchError>, read: Read) {
        match served {
            Ok(served) if self.files.nodes.serve(&self.node) => (read.done)(Ok((served, self.node.attrs.size))),
            Ok(_) => self.files.attempt(read),
            Err(FetchError::Changed | FetchError::Source(Errno::STALE | Errno::NOENT | Errno::NOTDIR)) => {
                self.files.context.fetcher.scheduler.clone().run(Lane::Source, move || match self.recheck() {
                    Ok(()) => self.files.attempt(read),
                    Err(errno) => (read.done)(Err(errno)),
                });
            }
            Err(FetchError::Source(errno)) => (read.done)(Err(errno)),
        }
    }

    /// Opens the file under any of its names, and says whether that took the daemon's rights.
    fn open_by_name(&self) -> Result<(SourceFile, bool)> {
        let (source, mut result) = (&self.files.context.source, self.open_at(&self.node));
        if self.node.attrs.is_hard_linked() {
            let has_version = |file: &SourceFile| {
                file.stat().is_ok_and(|found| source.version(&found) == source.version(&self.node.attrs))
            };
            for other in self.files.nodes.under_names(self.node.id, usize::MAX).iter().skip(1) {
                if result.as_ref().is_ok_and(|(file, _)| has_version(file)) {
                    break;
                }
                result = self.open_at(other).or(result);
            }
        }
        result
    }

    /// The kernel has judged the open, and tells us only who reads. That may be someone who was handed the descriptor
    /// or a directory, who may only run the file, or whose groups we cannot see. A refusal that none of these explains
    /// is the verdict of the source's own rules.
    fn open_at(&self, node: &Node) -> Result<(SourceFile, bool)> {
        let (source, daemon) = (&self.files.context.source, User::default());
        let file = match source.open_file(&self.user, &node.path, OFlags::RDONLY) {
            Err(Errno::ACCESS) if self.user != daemon => source.open_file(&daemon, &node.path, OFlags::PATH)?,
            opened => return Ok((opened?, false)),
        };
        let is_explained = || {
            self.caller.tid == 0
                || !self.user.may_read(&node.attrs)
                || file.xattr(&daemon, super::ACCESS_ACL.as_ref()).is_ok()
        };
        match file.reopen(&self.user, OFlags::RDONLY) {
            Err(Errno::ACCESS) if is_explained() => Ok((source.open_file(&daemon, &node.path, OFlags::RDONLY)?, true)),
            opened => Ok((opened?, false)),
        }
    }

    /// Finds out what became of the file. The node moves on to its new version if the content is the same, and is
    /// retired otherwise.
    fn recheck(&self) -> Result<()> {
        let (Files { context, nodes, listings, descriptors, .. }, node) = (&*self.files, &self.node);
        let (source, known) = (&context.source, &node.attrs);
        let held = self.files.pool_key(&node.path, known).and_then(|key| descriptors.take(key));
        let held = held.and_then(|file| Some((file.stat_uncached().ok()?, file, true, false)));
        let by_name = || {
            let (file, is_borrowed) = listings.while_mounted(&node.path, || self.open_by_name())?;
            let found = file.stat_uncached()?;
            let is_proven =
                known.birth != 0 && source.filesystem(known).has_stable_inodes && source.is_same_file(known, &found);
            Ok((found, Arc::new(file), is_proven, is_borrowed))
        };
        // A caller whom the source refuses must meet a new mode or owner at an open.
        let has_same_access = |found: &Attrs| (found.mode, found.uid, found.gid) == (known.mode, known.uid, known.gid);
        match held.map_or_else(by_name, Ok) {
            Ok((found, ..)) if source.version(&found) == source.version(known) => return Ok(()),
            Ok((found, file, is_proven, is_borrowed))
                if (!is_borrowed || has_same_access(&found)) && nodes.adopt(node, &found, is_proven) =>
            {
                self.files.pool_key(&node.path, &found).into_iter().for_each(|key| descriptors.put(key, file.clone()));
                self.files.context.kernel.expire_attrs(node.id);
                listings.correct(&node.parent.path, node.name(), known);
                if found.links == 0 {
                    context.kernel.forget_name_soon(node.parent.id, node.name());
                }
                return Ok(());
            }
            Ok(_) | Err(Errno::STALE | Errno::NOENT | Errno::NOTDIR) => {}
            Err(errno) => return Err(errno),
        }
        self.files.retire(node.id);
        Err(Errno::STALE)
    }
}

impl Opener for Reader {
    fn open(&self) -> Result<Arc<SourceFile>> {
        self.files.open_version(&self.node.path, &self.node.attrs, || Ok(self.open_by_name()?.0))
    }

    fn changed(&self) {
        if self.recheck().is_err() {
            let id = self.node.id;
            self.files.retire(id);
            self.files.context.kernel.soon(move |kernel| kernel.drop_pages(id));
        }
    }
}

impl Opener for Guessed {
    fn open(&self) -> Result<Arc<SourceFile>> {
        let Self { files, user, located: Located { path, attrs, .. } } = self;
        files.open_version(path, attrs, || files.context.source.open_file(user, path, OFlags::RDONLY))
    }
}
