//! One directory of a dataset that has had its stat: how far its listing has come, and what checks have found in it.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard, RwLock};
use rustc_hash::FxHashMap;

use super::batches::Batches;
use super::child::{Child, Known};
use super::freshness::CheckTime;
use super::names::Names;
use crate::cache::Key;
use crate::cache::listing::{Entry, Listing};
use crate::fetch::listings::{Found, StoredListing};
use crate::fs::{Context, Result};
use crate::source::{Attrs, Errno, Kind, Source, Version};

/// Rough bytes of memory, for a directory and for each name that was checked on its own.
const DIRECTORY_BYTES: usize = 768;
const CHECKED_NAME_BYTES: usize = 256;
/// A job can ask for any number of names that are not there.
const MAX_NAMES_FOR_ABSENCES: usize = 65_536;

pub struct Directory {
    pub path: Arc<Path>,
    /// From its first stat, whose version its names belong to.
    pub attrs: Attrs,
    /// Whether others may search every directory above it.
    pub is_reachable: bool,
    /// What is stored, and what the source's client remembers, is known or feared to be wrong.
    pub is_suspect: bool,
    /// At its first stat.
    pub is_mount_point: bool,
    pub batches: Batches,
    /// Its mount has an automounter, whose unmounted keys are in no listing.
    hides_names: bool,
    latest: Mutex<Latest>,
    loaded: OnceLock<Loaded>,
    /// What checks have found that the listing does not say. `None` is an absence.
    checked: RwLock<FxHashMap<Box<OsStr>, Option<Child>>>,
    /// Locked while the tiers are asked, so that they are asked once.
    stored: Mutex<Stored>,
    /// From when they are read until the listing is built.
    names: Mutex<Option<Arc<Names>>>,
    /// Held while the names are read, and while the whole listing is loaded. Lookups take neither.
    reading_names: Mutex<()>,
    loading: Mutex<()>,
    supports_xattrs: OnceLock<bool>,
    has_happened: [AtomicBool; 7],
}

/// What decides on a new [`Directory`].
pub struct FirstStat {
    pub attrs: Attrs,
    pub checked: CheckTime,
    pub is_reachable: bool,
    pub is_suspect: bool,
}

struct Latest {
    attrs: Attrs,
    checked: CheckTime,
    /// The kernel asks for the root's on every path walk of another user.
    access_acl: Option<Result<Vec<u8>>>,
}

#[derive(Default)]
pub enum Stored {
    #[default]
    Unasked,
    Found(Arc<Found>),
    Missing,
}

/// What happens at most once to a directory.
#[derive(Clone, Copy)]
pub enum Event {
    Entered,
    Listed,
    NamesQueued,
    LoadQueued,
    /// A check has found a file that differs from the listing.
    Outdated,
    Withdrawn,
    /// It has more entries than a listing can hold.
    Refused,
}

pub struct Loaded {
    pub listing: Listing,
    /// One bit for each entry that has an ACL. Without it, any extended attribute may be one.
    pub acls: Option<Vec<u8>>,
    /// The [`CheckTime`] of each entry. Empty if none will be checked.
    pub checked: Box<[AtomicU64]>,
    /// Wall-clock nanoseconds.
    pub built: u64,
    /// Otherwise `built` is by another machine's clock, and device numbers are that machine's.
    pub is_built_here: bool,
    /// Whether any change of an entry since would show in its version.
    pub is_settled: bool,
}

/// Filers and ZFS answer these, but do not list them.
fn is_never_listed(name: &OsStr) -> bool {
    matches!(name.as_bytes(), b".snapshot" | b".snapshots" | b".snap" | b".zfs" | b".ckpt" | b"~snapshot" | b".lustre")
}

impl Directory {
    pub fn new(source: &Source, path: Arc<Path>, stat: FirstStat) -> Self {
        let FirstStat { attrs, checked, is_reachable, is_suspect } = stat;
        Self {
            is_mount_point: path.parent().is_none() || source.is_mount_point(&path),
            path,
            attrs,
            is_reachable,
            is_suspect,
            batches: Batches::default(),
            hides_names: source.filesystem(&attrs).is_autofs,
            latest: Mutex::new(Latest { attrs, checked, access_acl: None }),
            loaded: OnceLock::new(),
            checked: RwLock::default(),
            stored: Mutex::default(),
            names: Mutex::default(),
            reading_names: Mutex::default(),
            loading: Mutex::default(),
            supports_xattrs: OnceLock::new(),
            has_happened: Default::default(),
        }
    }

    /// Whether an automounter may put a filesystem here as soon as it is entered.
    pub fn awaits_automount(&self) -> bool {
        self.hides_names && !self.is_mount_point
    }

    /// Whether others may get at what is in it.
    pub fn is_searchable(&self) -> bool {
        self.is_reachable && self.latest().0.others_may_search()
    }

    /// Whether others may list it.
    pub fn is_public(&self) -> bool {
        self.is_reachable && self.latest().0.others_may_read()
    }

    pub fn listing_key(&self, context: &Context) -> Key {
        let source = &context.source;
        // Many bucket mounts date a directory by when they first saw it, which no other mount would agree with.
        let is_dated = source.filesystem(&self.attrs).has_directory_times;
        let version = if is_dated { source.version(&self.attrs) } else { Version::default() };
        context.config.keys.of_listing(source, &self.path, &self.attrs, &version)
    }

    pub fn in_tiers<'a>(&'a self, context: &'a Context) -> StoredListing<'a> {
        StoredListing {
            fetcher: &context.fetcher,
            namespace: &context.config.keys.namespace,
            key: self.listing_key(context),
            path: &self.path,
            is_public: self.is_public(),
        }
    }

    /// Its own attributes, from its latest stat.
    pub fn latest(&self) -> (Attrs, CheckTime) {
        let latest = self.latest.lock();
        (latest.attrs, latest.checked)
    }

    pub fn note_stat(&self, attrs: Attrs, checked: CheckTime) {
        let mut latest = self.latest.lock();
        if checked > latest.checked {
            *latest = Latest { attrs, checked, access_acl: None };
        }
    }

    pub fn access_acl(&self) -> Option<Result<Vec<u8>>> {
        self.latest.lock().access_acl.clone()
    }

    pub fn set_access_acl(&self, acl: Result<Vec<u8>>) {
        self.latest.lock().access_acl = Some(acl);
    }

    pub fn supports_xattrs(&self, ask: impl FnOnce() -> bool) -> bool {
        *self.supports_xattrs.get_or_init(ask)
    }

    pub fn has_happened(&self, event: Event) -> bool {
        self.has_happened[event as usize].load(Relaxed)
    }

    /// True the first time.
    pub fn note(&self, event: Event) -> bool {
        !self.has_happened(event) && !self.has_happened[event as usize].swap(true, Relaxed)
    }

    pub fn loaded(&self) -> Option<&Loaded> {
        self.loaded.get()
    }

    /// The first listing stays.
    pub fn set_loaded(&self, source: &Source, loaded: Loaded) -> &Loaded {
        let loaded = self.loaded.get_or_init(|| loaded);
        *self.names.lock() = None;
        let mut checked = self.checked.write();
        checked.retain(|name, found| !self.confirm_listed(source, name, found.as_ref()));
        checked.shrink_to_fit();
        loaded
    }

    pub fn built_here(&self) -> Option<u64> {
        self.loaded().filter(|loaded| loaded.is_built_here).map(|loaded| loaded.built)
    }

    pub fn stored(&self) -> MutexGuard<'_, Stored> {
        self.stored.lock()
    }

    /// Whether the tiers have a listing that is still to be read.
    pub fn is_stored(&self) -> bool {
        matches!(*self.stored(), Stored::Found(_))
    }

    /// Whether the tiers have been asked, in vain. Never waits for their answer.
    pub fn is_missing(&self) -> bool {
        self.stored.try_lock_for(Duration::from_micros(200)).is_some_and(|stored| matches!(*stored, Stored::Missing))
    }

    pub fn lock_loading(&self) -> MutexGuard<'_, ()> {
        self.loading.lock()
    }

    /// The names that were read from the source, until there is a listing.
    pub fn names(&self) -> Option<Arc<Names>> {
        self.names.lock().clone()
    }

    pub fn names_or_read(&self, read: impl FnOnce() -> Result<Names>) -> Result<Arc<Names>> {
        let _reading = self.reading_names.lock();
        if self.has_happened(Event::Refused) {
            return Err(Errno::OVERFLOW);
        }
        if let Some(names) = self.names() {
            return Ok(names);
        }
        let names = Arc::new(read()?);
        let mut kept = self.names.lock();
        if self.loaded().is_none() {
            *kept = Some(names.clone());
        }
        Ok(names)
    }

    /// Gives up on a listing for good. Its files can still be looked up.
    pub fn refuse(&self) {
        self.note(Event::Refused);
        *self.names.lock() = None;
    }

    /// How many entries it has, if that is known.
    pub fn count(&self) -> Option<usize> {
        let listed = || self.loaded().map(|loaded| loaded.listing.len());
        self.names().map(|names| names.len()).or_else(listed)
    }

    /// Where the name is among the sorted entries.
    pub fn position(&self, name: &OsStr) -> Option<usize> {
        match self.names() {
            Some(names) => names.position(name),
            None => self.loaded()?.listing.position(name),
        }
    }

    pub fn names_at(&self, positions: Range<usize>) -> Vec<Box<OsStr>> {
        match self.names() {
            Some(names) => positions.map_while(|position| Some(names.get(position)?.0.into())).collect(),
            None => self.entries_from(positions.start).take(positions.len()).map(|entry| entry.name().into()).collect(),
        }
    }

    pub fn footprint(&self) -> usize {
        let listed = self.loaded().map_or(0, |loaded| loaded.listing.bytes().len() + size_of_val(&*loaded.checked));
        let names = self.names().map_or(0, |names| names.footprint());
        DIRECTORY_BYTES + listed + names + self.checked.read().len() * CHECKED_NAME_BYTES
    }

    pub fn child(&self, name: &OsStr) -> Known {
        if let Some(found) = self.checked.read().get(name) {
            return found.clone().map_or(Known::Absent, Known::Present);
        }
        let is_named = match (self.names(), self.loaded()) {
            (_, Some(loaded)) => match loaded.listing.position(name) {
                Some(position) => return self.listed_at(position).map_or(Known::Nothing, Known::Present),
                None => false,
            },
            (Some(names), None) => names.position(name).is_some(),
            (None, None) => return Known::Nothing,
        };
        if is_named || self.hides_names || is_never_listed(name) { Known::Nothing } else { Known::Absent }
    }

    /// Records what a check found under a name. `None` is an absence.
    pub fn note_checked(&self, source: &Source, name: &OsStr, found: Option<&Child>) {
        let mut checked = self.checked.write();
        if self.confirm_listed(source, name, found) {
            checked.remove(name);
        } else if found.is_some() || checked.len() < MAX_NAMES_FOR_ABSENCES || self.position(name).is_some() {
            checked.insert(name.into(), found.cloned());
        }
    }

    /// True if the listing says what the check found, or something newer.
    fn confirm_listed(&self, source: &Source, name: &OsStr, found: Option<&Child>) -> bool {
        let Some(loaded) = self.loaded() else { return false };
        let Some(position) = loaded.listing.position(name) else { return found.is_none() };
        let Some(listed) = self.listed_at(position) else { return false };
        match found {
            Some(found) if listed.checked >= found.checked => return true,
            Some(found) if listed.is_confirmed_by(source, &found.attrs) => {
                if let Some(checked) = loaded.checked.get(position) {
                    checked.fetch_max(found.checked.0, Relaxed);
                }
                return true;
            }
            // A directory changes without its parent all the time.
            Some(found) if found.attrs.is_dir() => {}
            _ => _ = self.note(Event::Outdated),
        }
        false
    }

    /// The entries of a loaded listing, as it describes them.
    pub fn entries_from(&self, first: usize) -> impl Iterator<Item = Entry<'_>> {
        self.loaded().into_iter().flat_map(move |loaded| loaded.listing.entries_from(first))
    }

    /// The same, as checks have corrected them. One that could not be looked at, or is gone, has no child.
    pub fn children_from(&self, first: usize) -> impl Iterator<Item = (&OsStr, Kind, Option<Child>)> {
        self.entries_from(first).zip(first..).map(|(entry, position)| {
            let checked = self.checked.read().get(entry.name()).cloned();
            (entry.name(), entry.attrs.kind(), checked.unwrap_or_else(|| self.listed(&entry, position)))
        })
    }

    fn listed_at(&self, position: usize) -> Option<Child> {
        self.listed(&self.entries_from(position).next()?, position)
    }

    fn listed(&self, entry: &Entry, position: usize) -> Option<Child> {
        let loaded = self.loaded().filter(|_| !entry.is_name_only())?;
        let acl_bits = loaded.acls.as_ref().and_then(|bits| bits.get(position / 8));
        let has_acl = acl_bits.is_none_or(|byte| byte >> (position % 8) & 1 == 1);
        let checked = loaded.checked.get(position).map_or(CheckTime::NEVER, |time| CheckTime(time.load(Relaxed)));
        let mut child = Child::from_entry(entry, has_acl, loaded.is_settled, checked);
        let is_mounted_file = self.attrs.device == 0 && entry.attrs.device != 0;
        if !loaded.is_built_here && !entry.attrs.is_dir() && !is_mounted_file {
            child.attrs.device = self.attrs.device;
        }
        Some(child)
    }
}
