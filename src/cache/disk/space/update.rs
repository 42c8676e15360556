//! One write to the index: it learns what others did to the directory, records this process's changes, and evicts.

use std::io::ErrorKind;
use std::ops::ControlFlow;

use rustix::fs::fstatvfs;

use super::database::{Result, Transaction};
use super::pending::Change;
use super::room::{self, Room};
use super::tables::{Row, UNREAD_GUESS};
use super::{Settings, SourceUsage};
use crate::cache::Key;
use crate::cache::disk::files::fingerprint;
use crate::cache::disk::pins::{self, Record};
use crate::cache::disk::volume::{MinFree, Usage};
use crate::cache::policy::RecentHits;
use crate::clock::wall_ns;

/// Bounds how long one eviction holds the lock.
const MAX_VICTIMS: usize = 2048;
/// A pause this long ends a job, on a mount that outlives its jobs.
const PAUSE_BETWEEN_JOBS_NS: u64 = 2_000_000_000;
/// Writes that exceed the quota within this time count as one.
const QUOTA_BURST_NS: u64 = 1_000_000_000;

/// What this process has read lately, as far as the eviction rule cares.
#[derive(Default)]
pub struct History {
    pub hits: RecentHits,
    period: u64,
    latest_use: u64,
}

impl History {
    pub fn begin_period(&mut self, now: u64) {
        self.period = now;
        self.latest_use = now;
    }

    fn note_uses(&mut self, changes: &[(Key, Change)]) {
        let times = changes.iter().filter_map(|(_, change)| change.last_used).filter(|time| *time > UNREAD_GUESS);
        let (Some(first), Some(last)) = (times.clone().min(), times.max()) else { return };
        if first.saturating_sub(self.latest_use) > PAUSE_BETWEEN_JOBS_NS {
            self.period = first;
        }
        self.latest_use = self.latest_use.max(last);
    }
}

/// When a write exceeded the quota, and what the cache took then.
#[derive(Clone, Copy)]
pub struct QuotaExceeded {
    pub time: u64,
    pub used: u64,
}

/// What an eviction is to free.
pub struct Shortfall {
    pub bytes: i128,
    pub files: i128,
    /// Freed too if there are victims enough.
    pub extra_bytes: u64,
    /// Only what was last used before then yields.
    pub cutoff: u64,
    /// The entry that needs the room. For its sake nothing is evicted unless that makes enough.
    pub writer: Option<Key>,
}

pub struct Update<'a> {
    pub transaction: Transaction<'a>,
    pub history: &'a mut History,
    pub settings: &'a Settings,
    /// Whether this process has added or removed files since the directories were last looked at.
    pub has_changed_files: bool,
}

pub fn measure(transaction: &Transaction, settings: &Settings) -> Result<Room> {
    let disk = fstatvfs(&transaction.files.root)?;
    let state = &transaction.tables.state;
    Ok(Room::of(settings.limits, settings.exempt_bytes, state, transaction.index_bytes()?, &disk, wall_ns()))
}

/// What an entry takes after the change, given what its files were found to take.
fn size_after(change: &Change, bytes_before: u64, found: Usage, bytes_in_flight: u64) -> u64 {
    let bytes = found.at_least(bytes_before.saturating_add(change.added_bytes));
    let is_large = found.files > 1;
    if !is_large || change.reserved_bytes == 0 {
        return bytes;
    }
    // Its files may already show writes that still hold their reservations, and those must not count twice.
    let without_unfinished = bytes.saturating_sub(bytes_in_flight);
    bytes_before.saturating_add(change.reserved_bytes).clamp(without_unfinished, bytes)
}

impl Update<'_> {
    /// Starts a scan if files have come or gone that the index will never hear of.
    pub fn notice_unlisted_changes(&mut self) {
        let Transaction { tables, files, users, .. } = &mut self.transaction;
        let state = &mut tables.state;
        let is_dead = |id: &u64| *id != self.settings.user && !users.is_alive(*id);
        let dead: Vec<u64> = state.allowances.keys().copied().filter(is_dead).collect();
        for id in dead {
            state.abandoned_bytes = state.abandoned_bytes.saturating_add(state.allowances.remove(&id).unwrap_or(0));
            state.begin_scan();
        }
        let expects_changes = self.has_changed_files || !state.allowances.is_empty();
        if state.is_scanning() || (state.is_counted && expects_changes) {
            return;
        }
        if !state.is_counted || state.directory_fingerprint != files.shards().fingerprint {
            state.is_counted = false;
            state.begin_scan();
        }
    }

    /// Copies the log of pins, if it has changed behind the index's back.
    pub fn catch_up_with_pins(&mut self) -> Result<()> {
        let found = self.pins_fingerprint();
        let Transaction { tables, files, .. } = &mut self.transaction;
        if found == tables.state.pins_fingerprint {
            return Ok(());
        }
        for (key, _) in tables.pins()? {
            tables.unpin(key)?;
        }
        for (key, size) in pins::read(files)? {
            tables.pin(key, size)?;
        }
        tables.state.pins_fingerprint = found;
        self.has_changed_files = true;
        Ok(())
    }

    fn pins_fingerprint(&self) -> u64 {
        self.transaction.files.stat_name(pins::LOG).map_or(0, |stat| fingerprint(&stat))
    }

    /// Changes the pins, in the index and in their log.
    pub fn change_pins(&mut self, records: &[Record]) -> Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let Transaction { tables, files, .. } = &mut self.transaction;
        for record in records {
            match *record {
                Record::Pin(key, size) => tables.pin(key, size)?,
                Record::Unpin(key) => tables.unpin(key)?,
            }
        }
        pins::append(files, records, tables.state.pins)?;
        self.transaction.tables.state.pins_fingerprint = self.pins_fingerprint();
        self.has_changed_files = true;
        Ok(())
    }

    /// `bytes_in_flight` are reserved for this process's writes that have not ended.
    pub fn record(&mut self, changes: &[(Key, Change)], bytes_in_flight: u64) -> Result<()> {
        self.history.note_uses(changes);
        let mut unpinned = Vec::new();
        for (key, change) in changes {
            self.record_one(*key, change, bytes_in_flight)?;
            if change.was_replaced && self.transaction.tables.is_pinned(*key)? {
                unpinned.push(Record::Unpin(*key));
            }
        }
        let tables = &mut self.transaction.tables;
        let excess = tables.state.ghosts.saturating_sub(room::max_ghosts(&tables.state));
        if excess > 0 {
            tables.forget_ghosts(excess)?;
        }
        self.change_pins(&unpinned)
    }

    fn record_one(&mut self, key: Key, change: &Change, bytes_in_flight: u64) -> Result<()> {
        let Transaction { tables, files, .. } = &mut self.transaction;
        if let Some(ghost) = change.ghost {
            tables.set_ghost(key, ghost)?;
        }
        if change.last_used.is_none() && !change.has_changed_files() {
            return Ok(());
        }
        let old = tables.entry(key)?;
        let mut new = old.unwrap_or(Row { last_used: UNREAD_GUESS, ..Row::default() });
        if change.has_changed_files() || (old.is_none() && change.was_found) {
            let entry = files.entry(key);
            if !entry.exists() {
                return old.map_or(Ok(()), |old| tables.remove_entry(key, old.bytes));
            }
            let bytes_before = if change.was_removed { 0 } else { new.bytes };
            new.bytes = size_after(change, bytes_before, entry.usage(), bytes_in_flight);
        } else if old.is_none() {
            return Ok(());
        }
        if let Some(time) = change.last_used {
            if change.was_hit && new.last_used > UNREAD_GUESS {
                self.history.hits.note(new.period, time);
            }
            new.last_used = if change.was_replaced { time } else { time.max(new.last_used) };
            new.period = self.history.period;
        }
        if let Some(source) = &change.source {
            new.source = tables.source_id(source)?;
        }
        tables.set_entry(key, old, new)
    }

    /// The cache gives some of its room back to its owner.
    pub fn lower_cap(&mut self, exceeded: QuotaExceeded) {
        let state = &mut self.transaction.tables.state;
        if exceeded.time.abs_diff(state.quota_exceeded) > QUOTA_BURST_NS {
            let is_default_directory = self.settings.limits.min_free == MinFree::HalfOfRoom;
            let given_back = if is_default_directory { exceeded.used / 2 } else { exceeded.used / 4 };
            state.quota_cap = exceeded.used - given_back;
            state.quota_exceeded = exceeded.time;
        }
    }

    pub fn measure(&self) -> Result<Room> {
        measure(&self.transaction, self.settings)
    }

    /// Evicts until the limits hold, as after a neighbour filled the disk or a remount with a lower cap. False if it
    /// stopped early with more to evict.
    pub fn trim(&mut self, room: &mut Room) -> Result<bool> {
        if !room.is_exceeded() {
            return Ok(true);
        }
        let shortfall =
            Shortfall { bytes: -room.bytes, files: -room.files, extra_bytes: 0, cutoff: u64::MAX, writer: None };
        Ok(self.evict(&shortfall, room)? < MAX_VICTIMS)
    }

    /// Returns how many entries it removed.
    pub fn evict(&mut self, shortfall: &Shortfall, room: &mut Room) -> Result<usize> {
        let Transaction { tables, files, .. } = &mut self.transaction;
        let wanted_bytes = shortfall.bytes + i128::from(shortfall.extra_bytes);
        let mut victims = Vec::new();
        let mut bytes = 0;
        tables.each_victim(shortfall.cutoff, |key, size| {
            if Some(key) == shortfall.writer {
                return ControlFlow::Continue(());
            }
            let has_enough = bytes >= shortfall.bytes && victims.len() as i128 >= shortfall.files;
            // A large entry is not evicted merely to fill a batch.
            if victims.len() == MAX_VICTIMS || (has_enough && bytes + i128::from(size) > wanted_bytes) {
                return ControlFlow::Break(());
            }
            victims.push((key, size));
            bytes += i128::from(size);
            ControlFlow::Continue(())
        })?;
        // A full batch goes even if it is not enough, or a cache of small files would never make room.
        if shortfall.writer.is_some() && bytes < shortfall.bytes && victims.len() < MAX_VICTIMS {
            return Ok(0);
        }
        // All files go before any row does, since on a full disk only that makes room for the journal.
        self.has_changed_files |= !victims.is_empty();
        for (key, size) in &victims {
            let freed = files.entry(*key).remove()?;
            room.note_freed(*size, freed.files);
            if freed.files > 0 {
                (self.settings.on_eviction)();
            } else if !tables.state.is_scanning() {
                // Whoever removed this one may have removed more.
                tables.state.begin_scan();
            }
        }
        for (key, size) in &victims {
            tables.remove_entry(*key, *size)?;
        }
        Ok(victims.len())
    }

    pub fn usage_by_source(&self) -> Result<Vec<SourceUsage>> {
        self.transaction.tables.usage_by_source()
    }

    /// Takes the directories as they are for what the index describes.
    pub fn note_directories(&mut self) {
        let Transaction { tables, files, .. } = &mut self.transaction;
        let shards = files.shards();
        let pin_log = files.stat_name(pins::LOG).map_or(0, |stat| Usage::of(&stat).bytes);
        let root = rustix::fs::fstat(&files.root).map_or(0, |stat| Usage::of(&stat).bytes);
        tables.state.directory_bytes = shards.bytes + pin_log + root;
        tables.state.directory_fingerprint = shards.fingerprint;
        self.has_changed_files = false;
    }
}

/// Whether removing entries might let a write to the index succeed.
pub fn may_lack_room(error: &std::io::Error) -> bool {
    // SQLite reports an exceeded quota, or a journal that cannot be created, as any other failure.
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::Other)
}
