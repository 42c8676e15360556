//! The processes that have used a writable mount, for which it goes on after SIGTERM.
//!
//! Workers write them to a memfd and the keeper reads it. A word holds a pid and when it was seen, which tells
//! it from a later process with that number. The first word is for those who cannot be named.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use rustix::process::{Pid, test_kill_process};
use rustix::time::{ClockId, clock_gettime};

use super::words::Words;
use crate::source::{Errno, process, process_status};

const PID_BITS: u32 = 22;
const RECENT_THREADS: usize = 4096;

pub struct Users {
    words: Words,
    /// Threads whose process is recorded, so that most requests cost one load.
    recent: Box<[AtomicU32]>,
    cursor: AtomicUsize,
}

/// Its process, or the thread itself if that has gone.
pub fn process_of(tid: u32) -> u32 {
    process_status(tid, "Tgid").and_then(|pid| pid.parse().ok()).unwrap_or(tid)
}

fn pid_in(word: u64) -> Option<Pid> {
    Pid::from_raw((word & ((1 << PID_BITS) - 1)) as i32)
}

/// In the unit of a process's start time, rounded up.
fn ticks_since_boot() -> u64 {
    let (now, rate) = (clock_gettime(ClockId::Boottime), procfs::ticks_per_second());
    now.tv_sec as u64 * rate + now.tv_nsec as u64 * rate / 1_000_000_000 + 1
}

impl Users {
    pub fn create() -> io::Result<OwnedFd> {
        Words::create("warmfs-users", 8192)
    }

    pub fn open(memfd: BorrowedFd) -> io::Result<Self> {
        let recent = (0..RECENT_THREADS).map(|_| AtomicU32::new(u32::MAX)).collect();
        Ok(Self { words: Words::map(&File::from(memfd.try_clone_to_owned()?))?, recent, cursor: AtomicUsize::new(0) })
    }

    /// A thread of another PID namespace has the id 0.
    pub(super) fn note(&self, tid: u32) {
        let recent = &self.recent[tid as usize % RECENT_THREADS];
        if recent.load(Relaxed) != tid {
            if tid == 0 || !self.record(process_of(tid)) {
                self.words[0].store(1, Relaxed);
            }
            recent.store(tid, Relaxed);
        }
    }

    fn record(&self, pid: u32) -> bool {
        let (named, new) = (&self.words[1..], ticks_since_boot() << PID_BITS | u64::from(pid));
        let is_free = |old| pid_in(old).is_none_or(|pid| test_kill_process(pid) == Err(Errno::SRCH));
        let is_same = |old| pid_in(old) == pid_in(new);
        let replace = |word: &std::sync::atomic::AtomicU64, may: &dyn Fn(u64) -> bool| {
            let old = word.load(Relaxed);
            may(old) && word.compare_exchange(old, new, Relaxed, Relaxed).is_ok()
        };
        named.iter().any(|word| replace(word, &is_same))
            || (0..named.len()).any(|_| replace(&named[self.cursor.fetch_add(1, Relaxed) % named.len()], &is_free))
    }

    /// Those who cannot be named count as living.
    pub fn any_lives(&self) -> bool {
        let lives = |word: u64| {
            let Some(pid) = pid_in(word) else { return false };
            match process(pid.as_raw_pid() as u32).and_then(|process| process.stat().ok()) {
                Some(stat) => stat.starttime <= word >> PID_BITS && (stat.state != 'Z' || stat.num_threads > 1),
                // /proc may hide it.
                None => test_kill_process(pid) != Err(Errno::SRCH),
            }
        };
        self.words[0].load(Relaxed) != 0 || self.words[1..].iter().any(|word| lives(word.load(Relaxed)))
    }
}
