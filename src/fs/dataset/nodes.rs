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

use super::child::may_hold_same_bytes;
use crate::cache::Key;
use crate::cache::listing::StoredAttrs;
use crate::clock::monotonic_ns;
use crate::fs::table::{self, Kind, Table};
use crate::fs::{Keys, NodeId, Result, ids};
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
    key: [u8; 16],
}

impl Record<'_> {
    fn others_may_search(&self) -> bool {
        Attrs::from(self.attrs).others_may_search()
    }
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
    fn new(id: NodeId, within: Option<(&Arc<DirNode>, &OsStr)>, others_may_search: bool) -> Arc<Self> {
        Arc::new(Self {
            id,
            path: within.map_or(Path::new("").into(), |(parent, name)| parent.path.join(name).into()),
            parent: within.map(|(parent, _)| parent.clone()),
            path_hash: within.map_or(0, |(parent, name)| ids::path_hash(parent.path_hash, name)),
            others_may_search: others_may_search.into(),
            children: Mutex::default(),
        })
    }

    pub fn parent_id(&self) -> NodeId {
        self.parent.as_ref().map_or(self.id, |parent| parent.id)
    }

    /// Whether every directory from the root down lets others get at what is in it.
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
    /// Of its bytes in the cache, if it is settled.
    pub key: Key,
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
    keys: Keys,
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
    pub fn new(source: Arc<Source>, keys: Keys, table: Arc<Table>) -> Self {
        let mut subdirectories = FxHashMap::<u64, Vec<_>>::default();
        let mut children = FxHashMap::<u64, Vec<_>>::default();
        table.for_each(Kind::NODE, |id, count, bytes| {
            let Ok(record) = postcard::from_bytes::<Record>(bytes) else { return };
            if count & IS_RETIRED != 0 {
                return;
            }
            for &(parent, name) in &record.names {
                children.entry(parent).or_default().push((name_hash(name), NodeId(id)));
                if Attrs::from(record.attrs).is_dir() {
                    let subdirectory = (NodeId(id), OsStr::from_bytes(name).to_owned(), record.others_may_search());
                    subdirectories.entry(parent).or_default().push(subdirectory);
                }
            }
        });
        let others_may_search =
            table.lock(Kind::NODE, NodeId::ROOT.0).get::<Record>().is_some_and(|root| root.others_may_search());
        let directories = Sharded::<FxHashMap<_, _>>::default();
        let mut pending = vec![DirNode::new(NodeId::ROOT, None, others_may_search)];
        while let Some(directory) = pending.pop() {
            directory.children.lock().extend(children.remove(&directory.id.0).unwrap_or_default());
            for (id, name, others_may_search) in subdirectories.remove(&directory.id.0).unwrap_or_default() {
                pending.push(DirNode::new(id, Some((&directory, &name)), others_may_search));
            }
            directories.lock(&directory.id).insert(directory.id, directory);
        }
        Self { source, keys, table, directories }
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
        let found = record.get().filter(|_| record.count() & IS_RETIRED == 0);
        let Some(Record { attrs, first_seen, names, key }) = found else { return Vec::new() };
        let has_served = record.count() & HAS_SERVED != 0;
        let under = |(parent, name)| {
            let parent = self.directory(NodeId(parent)).ok()?;
            let path = parent.path.join(OsStr::from_bytes(name)).into();
            Some(Node { id, attrs: attrs.into(), parent, path, key: Key(key), has_served, first_seen })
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
        let link = (parent.id.0, name.as_bytes());
        let hash = name_hash(name.as_bytes());
        let mut children = parent.children.lock();
        let known = children.get(&hash).copied();
        // All names of one file must lead to one id, whichever comes first.
        let seed = || {
            if attrs.is_hard_linked() && !self.source.filesystem(attrs).has_stable_inodes {
                ids::path_hash(attrs.inode, OsStr::new("/"))
            } else {
                ids::path_hash(parent.path_hash, name)
            }
        };
        let key = || self.keys.of_file(&self.source, &parent.path.join(name), attrs).0;
        for id in known.into_iter().chain(ids::candidates(&self.source, seed, attrs)) {
            let mut record = self.table.lock(Kind::NODE, id.0);
            let count = record.count();
            let replacement = match record.get::<Record>() {
                None if known == Some(id) && children.remove(&hash).is_some() => continue,
                None => Some(Record {
                    attrs: (*attrs).into(),
                    first_seen: now_unless(is_settled || self.source.is_settled(attrs, Duration::ZERO)),
                    names: vec![link],
                    key: key(),
                }),
                Some(found) if count & IS_RETIRED != 0 || !self.is_same(&found.attrs.into(), attrs) => continue,
                Some(found) if found.names.contains(&link) => None,
                Some(found) if attrs.is_hard_linked() && Attrs::from(found.attrs).inode == attrs.inode => {
                    Some(Record { names: with_latest(link, found.names), key: key(), ..found })
                }
                Some(_) => continue,
            };
            if let Some(bytes) = replacement.map(|record| postcard::to_stdvec(&record)) {
                record.set_encoded(&bytes.map_err(|_| Errno::NOMEM)?).map_err(|_| Errno::NOMEM)?;
            }
            record.set_count(count + u64::from(count & LOOKUPS < LOOKUPS));
            children.insert(hash, id);
            if attrs.is_dir() {
                let new = || DirNode::new(id, Some((parent, name)), attrs.others_may_search());
                self.directories.lock(&id).entry(id).or_insert_with(new);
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
        let others_may_search = attrs.others_may_search();
        if directory.others_may_search.swap(others_may_search, Relaxed) == others_may_search {
            return;
        }
        let mut record = self.table.lock(Kind::NODE, directory.id.0);
        let attrs = (*attrs).into();
        if directory.id == NodeId::ROOT {
            // If this fails, a successor takes the directory for private.
            let _ = record.set(&Record { attrs, first_seen: None, names: Vec::new(), key: [0; 16] });
        } else {
            rewrite(&mut record, |old| Record { attrs, ..old });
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
        if current != node.attrs {
            // Another reader has moved it on.
            return true;
        }
        if !may_hold_same_bytes(&current, found) || (!is_proven && record.count() & HAS_SERVED != 0) {
            return false;
        }
        let first_seen = now_unless(self.source.is_settled(found, Duration::ZERO));
        let key = self.keys.of_file(&self.source, &node.path, found).0;
        rewrite(&mut record, |old| Record { attrs: (*found).into(), first_seen, key, ..old })
    }

    /// From here on the node answers ESTALE, on which the kernel looks its name up anew.
    pub fn retire(&self, id: NodeId) {
        let mut record = self.table.lock(Kind::NODE, id.0);
        record.set_count(record.count() | IS_RETIRED);
        self.directories.lock(&id).remove(&id);
    }
}

/// As many of the names as fit in a record, `latest` first.
fn with_latest<'a>(latest: (u64, &'a [u8]), earlier: Vec<(u64, &'a [u8])>) -> Vec<(u64, &'a [u8])> {
    const PARENT_AND_LENGTH_BYTES: usize = 12;
    let mut bytes = 0;
    let fits = |(_, name): &(u64, &[u8])| {
        bytes += name.len() + PARENT_AND_LENGTH_BYTES;
        bytes <= MAX_NAME_BYTES
    };
    std::iter::once(latest).chain(earlier).take_while(fits).collect()
}

fn rewrite(record: &mut table::Record, change: impl for<'a> FnOnce(Record<'a>) -> Record<'a>) -> bool {
    let bytes = record.get::<Record>().and_then(|old| postcard::to_stdvec(&change(old)).ok());
    bytes.is_some_and(|bytes| record.set_encoded(&bytes).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inherited_lookup_count_at_its_limit_does_not_carry_into_the_flags() {
        let source = Arc::new(Source::open(Path::new("/dev")).unwrap());
        let context = crate::fs::testing::context(source, &crate::fetch::testing::TestDisk::new(), true);
        let nodes = Nodes::new(context.source, context.config.keys, context.table);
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
