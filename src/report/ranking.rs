//! The files or callers that waited longest, in bounded memory.

use std::collections::HashMap;

use serde::Serialize;

/// Past this, the half that waited least is forgotten.
const MAX_BYTES: usize = 16 << 20;
const ENTRY_OVERHEAD: usize = 100;
const SHOWN: usize = 10;

#[derive(Clone, Copy, Default, Serialize)]
pub struct Load {
    pub requests: u64,
    pub bytes_read: u64,
    pub wait_us: f64,
    pub max_us: f64,
}

#[derive(Default)]
pub struct Ranking {
    loads: HashMap<Box<[u8]>, Load>,
    bytes: usize,
    /// Whether some totals may lack requests that were forgotten.
    pub approximate: bool,
}

impl Load {
    pub fn add(&mut self, wait_us: f64, bytes_read: u64) {
        self.requests += 1;
        self.bytes_read = self.bytes_read.saturating_add(bytes_read);
        self.wait_us += wait_us;
        self.max_us = self.max_us.max(wait_us);
    }
}

impl Ranking {
    pub fn add(&mut self, key: &[u8], wait_us: f64, bytes_read: u64) {
        if let Some(load) = self.loads.get_mut(key) {
            return load.add(wait_us, bytes_read);
        }
        if self.bytes > MAX_BYTES {
            self.forget_half();
        }
        self.bytes += key.len() + ENTRY_OVERHEAD;
        self.loads.entry(key.into()).or_default().add(wait_us, bytes_read);
    }

    pub fn longest(&self) -> Vec<(&[u8], Load)> {
        let mut loads: Vec<_> = self.loads.iter().map(|(key, load)| (&**key, *load)).collect();
        loads.sort_unstable_by(|a, b| b.1.wait_us.total_cmp(&a.1.wait_us).then(a.0.cmp(b.0)));
        loads.truncate(SHOWN);
        loads
    }

    fn forget_half(&mut self) {
        let mut loads: Vec<_> = self.loads.drain().collect();
        let half = loads.len() / 2;
        loads.select_nth_unstable_by(half, |a, b| b.1.wait_us.total_cmp(&a.1.wait_us).then(a.0.cmp(&b.0)));
        loads.truncate(half);
        self.bytes = loads.iter().map(|(key, _)| key.len() + ENTRY_OVERHEAD).sum();
        self.loads.extend(loads);
        self.approximate = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slowest_keys_survive_more_keys_than_fit() {
        let mut ranking = Ranking::default();
        let key = |index: u32| format!("{index:01000}").into_bytes();
        ranking.add(b"once, early", 500.0, 0);
        for index in 0..50_000 {
            ranking.add(&key(index), 2.0, 0);
            ranking.add(b"often", 1.0, 10);
        }
        let longest = ranking.longest();
        assert_eq!((longest[0].0, longest[0].1.bytes_read), (&b"often"[..], 500_000));
        assert_eq!(longest[1].0, b"once, early");
        assert!(ranking.approximate && ranking.loads.len() < 20_000);
    }
}
