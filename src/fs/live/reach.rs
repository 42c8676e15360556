//! Getting from a node to its file in the source.
//!
//! We hold no descriptor per node, so we go by path, and check that the path still leads to the same
//! file. Where it does not, the answer is ESTALE, on which the kernel looks the path up anew, once.

use std::path::Path;
use std::sync::Arc;

use rustix::fs::OFlags;

use super::Live;
use super::handles::FileHandle;
use super::node::FileId;
use super::nodes::is_same_node;
use crate::clock::monotonic_ns;
use crate::fetch::scheduler::{Lane, Priority};
use crate::fs::table::Kind;
use crate::fs::{Caller, NodeId, Result};
use crate::source::access::{Reason, or_as_daemon};
use crate::source::{Attrs, Errno, SourceDir, SourceFile, User};

/// The most readers' descriptors that the keeper holds just in case.
const MAX_BACKUPS: u64 = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Look,
    Change,
}

impl Live {
    /// Calls `attempt` with each path of the node until one leads to it.
    pub(super) fn by_path<T>(
        &self,
        node: NodeId,
        attempt: impl Fn(&Arc<Path>) -> Result<(T, Attrs)>,
    ) -> Result<(T, Attrs)> {
        loop {
            let began = monotonic_ns();
            let (known, paths) = {
                let nodes = self.nodes.read();
                (nodes.attrs(node)?, nodes.paths(node))
            };
            let mut is_refused = false;
            for path in &paths {
                match attempt(path) {
                    Ok((value, found))
                        if node == NodeId::ROOT || is_same_node(&self.context.source, &known, &found) =>
                    {
                        return Ok((value, found));
                    }
                    Ok(_) | Err(Errno::NOENT | Errno::NOTDIR | Errno::ISDIR | Errno::STALE) => {}
                    // Another of its names may be in a directory that this user can enter.
                    Err(Errno::ACCESS) => is_refused = true,
                    Err(errno) => return Err(errno),
                }
            }
            if is_refused {
                return Err(Errno::ACCESS);
            }
            if !self.has_moved(node, began) {
                return Err(Errno::STALE);
            }
        }
    }

    pub(super) fn directories_above(&self, node: NodeId) -> Vec<Attrs> {
        self.nodes.read().ancestry(node).skip(1).map(|(_, above)| above.state.lock().attrs).collect()
    }

    /// Tells the caller ESTALE, and prepares for its second try.
    pub(super) fn stale(&self, caller: Caller, node: NodeId) -> Errno {
        self.retries.expect(caller, node);
        Errno::STALE
    }

    /// For the result of a call that may have named the node by path. There is no third try, and a file that has gone
    /// since the second one looked it up is simply missing.
    pub(super) fn by_name<T>(&self, caller: Caller, node: NodeId, result: Result<T>) -> Result<T> {
        match result {
            Err(Errno::STALE) if self.just_found(node).is_some() => Err(Errno::NOENT),
            Err(Errno::STALE) => Err(self.stale(caller, node)),
            result => result,
        }
    }

    pub(super) fn just_found(&self, node: NodeId) -> Option<Arc<SourceFile>> {
        if self.retries.holds_nothing() {
            return None;
        }
        self.retries.held(self.file_id(node).ok()?)
    }

    pub(super) fn file_id(&self, node: NodeId) -> Result<FileId> {
        self.nodes.read().file_id(node)
    }

    pub(super) fn open_dir(&self, user: &User, node: NodeId) -> Result<SourceDir> {
        let source = &self.context.source;
        let open = |path: &Arc<Path>| {
            let above = || self.directories_above(node);
            let dir =
                or_as_daemon(user, Reason::HandedOver(&above), |walker| source.open_dir(walker, path))?.for_user(user);
            dir.identity().map(|attrs| (dir, attrs))
        };
        match self.by_path(node, open) {
            Err(Errno::STALE) if self.is_removed(node) => Err(Errno::NOENT),
            Err(Errno::STALE) => Ok(self.just_found(node).ok_or(Errno::STALE)?.for_user(user)?.into()),
            opened => Ok(opened?.0),
        }
    }

    /// Whether we have taken the file's last name away.
    pub(super) fn is_removed(&self, id: NodeId) -> bool {
        let nodes = self.nodes.read();
        nodes.attrs(id).is_ok_and(|attrs| attrs.links == 0) && nodes.links(id).next().is_none()
    }

    fn open_by_path(&self, user: &User, node: NodeId, flags: OFlags) -> Result<(SourceFile, Attrs)> {
        let source = &self.context.source;
        let above = || self.directories_above(node);
        self.by_path(node, |path| {
            with_attrs(source.open_past_directories(user, Reason::HandedOver(&above), path, flags)?)
        })
    }

    /// Opens the file for a caller who may have named it by path, and then means whatever is there now.
    pub(super) fn open_node(
        &self,
        caller: Caller,
        user: &User,
        node: NodeId,
        flags: OFlags,
        intent: Intent,
    ) -> Result<(SourceFile, Attrs)> {
        let opened = self.open_by_path(user, node, flags);
        if !matches!(opened, Err(Errno::STALE)) {
            return opened;
        }
        // The kernel knows as much as we do of a lost name, so such a call began before it was lost.
        let is_nameless = self.nodes.read().path(node).is_err();
        // With the thread id 0 it may be another caller's first try, whose write would go to a file that has no name.
        let is_by_descriptor = (caller.tid != 0 || intent == Intent::Look) && self.retries.is_retrying_on(caller, node);
        // `fchmod` and its like get no second try. Without a TTL, a call that did name the file has just found it:
        // no hint answers for one that is open for writing.
        let is_on_attributes = flags == OFlags::PATH && self.timeouts.is_default();
        let writer = || self.update(node, |state| state.writer())?.filter(|_| is_on_attributes);
        let held = || self.held(node).filter(|_| is_nameless || is_by_descriptor);
        let meant = self.just_found(node).or_else(held).or_else(writer);
        let opened = meant.map_or(opened, |held| with_attrs(held.reopen(user, flags)?));
        self.by_name(caller, node, opened)
    }

    /// Any descriptor that we have of the file.
    pub(super) fn held(&self, node: NodeId) -> Option<Arc<SourceFile>> {
        let id = self.file_id(node).ok()?;
        let own = self.update(node, |state| state.writer().or_else(|| state.pinned()))?;
        own.or_else(|| self.descriptors.get(id)).or_else(|| self.retries.held(id))
    }

    pub(super) fn descriptor_of(&self, handle: &FileHandle) -> Result<Arc<SourceFile>> {
        handle.writer.clone().map_or_else(|| self.reader(&handle.user, handle.node), Ok)
    }

    /// A descriptor to read the file through, for someone who has it open already.
    pub(super) fn reader(&self, user: &User, node: NodeId) -> Result<Arc<SourceFile>> {
        let id = self.file_id(node)?;
        let pinned = || self.update(node, |state| state.pinned())?;
        if let Some(file) = pinned().or_else(|| self.descriptors.get(id)) {
            return Ok(file);
        }
        let file = match (self.open_by_path(user, node, OFlags::RDONLY), pinned()) {
            (Ok((file, _)), _) => file,
            (Err(_), Some(pinned)) => return Ok(pinned),
            (Err(Errno::STALE), None) => self.held(node).ok_or(Errno::STALE)?.reopen(user, OFlags::RDONLY)?,
            (Err(errno), None) => return Err(errno),
        };
        let file = Arc::new(file);
        self.descriptors.put(id, file.clone());
        Ok(file)
    }

    /// Gets a descriptor for a file that was opened from the cache, so that it can be followed wherever it is moved, and
    /// no later file can take its inode number. If that fails, the cache still has it.
    pub(super) fn hold_soon(&self, user: &User, node: NodeId) {
        let (live, user) = (self.shared(), user.clone());
        self.context.fetcher.scheduler.run_as(Priority::Background, Lane::Source, move || {
            if live.update(node, |state| state.is_open()) == Some(true)
                && let (Ok(id), Ok(_)) = (live.file_id(node), live.reader(&user, node))
            {
                live.close_unless_open(id);
            }
        });
    }

    /// The same for the small files that have stayed open. Most are closed at once, and should cost the source no open.
    pub(super) fn hold_lasting_readers(&self) {
        for handle in self.handles.all().into_iter().filter(|handle| handle.is_lasting()) {
            let needs_descriptor = handle.state.lock().open.as_mut().is_some_and(|open| open.begin_holding());
            if needs_descriptor {
                self.hold_soon(&handle.user, handle.node);
            }
        }
    }

    /// Takes the file's descriptor out of the pool, unless a reader may need it.
    pub(super) fn close_unless_open(&self, id: FileId) {
        let state = self.state(id.node).ok();
        let state = state.as_ref().map(|state| state.lock());
        let is_needed = state.as_ref().is_some_and(|state| state.is_open() && state.serial == id.serial);
        let unused = if is_needed { None } else { self.descriptors.take(id) };
        // Closing may wait for the source.
        drop(state);
        drop(unused);
    }

    /// Keeps an open file readable through a change that may take its name or its permissions.
    pub(super) fn pin_if_open(&self, user: &User, node: NodeId) {
        let needs_pin = self.update(node, |state| {
            // From here on a new open goes to the source, and so gets a descriptor of its own.
            state.expire();
            state.open.as_ref().is_some_and(|open| open.pinned().is_none() && open.has_readers())
        });
        if needs_pin == Some(true)
            && let Ok(file) = or_as_daemon(user, Reason::AlreadyOpen, |user| self.reader(user, node))
        {
            self.back_up(node, &file);
            let replaced = self.update(node, |state| state.open.as_mut()?.pin(file.clone()));
            drop(replaced);
        }
    }

    /// Lets a successor read an open file that it could not open by path.
    pub(super) fn back_up(&self, node: NodeId, file: &SourceFile) {
        let Ok(state) = self.state(node) else { return };
        if state.lock().open.as_ref().is_some_and(|open| open.backup.is_none()) {
            // If the keeper has no room, the file is served as before, and only a crash would show it.
            let mut backup = self.saved_state.save(Kind::READER_BACKUP, &node, Some(file)).ok();
            if let Some(open) = state.lock().open.as_mut() {
                std::mem::swap(&mut open.backup, &mut backup);
            }
        }
    }

    /// Another machine may remove a file that is open here, and we would not hear of it. Doing this at each open would
    /// slow the many that are closed at once.
    pub(super) fn back_up_readers(&self) {
        let mut room = MAX_BACKUPS.min(crate::service::descriptor_limit() / 8) as usize;
        let mut wanting = Vec::new();
        for (node, state) in self.handles.nodes() {
            let state = state.lock();
            match &state.open {
                Some(open) if open.backup.is_some() => room = room.saturating_sub(1),
                Some(open) if open.has_readers() => wanting.push(FileId { node, serial: state.serial }),
                _ => {}
            }
        }
        let pooled = wanting.into_iter().filter_map(|id| Some((id.node, self.descriptors.get(id)?)));
        for (node, file) in pooled.take(room) {
            self.back_up(node, &file);
        }
    }
}

fn with_attrs(file: SourceFile) -> Result<(SourceFile, Attrs)> {
    file.stat().map(|attrs| (file, attrs))
}
