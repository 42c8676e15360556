//! Reading a dataset's files, and what happens when one turns out to differ from its listing.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::OFlags;

use super::child::Child;
use super::directories::Directories;
use super::directory::Directory;
use super::listings::Listings;
use super::lookups::Lookups;
use super::nodes::{Node, Nodes};
use crate::cache::{BLOCK_SIZE, Key};
use crate::fetch::scheduler::Lane;
use crate::fetch::{CachedFile, FetchError, Served};
use crate::fs::{Caller, Context, Kernel, NodeId, Opener, ReadDone, Result};
use crate::source::access::{Reason, or_as_daemon};
use crate::source::{Attrs, Descriptors, Errno, Kind, SourceFile, User};

/// How often one read follows a file to a new version.
const MAX_ATTEMPTS: u8 = 4;

pub struct Files {
    pub context: Context,
    pub nodes: Nodes,
    pub listings: Arc<Listings>,
    pub lookups: Lookups,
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

/// The way to a file that nobody has asked for yet.
struct Unread {
    files: Arc<Files>,
    user: User,
    path: Arc<Path>,
    attrs: Attrs,
}

struct OpenedByName {
    file: SourceFile,
    took_daemons_rights: bool,
}

struct FoundAgain {
    attrs: Attrs,
    file: Arc<SourceFile>,
    /// Proven, and not just likely.
    is_same_file: bool,
    took_daemons_rights: bool,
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
        let listings = Listings::new(context.clone());
        Arc::new(Self {
            nodes: Nodes::new(context.source.clone(), context.config.keys.clone(), context.table.clone()),
            lookups: Lookups { listings: listings.clone() },
            listings,
            descriptors: Descriptors::new(),
            context,
        })
    }

    pub fn directories(&self) -> &Directories {
        &self.listings.checker.directories
    }

    pub fn close_idle(&self, time: Duration) {
        for key in self.descriptors.idle_for(time) {
            self.descriptors.take(key);
        }
    }

    /// `None` unless its version stands for its bytes.
    pub fn key(&self, node: &Node) -> Option<Key> {
        self.is_settled(node).then_some(node.key)
    }

    fn is_settled(&self, node: &Node) -> bool {
        self.context.config.keys.has_version(&node.attrs)
            && self.context.source.is_settled(&node.attrs, node.seen_for())
    }

    fn reader(self: &Arc<Self>, caller: Caller, node: Node) -> Reader {
        Reader { files: self.clone(), node, caller, user: self.context.reader(caller) }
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

    /// A file that nobody has asked for yet, if it can be cached and the user may read it. Its later readers share its
    /// descriptor.
    pub fn unread_file(
        self: &Arc<Self>,
        user: &User,
        directory: &Directory,
        name: &OsStr,
        child: &Child,
    ) -> Option<Arc<CachedFile>> {
        let attrs = child.attrs;
        let is_settled = child.is_settled || self.context.source.is_settled(&attrs, Duration::ZERO);
        let is_cacheable =
            attrs.kind() == Kind::RegularFile && is_settled && self.context.config.keys.has_version(&attrs);
        if !is_cacheable || !user.may_read(&attrs) {
            return None;
        }
        let path = Arc::<Path>::from(directory.path.join(name));
        let opener = Unread { files: self.clone(), user: user.clone(), path: path.clone(), attrs };
        Some(self.context.cached_file(path, &attrs, directory.is_searchable(), opener))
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
        let (offset, length) = (read.range.0, u64::from(read.range.1));
        let is_settled = self.is_settled(&node);
        let reader = self.reader(read.caller, node);
        let file = reader.cached_file();
        let user = reader.user.clone();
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
            if let Some(key) = self.key(&node) {
                self.context.fetcher.demote(key);
            }
            self.listings.correct(&node.parent.path, node.name(), &node.attrs);
            self.context.kernel.forget_name_soon(node.parent.id, node.name());
        }
    }
}

impl Reader {
    fn cached_file(&self) -> Arc<CachedFile> {
        let Node { key, path, attrs, parent, .. } = &self.node;
        self.files.context.cached_file_with_key(*key, path.clone(), attrs, parent.is_searchable(), self.clone())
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

    /// Opens the file under any of its names.
    fn open_by_name(&self) -> Result<OpenedByName> {
        let source = &self.files.context.source;
        let mut result = self.open_at(&self.node);
        if self.node.attrs.is_hard_linked() {
            let has_version = |file: &SourceFile| {
                file.stat().is_ok_and(|found| source.version(&found) == source.version(&self.node.attrs))
            };
            for other in self.files.nodes.under_names(self.node.id, usize::MAX).iter().skip(1) {
                if result.as_ref().is_ok_and(|opened| has_version(&opened.file)) {
                    break;
                }
                result = self.open_at(other).or(result);
            }
        }
        result
    }

    /// The kernel has judged the open, and tells us only who reads.
    fn open_at(&self, node: &Node) -> Result<OpenedByName> {
        let source = &self.files.context.source;
        let daemon = User::default();
        match source.open_past_directories(&self.user, Reason::AlreadyOpen, &node.path, OFlags::RDONLY) {
            Err(Errno::ACCESS) if !self.user.is_daemon() => {}
            opened => return Ok(OpenedByName { file: opened?, took_daemons_rights: false }),
        }
        let file = source.open_file(&daemon, &node.path, OFlags::PATH)?;
        let reason = Reason::UnseenOpen { attrs: &node.attrs, file: &file, are_groups_hidden: self.caller.tid == 0 };
        or_as_daemon(&self.user, reason, |user| {
            Ok(OpenedByName { file: file.reopen(user, OFlags::RDONLY)?, took_daemons_rights: user.is_daemon() })
        })
    }

    /// What the source holds now: through the descriptor that has been read from, or else under the file's name.
    fn find_again(&self) -> Result<FoundAgain> {
        let source = &self.files.context.source;
        let known = &self.node.attrs;
        let held = self.files.pool_key(&self.node.path, known).and_then(|key| self.files.descriptors.take(key));
        if let Some(file) = held
            && let Ok(attrs) = file.stat_uncached()
        {
            return Ok(FoundAgain { attrs, file, is_same_file: true, took_daemons_rights: false });
        }
        let OpenedByName { file, took_daemons_rights } =
            self.files.directories().while_mounted(&self.node.path, || self.open_by_name())?;
        let attrs = file.stat_uncached()?;
        let is_same_file =
            known.birth != 0 && source.filesystem(known).has_stable_inodes && source.is_same_file(known, &attrs);
        Ok(FoundAgain { attrs, file: Arc::new(file), is_same_file, took_daemons_rights })
    }

    /// Finds out what became of the file. The node moves on to its new version if the content is the same, and is
    /// retired otherwise.
    fn recheck(&self) -> Result<()> {
        let source = &self.files.context.source;
        match self.find_again() {
            Ok(found) if source.version(&found.attrs) == source.version(&self.node.attrs) => return Ok(()),
            Ok(found) => {
                if self.adopt(found) {
                    return Ok(());
                }
            }
            Err(Errno::STALE | Errno::NOENT | Errno::NOTDIR) => {}
            Err(errno) => return Err(errno),
        }
        self.files.retire(self.node.id);
        Err(Errno::STALE)
    }

    fn adopt(&self, found: FoundAgain) -> bool {
        let Self { files, node, .. } = self;
        // A caller whom the source refuses must meet a new mode or owner at an open.
        let access = |attrs: &Attrs| (attrs.mode, attrs.uid, attrs.gid);
        if found.took_daemons_rights && access(&found.attrs) != access(&node.attrs) {
            return false;
        }
        if !files.nodes.adopt(node, &found.attrs, found.is_same_file) {
            return false;
        }
        if let Some(key) = files.pool_key(&node.path, &found.attrs) {
            files.descriptors.put(key, found.file);
        }
        files.context.kernel.expire_attrs(node.id);
        files.listings.correct(&node.parent.path, node.name(), &node.attrs);
        if found.attrs.links == 0 {
            files.context.kernel.forget_name_soon(node.parent.id, node.name());
        }
        true
    }
}

impl Opener for Reader {
    fn open(&self) -> Result<Arc<SourceFile>> {
        self.files.open_version(&self.node.path, &self.node.attrs, || Ok(self.open_by_name()?.file))
    }

    fn changed(&self) {
        if self.recheck().is_err() {
            let id = self.node.id;
            self.files.retire(id);
            self.files.context.kernel.soon(move |kernel| kernel.drop_pages(id));
        }
    }
}

impl Opener for Unread {
    fn open(&self) -> Result<Arc<SourceFile>> {
        let Self { files, user, path, attrs } = self;
        files.open_version(path, attrs, || files.context.source.open_file(user, path, OFlags::RDONLY))
    }
}
