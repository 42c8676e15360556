//! Taking back from the kernel what it may still keep for a TTL.

use std::ffi::OsStr;

use super::Live;
use super::timeouts::{Given, LongerTtls};
use crate::fs::{Kernel, NodeId};

impl Live {
    pub(super) fn end_timeouts(&self) {
        let kernel = &self.context.kernel;
        self.hints.end_all();
        self.timeouts.end(|given, last_end| {
            for (node, state) in self.handles.nodes() {
                let checked = state.lock().checked;
                if checked >= last_end {
                    kernel.expire_attrs(node);
                }
            }
            for Given { nodes, absences } in given {
                for node in nodes {
                    kernel.expire_attrs(node);
                    for (parent, name) in self.names_that_a_stat_cannot_check(node) {
                        kernel.expire_name(parent, &name);
                    }
                }
                for (parent, name) in absences.keys() {
                    kernel.expire_name(*parent, name);
                }
            }
        });
    }

    /// The stat of a node that has lost its name makes the kernel look that up anew, unless we reach it another way.
    fn names_that_a_stat_cannot_check(&self, node: NodeId) -> Vec<(NodeId, Box<OsStr>)> {
        let nodes = self.nodes.read();
        if !nodes.get(node).is_ok_and(|state| state.is_open() || state.attrs.is_hard_linked()) {
            return Vec::new();
        }
        nodes.links(node).map(|link| (link.parent, link.name.clone())).collect()
    }

    /// For an upgrade that has shortened the TTL.
    pub(super) fn end_longer_ttls_soon(&self, longer: LongerTtls) {
        let live = self.shared();
        self.context.kernel.soon(move |kernel| {
            kernel.wait_until_attached();
            // Any file may come to be open or hard-linked while its name is kept.
            for (parent, name) in live.names_of_files() {
                kernel.expire_name(parent, &name);
            }
            live.end_timeouts();
            drop(longer);
        });
    }

    fn names_of_files(&self) -> Vec<(NodeId, Box<OsStr>)> {
        let nodes = self.nodes.read();
        let files = nodes.ids().filter(|node| nodes.attrs(*node).is_ok_and(|attrs| !attrs.is_dir()));
        files.flat_map(|file| nodes.links(file)).map(|link| (link.parent, link.name.clone())).collect()
    }
}
