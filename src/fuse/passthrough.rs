//! Handing a cache file to the kernel, which then reads it without us.
//!
//! All opens of one inode must share one backing file and one mode, or `open` fails with EIO. So the
//! first open decides, until the last is released.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fuser::{BackingId, ReplyOpen};
use parking_lot::Mutex;

use crate::fs::NodeId;

#[derive(Default)]
pub struct Passthrough {
    open: Mutex<HashMap<NodeId, Shared>>,
    is_unavailable: AtomicBool,
}

struct Shared {
    opens: u32,
    backing: Option<Arc<BackingId>>,
}

impl Passthrough {
    /// Counts an open, and returns what the kernel is to read for it.
    pub fn open(&self, node: NodeId, file: Option<File>, reply: &ReplyOpen) -> Option<Arc<BackingId>> {
        let register = |file| reply.open_backing(file).map_err(|error| self.give_up(&error.to_string())).ok();
        let first = || Shared {
            opens: 0,
            backing: file.filter(|_| !self.is_unavailable.load(Relaxed)).and_then(register).map(Arc::new),
        };
        let mut open = self.open.lock();
        let shared = open.entry(node).or_insert_with(first);
        shared.opens += 1;
        shared.backing.clone()
    }

    pub fn release(&self, node: NodeId) {
        let mut open = self.open.lock();
        if let Some(shared) = open.get_mut(&node) {
            shared.opens -= 1;
            if shared.opens == 0 {
                open.remove(&node);
            }
        }
    }

    pub fn give_up(&self, reason: &str) {
        if !self.is_unavailable.swap(true, Relaxed) {
            log::warn!("--passthrough needs Linux 6.9 and CAP_SYS_ADMIN ({reason}); going on without it");
        }
    }
}
