//! The listing of each directory comes from the remote or the disk, or is built and stored there.
//!
//! The directory's version proves a stored listing's names. Its attributes still need their checks.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use super::build::{Built, build};
use super::checker::Checker;
use super::child::Known;
use super::directory::{Directory, Event, Loaded, Stored};
use super::freshness::CheckTime;
use super::names::Names;
use crate::cache::store::{Lease, PutError};
use crate::cache::{BLOCK_SIZE, listing};
use crate::clock::wall_ns;
use crate::fetch::background::Background;
use crate::fetch::scheduler::{Lane, Priority};
use crate::fs::{Context, Result};
use crate::sharded::Sharded;
use crate::source::access::{Reason, or_as_daemon};
use crate::source::{Attrs, Errno, SETTLE_TIME, User};

/// How long an unmount waits for builds, whose result nobody has asked for.
const BUILD_GRACE: Duration = Duration::from_secs(3);
/// Unit tests cannot make fifteen million files.
const MAX_LISTING_BYTES: usize = if cfg!(test) { 64 << 10 } else { listing::MAX_SIZE };

pub type PutResult = std::result::Result<(), PutError>;

pub struct Listings {
    pub context: Context,
    pub checker: Arc<Checker>,
    /// Calls to the source that nobody waits for.
    pub background: Background,
    /// Held while a listing is stored, so that an older one cannot land last.
    storing: Sharded<()>,
}

impl Listings {
    pub fn new(context: Context) -> Arc<Self> {
        Arc::new(Self {
            checker: Checker::new(context.clone()),
            background: Background::new(&context.fetcher.scheduler, Lane::Source),
            storing: Sharded::default(),
            context,
        })
    }

    /// The directory, if it has had its stat.
    pub fn known(&self, path: &Path) -> Option<Arc<Directory>> {
        self.checker.directories.known(path)
    }

    /// Stats the directory, unless that has been done.
    pub fn directory(&self, user: &User, path: &Path) -> Result<Arc<Directory>> {
        self.checker.directories.get(user, path)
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

    pub fn load_soon(self: &Arc<Self>, user: &User, directory: &Arc<Directory>) {
        if directory.note(Event::LoadQueued) {
            let (listings, user, directory) = (self.clone(), user.clone(), directory.clone());
            // Whoever needs the listing tries again, and gets the error.
            self.background.run(move || _ = listings.load(&user, &directory, Priority::Background));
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
        let is_all_checked = directory.names().is_some_and(|names| directory.batches.are_all_done(names.len()));
        let mut lease = None;
        if directory.loaded().is_none() && !is_all_checked && !directory.has_happened(Event::Refused) {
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
        let built = self.build(user, directory, priority)?;
        let loaded = directory.set_loaded(&self.context.source, built.into_loaded(false));
        if self.storable(directory).is_some() {
            self.write_soon(directory, lease);
        }
        Ok(loaded)
    }

    /// Reads the names from the source, unless that has been done.
    pub fn names(&self, user: &User, directory: &Directory) -> Result<Arc<Names>> {
        let directories = &self.checker.directories;
        directory.names_or_read(|| {
            let is_settled = self.context.source.is_settled(&directory.attrs, Duration::ZERO);
            let read = |user: &User| Names::read(&directories.open(user, directory)?, is_settled, MAX_LISTING_BYTES);
            let names = or_as_daemon(user, Reason::Metadata, read);
            directories.note_if_mount_point(&directory.path);
            names.inspect_err(|errno| self.refuse_if_too_large(directory, *errno))
        })
    }

    fn build(&self, user: &User, directory: &Directory, priority: Priority) -> Result<Built> {
        let names = self.names(user, directory)?;
        build(&self.checker, user, directory, &names, priority)
            .inspect_err(|errno| self.refuse_if_too_large(directory, *errno))
    }

    fn refuse_if_too_large(&self, directory: &Directory, errno: Errno) {
        if errno == Errno::OVERFLOW {
            directory.refuse();
            log::error!(
                "{} has too many entries for an immutable mount to list; open its files by name, or drop --immutable",
                self.context.source.full_path(&directory.path).display()
            );
        }
    }

    fn ask_tiers(&self, directory: &Directory, stored: &mut Stored, will_build: bool) -> Option<Lease> {
        *stored = Stored::Missing;
        if directory.is_suspect || !self.checker.trust.may_be_stored(&self.context, &directory.path, &directory.attrs) {
            return None;
        }
        let (found, lease) = directory.in_tiers(&self.context).find(self.context.config.listing_max_age, will_build);
        if let Some(found) = found {
            *stored = Stored::Found(Arc::new(found));
        }
        lease
    }

    fn read_stored(&self, directory: &Directory, stored: &mut Stored) {
        // A short listing's head holds a second copy of it.
        let Stored::Found(found) = std::mem::replace(stored, Stored::Missing) else { return };
        let context = &self.context;
        let tiers = directory.in_tiers(context);
        let Some(listing) = tiers.read(&found) else { return };
        if !self.checker.trust.may_believe(context, &directory.path, &directory.attrs, &listing) {
            return;
        }
        let needs_acls = context.config.checks_acls() && listing.entries_from(0).any(|entry| entry.may_have_xattrs);
        let acls = match found.head.content {
            Some((_, hash)) if needs_acls => tiers.read_record(tiers.namespace.acls(&hash)),
            _ => None,
        };
        let to_check = if context.config.trust_listings { 0 } else { listing.len() };
        let loaded = Loaded {
            listing,
            acls: acls.map(|record| record.data().to_vec()),
            checked: (0..to_check).map(|_| AtomicU64::new(CheckTime::NEVER.0)).collect(),
            built: found.head.built,
            is_built_here: false,
            is_settled: true,
        };
        directory.set_loaded(&context.source, loaded);
    }

    fn storable<'a>(&self, directory: &'a Directory) -> Option<&'a Loaded> {
        let loaded = directory.loaded().filter(|loaded| loaded.is_settled)?;
        let is_trusted =
            self.checker.trust.may_store(&self.context, &directory.path, &directory.attrs, &loaded.listing);
        (is_trusted && !directory.has_happened(Event::Outdated)).then_some(loaded)
    }

    /// Stores the listing. If it may not be stored, withdraws the one that it supersedes.
    fn write(&self, directory: &Directory) -> PutResult {
        let _storing = self.storing.lock(&*directory.path);
        let successor = self.known(&directory.path).filter(|known| known.built_here() > directory.built_here());
        let directory = successor.as_deref().unwrap_or(directory);
        let tiers = directory.in_tiers(&self.context);
        match self.storable(directory) {
            Some(loaded) => self.write_acls(directory, loaded).and(tiers.write(Some(&loaded.listing), loaded.built)),
            None => tiers.write(None, wall_ns()),
        }
    }

    fn write_soon(self: &Arc<Self>, directory: &Arc<Directory>, lease: Option<Lease>) {
        let (listings, directory) = (self.clone(), directory.clone());
        self.checker.writes.run(move || {
            // The HTTP tier counts and logs its own failures.
            let _ = listings.write(&directory);
            drop(lease);
        });
    }

    fn write_acls(&self, directory: &Directory, loaded: &Loaded) -> PutResult {
        let Some(bits) = loaded.acls.clone().filter(|bits| bits.len() as u64 <= BLOCK_SIZE) else { return Ok(()) };
        let tiers = directory.in_tiers(&self.context);
        tiers.write_record(tiers.namespace.acls(blake3::hash(loaded.listing.bytes()).as_bytes()), bits)
    }

    /// Once a check has found the listing wrong, withdraws it, so that no mount trusts it. Never waits.
    pub fn withdraw_if_outdated(self: &Arc<Self>, directory: &Arc<Directory>) {
        if directory.has_happened(Event::Outdated) && directory.note(Event::Withdrawn) {
            self.write_soon(directory, None);
        }
    }

    /// Builds the listing anew, and replaces it everywhere.
    pub fn rebuild(&self, user: &User, path: &Path, priority: Priority) -> Result<(Arc<Directory>, PutResult)> {
        let directory = self.checker.directories.check_anew(user, path)?;
        let built = self.build(user, &directory, priority)?;
        let has_held_still = self.has_held_still(&directory, &built);
        directory.set_loaded(&self.context.source, built.into_loaded(has_held_still));
        self.checker.directories.replace(&directory);
        let stored = self.write(&directory);
        Ok((directory, stored))
    }

    /// Seeing the same versions twice, far enough apart, settles them whatever the source's clock says.
    fn has_held_still(&self, directory: &Directory, built: &Built) -> bool {
        let source = &self.context.source;
        let Some(earlier) = self.known(&directory.path) else { return false };
        let Some(loaded) = earlier.loaded() else { return false };
        let [before, now] = [&loaded.listing, &built.listing]
            .map(|listing| listing.entries_from(0).map(|entry| source.version(&entry.attrs)));
        source.version(&earlier.attrs) == source.version(&directory.attrs)
            && Duration::from_nanos(built.began.saturating_sub(loaded.built)) > SETTLE_TIME
            && before.eq(now)
    }

    /// Drops all that is known of a directory that says `wrong` of a name, here and in the tiers. Lookups go to the
    /// source until they have earned the next listing. Never waits.
    pub fn correct(self: &Arc<Self>, path: &Arc<Path>, name: &OsStr, wrong: &Attrs) {
        let source = &self.context.source;
        let mut dropped = None;
        let was_wrong = self.checker.directories.suspect_if(path, |directory, is_suspect| {
            dropped = directory.cloned();
            match directory.map_or(Known::Nothing, |directory| directory.child(name)) {
                Known::Present(child) => source.version(&child.attrs) == source.version(wrong),
                Known::Absent => false,
                Known::Nothing => !is_suspect,
            }
        });
        if !was_wrong {
            return;
        }
        let (listings, path) = (self.clone(), path.clone());
        self.checker.writes.run(move || {
            if let Some(directory) = dropped.or_else(|| listings.directory(&User::default(), &path).ok()) {
                directory.note(Event::Outdated);
                let _ = listings.write(&directory);
            }
        });
    }

    /// For prefetch: returns once the listing is in every tier. Waits for young files to settle.
    pub fn publish(self: &Arc<Self>, user: &User, path: &Path) -> Result<PutResult> {
        let directory = self.directory(user, path)?;
        let loaded = self.load(user, &directory, Priority::Background)?;
        if !self.checker.trust.may_store(&self.context, path, &directory.attrs, &loaded.listing) {
            return Ok(Ok(()));
        }
        let age = Duration::from_nanos(wall_ns().saturating_sub(loaded.built));
        if !loaded.is_settled {
            std::thread::sleep((SETTLE_TIME + Duration::from_millis(50)).saturating_sub(age));
        } else if age < self.context.config.listing_max_age && !directory.has_happened(Event::Outdated) {
            let _storing = self.storing.lock(path);
            match directory.in_tiers(&self.context).offer(&loaded.listing, loaded.built) {
                Ok(false) => {}
                offered => return Ok(offered.and_then(|_| self.write_acls(&directory, loaded))),
            }
        }
        Ok(self.rebuild(user, path, Priority::Background)?.1)
    }

    pub fn drain(&self, deadline: Instant) -> bool {
        self.background.drain(deadline.min(Instant::now() + BUILD_GRACE));
        self.checker.writes.drain(deadline)
    }
}
