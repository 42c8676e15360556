//! Files that a job has said it will open, and that the daemon has therefore looked at ahead of it.
//!
//! For a few seconds, until its first open, such a file is taken to be as it was then. To the job, that is as if its
//! loader had read it a little earlier. The directories above it are included, since their names expire too.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::fs::OFlags;

use super::Live;
use super::acl::Acl;
use crate::clock::{self, monotonic_ns};
use crate::fs::{ACCESS_ACL, Caller, Entry, NodeId, Result, read_xattr};
use crate::readahead::prefetch::walk::Located;
use crate::sharded::Sharded;
use crate::source::{Attrs, Kind, User};

const LIFETIME: Duration = Duration::from_secs(5);
/// A directory is looked at again for a file that is hinted this much later, and lasts that much longer than a file.
const DIRECTORY_RENEWAL: Duration = Duration::from_secs(1);
/// Further hints are not remembered, and their files are looked up as usual.
const NOTES_PER_SHARD: usize = 4096;

#[derive(Default)]
pub struct Hints {
    /// Set for good before the first hint is looked at. Until then, nothing here costs a request anything.
    are_in_use: AtomicBool,
    /// With the time at which each was made.
    notes: Sharded<HashMap<PathBuf, (Note, u64)>>,
    /// When a lock was last taken, which ends what was expected before.
    ended: AtomicU64,
}

#[derive(Clone)]
enum Note {
    Expected(Arc<Expected>),
    /// Changed through the mount. A hint that comes soon after may rest on a stat from before.
    Changed,
}

struct Expected {
    attrs: Attrs,
    user: User,
    /// Only if the kernel is likely to ask for it.
    acl: Option<Result<Vec<u8>>>,
}

impl Hints {
    pub fn begin_use(&self) {
        self.are_in_use.store(true, Relaxed);
    }

    pub fn end_all(&self) {
        self.ended.store(monotonic_ns(), Relaxed);
    }

    fn are_in_use(&self) -> bool {
        self.are_in_use.load(Relaxed)
    }

    /// The note on a path, and its age.
    fn note(&self, path: &Path) -> Option<(Note, Duration)> {
        let (note, made) = self.notes.lock(path).get(path)?.clone();
        let lifetime = match &note {
            Note::Expected(_) if made < self.ended.load(Relaxed) => return None,
            Note::Expected(expected) if !expected.attrs.is_dir() => LIFETIME,
            _ => LIFETIME + DIRECTORY_RENEWAL,
        };
        let age = clock::since(made);
        (age < lifetime).then_some((note, age))
    }

    fn expect(&self, path: &Path, expected: Expected, began: u64) {
        let mut notes = self.notes.lock(path);
        let was_changed = matches!(notes.get(path), Some((Note::Changed, _)));
        if !was_changed && notes.len() < NOTES_PER_SHARD {
            notes.insert(path.to_owned(), (Note::Expected(Arc::new(expected)), began));
        }
    }

    fn expected(&self, path: &Path) -> Option<Arc<Expected>> {
        let (Note::Expected(expected), _) = self.note(path)? else { return None };
        let is_changed = |above: &Path| matches!(self.note(above), Some((Note::Changed, _)));
        if path.ancestors().skip(1).any(is_changed) { None } else { Some(expected) }
    }

    pub fn drop_expired(&self) {
        for mut notes in self.notes.each() {
            notes.retain(|_, (_, made)| clock::since(*made) < LIFETIME + DIRECTORY_RENEWAL);
            notes.shrink_to_fit();
        }
    }
}

impl Live {
    /// Waits for the source, for whatever else the kernel will ask on its way to the file.
    pub(super) fn expect_open(&self, user: &User, Located { path, attrs, .. }: &Located) {
        let source = &self.context.source;
        let began = monotonic_ns();
        if attrs.kind() != Kind::RegularFile || !source.is_settled(attrs, Duration::ZERO) {
            return;
        }
        if self.context.config.checks_hits() && source.open_file(user, path, OFlags::RDONLY).is_err() {
            return;
        }
        for directory in path.ancestors().skip(1) {
            let needs_renewal = match self.hints.note(directory) {
                Some((Note::Expected(_), age)) => age > DIRECTORY_RENEWAL,
                Some((Note::Changed, _)) => return,
                None => true,
            };
            if needs_renewal && let Ok(attrs) = source.stat(user, directory) {
                self.hints.expect(directory, self.expectation(user, &directory.into(), &attrs), began);
            }
        }
        self.hints.expect(path, self.expectation(user, path, attrs), began);
    }

    fn expectation(&self, user: &User, path: &Arc<Path>, attrs: &Attrs) -> Expected {
        let read_acl = || {
            let file = self.context.source.open_file(user, path, OFlags::PATH)?;
            read_xattr(&file, user, ACCESS_ACL.as_ref())
        };
        let needs_acl = self.context.config.checks_acls() && !user.owns(attrs);
        Expected { attrs: *attrs, user: user.clone(), acl: needs_acl.then(read_acl) }
    }

    /// Whether a hint may stand in for a stat of this node, which must know nothing to the contrary.
    fn agrees_with(&self, node: NodeId, expected: &Expected) -> bool {
        let source = &self.context.source;
        let Ok(state) = self.state(node) else { return false };
        let state = state.lock();
        let has_its_version = source.version(&state.attrs) == source.version(&expected.attrs);
        has_its_version && !state.is_expired && state.writer().is_none() && state.pages.allow_attrs()
    }

    fn take_acl_from(&self, node: NodeId, expected: &Expected) {
        let is_settled = self.context.source.is_settled(&expected.attrs, Duration::ZERO);
        if let Some(acl) = expected.acl.as_ref().and_then(|answer| Acl::new(answer, is_settled)) {
            self.update(node, |state| state.acl = acl);
        }
    }

    /// Never waits.
    pub(super) fn look_up_hinted(&self, caller: Caller, parent: NodeId, name: &OsStr) -> Option<Entry> {
        // The kernel's second try after ESTALE must find what is there now.
        if !self.hints.are_in_use() || self.retries.is_retrying(caller) {
            return None;
        }
        let (path, known) = {
            let nodes = self.nodes.read();
            (nodes.path(parent).ok()?.join(name), nodes.child(parent, name))
        };
        let expected = self.hints.expected(&path)?;
        // A write may have come through another name of the file.
        let known = known.or_else(|| self.nodes.read().with_inode_of(&expected.attrs));
        if expected.user != self.context.reader(caller) || known.is_some_and(|node| !self.agrees_with(node, &expected))
        {
            return None;
        }
        let now = monotonic_ns();
        let node = self.note_found(parent, name, &expected.attrs, now);
        self.take_acl_from(node, &expected);
        Some(self.entry_after(node, &expected.attrs, now))
    }

    /// The root has no name to be looked up, so the kernel asks for its attributes instead.
    pub(super) fn renew_root_from_hints(&self) -> bool {
        if !self.hints.are_in_use() {
            return false;
        }
        let Some(root) = self.hints.expected(Path::new("")).filter(|root| self.agrees_with(NodeId::ROOT, root)) else {
            return false;
        };
        self.observe(NodeId::ROOT, &root.attrs, monotonic_ns());
        self.take_acl_from(NodeId::ROOT, &root);
        true
    }

    /// For an open. Whether the file was expected as it is, which it is no longer afterwards.
    pub(super) fn take_hint(&self, user: &User, node: NodeId) -> bool {
        if !self.hints.are_in_use() {
            return false;
        }
        let Ok(path) = self.nodes.read().path(node) else { return false };
        let Some(expected) = self.hints.expected(&path).filter(|expected| expected.user == *user) else { return false };
        self.hints.notes.lock(&*path).remove(&path);
        self.agrees_with(node, &expected)
    }

    /// For a change through the mount of a node, or of a name in it. It covers all that is below, too.
    pub(super) fn end_hints(&self, node: NodeId, name: Option<&OsStr>) {
        if self.hints.are_in_use()
            && let Ok(mut path) = self.nodes.read().path(node)
        {
            path.extend(name);
            self.hints.notes.lock(&*path).insert(path.clone(), (Note::Changed, monotonic_ns()));
        }
    }
}
