//! The directories of a dataset, by path. Each is checked by one stat of the source; its listing then comes from
//! the remote or the disk, or is built and stored there.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::as_user_or_daemon;
use super::background::Background;
use super::build::{Build, Built, Child};
use super::directory::{Chore, Directory, Known, Loaded, Stored};
use super::mount_points::MountPoints;
use super::trust::Trust;
use crate::cache::store::{Lease, PutError};
use crate::clock::{monotonic_ns, wall_ns};
use crate::fetch::listings::StoredListing;
use crate::fetch::scheduler::{Lane, Priority};
use crate::fs::{Context, Result};
use crate::sharded::Sharded;
use crate::source::{Attrs, Errno, SETTLE_TIME, User, Version, Xattrs};

/// How much is kept of directories that the kernel has forgotten.
const IDLE_BYTES: usize = 32 << 20;
const STATS_PER_LOOKUP: usize = 8;
/// Reading the names of a huge directory is earned too, at this much of its size for each stat.
const NAME_BYTES_PER_STAT: u64 = 4096;
/// How long an unmount waits for builds, whose result nobody has asked for.
const BUILD_GRACE: Duration = Duration::from_secs(3);

pub type Stores = std::result::Result<(), PutError>;

/// Each with when it was last used.
type Slots = FxHashMap<Arc<Path>, (Arc<Slot>, u64)>;

pub struct Listings {
    pub context: Context,
    pub builds: Background,
    writes: Background,
    trust: Trust,
    mount_points: Arc<MountPoints>,
    slots: Sharded<Slots>,
    /// Held while a listing is stored, so that an older one cannot land last.
    storing: Sharded<()>,
}

#[derive(Default)]
struct Slot {
    directory: OnceLock<Arc<Directory>>,
    checking: Mutex<()>,
    is_suspect: bool,
}

impl Listings {
    pub fn new(context: Context) -> Arc<Self> {
        let background = |lane| Background::new(&context.fetcher.scheduler, lane);
        let (builds, writes, (trust, mount_points, slots, storing)) =
            (background(Lane::Source), background(Lane::Wait), Default::default());
        Arc::new(Self { context, builds, writes, trust, mount_points, slots, storing })
    }

    /// The directory, if it has had its stat.
    pub fn known(&self, path: &Path) -> Option<Arc<Directory>> {
        let mut slots = self.slots.lock(path);
        let (slot, last_used) = slots.get_mut(path)?;
        *last_used = monotonic_ns();
        slot.directory.get().cloned()
    }

    /// Stats the directory, unless that has been done.
    pub fn directory(&self, user: &User, path: &Path) -> Result<Arc<Directory>> {
        if let Some(directory) = self.known(path) {
            return Ok(directory);
        }
        let (is_reachable, path) = (self.is_reachable(user, path)?, Arc::<Path>::from(path));
        let slot =
            self.slots.lock(&*path).entry(path.clone()).or_insert_with(|| (Arc::default(), monotonic_ns())).0.clone();
        let _checking = slot.checking.lock();
        if let Some(directory) = slot.directory.get() {
            return Ok(directory.clone());
        }
        let attrs = self.stat(user, &path, slot.is_suspect)?;
        Ok(slot.directory.get_or_init(|| Arc::new(Directory::new(path, attrs, is_reachable, slot.is_suspect))).clone())
    }

    fn stat(&self, user: &User, path: &Arc<Path>, is_uncached: bool) -> Result<Attrs> {
        let source = &self.context.source;
        let stat = |user: &User| match is_uncached {
            true => source.open_file(user, path, rustix::fs::OFlags::PATH)?.stat_uncached(),
            false => source.stat_like_open(user, path),
        };
        let stat = || {
            if self.mount_points.is_away(source, path) {
                // A stat would wake no automounter.
                as_user_or_daemon(user, |user| source.open_dir(user, path))?;
            }
            as_user_or_daemon(user, stat)
        };
        let attrs = Some(self.while_mounted(path, stat)?).filter(Attrs::is_dir).ok_or(Errno::NOTDIR)?;
        self.mount_points.note(source, path);
        Ok(attrs)
    }

    pub fn while_mounted<T>(&self, path: &Path, call: impl Fn() -> Result<T>) -> Result<T> {
        self.mount_points.guard(&self.context.source, path, call)
    }

    /// From the top down and in a loop, since a tree may be deeper than a thread's stack.
    fn is_reachable(&self, user: &User, path: &Path) -> Result<bool> {
        let unchecked: Vec<_> = path.ancestors().skip(1).take_while(|above| self.known(above).is_none()).collect();
        unchecked.iter().rev().try_for_each(|above| self.directory(user, above).map(drop))?;
        path.parent().map_or(Ok(true), |parent| Ok(self.directory(user, parent)?.is_searchable()))
    }

    /// What is under a name. It waits for a short stored listing, but for no build: one lookup need not wait for a
    /// million stats. The inner `None` is an absence.
    pub fn child(self: &Arc<Self>, user: &User, directory: &Arc<Directory>, name: &OsStr) -> Result<Option<Child>> {
        self.load_if_quick(user, directory);
        if let Some(build) = directory.build()
            && let Some(index) = build.position(name)
        {
            build.look_at(&self.context, user, index..index + 1);
            self.finish_if_complete(user, directory, &build);
        }
        match directory.child(name) {
            Known::Present(child) => return Ok(Some(child)),
            Known::Absent => return Ok(None),
            Known::Nothing => {}
        }
        let (source, path) = (&self.context.source, directory.path.join(name));
        let stat = |user: &User| {
            if directory.is_suspect { source.stat_uncached(user, &path) } else { source.stat(user, &path) }
        };
        match self.while_mounted(&directory.path, || as_user_or_daemon(user, stat)) {
            Ok(attrs) => Ok(Some(Child { attrs, target: Default::default(), xattrs: Xattrs::Acl, is_settled: false })),
            Err(Errno::NOENT) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    /// Loads a listing that is stored and short. A long one loads in the background.
    pub fn load_if_quick(self: &Arc<Self>, user: &User, directory: &Arc<Directory>) {
        if directory.loaded().is_some() {
            return;
        }
        let mut stored = directory.stored();
        if matches!(*stored, Stored::Unasked) {
            self.ask_tiers(directory, &mut stored, false);
        }
        match &*stored {
            Stored::Found(found) if found.head.spans_blocks() => self.load_soon(user, directory),
            _ => self.read_stored(directory, &mut stored),
        }
    }

    /// A lookup earns some stats towards the listing of its directory. Never waits.
    pub fn note_lookup(self: &Arc<Self>, user: impl FnOnce() -> User, directory: &Arc<Directory>) {
        if directory.loaded().is_some() {
            return;
        }
        let (earned, user) = (directory.earn_stats(STATS_PER_LOOKUP), user());
        if let Some(build) = directory.build() {
            return self.spend_stats(&user, directory, &build);
        }
        if directory.is_missing()
            && directory.attrs.size <= earned as u64 * NAME_BYTES_PER_STAT
            && directory.take_chore(Chore::ReadNames)
        {
            let (listings, directory) = (self.clone(), directory.clone());
            self.builds.run(move || {
                // Whoever needs the names tries again, and gets the error.
                if let Ok(build) = listings.names(&user, &directory) {
                    listings.spend_stats(&user, &directory, &build);
                    listings.finish_if_complete(&user, &directory, &build);
                }
            });
        }
    }

    fn spend_stats(self: &Arc<Self>, user: &User, directory: &Arc<Directory>, build: &Arc<Build>) {
        let claimed = build.claim(directory.earn_stats(0));
        for first in claimed.clone().step_by(STATS_PER_LOOKUP) {
            let (listings, user, directory, build) = (self.clone(), user.clone(), directory.clone(), build.clone());
            let indexes = first..claimed.end.min(first + STATS_PER_LOOKUP);
            self.builds.run(move || {
                if directory.loaded().is_none() {
                    build.look_at(&listings.context, &user, indexes);
                    listings.finish_if_complete(&user, &directory, &build);
                }
            });
        }
    }

    pub fn names(&self, user: &User, directory: &Directory) -> Result<Arc<Build>> {
        directory.build_or_start(|| {
            let mount_points = self.mount_points.clone();
            Build::start(&self.context, user, (&directory.path, directory.attrs), mount_points, directory.is_suspect)
        })
    }

    fn finish_if_complete(self: &Arc<Self>, user: &User, directory: &Arc<Directory>, build: &Build) {
        if build.is_complete() {
            self.load_soon(user, directory);
        }
    }

    fn load_soon(self: &Arc<Self>, user: &User, directory: &Arc<Directory>) {
        if directory.take_chore(Chore::Load) {
            let (listings, user, directory) = (self.clone(), user.clone(), directory.clone());
            self.builds.run(move || _ = listings.load(&user, &directory, Priority::ReadAhead));
        }
    }

    /// The whole listing, built if it must be.
    pub fn load<'a>(
        self: &Arc<Self>,
        user: &User,
        directory: &'a Arc<Directory>,
        priority: Priority,
    ) -> Result<&'a Loaded> {
        let _loading = directory.lock_loading();
        let is_complete = directory.build().is_some_and(|build| build.is_complete());
        let mut lease = None;
        if directory.loaded().is_none() && !is_complete {
            // Not under the directory's lock, for which lookups would wait while another machine builds it.
            let mut stored = match &*directory.stored() {
                Stored::Found(found) => Stored::Found(found.clone()),
                _ => Stored::Unasked,
            };
            if matches!(stored, Stored::Unasked) {
                lease = self.ask_tiers(directory, &mut stored, true);
            }
            self.read_stored(directory, &mut stored);
            *directory.stored() = stored;
        }
        if let Some(loaded) = directory.loaded() {
            return Ok(loaded);
        }
        let built = self.names(user, directory)?.finish(&self.context, user, priority)?;
        let loaded = directory.set_loaded(loaded(built, false));
        if self.may_store(directory).is_some() {
            let (listings, directory) = (self.clone(), directory.clone());
            // The HTTP tier counts and logs its own failures.
            self.writes.run(move || drop((listings.write(&directory), lease)));
        }
        Ok(loaded)
    }

    fn ask_tiers(&self, directory: &Directory, stored: &mut Stored, will_build: bool) -> Option<Lease> {
        let may_exist =
            !directory.is_suspect && self.trust.may_be_stored(&self.context, &directory.path, &directory.attrs);
        let find = || self.stored(directory).find(self.context.config.listing_max_age, will_build);
        let (found, lease) = if may_exist { find() } else { (None, None) };
        *stored = found.map_or(Stored::Missing, |found| Stored::Found(Arc::new(found)));
        lease
    }

    fn read_stored(&self, directory: &Directory, stored: &mut Stored) {
        // A short listing's head holds a second copy of it.
        let Stored::Found(found) = std::mem::replace(stored, Stored::Missing) else { return };
        let (tiers, context) = (self.stored(directory), &self.context);
        let believed = |listing: &_| self.trust.may_believe(context, &directory.path, &directory.attrs, listing);
        let Some(listing) = tiers.read(&found).filter(believed) else { return };
        let needs_acls = context.config.checks_acls() && listing.entries_from(0).any(|entry| entry.may_have_xattrs);
        let acls = found
            .head
            .content
            .filter(|_| needs_acls)
            .and_then(|(_, hash)| tiers.read_record(tiers.namespace.acls(&hash)));
        let acls = acls.map(|record| record.data().to_vec());
        directory.set_loaded(Loaded { listing, acls, built: found.head.built, is_built_here: false, is_settled: true });
    }

    fn stored<'a>(&'a self, directory: &'a Directory) -> StoredListing<'a> {
        let Context { config, source, fetcher, .. } = &self.context;
        let (namespace, path) = (&config.keys.namespace, &directory.path);
        let is_public = directory.is_reachable && directory.attrs.others_may_read();
        // Many bucket mounts date a directory by when they first saw it, which no other mount would agree with.
        let is_dated = source.filesystem(&directory.attrs).has_directory_times;
        let version = if is_dated { source.version(&directory.attrs) } else { Version::default() };
        StoredListing { fetcher, namespace, key: namespace.listing(path, &version), path, is_public }
    }

    fn may_store<'a>(&self, directory: &'a Directory) -> Option<&'a Loaded> {
        let is_trusted =
            |loaded: &&Loaded| self.trust.may_store(&self.context, &directory.path, &directory.attrs, &loaded.listing);
        directory.loaded().filter(is_trusted).filter(|loaded| loaded.is_settled)
    }

    /// Stores the listing. If it may not be stored, withdraws the one that it supersedes.
    fn write(&self, directory: &Directory) -> Stores {
        let _storing = self.storing.lock(&*directory.path);
        let successor = self.known(&directory.path).filter(|known| known.built_here() > directory.built_here());
        let directory = successor.as_deref().unwrap_or(directory);
        match self.may_store(directory) {
            Some(loaded) => self
                .write_acls(directory, loaded)
                .and(self.stored(directory).write(Some(&loaded.listing), loaded.built)),
            None => self.stored(directory).write(None, wall_ns()),
        }
    }

    fn write_acls(&self, directory: &Directory, loaded: &Loaded) -> Stores {
        let tiers = self.stored(directory);
        let key = || tiers.namespace.acls(blake3::hash(loaded.listing.bytes()).as_bytes());
        let acls = loaded.acls.clone().filter(|bits| bits.len() as u64 <= crate::cache::BLOCK_SIZE);
        acls.map_or(Ok(()), |bits| tiers.write_record(key(), bits))
    }

    /// Builds the listing anew, and replaces it everywhere.
    pub fn rebuild(&self, user: &User, path: &Path, priority: Priority) -> Result<(Arc<Directory>, Stores)> {
        let (is_reachable, path, source) =
            (self.is_reachable(user, path)?, Arc::<Path>::from(path), &self.context.source);
        let directory = Arc::new(Directory::new(path.clone(), self.stat(user, &path, true)?, is_reachable, true));
        let built = self.names(user, &directory)?.finish(&self.context, user, priority)?;
        // Seeing the same versions twice, far enough apart, settles them whatever the source's clock says.
        let earlier =
            self.known(&path).filter(|earlier| source.version(&earlier.attrs) == source.version(&directory.attrs));
        let is_confirmed = earlier.as_ref().and_then(|earlier| earlier.loaded()).is_some_and(|earlier| {
            let [before, now] = [&earlier.listing, &built.listing]
                .map(|listing| listing.entries_from(0).map(|entry| source.version(&entry.attrs)));
            Duration::from_nanos(built.began.saturating_sub(earlier.built)) > SETTLE_TIME && before.eq(now)
        });
        let began = directory.set_loaded(loaded(built, is_confirmed)).built;
        let mut slots = self.slots.lock(&*path);
        // Of two builds that overlap, the one that began later has seen more.
        if slots.get(&path).and_then(|(slot, _)| slot.directory.get()?.built_here()) < Some(began) {
            slots.insert(
                path,
                (Arc::new(Slot { directory: directory.clone().into(), ..Slot::default() }), monotonic_ns()),
            );
        }
        drop(slots);
        let stores = self.write(&directory);
        Ok((directory, stores))
    }

    /// Drops a listing that says `wrong` of a name, here and in the tiers. Lookups go to the source until they have
    /// earned the next. Never waits.
    pub fn correct(self: &Arc<Self>, path: &Arc<Path>, name: &OsStr, wrong: &Attrs) {
        let (source, mut slots) = (&self.context.source, self.slots.lock(&**path));
        let slot = slots.get(path).map(|(slot, _)| slot.clone()).unwrap_or_default();
        let is_wrong = match slot.directory.get().map_or(Known::Nothing, |directory| directory.child(name)) {
            Known::Present(child) => source.version(&child.attrs) == source.version(wrong),
            Known::Absent => false,
            Known::Nothing => !slot.is_suspect,
        };
        if !is_wrong {
            return;
        }
        slots.insert(path.clone(), (Arc::new(Slot { is_suspect: true, ..Slot::default() }), monotonic_ns()));
        drop(slots);
        let (listings, path) = (self.clone(), path.clone());
        self.writes.run(move || {
            let directory = slot.directory.get().cloned().or_else(|| listings.directory(&User::default(), &path).ok());
            let unloaded = directory.map(|old| Directory::new(path, old.attrs, old.is_reachable, true));
            unloaded.map(|unloaded| listings.write(&unloaded));
        });
    }

    /// For prefetch: returns once the listing is in every tier. Waits for young files to settle.
    pub fn publish(self: &Arc<Self>, user: &User, path: &Path) -> Result<Stores> {
        let directory = self.directory(user, path)?;
        let loaded = self.load(user, &directory, Priority::Prefetch)?;
        if !self.trust.may_store(&self.context, path, &directory.attrs, &loaded.listing) {
            return Ok(Ok(()));
        }
        let age = Duration::from_nanos(wall_ns().saturating_sub(loaded.built));
        if !loaded.is_settled {
            std::thread::sleep((SETTLE_TIME + Duration::from_millis(50)).saturating_sub(age));
        } else if age < self.context.config.listing_max_age {
            let _storing = self.storing.lock(path);
            match self.stored(&directory).offer(&loaded.listing, loaded.built) {
                Ok(false) => {}
                offered => return Ok(offered.and_then(|_| self.write_acls(&directory, loaded))),
            }
        }
        Ok(self.rebuild(user, path, Priority::Prefetch)?.1)
    }

    /// Forgets the directories at and below `top`, so that each is checked again when next used.
    pub fn forget_below(&self, top: &Path) {
        self.mount_points.forget_below(top);
        // A directory is checked only after those above it, and `trim` takes it no later.
        if self.slots.lock(top).contains_key(top) {
            self.slots.each().for_each(|mut slots| slots.retain(|path, _| !path.starts_with(top)));
        }
    }

    /// Drops the oldest of the directories that are not `in_use`, down to a fixed size.
    pub fn trim(&self, in_use: impl Fn(&Path) -> bool) {
        let mut all = Vec::new();
        for slots in self.slots.each() {
            let size = |slot: &Slot| slot.directory.get().map_or(256, |directory| directory.footprint());
            all.extend(slots.iter().map(|(path, (slot, last_used))| (*last_used, path.clone(), size(slot))));
        }
        if all.iter().map(|(.., size)| size).sum::<usize>() <= IDLE_BYTES {
            return;
        }
        all.sort_unstable_by_key(|(last_used, ..)| std::cmp::Reverse(*last_used));
        let (mut idle_bytes, mut above_kept) = (0, std::collections::HashSet::<&Path>::new());
        let mut dropped = Vec::new();
        for (_, path, size) in &all {
            let is_in_use = in_use(path);
            idle_bytes += if is_in_use { 0 } else { *size };
            if is_in_use || idle_bytes <= IDLE_BYTES {
                path.ancestors().all(|above| above_kept.insert(above));
            } else {
                dropped.push(path);
            }
        }
        dropped
            .iter()
            .filter(|path| !above_kept.contains(&****path))
            .for_each(|path| drop(self.slots.lock(&***path).remove(*path)));
    }

    pub fn drain(&self, deadline: Instant) -> bool {
        self.builds.drain(deadline.min(Instant::now() + BUILD_GRACE));
        self.writes.drain(deadline)
    }
}

fn loaded(built: Built, is_confirmed: bool) -> Loaded {
    let Built { listing, acls, began, is_consistent, is_settled } = built;
    Loaded {
        listing,
        acls,
        built: began,
        is_built_here: true,
        is_settled: is_consistent && (is_settled || is_confirmed),
    }
}
