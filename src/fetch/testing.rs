//! A disk, and a source that unit tests script.

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::scheduler::Scheduler;
use super::{CachedFile, Check, FetchError, Fetcher, Origin, Served, SourceBytes, Tiers};
use crate::cache::disk::{Disk, Limits, MinFree};
use crate::cache::policy::Eviction;
use crate::cache::{Key, Stores};

pub const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Holds the calls that come while it is shut.
#[derive(Default)]
pub struct Gate {
    is_shut: Mutex<bool>,
    opened: Condvar,
    pub calls: AtomicUsize,
}

impl Gate {
    pub fn set_shut(&self, is_shut: bool) {
        *self.is_shut.lock() = is_shut;
        self.opened.notify_all();
    }

    fn pass(&self) {
        self.calls.fetch_add(1, SeqCst);
        self.opened.wait_while(&mut self.is_shut.lock(), |is_shut| *is_shut);
    }

    #[track_caller]
    pub fn wait_for_calls(&self, calls: usize) {
        wait_until("the calls have come", || self.calls.load(SeqCst) >= calls);
    }
}

/// A real cache disk, in a directory of its own.
pub struct TestDisk {
    pub disk: Arc<Disk>,
    directory: tempfile::TempDir,
}

impl TestDisk {
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let limits = Limits { size: None, min_free: MinFree::Default };
        Self { disk: Disk::open(directory.path(), limits, Eviction::Epoch).unwrap(), directory }
    }

    /// How many entries of one block it holds.
    pub fn count(&self) -> usize {
        let files = walkdir::WalkDir::new(self.directory.path()).into_iter().flatten();
        files.filter(|file| file.file_name().len() == 2 * size_of::<Key>()).count()
    }
}

/// Each byte is a function of its offset.
#[derive(Default)]
pub struct FakeSource {
    pub reads: Gate,
    pub bytes_read: AtomicUsize,
    /// For the next read only.
    pub error: Mutex<Option<FetchError>>,
    pub fails_strict_check: AtomicBool,
    pub delay: Duration,
}

pub fn content(range: Range<u64>) -> Vec<u8> {
    let pattern: Vec<u8> = (0..251).map(|offset| ((range.start + offset) % 251) as u8).collect();
    let mut bytes = pattern.repeat((range.end - range.start) as usize / 251 + 1);
    bytes.truncate((range.end - range.start) as usize);
    bytes
}

impl Origin for Arc<FakeSource> {
    fn read(&self, offset: u64, length: usize, check: Check) -> Result<SourceBytes, FetchError> {
        self.reads.pass();
        std::thread::sleep(self.delay);
        let is_right = !self.fails_strict_check.load(SeqCst);
        if let Some(error) = self.error.lock().take() {
            return Err(error);
        }
        if check == Check::Strict && !is_right {
            return Err(FetchError::Changed);
        }
        self.bytes_read.fetch_add(length, SeqCst);
        let confirm = (check == Check::Quick).then(|| Box::new(move || is_right) as _);
        Ok(SourceBytes { data: content(offset..offset + length as u64), confirm })
    }
}

impl FakeSource {
    pub fn file(self: &Arc<Self>, path: impl AsRef<Path>, size: u64) -> Arc<CachedFile> {
        let key = Key::from_hash(blake3::hash(path.as_ref().as_os_str().as_encoded_bytes()).as_bytes());
        Arc::new(CachedFile {
            key,
            size,
            source: None,
            path: path.as_ref().into(),
            is_public: true,
            origin: Some(Box::new(self.clone())),
        })
    }
}

pub fn fetcher(memory_size: u64, disk: Option<&TestDisk>) -> Arc<Fetcher> {
    let stores = Stores { disk: disk.map(|disk| disk.disk.clone()), http: None };
    Fetcher::new(Tiers::new(memory_size, stores, None), Scheduler::default())
}

/// A result that is still to come.
pub struct Pending<T>(mpsc::Receiver<T>);

impl<T: Send + 'static> Pending<T> {
    pub fn new() -> (impl FnOnce(T) + Send + 'static, Self) {
        let (sender, receiver) = mpsc::channel();
        (move |result| drop(sender.send(result)), Self(receiver))
    }

    #[track_caller]
    pub fn wait(self) -> T {
        self.0.recv_timeout(PATIENCE).expect("an answer comes")
    }
}

pub fn bytes_of(served: &Served) -> Vec<u8> {
    served.parts.concat()
}
