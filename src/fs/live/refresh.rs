//! `warmfs refresh`: forgets what we and the kernel know at and below a path.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};

use super::Live;
use crate::fetch::scheduler::{Lane, Priority};
use crate::fs::{Kernel, NodeId, Result};
use crate::source::{Attrs, Errno, User};

impl Live {
    /// Returns once the kernel has forgotten too. It goes on past a failure, and then returns the first.
    pub(super) fn reconcile_tree(&self, path: &Path) -> anyhow::Result<()> {
        let source = &self.context.source;
        self.end_hints(NodeId::ROOT, Some(path.as_os_str()));
        let found = match source.stat_uncached(&User::default(), path) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::STALE) => None,
            found => Some(
                found.with_context(|| format!("cannot look at {} in the source", source.full_path(path).display()))?,
            ),
        };
        let parent = path.parent().and_then(|parent| self.nodes.read().find(parent));
        if let Some((parent, name)) = parent.zip(path.file_name()) {
            self.reconcile(parent, name, found.as_ref());
            self.forget_attrs_and_pages(parent);
        }
        let is_dir = |node: &NodeId| self.nodes.read().get(*node).is_ok_and(|node| node.attrs.is_dir());
        let top = self.nodes.read().find(path);
        let mut pending = Vec::from_iter(top.filter(is_dir));
        let mut failure = None;
        while let Some(directory) = pending.pop() {
            failure = failure.or(self.reconcile_directory(directory).err());
            let children = self.nodes.read().children(directory);
            pending.extend(children.into_iter().map(|(_, child)| child).filter(is_dir));
        }
        if let Some(failure) = failure {
            return Err(failure);
        }
        ensure!(found.is_some() || parent.is_some(), "{} is not in the source", path.display());
        Ok(())
    }

    fn reconcile_directory(&self, directory: NodeId) -> anyhow::Result<()> {
        let (path, known) = {
            let nodes = self.nodes.read();
            (nodes.path(directory), nodes.children(directory))
        };
        let Ok(path) = path else { return Ok(()) };
        let mut vanished: HashSet<_> = known.into_iter().map(|(name, _)| name).collect();
        let mut failure = None;
        let listed = self.stat_children(&path.as_path().into(), |name, found| {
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
                for name in &vanished {
                    self.reconcile(directory, name, None);
                }
                Ok(())
            }
            // Its users may get in where the daemon, a squashed root, may not. They will ask for themselves.
            Err(Errno::ACCESS) => {
                for name in &vanished {
                    let child = self.nodes.read().child(directory, name);
                    if let Some(child) = child {
                        self.forget_attrs_and_pages(child);
                    }
                    self.context.kernel.forget_name(directory, name);
                }
                Ok(())
            }
            // A failure is no absence: the files that a job has open must keep their names.
            Err(errno) => Err(errno).with_context(|| {
                format!("cannot list {} in the source", self.context.source.full_path(&path).display())
            }),
        }
    }

    fn stat_children(&self, path: &Arc<Path>, mut each: impl FnMut(&OsStr, Result<Attrs>)) -> Result<()> {
        let dir = self.context.source.open_dir(&User::default(), path)?.uncached()?;
        let mut names = Vec::new();
        dir.list(|name, _| names.push(name.to_owned()))?;
        for batch in names.chunks(4096) {
            let scheduler = &self.context.fetcher.scheduler;
            let found = scheduler.map(Lane::Source, Priority::Background, batch, |name| dir.stat_child(name));
            for (name, found) in batch.iter().zip(found) {
                each(name, found);
            }
        }
        Ok(())
    }

    /// Brings one name in line with the source. A name that we do not know may be a cached absence.
    fn reconcile(&self, parent: NodeId, name: &OsStr, found: Option<&Attrs>) {
        let mut nodes = self.nodes.write();
        // Only now, since a reader may have looked the name up during the refresh.
        let known = nodes.child(parent, name);
        if let Some((node, _)) = known.zip(found).filter(|(node, found)| nodes.stands_for(*node, found)) {
            drop(nodes);
            return self.forget_attrs_and_pages(node);
        }
        nodes.detach(parent, name);
        if let Some(node) = known {
            nodes.expire(node);
        }
        drop(nodes);
        self.context.kernel.forget_name(parent, name);
    }

    fn forget_attrs_and_pages(&self, node: NodeId) {
        self.nodes.read().expire(node);
        self.context.kernel.drop_pages(node);
    }
}
