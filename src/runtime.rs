//! The worker's async runtime: a few threads that run fetches, and a pool for the calls that block.

use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::runtime::{Builder, Handle, Runtime};

use crate::limits;

/// Tasks only pass buffers on and check them, so a few threads keep up with any network.
const MAX_TASK_THREADS: usize = 8;
const STACK_SIZE: usize = 512 << 10;
const IDLE_LIFETIME: Duration = Duration::from_secs(20);

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// A worker calls this first, so that a failure is an error of its start.
pub fn start() -> io::Result<&'static Handle> {
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime.handle());
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let task_threads = (cores / 2).min(max_blocking_threads() / 8).clamp(1, MAX_TASK_THREADS);
    let runtime = Builder::new_multi_thread()
        .worker_threads(task_threads)
        .max_blocking_threads(max_blocking_threads())
        .thread_stack_size(STACK_SIZE)
        .thread_keep_alive(IDLE_LIFETIME)
        .thread_name("worker")
        .enable_all()
        .build()?;
    Ok(RUNTIME.get_or_init(|| runtime).handle())
}

pub fn handle() -> &'static Handle {
    start().expect("the worker has started the runtime")
}

pub fn max_blocking_threads() -> usize {
    // Stacks and blocks in flight count against `ulimit -d` and `-v`, and a failed allocation would abort.
    let memory = [Resource::Data, Resource::As].into_iter().filter_map(|limit| getrlimit(limit).current).min();
    let fit_memory = memory.map_or(usize::MAX, |bytes| (bytes as usize / (16 * STACK_SIZE)).max(16));
    fit_memory.min(limits::max_threads() / 2)
}
