//! Building the listing of one directory from the source.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crate::cache::listing::{Entry, Listing};
use crate::clock::wall_ns;
use crate::fs::{Keys, Result};
use crate::source::{Attrs, Errno, Kind, Source, SourceDir, User};
use crate::workers::map_blocking;

/// How many entries are looked at before they are packed, which bounds the memory of a build.
const BATCH: usize = 8192;

pub struct Built {
    pub listing: Listing,
    /// The directory's own, from before it was read.
    pub attrs: Attrs,
    /// Wall-clock nanoseconds.
    pub began: u64,
    /// Whether every entry has a version, and the directory kept its own.
    pub is_consistent: bool,
    /// Whether the directory and all its children are old enough for any change to show.
    pub is_settled: bool,
}

struct Child {
    attrs: Attrs,
    target: OsString,
    may_have_xattrs: bool,
    is_settled: bool,
}

/// With `is_uncached`, nothing is taken from the cache of the source's client, at the cost of a call for each entry.
pub fn build(source: &Source, keys: &Keys, user: &User, path: &Arc<Path>, is_uncached: bool) -> Result<Built> {
    let open = |user: &User| source.open_dir(user, path).and_then(if is_uncached { SourceDir::uncached } else { Ok });
    let (began, dir) = (wall_ns(), open(user)?);
    let attrs = dir.stat()?;
    let (mut is_settled, mut is_consistent) = (source.is_settled(&attrs, Duration::ZERO), keys.has_version(&attrs));
    let mut names: Vec<(Box<OsStr>, Kind)> = Vec::new();
    dir.list(|name, kind| names.push((name.into(), kind)))?;
    names.sort_unstable_by(|one, other| one.0.cmp(&other.0));
    names.dedup_by(|one, other| one.0 == other.0);

    let has_xattrs = dir.supports_xattrs();
    let look = |name: &OsStr| match look_at(source, &dir, name, has_xattrs) {
        // The caller may list the directory but not search it. The kernel keeps the attributes from them.
        Err(Errno::ACCESS) if *user != User::default() => look_at(source, &open(&User::default())?, name, has_xattrs),
        looked => looked,
    };
    let mut listing = Listing::default();
    for batch in names.chunks(BATCH) {
        for ((name, kind), child) in batch.iter().zip(map_blocking(batch, |(name, _)| look(name))) {
            is_settled &= child.as_ref().is_ok_and(|child| child.is_settled);
            is_consistent &= child.as_ref().is_ok_and(|child| keys.has_version(&child.attrs));
            let entry = match &child {
                Ok(Child { attrs, target, may_have_xattrs, .. }) => Entry {
                    name: name.as_encoded_bytes(),
                    attrs: *attrs,
                    target: target.as_encoded_bytes(),
                    may_have_xattrs: *may_have_xattrs,
                },
                Err(Errno::NOENT) => continue,
                // One dead mount point or bad file must not hide its neighbours.
                Err(_) => Entry::name_only(name, *kind),
            };
            if !listing.push(&entry) {
                log::error!("{} has too many entries for an immutable mount", path.display());
                return Err(Errno::OVERFLOW);
            }
        }
    }
    is_consistent &= source.version(&dir.stat()?) == source.version(&attrs);
    Ok(Built { listing: listing.shrunk(), attrs, began, is_consistent, is_settled })
}

fn look_at(source: &Source, dir: &SourceDir, name: &OsStr, has_xattrs: bool) -> Result<Child> {
    let attrs = dir.stat_child(name)?;
    let is_settled = source.is_settled(&attrs, Duration::ZERO);
    let target = if attrs.kind() == Kind::Symlink { dir.read_link(name)? } else { OsString::new() };
    // A mount point's own filesystem may have them though the directory's has none.
    let may_have_xattrs = (has_xattrs || attrs.device != 0) && dir.may_have_xattrs(name);
    Ok(Child { attrs, target, may_have_xattrs, is_settled })
}
