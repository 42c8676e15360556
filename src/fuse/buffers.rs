//! Gives fuser's request buffers their memory before the kernel copies into them.
//!
//! The kernel faults in no page for a process that is being killed. It fails the request with EIO instead, and does
//! not send it again. If that was a page of a shared mapping, the page is lost. fuser offers no way to its buffers,
//! so they are caught as they are allocated.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub const MAX_WRITE: u32 = 1 << 20;
/// Holds any request but a write, and the headers of a write.
const SMALL_REQUEST: usize = 16 << 10;
const FUSER_BUFFER: Range<usize> = 16 << 20..(16 << 20) + SMALL_REQUEST;

/// How much of each buffer a request can fill.
static USED: AtomicUsize = AtomicUsize::new(0);

/// Call it for each mount, before fuser starts any thread.
pub fn prepare(is_read_only: bool) {
    USED.fetch_max(if is_read_only { SMALL_REQUEST } else { MAX_WRITE as usize + SMALL_REQUEST }, Relaxed);
}

/// Leaves the first `used` bytes of a zeroed buffer in memory, and not the rest of a huge page around them.
unsafe fn keep_in_memory(start: *mut u8, size: usize, used: usize) {
    // SAFETY: the pages are within the buffer, and read as zeros before and after.
    unsafe {
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let skipped = start.align_offset(page);
        for advice in [libc::MADV_NOHUGEPAGE, libc::MADV_DONTNEED] {
            libc::madvise(start.add(skipped).cast(), (size - skipped) / page * page, advice);
        }
        for offset in (0..used).step_by(page).chain([used]) {
            start.add(offset).write_volatile(0);
        }
        // Swapping and NUMA balancing would bring the faults back. Either call may be refused, and we go on.
        const MPOL_LOCAL: usize = 4;
        let first = start.map_addr(|address| address / page * page);
        libc::syscall(libc::SYS_mbind, first, used + page, MPOL_LOCAL, 0usize, 0usize, 0usize);
        libc::mlock(start.cast(), used);
    }
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: `System` does all the allocating.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        let start = unsafe { System.alloc_zeroed(layout) };
        if FUSER_BUFFER.contains(&layout.size()) && !start.is_null() {
            // SAFETY: it is ours, all zeros, and far longer than what is used.
            unsafe { keep_in_memory(start, layout.size(), USED.load(Relaxed)) };
        }
        start
    }

    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        unsafe { System.realloc(start, layout, size) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}
