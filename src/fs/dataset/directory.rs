//! One directory of a dataset that has had its stat, and how far its listing has come.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

use super::build::{Build, Child};
use crate::cache::listing::{Entry, Listing};
use crate::fetch::listings::Found;
use crate::fs::Result;
use crate::source::{Attrs, Xattrs};

const OVERHEAD: usize = 512;

pub struct Directory {
    pub path: Arc<Path>,
    pub attrs: Attrs,
    /// Whether the mode bits let others search every directory above it.
    pub is_reachable: bool,
    /// What is stored, and what the source's client remembers, is known or feared to be wrong.
    pub is_suspect: bool,
    loaded: OnceLock<Loaded>,
    /// Locked while the tiers are asked, so that they are asked once.
    stored: Mutex<Stored>,
    build: Mutex<Option<Arc<Build>>>,
    /// Held while the names are read, and while the whole listing is loaded. Lookups take neither.
    reading_names: Mutex<()>,
    loading: Mutex<()>,
    stats_earned: AtomicUsize,
    is_queued: [AtomicBool; 2],
    is_entered: AtomicBool,
    /// The kernel asks for the root's on every path walk of another user.
    access_acl: OnceLock<Result<Vec<u8>>>,
}

#[derive(Default)]
pub enum Stored {
    #[default]
    Unasked,
    Found(Arc<Found>),
    Missing,
}

/// Background work that is done at most once for a directory.
#[derive(Clone, Copy)]
pub enum Chore {
    ReadNames,
    Load,
}

pub struct Loaded {
    pub listing: Listing,
    /// One bit for each entry that has an ACL. Without it, any extended attribute may be one.
    pub acls: Option<Vec<u8>>,
    /// Wall-clock nanoseconds.
    pub built: u64,
    /// Otherwise `built` is by another machine's clock, and device numbers are that machine's.
    pub is_built_here: bool,
    /// Whether any change of an entry since would show in its version.
    pub is_settled: bool,
}

/// What is known of a name without asking the source.
pub enum Known {
    Present(Child),
    Absent,
    Nothing,
}

impl Directory {
    pub fn new(path: Arc<Path>, attrs: Attrs, is_reachable: bool, is_suspect: bool) -> Self {
        let (loaded, stored, build, reading_names, loading, stats_earned, is_queued, is_entered, access_acl) =
            Default::default();
        Self {
            path,
            attrs,
            is_reachable,
            is_suspect,
            loaded,
            stored,
            build,
            reading_names,
            loading,
            stats_earned,
            is_queued,
            is_entered,
            access_acl,
        }
    }

    /// Whether the mode bits let others get at what is in it.
    pub fn is_searchable(&self) -> bool {
        self.is_reachable && self.attrs.others_may_search()
    }

    pub fn loaded(&self) -> Option<&Loaded> {
        self.loaded.get()
    }

    /// The first listing stays.
    pub fn set_loaded(&self, loaded: Loaded) -> &Loaded {
        let loaded = self.loaded.get_or_init(|| loaded);
        *self.build.lock() = None;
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
        self.stored
            .try_lock_for(std::time::Duration::from_micros(200))
            .is_some_and(|stored| matches!(*stored, Stored::Missing))
    }

    pub fn lock_loading(&self) -> MutexGuard<'_, ()> {
        self.loading.lock()
    }

    pub fn build(&self) -> Option<Arc<Build>> {
        self.build.lock().clone()
    }

    pub fn build_or_start(&self, start: impl FnOnce() -> Result<Build>) -> Result<Arc<Build>> {
        let _reading = self.reading_names.lock();
        if let Some(build) = self.build() {
            return Ok(build);
        }
        let build = Arc::new(start()?);
        let mut kept = self.build.lock();
        *kept = self.loaded().is_none().then(|| build.clone());
        Ok(build)
    }

    /// Returns how many have been earned in all.
    pub fn earn_stats(&self, stats: usize) -> usize {
        self.stats_earned.fetch_add(stats, Relaxed) + stats
    }

    /// True for the first who asks.
    pub fn take_chore(&self, chore: Chore) -> bool {
        !self.is_queued[chore as usize].swap(true, Relaxed)
    }

    /// True for the first who asks.
    pub fn enter(&self) -> bool {
        !self.is_entered.load(Relaxed) && !self.is_entered.swap(true, Relaxed)
    }

    pub fn is_entered(&self) -> bool {
        self.is_entered.load(Relaxed)
    }

    pub fn access_acl(&self) -> Option<Result<Vec<u8>>> {
        self.access_acl.get().cloned()
    }

    pub fn set_access_acl(&self, acl: Result<Vec<u8>>) {
        self.access_acl.get_or_init(|| acl);
    }

    pub fn footprint(&self) -> usize {
        OVERHEAD
            + self.loaded().map_or(0, |loaded| loaded.listing.bytes().len())
            + self.build().map_or(0, |build| build.footprint())
    }

    pub fn child(&self, name: &OsStr) -> Known {
        // Filers and ZFS answer these, but do not list them.
        let absent = if matches!(
            name.as_bytes(),
            b".snapshot" | b".snapshots" | b".snap" | b".zfs" | b".ckpt" | b"~snapshot" | b".lustre"
        ) {
            Known::Nothing
        } else {
            Known::Absent
        };
        let found = match (self.loaded(), self.loaded().is_none().then(|| self.build()).flatten()) {
            (Some(loaded), _) => loaded.listing.position(name).map(|index| self.children_from(index).next()?.1),
            (None, Some(build)) => build.position(name).map(|index| build.known(index).cloned()),
            (None, None) => Some(None),
        };
        found.map_or(absent, |child| child.map_or(Known::Nothing, Known::Present))
    }

    /// The entries of a loaded listing. One that could not be looked at has no child.
    pub fn children_from(&self, first: usize) -> impl Iterator<Item = (Entry<'_>, Option<Child>)> {
        self.loaded().into_iter().flat_map(move |loaded| {
            let with_child = move |(entry, index): (Entry<'_>, usize)| {
                (!entry.is_name_only()).then(|| self.child_of(loaded, &entry, index))
            };
            loaded.listing.entries_from(first).zip(first..).map(move |listed| (listed.0, with_child(listed)))
        })
    }

    fn child_of(&self, loaded: &Loaded, entry: &Entry, index: usize) -> Child {
        let has_acl = || {
            loaded.acls.as_ref().and_then(|bits| bits.get(index / 8)).is_none_or(|byte| byte >> (index % 8) & 1 == 1)
        };
        let xattrs = match entry.may_have_xattrs {
            false => Xattrs::None,
            true if has_acl() => Xattrs::Acl,
            true => Xattrs::Other,
        };
        let is_foreign =
            !loaded.is_built_here && !entry.attrs.is_dir() && (self.attrs.device != 0 || entry.attrs.device == 0);
        let attrs = Attrs { device: if is_foreign { self.attrs.device } else { entry.attrs.device }, ..entry.attrs };
        Child { attrs, target: OsStr::from_bytes(entry.target).to_owned(), xattrs, is_settled: loaded.is_settled }
    }
}
