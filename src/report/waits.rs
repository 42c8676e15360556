//! Shares out the time that programs waited among its causes.
//!
//! Only `fs:*` spans are waiting. A read that names a local tier is charged to it. The rest is
//! divided in proportion to the time spent in each tier, because it was mostly spent behind another
//! thread's fetch (`fetch:lock`, `fetch:queue`), which is that tier's slowness seen second hand.

use serde::Serialize;

use crate::stats::Tier;

/// A call quicker than this is as quick as a local disk.
const SLOW_CALL_US: f64 = 100.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    Source,
    Http,
    Disk,
    Lock,
    None,
}

/// Microseconds, summed over threads.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Waits {
    pub total_us: f64,
    pub source_us: f64,
    pub http_us: f64,
    pub disk_us: f64,
    pub lock_us: f64,
    /// The memory tier, and warmfs itself.
    pub other_us: f64,
}

/// Time in the spans themselves, read-ahead and prefetch included.
#[derive(Clone, Copy, Serialize)]
pub struct LockAgainstIo {
    pub other_reader_us: f64,
    pub other_process_us: f64,
    pub file_locks_us: f64,
    pub queue_us: f64,
    pub disk_us: f64,
    pub http_us: f64,
    pub source_us: f64,
}

#[derive(Clone, Copy, Default)]
pub struct Time {
    pub all_us: f64,
    slow_us: f64,
}

/// Time in spans of each kind, background work included.
#[derive(Default)]
pub struct Ledger {
    source_data: Time,
    pub source_metadata: Time,
    pub source_writes: Time,
    http: Time,
    disk_gets: Time,
    disk_reads: Time,
    pub other_process: Time,
    other_reader: Time,
    pub file_locks: Time,
    queue: Time,
    memory_requests: Time,
    disk_requests: Time,
    other_requests: Time,
    pfio: Pfio,
}

/// pfio's `lock` spans cover holding the lock, so its wait is what is left of the call around them.
#[derive(Default)]
struct Pfio {
    archives: Time,
    filesystems: Time,
    cache_calls: Time,
    cache_locked: Time,
}

impl Time {
    fn add(&mut self, microseconds: f64) {
        self.all_us += microseconds;
        self.slow_us += if microseconds >= SLOW_CALL_US { microseconds } else { 0.0 };
    }
}

impl Ledger {
    pub fn add(&mut self, name: &str, tier: Option<Tier>, microseconds: f64) {
        let time = match (name, name.split_once(':').unwrap_or_default()) {
            ("fs:lock", _) => &mut self.file_locks,
            (_, ("fs", _)) if tier == Some(Tier::Memory) => &mut self.memory_requests,
            (_, ("fs", _)) if tier == Some(Tier::Disk) => &mut self.disk_requests,
            (_, ("fs", _)) => &mut self.other_requests,
            ("fetch:lock", _) => &mut self.other_reader,
            ("fetch:queue", _) => &mut self.queue,
            ("cache.disk:get" | "serve:get" | "serve:put", _) => &mut self.disk_gets,
            ("cache.disk:get:read_index" | "cache.disk:get:read_data", _) => &mut self.disk_reads,
            ("cache.disk:get:lock", _) => &mut self.other_process,
            ("cache.http:get", _) | (_, ("pfio.cache.http.conn", "get" | "put")) => &mut self.http,
            ("source:lock", _) => return,
            (_, ("source", "open" | "read")) => &mut self.source_data,
            (_, ("source", "write" | "sync" | "change")) => &mut self.source_writes,
            (_, ("source", _)) => &mut self.source_metadata,
            (_, ("pfio.v2.Zip", _)) => &mut self.pfio.archives,
            (_, ("pfio.v2.Local" | "pfio.v2.S3" | "pfio.v2.Hdfs", _)) => &mut self.pfio.filesystems,
            (_, ("pfio.cache.file" | "pfio.cache.multiprocessfile", call)) => match call {
                "get" | "put" => &mut self.pfio.cache_calls,
                _ if call.contains(":lock") => &mut self.pfio.cache_locked,
                _ => return,
            },
            _ => return,
        };
        time.add(microseconds);
    }

    /// Whether pfio's spans are all that there is to judge by.
    pub fn is_pfio(&self) -> bool {
        self.requests_us() == 0.0
            && self.pfio.archives.all_us + self.pfio.filesystems.all_us + self.pfio.cache_calls.all_us > 0.0
    }

    pub fn source_us(&self) -> f64 {
        self.source_data.all_us + self.source_metadata.all_us + self.source_writes.all_us
    }

    /// Right whether or not the wait for another process lies inside a `get`.
    fn disk_us(&self) -> f64 {
        (self.disk_gets.all_us - self.other_process.all_us).max(self.disk_reads.all_us)
    }

    fn requests_us(&self) -> f64 {
        [self.memory_requests, self.disk_requests, self.other_requests, self.file_locks]
            .iter()
            .map(|time| time.all_us)
            .sum()
    }

    pub fn lock_against_io(&self) -> Option<LockAgainstIo> {
        (!self.is_pfio() && self.waits().total_us > 0.0).then(|| LockAgainstIo {
            other_reader_us: self.other_reader.all_us,
            other_process_us: self.other_process.all_us,
            file_locks_us: self.file_locks.all_us,
            queue_us: self.queue.all_us,
            disk_us: self.disk_us(),
            http_us: self.http.all_us,
            source_us: self.source_us(),
        })
    }

    pub fn waits(&self) -> Waits {
        let (source, http, disk, lock) =
            (self.source_us(), self.http.all_us, self.disk_us(), self.other_process.all_us);
        if self.is_pfio() {
            // An archive's calls contain those of the filesystem that holds it.
            let source = self.pfio.archives.all_us.max(self.pfio.filesystems.all_us);
            let (calls, locked) = (self.pfio.cache_calls.all_us, self.pfio.cache_locked.all_us);
            return Waits::of(0.0, [source, http, locked, (calls - locked).max(0.0)]);
        }
        if self.requests_us() == 0.0 {
            return Waits::of(0.0, [source, http, disk, lock]);
        }
        let share = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        let second_hand = self.other_reader.all_us + self.queue.all_us;
        let local = self.disk_requests.all_us.min(disk + lock + second_hand);
        let local_left = (disk + lock - local).max(0.0);
        let tiers = source + http + local_left;
        let rest = self.other_requests.all_us.min(tiers + second_hand);
        let local = local + rest * share(local_left, tiers);
        // With no I/O in the trace to explain it, a wait for another reader is all that can be said.
        let unexplained = if tiers + disk + lock == 0.0 { self.other_reader.all_us.min(local + rest) } else { 0.0 };
        Waits::of(
            self.requests_us(),
            [
                rest * share(source, tiers),
                rest * share(http, tiers),
                local * share(disk, disk + lock),
                local * share(lock, disk + lock) + self.file_locks.all_us + unexplained,
            ],
        )
    }

    /// Whether most of the time in this cause went to calls slower than a local disk's.
    pub fn is_slow(&self, cause: Cause) -> bool {
        let Pfio { archives, filesystems, cache_calls, cache_locked } = self.pfio;
        let times: &[Time] = match cause {
            Cause::Source => &[self.source_data, self.source_metadata, self.source_writes, archives, filesystems],
            Cause::Http => &[self.http],
            Cause::Disk => &[self.disk_gets, self.disk_reads, cache_locked],
            Cause::Lock => &[self.other_process, self.other_reader, self.file_locks, cache_calls],
            Cause::None => &[],
        };
        times.iter().map(|time| 2.0 * time.slow_us - time.all_us).sum::<f64>() > 0.0
    }
}

impl Waits {
    fn of(requests_us: f64, [source_us, http_us, disk_us, lock_us]: [f64; 4]) -> Self {
        let explained = source_us + http_us + disk_us + lock_us;
        let total_us = requests_us.max(explained);
        Self { total_us, source_us, http_us, disk_us, lock_us, other_us: total_us - explained }
    }

    pub fn by_cause(&self) -> [(Cause, f64); 5] {
        [
            (Cause::Source, self.source_us),
            (Cause::Http, self.http_us),
            (Cause::Disk, self.disk_us),
            (Cause::Lock, self.lock_us),
            (Cause::None, self.other_us),
        ]
    }

    pub fn share(&self, microseconds: f64) -> f64 {
        if self.total_us > 0.0 { microseconds / self.total_us } else { 0.0 }
    }
}

impl Cause {
    pub fn label(self) -> &'static str {
        match self {
            Cause::Source => "source",
            Cause::Http => "http",
            Cause::Disk => "disk",
            Cause::Lock => "lock",
            Cause::None => "other",
        }
    }
}
