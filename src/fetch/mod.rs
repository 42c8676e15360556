//! The way of a read.

pub mod scheduler;

use bytes::Bytes;

use crate::stats::Tier;

/// The answer to a read.
pub struct Served {
    pub parts: Vec<Bytes>,
    /// The slowest tier that a part came from.
    pub tier: Tier,
}
