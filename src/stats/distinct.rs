//! Adds up the sizes of things that may come many times, each once, in bounded memory.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use rustc_hash::FxHashSet;

/// The sum is exact for this many things. Beyond them it rests on a sample, and is off by about 1%.
const MAX_SAMPLE: usize = 1 << 15;

#[derive(Default)]
pub struct DistinctSum {
    sample: FxHashSet<u64>,
    /// Only a hash that begins with this many zeros is sampled, and it stands for all that are passed over.
    zeros: u32,
    total: u64,
}

impl DistinctSum {
    pub fn add(&mut self, thing: impl Hash, size: u64) {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(thing);
        if hash.leading_zeros() < self.zeros || !self.sample.insert(hash) {
            return;
        }
        self.total = self.total.saturating_add(size.saturating_mul(1 << self.zeros));
        if self.sample.len() > MAX_SAMPLE {
            self.zeros += 1;
            self.sample.retain(|hash| hash.leading_zeros() >= self.zeros);
        }
    }

    pub fn total(&self) -> u64 {
        self.total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_passes_add_nothing_and_the_sample_stays_bounded() {
        for (count, tolerance) in [(1000, 0), (300_000, 90_000)] {
            let mut sum = DistinctSum::default();
            for thing in (0..count).chain(0..count) {
                sum.add(thing, 10);
            }
            assert!(sum.total().abs_diff(10 * count) <= tolerance, "{} for {count}", sum.total());
            assert!(sum.sample.len() <= MAX_SAMPLE);
        }
    }
}
