//! Building the listing of one directory from the source: first its names, then a stat of each.
//!
//! The stats are made all at once for someone who reads the directory, and otherwise a few at a time as they are
//! earned. Meanwhile lookups and read-ahead use what there is.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::as_user_or_daemon;
use super::mount_points::MountPoints;
use crate::cache::listing::{Entry, Listing};
use crate::clock::wall_ns;
use crate::fetch::scheduler::{Lane, Priority};
use crate::fs::{Context, Result};
use crate::source::{Attrs, Errno, Kind, SourceDir, User, Xattrs};

/// How many entries are looked at before they are packed, which bounds the memory of a build.
const BATCH: usize = 8192;

/// What a directory holds under one name.
#[derive(Clone)]
pub struct Child {
    pub attrs: Attrs,
    /// Empty unless it is a symbolic link.
    pub target: OsString,
    pub xattrs: Xattrs,
    /// Whether any later change must show in its version.
    pub is_settled: bool,
}

pub struct Build {
    path: Arc<Path>,
    /// The directory's own, from before it was read.
    attrs: Attrs,
    mount_points: Arc<MountPoints>,
    is_settled: bool,
    /// Wall-clock nanoseconds.
    began: u64,
    has_xattrs: bool,
    /// Nothing is taken from the cache of the source's client, at the cost of a call for each entry.
    is_uncached: bool,
    names: Vec<(Box<OsStr>, Kind)>,
    children: Vec<OnceLock<Option<Box<Child>>>>,
    looked_at: AtomicUsize,
    claimed: AtomicUsize,
}

pub struct Built {
    pub listing: Listing,
    /// One bit for each entry that has an ACL. `None` if that is every entry with an extended attribute.
    pub acls: Option<Vec<u8>>,
    pub began: u64,
    /// Whether every entry has a version, and the directory kept its own.
    pub is_consistent: bool,
    /// Whether the directory and all its children are old enough for any change to show.
    pub is_settled: bool,
}

fn open_mounted(context: &Context, user: &User, path: &Arc<Path>, mount_points: &MountPoints) -> Result<SourceDir> {
    mount_points.guard(&context.source, path, || context.source.open_dir(user, path))
}

impl Build {
    /// Reads the names.
    pub fn start(
        context: &Context,
        user: &User,
        (path, attrs): (&Arc<Path>, Attrs),
        mount_points: Arc<MountPoints>,
        is_uncached: bool,
    ) -> Result<Self> {
        let (began, is_settled) = (wall_ns(), context.source.is_settled(&attrs, Duration::ZERO));
        let (mut names, has_xattrs) = as_user_or_daemon(user, |user| {
            let (dir, mut names) =
                (open_mounted(context, user, path, &mount_points)?, Vec::<(Box<OsStr>, Kind)>::new());
            dir.list(|name, kind| names.push((name.into(), kind)))?;
            Ok((names, dir.supports_xattrs()))
        })?;
        names.sort_unstable_by(|one, other| one.0.cmp(&other.0));
        names.dedup_by(|one, other| one.0 == other.0);
        let (children, (looked_at, claimed)) = (names.iter().map(|_| OnceLock::new()).collect(), Default::default());
        Ok(Self {
            path: path.clone(),
            attrs,
            mount_points,
            is_settled,
            began,
            has_xattrs,
            is_uncached,
            names,
            children,
            looked_at,
            claimed,
        })
    }

    pub fn names(&self) -> &[(Box<OsStr>, Kind)] {
        &self.names
    }

    pub fn position(&self, name: &OsStr) -> Option<usize> {
        self.names.binary_search_by(|(each, _)| (**each).cmp(name)).ok()
    }

    pub fn known(&self, index: usize) -> Option<&Child> {
        self.children.get(index)?.get()?.as_deref()
    }

    pub fn is_complete(&self) -> bool {
        self.looked_at.load(Relaxed) == self.names.len()
    }

    pub fn footprint(&self) -> usize {
        self.names.len() * 80 + self.looked_at.load(Relaxed) * 144
    }

    /// The entries up to `earned` that nobody has claimed before.
    pub fn claim(&self, earned: usize) -> Range<usize> {
        let end = earned.min(self.names.len());
        self.claimed.fetch_max(end, Relaxed)..end
    }

    fn open(&self, context: &Context, user: &User) -> Result<SourceDir> {
        let dir = as_user_or_daemon(user, |user| open_mounted(context, user, &self.path, &self.mount_points))?;
        if self.is_uncached { dir.uncached() } else { Ok(dir) }
    }

    /// Looks at those of the entries that nobody has looked at. A failure is left for whoever needs the entry.
    pub fn look_at(&self, context: &Context, user: &User, indexes: Range<usize>) {
        let dir = std::cell::LazyCell::new(|| self.open(context, user));
        for index in indexes {
            self.children[index].get_or_init(|| {
                let child = dir.as_ref().ok().and_then(|dir| self.look(context, user, dir, index).ok());
                self.looked_at.fetch_add(1, Relaxed);
                child.map(Box::new)
            });
        }
    }

    fn look(&self, context: &Context, user: &User, dir: &SourceDir, index: usize) -> Result<Child> {
        let name = &self.names[index].0;
        let look = |dir: &SourceDir| {
            let attrs = dir.stat_child(name)?;
            let is_settled = context.source.is_settled(&attrs, Duration::ZERO);
            let target = if attrs.kind() == Kind::Symlink { dir.read_link(name)? } else { OsString::new() };
            // A mount point's own filesystem may have them though the directory's has none.
            let may_have_xattrs = self.has_xattrs || attrs.device != self.attrs.device;
            let xattrs = if may_have_xattrs { dir.xattr_presence(name) } else { Xattrs::None };
            Ok(Child { attrs, target, xattrs, is_settled })
        };
        match look(dir) {
            // The caller may list the directory but not search it. The kernel keeps the attributes from them.
            Err(Errno::ACCESS) if *user != User::default() => look(&self.open(context, &User::default())?),
            looked => looked,
        }
    }

    /// Looks at the rest, and packs them all.
    pub fn finish(&self, context: &Context, user: &User, priority: Priority) -> Result<Built> {
        let (dir, keys, source) = (self.open(context, user)?, &context.config.keys, &context.source);
        let (mut is_settled, mut is_consistent) = (self.is_settled, keys.has_version(&self.attrs));
        let (mut listing, mut acls, mut has_other_xattrs) =
            (Listing::default(), vec![0u8; self.names.len().div_ceil(8)], false);
        let look =
            |index: &usize| self.known(*index).cloned().map_or_else(|| self.look(context, user, &dir, *index), Ok);
        for batch in Vec::from_iter(0..self.names.len()).chunks(BATCH) {
            for (index, child) in batch.iter().zip(context.fetcher.scheduler.map(Lane::Source, priority, batch, look)) {
                let (name, kind) = &self.names[*index];
                is_settled &= child.as_ref().is_ok_and(|child| child.is_settled);
                is_consistent &= child.as_ref().is_ok_and(|child| keys.has_version(&child.attrs));
                let (entry, xattrs) = match &child {
                    Ok(Child { attrs, target, xattrs, .. }) => {
                        let [name, target] = [name, &**target].map(OsStr::as_encoded_bytes);
                        (Entry { name, attrs: *attrs, target, may_have_xattrs: *xattrs != Xattrs::None }, *xattrs)
                    }
                    Err(Errno::NOENT) => continue,
                    // One dead mount point or bad file must not hide its neighbours.
                    Err(_) => (Entry::name_only(name, *kind), Xattrs::Acl),
                };
                acls[listing.len() / 8] |= u8::from(xattrs == Xattrs::Acl) << (listing.len() % 8);
                has_other_xattrs |= xattrs == Xattrs::Other;
                if !listing.push(&entry) {
                    log::error!(
                        "{} has too many entries for an immutable mount",
                        source.path().join(&self.path).display()
                    );
                    return Err(Errno::OVERFLOW);
                }
            }
        }
        is_consistent &= source.version(&dir.stat()?) == source.version(&self.attrs);
        let acls = has_other_xattrs.then_some(acls);
        Ok(Built { listing: listing.shrunk(), acls, began: self.began, is_consistent, is_settled })
    }
}
