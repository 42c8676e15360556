//! The copy of each node that outlasts the process. It is written before the kernel hears of the node.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Demote, Nodes};
use crate::cache::listing::StoredAttrs;
use crate::fs::NodeId;
use crate::fs::table::{Kind, MAX_VALUE, Table};
use crate::source::{Attrs, Source};

/// A file with more hard links than fit in this is handed over by its latest names.
const MAX_NAME_BYTES: usize = MAX_VALUE - 200;

/// A node as the table holds it. Its count is the kernel's lookups. A later release must be able to read this.
#[derive(Deserialize, Serialize)]
struct Record<'a> {
    attrs: StoredAttrs,
    /// Parent and name, the latest first.
    #[serde(borrow)]
    names: Vec<(u64, &'a [u8])>,
}

impl Nodes {
    /// Every node is out of date until the source has been asked again.
    pub fn restore(source: Arc<Source>, table: Arc<Table>, demote: Demote) -> Self {
        let (nodes, children, by_inode, hasher, more_links, open, moving, last_serial) = Default::default();
        let stored = table.clone();
        let mut this =
            Self { source, table, demote, nodes, children, by_inode, hasher, more_links, open, moving, last_serial };
        let count = stored.len();
        this.nodes.reserve(count);
        stored.for_each(Kind::NODE, |id, lookups, bytes| {
            let Ok(Record { attrs, names }) = postcard::from_bytes(bytes) else { return };
            let (id, attrs) = (NodeId(id), Attrs::from(attrs));
            this.insert(id, &attrs, 0);
            let Ok(node) = this.get_mut(id) else { return };
            (node.lookups, node.is_expired) = (lookups, true);
            // It was not us who changed the file.
            node.checked = node.changed + 1;
            if attrs.links == 0 {
                this.unindex_inode(id, &attrs);
            }
            for (parent, name) in names.into_iter().rev().filter(|_| id != NodeId::ROOT) {
                this.push_link(id, NodeId(parent), OsStr::from_bytes(name));
            }
        });
        // A parent may have come after its children.
        this.nodes.values_mut().for_each(|node| node.dependents = 0);
        let newest = this.nodes.values().filter_map(|node| node.link.as_ref());
        let parents: Vec<_> = newest.chain(this.more_links.values().flatten()).map(|link| link.parent).collect();
        parents.into_iter().for_each(|parent| this.add_dependent(parent));
        this
    }

    /// For after the handles are restored: a kill may have come between a node's last reference and its removal.
    pub fn release_unreferenced(&mut self) {
        let unreferenced = self.nodes.iter().filter(|(_, node)| node.lookups == 0 && node.dependents == 0);
        let unreferenced: Vec<_> = unreferenced.map(|(id, _)| *id).collect();
        unreferenced.into_iter().for_each(|id| self.remove_if_unreferenced(id));
    }

    pub(super) fn save(&self, id: NodeId) {
        let (Ok(node), mut room) = (self.get(id), MAX_NAME_BYTES) else { return };
        let names = self.links(id).map(|link| (link.parent.0, link.name.as_bytes()));
        let names = names.take_while(|(_, name)| room.checked_sub(name.len() + 12).map(|left| room = left).is_some());
        let (stored, mut record) =
            (Record { attrs: node.attrs.into(), names: names.collect() }, self.table.lock(Kind::NODE, id.0));
        match record.set(&stored) {
            Ok(()) => record.set_count(node.lookups),
            Err(error) => log::warn!("the node table is full, so some files would not survive a crash: {error}"),
        }
    }

    pub(super) fn unsave(&self, id: NodeId) {
        self.table.lock(Kind::NODE, id.0).remove();
    }

    pub(super) fn change_lookups(&mut self, id: NodeId, change: impl FnOnce(u64) -> u64) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.lookups = change(node.lookups);
            self.table.lock(Kind::NODE, id.0).set_count(node.lookups);
        }
    }
}
