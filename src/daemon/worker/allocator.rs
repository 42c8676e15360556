//! Settings of glibc's allocator for a process that passes large buffers between threads.

use std::thread;

use crate::limits;

/// Call it before any thread is started. Gives the number of arenas.
pub fn tune() -> usize {
    // Each arena reserves 64 MiB of addresses.
    let is_limited = limits::address_space_limit().is_some();
    let arenas =
        if is_limited { 1 } else { thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 32)) };
    // Blocks are allocated on one thread and freed on another. With an arena per thread, each would
    // grow to its own peak; and mapping each block anew would cost a page fault per 4 KiB.
    #[cfg(target_env = "gnu")]
    for (parameter, value) in
        [(libc::M_ARENA_MAX, arenas as i32), (libc::M_MMAP_THRESHOLD, 2 << 20), (libc::M_TRIM_THRESHOLD, 16 << 20)]
    {
        // SAFETY: no other thread exists yet.
        unsafe { libc::mallopt(parameter, value) };
    }
    arenas
}

/// What one arena has freed, another cannot use.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it may be called at any time.
    unsafe {
        libc::malloc_trim(0)
    };
}
