//! Keeps a cache directory within its limits, for the mounts that share one or for a server.
//!
//! One index, a SQLite file beside the entries, lists each entry's size and last use. The files stay the truth: a hit
//! only leaves a note in memory (`pending`), the notes are written in batches (`update`), and an index that is missing,
//! damaged or behind is put right in the background (`scan`).
//!
//! A process writes only within an *allowance* that the index holds against it (`admission`). So the limits hold
//! however many write at once, and whichever of them is killed or stopped.

mod admission;
mod database;
mod index;
mod maintain;
mod pending;
mod pinning;
mod room;
mod scan;
pub mod state;
mod tables;
mod update;
pub mod users;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::{Mutex, MutexGuard};

use admission::Grant;
pub use admission::{NoRoom, Written};
use database::{Access, IndexError, Result};
use index::{IfMissing, Index};
pub use maintain::{MAINTENANCE_INTERVAL, Urgency};
use pending::{Change, Pending};
pub use pinning::PinError;
pub use room::Limits;
use room::Room;
use state::State;
pub use tables::SourceUsage;
use update::{History, QuotaExceeded, Update};

use super::deadline::note_progress;
use super::recent::RecentKeys;
use crate::cache::Key;
use crate::cache::policy::Eviction;
use crate::clock::wall_ns;
use crate::stats::Tier;

/// For the thread of this process that is writing the index, which may itself be waiting for another process.
const WRITER_PATIENCE: Duration = Duration::from_secs(2);

pub struct Settings {
    pub limits: Limits,
    pub eviction: Eviction,
    /// How much of the index and the directories does not count against the cap.
    pub exempt_bytes: u64,
    pub on_eviction: fn(),
    /// This process's id among the [`users`].
    user: u64,
}

impl Settings {
    pub fn new(limits: Limits, eviction: Eviction) -> Self {
        Self { limits, eviction, exempt_bytes: 0, on_eviction: || (), user: users::new_id() }
    }
}

pub struct Space {
    root: PathBuf,
    settings: Settings,
    opened: u64,
    writer: Mutex<Writer>,
    pending: Pending,
    /// What this process may still write without asking the index.
    allowance: AtomicU64,
    summary: ArcSwap<Summary>,
    unlisted_entries: AtomicU64,
    refused_passes: RecentKeys,
    /// Whether `pending` holds changes that make room, or that put an entry first in the queue.
    has_urgent_changes: AtomicBool,
    needs_scan: AtomicBool,
    /// Until the index has heard of it.
    quota_exceeded: Mutex<Option<QuotaExceeded>>,
}

/// What only one thread at a time may use.
struct Writer {
    index: Index,
    history: History,
    /// What the index holds against this process.
    granted: u64,
    schedule: maintain::Schedule,
}

/// What the index said when this process last wrote it, for the questions that must do no I/O.
#[derive(Default)]
struct Summary {
    state: State,
    index_bytes: u64,
    used: u64,
    free_bytes: u64,
    /// Of the first entry to be evicted. 0 if unknown, so that a write comes and finds out.
    oldest_use: u64,
}

impl Space {
    /// Does no I/O yet. Someone must call [`Space::maintain`] from now on.
    pub fn new(root: &Path, settings: Settings) -> Self {
        let index = Index::new(root, settings.user);
        Self {
            root: root.to_owned(),
            settings,
            opened: wall_ns(),
            writer: Mutex::new(Writer { index, history: History::default(), granted: 0, schedule: Default::default() }),
            pending: Pending::default(),
            allowance: AtomicU64::new(0),
            summary: ArcSwap::default(),
            unlisted_entries: AtomicU64::new(0),
            refused_passes: RecentKeys::default(),
            has_urgent_changes: AtomicBool::new(false),
            needs_scan: AtomicBool::new(false),
            quota_exceeded: Mutex::default(),
        }
    }

    /// Records a read that the disk served. A listing is no sign of which data a job reads. No I/O.
    pub fn note_hit(&self, key: Key, is_data: bool, source: Option<Arc<Path>>) {
        let last_used = Some(wall_ns());
        self.pending.add(key, Change { last_used, was_hit: is_data, was_found: true, source, ..Change::default() });
    }

    /// Records a read that a faster tier served. No I/O.
    pub fn touch(&self, key: Key) {
        self.pending.add(key, Change { last_used: Some(wall_ns()), was_hit: true, ..Change::default() });
    }

    /// Unpins a replaced version, and makes it the first to be evicted unless it is read again. No I/O.
    pub fn demote(&self, key: Key) {
        self.pending.add(key, Change::replaced());
        self.has_urgent_changes.store(true, Relaxed);
    }

    /// Records that the caller has unlinked the entry. No I/O.
    pub fn note_removed(&self, key: Key) {
        self.pending.add(key, Change { was_removed: true, ..Change::default() });
        self.has_urgent_changes.store(true, Relaxed);
    }

    /// Lowers the cap if the error is an exceeded quota, which the filesystem's free space does not show. No I/O.
    pub fn note_write_error(&self, error: &io::Error) {
        if error.kind() == io::ErrorKind::QuotaExceeded {
            let summary = self.summary.load();
            let granted = summary.state.allowances.get(&self.settings.user).copied().unwrap_or(0);
            let unlisted = granted.saturating_sub(self.allowance.load(Relaxed));
            self.quota_exceeded.lock().get_or_insert(QuotaExceeded { time: wall_ns(), used: summary.used + unlisted });
            self.has_urgent_changes.store(true, Relaxed);
        }
    }

    /// For when the directory is not as the index says. No I/O.
    pub fn request_scan(&self) {
        self.needs_scan.store(true, Relaxed);
        self.has_urgent_changes.store(true, Relaxed);
    }

    /// What could be stored without evicting anything. No I/O.
    pub fn free_bytes(&self) -> u64 {
        self.summary.load().free_bytes.saturating_add(self.allowance.load(Relaxed))
    }

    /// As of the last batch, and those that were written as new since. No I/O.
    pub fn entries(&self) -> u64 {
        self.summary.load().state.entries + self.unlisted_entries.load(Relaxed)
    }

    /// Whether the index is known to cover all that the directory holds. No I/O.
    pub fn is_counted(&self) -> bool {
        self.summary.load().state.is_counted
    }

    /// False if it has not come to that in time.
    pub fn wait_until_counted(&self, patience: Duration) -> bool {
        let began = Instant::now();
        while !self.is_counted() && began.elapsed() < patience {
            note_progress();
            std::thread::sleep(Duration::from_millis(2));
        }
        self.is_counted()
    }

    /// Reads every entry's row.
    pub fn usage_by_source(&self) -> io::Result<Vec<SourceUsage>> {
        Ok(self.update(&mut *self.lock()?, IfMissing::Create, |update, _| update.usage_by_source())?)
    }

    fn lock(&self) -> Result<MutexGuard<'_, Writer>> {
        let writer = self.writer.try_lock_for(WRITER_PATIENCE);
        note_progress();
        writer.ok_or(IndexError::Locked)
    }

    /// Writes all pending changes to the index, and runs `work` in the same transaction.
    fn update<T>(
        &self,
        writer: &mut Writer,
        if_missing: IfMissing,
        mut work: impl FnMut(&mut Update, &mut Grant) -> Result<T>,
    ) -> Result<T> {
        let Writer { index, history, granted, .. } = writer;
        let result = index.transact(Access::Write, if_missing, |transaction| {
            self.has_urgent_changes.store(false, Relaxed);
            let needs_scan = self.needs_scan.swap(false, Relaxed);
            let changes = self.pending.take();
            let has_changed_files = changes.iter().any(|(_, change)| change.has_changed_files());
            let used: u64 = changes.iter().map(|(_, change)| change.reserved_bytes).sum();
            let mut grant = Grant { total: granted.saturating_sub(used), returned: 0, spare: 0 };
            let mut update = Update { transaction, history, settings: &self.settings, has_changed_files };
            update.notice_unlisted_changes();
            if needs_scan {
                update.transaction.tables.state.begin_scan();
            }
            let outcome = self.complete(update, &changes, &mut grant, &mut work);
            if outcome.is_ok() {
                *granted = grant.total;
                self.allowance.fetch_add(grant.spare, Relaxed);
            } else {
                self.pending.put_back(changes);
                self.needs_scan.fetch_or(needs_scan, Relaxed);
                self.allowance.fetch_add(grant.returned, Relaxed);
            }
            outcome
        });
        if matches!(result, Err(IndexError::Missing)) {
            self.summary.store(Arc::default());
        }
        result
    }

    fn complete<T>(
        &self,
        mut update: Update,
        changes: &[(Key, Change)],
        grant: &mut Grant,
        work: &mut impl FnMut(&mut Update, &mut Grant) -> Result<T>,
    ) -> Result<T> {
        // A write that failed has changed its directory too.
        let held_allowance = update.transaction.tables.state.allowances.contains_key(&self.settings.user);
        update.catch_up_with_pins()?;
        update.record(changes, grant.total.saturating_sub(self.allowance.load(Relaxed)))?;
        if update.has_changed_files || held_allowance {
            update.note_directories();
        }
        self.book(&mut update, grant);
        let quota_exceeded = *self.quota_exceeded.lock();
        if let Some(exceeded) = quota_exceeded {
            update.lower_cap(exceeded);
        }
        let must_stop_writing = self.settings.limits.size.is_some() && !update.transaction.tables.state.is_counted;
        if must_stop_writing || quota_exceeded.is_some() {
            self.give_allowance_back(&mut update, grant);
        }

        let outcome = work(&mut update, grant)?;

        self.book(&mut update, grant);
        if update.has_changed_files {
            update.note_directories();
        }
        let room = update.measure()?;
        let summary = self.summarize(&update, &room)?;
        update.transaction.commit()?;
        if quota_exceeded.is_some() {
            *self.quota_exceeded.lock() = None;
        }
        Tier::Disk.set_used(room.used);
        self.summary.store(Arc::new(summary));
        self.unlisted_entries.fetch_sub(changes.iter().map(|(_, change)| change.new_entries).sum(), Relaxed);
        Ok(outcome)
    }

    fn summarize(&self, update: &Update, room: &Room) -> Result<Summary> {
        let tables = &update.transaction.tables;
        let may_write = tables.state.is_counted || self.settings.limits.size.is_none();
        let mut oldest_use = if tables.state.is_counted { tables.oldest_use(None)? } else { 0 };
        if !tables.state.allowances.is_empty() {
            // What is being written can be displaced too, and is not listed yet.
            oldest_use = oldest_use.min(wall_ns());
        }
        Ok(Summary {
            state: tables.state.clone(),
            index_bytes: update.transaction.index_bytes()?,
            used: room.used,
            free_bytes: if may_write { room.free_bytes() } else { 0 },
            oldest_use,
        })
    }

    fn give_allowance_back(&self, update: &mut Update, grant: &mut Grant) {
        let unused = self.allowance.swap(0, Relaxed);
        grant.returned += unused;
        grant.total = grant.total.saturating_sub(unused);
        self.book(update, grant);
    }

    fn book(&self, update: &mut Update, grant: &Grant) {
        let allowances = &mut update.transaction.tables.state.allowances;
        match grant.total {
            0 => allowances.remove(&self.settings.user),
            total => allowances.insert(self.settings.user, total),
        };
    }
}
