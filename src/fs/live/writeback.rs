//! Saving what shared mappings hold, every few seconds.
//!
//! The kernel keeps a dirty page for half a minute, and it is lost if the daemon is killed first. We cannot see
//! mappings, so any file that is open for both reading and writing counts.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use rustix::fs::{Mode, OFlags};

use super::Live;
use super::own_mount::spawn_apart;
use crate::fetch::scheduler::Lane;
use crate::fs::{Caller, Kernel, NodeId};

#[derive(Default)]
pub struct Writeback {
    /// The thread that is at it, or 0.
    thread: AtomicU32,
    /// That thread's open has come to us, so the path that it tried leads to this mount.
    has_arrived: AtomicBool,
    is_running: AtomicBool,
}

impl Writeback {
    /// Whether this opening of a directory is our own, which needs nothing of the source.
    pub fn is_own_open(&self, caller: Caller) -> bool {
        let is_own = caller.tid != 0 && caller.tid == self.thread.load(SeqCst);
        self.has_arrived.fetch_or(is_own, SeqCst);
        is_own
    }

    /// Starts the writing of all dirty pages, if `path` leads to this mount.
    fn sync_through(&self, path: &Path) -> bool {
        self.has_arrived.store(false, SeqCst);
        self.thread.store(rustix::thread::gettid().as_raw_nonzero().get() as u32, SeqCst);
        let root = rustix::fs::open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        self.thread.store(0, SeqCst);
        // Whoever wrote the pages is told of an error, at their own sync or close.
        root.ok().filter(|_| self.has_arrived.load(SeqCst)).map(rustix::fs::syncfs).is_some()
    }
}

impl Live {
    pub(super) fn write_mappings_back_soon(&self) {
        let mappable: Vec<_> =
            self.handles.all().iter().filter_map(|handle| Some((handle.node, handle.mapper()?))).collect();
        if mappable.is_empty() || self.writeback.is_running.swap(true, SeqCst) {
            return;
        }
        let live = self.shared();
        self.context.fetcher.scheduler.run(Lane::Metadata, move || {
            live.write_mappings_back(&mappable);
            live.writeback.is_running.store(false, SeqCst);
        });
    }

    /// Takes each file with the process that opened it.
    fn write_mappings_back(&self, mappable: &[(NodeId, u32)]) {
        let mut processes: Vec<_> = mappable.iter().map(|(_, process)| *process).collect();
        processes.sort_unstable();
        processes.dedup();
        let paths = self.ways_to_mount(&processes);
        let writeback = self.writeback.clone();
        // SAFETY: it opens the only descriptor that it uses.
        let syncing = unsafe { spawn_apart(move || paths.iter().any(|path| writeback.sync_through(path))) };
        let has_synced = syncing.and_then(|thread| thread.join().ok()).flatten();
        if has_synced != Some(true) {
            // The kernel writes pages before it drops them. This costs the clean ones too.
            for (node, _) in mappable {
                self.context.kernel.drop_pages(*node);
            }
        }
    }
}
