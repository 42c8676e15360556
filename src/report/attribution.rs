//! Who waited, and for what: sorts each span into the workers' time and the two sums of time by kind.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::awaited::{Awaited, Work};
use super::event::{Event, SpanArgs};
use super::waits::{Kind, TimeByKind};
use super::workers::{Waiter, WorkerTime, Workers};
use crate::stats::{Op, Tier};

#[derive(Default)]
pub struct Attribution {
    all: TimeByKind,
    /// Requests, and the work that they waited for.
    foreground: TimeByKind,
    awaited: Awaited,
    /// The awaited work that requests other than reads claimed.
    claimed_for_names_us: f64,
    source_bytes: SourceBytes,
    callers: Workers,
    /// Of pfio or of a server, which count where the trace has no request to a mount.
    other_callers: Workers,
}

#[derive(Clone, Copy, Default, serde::Serialize)]
pub struct SourceBytes {
    pub bytes_read: u64,
    /// The part that a request waited for: not prefetch, nor read-ahead that came in time.
    pub bytes_awaited: u64,
}

pub struct Findings {
    pub all: TimeByKind,
    pub foreground: TimeByKind,
    pub source_bytes: SourceBytes,
    pub workers: WorkerTime,
}

fn parent(path: &[u8]) -> &[u8] {
    path.iter().rposition(|&byte| byte == b'/').map_or(b".", |slash| &path[..slash])
}

impl Attribution {
    /// An `fs:*` span. `tier` is the one that answered a read.
    pub fn request(&mut self, name: &str, event: &Event, args: &SpanArgs, tier: Option<Tier>, during: (i64, i64)) {
        let kind = Kind::of_request(name, tier);
        let microseconds = during.1.abs_diff(during.0) as f64 / 1e3;
        self.all.add(kind, microseconds);
        self.foreground.add(kind, microseconds);
        let process = event.process();
        let path = args.path_bytes();
        // `close` returns without waiting for it.
        if name != Op::Release.name() {
            // A caller in another PID namespace shows as 0.
            let waiter = match args.tid.filter(|&tid| tid != 0) {
                Some(tid) => Waiter::Thread(FxBuildHasher.hash_one((process, args.pid, tid))),
                None => Waiter::Process {
                    process: FxBuildHasher.hash_one((process, args.pid)),
                    file: FxBuildHasher.hash_one(&path),
                },
            };
            self.callers.add(waiter, during.0, during.1);
        }
        let mut claimed = self.awaited.request(process, &path, during);
        if kind == Kind::NameRequest {
            // A name is found in its directory's listing.
            claimed.extend(self.awaited.request(process, parent(&path), during));
            self.claimed_for_names_us += claimed.iter().map(Work::microseconds).sum::<f64>();
        }
        for work in claimed {
            self.count_awaited(work);
        }
    }

    /// Any other span.
    pub fn work(&mut self, name: &str, event: &Event, (start_ns, end_ns): (i64, i64)) {
        let Some(kind) = Kind::of_work(name) else { return };
        if name.starts_with("pfio.") || name.starts_with("serve:") {
            let thread = FxBuildHasher.hash_one((event.process(), event.thread()));
            self.other_callers.add(Waiter::Thread(thread), start_ns, end_ns);
        }
        let args: SpanArgs = event.args().unwrap_or_default();
        let bytes = args.size.filter(|_| name == Op::SourceRead.name()).unwrap_or(0);
        let work = Work { kind, start_ns, end_ns, bytes };
        self.all.add(kind, work.microseconds());
        self.source_bytes.bytes_read = self.source_bytes.bytes_read.saturating_add(bytes);
        // Without a path, nothing says that it was not awaited.
        let path = args.path_bytes();
        let awaited = if path.is_empty() { Some(work) } else { self.awaited.work(event.process(), &path, work) };
        if let Some(work) = awaited {
            self.count_awaited(work);
        }
    }

    fn count_awaited(&mut self, work: Work) {
        self.foreground.add(work.kind, work.microseconds());
        self.source_bytes.bytes_awaited = self.source_bytes.bytes_awaited.saturating_add(work.bytes);
    }

    pub fn finish(mut self) -> Findings {
        if self.callers.is_empty() {
            // pfio and the server do nothing in the background, and a mount without requests nothing else.
            self.foreground = if self.other_callers.is_empty() { TimeByKind::default() } else { self.all.clone() };
            self.callers = self.other_callers;
        } else {
            // A listing stats every name in its directory, and a rename has two paths. Such calls explain
            // what nothing else does of the time in requests about names.
            let mut unexplained = (self.all[Kind::NameRequest].all_us - self.claimed_for_names_us).max(0.0);
            for kind in [Kind::SourceMetadata, Kind::SourceWrite] {
                unexplained -= self.foreground.add_missing(&self.all, kind, unexplained);
            }
        }
        let Self { all, foreground, source_bytes, callers, .. } = self;
        Findings { all, foreground, source_bytes, workers: callers.time() }
    }
}
