//! `warmfs refresh` on a dataset: builds the listings at and below a path anew, and brings the kernel in line.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow};

use super::child::{Known, may_hold_same_bytes};
use super::files::Files;
use super::nodes::DirNode;
use crate::fetch::scheduler::{Lane, Priority};
use crate::fs::Kernel;
use crate::source::{Attrs, Errno, Kind, User};

pub struct Refresh<'a> {
    files: &'a Arc<Files>,
    failures: Vec<anyhow::Error>,
}

impl<'a> Refresh<'a> {
    /// Returns once the kernel has forgotten too. It goes on past a failure, and then returns the first.
    pub fn run(files: &'a Arc<Files>, path: &Path) -> anyhow::Result<()> {
        let mut refresh = Self { files, failures: Vec::new() };
        let found = match files.context.source.stat_uncached(&User::default(), path) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::STALE) => None,
            found => Some(found.with_context(|| format!("cannot look at {}", refresh.in_source(path)))?),
        };
        files.context.fetcher.tiers.try_remote_again();
        files.directories().forget_below(path);
        // The path's own attributes are in its parent's listing.
        refresh.rebuild(path.parent().map(Path::to_owned), false);
        refresh.rebuild(found.filter(Attrs::is_dir).map(|_| path.to_owned()), true);
        let parent = path.parent().and_then(|parent| files.nodes.find_directory(parent));
        if let Some((parent, name)) = parent.as_ref().zip(path.file_name()) {
            refresh.reconcile(parent, name, found.as_ref());
            refresh.drop_cached(parent);
        }
        let mut pending = Vec::from_iter(files.nodes.find_directory(path));
        while let Some(directory) = pending.pop() {
            pending.extend(refresh.reconcile_directory(&directory));
        }
        if found.is_none() && parent.is_none() {
            refresh.failures.push(anyhow!("{} is not in the source", path.display()));
        }
        refresh.failures.into_iter().next().map_or(Ok(()), Err)
    }

    fn in_source(&self, path: &Path) -> String {
        format!("{} in the source", self.files.context.source.full_path(path).display())
    }

    /// Stored listings of directories that this mount has never seen are replaced too, for later mounts.
    fn rebuild(&mut self, top: Option<PathBuf>, recurse: bool) {
        let Files { listings, context, .. } = &**self.files;
        let mut pending = Vec::from_iter(top);
        while !pending.is_empty() {
            let batch = pending.split_off(pending.len().saturating_sub(16));
            let rebuild = |path: &PathBuf| listings.rebuild(&User::default(), path, Priority::Background);
            for (path, rebuilt) in
                batch.iter().zip(context.fetcher.scheduler.map(Lane::Source, Priority::Background, &batch, rebuild))
            {
                match rebuilt {
                    Ok((directory, stored)) => {
                        let stored = stored
                            .context("this mount is refreshed, but a PUT failed, so others may see the old listing");
                        self.failures.extend(stored.err());
                        for (name, kind, child) in directory.children_from(0).filter(|_| recurse) {
                            if child.is_none() {
                                self.failures.push(anyhow!("cannot look at {}", self.in_source(&path.join(name))));
                            }
                            if kind == Kind::Directory {
                                pending.push(path.join(name));
                            }
                        }
                    }
                    // What has vanished needs no listing, and what we may not read has none of ours.
                    Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => {}
                    Err(errno) => self.failures.push(anyhow!("cannot list {}: {errno}", self.in_source(path))),
                }
            }
        }
    }

    /// Returns the subdirectories that the kernel knows.
    fn reconcile_directory(&mut self, node: &Arc<DirNode>) -> Vec<Arc<DirNode>> {
        let Files { listings, nodes, .. } = &**self.files;
        let user = User::default();
        let mut names: HashSet<Box<OsStr>> = nodes.names_in(node).into_iter().collect();
        let loaded = listings.directory(&user, &node.path).and_then(|directory| {
            listings.load(&user, &directory, Priority::Background)?;
            Ok(directory)
        });
        match loaded {
            Ok(directory) => {
                // A name that has no node may be a cached absence.
                names.extend(directory.entries_from(0).map(|entry| entry.name().into()));
                for name in &names {
                    match directory.child(name) {
                        Known::Present(child) => self.reconcile(node, name, Some(&child.attrs)),
                        Known::Absent => self.reconcile(node, name, None),
                        Known::Nothing => {}
                    }
                }
            }
            Err(Errno::NOENT | Errno::NOTDIR | Errno::STALE) => {
                for name in &names {
                    self.reconcile(node, name, None);
                }
            }
            // A failure is no absence: the files that a job has open must keep their names.
            Err(errno) => self.failures.push(anyhow!("cannot list {}: {errno}", self.in_source(&node.path))),
        }
        self.drop_cached(node);
        names.iter().filter_map(|name| nodes.directory(nodes.child(node, name)?.0).ok()).collect()
    }

    /// Brings one name in line with the source.
    fn reconcile(&self, parent: &DirNode, name: &OsStr, found: Option<&Attrs>) {
        let Files { nodes, context, .. } = &**self.files;
        if let Some((id, known)) = nodes.child(parent, name) {
            if found.is_some_and(|found| nodes.is_same(&known, found)) {
                return;
            }
            // Where only the metadata may have changed, those who have the old node open read on.
            let may_be_intact = found.map_or(known.is_hard_linked(), |found| may_hold_same_bytes(&known, found));
            if !may_be_intact {
                let key = nodes.get(id).ok().filter(|_| !known.is_dir()).and_then(|node| self.files.key(&node));
                nodes.retire(id);
                if let Some(key) = key {
                    context.fetcher.demote(key);
                }
            }
        }
        self.files.context.kernel.forget_name(parent.id, name);
    }

    fn drop_cached(&self, directory: &DirNode) {
        self.files.context.kernel.drop_pages(directory.id);
    }
}
