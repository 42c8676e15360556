//! Reading directories, always with attributes, so that a walk costs no request per file.

use std::ops::Range;
use std::sync::Arc;

use super::Live;
use super::snapshots::{Name, Snapshot};
use crate::clock::monotonic_ns;
use crate::fetch::scheduler::{Lane, Priority};
use crate::fs::{Caller, DirEntry, Entry, HandleId, NodeId, Result, Room};
use crate::source::{Errno, User};

impl Live {
    /// If another directory has the name by now, this is the last moment at which the kernel would look it up anew.
    pub(super) fn check_directory(&self, caller: Caller, node: NodeId) -> Result<()> {
        let user = self.user(caller, &[node]);
        match self.by_path(node, |path| Ok(((), self.context.source.stat_like_open(&user, path)?))) {
            Err(Errno::STALE) if !self.is_removed(node) && self.just_found(node).is_none() => {
                Err(self.stale(caller, node))
            }
            // Whatever else is wrong shows when it is read.
            _ => Ok(()),
        }
    }

    pub(super) fn list(
        &self,
        caller: Caller,
        (node, handle): (NodeId, HandleId),
        offset: u64,
        bytes: usize,
    ) -> Result<Vec<DirEntry>> {
        let user = self.user(caller, &[node]);
        let snapshot = match self.snapshots.of_handle(handle).filter(|_| offset > 0) {
            Some(begun) => begun,
            None => {
                let snapshot = self.snapshot(&user, node)?;
                self.snapshots.begin_reading(handle, &snapshot).map(|()| snapshot)?
            }
        };
        let parent = self.nodes.lock().links(node).next().map_or(node, |link| link.parent);
        let mut room = Room::new(bytes);
        let (mut entries, mut next) = room.dots(node, parent, offset);
        // An empty answer ends the listing, so names that have vanished must not make one.
        loop {
            let rest = snapshot.names.get(next..).unwrap_or_default();
            let count = rest.iter().take_while(|(name, _)| room.take(name)).count();
            entries.extend(self.look_up_batch(&user, node, &snapshot, next..next + count)?);
            next += count;
            if count == 0 || !entries.is_empty() {
                return Ok(entries);
            }
            room = Room::new(bytes);
        }
    }

    pub(super) fn recent_snapshot(&self, node: NodeId) -> Option<Arc<Snapshot>> {
        let changed = self.nodes.lock().get(node).ok()?.changed;
        self.snapshots.recent(node).filter(|recent| recent.began > changed && !self.ttl_since(recent.began).is_zero())
    }

    fn snapshot(&self, user: &User, node: NodeId) -> Result<Arc<Snapshot>> {
        if let Some(recent) = self.recent_snapshot(node) {
            return Ok(recent);
        }
        let (began, mut names) = (monotonic_ns(), Vec::new());
        self.open_dir(user, node)?.list(|name, kind| names.push((name.into(), kind)))?;
        let snapshot = Snapshot::new(began, names);
        self.snapshots.remember(node, snapshot.clone());
        Ok(snapshot)
    }

    fn look_up_batch(
        &self,
        user: &User,
        parent: NodeId,
        snapshot: &Snapshot,
        batch: Range<usize>,
    ) -> Result<Vec<DirEntry>> {
        let Some(names) = snapshot.names.get(batch.clone()).filter(|names| !names.is_empty()) else {
            return Ok(Vec::new());
        };
        let known = snapshot.is_checked_up_to(batch.end).then(|| self.known_entries(parent, names, snapshot.began));
        let results = match known.flatten() {
            Some(entries) => entries.into_iter().map(Ok).collect(),
            None => match self.look_up_all(user, parent, names) {
                // The directory has gone since it was read. Its names stand for this listing, but for no later one.
                Err(Errno::STALE) => {
                    self.nodes.lock().expire(parent);
                    vec![Err(Errno::STALE); names.len()]
                }
                results => results?,
            },
        };
        snapshot.note_checked(&batch);
        let entries =
            names.iter().zip(results).zip(batch).filter(|((_, result), _)| !matches!(result, Err(Errno::NOENT)));
        Ok(entries.map(|(((name, kind), result), index)| DirEntry::named(name, *kind, index, result.ok())).collect())
    }

    /// The entries for all of `names`, if none needs the source.
    fn known_entries(&self, parent: NodeId, names: &[Name], began: u64) -> Option<Vec<Entry>> {
        let ttl = Some(self.ttl_since(began)).filter(|ttl| !ttl.is_zero())?;
        let mut nodes = self.nodes.lock();
        let stats: Vec<_> =
            names.iter().map(|(name, _)| self.fresh(&nodes, nodes.child(parent, name)?)).collect::<Option<_>>()?;
        stats.iter().for_each(|stat| nodes.count_lookup(stat.node));
        drop(nodes);
        Some(stats.into_iter().map(|stat| self.entry(stat, ttl)).collect())
    }

    fn look_up_all(&self, user: &User, parent: NodeId, names: &[Name]) -> Result<Vec<Result<Entry>>> {
        let (began, dir, scheduler) = (monotonic_ns(), self.open_dir(user, parent)?, &self.context.fetcher.scheduler);
        let found = scheduler.map(Lane::Source, Priority::Reader, names, |(name, _)| dir.stat_child(name));
        Ok(names.iter().zip(found).map(|((name, _), attrs)| Ok(self.enter(parent, name, &attrs?, began))).collect())
    }
}
