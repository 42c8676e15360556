//! The bytes that each tier sent over time, in a bounded number of intervals that widen as the trace goes on.

use std::collections::BTreeMap;

use crate::stats::Tier;

const MAX_INTERVALS: i64 = 160;

pub struct Timeline {
    /// Intervals are two to this power of nanoseconds long.
    width_bits: u32,
    bytes: BTreeMap<i64, [f64; 4]>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { width_bits: 20, bytes: BTreeMap::new() }
    }
}

impl Timeline {
    /// Spreads the bytes of one read evenly over its duration.
    pub fn add(&mut self, tier: Tier, start_ns: i64, end_ns: i64, bytes: u64) {
        while self.intervals_with(start_ns, end_ns) > MAX_INTERVALS {
            self.widen();
        }
        let covered = start_ns >> self.width_bits..=end_ns >> self.width_bits;
        let share = bytes as f64 / (covered.end() - covered.start() + 1) as f64;
        for index in covered {
            self.bytes.entry(index).or_default()[tier as usize] += share;
        }
    }

    pub fn total(&self, tier: Tier) -> u64 {
        self.bytes.values().map(|tiers| tiers[tier as usize]).sum::<f64>().round() as u64
    }

    pub fn interval_seconds(&self) -> f64 {
        (1u64 << self.width_bits) as f64 / 1e9
    }

    /// Bytes per second of each tier, for every interval from the first read to the last.
    pub fn rates(&self) -> Vec<[f64; 4]> {
        let (Some(&first), Some(&last)) = (self.bytes.keys().next(), self.bytes.keys().next_back()) else {
            return Vec::new();
        };
        let bytes = (first..=last).map(|index| self.bytes.get(&index).copied().unwrap_or_default());
        bytes.map(|tiers| tiers.map(|bytes| bytes / self.interval_seconds())).collect()
    }

    fn intervals_with(&self, start_ns: i64, end_ns: i64) -> i64 {
        let (start, end) = (start_ns >> self.width_bits, end_ns >> self.width_bits);
        let first = self.bytes.keys().next().map_or(start, |&first| first.min(start));
        self.bytes.keys().next_back().map_or(end, |&last| last.max(end)) - first + 1
    }

    fn widen(&mut self) {
        self.width_bits += 1;
        for (index, tiers) in std::mem::take(&mut self.bytes) {
            for (total, bytes) in self.bytes.entry(index >> 1).or_default().iter_mut().zip(tiers) {
                *total += bytes;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn widening_keeps_every_byte() {
        let mut timeline = Timeline::default();
        for second in (0..3000).rev() {
            timeline.add(Tier::Disk, second * 1_000_000_000, second * 1_000_000_000 + 30_000_000, 1000);
        }
        let rates = timeline.rates();
        let bytes: f64 = rates.iter().map(|tiers| tiers[Tier::Disk as usize] * timeline.interval_seconds()).sum();
        assert!((80..=160).contains(&rates.len()));
        assert_eq!(bytes.round(), 3e6);
    }
}
