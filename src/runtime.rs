//! The worker's async runtime, which runs fetches and the requests to the remote.

use std::io;
use std::sync::OnceLock;

use tokio::runtime::{Builder, Handle, Runtime};

/// Tasks only pass buffers on and check them, so a few threads keep up with any network.
const MAX_THREADS: usize = 8;

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// Starts it on first use.
pub fn handle() -> io::Result<Handle> {
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime.handle().clone());
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let runtime =
        Builder::new_multi_thread().worker_threads(cores.min(MAX_THREADS)).thread_name("fetch").enable_all().build()?;
    Ok(RUNTIME.get_or_init(|| runtime).handle().clone())
}
