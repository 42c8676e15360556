//! Calls that the daemon makes on its own mount, for what no notification can have the kernel do.

use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::Live;
use crate::source::process_directory;

impl Live {
    /// The paths that may lead to the mount. That of a run is only in the namespace of these, its users.
    pub(super) fn ways_to_mount(&self, users: &[u32]) -> Vec<PathBuf> {
        let mountpoint = &self.context.config.mountpoint;
        let as_seen_by = |id: &u32| Some(process_directory(*id)?.join("root").join(mountpoint.strip_prefix("/").ok()?));
        users.iter().filter_map(as_seen_by).chain([mountpoint.clone()]).collect()
    }
}

/// Runs `call` on a thread that does not hold the connection open. If the daemon is killed, a thread that waits for the
/// mount lives until the connection ends, and so would otherwise keep both for ever. `None` if that cannot be done.
///
/// # Safety
/// `call` must neither use nor own a descriptor that it has not opened itself.
pub unsafe fn spawn_apart<T: Send + 'static>(
    call: impl FnOnce() -> T + Send + 'static,
) -> Option<JoinHandle<Option<T>>> {
    // SAFETY: the thread is new, and the caller vouches for all that it does.
    let apart = || unsafe { drop_connection() }.then(call);
    thread::Builder::new().name("own mount".into()).stack_size(256 << 10).spawn(apart).ok()
}

/// Gives this thread a table of descriptors of its own, without the connection.
unsafe fn drop_connection() -> bool {
    // SAFETY: the thread uses none of the descriptors that it had, and other threads keep theirs.
    unsafe {
        if libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) == 0 {
            return true;
        }
        // Before Linux 5.9.
        if unshare_unsafe(UnshareFlags::FILES).is_err() {
            return false;
        }
        let Ok(descriptors) = std::fs::read_dir("/proc/thread-self/fd") else { return false };
        for entry in descriptors.flatten() {
            let is_connection = std::fs::read_link(entry.path()).is_ok_and(|target| target.ends_with("fuse"));
            if is_connection && let Ok(number) = entry.file_name().to_string_lossy().parse() {
                libc::close(number);
            }
        }
        true
    }
}
