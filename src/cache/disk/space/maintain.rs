//! The work that no reader or writer waits for: writing batches, scanning, and yielding to a neighbour on the disk.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::database::{self, Access, IndexError, Result, Transaction};
use super::index::IfMissing;
use super::room::Room;
use super::update::{Update, may_lack_room};
use super::{Space, Writer};
use crate::cache::disk::files::fingerprint;
use crate::clock::wall_ns;

pub const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(250);
/// Other processes hear of a use this much later. A longer time would write each page of the index less often.
const BATCH_INTERVAL: Duration = Duration::from_secs(1);
/// How often an idle process looks for writers that died, and for files that came or went without a word.
const IDLE_INTERVAL: Duration = Duration::from_secs(10);
/// While somebody writes, such files go unnoticed, so a process that lives this long scans.
const SCAN_INTERVAL: Duration = Duration::from_secs(6 * 3600);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    CanWait,
    /// [`Space::maintain`] is to be called again at once.
    MoreToDo,
}

pub struct Schedule {
    last_batch: Option<Instant>,
    last_scan: Instant,
    index_fingerprint: Option<u64>,
}

impl Default for Schedule {
    fn default() -> Self {
        Self { last_batch: None, last_scan: Instant::now(), index_fingerprint: None }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Allowance {
    Keep,
    GiveBack,
}

impl Space {
    /// To be called every [`MAINTENANCE_INTERVAL`]. While nothing happens it makes two system calls.
    pub fn maintain(&self) -> io::Result<Urgency> {
        match self.do_what_is_due() {
            Err(IndexError::Locked | IndexError::Missing) => Ok(Urgency::CanWait),
            result => Ok(result?),
        }
    }

    /// Tells the index all that this process has done, so that the process may end without leaving it a scan.
    pub fn flush(&self) -> io::Result<()> {
        match self.lock().and_then(|mut writer| self.write_batch(&mut writer, IfMissing::Fail, Allowance::GiveBack)) {
            Ok(_) | Err(IndexError::Missing) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Scans the whole directory before it returns if the index needs that, and keeps to no limit.
    pub fn bring_up_to_date(&self) -> io::Result<()> {
        self.update(&mut *self.lock()?, IfMissing::Create, |_, _| Ok(()))?;
        while self.summary.load().state.is_scanning() {
            self.scan_one_shard()?;
            self.update(&mut *self.lock()?, IfMissing::Create, |_, _| Ok(()))?;
        }
        Ok(())
    }

    fn do_what_is_due(&self) -> Result<Urgency> {
        let mut writer = self.lock()?;
        if writer.schedule.last_scan.elapsed() > SCAN_INTERVAL {
            writer.schedule.last_scan = Instant::now();
            self.request_scan();
        }
        let mut urgency = Urgency::CanWait;
        if self.is_batch_due(&writer) {
            let if_missing = if writer.schedule.last_batch.is_none() { IfMissing::Create } else { IfMissing::Fail };
            let is_writing = !self.pending.written_keys().is_empty();
            let allowance = if is_writing { Allowance::Keep } else { Allowance::GiveBack };
            writer.schedule.last_batch = Some(Instant::now());
            let written = self.write_batch(&mut writer, if_missing, allowance);
            writer.schedule.index_fingerprint = database::stat(&self.root).as_ref().map(fingerprint);
            // Tried until it works, so that an index which a stopped process holds is replaced.
            self.has_urgent_changes.fetch_or(matches!(written, Err(IndexError::Locked)), Relaxed);
            urgency = written?;
        }
        drop(writer);
        if self.summary.load().state.is_scanning() {
            self.scan_one_shard()?;
            // The scan may have ended elsewhere, or found more than the limits allow.
            self.has_urgent_changes.store(true, Relaxed);
            return Ok(Urgency::MoreToDo);
        }
        Ok(urgency)
    }

    fn is_batch_due(&self, writer: &Writer) -> bool {
        let Some(last_batch) = writer.schedule.last_batch else { return true };
        if self.has_urgent_changes.load(Relaxed) || last_batch.elapsed() >= IDLE_INTERVAL || self.must_yield() {
            return true;
        }
        if last_batch.elapsed() < BATCH_INTERVAL {
            return false;
        }
        let has_index_changed =
            database::stat(&self.root).as_ref().map(fingerprint) != writer.schedule.index_fingerprint;
        has_index_changed || writer.granted > 0 || !self.pending.is_empty() || self.has_gained_room()
    }

    /// The room by the last batch and the disk's free space of now.
    fn estimate_room(&self) -> Option<Room> {
        let disk = rustix::fs::statvfs(&self.root).ok()?;
        let summary = self.summary.load();
        let settings = &self.settings;
        Some(Room::of(settings.limits, settings.exempt_bytes, &summary.state, summary.index_bytes, &disk, wall_ns()))
    }

    fn must_yield(&self) -> bool {
        let has_something_to_give = self.entries() > 0 || self.allowance.load(Relaxed) > 0;
        has_something_to_give && self.estimate_room().is_some_and(|room| room.is_exceeded())
    }

    /// Whether a neighbour has left, so that what [`Space::free_bytes`] says is far too little.
    fn has_gained_room(&self) -> bool {
        self.is_counted() && self.estimate_room().is_some_and(|room| room.free_bytes() / 2 > self.free_bytes())
    }

    fn write_batch(&self, writer: &mut Writer, if_missing: IfMissing, allowance: Allowance) -> Result<Urgency> {
        let written = self.update(writer, if_missing, |update, grant| {
            let mut room = update.measure()?;
            if allowance == Allowance::GiveBack || room.is_exceeded() {
                self.give_allowance_back(update, grant);
            }
            update.trim(&mut room)
        });
        let is_trimmed = match written {
            Err(IndexError::Failed(error)) if may_lack_room(&error) => {
                if !self.trim_without_recording(writer)? {
                    self.has_urgent_changes.fetch_or(self.quota_exceeded.lock().is_some(), Relaxed);
                    return Err(error.into());
                }
                false
            }
            written => written?,
        };
        self.has_urgent_changes.fetch_or(!is_trimmed, Relaxed);
        Ok(if is_trimmed { Urgency::CanWait } else { Urgency::MoreToDo })
    }

    /// For a disk so full that nothing can be written until entries have gone. False if there was nothing to evict.
    fn trim_without_recording(&self, writer: &mut Writer) -> Result<bool> {
        let Writer { index, history, .. } = writer;
        index.transact(Access::Write, IfMissing::Fail, |transaction| {
            let mut update = Update { transaction, history, settings: &self.settings, has_changed_files: false };
            let quota_exceeded = *self.quota_exceeded.lock();
            if let Some(exceeded) = quota_exceeded {
                update.lower_cap(exceeded);
            }
            let mut room = update.measure()?;
            let lacks_room = room.is_exceeded() || quota_exceeded.is_some();
            update.trim(&mut room)?;
            if !update.has_changed_files {
                if lacks_room {
                    self.remove_some_unlisted(&update.transaction)?;
                }
                return Ok(false);
            }
            update.note_directories();
            update.transaction.commit()?;
            Ok(true)
        })
    }

    /// What filled the disk may be the very writes that the index has no room to list.
    fn remove_some_unlisted(&self, transaction: &Transaction) -> Result<()> {
        let mut unlisted = Vec::new();
        for key in self.pending.written_keys() {
            let entry = transaction.files.entry(key);
            if entry.exists() && transaction.tables.entry(key)?.is_none() && !transaction.tables.is_pinned(key)? {
                unlisted.push(entry);
            }
        }
        let count = unlisted.len().div_ceil(4);
        for entry in unlisted.into_iter().take(count) {
            entry.remove()?;
        }
        Ok(())
    }
}
