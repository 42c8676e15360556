//! A dataset's directories as read-ahead sees them.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::build::Build;
use super::directory::Directory;
use super::files::Files;
use super::listings::Listings;
use crate::fetch::CachedFile;
use crate::fetch::scheduler::Priority;
use crate::readahead::directories::{Checks, Walks};
use crate::readahead::prefetch::walk::Located;
use crate::readahead::{Folder, ReadAheadMode, Siblings};
use crate::source::{Kind, User};

/// How much other background work may be queued before a walk is no longer read ahead of.
const MAX_BACKLOG: usize = 256;

pub struct Lookahead {
    listings: Arc<Listings>,
    checks: Checks,
    walks: Walks,
}

/// Snapshots would multiply the tree.
fn is_snapshots(name: &OsStr) -> bool {
    matches!(name.as_encoded_bytes(), b".snapshot" | b".snapshots" | b".snap" | b".zfs")
}

impl Lookahead {
    pub fn new(files: &Arc<Files>) -> Arc<Self> {
        files.context.read_ahead.attach(Box::new(Arc::downgrade(files)));
        Arc::new(Self { listings: files.listings.clone(), checks: Checks::default(), walks: Walks::default() })
    }

    fn is_on(&self) -> bool {
        self.listings.context.read_ahead.mode() != ReadAheadMode::Off
    }

    /// Notes that a job has come to a directory whose listing is loaded. Never waits.
    pub fn note_entered(self: &Arc<Self>, user: impl FnOnce() -> User, directory: &Directory) {
        if directory.loaded().is_some() && directory.enter() && self.is_on() {
            self.add_subdirectories(&user(), directory);
            self.note_waited();
        }
    }

    /// Notes that a job has waited for the stat of a directory.
    pub fn note_waited(self: &Arc<Self>) {
        self.checks.earn();
        self.start_checks();
    }

    fn add_subdirectories(&self, user: &User, directory: &Directory) {
        let entries = directory.loaded().into_iter().flat_map(|loaded| loaded.listing.entries_from(0).take(65_536));
        let wanted =
            entries.filter(|entry| entry.attrs.is_dir() && user.may_read(&entry.attrs) && !is_snapshots(entry.name()));
        self.checks.add(user, wanted.map(|entry| directory.path.join(entry.name()).into()), directory.is_entered());
    }

    fn start_checks(self: &Arc<Self>) {
        while let Some((user, path)) = self.checks.begin(|path| self.listings.known(path).is_none()) {
            let this = self.clone();
            self.listings.builds.run(move || {
                if let Ok(directory) = this.listings.directory(&user, &path) {
                    this.listings.load_if_quick(&user, &directory);
                    this.add_subdirectories(&user, &directory);
                }
                this.checks.end();
                this.start_checks();
            });
        }
    }

    /// Notes that a directory is being listed from its start. Never waits.
    pub fn note_listed(&self, user: impl FnOnce() -> User, path: &Arc<Path>) {
        let parent = path.parent().and_then(|parent| self.listings.known(parent));
        let listing = parent.as_ref().and_then(|parent| parent.loaded()).map(|loaded| &loaded.listing);
        let ahead =
            self.walks.step(path, listing.zip(path.file_name()).and_then(|(listing, name)| listing.position(name)));
        let user = std::cell::LazyCell::new(user);
        for sibling in ahead.into_iter().filter_map(|position| listing?.entries_from(position).next()) {
            if sibling.attrs.is_dir()
                && self.is_on()
                && self.listings.builds.pending() < MAX_BACKLOG
                && user.may_read(&sibling.attrs)
            {
                let (listings, user, path) = (self.listings.clone(), user.clone(), path.with_file_name(sibling.name()));
                self.listings.builds.run(move || {
                    // Whoever lists it tries again, and gets the error.
                    let _ = listings
                        .directory(&user, &path)
                        .map(|directory| listings.load(&user, &directory, Priority::ReadAhead).is_ok());
                });
            }
        }
    }
}

impl Siblings for Weak<Files> {
    fn open(&self, user: &User, path: &Arc<Path>) -> Option<Arc<dyn Folder>> {
        let listings = self.upgrade().filter(|_| !path.file_name().is_some_and(is_snapshots))?.listings.clone();
        let directory = listings.directory(user, path).ok().filter(|directory| user.may_read(&directory.attrs))?;
        listings.load_if_quick(user, &directory);
        if directory.loaded().is_none() && directory.is_stored() {
            listings.load(user, &directory, Priority::ReadAhead).ok()?;
        }
        let build = directory.loaded().is_none().then(|| listings.names(user, &directory)).transpose().ok()?;
        Some(Arc::new(OpenFolder { files: self.clone(), directory, build }))
    }
}

/// The names are those of when it was opened. What they stand for is looked up anew, in case it has been corrected.
struct OpenFolder {
    files: Weak<Files>,
    directory: Arc<Directory>,
    build: Option<Arc<Build>>,
}

impl Folder for OpenFolder {
    fn count(&self) -> usize {
        let listed = || self.directory.loaded().map_or(0, |loaded| loaded.listing.len());
        self.build.as_ref().map_or_else(listed, |build| build.names().len())
    }

    fn name(&self, index: usize) -> Option<(&OsStr, Kind)> {
        match &self.build {
            Some(build) => build.names().get(index).map(|(name, kind)| (&**name, *kind)),
            None => self
                .directory
                .loaded()?
                .listing
                .entries_from(index)
                .next()
                .map(|entry| (entry.name(), entry.attrs.kind())),
        }
    }

    fn is_listed(&self) -> bool {
        self.directory.loaded().is_some()
    }

    fn file(&self, user: &User, index: usize) -> Option<Arc<CachedFile>> {
        let (files, (name, _)) = (self.files.upgrade()?, self.name(index)?);
        let listings = &files.listings;
        let (context, directory) = (&listings.context, listings.directory(user, &self.directory.path).ok()?);
        let child = listings.child(user, &directory, name).ok()??;
        let (attrs, is_reachable) = (child.attrs, directory.is_searchable());
        let is_settled = context.config.keys.has_version(&attrs)
            && (child.is_settled || context.source.is_settled(&attrs, Duration::ZERO));
        let located = || Located { path: directory.path.join(name).into(), attrs, is_reachable };
        (attrs.kind() == Kind::RegularFile && is_settled && user.may_read(&attrs)).then(|| files.guess(user, located()))
    }
}
