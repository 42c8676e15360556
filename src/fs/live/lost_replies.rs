//! Changes whose result the kernel will never hear, since their caller or their worker was killed.
//!
//! The source may carry such a change out all the same, and later. Without warmfs the caller would have lived until
//! then. So whatever follows it waits for its end, and the kernel forgets what it knew of all that the change touched.
//! Otherwise a write to a name that was being renamed would go to the file under its new name.

use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::{Condvar, Mutex};

use super::Live;
use crate::fetch::scheduler::Lane;
use crate::fs::{Caller, Kernel, NodeId, Result, Touched};
use crate::source::User;

#[derive(Default)]
pub struct LostReplies {
    /// The entries in both lists, so that other requests need not take a lock to find none.
    count: AtomicUsize,
    running: Mutex<Vec<Arc<Touched>>>,
    ended: Condvar,
    /// The nodes that the kernel may still reach by a name that they have lost.
    misnamed: Mutex<Vec<NodeId>>,
}

/// To be dropped when the source is done with the change.
pub struct RunningChange {
    live: Arc<Live>,
    touched: Arc<Touched>,
}

impl LostReplies {
    fn wait_while(&self, is_in_the_way: impl Fn(&Touched) -> bool) {
        if self.count.load(SeqCst) > 0 {
            let mut running = self.running.lock();
            self.ended.wait_while(&mut running, |running| running.iter().any(|touched| is_in_the_way(touched)));
        }
    }

    pub fn wait_for_name(&self, parent: NodeId, name: &OsStr) {
        self.wait_while(|touched| {
            touched.names.iter().any(|(its_parent, its)| (*its_parent, &**its) == (parent, name))
        });
    }
}

impl Live {
    pub(super) fn note_lost_reply(&self, touched: Touched) -> RunningChange {
        let touched = Arc::new(touched);
        self.lost_replies.count.fetch_add(1, SeqCst);
        self.lost_replies.running.lock().push(touched.clone());
        self.make_kernel_forget(&touched);
        RunningChange { live: self.shared(), touched }
    }

    /// The same for a change that an earlier worker began, whose thread may still be in the source.
    pub(super) fn note_inherited_change(&self, touched: Touched) {
        let change = self.note_lost_reply(touched);
        self.context.fetcher.scheduler.run(Lane::Metadata, move || {
            for (parent, _) in &change.touched.names {
                if let Ok(directory) = change.live.open_dir(&User::default(), *parent) {
                    directory.wait_for_changes();
                }
            }
            change.live.follow_interrupted_moves(|_| true);
        });
    }

    fn make_kernel_forget(&self, touched: &Arc<Touched>) {
        let named: Vec<_> = {
            let nodes = self.nodes.read();
            touched.names.iter().filter_map(|(parent, name)| nodes.child(*parent, name)).collect()
        };
        self.lost_replies.count.fetch_add(named.len(), SeqCst);
        self.lost_replies.misnamed.lock().extend(&named);
        for (parent, name) in &touched.names {
            self.end_hints(*parent, Some(name));
            self.update(*parent, |state| state.expire());
        }
        if touched.names.is_empty() {
            self.update(touched.node, |state| state.note_foreign_change());
        }

        let (live, touched) = (self.shared(), touched.clone());
        self.context.kernel.soon(move |kernel| {
            kernel.wait_until_attached();
            kernel.expire_attrs(touched.node);
            for (parent, name) in &touched.names {
                kernel.expire_attrs(*parent);
                kernel.expire_name(*parent, name);
            }
            let mut misnamed = live.lost_replies.misnamed.lock();
            for node in &named {
                if let Some(index) = misnamed.iter().position(|other| other == node) {
                    misnamed.swap_remove(index);
                }
            }
            live.lost_replies.count.fetch_sub(named.len(), SeqCst);
        });
    }

    /// For a change that names `node` by a path. ESTALE makes the kernel walk that path anew.
    pub(super) fn order_after_lost_replies(&self, caller: Caller, node: NodeId) -> Result<()> {
        if self.lost_replies.count.load(SeqCst) == 0 {
            return Ok(());
        }
        self.lost_replies.wait_while(|touched| touched.names.is_empty() && touched.node == node);
        let misnamed = self.lost_replies.misnamed.lock().clone();
        let may_be_astray = self.nodes.read().ancestry(node).any(|(above, _)| misnamed.contains(&above));
        if may_be_astray && !self.retries.is_retrying(caller) { Err(self.stale(caller, node)) } else { Ok(()) }
    }
}

impl Drop for RunningChange {
    fn drop(&mut self) {
        // Again, since a listing may have given the kernel the old names meanwhile.
        self.live.make_kernel_forget(&self.touched);
        let lost = &self.live.lost_replies;
        lost.running.lock().retain(|other| !Arc::ptr_eq(other, &self.touched));
        lost.count.fetch_sub(1, SeqCst);
        lost.ended.notify_all();
    }
}
