//! The hits of a Python loader. We cannot see which files it opens, so every mount in reach is watched.

use std::collections::BTreeSet;
use std::time::Duration;

use super::SharedRecorder;
use crate::control::Connection;
use crate::fuse::mounts::Mount;
use crate::stats::{Snapshot, Tier};

/// A daemon that takes longer is not asked again.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Mounts(Vec<Watched>);

struct Watched {
    mount: Mount,
    last: Snapshot,
    /// It stays set, so that an epoch which the page cache served has its row too.
    was_read: bool,
}

fn counters(mount: &Mount) -> Option<Snapshot> {
    let snapshot = Connection::over_socket(mount).ok()??.with_patience(PATIENCE).ok()?.stats().ok()?;
    mount.is_current().ok()?.then_some(snapshot)
}

impl Mounts {
    pub fn watch() -> Self {
        // A bind mount shows the same daemon again.
        let mut devices = BTreeSet::new();
        let mounts = Mount::all().unwrap_or_default().into_iter().filter(|mount| devices.insert(mount.device.clone()));
        Self(mounts.filter_map(|mount| Some(Watched { last: counters(&mount)?, mount, was_read: false })).collect())
    }

    /// Gives the latest epoch what the mounts have counted since the last call.
    pub fn count_hits(&mut self, recorder: &SharedRecorder) {
        self.0.retain_mut(|Watched { mount, last, was_read }| {
            let Some(now) = counters(mount) else { return false };
            *was_read |= Tier::ALL.into_iter().any(|tier| now.tier(tier).hits != last.tier(tier).hits);
            if *was_read {
                let mut recorder = recorder.lock();
                recorder.count_hits(last, &now);
                recorder.note_mount(&mount.mountpoint);
            }
            *last = now;
            true
        });
    }
}
