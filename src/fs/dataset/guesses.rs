//! A dataset's directories as read-ahead sees them, and the guesses at which of them a job enters next.

use std::ffi::OsStr;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Weak};

use super::directory::{Directory, Event};
use super::files::Files;
use super::listings::Listings;
use super::names::Names;
use crate::fetch::CachedFile;
use crate::fetch::scheduler::Priority;
use crate::readahead::directories::{Nearby, Walks};
use crate::readahead::{Folder, ReadAheadMode, Siblings};
use crate::source::{Kind, User};

/// How much other background work may be queued before a walk is no longer read ahead of.
const MAX_BACKLOG: usize = 256;
/// How far into a listing its subdirectories are looked for.
const MAX_ENTRIES_SEARCHED: usize = 65_536;

pub struct Guesses {
    listings: Arc<Listings>,
    nearby: Nearby,
    walks: Walks,
}

/// Snapshots would multiply the tree.
fn is_snapshots(name: &OsStr) -> bool {
    matches!(name.as_encoded_bytes(), b".snapshot" | b".snapshots" | b".snap" | b".zfs")
}

impl Guesses {
    pub fn new(files: &Arc<Files>) -> Arc<Self> {
        files.context.read_ahead.attach(Box::new(Arc::downgrade(files)));
        Arc::new(Self { listings: files.listings.clone(), nearby: Nearby::default(), walks: Walks::default() })
    }

    fn is_on(&self) -> bool {
        self.listings.context.read_ahead.mode() != ReadAheadMode::Off
    }

    /// Notes that a job has come to a directory whose listing is loaded. Never waits.
    pub fn note_entered(&self, user: impl FnOnce() -> User, directory: &Directory) {
        if directory.loaded().is_some() && directory.note(Event::Entered) && self.is_on() {
            self.add_subdirectories(&user(), directory);
        }
    }

    /// Notes that a job has waited for a directory.
    pub fn note_waited(self: &Arc<Self>) {
        self.nearby.earn();
        self.start_loads();
    }

    fn add_subdirectories(&self, user: &User, directory: &Directory) {
        let entries = directory.entries_from(0).take(MAX_ENTRIES_SEARCHED);
        let wanted =
            entries.filter(|entry| entry.attrs.is_dir() && user.may_read(&entry.attrs) && !is_snapshots(entry.name()));
        let paths = wanted.map(|entry| directory.path.join(entry.name()).into());
        self.nearby.add(user, paths, directory.has_happened(Event::Entered));
    }

    fn start_loads(self: &Arc<Self>) {
        while let Some((user, path)) = self.nearby.begin(|path| self.listings.known(path).is_none()) {
            let this = self.clone();
            self.listings.background.run(move || {
                if let Ok(directory) = this.listings.directory(&user, &path) {
                    this.listings.load_if_quick(&user, &directory);
                    this.add_subdirectories(&user, &directory);
                }
                this.nearby.end();
                this.start_loads();
            });
        }
    }

    /// Notes that a directory is being listed from its start. Never waits.
    pub fn note_listed(&self, user: impl FnOnce() -> User, path: &Arc<Path>) {
        self.walks.note_listed(path);
        let Some(parent) = path.parent().and_then(|parent| self.listings.known(parent)) else { return };
        let Some(position) = path.file_name().and_then(|name| parent.position(name)) else { return };
        let has_directory =
            |range: Range<usize>| parent.entries_from(range.start).take(range.len()).any(|entry| entry.attrs.is_dir());
        let ahead = self.walks.step(&parent.path, position, has_directory);
        if ahead.is_empty() || !self.is_on() {
            return;
        }
        let user = user();
        for sibling in ahead.into_iter().filter_map(|position| parent.entries_from(position).next()) {
            let is_wanted = sibling.attrs.is_dir() && user.may_read(&sibling.attrs);
            if is_wanted && self.listings.background.pending() < MAX_BACKLOG {
                let (listings, user, path) = (self.listings.clone(), user.clone(), parent.path.join(sibling.name()));
                self.listings.background.run(move || {
                    // Whoever lists it tries again, and gets the error.
                    if let Ok(directory) = listings.directory(&user, &path) {
                        let _ = listings.load(&user, &directory, Priority::Background);
                    }
                });
            }
        }
    }
}

impl Siblings for Weak<Files> {
    fn open(&self, user: &User, path: &Arc<Path>) -> Option<Arc<dyn Folder>> {
        if path.file_name().is_some_and(is_snapshots) {
            return None;
        }
        let listings = self.upgrade()?.listings.clone();
        let directory = listings.directory(user, path).ok().filter(|directory| user.may_read(&directory.attrs))?;
        listings.load_if_quick(user, &directory);
        if directory.loaded().is_none() && directory.is_stored() {
            listings.load(user, &directory, Priority::Background).ok()?;
        }
        let names = match directory.loaded() {
            Some(_) => None,
            None => Some(listings.names(user, &directory).ok()?),
        };
        Some(Arc::new(OpenFolder { files: self.clone(), directory, names }))
    }
}

/// The names are those of when it was opened. What they stand for is looked up anew, in case it has been corrected.
struct OpenFolder {
    files: Weak<Files>,
    directory: Arc<Directory>,
    /// Unless it had a listing.
    names: Option<Arc<Names>>,
}

impl Folder for OpenFolder {
    fn count(&self) -> usize {
        self.names.as_ref().map(|names| names.len()).or_else(|| self.directory.count()).unwrap_or(0)
    }

    fn name(&self, index: usize) -> Option<(&OsStr, Kind)> {
        match &self.names {
            Some(names) => names.get(index),
            None => self.directory.entries_from(index).next().map(|entry| (entry.name(), entry.attrs.kind())),
        }
    }

    fn is_listed(&self) -> bool {
        let is_trusted = || self.files.upgrade().is_some_and(|files| files.context.config.trust_listings);
        self.directory.loaded().is_some_and(|loaded| loaded.is_built_here || is_trusted())
    }

    fn file(&self, user: &User, index: usize) -> Option<Arc<CachedFile>> {
        let files = self.files.upgrade()?;
        let (name, _) = self.name(index)?;
        let directory = files.listings.directory(user, &self.directory.path).ok()?;
        let child = files.lookups.find_with_batch(user, &directory, name).ok()??;
        files.unread_file(user, &directory, name, &child)
    }
}
