//! This process's connection to the index, which outlives damage, deletion, and a holder of the lock that is stopped.

use std::path::{Path, PathBuf};

use super::database::{self, Access, Database, IndexError, Result, Transaction};
use crate::cache::disk::volume::create_private_directory;

pub struct Index {
    root: PathBuf,
    user: u64,
    database: Option<Database>,
    /// Once the lock has not come in time, it is not waited for again until it has been had.
    is_locked_out: bool,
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
        Self { root: root.to_owned(), user, database: None, is_locked_out: false }
    }

    /// Runs `work` in a transaction. If the index turns out to be damaged, it runs again on an empty one.
    pub fn transact<T>(
        &mut self,
        access: Access,
        if_missing: IfMissing,
        mut work: impl FnMut(Transaction) -> Result<T>,
    ) -> Result<T> {
        let mut result = self.attempt(access, if_missing, &mut work);
        if let Err(IndexError::Damaged(cause)) = &result {
            log::warn!("the index of the cache in {} is damaged ({cause}); rebuilding it", self.root.display());
            if let Some(database) = self.database.take() {
                database.discard()?;
            }
            result = self.attempt(access, IfMissing::Create, &mut work);
        }
        let is_locked_out = matches!(result, Err(IndexError::Locked));
        if is_locked_out && !self.is_locked_out {
            log::warn!("storing nothing in {} while {}", self.root.display(), IndexError::Locked);
        }
        self.is_locked_out = is_locked_out;
        result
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
        let result = database.begin(access, !self.is_locked_out).and_then(work);
        match result {
            // SQLite refuses to go on with a file that has been unlinked, which is no fault of the disk.
            Err(IndexError::Failed(_)) if !database.is_current() => Err(IndexError::Missing),
            result => result,
        }
    }
}
