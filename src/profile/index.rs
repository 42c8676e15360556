//! The index of a source's profiles. It has a sample of each, by which a job is matched without reading them all.
//!
//! Profiles lie in a fixed number of slots, so that they are bounded even on a server that never evicts.

use serde::{Deserialize, Serialize};

use super::steps::{Fingerprint, Step};

pub const SLOTS: u8 = 32;
const SAMPLE_SIZE: usize = 1024;

/// The smallest fingerprints of a profile, in ascending order. Being hashes, they are a fair sample of it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Sample(Vec<u32>);

fn shortened(fingerprint: Fingerprint) -> u32 {
    (fingerprint >> 32) as u32
}

impl Sample {
    pub fn of(steps: &[Step]) -> Self {
        let mut sample: Vec<_> = steps.iter().map(|step| shortened(step.fingerprint())).collect();
        sample.sort_unstable();
        sample.dedup();
        sample.truncate(SAMPLE_SIZE);
        Self(sample)
    }

    /// Whether the profile has the step. `None` if the sample cannot tell.
    pub fn has(&self, fingerprint: Fingerprint) -> Option<bool> {
        self.has_shortened(shortened(fingerprint))
    }

    fn has_shortened(&self, fingerprint: u32) -> Option<bool> {
        match self.0.binary_search(&fingerprint) {
            Ok(_) => Some(true),
            Err(SAMPLE_SIZE) => None,
            Err(_) => Some(false),
        }
    }

    /// About what share of this profile's steps the other has too.
    pub fn share_in(&self, other: &Self) -> f64 {
        let answers: Vec<_> = self.0.iter().filter_map(|fingerprint| other.has_shortened(*fingerprint)).collect();
        answers.iter().filter(|has| **has).count() as f64 / answers.len().max(1) as f64
    }
}

/// The fields never move.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Summary {
    pub slot: u8,
    /// Grows with each use. Wall-clock seconds, unless that would not be the latest.
    pub used: u64,
    /// The BLAKE3 hash of the profile's record.
    pub hash: [u8; 32],
    /// Whether it may go to the remote.
    pub is_shared: bool,
    pub sample: Sample,
}

/// The latest first, and one for each slot at most.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Index(Vec<Summary>);

impl Index {
    /// Of those that are in one slot, the latest counts.
    pub fn new(summaries: impl IntoIterator<Item = Summary>) -> Self {
        let mut summaries = Vec::from_iter(summaries);
        summaries.sort_by_key(|summary| std::cmp::Reverse(summary.used));
        let mut is_taken = [false; 256];
        summaries.retain(|summary| !std::mem::replace(&mut is_taken[usize::from(summary.slot)], true));
        Self(summaries)
    }

    /// Takes bytes from outside.
    pub fn decode(record: &[u8]) -> Option<Self> {
        let (summaries, rest) = postcard::take_from_bytes::<Vec<Summary>>(record).ok()?;
        let is_possible = |Summary { slot, sample: Sample(sample), .. }: &Summary| {
            *slot < SLOTS && sample.len() <= SAMPLE_SIZE && sample.is_sorted_by(|one, next| one < next)
        };
        (rest.is_empty() && summaries.iter().all(is_possible)).then(|| Self::new(summaries))
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.0).unwrap_or_default()
    }

    pub fn summaries(&self) -> &[Summary] {
        &self.0
    }

    /// A free slot, or else that of the profile that has gone unused the longest.
    pub fn slot_for_new(&self) -> u8 {
        let is_free = |slot: &u8| self.0.iter().all(|summary| summary.slot != *slot);
        // From a random place, so that machines that store different profiles at once seldom collide.
        let first = rand::random_range(0..SLOTS);
        let free = (first..SLOTS).chain(0..first).find(is_free);
        free.or(self.0.last().map(|oldest| oldest.slot)).unwrap_or(first)
    }

    /// Makes it the latest, in place of whatever is in its slot.
    pub fn put_first(&mut self, mut summary: Summary) {
        let after_latest = self.0.first().map_or(0, |latest| latest.used.saturating_add(1));
        summary.used = after_latest.max(crate::clock::wall_ns() / 1_000_000_000);
        self.0.retain(|other| other.slot != summary.slot);
        self.0.insert(0, summary);
    }
}

#[cfg(test)]
mod tests {
    use super::super::steps::{Action, step};
    use super::*;

    fn sample_of(numbers: std::ops::Range<u32>) -> Sample {
        Sample::of(&Vec::from_iter(numbers.map(|number| step(number.to_string(), Action::LookUp))))
    }

    /// Caches and servers hold such records. Other bytes need another format version.
    #[test]
    fn index_is_that_of_version_1() {
        let summary = Summary { slot: 3, used: 300, hash: [7; 32], is_shared: true, sample: Sample(vec![1, 128]) };
        let record = [&b"\x01\x03\xac\x02"[..], &[7; 32], b"\x01\x02\x01\x80\x01"].concat();
        assert_eq!(Index::new([summary.clone()]).encode(), record);
        assert_eq!(Index::decode(&record).unwrap().summaries(), [summary]);
        assert!((0..record.len()).all(|length| Index::decode(&record[..length]).is_none()));
    }

    #[test]
    fn samples_tell_how_much_two_profiles_share() {
        let (small, large) = (sample_of(0..2000), sample_of(0..8000));
        assert_eq!(small.share_in(&large), 1.0);
        assert!((0.2..0.3).contains(&large.share_in(&small)));
        assert_eq!(sample_of(9000..9500).share_in(&large), 0.0);
    }

    #[test]
    fn new_profile_takes_the_slot_of_the_one_that_has_gone_unused_the_longest() {
        let mut index = Index::default();
        for number in 0..100 {
            let slot = index.slot_for_new();
            index.put_first(Summary { slot, used: 0, hash: [number; 32], is_shared: true, sample: sample_of(0..1) });
        }
        let stored = Index::decode(&index.encode()).unwrap();
        assert!(stored.summaries().iter().map(|summary| summary.hash[0]).eq((100 - SLOTS..100).rev()));
    }
}
