//! Taking back from the kernel what it may still keep for a TTL.

use std::ffi::OsStr;

use super::Live;
use super::node::NodeState;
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
        self.names_if(node, |state| state.is_open() || state.attrs.is_hard_linked())
    }

    /// For an upgrade that has shortened the TTL.
    pub(super) fn end_longer_ttls_soon(&self, longer: LongerTtls) {
        let live = self.shared();
        self.context.kernel.soon(move |kernel| {
            kernel.wait_until_attached();
            live.end_timeouts();
            // Any file may come to be open or hard-linked while its name is kept. Each waits for its directory.
            let known: Vec<_> = live.nodes.read().ids().collect();
            for node in known {
                for (parent, name) in live.names_if(node, |state| !state.attrs.is_dir()) {
                    kernel.expire_name(parent, &name);
                }
            }
            drop(longer);
        });
    }

    fn names_if(&self, node: NodeId, is_wanted: impl FnOnce(&NodeState) -> bool) -> Vec<(NodeId, Box<OsStr>)> {
        let nodes = self.nodes.read();
        if !nodes.get(node).is_ok_and(|state| is_wanted(&state)) {
            return Vec::new();
        }
        nodes.links(node).map(|link| (link.parent, link.name.clone())).collect()
    }
}
