//! Node ids. The kernel shows one as `st_ino`, so it is the source's inode number where that is stable, and
//! otherwise derived from the path. Either way it is the same after forgetting or remounting.

use std::ffi::OsStr;
use std::iter::{once_with, successors};
use std::path::Path;

use super::NodeId;
use crate::source::{Attrs, Source};

/// Derived ids have this bit, which few filesystems' own numbers reach, and not the one above, since some programs
/// take the number for a signed one.
const DERIVED: u64 = 1 << 62;

fn mix(seed: u64, bytes: &[u8]) -> u64 {
    let hash = blake3::Hasher::new().update(&seed.to_le_bytes()).update(bytes).finalize();
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}

/// The hash of a name in the directory with the hash `parent`. The root's is 0.
pub fn path_hash(parent: u64, name: &OsStr) -> u64 {
    mix(parent, name.as_encoded_bytes())
}

pub fn hash_path(path: &Path) -> u64 {
    path.iter().fold(0, path_hash)
}

/// The ids that a file may have, without end. It takes the first that is free: two versions that the kernel knows
/// at once need two ids.
pub fn candidates<F: FnOnce() -> u64>(
    source: &Source,
    path_hash: F,
    attrs: &Attrs,
) -> impl Iterator<Item = NodeId> + use<F> {
    let own = if !source.filesystem(attrs).has_stable_inodes {
        None
    } else if attrs.device == 0 {
        Some(attrs.inode).filter(|inode| *inode > NodeId::ROOT.0)
    } else {
        // Its number may be that of another file on another device, and the device's differs between machines.
        attrs.is_hard_linked().then(|| derived(mix(attrs.inode, &attrs.mtime.seconds.to_le_bytes())))
    };
    let by_path = once_with(path_hash).flat_map(|hash| successors(Some(hash), |hash| Some(mix(*hash, b"/"))));
    own.into_iter().chain(by_path.map(derived)).map(NodeId)
}

fn derived(hash: u64) -> u64 {
    (hash % DERIVED) | DERIVED
}
