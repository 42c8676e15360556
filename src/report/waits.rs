//! Shares out the time that programs waited among its causes.
//!
//! Only `fs:*` spans are waiting. A read that names a local tier is charged to it. The rest is divided
//! in proportion to the awaited time in each tier, because it was mostly spent behind another
//! thread's fetch (`fetch:lock`, `fetch:queue`), which is that tier's slowness seen second hand.

use std::ops::Index;

use serde::Serialize;

use self::Kind::*;
use crate::stats::{Op, Tier};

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

/// What a span's time counts as.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    MemoryRead,
    DiskRead,
    SlowerRead,
    FileLock,
    /// Any other request.
    NameRequest,
    SourceData,
    SourceMetadata,
    SourceWrite,
    Http,
    DiskGet,
    DiskIo,
    OtherProcess,
    OtherReader,
    Queue,
    PfioArchive,
    PfioFilesystem,
    PfioHttp,
    PfioCacheCall,
    /// pfio's `lock` spans cover holding the lock, so its wait is what is left of the call around them.
    PfioCacheLocked,
}

/// Time in spans of each kind.
#[derive(Clone, Default)]
pub struct TimeByKind([Time; PfioCacheLocked as usize + 1]);

impl Kind {
    pub fn of_request(name: &str, tier: Option<Tier>) -> Self {
        match tier {
            Some(Tier::Memory) => MemoryRead,
            Some(Tier::Disk) => DiskRead,
            _ if name == Op::Read.name() => SlowerRead,
            _ if name == Op::Lock.name() => FileLock,
            _ => NameRequest,
        }
    }

    pub fn of_work(name: &str) -> Option<Self> {
        Some(match (name, name.split_once(':').unwrap_or_default()) {
            ("fetch:lock", _) => OtherReader,
            ("fetch:queue", _) => Queue,
            ("cache.disk:get" | "serve:get" | "serve:put", _) => DiskGet,
            ("cache.disk:get:read_index" | "cache.disk:get:read_data", _) => DiskIo,
            ("cache.disk:get:lock", _) => OtherProcess,
            ("cache.http:get", _) => Http,
            ("source:lock", _) => return None,
            (_, ("source", "open" | "read")) => SourceData,
            (_, ("source", "write" | "sync" | "change")) => SourceWrite,
            (_, ("source", _)) => SourceMetadata,
            (_, ("pfio.cache.http.conn", "get" | "put")) => PfioHttp,
            (_, ("pfio.v2.Zip", _)) => PfioArchive,
            (_, ("pfio.v2.Local" | "pfio.v2.S3" | "pfio.v2.Hdfs", _)) => PfioFilesystem,
            (_, ("pfio.cache.file" | "pfio.cache.multiprocessfile", call)) => match call {
                "get" | "put" => PfioCacheCall,
                _ if call.contains(":lock") => PfioCacheLocked,
                _ => return None,
            },
            _ => return None,
        })
    }
}

impl Index<Kind> for TimeByKind {
    type Output = Time;

    fn index(&self, kind: Kind) -> &Time {
        &self.0[kind as usize]
    }
}

impl TimeByKind {
    pub fn add(&mut self, kind: Kind, microseconds: f64) {
        self.add_calls(kind, 1, microseconds);
    }

    pub fn add_calls(&mut self, kind: Kind, count: u64, mean_us: f64) {
        let time = &mut self.0[kind as usize];
        time.all_us += count as f64 * mean_us;
        if mean_us >= SLOW_CALL_US {
            time.slow_us += count as f64 * mean_us;
        }
    }

    /// Adds up to `limit_us` of the time of this kind that `whole` has and this lacks, and says how much.
    pub fn add_missing(&mut self, whole: &TimeByKind, kind: Kind, limit_us: f64) -> f64 {
        let time = &mut self.0[kind as usize];
        let lacking_us = whole[kind].all_us - time.all_us;
        let taken_us = lacking_us.min(limit_us).max(0.0);
        time.all_us += taken_us;
        time.slow_us += share(taken_us, lacking_us) * (whole[kind].slow_us - time.slow_us);
        taken_us
    }

    fn sum(&self, kinds: &[Kind]) -> f64 {
        kinds.iter().map(|&kind| self[kind].all_us).sum()
    }

    /// Whether pfio's spans are all that there is to judge by.
    pub fn is_pfio(&self) -> bool {
        self.requests_us() == 0.0 && self.sum(&[PfioArchive, PfioFilesystem, PfioHttp, PfioCacheCall]) > 0.0
    }

    pub fn source_us(&self) -> f64 {
        self.sum(&[SourceData, SourceMetadata, SourceWrite])
    }

    /// Right whether or not the wait for another process lies inside a `get`.
    fn disk_us(&self) -> f64 {
        (self[DiskGet].all_us - self[OtherProcess].all_us).max(self[DiskIo].all_us)
    }

    pub fn waits_for_file_locks(&self) -> bool {
        self[FileLock].all_us > self[OtherProcess].all_us
    }

    pub fn requests_us(&self) -> f64 {
        self.sum(&[MemoryRead, DiskRead, SlowerRead, NameRequest, FileLock])
    }

    pub fn lock_against_io(&self) -> Option<LockAgainstIo> {
        (!self.is_pfio() && self.waits().total_us > 0.0).then(|| LockAgainstIo {
            other_reader_us: self[OtherReader].all_us,
            other_process_us: self[OtherProcess].all_us,
            file_locks_us: self[FileLock].all_us,
            queue_us: self[Queue].all_us,
            disk_us: self.disk_us(),
            http_us: self.sum(&[Http, PfioHttp]),
            source_us: self.source_us(),
        })
    }

    pub fn waits(&self) -> Waits {
        let source = self.source_us();
        let http = self.sum(&[Http, PfioHttp]);
        let disk = self.disk_us();
        let lock = self[OtherProcess].all_us;
        if self.is_pfio() {
            // An archive's calls contain those of the filesystem that holds it.
            let source = self[PfioArchive].all_us.max(self[PfioFilesystem].all_us);
            let (calls, locked) = (self[PfioCacheCall].all_us, self[PfioCacheLocked].all_us);
            return Waits::of(0.0, [source, http, locked, (calls - locked).max(0.0)]);
        }
        if self.requests_us() == 0.0 {
            return Waits::of(0.0, [source, http, disk, lock]);
        }
        // Time behind another thread, whose own wait is in one of the tiers.
        let second_hand = self.sum(&[OtherReader, Queue]);
        // Reads that the disk answered explain its time first.
        let local = self[DiskRead].all_us.min(disk + lock + second_hand);
        let local_left = (disk + lock - local).max(0.0);
        let tiers = source + http + local_left;
        // The other requests are shared out among what is left.
        let rest = self.sum(&[SlowerRead, NameRequest]).min(tiers + second_hand);
        let local = local + rest * share(local_left, tiers);
        // With no I/O in the trace to explain it, a wait for another reader is all that can be said.
        let unexplained = if tiers + disk + lock == 0.0 { self[OtherReader].all_us.min(local + rest) } else { 0.0 };
        Waits::of(
            self.requests_us(),
            [
                rest * share(source, tiers),
                rest * share(http, tiers),
                local * share(disk, disk + lock),
                local * share(lock, disk + lock) + self[FileLock].all_us + unexplained,
            ],
        )
    }

    /// Whether most of the time in this cause went to calls slower than a local disk's.
    pub fn is_slow(&self, cause: Cause) -> bool {
        let kinds: &[Kind] = match cause {
            Cause::Source => &[SourceData, SourceMetadata, SourceWrite, PfioArchive, PfioFilesystem],
            Cause::Http => &[Http, PfioHttp],
            Cause::Disk => &[DiskGet, DiskIo, PfioCacheLocked],
            Cause::Lock => &[OtherProcess, OtherReader, FileLock, PfioCacheCall],
            Cause::None => &[],
        };
        kinds.iter().map(|&kind| 2.0 * self[kind].slow_us - self[kind].all_us).sum::<f64>() > 0.0
    }
}

fn share(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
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
        share(microseconds, self.total_us)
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
