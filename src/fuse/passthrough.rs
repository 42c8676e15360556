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
use crate::fs::table::{Kind, Record, Table};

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
                if let Some(id) = backing {
                    self.close(id);
                }
            }
        }
        record.set_count(record.count().saturating_add(1));
        record.get::<Option<u32>>().flatten()
    }

    pub fn release(&self, node: NodeId) {
        let mut record = self.table.lock(Kind::PASSTHROUGH, node.0);
        if record.count() > 1 {
            return record.set_count(record.count() - 1);
        }
        self.remove(record);
    }

    /// Lets go of a node that the kernel has forgotten. A crash can leave its opens counted too high.
    pub fn forget(&self, node: NodeId) {
        let opens = self.table.lock(Kind::PASSTHROUGH, node.0).count();
        if opens == 0 || self.table.lock(Kind::NODE, node.0).exists() {
            return;
        }
        let record = self.table.lock(Kind::PASSTHROUGH, node.0);
        // It may have been looked up and opened again meanwhile.
        if record.count() == opens {
            self.remove(record);
        }
    }

    fn remove(&self, mut record: Record) {
        let backing = record.get::<Option<u32>>().flatten();
        record.remove();
        drop(record);
        if let Some(id) = backing {
            self.close(id);
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_that_was_never_released_goes_with_its_node() {
        let table = Arc::new(Table::open(Table::create().unwrap()).unwrap());
        let passthrough = Passthrough::new(table.clone(), Arc::new(File::open("/dev/null").unwrap().into()));
        table.lock(Kind::NODE, 7).set(&()).unwrap();
        passthrough.open(NodeId(7), None);
        passthrough.forget(NodeId(7));
        assert_eq!(table.lock(Kind::PASSTHROUGH, 7).count(), 1);
        table.lock(Kind::NODE, 7).remove();
        passthrough.forget(NodeId(7));
        assert_eq!(table.len(), 0);
    }

    #[test]
    fn inherited_open_count_at_its_limit_stays_there() {
        let table = Arc::new(Table::open(Table::create().unwrap()).unwrap());
        let passthrough = Passthrough::new(table.clone(), Arc::new(File::open("/dev/null").unwrap().into()));
        passthrough.open(NodeId(7), None);
        table.lock(Kind::PASSTHROUGH, 7).set_count(u64::MAX);
        passthrough.open(NodeId(7), None);
        assert_eq!(table.lock(Kind::PASSTHROUGH, 7).count(), u64::MAX);
    }
}
