//! Spans, and the thread that writes them as a Chrome trace.
//!
//! Every span feeds the latency histograms. While a trace is being recorded it also goes over a
//! bounded channel to the writer; a full channel drops it, and never blocks.

mod file;
mod span;
mod tracks;
mod writer;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use crossbeam_channel::Sender;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

pub use span::{Args, Span, Task};
pub use writer::MIN_SIZE;

pub const DEFAULT_MAX_SIZE: &str = "2GiB";
const CHANNEL_CAPACITY: usize = 65_536;

static ENABLED: AtomicBool = AtomicBool::new(false);
static DROPPED: AtomicU64 = AtomicU64::new(0);
static RECORDING: RwLock<Option<Recording>> = RwLock::new(None);

struct Recording {
    path: PathBuf,
    events: Sender<span::Event>,
    writer: JoinHandle<Summary>,
}

/// What a finished trace holds.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Summary {
    pub path: String,
    pub events: u64,
    pub dropped_events: u64,
    /// Why the trace ended before it was stopped, if it did.
    pub ended_early: Option<String>,
}

pub fn enabled() -> bool {
    ENABLED.load(Relaxed)
}

/// Begins a trace of at most `max_size` bytes. `settings` is stored in it for `warmfs report`.
pub fn start(path: &Path, max_size: u64, settings: serde_json::Value) -> io::Result<()> {
    let mut recording = RECORDING.write();
    if let Some(running) = recording.as_ref().filter(|running| !running.writer.is_finished()) {
        let message = format!("already tracing to {}; run `warmfs trace stop` first", running.path.display());
        return Err(io::Error::other(message));
    }
    let writer = writer::Writer::create(path, max_size, settings)?;
    let (events, received) = crossbeam_channel::bounded(CHANNEL_CAPACITY);
    DROPPED.store(0, Relaxed);
    let writer = thread::Builder::new().name("trace".into()).spawn(move || writer.run(&received))?;
    *recording = Some(Recording { path: path.to_owned(), events, writer });
    ENABLED.store(true, Relaxed);
    Ok(())
}

/// Ends the trace and waits until it is written. `None` if there was none.
pub fn stop() -> Option<Summary> {
    let Recording { events, writer, .. } = {
        let mut recording = RECORDING.write();
        ENABLED.store(false, Relaxed);
        recording.take()?
    };
    drop(events);
    writer.thread().unpark();
    writer.join().ok()
}

fn send(event: span::Event) {
    // Only `start` and `stop` hold the lock for writing, and a read must not wait for their I/O.
    if let Some(guard) = RECORDING.try_read()
        && let Some(recording) = &*guard
        && recording.events.try_send(event).is_err()
    {
        DROPPED.fetch_add(1, Relaxed);
    }
}
