//! Spans, and the thread that writes them as a Chrome trace.
//!
//! Every span feeds the latency histograms. While a trace is being recorded it is also queued for
//! the writer; a full queue drops it, and never blocks.

pub mod checkpoint;
mod file;
pub mod own_output;
mod queue;
pub mod read_ahead_sample;
mod span;
#[cfg(test)]
mod tests;
mod tracks;
mod writer;

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::thread::{self, JoinHandle};

use crossbeam_channel::Sender;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use queue::Queue;
pub use span::{Args, Span, Task};
pub use writer::MIN_SIZE;
use writer::Writer;

pub const DEFAULT_MAX_SIZE: &str = "2GiB";

static ENABLED: AtomicBool = AtomicBool::new(false);
static QUEUE: LazyLock<Queue> = LazyLock::new(Queue::default);
static RECORDING: Mutex<Option<Recording>> = Mutex::new(None);

struct Recording {
    handover: Handover,
    file: Arc<File>,
    /// Dropping it stops the writer.
    running: Sender<()>,
    writer: JoinHandle<Summary>,
}

/// What another process needs to [`resume`] a trace, besides the open file. It stays the same while the trace lasts.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Handover {
    path: OsString,
    max_size: u64,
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

/// How long a worker that is being replaced may take over its last flush. A hung file costs those events instead.
pub const HANDOVER_PATIENCE: std::time::Duration = std::time::Duration::from_secs(2);

pub fn enabled() -> bool {
    ENABLED.load(Relaxed)
}

/// Begins a trace of at most `max_size` bytes. `settings` is stored in it for `warmfs report`.
pub fn start(path: &Path, max_size: u64, settings: serde_json::Value) -> io::Result<()> {
    let mut recording = RECORDING.lock();
    check_idle(&recording)?;
    let writer = Writer::create(&std::path::absolute(path)?, max_size, settings)?;
    let (handover, file) = writer.handover();
    *recording = Some(Recording::spawn(handover, file, || Ok(writer))?);
    Ok(())
}

/// The trace that has been started or resumed and not stopped, if there is one.
pub fn handover() -> Option<(Handover, Arc<File>)> {
    RECORDING.lock().as_ref().map(|recording| (recording.handover.clone(), recording.file.clone()))
}

/// Goes on with the trace of a process that has died or has called [`stop`], from its last whole flush.
/// One that had ended early stays ended, and `stop` says why.
///
/// Requests are waiting for the new process, so only the writer's thread touches the file.
pub fn resume(handover: Handover, file: File) -> io::Result<()> {
    let mut recording = RECORDING.lock();
    check_idle(&recording)?;
    let file = Arc::new(file);
    *recording = Some(Recording::spawn(handover.clone(), file.clone(), || Writer::resume(handover, file))?);
    Ok(())
}

fn check_idle(recording: &Option<Recording>) -> io::Result<()> {
    match recording {
        Some(running) if !running.writer.is_finished() => {
            let path = running.handover.path.display();
            Err(io::Error::other(format!("already tracing to {path}; run `warmfs trace stop` first")))
        }
        _ => Ok(()),
    }
}

impl Recording {
    fn spawn(
        handover: Handover,
        file: Arc<File>,
        open: impl FnOnce() -> io::Result<Writer> + Send + 'static,
    ) -> io::Result<Self> {
        // What came too late for the last trace.
        QUEUE.take(u64::MAX);
        QUEUE.take_dropped();
        let (running, stopped) = crossbeam_channel::bounded(0);
        let path = handover.path.display().to_string();
        ENABLED.store(true, Relaxed);
        let spawned = thread::Builder::new().name("trace".into()).spawn(move || {
            let summary = match open() {
                Ok(writer) => writer.run(&QUEUE, &stopped),
                Err(error) => {
                    log::warn!("cannot go on with the trace: {error}");
                    Summary { path, ended_early: Some(error.to_string()), ..Summary::default() }
                }
            };
            ENABLED.store(false, Relaxed);
            summary
        });
        let writer = spawned.inspect_err(|_| ENABLED.store(false, Relaxed))?;
        Ok(Self { handover, file, running, writer })
    }
}

/// Ends the trace and waits until it is written. `None` if there was none.
pub fn stop() -> Option<Summary> {
    // Held to the end, since there is one queue: the next writer must not start before this one is done.
    let mut recording = RECORDING.lock();
    let Recording { running, writer, .. } = recording.take()?;
    ENABLED.store(false, Relaxed);
    drop(running);
    writer.join().ok()
}

fn send(event: span::Event) {
    if enabled() {
        QUEUE.push(event);
    }
}
