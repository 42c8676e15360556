//! The built-in loader: reads every file below a directory, whole, in seeded shuffled batches.
//!
//! A warm file takes about ten microseconds, so a file costs its system calls and three atomic additions, no more.
//! Workers take files one at a time, and the one that completes a batch records the step: no other thread wakes.

use std::ffi::{CStr, CString, OsStr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::thread;

use anyhow::Context;
use crossbeam_channel::{Receiver, Sender};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rustix::fs::{Mode, OFlags};
use rustix::io::retry_on_intr;
use walkdir::WalkDir;

use super::recorder::Batch;
use super::{Ending, Plan, SharedRecorder};
use crate::clock::monotonic_ns;
use crate::control;
use crate::stats::Snapshot;

const READ_SIZE: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct DirectoryLoader {
    pub batch_size: usize,
    pub workers: usize,
    pub seed: u64,
}

/// Files are opened relative to it, so that a directory's depth does not count against it in a comparison.
pub struct Root {
    path: PathBuf,
    descriptor: OwnedFd,
}

struct Dataset {
    root: Root,
    /// Relative to the root, and sorted so that a seed means the same order on any filesystem.
    files: Vec<CString>,
}

/// One epoch's work, which all workers share.
struct Pass {
    /// Indices of files.
    order: Vec<usize>,
    next: AtomicUsize,
    batch_size: usize,
    batches: Vec<BatchProgress>,
}

#[derive(Default)]
struct BatchProgress {
    files: AtomicUsize,
    bytes: AtomicU64,
}

/// The reading threads. Each pass that is sent gets one result, and the threads end when this is dropped.
struct Workers {
    passes: Sender<Arc<Pass>>,
    results: Receiver<anyhow::Result<()>>,
}

struct Worker {
    dataset: Arc<Dataset>,
    recorder: SharedRecorder,
    buffer: Vec<u8>,
}

impl Root {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let descriptor = rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
            .with_context(|| format!("cannot open the directory {}", path.display()))?;
        Ok(Self { path: path.to_owned(), descriptor })
    }

    pub fn name(&self) -> String {
        self.path.display().to_string()
    }

    /// The counters of the warmfs mount that this is on. One that will not tell them can still be measured.
    fn mount_stats(&self, recorder: &SharedRecorder) -> Option<Snapshot> {
        control::stats_at(&self.path).unwrap_or_else(|error| {
            recorder.lock().warn(format!("no hits by tier for {}: {error:#}", self.name()));
            None
        })
    }
}

impl DirectoryLoader {
    pub(super) fn run(self, root: Root, plan: &Plan, recorder: &SharedRecorder) -> anyhow::Result<Ending> {
        let start_ns = monotonic_ns();
        let dataset = Arc::new(Dataset::walk(root, recorder)?);
        let Workers { passes, results } = self.start_workers(&dataset, recorder)?;
        let length = dataset.files.len().div_ceil(self.batch_size) as u64;
        recorder.lock().built(monotonic_ns() - start_ns, Some(length))?;

        let mut random = Xoshiro256PlusPlus::seed_from_u64(self.seed);
        let steps = plan.steps_per_epoch.map_or(length, |limit| limit.min(length)) as usize;
        let mut stats = dataset.root.mount_stats(recorder);
        for epoch in 1..=plan.epochs {
            recorder.lock().begin_epoch(monotonic_ns());
            let pass = Arc::new(Pass::shuffled(dataset.files.len(), steps, self.batch_size, &mut random));
            recorder.lock().iterator_ready(monotonic_ns());
            for _ in 0..self.workers {
                passes.send(Arc::clone(&pass))?;
            }
            for result in results.iter().take(self.workers) {
                let step = || recorder.lock().progress().epoch_steps + 1;
                result.with_context(|| format!("failed in epoch {epoch}, step {}", step()))?;
            }
            recorder.lock().end_epoch(monotonic_ns())?;
            if let Some(before) = stats.take()
                && let Some(after) = dataset.root.mount_stats(recorder)
            {
                recorder.lock().count_hits(&before, &after);
                stats = Some(after);
            }
        }
        Ok(Ending::Finished)
    }

    fn start_workers(self, dataset: &Arc<Dataset>, recorder: &SharedRecorder) -> anyhow::Result<Workers> {
        let (pass_sender, passes) = crossbeam_channel::bounded::<Arc<Pass>>(self.workers);
        let (result_sender, results) = crossbeam_channel::bounded(self.workers);
        for _ in 0..self.workers {
            let (passes, result_sender) = (passes.clone(), result_sender.clone());
            let mut worker =
                Worker { dataset: dataset.clone(), recorder: recorder.clone(), buffer: vec![0; READ_SIZE] };
            let work = move || passes.iter().try_for_each(|pass| result_sender.send(worker.share(&pass)));
            let thread = thread::Builder::new().name("reader".into());
            thread.spawn(work).context("cannot start that many threads; lower --workers")?;
        }
        Ok(Workers { passes: pass_sender, results })
    }
}

impl Dataset {
    /// Follows symbolic links, of which many datasets are made.
    fn walk(root: Root, recorder: &SharedRecorder) -> anyhow::Result<Self> {
        let mut files = Vec::new();
        let mut skipped = 0;
        let mut first_error = None;
        for entry in WalkDir::new(&root.path).follow_links(true) {
            match entry {
                Ok(entry) if entry.file_type().is_file() => {
                    files.push(CString::new(entry.path().strip_prefix(&root.path)?.as_os_str().as_bytes())?);
                }
                Ok(_) => {}
                Err(error) => {
                    skipped += 1;
                    first_error.get_or_insert(error);
                }
            }
        }
        match (files.is_empty(), first_error) {
            (true, None) => anyhow::bail!("{} holds no files; name a directory with data in it", root.name()),
            (true, Some(error)) => anyhow::bail!("found no files in {}: {error}", root.name()),
            (false, Some(error)) => recorder.lock().warn(format!("paths left out: {skipped}; the first: {error}")),
            (false, None) => {}
        }
        files.sort_unstable();
        Ok(Self { root, files })
    }
}

impl Pass {
    fn shuffled(files: usize, steps: usize, batch_size: usize, random: &mut Xoshiro256PlusPlus) -> Self {
        let mut order: Vec<usize> = (0..files).collect();
        order.shuffle(random);
        order.truncate(steps.saturating_mul(batch_size));
        let batches = (0..steps).map(|_| BatchProgress::default()).collect();
        Self { order, next: AtomicUsize::new(0), batch_size, batches }
    }

    /// Counts the file at `position` as read, and returns its batch if that is now whole.
    fn complete(&self, position: usize, bytes: u64) -> Option<Batch> {
        let index = position / self.batch_size;
        let size = self.batch_size.min(self.order.len() - index * self.batch_size);
        let batch = &self.batches[index];
        batch.bytes.fetch_add(bytes, Ordering::Relaxed);
        let is_whole = batch.files.fetch_add(1, Ordering::AcqRel) + 1 == size;
        is_whole.then(|| Batch::Files { files: size as u64, bytes: batch.bytes.load(Ordering::Relaxed) })
    }
}

impl Worker {
    /// Reads files of `pass` until none is left.
    fn share(&mut self, pass: &Pass) -> anyhow::Result<()> {
        let Dataset { root, files } = &*self.dataset;
        loop {
            let position = pass.next.fetch_add(1, Ordering::Relaxed);
            let Some(file) = pass.order.get(position).map(|&index| &files[index]) else { return Ok(()) };
            let bytes = read_whole(root, file, &mut self.buffer).with_context(|| {
                format!("cannot read {}", root.path.join(OsStr::from_bytes(file.to_bytes())).display())
            })?;
            if let Some(batch) = pass.complete(position, bytes) {
                // The clock is read under the lock, so that steps are in the order of their times.
                let mut recorder = self.recorder.lock();
                recorder.step(monotonic_ns(), batch)?;
            }
        }
    }
}

fn read_whole(root: &Root, file: &CStr, buffer: &mut [u8]) -> rustix::io::Result<u64> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = retry_on_intr(|| rustix::fs::openat(&root.descriptor, file, flags, Mode::empty()))?;
    let mut total = 0;
    loop {
        match retry_on_intr(|| rustix::io::read(&file, &mut *buffer))? {
            0 => return Ok(total),
            length => total += length as u64,
        }
    }
}
