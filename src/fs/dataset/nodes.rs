//! The nodes of a dataset: one version of one file each, for as long as the kernel knows it.
//!
//! They live in the table that survives a kill. Only the directories are also in ordinary memory, with their paths
//! and an index of their names. Lock order: a directory's children, a record, the map of directories.

use std::ffi::OsStr;
use std::hash::BuildHasher;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::{Deserialize, Serialize};

use crate::cache::listing::StoredAttrs;
use crate::clock::monotonic_ns;
use crate::fs::table::{self, Kind, Table};
use crate::fs::{NodeId, Result, ids};
use crate::sharded::Sharded;
use crate::source::{Attrs, Errno, Source};

/// A record's count is the kernel's lookups, and these.
const HAS_SERVED: u64 = 1 << 62;
const IS_RETIRED: u64 = 1 << 63;
const LOOKUPS: u64 = HAS_SERVED - 1;
/// A file with more hard links than fit in this is known by its latest names.
const MAX_NAME_BYTES: usize = table::MAX_VALUE - 200;

/// A node as the table holds it. A later release must be able to read this.
#[derive(Deserialize, Serialize)]
struct Record<'a> {
    attrs: StoredAttrs,
    /// In monotonic milliseconds, if the version was too young to be cached then.
    first_seen: Option<u64>,
    /// Parent and name, the latest first.
    #[serde(borrow)]
    names: Vec<(u64, &'a [u8])>,
}

pub struct DirNode {
    pub id: NodeId,
    pub path: Arc<Path>,
    parent: Option<Arc<DirNode>>,
    path_hash: u64,
    others_may_search: AtomicBool,
    /// By hash of the name. A collision only costs a file its old id.
    children: Mutex<FxHashMap<u64, NodeId>>,
}

impl DirNode {
    fn new(id: NodeId, within: Option<(&Arc<DirNode>, &OsStr)>, attrs: Option<Attrs>) -> Arc<Self> {
        Arc::new(Self {
            id,
            path: within.map_or(Path::new("").into(), |(parent, name)| parent.path.join(name).into()),
            parent: within.map(|(parent, _)| parent.clone()),
            path_hash: within.map_or(0, |(parent, name)| ids::path_hash(parent.path_hash, name)),
            others_may_search: attrs.is_some_and(|attrs| attrs.others_may_search()).into(),
            children: Mutex::default(),
        })
    }

    pub fn parent_id(&self) -> NodeId {
        self.parent.as_ref().map_or(self.id, |parent| parent.id)
    }

    /// Whether the mode bits, from the root down, let others get at what is in it.
    pub fn is_searchable(&self) -> bool {
        std::iter::successors(Some(self), |directory| directory.parent.as_deref())
            .all(|each| each.others_may_search.load(Relaxed))
    }
}

/// What a node is at one moment.
#[derive(Clone)]
pub struct Node {
    pub id: NodeId,
    pub attrs: Attrs,
    pub parent: Arc<DirNode>,
    pub path: Arc<Path>,
    /// Whether the kernel may hold bytes of it.
    pub has_served: bool,
    first_seen: Option<u64>,
}

impl Node {
    pub fn name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }

    /// How long we have known this version; for ever, if someone has seen it hold still.
    pub fn seen_for(&self) -> Duration {
        self.first_seen.map_or(Duration::MAX, |seen| crate::clock::since(seen.saturating_mul(1_000_000)))
    }
}

pub struct Nodes {
    source: Arc<Source>,
    table: Arc<Table>,
    directories: Sharded<FxHashMap<NodeId, Arc<DirNode>>>,
}

fn name_hash(name: &[u8]) -> u64 {
    FxBuildHasher.hash_one(name)
}

fn now_unless(is_settled: bool) -> Option<u64> {
    (!is_settled).then(|| monotonic_ns().div_ceil(1_000_000))
}

impl Nodes {
    /// Takes over whatever an earlier process left in the table.
    pub fn new(source: Arc<Source>, table: Arc<Table>) -> Self {
        let (mut subdirectories, mut children) =
            (FxHashMap::<u64, Vec<_>>::default(), FxHashMap::<u64, Vec<_>>::default());
        table.for_each(Kind::NODE, |id, count, bytes| {
            let Ok(Record { attrs, names, .. }) = postcard::from_bytes(bytes) else { return };
            let attrs = Attrs::from(attrs);
            for (parent, name) in names.into_iter().filter(|_| count & IS_RETIRED == 0) {
                children.entry(parent).or_default().push((name_hash(name), NodeId(id)));
                if attrs.is_dir() {
                    subdirectories.entry(parent).or_default().push((
                        NodeId(id),
                        OsStr::from_bytes(name).to_owned(),
                        attrs,
                    ));
                }
            }
        });
        let root_attrs = table.lock(Kind::NODE, NodeId::ROOT.0).get::<Record>().map(|record| record.attrs.into());
        let (directories, mut pending) =
            (Sharded::<FxHashMap<_, _>>::default(), vec![DirNode::new(NodeId::ROOT, None, root_attrs)]);
        while let Some(directory) = pending.pop() {
            directory.children.lock().extend(children.remove(&directory.id.0).unwrap_or_default());
            let below = subdirectories.remove(&directory.id.0).unwrap_or_default();
            pending.extend(
                below.iter().map(|(id, name, attrs)| DirNode::new(*id, Some((&directory, name)), Some(*attrs))),
            );
            directories.lock(&directory.id).insert(directory.id, directory);
        }
        Self { source, table, directories }
    }

    pub fn directory(&self, id: NodeId) -> Result<Arc<DirNode>> {
        self.directories.lock(&id).get(&id).cloned().ok_or(Errno::STALE)
    }

    pub fn find_directory(&self, path: &Path) -> Option<Arc<DirNode>> {
        let step = |parent: Arc<DirNode>, name: &OsStr| self.directory(self.child(&parent, name)?.0).ok();
        path.iter().try_fold(self.directory(NodeId::ROOT).ok()?, step)
    }

    pub fn attrs(&self, id: NodeId) -> Result<Attrs> {
        let record = self.table.lock(Kind::NODE, id.0);
        record.get::<StoredAttrs>().filter(|_| record.count() & IS_RETIRED == 0).map(Attrs::from).ok_or(Errno::STALE)
    }

    /// The node under its latest name.
    pub fn get(&self, id: NodeId) -> Result<Node> {
        self.under_names(id, 1).pop().ok_or(Errno::STALE)
    }

    pub fn under_names(&self, id: NodeId, most: usize) -> Vec<Node> {
        let record = self.table.lock(Kind::NODE, id.0);
        let Some(Record { attrs, first_seen, names }) = record.get().filter(|_| record.count() & IS_RETIRED == 0)
        else {
            return Vec::new();
        };
        let under = |(parent, name)| {
            let parent = self.directory(NodeId(parent)).ok()?;
            let (path, has_served) =
                (parent.path.join(OsStr::from_bytes(name)).into(), record.count() & HAS_SERVED != 0);
            Some(Node { id, attrs: attrs.into(), parent, path, has_served, first_seen })
        };
        names.into_iter().filter_map(under).take(most).collect()
    }

    pub fn child(&self, parent: &DirNode, name: &OsStr) -> Option<(NodeId, Attrs)> {
        let id = *parent.children.lock().get(&name_hash(name.as_bytes()))?;
        let record = self.table.lock(Kind::NODE, id.0);
        let Record { attrs, names, .. } = record.get().filter(|_| record.count() & IS_RETIRED == 0)?;
        names.contains(&(parent.id.0, name.as_bytes())).then(|| (id, attrs.into()))
    }

    /// The names in a directory that have a node.
    pub fn names_in(&self, directory: &DirNode) -> Vec<Box<OsStr>> {
        let ids: Vec<_> = directory.children.lock().values().copied().collect();
        let under_names = ids.into_iter().flat_map(|id| self.under_names(id, usize::MAX));
        under_names.filter(|node| node.parent.id == directory.id).map(|node| node.name().into()).collect()
    }

    /// A directory stays itself through any change. A file's node stands for one version.
    pub fn is_same(&self, known: &Attrs, found: &Attrs) -> bool {
        let identity = |attrs: &Attrs| (self.source.version(attrs), attrs.mode, attrs.uid, attrs.gid);
        known.kind() == found.kind() && (found.is_dir() || identity(known) == identity(found))
    }

    /// The node for what is under a name, with one more lookup.
    pub fn enter(&self, parent: &Arc<DirNode>, name: &OsStr, attrs: &Attrs, is_settled: bool) -> Result<NodeId> {
        let (link, mut children) = ((parent.id.0, name.as_bytes()), parent.children.lock());
        let known = children.get(&name_hash(link.1)).copied();
        // All names of one file must lead to one id, whichever comes first.
        let seed = || match attrs.is_hard_linked() && !self.source.filesystem(attrs).has_stable_inodes {
            true => ids::path_hash(attrs.inode, OsStr::new("/")),
            false => ids::path_hash(parent.path_hash, name),
        };
        for id in known.into_iter().chain(ids::candidates(&self.source, seed, attrs)) {
            let mut record = self.table.lock(Kind::NODE, id.0);
            let (count, first_seen) = (record.count(), now_unless(is_settled));
            let replacement = match record.get::<Record>() {
                None if known == Some(id) && children.remove(&name_hash(link.1)).is_some() => continue,
                None => Some(Record { attrs: (*attrs).into(), first_seen, names: vec![link] }),
                Some(found) if count & IS_RETIRED != 0 || !self.is_same(&found.attrs.into(), attrs) => continue,
                Some(found) if found.names.contains(&link) => None,
                Some(found) if attrs.is_hard_linked() && Attrs::from(found.attrs).inode == attrs.inode => {
                    let mut room = MAX_NAME_BYTES;
                    let fits =
                        |(_, name): &(u64, &[u8])| room.checked_sub(name.len() + 12).map(|left| room = left).is_some();
                    Some(Record { names: std::iter::once(link).chain(found.names).take_while(fits).collect(), ..found })
                }
                Some(_) => continue,
            };
            if let Some(bytes) = replacement.map(|record| postcard::to_stdvec(&record)) {
                record.set_encoded(&bytes.map_err(|_| Errno::NOMEM)?).map_err(|_| Errno::NOMEM)?;
            }
            record.set_count(count + u64::from(count & LOOKUPS < LOOKUPS));
            children.insert(name_hash(link.1), id);
            if attrs.is_dir() {
                self.directories
                    .lock(&id)
                    .entry(id)
                    .or_insert_with(|| DirNode::new(id, Some((parent, name)), Some(*attrs)));
            }
            return Ok(id);
        }
        Err(Errno::IO)
    }

    pub fn forget(&self, id: NodeId, lookups: u64) {
        let mut record = self.table.lock(Kind::NODE, id.0);
        if id == NodeId::ROOT || record.count() & LOOKUPS > lookups {
            return record.set_count(record.count().saturating_sub(lookups));
        }
        let names = record.get::<Record>().map(|record| record.names).unwrap_or_default();
        let names: Vec<_> = names.iter().map(|(parent, name)| (NodeId(*parent), name_hash(name))).collect();
        record.remove();
        self.directories.lock(&id).remove(&id);
        drop(record);
        for (parent, hash) in names.into_iter().filter_map(|(parent, hash)| Some((self.directory(parent).ok()?, hash)))
        {
            let mut children = parent.children.lock();
            // It may have been looked up again meanwhile.
            if children.get(&hash) == Some(&id) && !self.table.lock(Kind::NODE, id.0).exists() {
                children.remove(&hash);
            }
            if children.capacity() > 8 * children.len().max(16) {
                children.shrink_to_fit();
            }
        }
    }

    /// Takes a directory's own stat in place of what its parent's listing said.
    pub fn note_checked(&self, directory: &DirNode, attrs: &Attrs) {
        if directory.others_may_search.swap(attrs.others_may_search(), Relaxed) != attrs.others_may_search() {
            let mut record = self.table.lock(Kind::NODE, directory.id.0);
            if directory.id == NodeId::ROOT {
                // If this fails, a successor takes the directory for private.
                let _ = record.set(&Record { attrs: (*attrs).into(), first_seen: None, names: Vec::new() });
            }
            rewrite(&mut record, attrs, None);
        }
    }

    /// Notes that the kernel is about to get bytes of the node. False if it has another version by now.
    pub fn serve(&self, node: &Node) -> bool {
        if node.has_served {
            return true;
        }
        let mut record = self.table.lock(Kind::NODE, node.id.0);
        let is_current = record.get::<StoredAttrs>().is_some_and(|attrs| Attrs::from(attrs) == node.attrs);
        if is_current {
            record.set_count(record.count() | HAS_SERVED);
        }
        is_current
    }

    /// Moves the node on to a version of the same size and mtime. Once it has served bytes, that takes proof that it
    /// is the same file: never splice on a guess.
    pub fn adopt(&self, node: &Node, found: &Attrs, is_proven: bool) -> bool {
        let mut record = self.table.lock(Kind::NODE, node.id.0);
        let Some(current) = record.get::<StoredAttrs>().map(Attrs::from) else { return false };
        let is_alike = (found.kind(), found.size, found.mtime) == (current.kind(), current.size, current.mtime);
        let is_allowed = is_alike && (is_proven || record.count() & HAS_SERVED == 0);
        let is_settled = self.source.is_settled(found, Duration::ZERO);
        current != node.attrs || (is_allowed && rewrite(&mut record, found, now_unless(is_settled)))
    }

    /// From here on the node answers ESTALE, on which the kernel looks its name up anew.
    pub fn retire(&self, id: NodeId) {
        let mut record = self.table.lock(Kind::NODE, id.0);
        record.set_count(record.count() | IS_RETIRED);
        self.directories.lock(&id).remove(&id);
    }
}

fn rewrite(record: &mut table::Record, attrs: &Attrs, first_seen: Option<u64>) -> bool {
    let bytes = record
        .get::<Record>()
        .and_then(|old| postcard::to_stdvec(&Record { attrs: (*attrs).into(), first_seen, ..old }).ok());
    bytes.is_some_and(|bytes| record.set_encoded(&bytes).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inherited_lookup_count_at_its_limit_does_not_carry_into_the_flags() {
        let source = Arc::new(Source::open(Path::new("/dev")).unwrap());
        let nodes = Nodes::new(source, Arc::new(Table::open(Table::create().unwrap()).unwrap()));
        let attrs = Attrs { mode: libc::S_IFREG, inode: 3, links: 1, ..Attrs::default() };
        let look_up = || nodes.enter(&nodes.directory(NodeId::ROOT).unwrap(), "a".as_ref(), &attrs, true).unwrap();
        let file = look_up();
        for count in [LOOKUPS, HAS_SERVED | LOOKUPS] {
            nodes.table.lock(Kind::NODE, file.0).set_count(count);
            assert_eq!(look_up(), file);
            assert_eq!(nodes.table.lock(Kind::NODE, file.0).count(), count);
        }
    }
}
