//! The threads on which fuser reads requests.

use std::thread;
use std::time::{Duration, Instant};

use procfs::process::{Process, Task};

/// fuser's buffer of 16 MiB, and a stack. Little of either is touched, but `ulimit -d` and `-v` count it all.
const COST: u64 = 19 << 20;
/// Long enough for a thread to get a lock that it sleeps on.
const LOOK_INTERVAL: Duration = Duration::from_millis(20);

/// For each of this many mounts. More than the cores, since a disk hit waits for the disk on its thread.
pub fn count(mounts: usize) -> usize {
    let wanted = thread::available_parallelism().map_or(8, |cores| (2 * cores.get()).clamp(8, 256));
    let memory = crate::limits::address_space_limit();
    let fit_in_memory = memory.map_or(usize::MAX, |bytes| (bytes / COST) as usize);
    // The rest is for fetches and their buffers.
    let allowed = fit_in_memory.min(crate::limits::max_threads()) / 4;
    (allowed / mounts).clamp(2, wanted)
}

/// Each with its state, as /proc spells it.
fn all() -> impl Iterator<Item = (Task, char)> {
    let threads = Process::myself().and_then(|process| process.tasks()).into_iter().flatten().flatten();
    threads.filter_map(|thread| {
        let stat = thread.stat().ok().filter(|stat| stat.comm.starts_with("fuser-"))?;
        Some((thread, stat.state))
    })
}

/// Has each that waits in `read` call it again, on whatever its descriptor now is.
pub fn wake() {
    static HANDLER: std::sync::Once = std::sync::Once::new();
    HANDLER.call_once(|| drop(crate::signals::make_harmless(libc::SIGURG)));
    for (thread, _) in all() {
        // /proc may number it as an outer PID namespace does.
        let tid = thread.status().ok().and_then(|status| status.nspid?.pop()).unwrap_or(thread.tid);
        // SAFETY: the signal's handler does nothing.
        unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), tid, libc::SIGURG) };
    }
}

/// One that waits for a processor may have read a request, and not yet recorded it.
pub fn fall_asleep_within(patience: Duration) -> bool {
    let deadline = Instant::now() + patience;
    while Instant::now() < deadline {
        thread::sleep(LOOK_INTERVAL);
        if all().all(|(_, state)| state == 'S') {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    use super::*;

    #[test]
    fn thread_that_is_on_its_way_is_waited_for() {
        static IS_BUSY: AtomicBool = AtomicBool::new(false);
        let (_release, released) = crossbeam_channel::bounded::<()>(0);
        let work = move || {
            IS_BUSY.store(true, SeqCst);
            while IS_BUSY.load(SeqCst) {
                std::hint::spin_loop();
            }
            released.recv()
        };
        thread::Builder::new().name("fuser-0".into()).spawn(work).unwrap();
        while !IS_BUSY.load(SeqCst) {
            thread::yield_now();
        }
        assert!(!fall_asleep_within(3 * LOOK_INTERVAL));
        IS_BUSY.store(false, SeqCst);
        assert!(fall_asleep_within(Duration::from_secs(60)));
    }
}
