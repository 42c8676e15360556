//! Room for one write: from this process's allowance, from the free room, or by evicting what the write may displace.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::database::{Access, IndexError, Result, Transaction};
use super::index::IfMissing;
use super::pending::Change;
use super::room::{FILES_PER_WRITE, Room};
use super::tables::{GhostRow, UNREAD_GUESS};
use super::update::{History, Shortfall, Update, measure};
use super::{Space, Writer};
use crate::cache::Key;
use crate::cache::policy::Eviction;
use crate::cache::store::Admission;
use crate::clock::wall_ns;

/// Long enough for a new or a small cache to be counted.
const COUNT_PATIENCE: Duration = Duration::from_secs(1);
/// The ranks of a job that all read one file at once make one pass over it between them.
const SAME_PASS_NS: u64 = 1_000_000_000;
/// A prefetch is one pass over all its files.
const ANY_FILE: Key = Key([0; 16]);

#[derive(Debug, thiserror::Error)]
pub enum NoRoom {
    #[error("no room within {0}")]
    Full(&'static str),
    #[error("{0}")]
    Unavailable(String),
    #[error(transparent)]
    Failed(io::Error),
}

impl From<IndexError> for NoRoom {
    fn from(error: IndexError) -> Self {
        match error {
            IndexError::Failed(error) => Self::Failed(error),
            error => Self::Unavailable(error.to_string()),
        }
    }
}

#[derive(Clone, Copy)]
struct Request {
    key: Key,
    bytes: u64,
    admission: Admission,
}

enum Answer {
    Granted,
    Full(&'static str),
    NotCounted,
}

/// A write that has been made.
pub struct Written {
    pub key: Key,
    /// What [`Space::reserve`] set aside for it.
    pub reserved_bytes: u64,
    /// What it added at least.
    pub added_bytes: u64,
    /// Whether it is known to have added an entry.
    pub is_new: bool,
    /// Whether it counts as a use. An entry that has had none is evicted first.
    pub is_wanted: bool,
    pub source: Option<Arc<Path>>,
}

impl Written {
    /// A write that added nothing worth counting.
    pub fn nothing(key: Key) -> Self {
        Self { key, reserved_bytes: 0, added_bytes: 0, is_new: false, is_wanted: false, source: None }
    }
}

fn fits(room: &Room, bytes: u64) -> bool {
    room.files >= FILES_PER_WRITE && room.bytes_for_writes() >= i128::from(bytes)
}

impl Space {
    /// Sets `bytes` aside, which must then go to [`Space::note_written`] or back to [`Space::release`].
    pub fn reserve(&self, key: Key, bytes: u64, admission: Admission) -> std::result::Result<(), NoRoom> {
        if self.take_from_allowance(bytes) {
            return Ok(());
        }
        let request = Request { key, bytes, admission };
        let mut answer = self.ask_index(request)?;
        if matches!(answer, Answer::NotCounted) && self.wait_until_counted(COUNT_PATIENCE) {
            answer = self.ask_index(request)?;
        }
        match answer {
            Answer::Granted => Ok(()),
            Answer::Full(limit) => Err(NoRoom::Full(limit)),
            Answer::NotCounted => Err(NoRoom::Unavailable("what it holds is still being counted".into())),
        }
    }

    pub fn release(&self, bytes: u64) {
        self.allowance.fetch_add(bytes, Relaxed);
    }

    pub fn note_written(&self, written: Written) {
        let change = Change {
            last_used: written.is_wanted.then(wall_ns),
            was_written: true,
            new_entries: written.is_new.into(),
            added_bytes: written.added_bytes,
            reserved_bytes: written.reserved_bytes,
            source: written.source,
            ..Change::default()
        };
        self.unlisted_entries.fetch_add(change.new_entries, Relaxed);
        self.pending.add(written.key, change);
    }

    /// Whether [`Space::reserve`] may succeed. No I/O.
    pub fn may_admit(&self, key: Key, bytes: u64, admission: Admission) -> bool {
        if bytes <= self.free_bytes() {
            return true;
        }
        if self.settings.limits.size.is_some_and(|cap| bytes > cap) {
            return false;
        }
        let oldest_use = self.summary.load().oldest_use;
        let cutoff = match admission {
            // What is old enough to yield may be too little, which only a write finds out.
            Admission::Displace { before } if self.refused_passes.contains(ANY_FILE, before) => return false,
            Admission::Displace { before } => before,
            Admission::Policy { pass } if self.refused_passes.contains(key, pass) => UNREAD_GUESS + 1,
            Admission::Policy { .. } => u64::MAX,
        };
        oldest_use < cutoff
    }

    fn take_from_allowance(&self, bytes: u64) -> bool {
        self.allowance.try_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_ok()
    }

    fn ask_index(&self, request: Request) -> Result<Answer> {
        let mut writer = self.lock()?;
        // Whoever held the lock may have renewed it.
        if self.take_from_allowance(request.bytes) {
            return Ok(Answer::Granted);
        }
        let answer = match self.refuse_by_reading(&mut writer, request)? {
            Some(refusal) => refusal,
            None => self.update(&mut writer, IfMissing::Create, |update, grant| self.admit(update, grant, request))?,
        };
        match (&answer, request.admission) {
            (Answer::Full(_), Admission::Policy { pass }) => self.refused_passes.insert(request.key, pass),
            (Answer::Full(_), Admission::Displace { before }) if before < u64::MAX => {
                self.refused_passes.insert(ANY_FILE, before)
            }
            _ => {}
        }
        Ok(answer)
    }

    /// A full cache refuses most of what it is offered, which must not cost a write to the index each time.
    fn refuse_by_reading(&self, writer: &mut Writer, request: Request) -> Result<Option<Answer>> {
        // The index is behind on this process's own writes, or on entries that it has put first in the queue.
        if writer.granted > 0 || self.has_urgent_changes.load(Relaxed) {
            return Ok(None);
        }
        let Writer { index, history, .. } = writer;
        index.transact(Access::Read, IfMissing::Create, |transaction| {
            let room = measure(&transaction, &self.settings)?;
            if !transaction.tables.state.is_counted || fits(&room, request.bytes) {
                return Ok(None);
            }
            let cutoff = self.cutoff(&transaction, history, request)?;
            if transaction.tables.oldest_use(Some(request.key))? < cutoff {
                return Ok(None);
            }
            Ok(Some(Answer::Full(room.limit)))
        })
    }

    fn admit(&self, update: &mut Update, grant: &mut Grant, request: Request) -> Result<Answer> {
        if self.settings.limits.size.is_some() && !update.transaction.tables.state.is_counted {
            return Ok(Answer::NotCounted);
        }
        self.give_allowance_back(update, grant);
        let mut room = update.measure()?;
        if !fits(&room, request.bytes) {
            let shortfall = Shortfall {
                bytes: i128::from(request.bytes) - room.bytes_for_writes(),
                files: FILES_PER_WRITE - room.files,
                extra_bytes: room.batch_bytes(),
                cutoff: self.cutoff(&update.transaction, update.history, request)?,
                writer: Some(request.key),
            };
            update.evict(&shortfall, &mut room)?;
        }
        if !fits(&room, request.bytes) {
            return Ok(Answer::Full(room.limit));
        }
        grant.spare = room.allowance_beyond(request.bytes);
        grant.total += request.bytes + grant.spare;
        Ok(Answer::Granted)
    }

    /// Notes that the request found the cache full. Returns the time before which an entry must have been last used
    /// to yield to it.
    fn cutoff(&self, transaction: &Transaction, history: &mut History, request: Request) -> Result<u64> {
        let Transaction { tables, files, .. } = transaction;
        history.begin_period(wall_ns());
        if tables.entry(request.key)?.is_some() && !files.entry(request.key).exists() {
            // Whoever removed this one may have removed more.
            self.request_scan();
        }
        let pass = match request.admission {
            _ if tables.is_pinned(request.key)? => return Ok(u64::MAX),
            Admission::Displace { before } => return Ok(before),
            Admission::Policy { .. } if self.settings.eviction == Eviction::Lru => return Ok(u64::MAX),
            Admission::Policy { pass } => pass,
        };
        let mut row = match self.pending.ghost(request.key) {
            Some(row) => row,
            None => tables.ghost(request.key)?.unwrap_or_default(),
        };
        if self.is_new_pass(row, pass) {
            row.ghost.note_pass(pass);
            row.reader = self.settings.user as u32;
            self.pending.add(request.key, Change { ghost: Some(row), ..Change::default() });
        }
        Ok(row.ghost.cutoff(&history.hits).max(UNREAD_GUESS + 1))
    }

    fn is_new_pass(&self, row: GhostRow, pass: u64) -> bool {
        let latest = row.ghost.latest_pass();
        let is_by_another_rank = row.reader != self.settings.user as u32 && latest > self.opened;
        pass > latest && !(is_by_another_rank && pass - latest < SAME_PASS_NS)
    }
}

/// This process's allowance during one update. It takes effect only if that is committed.
pub struct Grant {
    /// What the index is to hold against this process: the unused allowance, and writes that it does not list yet.
    pub total: u64,
    /// The unused allowance that this update took back.
    pub returned: u64,
    /// What it adds to the unused allowance.
    pub spare: u64,
}
