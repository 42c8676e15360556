//! Keeping the limits: room is reserved before each write, and made by evicting whole entries.

mod priorities;

use std::fs::File;
use std::io::Result;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, UNIX_EPOCH};

use crossbeam_channel::{Receiver, Sender, unbounded};
use parking_lot::Mutex;
pub use priorities::PinError;
use rustc_hash::FxHashSet;
use rustix::fs::fstatvfs;

use super::directory::Directory;
use super::index::{DEMOTED, Index};
use super::ledger::Tally;
use super::pins::PinLog;
use super::volume::{Headroom, MinFree, Usage, at_least_zero};
use crate::cache::Key;
use crate::cache::policy::Eviction;
use crate::cache::store::Admission;
use crate::clock::wall_ns;
use crate::stats::Tier;

const SCAN_PATIENCE: Duration = Duration::from_secs(60);
const RESERVE_ATTEMPTS: usize = 4;
const FILES_PER_WRITE: i128 = 3;
/// Between two measurements a process takes at most this part of the free room, so many can do so at once.
const UNMEASURED_PART: u64 = 64;
const MAX_UNMEASURED_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub size: Option<u64>,
    /// The same share of the inodes is left free too.
    pub min_free: MinFree,
}

/// A replaced version, and whether it was pinned.
type Demotion = (Key, bool);

pub struct Space {
    limits: Limits,
    pub index: Index,
    /// Held while making room, so that two writers do not both evict for the same shortfall, and while pins change.
    /// Far from the limits, writers do without it.
    evicting: Mutex<PinLog>,
    /// Replaced versions that are still to be marked on disk.
    demotions: (Sender<Demotion>, Receiver<Demotion>),
    /// Held during a scan. What other processes had counted when the last one began.
    scanned: Mutex<Option<Tally>>,
    has_scanned: AtomicBool,
    opened: Instant,
    reserved: AtomicU64,
    /// The free room when it was last measured, less what this process has taken since.
    free: AtomicU64,
    /// What may be written before it is measured again.
    unmeasured: AtomicU64,
    is_shared: AtomicBool,
    /// Whether the ledger can be believed, which an absent or damaged one cannot until a scan.
    is_counted: AtomicBool,
    was_full: AtomicBool,
    needs_rescan: AtomicBool,
}

/// Room for one write, given back unless it is committed.
pub struct Room<'a> {
    space: &'a Space,
    directory: &'a Directory,
    key: Key,
    reserved: u64,
    taken: u64,
}

#[derive(Clone, Copy)]
struct Write {
    key: Key,
    bytes: u64,
    admission: Admission,
}

/// Takes up to `bytes`. False if there were fewer.
fn take(counter: &AtomicU64, bytes: u64) -> bool {
    counter.update(Relaxed, Relaxed, |left| left.saturating_sub(bytes)) >= bytes
}

impl Space {
    pub fn new(limits: Limits, eviction: Eviction) -> Self {
        Self {
            limits,
            index: Index::new(eviction),
            evicting: Mutex::default(),
            demotions: unbounded(),
            scanned: Mutex::default(),
            has_scanned: AtomicBool::new(false),
            opened: Instant::now(),
            reserved: AtomicU64::new(0),
            free: AtomicU64::new(0),
            unmeasured: AtomicU64::new(0),
            is_shared: AtomicBool::new(false),
            is_counted: AtomicBool::new(false),
            was_full: AtomicBool::new(false),
            needs_rescan: AtomicBool::new(true),
        }
    }

    /// Starts from what the ledger says, if it can be believed.
    pub fn adopt(&self, directory: &Directory) -> Result<()> {
        self.is_shared.store(directory.ledger.is_shared(), Relaxed);
        self.is_counted.store(directory.ledger.is_credible(), Relaxed);
        self.measure(directory, None).map(drop)
    }

    /// `file` is the one whose modification time tells other processes of the use.
    pub fn note_hit(&self, key: Key, usage: Usage, file: &File) {
        let now = wall_ns();
        self.index.insert(key, now);
        if self.is_shared.load(Relaxed) || usage.needs_touch(now) {
            // Without it the entry only looks older than it is.
            let _ = file.set_modified(UNIX_EPOCH + Duration::from_nanos(now));
        }
    }

    pub fn note_absent(&self, key: Key) {
        if self.index.remove(key) {
            self.request_rescan();
        }
    }

    /// For when the directory is not as we thought.
    pub fn request_rescan(&self) {
        self.needs_rescan.store(true, Relaxed);
    }

    pub fn block_writes_until_scan(&self) {
        self.is_counted.store(false, Relaxed);
        self.request_rescan();
    }

    pub fn needs_rescan(&self) -> bool {
        self.needs_rescan.load(Relaxed)
    }

    /// Whether a write has found too little room since the last scan.
    pub fn was_full(&self) -> bool {
        self.was_full.load(Relaxed)
    }

    pub fn free_bytes(&self) -> u64 {
        self.free.load(Relaxed)
    }

    /// Whether this much may have to displace entries, before the first scan has told which.
    pub fn awaits_scan_for(&self, bytes: u64) -> bool {
        let fits = bytes <= self.free_bytes() && (self.limits.size.is_none() || self.is_counted.load(Relaxed));
        !fits && !self.has_scanned.load(Relaxed) && self.opened.elapsed() < SCAN_PATIENCE
    }

    /// Whether [`Space::reserve`] is likely to succeed. The policy hears of the attempt just the same. No I/O.
    pub fn would_admit(&self, key: Key, bytes: u64, admission: Admission) -> bool {
        if bytes <= self.free_bytes() {
            return true;
        }
        self.was_full.store(true, Relaxed);
        self.limits.size.is_none_or(|cap| bytes <= cap)
            && self.index.victim(self.index.cutoff(key, admission), Some(key)).is_some()
    }

    /// `None` if the entry is not to be stored.
    pub fn reserve<'a>(
        &'a self,
        directory: &'a Directory,
        key: Key,
        bytes: u64,
        admission: Admission,
    ) -> Result<Option<Room<'a>>> {
        if self.limits.size.is_some_and(|cap| bytes > cap || !self.wait_until_counted(directory)) {
            return Ok(None);
        }
        if take(&self.unmeasured, bytes)
            && let Some(room) = self.take_room(directory, key, bytes)
        {
            return Ok(Some(room));
        }
        let Some(mut pins) = directory.watchdog.lock(&self.evicting) else { return Ok(None) };
        for _ in 0..RESERVE_ATTEMPTS {
            if !self.make_room(directory, &mut pins, Some(Write { key, bytes, admission }))? {
                break;
            }
            if let Some(room) = self.take_room(directory, key, bytes) {
                return Ok(Some(room));
            }
        }
        Ok(None)
    }

    /// `None` if another writer has taken the same room.
    fn take_room<'a>(&'a self, directory: &'a Directory, key: Key, bytes: u64) -> Option<Room<'a>> {
        self.reserved.fetch_add(bytes, Relaxed);
        take(&self.free, bytes);
        directory.ledger.add(bytes);
        let room = Room { space: self, directory, key, reserved: bytes, taken: 0 };
        self.limits.size.is_none_or(|cap| directory.ledger.total().bytes() <= cap).then_some(room)
    }

    /// For a write over bytes that the entry has already.
    pub fn reuse<'a>(&'a self, directory: &'a Directory, key: Key) -> Room<'a> {
        Room { space: self, directory, key, reserved: 0, taken: 0 }
    }

    /// Evicts until the limits hold, as after a neighbour filled the disk or a remount with a lower cap.
    pub fn enforce(&self, directory: &Directory) -> Result<()> {
        self.is_shared.store(directory.ledger.is_shared(), Relaxed);
        if self.is_counted.load(Relaxed)
            && let Some(mut pins) = directory.watchdog.lock(&self.evicting)
        {
            self.make_room(directory, &mut pins, None)?;
            self.measure(directory, None)?;
        }
        Tier::Disk.set_used(directory.ledger.total().bytes());
        Ok(())
    }

    fn wait_until_counted(&self, directory: &Directory) -> bool {
        let pause = |_| {
            std::thread::sleep(Duration::from_millis(2));
            self.is_counted.load(Relaxed).then_some(())
        };
        self.is_counted.load(Relaxed) || directory.watchdog.wait(Duration::from_secs(1), pause).is_some()
    }

    /// False if the limits cannot be met with what the write may displace.
    fn make_room(&self, directory: &Directory, pins: &mut PinLog, write: Option<Write>) -> Result<bool> {
        let (mut bytes, mut files) = self.measure(directory, write)?;
        if (bytes, files) == (0, 0) {
            return Ok(true);
        }
        self.was_full.store(true, Relaxed);
        self.publish_demotions(directory, pins);
        let _no_new_pins = directory.locks.share_pins();
        pins.catch_up(directory, &self.index)?;
        let cutoff = write.map_or(u64::MAX, |write| self.index.cutoff(write.key, write.admission));
        // Counted down rather than measured again: some filesystems show freed space only later.
        while (bytes, files) != (0, 0) {
            let Some((victim, known_use)) = self.index.victim(cutoff, write.map(|write| write.key)) else {
                return Ok(false);
            };
            self.index.remove(victim);
            let entry = directory.entry(victim);
            let usage = entry.usage();
            if usage.files == 0 {
                // Whoever removed it has made room already.
                self.request_rescan();
                (bytes, files) = self.measure(directory, write)?;
            } else if usage.last_used > known_use && usage.last_used <= wall_ns() {
                // Another process has used it since.
                self.index.insert(victim, usage.last_used);
            } else {
                let freed = entry.remove();
                self.note_freed(freed.bytes);
                (bytes, files) = (bytes.saturating_sub(freed.bytes), files.saturating_sub(freed.files));
            }
            directory.watchdog.note_progress();
        }
        Ok(true)
    }

    /// Renews the estimates. Gives by how many bytes and files the limits are passed, or would be by this write.
    fn measure(&self, directory: &Directory, write: Option<Write>) -> Result<(u64, u64)> {
        let disk = Headroom::of(&fstatvfs(&directory.root)?, self.limits.min_free);
        let under = |cap| i128::from(cap) - i128::from(directory.ledger.total().bytes());
        let mut under_cap = self.limits.size.map_or(i128::MAX, under);
        if self.limits.min_free == MinFree::HalfOfRoom {
            let free = Headroom::of(&fstatvfs(&directory.root)?, MinFree::Bytes(0)).bytes;
            under_cap = under_cap.min((free - i128::from(directory.ledger.total().bytes())) / 2);
        }
        let room = under_cap.min(disk.bytes - i128::from(self.reserved.load(Relaxed)));
        let short = match write {
            Some(write) => (i128::from(write.bytes) - room, FILES_PER_WRITE - disk.files),
            None => (-under_cap.min(disk.bytes), -disk.files),
        };
        let free = if disk.files < FILES_PER_WRITE { 0 } else { at_least_zero(room) };
        // No write takes less than a page for each of its files.
        let share = free.min(at_least_zero(disk.files * 4096)) / UNMEASURED_PART;
        self.free.store(free, Relaxed);
        self.unmeasured.store(if short.0 > 0 { 0 } else { share.min(MAX_UNMEASURED_BYTES) }, Relaxed);
        Ok((at_least_zero(short.0), at_least_zero(short.1)))
    }

    pub fn evict(&self, directory: &Directory, key: Key) {
        self.index.remove(key);
        self.note_freed(directory.entry(key).remove().bytes);
    }

    fn note_freed(&self, bytes: u64) {
        self.free.update(Relaxed, Relaxed, |free| free.saturating_add(bytes));
    }

    /// Learns every entry, and corrects the ledger for crashes and for changes made behind our back.
    pub fn scan(&self, directory: &Directory) -> Result<()> {
        self.scan_in_turn(directory, &mut self.scanned.lock())
    }

    #[cfg(test)]
    pub fn hold_scans_back(&self) -> impl Sized {
        self.scanned.lock()
    }

    fn scan_in_turn(&self, directory: &Directory, scanned: &mut Option<Tally>) -> Result<()> {
        self.needs_rescan.store(false, Relaxed);
        self.was_full.store(false, Relaxed);
        let (began, others, before) = (wall_ns(), directory.ledger.others(), directory.ledger.total());
        let reserved_before = self.reserved.load(Relaxed);
        let mut seen = FxHashSet::default();
        let learn = |key, usage: Usage| {
            seen.insert(key);
            self.index.insert(key, usage.last_used.min(wall_ns()));
            if usage.last_used == DEMOTED {
                self.index.demote(key);
            }
        };
        let found = directory.scan(learn).inspect_err(|_| self.request_rescan());
        self.has_scanned.store(true, Relaxed);
        let found = found?;
        self.index.retain(|key, last_used| last_used >= began || seen.contains(&key));

        // The scan may or may not have seen what changed during it, so it only gives bounds.
        let after = directory.ledger.total();
        let (changed, believed) = (after.since(before), after.added.wrapping_sub(after.removed) as i64);
        let least = found.saturating_sub(changed.removed) as i64;
        let most = found.saturating_add(changed.added).saturating_add(reserved_before).min(i64::MAX as u64) as i64;
        directory.ledger.add(least.saturating_sub(believed).max(0) as u64);
        directory.ledger.remove(believed.saturating_sub(most).max(0) as u64);

        *scanned = Some(others);
        self.is_counted.store(true, Relaxed);
        Ok(())
    }
}

impl Room<'_> {
    /// The write took `bytes`.
    pub fn commit(mut self, bytes: u64) {
        self.taken = bytes;
        self.space.index.insert(self.key, wall_ns());
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        let unused = self.reserved.saturating_sub(self.taken);
        self.directory.ledger.add(self.taken.saturating_sub(self.reserved));
        self.directory.ledger.remove(unused);
        self.space.note_freed(unused);
        self.space.reserved.fetch_sub(self.reserved, Relaxed);
    }
}
