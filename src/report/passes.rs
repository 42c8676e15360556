//! Reduces opens and reads to passes over files, which is what the eviction policy counts.
//!
//! When there are too many to hold, files are sampled by a hash of their path, and each one kept
//! stands for those left out. Larger files are kept more often, so one huge file is never lost
//! among millions of small ones.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::ranges::Ranges;

pub const BLOCK_SIZE: u64 = 1 << 20;
const MAX_PASSES: usize = 1 << 20;
const MAX_FILES: usize = 100_000;
const MAX_RANGES: usize = 400_000;
/// A smaller sample would predict badly, so the replay ends early instead.
const MIN_FILES: usize = 4096;
/// The kernel's read-ahead requests finish out of order, by up to about this much.
const MAX_HOLES: u64 = 8 * BLOCK_SIZE;
/// No request or fetch comes near the upper end.
const PLAUSIBLE_LENGTHS: std::ops::RangeInclusive<u64> = 1..=1024 * BLOCK_SIZE;

/// One use of a file.
#[derive(Clone, Copy)]
pub struct Pass {
    pub file: u64,
    pub start_ns: i64,
    /// 0 for an open whose reads the page cache answered.
    pub bytes: u64,
    /// The part that no earlier pass had read.
    pub new_bytes: u64,
}

#[derive(Default)]
pub struct File {
    pub size: u64,
    /// What programs ever asked for.
    asked: Ranges,
    /// That, and what else of the file the source sent.
    stored: Ranges,
    /// Over the finished passes that read something.
    read_bytes: u64,
    read_passes: u64,
    current: Option<Current>,
}

#[derive(Clone, Copy)]
struct Current {
    start_ns: i64,
    from: u64,
    to: u64,
    returned_bytes: u64,
    new_bytes: u64,
}

#[derive(Default)]
pub struct Passes {
    pub files: HashMap<u64, File>,
    pub finished: Vec<Pass>,
    /// How many ranges the files hold between them.
    ranges: usize,
    /// One in two to this power of the small files is kept.
    pub thinning: u32,
    pub ended_early: bool,
}

impl File {
    pub fn asked_bytes(&self) -> u64 {
        self.asked.bytes()
    }

    /// What the source sends, and the cache keeps, for this many bytes that a program asks for.
    pub fn as_sent(&self, bytes: u64) -> u64 {
        let sent = (u128::from(bytes) * u128::from(self.stored.bytes())).checked_div(self.asked.bytes().into());
        sent.map_or(bytes, |sent| sent.try_into().unwrap_or(u64::MAX))
    }

    fn ranges(&self) -> usize {
        self.asked.count() + self.stored.count()
    }

    /// What an open that shows no reads is taken to have read: as much as the others did, or else the whole file.
    pub fn usual_bytes(&self) -> u64 {
        self.read_bytes.checked_div(self.read_passes).unwrap_or(self.size)
    }

    fn finish_pass(&mut self, file: u64) -> Option<Pass> {
        let Current { start_ns, returned_bytes: bytes, new_bytes, .. } = self.current.take()?;
        self.read_bytes += bytes;
        self.read_passes += u64::from(bytes > 0);
        Some(Pass { file, start_ns, bytes, new_bytes })
    }
}

impl Current {
    fn new(start_ns: i64) -> Self {
        Self { start_ns, from: 0, to: 0, returned_bytes: 0, new_bytes: 0 }
    }

    /// This pass with one more read, unless that repeats bytes or lies far away.
    fn extended(self, offset: u64, length: u64) -> Option<Self> {
        let from = if self.returned_bytes == 0 { offset } else { self.from.min(offset) };
        let (to, returned_bytes) = (self.to.max(offset + length), self.returned_bytes + length);
        ((to - from).checked_sub(returned_bytes)? <= MAX_HOLES).then_some(Self { from, to, returned_bytes, ..self })
    }
}

impl Passes {
    pub fn open(&mut self, name: impl Hash, start_ns: i64, size: u64) {
        let Some(key) = self.track(name, size) else { return };
        let file = self.files.entry(key).or_default();
        self.finished.extend(file.finish_pass(key));
        file.current = Some(Current::new(start_ns));
    }

    pub fn read(&mut self, name: impl Hash, start_ns: i64, file_size: u64, offset: u64, length: u64) {
        if !PLAUSIBLE_LENGTHS.contains(&length) {
            return;
        }
        let Some(key) = self.track(name, file_size.max(offset.saturating_add(length))) else { return };
        let file = self.files.entry(key).or_default();
        let current = file.current.and_then(|current| current.extended(offset, length));
        if current.is_none() {
            self.finished.extend(file.finish_pass(key));
        }
        let first = Current { from: offset, to: offset + length, returned_bytes: length, ..Current::new(start_ns) };
        self.ranges -= file.ranges();
        file.current.insert(current.unwrap_or(first)).new_bytes += file.asked.insert(offset..offset + length);
        file.stored.insert(offset..offset + length);
        self.ranges += file.ranges();
    }

    /// The source has sent this range, whether or not anyone asked for it.
    pub fn fetch(&mut self, name: impl Hash, offset: u64, length: u64) {
        if !PLAUSIBLE_LENGTHS.contains(&length) {
            return;
        }
        let Some(key) = self.track(name, offset.saturating_add(length)) else { return };
        let file = self.files.entry(key).or_default();
        self.ranges -= file.ranges();
        file.stored.insert(offset..offset + length);
        self.ranges += file.ranges();
    }

    /// Ends the passes under way, and puts all in order of time.
    pub fn finish(&mut self) {
        self.finished.extend(self.files.iter_mut().filter_map(|(&key, file)| file.finish_pass(key)));
        self.finished.sort_unstable_by_key(|pass| (pass.start_ns, pass.file));
    }

    /// How many files a kept one of this size stands for.
    pub fn weight(&self, size: u64) -> u64 {
        1 << halvings(self.thinning, size)
    }

    /// The file's key, if it is in the sample.
    fn track(&mut self, name: impl Hash, size: u64) -> Option<u64> {
        const MAX_FILE_SIZE: u64 = 1 << 43;
        self.make_room();
        // Unkeyed, so that a trace always gives the same report.
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let key = hasher.finish();
        if self.ended_early || !(1..=MAX_FILE_SIZE).contains(&size) || !is_kept(self.thinning, key, size) {
            return None;
        }
        let file = self.files.entry(key).or_default();
        file.size = file.size.max(size);
        Some(key)
    }

    fn make_room(&mut self) {
        while !self.ended_early
            && (self.finished.len() + self.files.len() >= MAX_PASSES
                || self.files.len() >= MAX_FILES
                || self.ranges >= MAX_RANGES)
        {
            if self.files.len() < 2 * MIN_FILES {
                self.ended_early = true;
                return;
            }
            self.thinning += 1;
            self.files.retain(|&key, file| is_kept(self.thinning, key, file.size));
            self.finished.retain(|pass| self.files.contains_key(&pass.file));
            self.ranges = self.files.values().map(File::ranges).sum();
        }
    }
}

fn halvings(thinning: u32, size: u64) -> u32 {
    thinning.saturating_sub((size / BLOCK_SIZE).checked_ilog2().unwrap_or(0))
}

fn is_kept(thinning: u32, key: u64, size: u64) -> bool {
    key.leading_zeros() >= halvings(thinning, size)
}
