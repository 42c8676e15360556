//! Predicts the disk tier's hit rate at other sizes, by replaying passes through the real eviction policy.
//!
//! Reads count as the bytes that the source sent for them. The cache starts empty, and nothing stands before it. A file that is partly resident hits in
//! proportion, which is exact for whole-file passes and right on average for scattered reads.

use std::collections::HashMap;

use serde::Serialize;

use super::passes::{BLOCK_SIZE, Passes};
use crate::cache::policy::{Eviction, Policy};

const PAGE_SIZE: u64 = 4096;
const ENTRY_HEADER_SIZE: u64 = 24;
/// The curve has a point at each eighth of the working set.
const STEPS: u64 = 8;
/// One epoch repeats a little too, such as an index that each worker reads.
const MIN_REPEATED_SHARE: f64 = 0.05;
/// Without opens, a use that the page cache served leaves no mark. It served few if nearly all came back.
const MIN_REREAD_SHARE: f64 = 0.9;
const MAX_DROPPED_SHARE: f64 = 0.05;

#[derive(Default, Serialize)]
pub struct WorkingSet {
    pub files: u64,
    pub bytes: u64,
    /// What the disk tier needs to hold all of it.
    pub disk_bytes: u64,
    /// The share of bytes that an earlier pass had read: the hit rate of a cache without a limit.
    pub repeated_share: f64,
    pub sampled: bool,
    /// Whether only the beginning of the trace was replayed.
    pub partial: bool,
}

/// Shares of all bytes read, first reads included.
#[derive(Serialize)]
pub struct Prediction {
    pub cache_size: u64,
    /// Under the policy that the traced mount had.
    pub hit_rate: f64,
    pub epoch_hit_rate: f64,
    pub lru_hit_rate: f64,
}

struct File {
    size: u64,
    weight: u64,
    /// The bytes read so far.
    seen: u64,
    /// The bytes read again, as often as they were.
    repeated: u64,
}

struct Use {
    file: u32,
    /// Since the first use, from 1, and never equal to another's.
    time_ns: u64,
    bytes: u64,
    /// The bytes among `bytes` that were read before, and how many had been in all.
    repeated: u64,
    seen_before: u64,
}

pub struct Replay {
    files: Vec<File>,
    uses: Vec<Use>,
    total_bytes: f64,
    pub working_set: WorkingSet,
}

impl File {
    /// The disk space of `bytes` of this file, and of those it stands for.
    fn cost(&self, bytes: u64) -> u64 {
        let overhead = if self.size <= BLOCK_SIZE { ENTRY_HEADER_SIZE } else { PAGE_SIZE };
        if bytes == 0 { 0 } else { (bytes + overhead).next_multiple_of(PAGE_SIZE).saturating_mul(self.weight) }
    }
}

impl Replay {
    pub fn new(mut passes: Passes) -> Self {
        passes.finish();
        let mut files = Vec::new();
        let mut indexes = HashMap::new();
        let mut uses: Vec<Use> = Vec::with_capacity(passes.finished.len());
        let mut total_bytes = 0.0;
        let mut repeated_bytes = 0.0;
        for pass in &passes.finished {
            let Some(recorded) = passes.files.get(&pass.file) else { continue };
            let index = *indexes.entry(pass.file).or_insert_with(|| {
                files.push(File { size: recorded.size, weight: passes.weight(recorded.size), seen: 0, repeated: 0 });
                files.len() - 1
            });
            let file = &mut files[index];
            let bytes = recorded.as_sent(if pass.bytes == 0 { recorded.usual_bytes() } else { pass.bytes });
            let new_bytes = recorded
                .as_sent(pass.new_bytes)
                .min(recorded.as_sent(recorded.asked_bytes()).saturating_sub(file.seen));
            let repeated = bytes.saturating_sub(new_bytes).min(file.seen);
            let since_first = pass.start_ns.abs_diff(passes.finished[0].start_ns);
            let time_ns = since_first.max(uses.last().map_or(0, |last| last.time_ns) + 1);
            uses.push(Use { file: index as u32, time_ns, bytes, repeated, seen_before: file.seen });
            file.seen += bytes - repeated;
            file.repeated = file.repeated.saturating_add(repeated);
            total_bytes += bytes as f64 * file.weight as f64;
            repeated_bytes += repeated as f64 * file.weight as f64;
        }
        let sum = |of: fn(&File) -> u64| files.iter().map(of).fold(0, u64::saturating_add);
        let working_set = WorkingSet {
            files: sum(|file| file.weight),
            bytes: sum(|file| file.seen.saturating_mul(file.weight)),
            disk_bytes: sum(|file| file.cost(file.seen)),
            repeated_share: repeated_bytes / total_bytes.max(1.0),
            sampled: passes.thinning > 0,
            partial: passes.ended_early,
        };
        Self { files, uses, total_bytes, working_set }
    }

    /// What the trace lacks for a prediction, and how to record it.
    pub fn why_no_prediction(&self, has_opens: bool, dropped_share: f64) -> Option<&'static str> {
        let reread: f64 = self.files.iter().map(|file| file.repeated.min(file.seen) as f64 * file.weight as f64).sum();
        if self.uses.is_empty() {
            Some("This trace has no reads of a warmfs mount. Record two epochs or more with `mount --trace`.")
        } else if dropped_share > MAX_DROPPED_SHARE {
            Some("Too many events were dropped. Record again, to a faster disk or with fewer workers.")
        } else if !has_opens && reread < MIN_REREAD_SHARE * self.working_set.bytes as f64 {
            Some(
                "This trace has no opens, so it misses every read that the page cache answered. \
                 To compare sizes, record two epochs or more with `mount --trace`.",
            )
        } else if self.working_set.repeated_share < MIN_REPEATED_SHARE {
            Some(
                "Hardly anything in this trace was read twice. To compare sizes, record two epochs or more. \
                 A file that stays open shows only the reads that miss the page cache.",
            )
        } else {
            None
        }
    }

    /// The curve up to the whole working set, with `also` among its sizes.
    pub fn predictions(&self, eviction: Eviction, also: impl Iterator<Item = u64>) -> Vec<Prediction> {
        let mut sizes: Vec<u64> = (1..=STEPS).map(|step| self.working_set.disk_bytes / STEPS * step).collect();
        sizes.extend(also);
        sizes.sort_unstable();
        sizes.dedup();
        let predict = |cache_size| {
            let [epoch_hit_rate, lru_hit_rate] =
                [Eviction::Epoch, Eviction::Lru].map(|eviction| self.hit_rate(eviction, cache_size));
            let hit_rate = if eviction == Eviction::Epoch { epoch_hit_rate } else { lru_hit_rate };
            Prediction { cache_size, hit_rate, epoch_hit_rate, lru_hit_rate }
        };
        sizes.into_iter().map(predict).collect()
    }

    fn hit_rate(&self, eviction: Eviction, capacity: u64) -> f64 {
        if capacity >= self.working_set.disk_bytes || self.working_set.repeated_share == 0.0 {
            return self.working_set.repeated_share;
        }
        let mut cache = Cache { policy: Policy::new(eviction), resident: vec![0; self.files.len()], capacity };
        let mut hit_bytes = 0.0;
        for pass in &self.uses {
            let (file, resident) = (&self.files[pass.file as usize], cache.resident[pass.file as usize]);
            let hit = (u128::from(pass.repeated) * u128::from(resident) / u128::from(pass.seen_before.max(1))) as u64;
            hit_bytes += hit as f64 * file.weight as f64;
            cache.policy.touch(pass.file, pass.time_ns);
            if hit < pass.bytes {
                let seen = pass.seen_before + pass.bytes - pass.repeated;
                cache.store(file, pass, (resident + pass.bytes - hit).min(seen));
            }
        }
        hit_bytes / self.total_bytes
    }
}

struct Cache {
    policy: Policy<u32>,
    /// Bytes of each file.
    resident: Vec<u64>,
    capacity: u64,
}

impl Cache {
    /// Grows the file to `wanted` resident bytes, or to as many whole blocks as the policy finds room for.
    fn store(&mut self, file: &File, pass: &Use, wanted: u64) {
        let held = self.resident[pass.file as usize];
        let room = |policy: &Policy<u32>| self.capacity - (policy.size() - file.cost(held));
        if file.cost(wanted) > room(&self.policy) {
            let cutoff = self.policy.cutoff(pass.file, pass.time_ns);
            while file.cost(wanted) > room(&self.policy)
                && let Some(victim) = self.policy.victim(cutoff, Some(pass.file))
            {
                self.policy.remove(victim);
                self.resident[victim as usize] = 0;
            }
        }
        let room = room(&self.policy);
        let whole_blocks = (room / file.weight).saturating_sub(PAGE_SIZE) / BLOCK_SIZE * BLOCK_SIZE;
        let stored = if file.cost(wanted) <= room { wanted } else { whole_blocks.min(wanted) };
        if stored > held {
            self.resident[pass.file as usize] = stored;
            self.policy.insert(pass.file, file.cost(stored), pass.time_ns);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    const SMALL: u64 = 3 * PAGE_SIZE - ENTRY_HEADER_SIZE;

    fn shuffled_epochs(files: u32, epochs: u32, mut visit: impl FnMut(&mut Passes, u32, u32, i64)) -> Replay {
        let (mut passes, mut random, mut now) = (Passes::default(), StdRng::seed_from_u64(1), 0);
        let mut order = Vec::from_iter(0..files);
        for epoch in 0..epochs {
            order.shuffle(&mut random);
            for &file in &order {
                now += 1000;
                visit(&mut passes, epoch, file, now);
            }
        }
        Replay::new(passes)
    }

    #[test]
    fn reads_alone_and_opens_that_the_page_cache_served_predict_the_same() {
        let reads = shuffled_epochs(400, 4, |passes, _, file, now| {
            passes.read(file, now, SMALL, PAGE_SIZE, SMALL - PAGE_SIZE);
            passes.read(file, now + 1, SMALL, 0, PAGE_SIZE);
        });
        let opens = shuffled_epochs(400, 4, |passes, epoch, file, now| {
            passes.open(file, now, SMALL);
            if epoch == 0 {
                passes.read(file, now + 1, SMALL, 0, SMALL);
            }
        });
        for replay in [reads, opens] {
            let WorkingSet { files, bytes, disk_bytes, repeated_share, .. } = replay.working_set;
            assert_eq!((files, bytes, disk_bytes, repeated_share), (400, 400 * SMALL, 1200 * PAGE_SIZE, 0.75));
            assert!((0.37..=0.375).contains(&replay.hit_rate(Eviction::Epoch, disk_bytes / 2)));
            assert!((0.09..0.14).contains(&replay.hit_rate(Eviction::Lru, disk_bytes / 2)));
            assert_eq!(replay.hit_rate(Eviction::Epoch, 0), 0.0);
        }
    }

    #[test]
    fn file_larger_than_the_cache_hits_with_the_part_that_fits() {
        let replay = shuffled_epochs(1, 2, |passes, _, file, now| {
            (0..400).for_each(|index| passes.read(file, now + index, 100 << 20, (index as u64) << 18, 1 << 18));
        });
        assert_eq!(replay.hit_rate(Eviction::Epoch, 25 * BLOCK_SIZE + PAGE_SIZE), 0.25 / 2.0);
    }

    #[test]
    fn glance_at_a_huge_file_counts_only_what_the_source_sent() {
        let replay = shuffled_epochs(1, 3, |passes, epoch, file, now| {
            passes.open(file, now, 1 << 40);
            if epoch == 1 {
                passes.fetch(file, 1 << 39, 1 << 16);
                passes.read(file, now, 1 << 40, 1 << 39, 100);
            }
        });
        assert_eq!(replay.working_set.bytes, 1 << 16);
    }

    #[test]
    fn sample_of_many_files_predicts_like_all_of_them_and_keeps_the_huge_one() {
        const HUGE: u64 = 1 << 30;
        let replay = shuffled_epochs(110_000, 2, |passes, _, file, now| {
            let size = if file == 7 { HUGE } else { SMALL };
            passes.read(file, now, size, 0, size);
        });
        let WorkingSet { bytes, disk_bytes, sampled, .. } = replay.working_set;
        assert!(sampled && replay.files.len() < 60_000);
        assert!((bytes as f64 / (110_000 * SMALL + HUGE) as f64 - 1.0).abs() < 0.01);
        assert!((replay.hit_rate(Eviction::Epoch, disk_bytes / 2) - 0.25).abs() < 0.01);
    }
}
