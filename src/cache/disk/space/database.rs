//! The SQLite file that holds the index: opening it, locking it, and throwing it away when it is damaged.
//!
//! It keeps a rollback journal, which makes a kill harmless. A write-ahead log would need a mapped file, whose
//! truncation is a SIGBUS. Nothing is synced, since the index can be rebuilt.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, OpenFlags};
use rustix::fs::{OFlags, Stat};
use rustix::io::Errno;

use super::state::State;
use super::tables::{SCHEMA, Tables};
use super::users::Users;
use crate::cache::disk::deadline::note_progress;
use crate::cache::disk::files::{Files, identity};
use crate::cache::disk::locks::{holder_of, is_stopped};

const NAME: &str = "index-v1";
const JOURNAL: &str = "index-v1-journal";
const SETTINGS: &str = "PRAGMA synchronous = OFF; PRAGMA journal_mode = TRUNCATE; PRAGMA cache_size = -8192;
    PRAGMA temp_store = MEMORY; PRAGMA cell_size_check = ON;";
/// Longer than any transaction of a process that is running.
const LOCK_PATIENCE_MS: i32 = 1500;

#[derive(Debug, thiserror::Error)]
pub enum IndexError {
    #[error("another process keeps its index locked")]
    Locked,
    #[error("its index was deleted")]
    Missing,
    #[error("its index is damaged: {0}")]
    Damaged(String),
    #[error(transparent)]
    Failed(#[from] io::Error),
}

pub type Result<T> = std::result::Result<T, IndexError>;

impl From<rusqlite::Error> for IndexError {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::*;
        match error.sqlite_error_code() {
            Some(DatabaseBusy | DatabaseLocked) => Self::Locked,
            Some(DiskFull) => Errno::NOSPC.into(),
            // A damaged header can say so. On a disk that is read-only, the index then fails to be discarded.
            Some(ReadOnly) if error.sqlite_extended_error_code() == Some(rusqlite::ffi::SQLITE_READONLY) => {
                Self::Damaged(error.to_string())
            }
            Some(SystemIoFailure | CannotOpen | ReadOnly | PermissionDenied | OutOfMemory) => {
                Self::Failed(io::Error::other(format!("cannot use its index: {error}")))
            }
            _ => Self::Damaged(error.to_string()),
        }
    }
}

impl From<Errno> for IndexError {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno.into())
    }
}

impl From<IndexError> for io::Error {
    fn from(error: IndexError) -> Self {
        match error {
            IndexError::Failed(error) => error,
            error => io::Error::other(error),
        }
    }
}

pub struct Database {
    connection: Connection,
    pub files: Files,
    pub users: Users,
    path: PathBuf,
    identity: (u64, u64),
    is_set_up: bool,
}

/// Holds the index's lock. Dropped before [`Transaction::commit`], it changes nothing.
pub struct Transaction<'a> {
    pub tables: Tables<'a>,
    pub files: &'a Files,
    pub users: &'a Users,
    stored: Option<State>,
    inner: rusqlite::Transaction<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

pub fn stat(root: &Path) -> Option<Stat> {
    rustix::fs::lstat(root.join(NAME)).ok()
}

fn wait_for_lock(attempts: i32) -> bool {
    note_progress();
    std::thread::sleep(Duration::from_millis(1));
    attempts < LOCK_PATIENCE_MS
}

impl Database {
    /// Creates an empty index if there is none.
    pub fn open(root: &Path, user: u64) -> Result<Self> {
        let files = Files::open(root)?;
        let users = Users::join(&files, user)?;
        // SQLite would let others read it. One that exists must not be opened here: closing it drops our locks on it.
        match files.open_name(NAME, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL) {
            Ok(_) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        let identity = identity(&files.stat_name(NAME)?);
        let path = std::path::absolute(root)?;
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(path.join(NAME), flags)?;
        connection.set_prepared_statement_cache_capacity(32);
        Ok(Self { connection, files, users, path, identity, is_set_up: false })
    }

    /// Whether this is still the index that other processes find.
    pub fn is_current(&self) -> bool {
        stat(&self.path).is_some_and(|stat| identity(&stat) == self.identity) && self.users.is_current(&self.files)
    }

    /// Whether its lock is with a process that has been stopped, and so may keep it for hours.
    pub fn is_held_by_stopped_process(&self) -> bool {
        // Closing this drops our own locks on the index, but between transactions we have none.
        let Ok(file) = self.files.open_name(NAME, OFlags::RDWR) else { return false };
        holder_of(&file, &(0..i64::MAX as u64)).is_ok_and(|holder| holder.is_some_and(is_stopped))
    }

    /// Unlinks the index, unless another process has replaced it already.
    pub fn discard(self) -> io::Result<()> {
        if self.is_current() {
            self.files.remove_name(JOURNAL)?;
            self.files.remove_name(NAME)?;
        }
        Ok(())
    }

    pub fn begin(&mut self, access: Access, waits_for_lock: bool) -> Result<Transaction<'_>> {
        self.connection.busy_handler(waits_for_lock.then_some(wait_for_lock))?;
        if !self.is_set_up {
            self.set_up()?;
        }
        // A writer keeps readers out from the start, so that it cannot fail for a lock after it has unlinked entries.
        let behavior = match access {
            Access::Read => rusqlite::TransactionBehavior::Deferred,
            Access::Write => rusqlite::TransactionBehavior::Exclusive,
        };
        let inner = rusqlite::Transaction::new_unchecked(&self.connection, behavior)?;
        let stored = Tables::stored_state(&self.connection)?;
        let tables = Tables::new(&self.connection, stored.clone().unwrap_or_default());
        Ok(Transaction { tables, files: &self.files, users: &self.users, stored, inner })
    }

    fn set_up(&mut self) -> Result<()> {
        self.connection.execute_batch(SETTINGS)?;
        if !self.connection.table_exists(None, "state")? {
            // Or a cache that has shrunk would keep paying for its former index.
            self.connection.execute_batch("PRAGMA auto_vacuum = FULL")?;
            let creation = self.connection.transaction_with_behavior(rusqlite::TransactionBehavior::Exclusive)?;
            creation.execute_batch(SCHEMA)?;
            creation.commit()?;
        }
        self.is_set_up = true;
        Ok(())
    }
}

impl Transaction<'_> {
    pub fn index_bytes(&self) -> Result<u64> {
        Ok(self.files.stat_name(NAME)?.st_size as u64)
    }

    pub fn commit(self) -> Result<()> {
        if self.stored.as_ref() != Some(&self.tables.state) {
            self.tables.store_state()?;
        }
        Ok(self.inner.commit()?)
    }
}
