//! Every index of a range once, from some place in it and round to that place again.

use std::iter::Chain;
use std::ops::Range;

pub type Rotation = Chain<Range<u64>, Range<u64>>;

pub fn from(start: u64, length: u64) -> Rotation {
    (start..length).chain(0..start)
}

/// So that machines which share a remote cover different parts.
pub fn from_anywhere(length: u64) -> Rotation {
    from(rand::random_range(0..length.max(1)), length)
}
