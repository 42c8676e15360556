//! `warmfs prefetch`, inside the daemon: a walk finds the files, and their blocks join the queue as its last producer.

mod progress;
pub mod walk;

use std::collections::HashSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};

pub use progress::{PrefetchHandle, Progress};
use walk::{Found, Located, Tree, Walk, leads_out};

use super::ReadAhead;
use super::requester::Requester;
use crate::cache::Key;
use crate::cache::store::Admission;
use crate::clock::wall_ns;
use crate::fetch::scheduler::{Lane, Priority};
use crate::fetch::{CachedFile, FetchError, Outcome, Producer, PutRetry, Reach, Want};
use crate::runtime;
use crate::source::{Errno, SETTLE_TIME};
use crate::stats::Tier;

/// How far the walk may run ahead, in files.
const QUEUE_CAPACITY: usize = 250_000;
/// How soon a prefetch that waits notices that it is cancelled, or that a young file has settled.
const LOOK_INTERVAL: std::time::Duration = SETTLE_TIME.checked_div(40).unwrap();

struct Wanted {
    file: Arc<CachedFile>,
    located: Located,
    found: Instant,
}

struct Prefetch<'a> {
    requester: &'a Requester,
    tree: &'a dyn Tree,
    handle: &'a PrefetchHandle,
    /// It displaces only what was last used before it began, and so nothing that it stored itself.
    admission: Admission,
    pins: bool,
    /// The most blocks at once, and a permit for each.
    jobs: usize,
    running: Semaphore,
    retry: Arc<PutRetry>,
    seen: Mutex<HashSet<Key>>,
    /// The first link that the walk met which leads out of the mount, as a message.
    link_out: Mutex<Option<String>>,
}

impl ReadAhead {
    /// Returns when everything that `paths` names is stored or has failed. If it `pins`, nothing is fetched until all
    /// the files are found and pinned.
    pub fn prefetch(
        &self,
        tree: &dyn Tree,
        paths: impl Iterator<Item = PathBuf>,
        (jobs, pins): (usize, bool),
        handle: &PrefetchHandle,
    ) -> anyhow::Result<()> {
        let fetcher = &self.requester.fetcher;
        let has_disk = fetcher.tiers.disk().is_some();
        anyhow::ensure!(has_disk || !pins, "this mount has no disk tier, so nothing can be pinned");
        anyhow::ensure!(
            has_disk || fetcher.tiers.remote().is_some_and(|remote| !remote.is_read_only()),
            "this mount has no disk tier and no remote that it may write to, so nothing would be stored"
        );
        handle.progress.lock().has_disk = has_disk;
        fetcher.tiers.try_remote_again();
        if let Some(disk) = fetcher.tiers.disk() {
            disk.wait_until_indexed();
        }
        let prefetch = Prefetch {
            requester: &self.requester,
            tree,
            handle,
            admission: Admission::Displace { before: wall_ns() },
            pins,
            jobs,
            running: Semaphore::new(jobs),
            retry: Arc::default(),
            seen: Mutex::default(),
            link_out: Mutex::default(),
        };
        let walk = Walk::new(tree);
        thread::scope(|scope| {
            let (queue, queued) = mpsc::channel(QUEUE_CAPACITY);
            let store = || runtime::handle().block_on(prefetch.store_all(queued));
            thread::Builder::new().name("prefetch".into()).spawn_scoped(scope, store)?;
            prefetch.find_all(&walk, paths, queue)
        })?;
        // Publishing waits for other lanes, and for young files to settle.
        fetcher.scheduler.map(Lane::Wait, Priority::Background, &walk.directories(), |path| prefetch.publish(path));
        if let Some(message) = prefetch.link_out.into_inner() {
            let mut progress = handle.progress.lock();
            progress.failed_paths += u64::from(progress.files_found == 0);
            progress.messages.push(message);
        }
        Ok(())
    }
}

impl Prefetch<'_> {
    fn goes_on(&self) -> bool {
        !self.handle.is_cancelled.load(Relaxed)
    }

    fn find_all(
        &self,
        walk: &Walk,
        paths: impl Iterator<Item = PathBuf>,
        queue: mpsc::Sender<Box<Wanted>>,
    ) -> anyhow::Result<()> {
        // Sending fails only if the thread that stores has gone.
        let enqueue = |wanted| drop(queue.blocking_send(Box::new(wanted)));
        if !self.pins {
            walk.run(paths, || self.goes_on(), &|found| self.visit(found, enqueue));
            return Ok(());
        }
        let all = Mutex::new(Vec::new());
        walk.run(paths, || self.goes_on(), &|found| self.visit(found, |wanted| all.lock().push(wanted)));
        let all = all.into_inner();
        if self.goes_on() {
            self.pin(&all).context("nothing was pinned")?;
            for wanted in all {
                enqueue(wanted);
            }
        }
        Ok(())
    }

    fn pin(&self, all: &[Wanted]) -> anyhow::Result<()> {
        let tiers = &self.requester.fetcher.tiers;
        if let Some(large) = all.iter().find(|wanted| tiers.disk_of(&wanted.file).is_none()) {
            anyhow::bail!(self.tree.describe(&large.file.path, &"it is larger than --max-file-size"));
        }
        let files: Vec<_> = all.iter().map(|wanted| (wanted.file.key, wanted.file.size)).collect();
        Ok(tiers.disk().map_or(Ok(()), |disk| disk.pin(&files))?)
    }

    fn visit(&self, found: Found, take: impl FnOnce(Wanted)) {
        match found {
            Found::File { file, .. } => {
                if let Some(wanted) = self.want(file)
                    && self.seen.lock().insert(wanted.file.key)
                {
                    self.handle.progress.lock().note_file(wanted.file.size);
                    take(wanted);
                }
            }
            Found::Failure(path, errno) => self.path_failed(path, errno),
            Found::Outside { path, target, is_given: true } => self.path_failed(path, leads_out(self.tree, &target)),
            Found::Outside { path, target, is_given: false } => {
                self.link_out.lock().get_or_insert_with(|| self.tree.describe(path, &leads_out(self.tree, &target)));
            }
        }
    }

    fn want(&self, located: Located) -> Option<Wanted> {
        let file = self.tree.file(&located).inspect_err(|reason| self.path_failed(&located.path, reason)).ok()?;
        Some(Wanted { file, located, found: Instant::now() })
    }

    /// Runs on a thread of its own, so it may call the tree and the disk, which block.
    async fn store_all(&self, mut queued: mpsc::Receiver<Box<Wanted>>) {
        let files = stream::poll_fn(move |context| queued.poll_recv(context));
        let cancelled = async {
            while self.goes_on() {
                tokio::time::sleep(LOOK_INTERVAL).await;
            }
        };
        tokio::select! {
            () = files.for_each_concurrent(self.jobs, |wanted| self.store_file(*wanted)) => {}
            () = cancelled => {}
        }
    }

    /// A file that turns out to have other attributes is tried once more, under those.
    async fn store_file(&self, wanted: Wanted) {
        let mut result = self.store_blocks(&wanted).await;
        if result == Err(FetchError::Changed) {
            let Some(successor) = self.successor(&wanted) else { return };
            result = self.store_blocks(&successor).await;
            if result == Err(FetchError::Changed) {
                self.requester.fetcher.demote(successor.file.key);
            }
        }
        let path = &wanted.located.path;
        match result {
            Ok(()) => self.handle.progress.lock().files_done += 1,
            Err(FetchError::Source(Errno::CANCELED)) => {}
            Err(FetchError::Source(errno)) => self.path_failed(path, errno),
            Err(FetchError::Changed) => self.path_failed(path, "it keeps changing"),
        }
    }

    fn successor(&self, old: &Wanted) -> Option<Wanted> {
        let path = &old.located.path;
        // A version that the source no longer has must not keep its room, or its pin, for good.
        self.requester.fetcher.demote(old.file.key);
        let attrs = self.tree.recheck(&old.located).inspect_err(|reason| self.path_failed(path, reason)).ok()?;
        let new = self.want(Located { attrs, ..old.located.clone() })?;
        if self.pins
            && let Err(error) = self.pin(std::slice::from_ref(&new))
        {
            self.path_failed(path, error);
        }
        Some(new)
    }

    async fn store_blocks(&self, wanted: &Wanted) -> Result<(), FetchError> {
        while !self.tree.is_settled(&wanted.located.attrs, wanted.found.elapsed()) {
            tokio::time::sleep(LOOK_INTERVAL).await;
        }
        let bytes_done = AtomicU64::new(0);
        let blocks = stream::iter(0..wanted.file.blocks()).map(Ok);
        let store = |index| self.store_block(&wanted.file, index, &bytes_done);
        let result = blocks.try_for_each_concurrent(self.jobs, store).await;
        if result == Err(FetchError::Changed) {
            self.handle.progress.lock().bytes_done -= bytes_done.into_inner();
        }
        result
    }

    async fn store_block(&self, file: &Arc<CachedFile>, index: u64, bytes_done: &AtomicU64) -> Result<(), FetchError> {
        let _job = self.running.acquire().await;
        let fetcher = &self.requester.fetcher;
        let address = file.address(index);
        let bytes = address.length() as u64;
        let remote = fetcher.tiers.remote_of(file).filter(|remote| !remote.is_read_only());
        let uploads = remote.is_some_and(|remote| remote.accepts(file.is_public));
        let disk_takes_it =
            || fetcher.tiers.disk_of(file).is_some() && fetcher.tiers.would_keep(file, address, self.admission);

        let mut outcome = None;
        if uploads || disk_takes_it() || fetcher.is_on_disk(file, address).await {
            outcome = Some(self.fetch_block(file, index, uploads).await?);
        }
        bytes_done.fetch_add(bytes, Relaxed);
        self.handle.progress.lock().note_block(bytes, outcome.as_ref(), remote.is_some() && !uploads);
        Ok(())
    }

    async fn fetch_block(&self, file: &Arc<CachedFile>, index: u64, uploads: bool) -> Result<Outcome, FetchError> {
        let address = file.address(index);
        self.requester.rate.take(address.length() as u64).await;
        let want = Want {
            file: file.clone(),
            address,
            place: self.requester.place(Producer::Prefetch),
            admission: self.admission,
            reach: Reach::Source,
            cancel: Some(self.handle.is_cancelled.clone()),
        };
        let outcome = self.requester.fetcher.store(want, uploads.then(|| self.retry.clone())).await;
        if !outcome.as_ref().is_ok_and(|outcome| outcome.from == Tier::Source) {
            self.requester.rate.refund(address.length() as u64);
        }
        outcome
    }

    fn publish(&self, directory: &Path) {
        if self.goes_on()
            && let Err(cause) = self.retry.run_blocking(|| self.tree.publish(directory))
        {
            self.handle.progress.lock().note_failed_put(&cause);
        }
    }

    fn path_failed(&self, path: &Path, reason: impl Display) {
        self.handle.progress.lock().note_failed_path(self.tree.describe(path, &reason));
    }
}
