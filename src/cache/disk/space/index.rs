//! This process's connection to the index, which outlives damage, deletion, and a holder of the lock that is stopped.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::database::{self, Access, Database, IndexError, Result, Transaction};
use crate::cache::disk::volume::create_private_directory;

/// A new index costs a scan and the order of use, so a short stop is sat out.
const STOPPED_HOLDER_PATIENCE: Duration = Duration::from_secs(3);

pub struct Index {
    root: PathBuf,
    user: u64,
    database: Option<Database>,
    /// Once the lock has not come in time, it is not waited for again until it has been had.
    locked_since: Option<Instant>,
}

/// Only a writer brings a deleted index back, since `rm -rf` fails if files return under its hands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfMissing {
    Create,
    Fail,
}

impl Index {
    /// Does no I/O yet.
    pub fn new(root: &Path, user: u64) -> Self {
        Self { root: root.to_owned(), user, database: None, locked_since: None }
    }

    /// Runs `work` in a transaction. If the index turns out to be of no more use, it runs again on an empty one.
    pub fn transact<T>(
        &mut self,
        access: Access,
        if_missing: IfMissing,
        mut work: impl FnMut(Transaction) -> Result<T>,
    ) -> Result<T> {
        let mut result = self.attempt(access, if_missing, &mut work);
        if let Err(error) = &result
            && self.must_be_replaced(error)
            && let Some(database) = self.database.take()
        {
            database.discard()?;
            log::warn!("the cache in {}: {error}; making a new index", self.root.display());
            self.locked_since = None;
            result = self.attempt(access, IfMissing::Create, &mut work);
        }
        if matches!(result, Err(IndexError::Locked)) {
            self.locked_since.get_or_insert_with(Instant::now);
        } else {
            self.locked_since = None;
        }
        result
    }

    fn must_be_replaced(&self, error: &IndexError) -> bool {
        match error {
            IndexError::Damaged(_) => true,
            IndexError::Locked => {
                self.locked_since.is_some_and(|since| since.elapsed() > STOPPED_HOLDER_PATIENCE)
                    && self.database.as_ref().is_some_and(Database::is_held_by_stopped_process)
            }
            IndexError::Missing | IndexError::Failed(_) => false,
        }
    }

    fn attempt<T>(
        &mut self,
        access: Access,
        if_missing: IfMissing,
        work: &mut impl FnMut(Transaction) -> Result<T>,
    ) -> Result<T> {
        let database = match self.database.take().filter(Database::is_current) {
            Some(database) => database,
            None if if_missing == IfMissing::Fail && database::stat(&self.root).is_none() => {
                return Err(IndexError::Missing);
            }
            None => {
                create_private_directory(&self.root)?;
                Database::open(&self.root, self.user)?
            }
        };
        let database = self.database.insert(database);
        let result = database.begin(access, self.locked_since.is_none()).and_then(work);
        match result {
            // SQLite refuses to go on with a file that has been unlinked, which is no fault of the disk.
            Err(IndexError::Failed(_)) if !database.is_current() => Err(IndexError::Missing),
            result => result,
        }
    }
}
