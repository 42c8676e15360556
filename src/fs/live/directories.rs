//! Reading directories. With a TTL each name comes with its attributes, so that a walk costs no request per file. By
//! default the kernel could not use those, and a listing costs the source only its names.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::Live;
use super::snapshots::{Name, Snapshot};
use crate::clock::monotonic_ns;
use crate::fetch::scheduler::{Lane, Priority};
use crate::fs::{Caller, DirEntry, Entry, HandleId, NodeId, Result, Room, ids};
use crate::source::{Attrs, Errno, Kind, Listed, SourceDir, User};

impl Live {
    /// If another directory has the name by now, this is the last moment at which the kernel would look it up anew.
    pub(super) fn open_to_list(&self, caller: Caller, node: NodeId) -> Result<HandleId> {
        let handle = HandleId(self.saved_state.new_id());
        if self.writeback.is_own_open(caller) {
            return Ok(handle);
        }
        let user = self.user(caller, &[node]);
        let began = monotonic_ns();
        let open = |path: &Arc<Path>| {
            let dir = self.context.source.open_dir_to_list(&user, path)?;
            dir.identity().map(|attrs| (dir, attrs))
        };
        match self.by_path(node, open) {
            Ok((dir, _)) => self.snapshots.hold_directory(handle, dir, began),
            Err(Errno::STALE) if !self.is_removed(node) && self.just_found(node).is_none() => {
                return Err(self.stale(caller, node));
            }
            // Whatever else is wrong shows when it is read.
            Err(_) => {}
        }
        Ok(handle)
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
                let snapshot = self.snapshot(&user, node, handle)?;
                self.snapshots.begin_reading(handle, &snapshot)?;
                snapshot
            }
        };
        let parent = self.nodes.read().links(node).next().map_or(node, |link| link.parent);
        let with_attrs = !self.timeouts.is_default();
        let new_room = || if with_attrs { Room::new(bytes) } else { Room::for_names(bytes) };
        let mut room = new_room();
        let (mut entries, mut next) = room.dots(node, parent, offset);
        // An empty answer ends the listing, so names that have vanished must not make one.
        loop {
            let rest = snapshot.names.get(next..).unwrap_or_default();
            let count = rest.iter().take_while(|entry| room.take(&entry.name)).count();
            if count == 0 {
                return Ok(entries);
            }
            let batch = next..next + count;
            if with_attrs {
                entries.extend(self.look_up_batch(&user, node, &snapshot, batch)?);
            } else {
                entries.extend(self.number_batch(node, &snapshot, batch)?);
            }
            if !entries.is_empty() {
                return Ok(entries);
            }
            next += count;
            room = new_room();
        }
    }

    pub(super) fn recent_snapshot(&self, node: NodeId) -> Option<Arc<Snapshot>> {
        // The source may refuse this user a listing that it gave to another.
        if self.timeouts.is_default() || self.context.config.checks_hits() {
            return None;
        }
        let changed = self.update(node, |state| state.changed)?;
        let recent = self.snapshots.recent(node)?;
        (recent.began > changed && !self.timeouts.of_listing(recent.began).is_zero()).then_some(recent)
    }

    fn snapshot(&self, user: &User, node: NodeId, handle: HandleId) -> Result<Arc<Snapshot>> {
        if let Some(recent) = self.recent_snapshot(node) {
            return Ok(recent);
        }
        let (mut dir, began) =
            match self.snapshots.take_directory(handle).filter(|(_, opened)| self.is_as_opened(node, *opened)) {
                Some(held) => held,
                None => {
                    let began = monotonic_ns();
                    (self.open_dir(user, node)?, began)
                }
            };
        let mut names = Vec::new();
        dir.list_entries(|Listed { name, kind, inode }| names.push(Name { name: name.into(), kind, inode }))?;
        if self.timeouts.is_default() {
            self.learn_kinds(&dir, &mut names);
        }
        let snapshot = Snapshot::new(began, names);
        if self.timeouts.is_default() {
            self.stat_ahead.note_listing(node, snapshot.clone());
        } else {
            self.snapshots.remember(node, snapshot.clone());
        }
        Ok(snapshot)
    }

    /// Whether we have not changed a directory since it was `opened`, and nothing may have been mounted over it.
    fn is_as_opened(&self, node: NodeId, opened: u64) -> bool {
        let Ok(path) = self.nodes.read().path(node) else { return false };
        let is_unchanged = self.update(node, |state| state.changed < opened) == Some(true);
        is_unchanged && (node == NodeId::ROOT || !self.context.source.is_mount_point(&path))
    }

    /// Some filesystems list no kinds, and we cannot pass that on.
    fn learn_kinds(&self, dir: &SourceDir, names: &mut [Name]) {
        let unknown: Vec<_> = names.iter_mut().filter(|entry| entry.kind == Kind::Unknown).collect();
        let scheduler = &self.context.fetcher.scheduler;
        let found = scheduler.map(Lane::Source, Priority::Reader, &unknown, |entry| dir.stat_child(&entry.name));
        for (entry, attrs) in unknown.into_iter().zip(found) {
            entry.kind = attrs.map_or(Kind::Unknown, |attrs| attrs.kind());
        }
    }

    /// Entries that have only an inode number.
    fn number_batch(&self, parent: NodeId, snapshot: &Snapshot, batch: Range<usize>) -> Result<Vec<DirEntry>> {
        let nodes = self.nodes.read();
        let device = nodes.attrs(parent)?.device;
        let parent_hash = ids::hash_path(&nodes.path(parent).unwrap_or_default());
        let mut entries = Vec::with_capacity(batch.len());
        for index in batch {
            let Name { name, kind, inode } = &snapshot.names[index];
            let attrs = Attrs { mode: kind.as_raw_mode(), inode: *inode, device, ..Attrs::default() };
            let number = nodes.likely_id(parent, name, &attrs, || ids::path_hash(parent_hash, name));
            entries.push(DirEntry { number: Some(number), ..DirEntry::named(name, *kind, index, None) });
        }
        Ok(entries)
    }

    fn look_up_batch(
        &self,
        user: &User,
        parent: NodeId,
        snapshot: &Snapshot,
        batch: Range<usize>,
    ) -> Result<Vec<DirEntry>> {
        let names = &snapshot.names[batch.clone()];
        let known = snapshot.is_checked_up_to(batch.end).then(|| self.known_entries(parent, names, snapshot.began));
        let results = match known.flatten() {
            Some(entries) => entries.into_iter().map(Ok).collect(),
            None => match self.look_up_all(user, parent, names) {
                // The directory has gone since it was read. Its names stand for this listing, but for no later one.
                Err(Errno::STALE) => {
                    self.nodes.read().expire(parent);
                    vec![Err(Errno::STALE); names.len()]
                }
                results => results?,
            },
        };
        snapshot.note_checked(&batch);
        let mut entries = Vec::with_capacity(names.len());
        for ((Name { name, kind, .. }, result), index) in names.iter().zip(results).zip(batch) {
            if !matches!(result, Err(Errno::NOENT)) {
                entries.push(DirEntry::named(name, *kind, index, result.ok()));
            }
        }
        Ok(entries)
    }

    /// The entries for all of `names`, if none needs the source.
    fn known_entries(&self, parent: NodeId, names: &[Name], began: u64) -> Option<Vec<Entry>> {
        if self.timeouts.of_listing(began).is_zero() {
            return None;
        }
        let nodes = self.nodes.read();
        let mut stats = Vec::with_capacity(names.len());
        for Name { name, .. } in names {
            let child = nodes.child(parent, name)?;
            stats.push(self.stat_to_give(child, &*nodes.get(child).ok()?)?);
        }
        for stat in &stats {
            nodes.count_lookup(stat.node);
        }
        drop(nodes);
        Some(stats.into_iter().map(|stat| self.entry(stat, began)).collect())
    }

    fn look_up_all(&self, user: &User, parent: NodeId, names: &[Name]) -> Result<Vec<Result<Entry>>> {
        let began = monotonic_ns();
        let dir = self.open_dir(user, parent)?;
        let scheduler = &self.context.fetcher.scheduler;
        let found = scheduler.map(Lane::Source, Priority::Reader, names, |entry| dir.stat_child(&entry.name));
        Ok(names.iter().zip(found).map(|(entry, attrs)| Ok(self.enter(parent, &entry.name, &attrs?, began))).collect())
    }
}
