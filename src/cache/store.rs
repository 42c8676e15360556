//! What the pipeline gives to a tier that outlives the mount, and what it gets back.

use std::path::Path;
use std::sync::Arc;

use super::{Address, Block};

/// One block, and what a tier needs to know to decide on keeping it.
#[derive(Clone)]
pub struct Item {
    pub address: Address,
    /// The mounted directory that it belongs to, for `cache info`.
    pub source: Option<Arc<Path>>,
    /// For the trace and the log only.
    pub path: Arc<Path>,
    /// Whether the mode bits let others read it.
    pub is_public: bool,
    pub admission: Admission,
}

/// What a block may displace when the cache is full. Times are wall-clock nanoseconds.
#[derive(Clone, Copy, Debug)]
pub enum Admission {
    /// What the eviction policy grants to a pass over the file that began then.
    Policy { pass: u64 },
    /// Anything last used before then.
    Displace { before: u64 },
}

impl Admission {
    pub const FREE_ROOM: Self = Self::Displace { before: 0 };
    pub const ALWAYS: Self = Self::Displace { before: u64::MAX };
}

/// Whether a caller who misses will fetch the block and put it, so that others who share the tier need not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leasing {
    No,
    Try,
    /// After [`Lookup::Busy`]: waits a bounded time for whoever has the lease.
    Wait,
}

pub enum Lookup {
    Hit(Block),
    Miss(Option<Lease>),
    /// Another process is fetching the block. Only [`Leasing::Try`] gets this.
    Busy,
}

impl Lookup {
    pub fn block(self) -> Option<Block> {
        if let Self::Hit(block) = self { Some(block) } else { None }
    }
}

/// Others wait for the holder's put. Dropping it, which never waits for a server, lets them go on.
pub type Lease = Box<dyn Send>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct PutError {
    pub kind: PutErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PutErrorKind {
    /// The tier would say the same again.
    Refused,
    Transient,
    TimedOut,
    /// Nothing was tried, since the tier keeps failing.
    Bypassed,
}
