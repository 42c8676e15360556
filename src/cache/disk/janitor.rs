//! The thread that looks after the cache directory, so that no reader has to.

use std::io;
use std::sync::Arc;
use std::thread;

use super::Disk;
use super::directory::Fate;
use super::space::{MAINTENANCE_INTERVAL, Urgency};
use crate::cache::buffers;

pub fn start(disk: &Arc<Disk>) -> io::Result<()> {
    let disk = Arc::downgrade(disk);
    let run = move || {
        while let Some(disk) = disk.upgrade() {
            let urgency = tidy(&disk).unwrap_or_else(|error| {
                log::warn!("cannot look after the disk cache: {error}");
                Urgency::CanWait
            });
            drop(disk);
            if urgency == Urgency::CanWait {
                thread::sleep(MAINTENANCE_INTERVAL);
            }
        }
    };
    thread::Builder::new().name("disk janitor".into()).spawn(run).map(drop)
}

fn tidy(disk: &Disk) -> io::Result<Urgency> {
    buffers::free_idle();
    if disk.health.is_hung() {
        return Ok(Urgency::CanWait);
    }
    let Some(directory) = disk.directory.load_full() else { return Ok(Urgency::CanWait) };
    directory.open_files.close_all();
    directory.locks.release_postponed();
    let postponed = std::mem::take(&mut *disk.postponed_removals.lock());
    for key in postponed {
        disk.remove_entry(&directory, key)?;
    }
    // Only a writer brings a deleted directory back, since `rm -rf` fails if files return under its hands.
    if directory.fate(&disk.cache_dir) == Fate::Replaced {
        disk.repair_directory()?;
    }
    disk.space.maintain()
}
