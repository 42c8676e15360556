//! What a filesystem leaves for its successor, when the process that serves a mount dies or is upgraded.

use std::collections::HashMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::table::Table;

/// A process that outlives this one, and keeps descriptors open for it.
pub trait Keeper: Send + Sync {
    /// Once this returns, the open file, and any lock on it, survives the death of this process.
    fn hold(&self, id: u64, descriptor: BorrowedFd) -> io::Result<()>;

    /// Once this returns, the keeper has closed its duplicate.
    fn release(&self, id: u64);
}

pub struct Handover {
    /// Empty on a new mount.
    pub table: Arc<Table>,
    /// What earlier processes gave to [`Keeper::hold`]. The keeper holds them still.
    pub descriptors: HashMap<u64, OwnedFd>,
    pub keeper: Arc<dyn Keeper>,
}

impl Handover {
    pub fn without_keeper() -> io::Result<Self> {
        struct Nobody;
        impl Keeper for Nobody {
            fn hold(&self, _: u64, _: BorrowedFd) -> io::Result<()> {
                Ok(())
            }
            fn release(&self, _: u64) {}
        }
        let table = Arc::new(Table::open(Table::create()?)?);
        Ok(Self { table, descriptors: HashMap::new(), keeper: Arc::new(Nobody) })
    }
}
