//! The writer thread: turns events into lines of JSON, samples the counters, and flushes.

use std::collections::HashSet;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_channel::{Receiver, TryRecvError};
use serde_json::{Map, Value, json};

use super::file::ArrayFile;
use super::span::{Args, Event};
use super::tracks::Tracks;
use super::{DROPPED, ENABLED, Summary};
use crate::clock;
use crate::stats::{Op, Tier};

/// The writer polls, since waking it for each event would cost every read a system call.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const FLUSH_INTERVAL: Duration = Duration::from_millis(250);
const FLUSH_SIZE: usize = 1 << 20;
/// Kept free under the size cap for the last lines.
const RESERVE: u64 = 4 << 10;
pub const MIN_SIZE: u64 = 64 << 10;

pub struct Writer {
    file: ArrayFile,
    max_size: u64,
    pending: Vec<u8>,
    pid: u32,
    tracks: Tracks,
    named_threads: HashSet<u32>,
    sampled_ns: u64,
    sampled_bytes: [u64; 4],
    sampled_idle: bool,
    summary: Summary,
}

impl Writer {
    pub fn create(path: &Path, max_size: u64, settings: Value) -> io::Result<Self> {
        if max_size < MIN_SIZE {
            return Err(io::Error::other("the size cap of a trace must be at least 64KiB"));
        }
        let pid = std::process::id();
        let first = json!({"name": "process_name", "ph": "M", "pid": pid, "tid": 0, "args": {"name": "warmfs"}});
        let mut writer = Self {
            file: ArrayFile::create(path)?,
            max_size,
            pending: format!("[\n{first}").into_bytes(),
            pid,
            tracks: Tracks::default(),
            named_threads: HashSet::new(),
            sampled_ns: clock::monotonic_ns(),
            sampled_bytes: Tier::ALL.map(|tier| tier.totals().bytes_read),
            sampled_idle: false,
            summary: Summary { path: path.display().to_string(), ..Summary::default() },
        };
        writer.metadata("warmfs_clock", 0, json!({"monotonic_ns": clock::monotonic_ns(), "wall_ns": clock::wall_ns()}));
        writer.metadata("warmfs_settings", 0, settings);
        writer.file.append(&mut writer.pending)?;
        Ok(writer)
    }

    pub fn run(mut self, events: &Receiver<Event>) -> Summary {
        if let Err(error) = self.record(events) {
            ENABLED.store(false, Relaxed);
            log::warn!("the trace {} ends here: {error}", self.summary.path);
            self.metadata("warmfs_ended_early", 0, json!({"reason": error.to_string()}));
            self.summary.ended_early = Some(error.to_string());
        }
        if let Err(error) = self.flush() {
            self.summary.ended_early.get_or_insert(error.to_string());
        }
        self.summary
    }

    fn record(&mut self, events: &Receiver<Event>) -> io::Result<()> {
        loop {
            let fitting = self.pending.len();
            match events.try_recv() {
                Ok(event) => self.event(&event),
                Err(TryRecvError::Empty) => std::thread::park_timeout(POLL_INTERVAL),
                Err(TryRecvError::Disconnected) => return Ok(()),
            }
            if self.file.len() + self.pending.len() as u64 + RESERVE > self.max_size {
                self.discard_from(fitting);
                return Err(io::Error::other("it reached its size cap"));
            }
            if self.pending.len() >= FLUSH_SIZE
                || (events.is_empty() && clock::since(self.sampled_ns) >= FLUSH_INTERVAL)
            {
                self.flush()?;
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sample_counters();
        let dropped = DROPPED.load(Relaxed);
        if dropped > self.summary.dropped_events {
            self.summary.dropped_events = dropped;
            self.metadata("warmfs_dropped", 0, json!({"dropped_events": dropped}));
        }
        if self.pending.is_empty() {
            return Ok(());
        }
        self.file.append(&mut self.pending).inspect_err(|_| self.discard_from(0))
    }

    /// Gives up the pending lines from this byte on.
    fn discard_from(&mut self, start: usize) {
        const SPAN: &[u8] = br#""ph":"X""#;
        self.summary.events -= self.pending[start..].windows(SPAN.len()).filter(|&text| text == SPAN).count() as u64;
        self.pending.truncate(start);
    }

    fn sample_counters(&mut self) {
        let (now, totals) = (clock::monotonic_ns(), Tier::ALL.map(Tier::totals));
        let bytes = totals.map(|tier| tier.bytes_read);
        let idle = bytes == self.sampled_bytes;
        if !(idle && self.sampled_idle) {
            let megabytes = |tier: Tier| (bytes[tier as usize] - self.sampled_bytes[tier as usize]) as f64 / 1e6;
            let seconds = (now - self.sampled_ns).max(1) as f64 / 1e9;
            let rates =
                Tier::ALL.map(|tier| (tier.name().to_owned(), json!((megabytes(tier) / seconds * 1e3).round() / 1e3)));
            let fill = [Tier::Memory, Tier::Disk]
                .map(|tier| (tier.name().to_owned(), json!(totals[tier as usize].used_bytes)));
            // A counter holds its value until the next sample, so a rate belongs at its interval's start.
            self.counter("throughput MB/s", self.sampled_ns, Map::from_iter(rates));
            self.counter("cache fill bytes", now, Map::from_iter(fill));
        }
        (self.sampled_ns, self.sampled_bytes, self.sampled_idle) = (now, bytes, idle);
    }

    fn counter(&mut self, name: &str, at_ns: u64, args: Map<String, Value>) {
        self.line(&json!({"name": name, "ph": "C", "ts": at_ns / 1000, "pid": self.pid, "tid": 0, "args": args}));
    }

    fn metadata(&mut self, name: &str, tid: u32, args: Value) {
        self.line(&json!({"name": name, "ph": "M", "pid": self.pid, "tid": tid, "args": args}));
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
        self.summary.events += 1;
        self.field(",\n{\"name\":", op.name());
        self.microseconds(",\"ph\":\"X\",\"ts\":", start_ns);
        self.microseconds(",\"dur\":", end_ns - start_ns);
        self.field(",\"pid\":", self.pid);
        self.field(",\"tid\":", tid);
        self.text(",\"args\":{");
        if let Some(path) = &args.path {
            let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
            self.arg("\"path\":", Some(path.to_string_lossy()));
            self.arg("\"path_hex\":", path.to_str().is_none().then(|| hex::encode(path.as_os_str().as_bytes())));
        }
        self.arg("\"pid\":", args.pid);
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
