//! Getting from a node to its file in the source.
//!
//! We hold no descriptor per node, so we go by path, and check that the path still leads to the same
//! file. Where it does not, the answer is ESTALE, on which the kernel looks the path up anew, once.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::{Caller, Fs, NodeId, Result};
use crate::source::{Attrs, Errno, SourceDir, SourceFile, User};

/// How long an operation whose path fails waits for renames that may be the reason.
const RENAME_PATIENCE: Duration = Duration::from_secs(2);
/// How long after an ESTALE the same thread's requests count as the kernel's second try.
const RETRY_WINDOW: Duration = Duration::from_secs(1);

/// What tells a path that is wrong from one that is moving.
pub struct Races {
    renames_begun: AtomicU64,
    renames_ended: AtomicU64,
    /// By thread: when it was told, and the node that its second try is about.
    told_stale: Mutex<LruCache<u32, (Instant, NodeId)>>,
}

impl Default for Races {
    fn default() -> Self {
        let told_stale = Mutex::new(LruCache::new(NonZeroUsize::MIN.saturating_add(255)));
        Self { renames_begun: AtomicU64::new(0), renames_ended: AtomicU64::new(0), told_stale }
    }
}

impl Races {
    /// Runs a rename, during which the table and the source disagree.
    pub fn renaming<T>(&self, rename: impl FnOnce() -> T) -> T {
        self.renames_begun.fetch_add(1, SeqCst);
        let result = rename();
        self.renames_ended.fetch_add(1, SeqCst);
        result
    }

    pub fn note_stale(&self, caller: Caller, node: NodeId) {
        self.told_stale.lock().put(caller.tid, (Instant::now(), node));
    }

    /// Notes what the second try's lookup found.
    pub fn redirect(&self, caller: Caller, node: NodeId) {
        if let Some((_, about)) = self.told_stale.lock().peek_mut(&caller.tid) {
            *about = node;
        }
    }

    pub fn is_anyone_retrying(&self) -> bool {
        self.told_stale.lock().peek_mru().is_some_and(|(_, (told, _))| told.elapsed() < RETRY_WINDOW)
    }

    /// The kernel tries only twice, so a second try must not lose the same race.
    pub fn second_try(&self, caller: Caller) -> Option<NodeId> {
        self.told_stale
            .lock()
            .peek(&caller.tid)
            .filter(|(told, _)| told.elapsed() < RETRY_WINDOW)
            .map(|(_, node)| *node)
    }
}

impl Fs {
    /// Calls `attempt` with each path of the node until one leads to it.
    pub(super) fn by_path<T>(
        &self,
        node: NodeId,
        attempt: impl Fn(&Arc<Path>) -> Result<(T, Attrs)>,
    ) -> Result<(T, Attrs)> {
        let began = Instant::now();
        loop {
            let renames_ended = self.races.renames_ended.load(SeqCst);
            let (known, paths) = {
                let nodes = self.nodes.lock();
                (nodes.get(node)?.attrs, nodes.paths(node))
            };
            let mut is_refused = false;
            for path in &paths {
                match attempt(path) {
                    Ok((value, found)) if node == NodeId::ROOT || self.nodes.lock().is_same_file(&known, &found) => {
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
            let is_quiet = || self.races.renames_begun.load(SeqCst) == renames_ended;
            let has_moved = || self.nodes.lock().paths(node) != paths;
            let all_ended = || self.races.renames_ended.load(SeqCst) >= self.races.renames_begun.load(SeqCst);
            if is_quiet() || paths.is_empty() {
                return Err(Errno::STALE);
            }
            while !has_moved() {
                if (all_ended() && !has_moved()) || began.elapsed() > RENAME_PATIENCE {
                    return Err(Errno::STALE);
                }
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    }

    pub(super) fn open_dir(&self, user: &User, node: NodeId) -> Result<SourceDir> {
        let open = |path: &Arc<Path>| {
            let dir = self.source.open_dir(user, path)?;
            dir.identity().map(|attrs| (dir, attrs))
        };
        Ok(self.by_path(node, open)?.0)
    }

    pub(super) fn open_by_path(&self, user: &User, node: NodeId, flags: OFlags) -> Result<(SourceFile, Attrs)> {
        self.by_path(node, |path| with_attrs(self.source.open_file(user, path, flags)?))
    }

    /// Opens the file for a caller who may have named it by path, and then means whatever is there now.
    pub(super) fn open_node(
        &self,
        caller: Caller,
        user: &User,
        node: NodeId,
        flags: OFlags,
    ) -> Result<(SourceFile, Attrs)> {
        let opened = self.open_by_path(user, node, flags);
        if !matches!(opened, Err(Errno::STALE)) {
            return opened;
        }
        let is_nameless = self.nodes.lock().path(node).is_err();
        match self.held(node).filter(|_| is_nameless || self.races.second_try(caller) == Some(node)) {
            Some(held) => with_attrs(held.reopen(user, flags)?),
            None => opened.inspect_err(|_| self.races.note_stale(caller, node)),
        }
    }

    /// Any descriptor that we have of the file.
    pub(super) fn held(&self, node: NodeId) -> Option<Arc<SourceFile>> {
        let open =
            self.nodes.lock().open.get(&node).and_then(|open| open.writers.first().or(open.pinned.as_ref()).cloned());
        open.or_else(|| self.descriptors.get(node))
    }

    /// A descriptor to read the file through, for someone who has it open already.
    pub(super) fn reader(&self, user: &User, node: NodeId) -> Result<Arc<SourceFile>> {
        let pinned = || self.nodes.lock().open.get(&node).and_then(|open| open.pinned.clone());
        if let Some(file) = pinned().or_else(|| self.descriptors.get(node)) {
            return Ok(file);
        }
        let file = match (self.open_by_path(user, node, OFlags::RDONLY), pinned()) {
            (Ok((file, _)), _) => file,
            (Err(_), Some(pinned)) => return Ok(pinned),
            (Err(Errno::STALE), None) => self.held(node).ok_or(Errno::STALE)?.reopen(user, OFlags::RDONLY)?,
            (Err(errno), None) => return Err(errno),
        };
        let file = Arc::new(file);
        self.descriptors.put(node, file.clone());
        Ok(file)
    }

    /// Keeps an open file readable through a change that may take its name or its permissions.
    pub(super) fn pin_if_open(&self, user: &User, node: NodeId) {
        let has_readers = {
            let mut nodes = self.nodes.lock();
            // From here on a new open goes to the source, and so gets a descriptor of its own.
            nodes.expire(node);
            nodes
                .open
                .get(&node)
                .is_some_and(|open| open.pinned.is_none() && open.handles as usize > open.writers.len())
        };
        if has_readers
            && let Ok(file) = self.reader(user, node).or_else(|_| self.reader(&User::default(), node))
            && let Some(open) = self.nodes.lock().open.get_mut(&node)
        {
            open.pinned.get_or_insert_with(|| file.clone());
        }
    }
}

fn with_attrs(file: SourceFile) -> Result<(SourceFile, Attrs)> {
    file.stat().map(|attrs| (file, attrs))
}
