//! Tracks for tasks. Perfetto drops spans that overlap without nesting, so each task goes on the
//! first track of its family that is free for all of its duration.

use std::collections::HashMap;

use crate::stats::Op;

/// Above the kernel's largest thread id.
const FIRST_ID: u32 = 5_000_000;

struct Track {
    id: u32,
    busy_until_ns: u64,
}

pub struct Tracks {
    families: HashMap<&'static str, Vec<Track>>,
    count: u32,
}

impl Tracks {
    /// `count` ids have been given out already.
    pub fn after(count: u32) -> Self {
        Self { families: HashMap::new(), count }
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    /// The id of the track for this task, and its name if the track is new.
    pub fn place(&mut self, op: Op, start_ns: u64, end_ns: u64) -> (u32, Option<String>) {
        let family = op.name().split(':').next().unwrap_or_default();
        let tracks = self.families.entry(family).or_default();
        if let Some(track) = tracks.iter_mut().find(|track| track.busy_until_ns < start_ns) {
            track.busy_until_ns = end_ns;
            return (track.id, None);
        }
        let id = FIRST_ID + self.count;
        self.count += 1;
        tracks.push(Track { id, busy_until_ns: end_ns });
        (id, Some(format!("{family} {}", tracks.len())))
    }
}
