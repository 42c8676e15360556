//! The writer thread: turns events into lines of JSON, samples the counters, and flushes.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError};
use serde_json::{Value, json};

use super::checkpoint::{self, Checkpoint};
use super::file::ArrayFile;
use super::queue::Queue;
use super::read_ahead_sample::{self, ReadAheadSample};
use super::span::{Args, Event};
use super::tracks::Tracks;
use super::{Handover, Summary};
use crate::clock;
use crate::stats::{Op, Tier, callers, read_ahead};

/// The writer polls, since waking it for each event would cost every read a system call.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const FLUSH_INTERVAL: Duration = Duration::from_millis(250);
const FLUSH_SIZE: usize = 1 << 20;
/// Kept free under the size cap for the last lines.
const RESERVE: u64 = 4 << 10;
pub const MIN_SIZE: u64 = 64 << 10;

pub struct Writer {
    file: ArrayFile,
    handover: Handover,
    pending: Vec<u8>,
    state: Checkpoint,
    tracks: Tracks,
    named_threads: HashSet<u32>,
    sampled_ns: u64,
    sampled_bytes: [u64; 4],
    sampled_read_ahead: read_ahead::Totals,
    sampled_without_room: u64,
    sampled_idle: bool,
}

impl Writer {
    pub fn create(path: &Path, max_size: u64, settings: Value) -> io::Result<Self> {
        if max_size < MIN_SIZE {
            return Err(io::Error::other("the size cap of a trace must be at least 64KiB"));
        }
        let file = ArrayFile::create(path)?;
        let pid = std::process::id();
        let handover = Handover { path: path.into(), max_size };
        let mut writer =
            Self::new(file, handover, Checkpoint { pid, began_ns: clock::monotonic_ns(), ..Checkpoint::default() });
        let first = json!({"name": "process_name", "ph": "M", "pid": pid, "tid": 0, "args": {"name": "warmfs"}});
        writer.text(&format!("[\n{first}"));
        writer.metadata("warmfs_clock", 0, json!({"monotonic_ns": clock::monotonic_ns(), "wall_ns": clock::wall_ns()}));
        writer.metadata("warmfs_settings", 0, settings);
        writer.append()?;
        Ok(writer)
    }

    pub fn resume(handover: Handover, file: Arc<File>) -> io::Result<Self> {
        // A flush passes its size by one event at most.
        let window = 2 * FLUSH_SIZE as u64;
        let (file, state) = ArrayFile::reopen(file, window, Checkpoint::last_in)?;
        let mut writer = Self::new(file, handover, state);
        writer.metadata("warmfs_resumed", 0, json!({"pid": std::process::id()}));
        Ok(writer)
    }

    fn new(file: ArrayFile, handover: Handover, state: Checkpoint) -> Self {
        Self {
            file,
            handover,
            pending: Vec::new(),
            tracks: Tracks::after(state.tracks),
            state,
            named_threads: HashSet::new(),
            sampled_ns: clock::monotonic_ns(),
            sampled_bytes: Tier::ALL.map(|tier| tier.totals().bytes_read),
            sampled_read_ahead: read_ahead::totals(),
            sampled_without_room: Tier::Disk.totals().bytes_without_room,
            sampled_idle: false,
        }
    }

    pub fn handover(&self) -> (Handover, Arc<File>) {
        (self.handover.clone(), self.file.file())
    }

    /// Writes what is queued until the sender of `stopped` is dropped, or the trace can take no more.
    pub fn run(mut self, queue: &Queue, stopped: &Receiver<()>) -> Summary {
        let path = self.handover.path.display().to_string();
        if self.state.ended_early.is_none() {
            if let Err(error) = self.record(queue, stopped) {
                log::warn!("the trace {path} ends here: {error}");
                self.metadata("warmfs_ended_early", 0, json!({"reason": error.to_string()}));
                self.state.ended_early = Some(error.to_string());
            }
            self.sample(queue);
            if let Err(error) = self.append() {
                self.state.ended_early.get_or_insert(error.to_string());
            }
        }
        let Checkpoint { spans, dropped, ended_early, .. } = self.state;
        Summary { path, events: spans, dropped_events: dropped, ended_early }
    }

    fn record(&mut self, queue: &Queue, stopped: &Receiver<()>) -> io::Result<()> {
        let mut pause = POLL_INTERVAL;
        loop {
            self.keep_under_cap(self.pending.len())?;
            let is_last = stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout);
            let began_ns = clock::monotonic_ns();
            for event in queue.take(began_ns) {
                let fitting = self.pending.len();
                self.event(&event);
                self.keep_under_cap(fitting)?;
                if self.pending.len() >= FLUSH_SIZE {
                    self.flush(queue)?;
                }
            }
            if is_last {
                return Ok(());
            }
            if clock::since(self.sampled_ns) >= FLUSH_INTERVAL {
                self.flush(queue)?;
            }
            pause = POLL_INTERVAL.saturating_sub(clock::since(began_ns));
        }
    }

    /// Fails if the pending lines pass the cap, and then keeps only their first `fitting` bytes.
    fn keep_under_cap(&mut self, fitting: usize) -> io::Result<()> {
        if self.file.len() + self.pending.len() as u64 + RESERVE > self.handover.max_size {
            self.discard_from(fitting);
            return Err(io::Error::other("it reached its size cap"));
        }
        Ok(())
    }

    fn flush(&mut self, queue: &Queue) -> io::Result<()> {
        self.sample(queue);
        if self.pending.is_empty() { Ok(()) } else { self.append() }
    }

    fn sample(&mut self, queue: &Queue) {
        self.sample_counters();
        let dropped = queue.take_dropped();
        if dropped > 0 {
            self.state.dropped += dropped;
            self.metadata("warmfs_dropped", 0, json!({"dropped_events": self.state.dropped}));
        }
    }

    fn append(&mut self) -> io::Result<()> {
        self.state.tracks = self.tracks.count();
        self.state.recorded_ns = clock::monotonic_ns().saturating_sub(self.state.began_ns);
        self.metadata(checkpoint::NAME, 0, json!(self.state));
        self.file.append(&mut self.pending).inspect_err(|_| self.discard_from(0))
    }

    /// Gives up the pending lines from this byte on.
    fn discard_from(&mut self, start: usize) {
        const SPAN: &[u8] = br#""ph":"X""#;
        self.state.spans -= self.pending[start..].windows(SPAN.len()).filter(|&text| text == SPAN).count() as u64;
        self.pending.truncate(start);
    }

    fn sample_counters(&mut self) {
        let now = clock::monotonic_ns();
        let totals = Tier::ALL.map(Tier::totals);
        let bytes = totals.each_ref().map(|tier| tier.bytes_read);
        let idle = bytes == self.sampled_bytes;
        if !(idle && self.sampled_idle) {
            let megabytes = |tier: Tier| (bytes[tier as usize] - self.sampled_bytes[tier as usize]) as f64 / 1e6;
            let seconds = (now - self.sampled_ns).max(1) as f64 / 1e9;
            let rates =
                Tier::ALL.map(|tier| (tier.name().to_owned(), json!((megabytes(tier) / seconds * 1e3).round() / 1e3)));
            let fill = [Tier::Memory, Tier::Disk]
                .map(|tier| (tier.name().to_owned(), json!(totals[tier as usize].used_bytes)));
            // A counter holds its value until the next sample, so a rate belongs at its interval's start.
            self.counter("throughput MB/s", self.sampled_ns, Value::from_iter(rates));
            self.counter("cache fill bytes", now, Value::from_iter(fill));
        }
        self.sampled_ns = now;
        self.sampled_bytes = bytes;
        self.sampled_idle = idle;
        let without_room = totals[Tier::Disk as usize].bytes_without_room;
        self.state.bytes_without_room += without_room - std::mem::replace(&mut self.sampled_without_room, without_room);
        self.state.pytorch_waited |= callers::pytorch_waited();
        self.sample_read_ahead(now);
    }

    fn sample_read_ahead(&mut self, now_ns: u64) {
        let now = read_ahead::totals();
        let before = std::mem::replace(&mut self.sampled_read_ahead, now);
        if now != before {
            self.state.read_ahead = self.state.read_ahead.plus(now.minus(before));
            self.counter(read_ahead_sample::NAME, now_ns, json!(ReadAheadSample::from(self.state.read_ahead)));
        }
    }

    fn counter(&mut self, name: &str, at_ns: u64, args: Value) {
        self.line(&json!({"name": name, "ph": "C", "ts": at_ns / 1000, "pid": self.state.pid, "tid": 0, "args": args}));
    }

    fn metadata(&mut self, name: &str, tid: u32, args: Value) {
        self.line(&json!({"name": name, "ph": "M", "pid": self.state.pid, "tid": tid, "args": args}));
    }

    fn line(&mut self, event: &Value) {
        self.text(&format!(",\n{event}"));
    }

    fn event(&mut self, event: &Event) {
        let (tid, new_name) = match &event.thread {
            Some(thread) => (thread.id, self.named_threads.insert(thread.id).then(|| thread.name.clone())),
            None => self.tracks.place(event.op, event.start_ns, event.end_ns),
        };
        if let Some(name) = new_name {
            self.metadata("thread_name", tid, json!({"name": name}));
        }
        self.span(event.op, event.start_ns, event.end_ns, tid, &event.args);
        let path_only = Args { path: event.args.path.clone(), ..Args::default() };
        for stage in &event.stages {
            self.span(stage.op, stage.start_ns, stage.end_ns, tid, &path_only);
        }
    }

    /// Spans are nearly all of a trace, so they are written field by field, without a `Value`.
    fn span(&mut self, op: Op, start_ns: u64, end_ns: u64, tid: u32, args: &Args) {
        self.state.spans += 1;
        self.field(",\n{\"name\":", op.name());
        self.microseconds(",\"ph\":\"X\",\"ts\":", start_ns);
        self.microseconds(",\"dur\":", end_ns - start_ns);
        self.field(",\"pid\":", self.state.pid);
        self.field(",\"tid\":", tid);
        self.text(",\"args\":{");
        if let Some(path) = &args.path {
            let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
            self.arg("\"path\":", Some(path.to_string_lossy()));
            self.arg("\"path_hex\":", path.to_str().is_none().then(|| hex::encode(path.as_os_str().as_bytes())));
        }
        self.arg("\"directory\":", args.directory);
        self.arg("\"pid\":", args.pid);
        self.arg("\"tid\":", args.tid);
        self.arg("\"errno\":", args.errno);
        self.arg("\"offset\":", args.offset);
        self.arg("\"size\":", args.size);
        self.arg("\"file_size\":", args.file_size);
        self.arg("\"tier\":", args.tier.map(Tier::name));
        self.arg("\"status\":", args.status);
        self.pending.pop_if(|last| *last == b',');
        self.text("}}");
    }

    fn arg(&mut self, key: &str, value: Option<impl serde::Serialize>) {
        if let Some(value) = value {
            self.field(key, value);
            self.text(",");
        }
    }

    fn microseconds(&mut self, key: &str, nanoseconds: u64) {
        self.field(key, nanoseconds / 1000);
        let digit = |unit: u64| b'0' + (nanoseconds / unit % 10) as u8;
        self.pending.extend([b'.', digit(100), digit(10), digit(1)]);
    }

    fn field(&mut self, key: &str, value: impl serde::Serialize) {
        self.text(key);
        // Numbers and strings always serialise, and a vector always takes them.
        let _ = serde_json::to_writer(&mut self.pending, &value);
    }

    fn text(&mut self, text: &str) {
        self.pending.extend_from_slice(text.as_bytes());
    }
}
