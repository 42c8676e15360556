//! Finding what is under a name, and checking its neighbours ahead of the job.
//!
//! A lookup waits for a short stored listing and for its own check, but for no build: one file need not wait for a
//! million stats.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use super::batches::{BATCH_SIZE, Batch};
use super::build::ENTRIES_AT_ONCE;
use super::checker::Checked;
use super::directory::{Directory, Event};
use super::listings::Listings;
use crate::fetch::scheduler::{Lane, Priority};
use crate::source::User;

/// Reading the names of a huge directory is earned too, at this much of its size for each check.
const NAME_BYTES_PER_CHECK: u64 = 4096;
/// How long a lookup waits for a batch that is checking its name. One file that hangs must not hold up its neighbours.
const BATCH_PATIENCE: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Lookups {
    pub listings: Arc<Listings>,
}

impl Lookups {
    /// For a job that waits, which earns checks of the name's neighbours.
    pub fn find(&self, user: &User, directory: &Arc<Directory>, name: &OsStr) -> Checked {
        self.find_or_check(user, directory, name, true)
    }

    /// For a name that a job will want, and has not asked for yet.
    pub fn find_named(&self, user: &User, directory: &Arc<Directory>, name: &OsStr) -> Checked {
        // Its neighbours are not wanted here, but other machines may want them, and only batches are shared.
        self.listings.load_if_quick(user, directory);
        let shares = directory.loaded().is_some() && self.listings.checker.remote_for(directory).is_some();
        self.find_or_check(user, directory, name, shares)
    }

    /// For one who will want its neighbours too.
    pub fn find_with_batch(&self, user: &User, directory: &Arc<Directory>, name: &OsStr) -> Checked {
        if self.listings.checker.known(directory, name).is_none()
            && let Some((count, position)) = directory.count().zip(directory.position(name))
        {
            self.run(user, directory, &directory.batches.take(count, position), Priority::Background);
        }
        self.find_or_check(user, directory, name, false)
    }

    fn find_or_check(&self, user: &User, directory: &Arc<Directory>, name: &OsStr, earns: bool) -> Checked {
        let checker = &self.listings.checker;
        self.listings.load_if_quick(user, directory);
        if let Some(known) = checker.known(directory, name) {
            return Ok(known);
        }
        let position = directory.position(name);
        let batch = position.and_then(|position| directory.batches.begun(position));
        if earns {
            self.note_wait(user, directory, position);
        }
        if let Some(batch) = batch {
            batch.wait_if_running(BATCH_PATIENCE);
            if let Some(known) = checker.known(directory, name) {
                return Ok(known);
            }
        }
        let found = checker.check(user, directory, name);
        self.listings.withdraw_if_outdated(directory);
        found
    }

    fn note_wait(&self, user: &User, directory: &Arc<Directory>, position: Option<usize>) {
        let earned = directory.batches.note_wait(directory.has_happened(Event::Listed));
        if directory.count().is_some() {
            return self.start_earned(user, directory, position);
        }
        let has_earned_names = directory.attrs.size <= earned as u64 * NAME_BYTES_PER_CHECK;
        if has_earned_names && directory.is_missing() && directory.note(Event::NamesQueued) {
            let (this, user, directory) = (self.clone(), user.clone(), directory.clone());
            self.listings.background.run(move || {
                // Whoever needs the names tries again, and gets the error.
                if this.listings.names(&user, &directory).is_ok() {
                    this.start_earned(&user, &directory, None);
                    this.build_if_all_checked(&user, &directory);
                }
            });
        }
    }

    fn start_earned(&self, user: &User, directory: &Arc<Directory>, near: Option<usize>) {
        for batch in directory.batches.take_earned(directory.count().unwrap_or(0), near) {
            let (this, user, directory) = (self.clone(), user.clone(), directory.clone());
            self.listings.background.run(move || this.run(&user, &directory, &batch, Priority::Background));
        }
    }

    fn run(&self, user: &User, directory: &Arc<Directory>, batch: &Batch, priority: Priority) {
        batch.run_once(|| {
            self.check(user, directory, &directory.names_at(batch.positions.clone()), priority);
            directory.batches.note_done();
        });
        self.build_if_all_checked(user, directory);
    }

    /// Checks those of the sorted names that need it, in parallel.
    pub fn check(&self, user: &User, directory: &Arc<Directory>, names: &[impl AsRef<OsStr>], priority: Priority) {
        let names: Vec<_> = names.iter().map(AsRef::as_ref).collect();
        self.listings.checker.check_batch(user, directory, &names, priority);
        self.listings.withdraw_if_outdated(directory);
    }

    /// Checks every entry of a loaded listing that needs it.
    pub fn check_all(&self, user: &User, directory: &Arc<Directory>, priority: Priority) {
        let scheduler = &self.listings.context.fetcher.scheduler;
        for first in (0..directory.count().unwrap_or(0)).step_by(ENTRIES_AT_ONCE) {
            let names = directory.names_at(first..first + ENTRIES_AT_ONCE);
            let batches: Vec<_> = names.chunks(BATCH_SIZE).collect();
            scheduler.map(Lane::Source, priority, &batches, |names| self.check(user, directory, names, priority));
        }
    }

    fn build_if_all_checked(&self, user: &User, directory: &Arc<Directory>) {
        if directory.names().is_some_and(|names| directory.batches.are_all_done(names.len())) {
            self.listings.load_soon(user, directory);
        }
    }
}
