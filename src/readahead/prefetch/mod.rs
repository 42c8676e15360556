//! `warmfs prefetch`, inside the daemon: a walk finds the files, and their blocks go through the pipeline in the
//! scheduler's last class. Only a few do at once while readers are waiting for the source too.

pub mod walk;

use std::collections::HashSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use walk::{Found, Located, Tree, Walk, leads_out};

use super::ReadAhead;
use crate::cache::Key;
use crate::cache::store::Admission;
use crate::clock::wall_ns;
use crate::fetch::scheduler::{Cancel, Lane, Priority, Ticket};
use crate::fetch::{CachedFile, FetchError, Outcome, PutRetry};
use crate::source::SETTLE_TIME;
use crate::stats::Tier;

/// How far the walk may run ahead, in files.
const QUEUE_CAPACITY: usize = 250_000;
const JOBS_BESIDE_READERS: usize = 4;
const MAX_MESSAGES: usize = 20;

/// A running prefetch, as the command that started it sees it.
#[derive(Default)]
pub struct PrefetchHandle {
    pub progress: Mutex<Progress>,
    pub is_cancelled: Cancel,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Progress {
    pub files_found: u64,
    pub bytes_found: u64,
    pub files_done: u64,
    pub bytes_done: u64,
    pub bytes_from_source: u64,
    pub bytes_from_remote: u64,
    pub bytes_from_disk: u64,
    /// Refused by the disk tier, or with no disk tier to take them.
    pub bytes_not_on_disk: u64,
    pub bytes_in_no_tier: u64,
    pub bytes_kept_private: u64,
    pub failed_paths: u64,
    pub failed_puts: u64,
    pub has_disk: bool,
    /// The first few failures.
    pub messages: Vec<String>,
}

struct Wanted {
    file: Arc<CachedFile>,
    located: Located,
    found: Instant,
    is_second_try: bool,
    blocks_left: AtomicU64,
    bytes_done: AtomicU64,
    has_failed: AtomicBool,
}

/// A block that is on its way, or that has been passed over.
struct Block {
    wanted: Arc<Wanted>,
    bytes: u64,
    /// Kept from the remote, since others may not read the file.
    is_private: bool,
}

struct Prefetch<'a> {
    read_ahead: &'a ReadAhead,
    tree: &'a dyn Tree,
    handle: &'a PrefetchHandle,
    /// It displaces only what was last used before it began, and so nothing that it stored itself.
    admission: Admission,
    pins: bool,
    retry: Arc<PutRetry>,
    seen: Mutex<HashSet<Key>>,
    /// The first link that the walk met which leads out of the mount, as a message.
    link_out: Mutex<Option<String>>,
}

type Ended = (Block, Outcome);

/// The blocks on their way.
struct Window {
    jobs: usize,
    in_flight: usize,
    ended: (Sender<Ended>, Receiver<Ended>),
    /// Files to try again, under their new attributes.
    changed: Vec<Arc<Wanted>>,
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
        let tiers = &self.fetcher.tiers;
        let has_disk = tiers.disk_for(0).is_some();
        anyhow::ensure!(has_disk || !pins, "this mount has no disk tier, so nothing can be pinned");
        anyhow::ensure!(
            has_disk || tiers.http_for(0).is_some_and(|http| !http.is_read_only()),
            "this mount has no disk tier and no remote that it may write to, so nothing would be stored"
        );
        handle.progress.lock().has_disk = has_disk;
        tiers.try_remote_again();
        let (admission, (retry, seen, link_out)) = (Admission::Displace { before: wall_ns() }, Default::default());
        let (prefetch, walk) =
            (&Prefetch { read_ahead: self, tree, handle, admission, pins, retry, seen, link_out }, Walk::new(tree));
        thread::scope(|scope| {
            let (queue, queued) = crossbeam_channel::bounded(QUEUE_CAPACITY);
            thread::Builder::new()
                .name("prefetch".into())
                .spawn_scoped(scope, move || prefetch.store_all(&queued, jobs))?;
            // Sending fails only if the thread that stores has gone.
            let enqueue = |wanted| drop(queue.send(wanted));
            if !pins {
                walk.run(paths, || prefetch.goes_on(), &|found| prefetch.visit(found, enqueue));
                return anyhow::Ok(());
            }
            let all = Mutex::new(Vec::new());
            walk.run(paths, || prefetch.goes_on(), &|found| prefetch.visit(found, |wanted| all.lock().push(wanted)));
            if prefetch.goes_on() {
                prefetch.pin(&all.lock()).context("nothing was pinned")?;
                all.into_inner().into_iter().for_each(enqueue);
            }
            Ok(())
        })?;
        // Publishing waits for other lanes, and for young files to settle.
        self.fetcher.scheduler.map(Lane::Wait, Priority::Prefetch, &walk.directories(), |path| prefetch.publish(path));
        if let Some(message) = prefetch.link_out.lock().take() {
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

    fn pin(&self, all: &[Arc<Wanted>]) -> anyhow::Result<()> {
        let tiers = &self.read_ahead.fetcher.tiers;
        if let Some(Wanted { file, .. }) =
            all.iter().map(Arc::as_ref).find(|one| tiers.disk_for(one.file.size).is_none())
        {
            anyhow::bail!(self.tree.describe(&file.path, &"it is larger than --max-file-size"));
        }
        let files: Vec<_> = all.iter().map(|wanted| (wanted.file.key, wanted.file.size)).collect();
        Ok(tiers.disk_for(0).map_or(Ok(()), |disk| disk.pin(&files))?)
    }

    /// A version that the source no longer has must not keep its room for good.
    fn move_pin(&self, old: &Wanted, new: Option<&Arc<Wanted>>) {
        self.read_ahead.fetcher.demote(old.file.key);
        if let Some(Err(error)) = new.map(|new| self.pin(std::slice::from_ref(new))) {
            self.path_failed(&old.located.path, error);
        }
    }

    fn visit(&self, found: Found, take: impl FnOnce(Arc<Wanted>)) {
        match found {
            Found::File { file, .. } => {
                let Some(wanted) = self.want(file, false).filter(|wanted| self.seen.lock().insert(wanted.file.key))
                else {
                    return;
                };
                let mut progress = self.handle.progress.lock();
                progress.files_found += 1;
                progress.bytes_found += wanted.file.size;
                progress.files_done += u64::from(wanted.file.size == 0);
                drop(progress);
                take(wanted);
            }
            Found::Failure(path, errno) => self.path_failed(path, errno),
            Found::Outside { path, target, is_given } => {
                let reason = leads_out(self.tree, &target);
                if is_given {
                    return self.path_failed(path, reason);
                }
                self.link_out.lock().get_or_insert_with(|| self.tree.describe(path, &reason));
            }
        }
    }

    fn want(&self, located: Located, is_second_try: bool) -> Option<Arc<Wanted>> {
        let file = self.tree.file(&located).inspect_err(|reason| self.path_failed(&located.path, reason)).ok()?;
        let (blocks_left, (bytes_done, has_failed)) = (file.blocks().into(), Default::default());
        Some(Arc::new(Wanted {
            file,
            located,
            found: Instant::now(),
            is_second_try,
            blocks_left,
            bytes_done,
            has_failed,
        }))
    }

    fn store_all(&self, queued: &Receiver<Arc<Wanted>>, jobs: usize) {
        let mut window = Window { jobs, in_flight: 0, ended: crossbeam_channel::unbounded(), changed: Vec::new() };
        let mut queued = Some(queued);
        while queued.is_some() || window.in_flight > 0 || !window.changed.is_empty() {
            if let Some(wanted) = window.changed.pop() {
                self.store_file(&wanted, &mut window);
                continue;
            }
            let ended = window.ended.1.clone();
            crossbeam_channel::select_biased! {
                recv(ended) -> block => block.into_iter().for_each(|block| self.end(block, &mut window)),
                recv(queued.unwrap_or(&crossbeam_channel::never())) -> wanted => match wanted {
                    Ok(wanted) => self.store_file(&wanted, &mut window),
                    Err(_) => queued = None,
                },
            }
        }
    }

    /// Waits, and meanwhile takes the outcomes that come.
    fn wait(&self, window: &mut Window, longest: Duration) {
        if let Ok(block) = window.ended.1.recv_timeout(longest.min(SETTLE_TIME / 40)) {
            self.end(block, window);
        }
    }

    fn store_file(&self, wanted: &Arc<Wanted>, window: &mut Window) {
        let (fetcher, file) = (&self.read_ahead.fetcher, &wanted.file);
        let remote = fetcher.tiers.http_for(file.size).filter(|http| !http.is_read_only());
        let uploads = remote.is_some_and(|http| http.accepts(file.is_public));
        let goes_on = || self.goes_on() && !wanted.has_failed.load(Relaxed);
        for index in (0..file.blocks()).take_while(|_| goes_on()) {
            let item = file.item(index, self.admission);
            let bytes = item.address.length() as u64;
            let block = Block { wanted: wanted.clone(), bytes, is_private: remote.is_some() && !uploads };
            let disk = fetcher.tiers.stores_for(file).iter().find(|store| store.tier() == Tier::Disk);
            let is_on_disk = || fetcher.tiers.disk_for(file.size).is_some_and(|disk| disk.has(&item.address));
            let awaits_scan =
                |blocks| fetcher.tiers.disk_for(file.size).is_some_and(|disk| disk.awaits_scan_for(blocks));
            if awaits_scan(window.in_flight + 1) && !is_on_disk() {
                while goes_on() && awaits_scan(window.in_flight + 1) {
                    self.wait(window, Duration::MAX);
                }
            }
            if !uploads && !disk.is_some_and(|disk| disk.would_keep(&item)) && !is_on_disk() {
                self.count(&block, &Outcome::default());
                continue;
            }
            while goes_on() {
                let jobs = if fetcher.had_recent_miss() { window.jobs.min(JOBS_BESIDE_READERS) } else { window.jobs };
                let is_ready =
                    window.in_flight < jobs && self.tree.is_settled(&wanted.located.attrs, wanted.found.elapsed());
                if let Err(pause) = if is_ready { self.read_ahead.rate.take(bytes) } else { Err(Duration::MAX) } {
                    self.wait(window, pause);
                    continue;
                }
                let (ended, ticket) =
                    (window.ended.0.clone(), Ticket::cancellable(Priority::Prefetch, &self.handle.is_cancelled));
                let on_end = Box::new(move |outcome| drop(ended.send((block, outcome))));
                fetcher.store(
                    (file.clone(), index),
                    (uploads.then(|| self.retry.clone()), self.admission),
                    ticket,
                    on_end,
                );
                window.in_flight += 1;
                break;
            }
        }
    }

    fn end(&self, (block, outcome): (Block, Outcome), window: &mut Window) {
        window.in_flight -= 1;
        let Wanted { located, is_second_try, has_failed, bytes_done, .. } = &*block.wanted;
        if outcome.from != Ok(Tier::Source) {
            self.read_ahead.rate.refund(block.bytes);
        }
        let mut successor = None;
        match outcome.from {
            _ if has_failed.load(Relaxed) || !self.goes_on() => return,
            Ok(_) => return self.count(&block, &outcome),
            Err(FetchError::Source(errno)) => self.path_failed(&located.path, errno),
            Err(FetchError::Changed) => match self.tree.recheck(located) {
                Ok(attrs) if !is_second_try => {
                    self.handle.progress.lock().bytes_done -= bytes_done.load(Relaxed);
                    successor = self.want(Located { attrs, ..located.clone() }, true);
                }
                result => self.path_failed(&located.path, result.err().unwrap_or("it keeps changing")),
            },
        }
        if self.pins && outcome.from == Err(FetchError::Changed) {
            self.move_pin(&block.wanted, successor.as_ref());
        }
        window.changed.extend(successor);
        has_failed.store(true, Relaxed);
    }

    fn count(&self, block: &Block, outcome: &Outcome) {
        outcome.remote.as_ref().err().into_iter().for_each(|failure| self.put_failed(failure));
        block.wanted.bytes_done.fetch_add(block.bytes, Relaxed);
        let mut progress = self.handle.progress.lock();
        let bytes_if = |condition: bool| if condition { block.bytes } else { 0 };
        progress.files_done += u64::from(block.wanted.blocks_left.fetch_sub(1, Relaxed) == 1);
        progress.bytes_done += block.bytes;
        progress.bytes_from_source += bytes_if(outcome.from == Ok(Tier::Source));
        progress.bytes_from_remote += bytes_if(outcome.from == Ok(Tier::Http));
        progress.bytes_from_disk += bytes_if(outcome.from == Ok(Tier::Disk));
        progress.bytes_not_on_disk += bytes_if(!outcome.is_on_disk);
        progress.bytes_in_no_tier += bytes_if(!outcome.is_on_disk && outcome.remote != Ok(true));
        progress.bytes_kept_private += bytes_if(block.is_private && outcome.remote != Ok(true));
    }

    fn publish(&self, directory: &Path) {
        if self.goes_on()
            && let Err(cause) = self.retry.run(|| self.tree.publish(directory))
        {
            self.put_failed(&cause);
        }
    }

    fn path_failed(&self, path: &Path, reason: impl Display) {
        let mut progress = self.handle.progress.lock();
        progress.failed_paths += 1;
        if progress.messages.len() < MAX_MESSAGES {
            progress.messages.push(self.tree.describe(path, &reason));
        }
    }

    fn put_failed(&self, failure: &str) {
        let mut progress = self.handle.progress.lock();
        progress.failed_puts += 1;
        if progress.failed_puts == 1 {
            progress.messages.push(format!("a PUT failed: {failure}"));
        }
    }
}
