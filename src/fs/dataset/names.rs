//! The sorted names of one directory, as read from the source.

use std::ffi::OsStr;

use crate::clock::wall_ns;
use crate::fs::Result;
use crate::source::{Errno, Kind, SourceDir};

/// What a listing takes for an entry beside its name, with times of this century.
const LISTED_BYTES: usize = 48;
/// The same for memory here.
const HELD_BYTES: usize = 80;

pub struct Names {
    /// Wall-clock nanoseconds.
    pub began: u64,
    /// Whether the directory was old enough by then for any change to show.
    pub is_settled: bool,
    sorted: Vec<(Box<OsStr>, Kind)>,
}

impl Names {
    /// EOVERFLOW as soon as it is clear that their listing would take more than `max_bytes`.
    pub fn read(dir: &SourceDir, is_settled: bool, max_bytes: usize) -> Result<Self> {
        let began = wall_ns();
        let mut sorted: Vec<(Box<OsStr>, Kind)> = Vec::new();
        let mut bytes = 0;
        dir.list_while(|name, kind| {
            sorted.push((name.into(), kind));
            bytes += name.len() + LISTED_BYTES;
            bytes <= max_bytes
        })?;
        if bytes > max_bytes {
            return Err(Errno::OVERFLOW);
        }
        sorted.sort_unstable_by(|one, other| one.0.cmp(&other.0));
        sorted.dedup_by(|one, other| one.0 == other.0);
        Ok(Self { began, is_settled, sorted })
    }

    pub fn len(&self) -> usize {
        self.sorted.len()
    }

    pub fn all(&self) -> &[(Box<OsStr>, Kind)] {
        &self.sorted
    }

    pub fn get(&self, position: usize) -> Option<(&OsStr, Kind)> {
        self.sorted.get(position).map(|(name, kind)| (&**name, *kind))
    }

    pub fn position(&self, name: &OsStr) -> Option<usize> {
        self.sorted.binary_search_by(|(each, _)| (**each).cmp(name)).ok()
    }

    pub fn footprint(&self) -> usize {
        self.len() * HELD_BYTES
    }
}
