//! The copy of each node that outlasts the process. It is written before the kernel hears of the node.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Demote, NodeState, Nodes};
use crate::cache::listing::StoredAttrs;
use crate::fs::NodeId;
use crate::fs::table::{Kind, MAX_VALUE, Table};
use crate::source::{Attrs, Source};

/// A file with more hard links than fit in this is handed over by its latest names.
const MAX_NAME_BYTES: usize = MAX_VALUE - 200;
/// For the parent and the name's length.
const BYTES_PER_LINK: usize = 12;

/// A node as the table holds it. Its count is the kernel's lookups.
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
        let stored = table.clone();
        let mut this = Self {
            source,
            table,
            demote,
            nodes: Default::default(),
            children: Default::default(),
            by_inode: Default::default(),
            hasher: Default::default(),
            more_links: Default::default(),
            last_serial: 0,
        };
        this.nodes.reserve(stored.len());
        stored.for_each(Kind::NODE, |id, lookups, bytes| {
            let Ok(Record { attrs, names }) = postcard::from_bytes(bytes) else { return };
            let id = NodeId(id);
            let attrs = Attrs::from(attrs);
            this.insert(id, &attrs, 0);
            if let Ok(mut state) = this.get(id) {
                state.lookups = lookups;
                state.is_expired = true;
                // It was not us who changed the file.
                state.checked = state.changed + 1;
            }
            if attrs.links == 0 {
                this.unindex_inode(id, &attrs);
            }
            for (parent, name) in names.into_iter().rev().filter(|_| id != NodeId::ROOT) {
                this.push_link(id, NodeId(parent), OsStr::from_bytes(name));
            }
        });
        // A parent may have come after its children.
        for node in this.nodes.values_mut() {
            node.children = 0;
        }
        let newest = this.nodes.values().filter_map(|node| node.link.as_ref());
        let parents: Vec<_> = newest.chain(this.more_links.values().flatten()).map(|link| link.parent).collect();
        for parent in parents {
            this.add_child(parent);
        }
        this
    }

    pub fn ids(&self) -> impl Iterator<Item = NodeId> {
        self.nodes.keys().copied()
    }

    /// For after the handles are restored: a kill may have come between a node's last reference and its removal.
    pub fn release_unreferenced(&mut self) {
        let unreferenced = self.nodes.iter().filter(|(_, node)| !Self::is_referenced(node));
        let unreferenced: Vec<_> = unreferenced.map(|(id, _)| *id).collect();
        for id in unreferenced {
            self.remove_if_unreferenced(id);
        }
    }

    pub(super) fn save(&self, id: NodeId) {
        if let Ok(state) = self.get(id) {
            self.save_state(id, &state);
        }
    }

    /// Under the node's lock, so that the last record written is the latest.
    pub(super) fn save_state(&self, id: NodeId, state: &NodeState) {
        let mut names = Vec::new();
        let mut bytes = 0;
        for link in self.links(id) {
            bytes += link.name.len() + BYTES_PER_LINK;
            if bytes > MAX_NAME_BYTES {
                break;
            }
            names.push((link.parent.0, link.name.as_bytes()));
        }
        let mut record = self.table.lock(Kind::NODE, id.0);
        match record.set(&Record { attrs: state.attrs.into(), names }) {
            Ok(()) => record.set_count(state.lookups),
            Err(error) => log::warn!("the node table is full, so some files would not survive a crash: {error}"),
        }
    }

    pub(super) fn unsave(&self, id: NodeId) {
        self.table.lock(Kind::NODE, id.0).remove();
    }

    /// Gives the new count.
    pub(super) fn change_lookups(&self, id: NodeId, change: impl FnOnce(u64) -> u64) -> u64 {
        let Ok(mut state) = self.get(id) else { return 0 };
        state.lookups = change(state.lookups);
        self.table.lock(Kind::NODE, id.0).set_count(state.lookups);
        state.lookups
    }
}
