//! Keeping the limits: room is reserved before each write, and made by evicting whole entries.

use std::collections::HashSet;
use std::fs::File;
use std::io::Result;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use parking_lot::{Condvar, Mutex};
use rustix::fs::fstatvfs;

use super::directory::{Directory, Usage};
use crate::cache::Key;
use crate::cache::policy::{Eviction, Policy};
pub use crate::cache::store::Admission;
use crate::clock::wall_ns;
use crate::stats::Tier;

/// How stale an entry's time on disk may get while no other process looks at it.
const LONE_TOUCH_INTERVAL_NS: u64 = 3600 * 1_000_000_000;
const RESERVE_ATTEMPTS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub size: Option<u64>,
    pub min_free: MinFree,
}

/// What the cache leaves free. It leaves the same share of the inodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MinFree {
    Bytes(u64),
    Share(f64),
    /// 5% of the disk, at most 10 GiB.
    Default,
}

impl MinFree {
    /// On a disk of this size.
    pub fn bytes(self, capacity: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Share(share) => (capacity as f64 * share) as u64,
            Self::Default => (capacity / 20).min(10 << 30),
        }
    }
}

pub struct Space {
    limits: Limits,
    /// The entries that this process knows of. Never held across I/O.
    policy: Mutex<Policy<Key>>,
    /// Held while making room, so that two writers do not both evict for the same shortfall. Taken before `policy`.
    admitting: Mutex<()>,
    reserved: AtomicU64,
    free: AtomicU64,
    is_shared: AtomicBool,
    /// Whether the ledger can be believed, which an absent or damaged one cannot until a scan.
    is_counted: Mutex<bool>,
    counted: Condvar,
    pub was_full: AtomicBool,
    pub in_doubt: AtomicBool,
}

/// Room for one write, given back unless it is committed.
pub struct Room<'a> {
    space: &'a Space,
    directory: &'a Directory,
    key: Key,
    reserved: u64,
    taken: u64,
}

impl Space {
    pub fn new(limits: Limits, eviction: Eviction, directory: Option<&Directory>) -> Self {
        Self {
            limits,
            policy: Mutex::new(Policy::new(eviction)),
            admitting: Mutex::new(()),
            reserved: AtomicU64::new(0),
            free: AtomicU64::new(limits.size.unwrap_or(u64::MAX)),
            is_shared: AtomicBool::new(directory.is_some_and(|directory| directory.ledger.is_shared())),
            is_counted: Mutex::new(directory.is_some_and(|directory| directory.ledger.is_credible())),
            counted: Condvar::new(),
            was_full: AtomicBool::new(false),
            in_doubt: AtomicBool::new(true),
        }
    }

    pub fn contains(&self, key: Key) -> bool {
        self.policy.lock().last_used(key).is_some()
    }

    pub fn free_bytes(&self) -> u64 {
        self.free.load(Relaxed)
    }

    pub fn demote(&self, key: Key) {
        let mut policy = self.policy.lock();
        if policy.last_used(key).is_some() {
            policy.remove(key);
            policy.insert(key, 0, 0);
        }
    }

    pub fn would_admit(&self, key: Key, bytes: u64, admission: Admission) -> bool {
        if bytes + 8192 <= self.free_bytes() {
            return true;
        }
        self.was_full.store(true, Relaxed);
        let mut policy = self.policy.lock();
        let cutoff = match admission {
            Admission::Policy { pass } => policy.claim(key, pass),
            Admission::Displace { before } => before,
        };
        policy.victim(cutoff, Some(key)).is_some()
    }

    pub fn touch(&self, key: Key) {
        self.policy.lock().touch(key, wall_ns());
    }

    /// `file` is the one whose modification time tells other processes of the use.
    pub fn note_hit(&self, key: Key, usage: Usage, file: &File) {
        let now = wall_ns();
        self.policy.lock().insert(key, usage.bytes, now);
        if self.is_shared.load(Relaxed) || now.abs_diff(usage.last_used) > LONE_TOUCH_INTERVAL_NS {
            // Without it the entry only looks older than it is.
            let _ = file.set_modified(SystemTime::now());
        }
    }

    pub fn note_absent(&self, key: Key) {
        let mut policy = self.policy.lock();
        if policy.last_used(key).is_some() {
            policy.remove(key);
            self.doubt();
        }
    }

    /// Asks for a scan soon: the directory is not as we thought.
    pub fn doubt(&self) {
        self.in_doubt.store(true, Relaxed);
    }

    /// Holds writes back until a scan has counted the directory.
    pub fn distrust(&self) {
        *self.is_counted.lock() = false;
        self.doubt();
    }

    /// `None` if the entry is not to be stored.
    pub fn reserve<'a>(
        &'a self,
        directory: &'a Directory,
        key: Key,
        bytes: u64,
        admission: Admission,
    ) -> Result<Option<Room<'a>>> {
        if self.limits.size.is_some_and(|cap| bytes > cap || !self.wait_until_counted()) {
            return Ok(None);
        }
        let claim = || match admission {
            Admission::Policy { pass } => self.policy.lock().claim(key, pass),
            Admission::Displace { before } => before,
        };
        let _turn = self.admitting.lock();
        for _ in 0..RESERVE_ATTEMPTS {
            if !self.make_room(directory, Some((key, bytes)), claim)? {
                break;
            }
            self.reserved.fetch_add(bytes, Relaxed);
            directory.ledger.add(bytes);
            let room = Room { space: self, directory, key, reserved: bytes, taken: 0 };
            // Another process may have taken the same room meanwhile.
            if self.limits.size.is_none_or(|cap| directory.ledger.total().bytes() <= cap) {
                return Ok(Some(room));
            }
        }
        Ok(None)
    }

    pub fn has_room(&self, directory: &Directory, bytes: u64) -> bool {
        matches!(self.excess(directory, Some(bytes)), Ok((0, 0)))
    }

    /// For a write over bytes that the entry has already.
    pub fn reuse<'a>(&'a self, directory: &'a Directory, key: Key) -> Room<'a> {
        Room { space: self, directory, key, reserved: 0, taken: 0 }
    }

    /// Evicts until the limits hold, as after a neighbour filled the disk or a remount with a lower cap.
    pub fn enforce(&self, directory: &Directory) -> Result<()> {
        self.is_shared.store(directory.ledger.is_shared(), Relaxed);
        if *self.is_counted.lock() {
            let _turn = self.admitting.lock();
            self.make_room(directory, None, || u64::MAX)?;
        }
        Tier::Disk.set_used(directory.ledger.total().bytes());
        Ok(())
    }

    fn wait_until_counted(&self) -> bool {
        let waiting = |is_counted: &mut bool| !*is_counted;
        !self.counted.wait_while_for(&mut self.is_counted.lock(), waiting, Duration::from_secs(1)).timed_out()
    }

    /// False if the limits cannot be met with what `claim` lets us evict.
    fn make_room(
        &self,
        directory: &Directory,
        writing: Option<(Key, u64)>,
        claim: impl FnOnce() -> u64,
    ) -> Result<bool> {
        let (mut bytes, mut files) = self.excess(directory, writing.map(|(_, bytes)| bytes))?;
        if (bytes, files) == (0, 0) {
            return Ok(true);
        }
        self.was_full.store(true, Relaxed);
        let claim = claim();
        // Counted down rather than measured again: some filesystems show freed space only later.
        while (bytes, files) != (0, 0) {
            let Some((victim, known_use)) = self.take_victim(claim, writing.map(|(key, _)| key)) else {
                return Ok(false);
            };
            let usage = directory.usage(victim);
            if usage.files == 0 {
                // Whoever removed it has made room already.
                self.doubt();
                (bytes, files) = self.excess(directory, writing.map(|(_, bytes)| bytes))?;
            } else if usage.last_used > known_use && usage.last_used <= wall_ns() {
                // Another process has used it since.
                self.policy.lock().insert(victim, usage.bytes, usage.last_used);
            } else {
                let freed = directory.remove(victim);
                (bytes, files) = (bytes.saturating_sub(freed.bytes), files.saturating_sub(freed.files));
            }
        }
        Ok(true)
    }

    fn take_victim(&self, claim: u64, spare: Option<Key>) -> Option<(Key, u64)> {
        let mut policy = self.policy.lock();
        let victim = policy.victim(claim, spare)?;
        let last_used = policy.last_used(victim)?;
        policy.remove(victim);
        Some((victim, last_used))
    }

    /// By how many bytes and files the limits are passed, or would be by a write of this size.
    fn excess(&self, directory: &Directory, write: Option<u64>) -> Result<(u64, u64)> {
        let disk = fstatvfs(&directory.root)?;
        let (capacity, reserved) = (disk.f_blocks * disk.f_frsize, self.reserved.load(Relaxed));
        let min_free = self.limits.min_free.bytes(capacity);
        let min_free_files = (disk.f_files as f64 * min_free as f64 / capacity.max(1) as f64) as u64;
        let (pending, new_files) = write.map_or((0, 0), |bytes| (reserved + bytes, 2));
        // Some filesystems have no fixed size, or no fixed number of inodes.
        let short_bytes = if capacity == 0 {
            0
        } else {
            min_free.saturating_add(pending).saturating_sub(disk.f_bavail * disk.f_frsize)
        };
        let short_files =
            if disk.f_files == 0 { 0 } else { min_free_files.saturating_add(new_files).saturating_sub(disk.f_favail) };
        let over_cap = self
            .limits
            .size
            .map_or(0, |cap| (directory.ledger.total().bytes() + write.unwrap_or(0)).saturating_sub(cap));
        let on_disk = if capacity == 0 { u64::MAX } else { (disk.f_bavail * disk.f_frsize).saturating_sub(min_free) };
        let under_cap = self.limits.size.map_or(u64::MAX, |cap| cap.saturating_sub(directory.ledger.total().bytes()));
        self.free.store(if short_files > 0 { 0 } else { on_disk.min(under_cap) }, Relaxed);
        Ok((short_bytes.max(over_cap), short_files))
    }

    pub fn evict(&self, directory: &Directory, key: Key) {
        self.policy.lock().remove(key);
        directory.remove(key);
    }

    /// Learns every entry, and corrects the ledger for crashes and for changes made behind our back.
    pub fn scan(&self, directory: &Directory) -> Result<()> {
        let (began, before) = (wall_ns(), directory.ledger.total());
        let reserved_before = self.reserved.load(Relaxed);
        let mut seen = HashSet::new();
        let found = directory.scan(|key, usage| {
            seen.insert(key);
            self.policy.lock().insert(key, usage.bytes, usage.last_used.min(wall_ns()));
        })?;
        self.policy.lock().retain(|key, last_used| last_used >= began || seen.contains(&key));

        // The scan may or may not have seen what changed during it, so it only gives bounds.
        let after = directory.ledger.total();
        let (changed, believed) = (after.since(before), after.added.wrapping_sub(after.removed) as i64);
        let least = found.saturating_sub(changed.removed) as i64;
        let most = found.saturating_add(changed.added).saturating_add(reserved_before).min(i64::MAX as u64) as i64;
        directory.ledger.add(least.saturating_sub(believed).max(0) as u64);
        directory.ledger.remove(believed.saturating_sub(most).max(0) as u64);

        *self.is_counted.lock() = true;
        self.counted.notify_all();
        Ok(())
    }
}

impl Room<'_> {
    /// The write took `bytes`, and the entry now has `entry_bytes` in all.
    pub fn commit(mut self, bytes: u64, entry_bytes: u64) {
        self.taken = bytes;
        self.space.policy.lock().insert(self.key, entry_bytes, wall_ns());
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        self.directory.ledger.add(self.taken.saturating_sub(self.reserved));
        self.directory.ledger.remove(self.reserved.saturating_sub(self.taken));
        self.space.reserved.fetch_sub(self.reserved, Relaxed);
    }
}
