//! The directories of an immutable mount, by path. Each is checked by one stat of the source; its
//! listing then comes from the remote or the disk, or is built and stored there.

mod build;
mod store;

use std::ffi::OsStr;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::{Mutex, MutexGuard};

use build::{Built, build};

use super::{Config, Keys, Result};
use crate::cache::Stores;
use crate::cache::http::Failure;
use crate::cache::listing::Listing;
use crate::clock::wall_ns;
use crate::source::{Attrs, Errno, SETTLE_TIME, Source, User};
use crate::workers::Pool;
use store::{Found, StoredListing};

/// How much is kept of directories that the kernel has forgotten.
const IDLE_BYTES: usize = 32 << 20;
const MAX_GUESSES_QUEUED: usize = 64;
const DIRECTORY_OVERHEAD: usize = 512;
/// How long an unmount waits for builds, whose result nobody has asked for.
const BUILD_GRACE: Duration = Duration::from_secs(3);

pub struct Listings {
    source: Arc<Source>,
    stores: Stores,
    keys: Keys,
    max_age: Duration,
    slots: Mutex<LruCache<Arc<Path>, Arc<Slot>>>,
    /// By hash of the path. Held while a listing is stored, so that an older one cannot land last.
    storing: [Mutex<()>; 128],
    builders: Pool,
    writers: Pool,
}

#[derive(Default)]
struct Slot {
    directory: OnceLock<Arc<Directory>>,
    checking: Mutex<()>,
}

pub struct Directory {
    path: Arc<Path>,
    pub attrs: Attrs,
    /// Whether the mode bits let others search every directory above it.
    is_reachable: bool,
    loaded: OnceLock<Loaded>,
    /// The stored head, from when it is asked for until the listing is loaded.
    head: Mutex<Option<Option<Arc<Found>>>>,
    /// The stored listing is known to be wrong, and is being rebuilt.
    is_distrusted: bool,
    loading: Mutex<()>,
    is_load_queued: AtomicBool,
}

struct Loaded {
    listing: Arc<Listing>,
    /// Wall-clock nanoseconds.
    built: u64,
    /// Otherwise `built` is by another machine's clock.
    is_built_here: bool,
    may_be_stored: bool,
}

impl Directory {
    fn built_here(&self) -> Option<u64> {
        self.loaded.get().filter(|loaded| loaded.is_built_here).map(|loaded| loaded.built)
    }

    /// Whether its listing is loaded, and any change of an entry since would show in its version.
    pub fn is_settled(&self) -> bool {
        self.loaded.get().is_some_and(|loaded| loaded.may_be_stored)
    }

    /// Whether the mode bits let others get at what is in it.
    pub fn is_searchable(&self) -> bool {
        self.is_reachable && self.attrs.others_may_search()
    }
}

impl Listings {
    pub fn new(config: &Config, source: Arc<Source>, stores: Stores) -> Arc<Self> {
        let (builders, writers) = (Pool::new("listing", 16), Pool::new("listing put", 8));
        let (keys, max_age, slots) = (config.keys.clone(), config.listing_max_age, Mutex::new(LruCache::unbounded()));
        Arc::new(Self {
            source,
            stores,
            keys,
            max_age,
            slots,
            storing: [const { Mutex::new(()) }; _],
            builders,
            writers,
        })
    }

    pub fn known(&self, path: &Path) -> Option<Arc<Directory>> {
        self.slots.lock().get(path)?.directory.get().cloned()
    }

    /// The directory's attributes, if it has had its stat.
    pub fn checked(&self, path: &Path) -> Option<Attrs> {
        self.known(path).map(|directory| directory.attrs)
    }

    pub fn loaded(&self, path: &Path) -> Option<Arc<Listing>> {
        Some(self.known(path)?.loaded.get()?.listing.clone())
    }

    /// Stats the directory, unless that has been done.
    pub fn directory(&self, user: &User, path: &Path) -> Result<Arc<Directory>> {
        if let Some(directory) = self.known(path) {
            return Ok(directory);
        }
        let (is_reachable, path) = (self.is_reachable(user, path)?, Arc::<Path>::from(path));
        let slot = self.slots.lock().get_or_insert(path.clone(), Arc::default).clone();
        let _checking = slot.checking.lock();
        if let Some(directory) = slot.directory.get() {
            return Ok(directory.clone());
        }
        let attrs = Some(self.source.stat_like_open(user, &path)?).filter(Attrs::is_dir).ok_or(Errno::NOTDIR)?;
        Ok(slot.directory.get_or_init(|| Arc::new(unloaded(path, attrs, is_reachable))).clone())
    }

    fn is_reachable(&self, user: &User, path: &Path) -> Result<bool> {
        path.parent().map_or(Ok(true), |parent| Ok(self.directory(user, parent)?.is_searchable()))
    }

    /// Loads a listing that is stored and short. Any other loads in the background, so that one
    /// lookup need not wait for a million stats.
    pub fn load_if_quick(self: &Arc<Self>, user: &User, path: &Path) -> Result<()> {
        let directory = self.directory(user, path)?;
        if directory.loaded.get().is_some() {
            return Ok(());
        }
        let is_loaded = self.head(&directory).is_some_and(|head| !head.spans_blocks()) && self.read_stored(&directory);
        if !is_loaded && directory.loaded.get().is_none() && !directory.is_load_queued.swap(true, Relaxed) {
            let (listings, user) = (self.clone(), user.clone());
            // Whoever needs the whole listing tries again, and gets the error.
            self.builders.run(move || drop(listings.load_directory(&user, &directory)));
        }
        Ok(())
    }

    /// For a directory that is likely to be listed next.
    pub fn load_soon(self: &Arc<Self>, user: &User, path: PathBuf) {
        if self.loaded(&path).is_none() && self.builders.backlog() < MAX_GUESSES_QUEUED {
            let (listings, user) = (self.clone(), user.clone());
            self.builders.run(move || drop(listings.load(&user, &path)));
        }
    }

    pub fn load(self: &Arc<Self>, user: &User, path: &Path) -> Result<Arc<Listing>> {
        self.load_directory(user, &self.directory(user, path)?)
    }

    fn load_directory(self: &Arc<Self>, user: &User, directory: &Arc<Directory>) -> Result<Arc<Listing>> {
        let _loading = directory.loading.lock();
        // A lookup may load it meanwhile, since that takes no turn.
        if directory.loaded.get().is_none() && !self.read_stored(directory) && directory.loaded.get().is_none() {
            let built = build(&self.source, &self.keys, user, &directory.path, false)?;
            let is_as_checked = self.source.version(&built.attrs) == self.source.version(&directory.attrs);
            let may_be_stored = is_as_checked && built.is_consistent && built.is_settled;
            directory.loaded.get_or_init(|| loaded(built, may_be_stored));
            if may_be_stored {
                self.write_soon(directory.clone());
            }
        }
        directory.loaded.get().map(|loaded| loaded.listing.clone()).ok_or(Errno::IO)
    }

    fn head(&self, directory: &Directory) -> Option<Arc<Found>> {
        let may_exist = !directory.is_distrusted && self.keys.has_version(&directory.attrs);
        let find = || may_exist.then(|| self.stored(directory).find(self.max_age)).flatten().map(Arc::new);
        directory.head.lock().get_or_insert_with(find).clone()
    }

    fn read_stored(&self, directory: &Directory) -> bool {
        let Some(head) = self.head(directory) else { return false };
        let listing = self.stored(directory).read(&head);
        let keep = |listing| {
            directory.loaded.get_or_init(|| Loaded {
                listing: Arc::new(listing),
                built: head.built(),
                is_built_here: false,
                may_be_stored: true,
            })
        };
        let is_loaded = listing.map(keep).is_some();
        // A short listing's head holds a second copy of it.
        *directory.head.lock() = Some(None);
        is_loaded
    }

    fn stored<'a>(&'a self, directory: &'a Directory) -> StoredListing<'a> {
        let key = self.keys.namespace.listing(&directory.path, &self.source.version(&directory.attrs));
        let is_public = directory.is_reachable && directory.attrs.others_may_read();
        StoredListing { stores: &self.stores, key, path: &directory.path, is_public }
    }

    /// Stores the listing. If it may not be stored, withdraws the one that it supersedes.
    fn write(&self, directory: &Directory) -> std::result::Result<(), Failure> {
        let _storing = self.lock_for_storing(&directory.path);
        let successor = self.known(&directory.path).filter(|known| known.built_here() > directory.built_here());
        let directory = successor.as_deref().unwrap_or(directory);
        let storable = directory.loaded.get().filter(|loaded| loaded.may_be_stored);
        self.stored(directory)
            .write(storable.map(|loaded| &*loaded.listing), storable.map_or_else(wall_ns, |loaded| loaded.built))
    }

    fn lock_for_storing(&self, path: &Path) -> MutexGuard<'_, ()> {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(path);
        self.storing[hash as usize % self.storing.len()].lock()
    }

    fn write_soon(self: &Arc<Self>, directory: Arc<Directory>) {
        let listings = self.clone();
        // The HTTP tier counts and logs its own failures.
        self.writers.run(move || drop(listings.write(&directory)));
    }

    /// Builds the listing anew, and replaces it everywhere. The second result is that of the PUT.
    pub fn rebuild(&self, user: &User, path: &Path) -> Result<(Arc<Listing>, std::result::Result<(), Failure>)> {
        let (is_reachable, path) = (self.is_reachable(user, path)?, Arc::<Path>::from(path));
        let built = build(&self.source, &self.keys, user, &path, true)?;
        // Seeing the same versions twice, far enough apart, settles them whatever the source's clock says.
        let earlier = self
            .known(&path)
            .filter(|earlier| self.source.version(&earlier.attrs) == self.source.version(&built.attrs));
        let is_confirmed = earlier.as_ref().and_then(|earlier| earlier.loaded.get()).is_some_and(|earlier| {
            let versions = |listing| Listing::entries_from(listing, 0).map(|entry| self.source.version(&entry.attrs));
            Duration::from_nanos(built.began.saturating_sub(earlier.built)) > SETTLE_TIME
                && versions(&earlier.listing).eq(versions(&built.listing))
        });
        let may_be_stored = built.is_consistent && (built.is_settled || is_confirmed);
        let directory = Arc::new(unloaded(path, built.attrs, is_reachable));
        let listing = directory.loaded.get_or_init(|| loaded(built, may_be_stored)).listing.clone();
        self.install(&directory);
        Ok((listing, self.write(&directory)))
    }

    fn install(&self, directory: &Arc<Directory>) {
        let mut slots = self.slots.lock();
        let known = slots.peek(&directory.path).and_then(|slot| slot.directory.get()?.built_here());
        // Of two builds that overlap, the one that began later has seen more.
        if directory.built_here().is_none_or(|built| known < Some(built)) {
            let slot = Slot { directory: directory.clone().into(), checking: Mutex::new(()) };
            slots.put(directory.path.clone(), Arc::new(slot));
        }
    }

    /// Replaces a listing that says `wrong` of a name. Until that is done, lookups go to the source.
    pub fn correct(self: &Arc<Self>, user: &User, path: &Path, name: &OsStr, wrong: &Attrs) {
        let known = self.known(path);
        let is_corrected = known.as_ref().is_some_and(|known| match known.loaded.get() {
            Some(loaded) => loaded
                .listing
                .find(name)
                .is_none_or(|entry| self.source.version(&entry.attrs) != self.source.version(wrong)),
            None => known.is_distrusted,
        });
        let Some(known) = known.or_else(|| self.directory(user, path).ok()).filter(|_| !is_corrected) else { return };
        let distrusting = unloaded(known.path.clone(), known.attrs, known.is_reachable);
        self.install(&Arc::new(Directory { is_distrusted: true, is_load_queued: true.into(), ..distrusting }));
        let (listings, user) = (self.clone(), user.clone());
        self.builders.run(move || drop(listings.rebuild(&user, &known.path)));
    }

    /// For prefetch: returns once the listing is in every tier. Waits for young files to settle.
    pub fn publish(self: &Arc<Self>, user: &User, path: &Path) -> Result<std::result::Result<(), Failure>> {
        let directory = self.directory(user, path)?;
        self.load_directory(user, &directory)?;
        let Some(loaded) = directory.loaded.get().filter(|_| self.keys.has_version(&directory.attrs)) else {
            return Ok(Ok(()));
        };
        let age = Duration::from_nanos(wall_ns().saturating_sub(loaded.built));
        if !loaded.may_be_stored {
            std::thread::sleep((SETTLE_TIME + Duration::from_millis(50)).saturating_sub(age));
        } else if age < self.max_age {
            let _storing = self.lock_for_storing(path);
            match self.stored(&directory).offer(&loaded.listing, loaded.built) {
                Ok(false) => {}
                offered => return Ok(offered.map(drop)),
            }
        }
        Ok(self.rebuild(user, path)?.1)
    }

    /// Forgets the directories at and below `top`, so that each is checked again when next used.
    pub fn forget_below(&self, top: &Path) {
        let mut slots = self.slots.lock();
        let below: Vec<_> = slots.iter().map(|(path, _)| path).filter(|path| path.starts_with(top)).cloned().collect();
        below.iter().for_each(|path| drop(slots.pop(path)));
    }

    /// Drops the oldest of the directories that are not `in_use`, down to a fixed size.
    pub fn trim(&self, in_use: impl Fn(&Path) -> bool) {
        let size_of = |slot: &Slot| {
            let loaded = slot.directory.get().and_then(|directory| directory.loaded.get());
            DIRECTORY_OVERHEAD + loaded.map_or(0, |loaded| loaded.listing.bytes().len())
        };
        let newest_first: Vec<_> = self.slots.lock().iter().map(|(path, slot)| (path.clone(), size_of(slot))).collect();
        if newest_first.iter().map(|(_, size)| size).sum::<usize>() <= IDLE_BYTES {
            return;
        }
        let mut idle_bytes = 0;
        for (path, size) in newest_first.iter().filter(|(path, _)| !in_use(path)) {
            idle_bytes += size;
            if idle_bytes > IDLE_BYTES {
                self.slots.lock().pop(path);
            }
        }
    }

    pub fn drain(&self, deadline: Instant) -> bool {
        self.builders.drain(deadline.min(Instant::now() + BUILD_GRACE));
        self.writers.drain(deadline)
    }
}

fn unloaded(path: Arc<Path>, attrs: Attrs, is_reachable: bool) -> Directory {
    let (loaded, head, loading, is_load_queued) = Default::default();
    Directory { path, attrs, is_reachable, loaded, head, is_distrusted: false, loading, is_load_queued }
}

fn loaded(built: Built, may_be_stored: bool) -> Loaded {
    Loaded { listing: Arc::new(built.listing), built: built.began, is_built_here: true, may_be_stored }
}
