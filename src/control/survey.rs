//! `warmfs status` and `warmfs evict`, inside the daemon: a walk finds the files, and the tiers are asked in batches.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use crate::cache::Key;
use crate::fs::{Fs, Kernel};
use crate::readahead::prefetch::walk::{Found, Located, Tree, Walk, leads_out};

const BATCH: usize = 1024;
const MAX_MESSAGES: usize = 20;
/// For blocks on their way to the disk, which would land after the eviction.
const WRITE_PATIENCE: Duration = Duration::from_secs(2);

/// A file counts once, however many links lead to it.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Tally {
    pub files: u64,
    pub bytes: u64,
    /// Those that are cached whole.
    pub cached_files: u64,
    pub cached_bytes: u64,
    pub pinned_bytes: u64,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Findings {
    pub total: Tally,
    pub failed_paths: u64,
    /// The first few failures.
    pub messages: Vec<String>,
}

/// A running survey, as the command that started it sees it.
#[derive(Default)]
pub struct Survey {
    pub is_cancelled: AtomicBool,
    findings: Mutex<Findings>,
    counted: Mutex<FxHashSet<Key>>,
    /// The first link that leads out of the mount, as a message.
    link_out: Mutex<Option<String>>,
}

struct File {
    located: Located,
    /// The path that led to it.
    named: PathBuf,
    /// `None` if it cannot be cached.
    key: Option<Key>,
}

impl File {
    fn entry(&self) -> Option<(Key, u64)> {
        self.key.map(|key| (key, self.located.attrs.size))
    }
}

impl Tally {
    /// Counts `new` in place of `old`, which is a part of this.
    pub fn replace(&mut self, old: Self, new: Self) {
        let replaced = |count: fn(&Self) -> u64| count(self).saturating_sub(count(&old)).saturating_add(count(&new));
        *self = Self {
            files: replaced(|tally| tally.files),
            bytes: replaced(|tally| tally.bytes),
            cached_files: replaced(|tally| tally.cached_files),
            cached_bytes: replaced(|tally| tally.cached_bytes),
            pinned_bytes: replaced(|tally| tally.pinned_bytes),
        };
    }

    fn add_once(&mut self, file: &File, tally: Self, counted: &mut FxHashSet<Key>) {
        if file.key.is_none_or(|key| counted.insert(key)) {
            self.files += tally.files;
            self.cached_files += tally.cached_files;
            self.cached_bytes += tally.cached_bytes;
            // Sparse files may have any size.
            self.bytes = self.bytes.saturating_add(tally.bytes);
            self.pinned_bytes += tally.pinned_bytes;
        }
    }
}

impl Survey {
    pub fn findings(&self) -> Findings {
        self.findings.lock().clone()
    }

    /// Gives a tally for each directory in `top`.
    pub fn status(&self, fs: &Fs, tree: &dyn Tree, top: &Path) -> anyhow::Result<Vec<(OsString, Tally)>> {
        let rows = Mutex::new(BTreeMap::<OsString, (Tally, FxHashSet<Key>)>::new());
        let row_of = |directory: &Path| directory.strip_prefix(top).ok()?.iter().next().map(OsStr::to_owned);
        let walk = Walk::new(tree);
        self.for_each_batch(&walk, tree, std::iter::once(top.to_owned()), &|files| {
            let tallies = self.count(fs, files)?;
            let mut rows = rows.lock();
            for (file, tally) in files.iter().zip(tallies) {
                if let Some(name) = file.named.parent().and_then(row_of) {
                    let (row, counted) = rows.entry(name).or_default();
                    row.add_once(file, tally, counted);
                }
            }
            Ok(())
        })?;
        let mut rows = rows.into_inner();
        for name in walk.directories().iter().filter_map(|path| row_of(path)) {
            rows.entry(name).or_default();
        }
        self.findings.lock().messages.extend(self.link_out.lock().take());
        Ok(rows.into_iter().map(|(name, (row, _))| (name, row)).collect())
    }

    /// The findings tell what was there before.
    pub fn evict(&self, fs: &Fs, tree: &dyn Tree, paths: impl Iterator<Item = PathBuf>) -> anyhow::Result<()> {
        let context = fs.context();
        let in_kernel = Mutex::new(Vec::new());
        context.fetcher.drain(Instant::now() + WRITE_PATIENCE);
        self.for_each_batch(&Walk::new(tree), tree, paths, &|files| {
            self.count(fs, files)?;
            in_kernel.lock().extend(files.iter().filter_map(|file| fs.node_at(&file.located.path)));
            context.fetcher.tiers.evict(files.iter().filter_map(File::entry).collect())
        })?;
        // Not on the walk's threads: it waits for reads, which may need them.
        for node in in_kernel.into_inner() {
            context.kernel.drop_pages(node);
        }
        Ok(())
    }

    fn count(&self, fs: &Fs, files: &[File]) -> anyhow::Result<Vec<Tally>> {
        let tiers = &fs.context().fetcher.tiers;
        let mut cached = tiers.cached_bytes(files.iter().filter_map(File::entry).collect())?.into_iter();
        let mut findings = self.findings.lock();
        let mut counted = self.counted.lock();
        let tally = |file: &File| {
            let bytes = file.located.attrs.size;
            let cached_bytes = file.key.and_then(|_| cached.next()).unwrap_or(0);
            let pinned_bytes = if file.key.is_some_and(|key| tiers.is_pinned(key)) { bytes } else { 0 };
            let tally =
                Tally { files: 1, bytes, cached_files: (cached_bytes == bytes).into(), cached_bytes, pinned_bytes };
            findings.total.add_once(file, tally, &mut counted);
            tally
        };
        Ok(files.iter().map(tally).collect())
    }

    /// Calls `each` from several threads, until it fails.
    fn for_each_batch(
        &self,
        walk: &Walk,
        tree: &dyn Tree,
        paths: impl Iterator<Item = PathBuf>,
        each: &(dyn Fn(&[File]) -> anyhow::Result<()> + Sync),
    ) -> anyhow::Result<()> {
        let pending = Mutex::new(Vec::new());
        let failure = Mutex::new(None);
        let visit = |found: Found| match found {
            Found::File { file, named } => {
                let key = tree.file(&file).ok().map(|file| file.key);
                let mut pending = pending.lock();
                pending.push(File { located: file, named: named.to_owned(), key });
                let batch = (pending.len() == BATCH).then(|| std::mem::take(&mut *pending));
                drop(pending);
                if let Some(Err(error)) = batch.map(|batch| each(&batch)) {
                    *failure.lock() = Some(error);
                }
            }
            Found::Failure(path, errno) => self.fail(tree.describe(path, &errno)),
            Found::Outside { path, target, is_given } => match tree.describe(path, &leads_out(tree, &target)) {
                message if is_given => self.fail(message),
                message => _ = self.link_out.lock().get_or_insert(message),
            },
        };
        walk.run(paths, || !self.is_cancelled.load(Relaxed) && failure.lock().is_none(), &visit);
        failure.into_inner().map_or_else(|| each(&pending.lock()), Err)
    }

    fn fail(&self, message: String) {
        let mut findings = self.findings.lock();
        findings.failed_paths += 1;
        if findings.messages.len() < MAX_MESSAGES {
            findings.messages.push(message);
        }
    }
}
