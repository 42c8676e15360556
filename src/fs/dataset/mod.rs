//! The filesystem of `--immutable`: listings and nodes. It has no TTL, writers, handles, locks or page states.
//!
//! The kernel keeps what it is told for ever. That changes only on a refresh, or when a file that must be fetched
//! turns out to differ from its listing.

mod background;
mod build;
mod directory;
mod files;
mod listings;
mod lookahead;
mod mount_points;
pub mod nodes;
mod refresh;
#[cfg(test)]
mod tests;
mod tree;
mod trust;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{OFlags, SeekFrom};

use build::Child;
use directory::{Directory, Known};
use files::Files;
use lookahead::Lookahead;
use nodes::{DirNode, Node};

use super::{ACCESS_ACL, Room, SourceTree, Stat, is_acl, is_writing, read_xattr};
use super::{Caller, Context, DirEntry, Entry, Filesystem, HandleId, Needs, NodeId, Opened, ReadDone, Result};
use crate::cache::BLOCK_SIZE;
use crate::fetch::scheduler::Priority;
use crate::readahead::prefetch::walk::Tree;
use crate::source::{Errno, SourceFile, User, Xattrs};

const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(2);

pub struct Dataset {
    files: Arc<Files>,
    lookahead: Arc<Lookahead>,
}

/// For names and attributes. The kernel has checked the caller's way here, which may begin at a directory that they
/// were handed, below one that they may not search.
fn as_user_or_daemon<T>(user: &User, call: impl Fn(&User) -> Result<T>) -> Result<T> {
    match call(user) {
        Err(Errno::ACCESS) if *user != User::default() => call(&User::default()),
        result => result,
    }
}

impl Dataset {
    pub fn new(context: Context) -> std::io::Result<Arc<Self>> {
        let files = Files::new(context);
        let weak = Arc::downgrade(&files);
        std::thread::Builder::new().name("housekeeping".into()).spawn(move || {
            while let Some(files) = weak.upgrade() {
                files.close_idle(HOUSEKEEPING_INTERVAL);
                files.listings.trim(|path| files.nodes.find_directory(path).is_some());
                drop(files);
                std::thread::sleep(HOUSEKEEPING_INTERVAL);
            }
        })?;
        Ok(Arc::new(Self { lookahead: Lookahead::new(&files), files }))
    }

    fn user(&self, caller: Caller) -> User {
        self.files.context.user(caller)
    }

    fn known(&self, node: &DirNode) -> Option<Arc<Directory>> {
        self.files.listings.known(&node.path).inspect(|directory| self.files.nodes.note_checked(node, &directory.attrs))
    }

    fn check(&self, user: &User, node: &DirNode) -> Result<Arc<Directory>> {
        let directory = self.files.listings.directory(user, &node.path)?;
        self.files.nodes.note_checked(node, &directory.attrs);
        Ok(directory)
    }

    fn enter(&self, parent: &Arc<DirNode>, name: &OsStr, child: Option<Child>) -> Result<Entry> {
        let Some(Child { attrs, is_settled, .. }) = child else { return Ok(Entry { stat: None, ttl: FOREVER }) };
        // A directory can change without its parent, so only a stat of its own counts.
        let checked = attrs.is_dir().then(|| self.files.listings.known(&parent.path.join(name)));
        let ttl = if matches!(checked, Some(None)) { Duration::ZERO } else { FOREVER };
        let attrs = checked.flatten().map_or(attrs, |directory| directory.attrs);
        let is_settled = is_settled || self.files.context.source.is_settled(&attrs, Duration::ZERO);
        let node = self.files.nodes.enter(parent, name, &attrs, is_settled)?;
        Ok(Entry { stat: Some(Stat { node, attrs, ttl }), ttl: FOREVER })
    }

    fn note_lookup(&self, caller: Caller, directory: &Arc<Directory>) {
        self.files.listings.note_lookup(|| self.user(caller), directory);
        self.lookahead.note_entered(|| self.user(caller), directory);
    }

    fn list(
        &self,
        caller: Caller,
        node: &Arc<DirNode>,
        directory: &Directory,
        offset: u64,
        bytes: usize,
    ) -> Vec<DirEntry> {
        self.lookahead.note_entered(|| self.user(caller), directory);
        let mut room = Room::new(bytes);
        let (mut entries, first) = room.dots(node.id, node.parent_id(), offset);
        let fitting = directory.children_from(first).take_while(|(listed, _)| room.take(listed.name()));
        entries.extend(fitting.zip(first..).map(|((listed, child), index)| {
            let entry = child.and_then(|child| self.enter(node, listed.name(), Some(child)).ok());
            DirEntry::named(listed.name(), listed.attrs.kind(), index, entry)
        }));
        entries
    }

    /// The node's entry in its parent's listing, if that is in memory and describes it still.
    fn listed(&self, node: &Node) -> Option<Child> {
        let Known::Present(child) = self.files.listings.known(&node.parent.path)?.child(node.name()) else {
            return None;
        };
        let attrs = if node.attrs.is_dir() { self.files.listings.known(&node.path)?.attrs } else { node.attrs };
        (child.attrs.ctime == attrs.ctime).then_some(child)
    }

    fn listed_xattrs(&self, id: NodeId) -> Option<Xattrs> {
        Some(self.listed(&self.files.nodes.get(id).ok()?)?.xattrs)
    }

    fn open_for_metadata(&self, user: &User, id: NodeId) -> Result<SourceFile> {
        let path = self.path_of(id, None).ok_or(Errno::STALE)?;
        let open = || as_user_or_daemon(user, |user| self.files.context.source.open_file(user, &path, OFlags::PATH));
        // Such an open wakes no automounter at its last name.
        match self.files.listings.while_mounted(path.parent().unwrap_or(&path), open) {
            // Otherwise the kernel's second try would find it in the listing again.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::STALE) if id != NodeId::ROOT => {
                self.files.retire(id);
                Err(Errno::STALE)
            }
            opened => opened,
        }
    }
}

impl Filesystem for Dataset {
    fn context(&self) -> &Context {
        &self.files.context
    }

    fn needs(&self) -> Needs {
        Needs { sees_changes: false }
    }

    fn drain(&self, deadline: Instant) -> bool {
        self.context().read_ahead.stop();
        self.files.listings.drain(deadline) & self.context().fetcher.drain(deadline)
    }

    fn path_of(&self, node: NodeId, name: Option<&OsStr>) -> Option<Arc<Path>> {
        let nodes = &self.files.nodes;
        let path = nodes
            .directory(node)
            .map(|directory| directory.path.clone())
            .or_else(|_| nodes.get(node).map(|node| node.path))
            .ok()?;
        Some(name.map_or_else(|| path.clone(), |name| path.join(name).into()))
    }

    fn node_at(&self, path: &Path) -> Option<NodeId> {
        let nodes = &self.files.nodes;
        Some(nodes.child(&*nodes.find_directory(path.parent()?)?, path.file_name()?)?.0)
    }

    fn refresh(&self, path: &Path) -> anyhow::Result<()> {
        refresh::Refresh::run(&self.files, path)
    }

    fn tree(&self, user: User) -> Box<dyn Tree + '_> {
        Box::new(tree::ListedTree {
            listings: &self.files.listings,
            source: SourceTree { context: self.context(), user },
        })
    }

    fn try_lookup(&self, caller: Caller, parent: NodeId, name: &OsStr) -> Option<Entry> {
        let parent = self.files.nodes.directory(parent).ok()?;
        let directory = self.known(&parent)?;
        let child = match directory.child(name) {
            Known::Present(child) => Some(child),
            Known::Absent => None,
            Known::Nothing => return None,
        };
        self.note_lookup(caller, &directory);
        self.enter(&parent, name, child).ok()
    }

    fn lookup(&self, caller: Caller, parent: NodeId, name: &OsStr) -> Result<Entry> {
        let (user, parent) = (self.user(caller), self.files.nodes.directory(parent)?);
        let directory = self.check(&user, &parent)?;
        self.files.listings.load_if_quick(&user, &directory);
        self.note_lookup(caller, &directory);
        self.enter(&parent, name, self.files.listings.child(&user, &directory, name)?)
    }

    fn forget(&self, node: NodeId, lookups: u64) {
        self.files.nodes.forget(node, lookups);
    }

    fn try_stat(&self, _: Caller, node: NodeId) -> Option<Stat> {
        let attrs = match self.files.nodes.directory(node) {
            Ok(directory) => self.known(&directory)?.attrs,
            Err(_) => self.files.nodes.attrs(node).ok()?,
        };
        Some(Stat { node, attrs, ttl: FOREVER })
    }

    fn stat(&self, caller: Caller, node: NodeId) -> Result<Stat> {
        let attrs = match self.files.nodes.directory(node) {
            Ok(directory) => {
                self.check(&self.user(caller), &directory).inspect(|_| self.lookahead.note_waited())?.attrs
            }
            Err(_) => self.files.nodes.attrs(node)?,
        };
        Ok(Stat { node, attrs, ttl: FOREVER })
    }

    fn try_read_link(&self, node: NodeId) -> Option<Vec<u8>> {
        Some(self.listed(&self.files.nodes.get(node).ok()?)?.target.into_vec()).filter(|target| !target.is_empty())
    }

    fn read_link(&self, caller: Caller, node: NodeId) -> Result<Vec<u8>> {
        let (known, link) = (self.files.nodes.attrs(node)?, self.open_for_metadata(&self.user(caller), node)?);
        match link.stat() {
            Ok(found) if (found.kind(), found.size, found.mtime) == (known.kind(), known.size, known.mtime) => {
                Ok(link.read_link()?.into_vec())
            }
            Ok(_) | Err(Errno::STALE) => {
                self.files.retire(node);
                Err(Errno::STALE)
            }
            Err(errno) => Err(errno),
        }
    }

    fn try_xattr(&self, node: NodeId, name: &OsStr) -> Option<Result<Vec<u8>>> {
        match self.listed_xattrs(node) {
            Some(Xattrs::None) => Some(Err(Errno::NODATA)),
            Some(Xattrs::Other) if is_acl(name) => Some(Err(Errno::NODATA)),
            _ => self.known(&*self.files.nodes.directory(node).ok().filter(|_| name == ACCESS_ACL)?)?.access_acl(),
        }
    }

    fn xattr(&self, caller: Caller, node: NodeId, name: &OsStr) -> Result<Vec<u8>> {
        let user = self.user(caller);
        let directory = self.files.nodes.directory(node).ok().and_then(|directory| self.check(&user, &directory).ok());
        let value = read_xattr(&self.open_for_metadata(&user, node)?, &user, name);
        if let Some(directory) = directory.filter(|_| name == ACCESS_ACL && matches!(value, Ok(_) | Err(Errno::NODATA)))
        {
            directory.set_access_acl(value.clone());
        }
        value
    }

    fn try_xattr_names(&self, node: NodeId) -> Option<Vec<u8>> {
        (self.listed_xattrs(node)? == Xattrs::None).then(Vec::new)
    }

    fn xattr_names(&self, caller: Caller, node: NodeId) -> Result<Vec<u8>> {
        let user = self.user(caller);
        self.open_for_metadata(&user, node)?.xattr_names(&user)
    }

    fn try_open(&self, _: Caller, node: NodeId, flags: OFlags) -> Option<Opened> {
        let size = self.files.nodes.attrs(node).ok().filter(|_| !is_writing(flags))?.size;
        (!self.config().passthrough || size <= BLOCK_SIZE).then(|| unchanging(node, size))
    }

    fn open(&self, _: Caller, id: NodeId, flags: OFlags) -> Result<Opened> {
        if is_writing(flags) {
            return Err(Errno::ROFS);
        }
        let node = self.files.nodes.get(id)?;
        let key = self.files.key(&node).filter(|_| self.config().passthrough);
        let backing = key.and_then(|key| self.context().fetcher.tiers.verified_file(key, node.attrs.size));
        Ok(Opened { backing: backing.filter(|_| self.files.nodes.serve(&node)), ..unchanging(id, node.attrs.size) })
    }

    fn read(&self, caller: Caller, node: NodeId, _: HandleId, range: (u64, u32), done: ReadDone) {
        self.files.read(caller, node, range, done);
    }

    /// Only the source knows where the holes are, so it is asked about a file that has any.
    fn seek(&self, caller: Caller, node: NodeId, to: SeekFrom) -> Result<u64> {
        let node = self.files.nodes.get(node)?;
        let (size, has_holes) = (node.attrs.size, node.attrs.blocks.saturating_mul(512) < node.attrs.size);
        match (to, has_holes.then(|| self.files.open(caller, node))) {
            (_, Some(Ok(file))) => file.seek(to),
            (SeekFrom::Data(offset), _) if offset < size => Ok(offset),
            (SeekFrom::Hole(offset), _) if offset < size => Ok(size),
            _ => Err(Errno::NXIO),
        }
    }

    fn try_read_directory(&self, caller: Caller, node: NodeId, offset: u64, bytes: usize) -> Option<Vec<DirEntry>> {
        let node = self.files.nodes.directory(node).ok()?;
        if offset == 0 {
            self.lookahead.note_listed(|| self.user(caller), &node.path);
        }
        let directory = self.known(&node).filter(|directory| directory.loaded().is_some())?;
        Some(self.list(caller, &node, &directory, offset, bytes))
    }

    fn read_directory(
        &self,
        caller: Caller,
        node: NodeId,
        _: HandleId,
        offset: u64,
        bytes: usize,
    ) -> Result<Vec<DirEntry>> {
        let (user, node) = (self.user(caller), self.files.nodes.directory(node)?);
        let directory = self.check(&user, &node)?;
        self.files.listings.load(&user, &directory, Priority::Reader)?;
        Ok(self.list(caller, &node, &directory, offset, bytes))
    }
}

fn unchanging(node: NodeId, size: u64) -> Opened {
    Opened {
        node,
        handle: HandleId::NONE,
        size,
        keep_pages: true,
        needs_flush: false,
        is_write_only: false,
        backing: None,
    }
}
