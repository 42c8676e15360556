//! `warmfs prefetch`, inside the daemon: a walk finds the files, and workers fill the tiers block by block.
//!
//! It has threads of its own, so it never stands in a reader's queue, and it runs only a few of them
//! while readers are waiting for the source too.

mod resolver;

use std::collections::HashSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;
use rustix::fs::OFlags;

use resolver::{Located, Resolver};

use super::Fs;
use crate::cache::Key;
use crate::fs::live::fetch::{CachedFile, FetchError, Filling, Remote};
use crate::readahead::{PrefetchHandle, Progress};
use crate::source::{Attrs, Errno, Kind, SETTLE_TIME, SourceFile, User};
use crate::stats::Tier;
use crate::workers::map_blocking;

/// How far the walk may run ahead, in blocks.
const QUEUE_CAPACITY: usize = 250_000;
const WORKERS_BESIDE_READERS: usize = 4;
const MAX_MESSAGES: usize = 20;

pub struct Prefetch<'a> {
    fs: Arc<Fs>,
    filling: Filling,
    progress: &'a Mutex<Progress>,
    is_cancelled: &'a AtomicBool,
    seen: Mutex<HashSet<Key>>,
}

struct Wanted {
    file: Arc<CachedFile>,
    attrs: Attrs,
    found: Instant,
    blocks_left: AtomicU64,
    has_failed: AtomicBool,
}

type Work = (Arc<Wanted>, u64);

impl<'a> Prefetch<'a> {
    pub fn new(fs: Arc<Fs>, handle: &'a PrefetchHandle) -> Self {
        let PrefetchHandle { progress, is_cancelled } = handle;
        progress.lock().has_disk = fs.fetcher.stores.disk.is_some();
        Self { fs, filling: Filling::begin(), progress, is_cancelled, seen: Mutex::default() }
    }

    /// Returns when everything that `paths` names is stored or has failed.
    pub fn run(&self, paths: impl Iterator<Item = PathBuf>, jobs: usize) -> anyhow::Result<()> {
        let stores = &self.fs.fetcher.stores;
        let has_target = stores.disk.is_some() || stores.http.as_ref().is_some_and(|http| !http.is_read_only());
        anyhow::ensure!(
            has_target,
            "this mount has no disk tier and no remote that it may write to, so nothing would be stored"
        );
        stores.http.iter().for_each(|http| http.try_again());
        let resolver = Resolver::new(&self.fs);
        thread::scope(|scope| {
            let (queue, work) = crossbeam_channel::bounded(QUEUE_CAPACITY);
            for rank in 0..jobs {
                let work = work.clone();
                thread::Builder::new().name("prefetch".into()).spawn_scoped(scope, move || self.work(rank, &work))?;
            }
            self.walk(&resolver, paths, &queue);
            std::io::Result::Ok(())
        })?;
        if self.fs.config.immutable {
            map_blocking(&resolver.directories(), |path| self.publish(path));
        }
        Ok(())
    }

    fn publish(&self, directory: &Path) {
        // A directory that cannot be listed has been reported by the walk.
        let publish = || self.fs.listings.publish(&User::default(), directory).unwrap_or(Ok(()));
        if !self.is_cancelled.load(Relaxed)
            && let Err(cause) = self.filling.patience.persist(publish)
        {
            self.put_failed(&cause);
        }
    }

    fn walk(&self, resolver: &Resolver, mut paths: impl Iterator<Item = PathBuf>, queue: &Sender<Work>) {
        let mut directories = Vec::new();
        while !self.is_cancelled.load(Relaxed) {
            if directories.is_empty() {
                let batch: Vec<PathBuf> = paths.by_ref().take(512).collect();
                for (path, located) in batch.iter().zip(map_blocking(&batch, |path| resolver.resolve(path))) {
                    match located {
                        Ok(located) if located.attrs.is_dir() => directories.push(located),
                        Ok(located) => self.want(&located, queue),
                        Err(Errno::XDEV) => self.path_failed(path, "it leads out of the mount"),
                        Err(errno) => self.path_failed(path, errno),
                    }
                }
                if batch.is_empty() {
                    return;
                }
            } else {
                let batch = directories.split_off(directories.len().saturating_sub(16));
                directories
                    .extend(map_blocking(&batch, |directory| self.walk_directory(resolver, directory, queue)).concat());
            }
        }
    }

    /// Queues the directory's files, and returns its subdirectories. Links to directories are not followed.
    fn walk_directory(&self, resolver: &Resolver, directory: &Located, queue: &Sender<Work>) -> Vec<Located> {
        let (mut directories, mut unresolved) = (Vec::new(), Vec::new());
        let listed = resolver.enter(directory.clone()).and_then(|directory| {
            self.fs.children(&directory.path, Ok, |name, attrs| match attrs {
                Ok(attrs) if attrs.is_dir() => directories.push(directory.child(name, attrs)),
                Ok(attrs) if attrs.kind() != Kind::Symlink => self.want(&directory.child(name, attrs), queue),
                _ => unresolved.push(directory.path.join(name)),
            })
        });
        if let Err(errno) = listed {
            self.path_failed(&directory.path, errno);
        }
        for (path, located) in unresolved.iter().zip(map_blocking(&unresolved, |path| resolver.resolve(path))) {
            match located {
                Ok(located) => self.want(&located, queue),
                // A link to nothing in the mount has nothing to fetch.
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV) => {}
                Err(errno) => self.path_failed(path, errno),
            }
        }
        directories
    }

    fn want(&self, located: &Located, queue: &Sender<Work>) {
        let (Located { path, attrs, is_reachable }, source) = (located.clone(), self.fs.source.clone());
        let key = self.fs.config.keys.of_file(&source, &path, &attrs);
        if attrs.kind() != Kind::RegularFile || !self.seen.lock().insert(key) {
            return;
        }
        if !self.fs.config.keys.has_version(&attrs) {
            return self.path_failed(&path, "its ctime is 0, so it is cached only under an explicit --namespace");
        }
        let (version, is_public) = (source.version(&attrs), is_reachable && attrs.others_may_read());
        let (opened, same_path) = (Mutex::new(None::<Arc<SourceFile>>), path.clone());
        let open = Box::new(move || {
            let mut opened = opened.lock();
            let file = opened
                .take()
                .map_or_else(|| source.open_file(&User::default(), &same_path, OFlags::RDONLY).map(Arc::new), Ok)?;
            Ok(opened.insert(file).clone())
        });
        let file = Arc::new(CachedFile { key, version, path, is_public, open });
        let blocks = file.blocks();
        let mut progress = self.progress.lock();
        progress.files_found += 1;
        progress.bytes_found += attrs.size;
        progress.files_done += u64::from(blocks == 0);
        drop(progress);
        let wanted = Arc::new(Wanted {
            file,
            attrs,
            found: Instant::now(),
            blocks_left: blocks.into(),
            has_failed: false.into(),
        });
        // Sending fails only if every worker has gone.
        let _ = (0..blocks).try_for_each(|index| queue.send((wanted.clone(), index)).map_err(drop));
    }

    fn work(&self, rank: usize, work: &Receiver<Work>) {
        loop {
            while rank >= WORKERS_BESIDE_READERS && self.fs.fetcher.readers_are_missing() && !work.is_empty() {
                thread::sleep(Duration::from_millis(20));
            }
            let Ok((wanted, index)) = work.recv() else { return };
            if !self.is_cancelled.load(Relaxed) && !wanted.has_failed.load(Relaxed) {
                self.fill(&wanted, index);
            }
        }
    }

    fn fill(&self, wanted: &Wanted, index: u64) {
        let Wanted { file, attrs, found, .. } = wanted;
        while !self.fs.source.is_settled(attrs, found.elapsed()) {
            thread::sleep(SETTLE_TIME / 40);
        }
        let filled = match self.fs.fetcher.fill(file, index, &self.filling) {
            Ok(filled) => filled,
            Err(_) if wanted.has_failed.swap(true, Relaxed) => return,
            Err(FetchError::Source(errno)) => return self.path_failed(&file.path, errno),
            Err(FetchError::Changed) if self.fs.config.immutable => {
                return self.path_failed(&file.path, "it differs from its listing; run `warmfs refresh` first");
            }
            Err(FetchError::Changed) => return self.path_failed(&file.path, "it changed while it was read"),
        };
        if let Remote::Failed(failure) = &filled.remote {
            self.put_failed(failure);
        }
        let mut progress = self.progress.lock();
        let bytes_if = |condition: bool| if condition { filled.bytes } else { 0 };
        progress.files_done += u64::from(wanted.blocks_left.fetch_sub(1, Relaxed) == 1);
        progress.bytes_done += filled.bytes;
        progress.bytes_from_source += bytes_if(filled.from == Some(Tier::Source));
        progress.bytes_from_remote += bytes_if(filled.from == Some(Tier::Http));
        progress.bytes_from_disk += bytes_if(filled.from == Some(Tier::Disk));
        progress.bytes_not_on_disk += bytes_if(!filled.is_on_disk);
        progress.bytes_in_no_tier += bytes_if(!filled.is_on_disk && !matches!(filled.remote, Remote::Holds));
        progress.bytes_kept_private += bytes_if(matches!(filled.remote, Remote::Private));
    }

    fn path_failed(&self, path: &Path, reason: impl Display) {
        let mut progress = self.progress.lock();
        progress.failed_paths += 1;
        if progress.messages.len() < MAX_MESSAGES {
            progress.messages.push(format!("{}: {reason}", self.fs.config.mountpoint.join(path).display()));
        }
    }

    fn put_failed(&self, failure: &str) {
        let mut progress = self.progress.lock();
        progress.failed_puts += 1;
        if progress.failed_puts == 1 {
            progress.messages.push(format!("a PUT failed: {failure}"));
        }
    }
}
