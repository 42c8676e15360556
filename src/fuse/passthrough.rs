//! Handing a cache file to the kernel, which then reads it without us.
//!
//! All opens of one inode must share one backing file and one mode, or `open` fails with EIO. So the first open
//! decides, until the last is released. The kernel keeps backing files for as long as the connection, so the
//! table holds all that a successor needs: for each node the number of opens, and the backing file's id if any.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fuser::BackingId;

use crate::fs::NodeId;
use crate::fs::table::{Kind, Table};

const BACKING_CLOSE: rustix::ioctl::Opcode = rustix::ioctl::opcode::write::<u32>(229, 2);

pub struct Passthrough {
    table: Arc<Table>,
    device: Arc<OwnedFd>,
    is_unavailable: AtomicBool,
}

impl Passthrough {
    pub fn new(table: Arc<Table>, device: Arc<OwnedFd>) -> Self {
        Self { table, device, is_unavailable: AtomicBool::new(false) }
    }

    /// Counts an open, and returns the id of what the kernel is to read for it.
    pub fn open(&self, node: NodeId, file: Option<File>) -> Option<u32> {
        let mut record = self.table.lock(Kind::PASSTHROUGH, node.0);
        if !record.exists() {
            let register =
                |file| BackingId::create_raw(&self.device, file).map_err(|error| self.give_up(&error.to_string())).ok();
            let backing = file.filter(|_| !self.is_unavailable.load(Relaxed)).and_then(register);
            if let Err(error) = record.set(&backing) {
                self.give_up(&error.to_string());
                backing.into_iter().for_each(|id| self.close(id));
            }
        }
        record.set_count(record.count() + 1);
        record.get::<Option<u32>>().flatten()
    }

    pub fn release(&self, node: NodeId) {
        let mut record = self.table.lock(Kind::PASSTHROUGH, node.0);
        if record.count() > 1 {
            return record.set_count(record.count() - 1);
        }
        let backing = record.get::<Option<u32>>().flatten();
        record.remove();
        drop(record);
        backing.into_iter().for_each(|id| self.close(id));
    }

    fn close(&self, id: u32) {
        // SAFETY: the kernel reads one `u32`. If this fails, the file is closed with the connection.
        unsafe { libc::ioctl(self.device.as_raw_fd(), BACKING_CLOSE as _, &id) };
    }

    pub fn give_up(&self, reason: &str) {
        if !self.is_unavailable.swap(true, Relaxed) {
            log::warn!("--passthrough needs Linux 6.9 and CAP_SYS_ADMIN ({reason}); going on without it");
        }
    }
}
