//! Finds out whether a program that waits for the mount uses PyTorch, which `--lookahead` could then help.
//!
//! A thread of its own looks, since a process's memory map may be locked until we answer its page fault.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use procfs::process::MMapPath;

/// A request that is quicker than this waited for no network.
const LONG_WAIT_NS: u64 = 500_000;
/// Reading a large memory map takes milliseconds, so the pause between looks doubles.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const LIBRARY: &str = "libtorch_python.so";

static FOUND: AtomicBool = AtomicBool::new(false);
static WAITERS: LazyLock<Sender<u32>> = LazyLock::new(|| {
    let (sender, receiver) = crossbeam_channel::bounded(1);
    // Without the thread, only a piece of advice is lost.
    let _ = std::thread::Builder::new().name("callers".into()).spawn(move || look_for_pytorch(&receiver));
    sender
});

/// The thread `tid` has waited this long for a read. This never blocks.
pub fn note_wait(tid: u32, nanoseconds: u64) {
    if nanoseconds >= LONG_WAIT_NS && !FOUND.load(Relaxed) {
        let _ = WAITERS.try_send(tid);
    }
}

pub fn pytorch_waited() -> bool {
    FOUND.load(Relaxed)
}

fn look_for_pytorch(waiters: &Receiver<u32>) {
    let mut pause = FIRST_PAUSE;
    for tid in waiters {
        if has_loaded_pytorch(tid) {
            FOUND.store(true, Relaxed);
            return;
        }
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

fn has_loaded_pytorch(tid: u32) -> bool {
    let Ok(maps) = procfs::process::Process::new(tid as i32).and_then(|process| process.maps()) else { return false };
    maps.iter().any(|map| matches!(&map.pathname, MMapPath::Path(path) if path.ends_with(LIBRARY)))
}
