//! Building the listing of one directory from its names, with a check of each that has had none.

use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::batches::BATCH_SIZE;
use super::checker::{Checked, Checker};
use super::directory::{Directory, Loaded};
use super::freshness::CheckTime;
use super::names::Names;
use crate::cache::listing::{Entry, Listing};
use crate::fetch::scheduler::{Lane, Priority};
use crate::fs::{Context, Result};
use crate::source::access::{Reason, or_as_daemon};
use crate::source::{Errno, Kind, User, Xattrs};

/// How many entries are looked at before they are packed, which bounds the memory of a build and the calls in flight.
pub const ENTRIES_AT_ONCE: usize = 4 * BATCH_SIZE;

pub struct Built {
    pub listing: Listing,
    /// One bit for each entry that has an ACL.
    acls: Vec<u8>,
    has_other_xattrs: bool,
    checked: Vec<AtomicU64>,
    /// Wall-clock nanoseconds.
    pub began: u64,
    /// Whether every entry has a version, and the directory kept its own.
    is_consistent: bool,
    /// Whether the directory and all its children are old enough for any change to show.
    is_settled: bool,
}

pub fn build(
    checker: &Arc<Checker>,
    user: &User,
    directory: &Directory,
    names: &Names,
    priority: Priority,
) -> Result<Built> {
    let context = &checker.context;
    let source = &context.source;
    let mut built = Built {
        listing: Listing::default(),
        acls: vec![0; names.len().div_ceil(8)],
        has_other_xattrs: false,
        checked: Vec::with_capacity(names.len()),
        began: names.began,
        is_consistent: context.config.keys.has_version(&directory.attrs),
        is_settled: names.is_settled,
    };
    let look_at = |batch: &&[(Box<OsStr>, Kind)]| {
        let names: Vec<_> = batch.iter().map(|(name, _)| &**name).collect();
        checker.look_at(user, directory, &names, priority)
    };
    for group in names.all().chunks(ENTRIES_AT_ONCE) {
        let batches: Vec<_> = group.chunks(BATCH_SIZE).collect();
        for (batch, found) in
            batches.iter().zip(context.fetcher.scheduler.map(Lane::Source, priority, &batches, look_at))
        {
            for ((name, kind), found) in batch.iter().zip(found?) {
                built.push(context, name, *kind, &found)?;
            }
        }
    }
    let now = or_as_daemon(user, Reason::Metadata, |user| checker.directories.open(user, directory)?.stat())?;
    built.is_consistent &= source.version(&now) == source.version(&directory.attrs);
    Ok(built)
}

impl Built {
    fn push(&mut self, context: &Context, name: &OsStr, kind: Kind, found: &Checked) -> Result<()> {
        let child = found.as_ref().ok().and_then(Option::as_ref);
        self.is_settled &= child.is_some_and(|child| child.is_settled);
        self.is_consistent &= child.is_some_and(|child| context.config.keys.has_version(&child.attrs));
        let (entry, xattrs, checked) = match found {
            Ok(Some(child)) => (child.to_entry(name), child.xattrs, child.checked),
            Ok(None) => return Ok(()),
            // One dead mount point or bad file must not hide its neighbours.
            Err(_) => (Entry::name_only(name, kind), Xattrs::Acl, CheckTime::NEVER),
        };
        let position = self.listing.len();
        self.acls[position / 8] |= u8::from(xattrs == Xattrs::Acl) << (position % 8);
        self.has_other_xattrs |= xattrs == Xattrs::Other;
        self.checked.push(checked.0.into());
        if self.listing.push(&entry) { Ok(()) } else { Err(Errno::OVERFLOW) }
    }

    /// `has_held_still` says that an earlier build, long enough ago, found the same versions.
    pub fn into_loaded(self, has_held_still: bool) -> Loaded {
        Loaded {
            listing: self.listing.shrunk(),
            acls: self.has_other_xattrs.then_some(self.acls),
            checked: self.checked.into(),
            built: self.began,
            is_built_here: true,
            is_settled: self.is_consistent && (self.is_settled || has_held_still),
        }
    }
}
