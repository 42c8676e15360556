//! The filesystem of `--immutable`: listings and nodes. It has no TTL, writers, handles, locks or page states.
//!
//! Each directory and each file that is used is checked against the source once, and the kernel keeps the result for
//! ever. That changes only on a refresh, or when a file that must be fetched turns out to differ. Where other users
//! read, checks expire.

mod batches;
mod build;
mod checker;
mod child;
mod directories;
mod directory;
mod files;
mod freshness;
mod guesses;
mod listings;
mod lookups;
mod mount_points;
mod names;
pub mod nodes;
mod refresh;
mod replay;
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

use child::{Child, Known, may_hold_same_bytes};
use directory::{Directory, Event};
use files::Files;
use freshness::{FOREVER, Freshness};
use guesses::Guesses;
use nodes::{DirNode, Node};

use super::{ACCESS_ACL, Room, SourceTree, Stat, is_acl, is_writing, read_xattr};
use super::{Caller, Context, DirEntry, Entry, Filesystem, HandleId, Kernel, Needs, NodeId, Opened, ReadDone, Result};
use crate::cache::{BLOCK_SIZE, Key};
use crate::fetch::scheduler::Priority;
use crate::profile::Profiles;
use crate::readahead::prefetch::walk::Tree;
use crate::source::access::{Grants, Reason, is_for_running, or_as_daemon};
use crate::source::{Errno, SourceFile, User, Xattrs};

/// In a larger directory, a lookup for each file would cost more than its profile could gain.
const MAX_PROFILED_ENTRIES: usize = 4096;
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(2);

pub struct Dataset {
    files: Arc<Files>,
    guesses: Arc<Guesses>,
    profiles: Arc<Profiles>,
    /// Present where several users read, and checks expire.
    grants: Option<Grants<Key>>,
}

impl Dataset {
    pub fn new(context: Context) -> std::io::Result<Arc<Self>> {
        let files = Files::new(context);
        let weak = Arc::downgrade(&files);
        std::thread::Builder::new().name("housekeeping".into()).spawn(move || {
            while let Some(files) = weak.upgrade() {
                files.close_idle(HOUSEKEEPING_INTERVAL);
                files.directories().trim(|path| files.nodes.find_directory(path).is_some());
                drop(files);
                std::thread::sleep(HOUSEKEEPING_INTERVAL);
            }
        })?;
        let grants = files.directories().freshness.max_age().map(Grants::new);
        let profiles = files.context.profiles(Box::new(Arc::downgrade(&files)))?;
        Ok(Arc::new(Self { guesses: Guesses::new(&files), profiles, grants, files }))
    }

    fn user(&self, caller: Caller) -> User {
        self.files.context.user(caller)
    }

    fn freshness(&self) -> &Freshness {
        &self.files.directories().freshness
    }

    /// The directory, if it has had its stat.
    fn known(&self, node: &DirNode) -> Option<Arc<Directory>> {
        let directory = self.files.listings.known(&node.path)?;
        self.files.nodes.note_checked(node, &directory.latest().0);
        Some(directory)
    }

    fn check(&self, user: &User, node: &DirNode) -> Result<Arc<Directory>> {
        let directory = self.files.listings.directory(user, &node.path)?;
        self.files.nodes.note_checked(node, &directory.latest().0);
        Ok(directory)
    }

    /// The same for a job that is going into it, and so to whatever is mounted there.
    fn go_into(&self, user: &User, node: &DirNode) -> Result<Arc<Directory>> {
        let directories = self.files.directories();
        let directory = self.check(user, node)?;
        if directory.awaits_automount() {
            or_as_daemon(user, Reason::Metadata, |user| directories.open(user, &directory))?;
        }
        if !directories.is_covered(&directory) {
            return Ok(directory);
        }
        directories.forget_below(&node.path);
        self.context().kernel.expire_attrs(node.id);
        self.check(user, node)
    }

    fn stat_of_directory(&self, node: NodeId, directory: &Directory) -> Stat {
        let (attrs, checked) = directory.latest();
        Stat { node, attrs, ttl: self.freshness().time_left(checked) }
    }

    /// A node stands for one version, and its name's check decides how long the name leads to it.
    fn stat_of_file(&self, node: NodeId) -> Result<Stat> {
        Ok(Stat { node, attrs: self.files.nodes.attrs(node)?, ttl: FOREVER })
    }

    /// The kernel may keep it for as long as its check counts. So what has had none is looked up before it is used.
    fn enter(&self, parent: &Arc<DirNode>, name: &OsStr, child: Option<Child>) -> Result<Entry> {
        let Some(child) = child else { return Ok(Entry { stat: None, ttl: FOREVER }) };
        let node = self.files.nodes.enter(parent, name, &child.attrs, child.is_settled)?;
        if !child.attrs.is_dir() {
            let ttl = self.freshness().time_left(child.checked);
            return Ok(Entry { stat: Some(Stat { node, attrs: child.attrs, ttl }), ttl });
        }
        // A directory can change without its parent, so it is checked when the kernel asks for its attributes.
        let stat = match self.files.listings.known(&parent.path.join(name)) {
            Some(directory) => self.stat_of_directory(node, &directory),
            None => Stat { node, attrs: child.attrs, ttl: Duration::ZERO },
        };
        Ok(Entry { stat: Some(stat), ttl: FOREVER })
    }

    /// What a lookup finds, if that takes no call to the source. The inner `None` is an absence.
    fn known_child(&self, directory: &Directory, name: &OsStr) -> Option<Option<Child>> {
        match directory.child(name) {
            Known::Present(child) if child.attrs.is_dir() => Some(Some(child)),
            _ => self.files.listings.checker.known(directory, name),
        }
    }

    fn note_lookup(&self, caller: Caller, directory: &Directory) {
        if let Some(max_age) = self.freshness().max_age() {
            directory.batches.note_lookup(directory.count().unwrap_or(0), max_age);
        }
        self.guesses.note_entered(|| self.user(caller), directory);
    }

    fn list(
        &self,
        caller: Caller,
        node: &Arc<DirNode>,
        directory: &Directory,
        offset: u64,
        bytes: usize,
    ) -> Vec<DirEntry> {
        directory.note(Event::Listed);
        self.guesses.note_entered(|| self.user(caller), directory);
        let wants_lookups = self.profiles.note_listing(caller.into(), &node.path)
            && directory.count().is_some_and(|count| count <= MAX_PROFILED_ENTRIES);
        let mut room = Room::new(bytes);
        let (mut entries, first) = room.dots(node.id, node.parent_id(), offset);
        let fitting = directory.children_from(first).take_while(|(name, ..)| room.take(name));
        for ((name, kind, child), index) in fitting.zip(first..) {
            let entry = child.and_then(|child| self.enter(node, name, Some(child)).ok());
            // Otherwise the kernel would answer the job's lookups, and its profile would lack the names that it uses.
            let entry = entry.map(|entry| if wants_lookups { Entry { ttl: Duration::ZERO, ..entry } } else { entry });
            entries.push(DirEntry::named(name, kind, index, entry));
        }
        entries
    }

    /// What its directory knows of the node, if that is in memory and describes it still.
    fn listed(&self, node: &Node) -> Option<Child> {
        let Known::Present(child) = self.files.listings.known(&node.parent.path)?.child(node.name()) else {
            return None;
        };
        let attrs = if node.attrs.is_dir() { self.files.listings.known(&node.path)?.latest().0 } else { node.attrs };
        (child.attrs.ctime == attrs.ctime).then_some(child)
    }

    /// The caller, if the source has to let them open the file before they get cached bytes. A server may have rules
    /// that the kernel cannot see, such as NFSv4 ACLs.
    fn user_without_grant(&self, caller: Caller, node: &Node) -> Option<User> {
        let grants = self.grants.as_ref()?;
        let filesystem = self.context().source.filesystem(&node.attrs);
        if !filesystem.is_network && !filesystem.is_fuse {
            return None;
        }
        Some(self.user(caller)).filter(|user| !user.is_daemon() && !grants.has(user, node.key))
    }

    fn ask_for_grant(&self, caller: Caller, node: &Node, flags: OFlags) -> Result<()> {
        let Some((grants, user)) = self.grants.as_ref().zip(self.user_without_grant(caller, node)) else {
            return Ok(());
        };
        let directories_above = || {
            let above = node.path.ancestors().skip(1).filter_map(|above| self.files.listings.known(above));
            above.map(|directory| directory.latest().0).collect()
        };
        let open = |user: &User| {
            let reason = Reason::HandedOver(&directories_above);
            self.context().source.open_past_directories(user, reason, &node.path, OFlags::RDONLY)
        };
        let open_to_run = |opener: &User| {
            let file = open(opener)?;
            if *opener != user {
                file.check_may_run(&user)?;
            }
            Ok(file)
        };
        // The right to run a file is not the right to read it.
        let opened = match is_for_running(flags) {
            true => or_as_daemon(&user, Reason::Open(flags), open_to_run),
            false => grants.ask(&user, node.key, || open(&user)),
        };
        self.retire_if_gone(node.id, opened).map(drop)
    }

    fn retire_if_gone<T>(&self, id: NodeId, result: Result<T>) -> Result<T> {
        match result {
            // Otherwise the kernel's second try would find it in the listing again.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::STALE) if id != NodeId::ROOT => {
                self.files.retire(id);
                Err(Errno::STALE)
            }
            result => result,
        }
    }

    fn listed_xattrs(&self, id: NodeId) -> Option<Xattrs> {
        Some(self.listed(&self.files.nodes.get(id).ok()?)?.xattrs)
    }

    fn open_for_metadata(&self, user: &User, id: NodeId) -> Result<SourceFile> {
        let path = self.path_of(id, None).ok_or(Errno::STALE)?;
        let open = |user: &User| self.context().source.open_file(user, &path, OFlags::PATH);
        // Such an open wakes no automounter at its last name.
        let parent = path.parent().unwrap_or(&path);
        let opened = self.files.directories().while_mounted(parent, || or_as_daemon(user, Reason::Metadata, open));
        self.retire_if_gone(id, opened)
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
        self.profiles.drain(deadline) & self.files.listings.drain(deadline) & self.context().fetcher.drain(deadline)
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
        Box::new(tree::ListedTree { files: &self.files, source: SourceTree { context: self.context(), user } })
    }

    fn try_lookup(&self, caller: Caller, parent: NodeId, name: &OsStr) -> Option<Entry> {
        let parent = self.files.nodes.directory(parent).ok()?;
        self.profiles.note_lookup(caller.into(), || Some(parent.path.join(name).into()));
        let directory = self.known(&parent).filter(|directory| !directory.awaits_automount())?;
        let child = self.known_child(&directory, name)?;
        self.note_lookup(caller, &directory);
        self.enter(&parent, name, child).ok()
    }

    fn lookup(&self, caller: Caller, parent: NodeId, name: &OsStr) -> Result<Entry> {
        let user = self.user(caller);
        let parent = self.files.nodes.directory(parent)?;
        let directory = self.go_into(&user, &parent)?;
        self.files.listings.load_if_quick(&user, &directory);
        self.note_lookup(caller, &directory);
        let child = match self.known_child(&directory, name) {
            Some(known) => known,
            None => self.files.lookups.find(&user, &directory, name)?,
        };
        self.enter(&parent, name, child)
    }

    fn forget(&self, node: NodeId, lookups: u64) {
        self.files.nodes.forget(node, lookups);
    }

    fn try_stat(&self, _: Caller, id: NodeId) -> Option<Stat> {
        let Ok(node) = self.files.nodes.directory(id) else { return self.stat_of_file(id).ok() };
        Some(self.stat_of_directory(id, &*self.known(&node)?)).filter(|stat| !stat.ttl.is_zero())
    }

    fn stat(&self, caller: Caller, id: NodeId) -> Result<Stat> {
        let Ok(node) = self.files.nodes.directory(id) else { return self.stat_of_file(id) };
        let user = self.user(caller);
        let directory = self.check(&user, &node)?;
        self.retire_if_gone(id, self.files.directories().renew(&user, &directory))?;
        self.guesses.note_waited();
        Ok(self.stat_of_directory(id, &directory))
    }

    fn try_read_link(&self, node: NodeId) -> Option<Vec<u8>> {
        Some(self.listed(&self.files.nodes.get(node).ok()?)?.target.into_vec()).filter(|target| !target.is_empty())
    }

    fn read_link(&self, caller: Caller, node: NodeId) -> Result<Vec<u8>> {
        let known = self.files.nodes.attrs(node)?;
        let link = self.open_for_metadata(&self.user(caller), node)?;
        match link.stat() {
            Ok(found) if may_hold_same_bytes(&known, &found) => Ok(link.read_link()?.into_vec()),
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
            _ if name == ACCESS_ACL => self.known(&*self.files.nodes.directory(node).ok()?)?.access_acl(),
            _ => None,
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

    fn try_open(&self, caller: Caller, id: NodeId, flags: OFlags) -> Option<Opened> {
        let node = self.files.nodes.get(id).ok()?;
        let may_pass_through = self.config().passthrough && node.attrs.size > BLOCK_SIZE;
        if is_writing(flags) || may_pass_through || self.user_without_grant(caller, &node).is_some() {
            return None;
        }
        Some(unchanging(id, node.attrs.size))
    }

    fn open(&self, caller: Caller, id: NodeId, flags: OFlags) -> Result<Opened> {
        if is_writing(flags) {
            return Err(Errno::ROFS);
        }
        let node = self.files.nodes.get(id)?;
        self.ask_for_grant(caller, &node, flags)?;
        let key = self.files.key(&node).filter(|_| self.config().passthrough);
        let backing = key.and_then(|key| self.context().fetcher.tiers.verified_file(key, node.attrs.size));
        Ok(Opened { backing: backing.filter(|_| self.files.nodes.serve(&node)), ..unchanging(id, node.attrs.size) })
    }

    fn read(&self, caller: Caller, node: NodeId, _: HandleId, range: (u64, u32), done: ReadDone) {
        let (offset, length) = range;
        self.profiles
            .note_read(caller.into(), offset..offset.saturating_add(length.into()), || self.path_of(node, None));
        self.files.read(caller, node, range, done);
    }

    /// Only the source knows where the holes are, so it is asked about a file that has any.
    fn seek(&self, caller: Caller, node: NodeId, to: SeekFrom) -> Result<u64> {
        let node = self.files.nodes.get(node)?;
        let size = node.attrs.size;
        let has_holes = node.attrs.blocks.saturating_mul(512) < size;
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
            self.guesses.note_listed(|| self.user(caller), &node.path);
        }
        let directory = self.known(&node).filter(|directory| directory.loaded().is_some())?;
        if offset == 0 && self.files.directories().is_covered(&directory) {
            return None;
        }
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
        let user = self.user(caller);
        let node = self.files.nodes.directory(node)?;
        let directory = self.go_into(&user, &node)?;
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
        bypasses_pages: false,
        backing: None,
    }
}
