//! The thread that looks after the cache directory: repairs it, scans it, and keeps its limits.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use super::ledger::Tally;
use super::{Disk, buffers, directory};

const TICK: Duration = Duration::from_millis(250);

struct LastScan {
    ended: Instant,
    took: Duration,
    /// What other processes had counted by then.
    others: Tally,
}

pub fn start(disk: &Arc<Disk>) -> io::Result<()> {
    let disk = Arc::downgrade(disk);
    let mut last = LastScan { ended: Instant::now(), took: Duration::ZERO, others: Tally::default() };
    let run = move || {
        while let Some(disk) = disk.upgrade() {
            if let Err(error) = tick(&disk, &mut last) {
                log::warn!("cannot look after the disk cache: {error}");
            }
            drop(disk);
            thread::sleep(TICK);
        }
    };
    thread::Builder::new().name("disk janitor".into()).spawn(run).map(drop)
}

fn tick(disk: &Disk, last: &mut LastScan) -> io::Result<()> {
    buffers::free_idle();
    let Some(call) = disk.watchdog.enter() else { return Ok(()) };
    if let Some(directory) = disk.directory.load_full() {
        directory.open_files.close_all();
        directory.locks.release_postponed();
        let postponed = std::mem::take(&mut *disk.postponed_removals.lock());
        postponed.into_iter().for_each(|key| disk.space.evict(&directory, key));
    }
    // Only a writer brings deleted parts back, since `rm -rf` fails if they return under its hands. So a directory that
    // was intact a moment ago is not looked at again.
    let intact = disk.directory.load_full().filter(|directory| directory.is_intact(&disk.cache_dir));
    let is_incomplete = !disk.has_written.swap(false, Relaxed)
        && intact.is_none()
        && !directory::is_complete(&disk.cache_dir, &disk.watchdog);
    disk.is_incomplete.store(is_incomplete, Relaxed);
    if is_incomplete {
        return Ok(());
    }
    let (directory, space) = (intact.map_or_else(|| disk.repaired_directory(), Ok)?, &disk.space);
    if directory.ledger.mend() {
        space.request_rescan();
    }
    let exchanged = space.exchange_priorities(&directory);
    let (was_full, others) = (space.was_full(), directory.ledger.others());
    // No reader waits for a listing of the directory, so a slow one is no reason to bypass the disk.
    drop(call);
    // Pauses grow with the cost of a scan, so that a huge cache spends a fixed share of time on them.
    let pause = if space.needs_rescan() || (was_full && others.added != last.others.added) {
        last.took * 20
    } else if was_full {
        (last.took * 200).max(Duration::from_secs(1))
    } else {
        (last.took * 2000).max(Duration::from_secs(600))
    };
    if last.ended.elapsed() >= pause {
        let began = Instant::now();
        space.scan(&directory)?;
        *last = LastScan { ended: Instant::now(), took: began.elapsed(), others };
    }
    let Some(_call) = disk.watchdog.enter() else { return exchanged };
    space.enforce(&directory).and(exchanged)
}
