//! The worker's async runtime, which runs fetches and the requests to the remote.

use std::io;
use std::sync::OnceLock;

use tokio::runtime::{Builder, Handle, Runtime};

use crate::limits;

/// Tasks only pass buffers on and check them, so a few threads keep up with any network.
const MAX_THREADS: usize = 8;

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// A worker calls this first, so that a failure is an error of its start.
pub fn start() -> io::Result<&'static Handle> {
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime.handle());
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = cores.min(limits::max_threads() / 16).clamp(1, MAX_THREADS);
    // Its own pool serves only the remote, which resolves names and looks at who may read a directory.
    let blocking_threads = (limits::max_threads() / 16).clamp(2, 64);
    let runtime = Builder::new_multi_thread()
        .worker_threads(threads)
        .max_blocking_threads(blocking_threads)
        .thread_name("fetch")
        .enable_all()
        .build()?;
    Ok(RUNTIME.get_or_init(|| runtime).handle())
}

pub fn handle() -> &'static Handle {
    start().expect("the worker has started the runtime")
}
