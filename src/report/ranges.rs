//! A set of byte ranges of one file.

use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Default)]
pub struct Ranges {
    /// The end of each by its start. No two touch.
    ends: BTreeMap<u64, u64>,
    bytes: u64,
}

impl Ranges {
    /// Gives how many of these bytes are new.
    pub fn insert(&mut self, Range { mut start, mut end }: Range<u64>) -> u64 {
        let before = self.bytes;
        while let Some((&other_start, &other_end)) = self.ends.range(..=end).next_back()
            && other_end >= start
        {
            self.ends.remove(&other_start);
            self.bytes -= other_end - other_start;
            start = start.min(other_start);
            end = end.max(other_end);
        }
        self.ends.insert(start, end);
        self.bytes += end - start;
        self.bytes - before
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// How many separate ranges there are.
    pub fn count(&self) -> usize {
        self.ends.len()
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::seeded_cases())]
    #[test]
    fn counts_the_bytes_that_a_plain_set_does(pieces in proptest::collection::vec((0..200u64, 1..30u64), 0..40)) {
        let (mut ranges, mut plain) = (Ranges::default(), std::collections::HashSet::new());
        for (start, length) in pieces {
            let new = (start..start + length).filter(|&byte| plain.insert(byte)).count();
            assert_eq!(ranges.insert(start..start + length), new as u64);
        }
        assert_eq!(ranges.count(), plain.iter().filter(|&byte| !plain.contains(&(byte + 1))).count());
    }
}
