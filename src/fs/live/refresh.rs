//! `warmfs refresh`: forgets what we and the kernel know at and below a path.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;

use super::{Fs, NodeId};
use crate::clock::monotonic_ns;
use crate::source::{Attrs, Errno, SourceDir, User};
use crate::workers::map_blocking;

impl Fs {
    /// Returns once the kernel has forgotten too. It goes on past a failure, and then returns the first.
    pub fn refresh(&self, path: &Path) -> anyhow::Result<()> {
        let found = match self.source.stat_uncached(&User::default(), path) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::STALE) => None,
            found => Some(found.with_context(|| format!("cannot look at {} in the source", path.display()))?),
        };
        let mut failures = Vec::new();
        if self.config.immutable {
            self.fetcher.stores.http.iter().for_each(|http| http.try_again());
            self.listings.forget_below(path);
            // The path's own attributes are in its parent's listing.
            self.rebuild_listings(path.parent().map(Path::to_owned), false, &mut failures);
            self.rebuild_listings(found.filter(Attrs::is_dir).map(|_| path.to_owned()), true, &mut failures);
        }
        let parent = path.parent().and_then(|parent| self.nodes.lock().find(parent));
        if let Some((parent, name)) = parent.zip(path.file_name()) {
            self.reconcile(parent, name, found.as_ref());
            self.forget_attrs_and_pages(parent);
        }
        let known_below = {
            let nodes = self.nodes.lock();
            let top = nodes.find(path).filter(|top| nodes.get(*top).is_ok_and(|node| node.attrs.is_dir()));
            top.map(|top| nodes.names_below(top)).unwrap_or_default()
        };
        for (directory, known) in known_below {
            failures.extend(self.reconcile_directory(directory, known).err());
        }
        let is_unknown = found.is_none() && parent.is_none();
        failures
            .into_iter()
            .next()
            .or_else(|| is_unknown.then(|| anyhow::anyhow!("{} is not in the source", path.display())))
            .map_or(Ok(()), Err)
    }

    /// Stored listings of directories that this mount has never seen are replaced too, for later mounts.
    fn rebuild_listings(&self, top: Option<PathBuf>, recurse: bool, failures: &mut Vec<anyhow::Error>) {
        let mut pending: Vec<PathBuf> = top.into_iter().collect();
        while !pending.is_empty() {
            let batch = pending.split_off(pending.len().saturating_sub(16));
            for (path, rebuilt) in
                batch.iter().zip(map_blocking(&batch, |path| self.listings.rebuild(&User::default(), path)))
            {
                match rebuilt {
                    Ok((listing, stored)) => {
                        let directories = listing.entries_from(0).filter(|entry| recurse && entry.attrs.is_dir());
                        pending.extend(directories.map(|entry| path.join(entry.name())));
                        let stored = stored
                            .context("this mount is refreshed, but a PUT failed, so others may see the old listing");
                        failures.extend(stored.err());
                        let failed = listing.entries_from(0).find(|entry| recurse && entry.is_name_only());
                        failures.extend(failed.map(|entry| {
                            anyhow::anyhow!("cannot look at {} in the source", path.join(entry.name()).display())
                        }));
                    }
                    // What has vanished needs no listing, and what we may not read has none of ours.
                    Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => {}
                    Err(errno) => {
                        failures.push(anyhow::anyhow!("cannot list {} in the source: {errno}", path.display()))
                    }
                }
            }
        }
    }

    fn reconcile_directory(&self, directory: NodeId, known: Vec<(Box<OsStr>, NodeId)>) -> anyhow::Result<()> {
        let Ok(path) = self.nodes.lock().path(directory) else { return Ok(()) };
        let mut vanished: HashSet<_> = known.into_iter().map(|(name, _)| name).collect();
        let mut failure = None;
        let listed = self.children(&path.as_path().into(), SourceDir::uncached, |name, found| {
            vanished.remove(name);
            match found {
                Ok(attrs) => self.reconcile(directory, name, Some(&attrs)),
                Err(Errno::NOENT) => self.reconcile(directory, name, None),
                Err(errno) => failure = failure.or(Some(errno)),
            }
        });
        self.forget_attrs_and_pages(directory);
        match listed.and(failure.map_or(Ok(()), Err)) {
            Ok(()) | Err(Errno::NOENT | Errno::NOTDIR | Errno::STALE) => {
                vanished.iter().for_each(|name| self.reconcile(directory, name, None));
                Ok(())
            }
            // Its users may get in where the daemon, a squashed root, may not. They will ask for themselves.
            Err(Errno::ACCESS) if !self.config.immutable => {
                for name in &vanished {
                    let child = self.nodes.lock().child(directory, name);
                    child.into_iter().for_each(|child| self.forget_attrs_and_pages(child));
                    self.tell_kernel(|kernel| kernel.forget_name(directory, name));
                }
                Ok(())
            }
            // A failure is no absence: the files that a job has open must keep their names.
            Err(errno) => Err(errno).with_context(|| format!("cannot list {} in the source", path.display())),
        }
    }

    /// Calls `each` for the names in a directory, with their attributes. `prepare` is for a live mount's.
    pub(super) fn children(
        &self,
        path: &Arc<Path>,
        prepare: fn(SourceDir) -> super::Result<SourceDir>,
        mut each: impl FnMut(&OsStr, super::Result<Attrs>),
    ) -> super::Result<()> {
        let user = User::default();
        if self.config.immutable {
            for entry in self.listings.load(&user, path)?.entries_from(0) {
                let stat = || self.source.stat(&user, &path.join(entry.name()));
                each(entry.name(), if entry.is_name_only() { stat() } else { Ok(entry.attrs) });
            }
            return Ok(());
        }
        let (dir, mut names) = (prepare(self.source.open_dir(&user, path)?)?, Vec::new());
        dir.list(|name, _| names.push(name.to_owned()))?;
        for batch in names.chunks(4096) {
            batch
                .iter()
                .zip(map_blocking(batch, |name| dir.stat_child(name)))
                .for_each(|(name, found)| each(name, found));
        }
        Ok(())
    }

    /// Brings one name in line with the source. A name that we do not know may be a cached absence.
    fn reconcile(&self, parent: NodeId, name: &OsStr, found: Option<&Attrs>) {
        let mut nodes = self.nodes.lock();
        // Only now, since a reader may have looked the name up during the refresh.
        let known = nodes.child(parent, name);
        let same = known
            .zip(found)
            .filter(|(node, found)| nodes.get(*node).is_ok_and(|node| nodes.is_same_file(&node.attrs, found)));
        if let Some((node, found)) = same {
            if self.config.immutable && !found.is_dir() {
                return nodes.observe(node, found, monotonic_ns());
            }
            drop(nodes);
            return self.forget_attrs_and_pages(node);
        }
        nodes.detach(parent, name);
        if let Some(node) = known {
            nodes.expire(node);
        }
        drop(nodes);
        self.tell_kernel(|kernel| kernel.forget_name(parent, name));
    }

    fn forget_attrs_and_pages(&self, node: NodeId) {
        self.nodes.lock().expire(node);
        self.tell_kernel(|kernel| kernel.drop_pages(node));
    }
}
