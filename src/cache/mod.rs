//! Keys, checked blocks, and the tiers that hold them.
//!
//! A key covers the file's version, so a data entry never changes and no tier is ever invalidated.
//! A tier that is full, damaged, slow or gone answers with a miss, never with an error.

pub mod block;
mod breaker;
pub mod buffers;
pub mod disk;
pub mod http;
mod key;
pub mod listing;
pub mod listing_head;
pub mod memory;
pub mod policy;
pub mod provenance;
pub mod store;
pub mod token;

use std::sync::Arc;

pub use block::{Address, BLOCK_SIZE, Block};
pub use key::{Key, Namespace};

/// The tiers that outlive a mount. Either may be turned off.
#[derive(Clone, Default)]
pub struct Stores {
    pub disk: Option<Arc<disk::Disk>>,
    pub http: Option<Arc<http::Http>>,
}
