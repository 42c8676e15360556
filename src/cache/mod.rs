//! Keys, checked blocks, and the tiers that hold them.

pub mod policy;
pub mod token;
