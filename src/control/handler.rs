//! What the daemon does for each request, and who may ask for it.

use std::ffi::OsString;
use std::io::BufReader;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Context, ensure};
use crossbeam_channel::RecvTimeoutError;
use rustix::fs::{Mode, OFlags, ResolveFlags};

use super::peer::Peer;
use super::permitted::Permitted;
use super::survey::Survey;
use super::{Description, Reply, Request, receive, send};
use crate::fs::Fs;
use crate::fuse::mounts::{self, Mount};
use crate::readahead::PrefetchHandle;
use crate::readahead::prefetch::walk::Tree;
use crate::source::User;
use crate::stats::Snapshot;
use crate::{descriptors, trace};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const MAX_JOBS: usize = 1024;
/// A list may come from a slow program.
const PATIENCE_WITH_OTHERS_LISTS: Duration = Duration::from_secs(600);

type Lines<'a> = BufReader<&'a UnixStream>;

/// What requests need of the keeper.
pub trait Supervisor: Send + Sync {
    /// A trace has begun or ended.
    fn note_trace(&self);
    /// The keeper gives the client its last reply.
    fn upgrade(&self, client: &UnixStream, binary: OwnedFd, flags: Vec<OsString>) -> std::io::Result<()>;
}

pub struct Handler {
    pub fs: Arc<Fs>,
    pub supervisor: Arc<dyn Supervisor>,
    pub description: Description,
    pub device_number: Option<String>,
    pub trace_settings: serde_json::Value,
    pub shows_opens: bool,
}

impl Handler {
    pub(super) fn serve(&self, stream: &UnixStream, peer: Peer) {
        let answer = self.answer(stream, peer);
        if let Some(reply) = answer.unwrap_or_else(|error| Some(Reply::Failed(format!("{error:#}")))) {
            // A client that has gone needs no answer.
            let _ = send(stream, &reply);
        }
    }

    /// The last reply, unless that is the keeper's to give.
    fn answer(&self, stream: &UnixStream, peer: Peer) -> anyhow::Result<Option<Reply>> {
        let mut lines = BufReader::new(stream);
        let request: Request =
            receive(&mut lines).context("the daemon does not know this request; run `warmfs upgrade` on the mount")?;
        ensure!(
            peer.is_owner() || (self.fs.config().allow_other && request.is_open_to_others()),
            "permission denied: only root and the owner of the mount may do this"
        );
        Ok(Some(match request {
            Request::Stats => Reply::Stats(Snapshot::take()),
            Request::Describe => Reply::Described(self.description.clone()),
            Request::TraceStart { file, max_size } => {
                self.start_trace(Path::new(&file), max_size, peer)?;
                self.supervisor.note_trace();
                Reply::TraceStarted { shows_opens: self.shows_opens }
            }
            Request::TraceStop => {
                let summary = trace::stop().context("this mount is not tracing")?;
                self.supervisor.note_trace();
                Reply::TraceStopped(summary)
            }
            Request::Refresh { path } => {
                let is_plain = Path::new(&path).components().all(|component| matches!(component, Component::Normal(_)));
                ensure!(is_plain, "{} does not exist", path.display());
                self.fs.refresh(Path::new(&path)).map(|()| Reply::Refreshed)?
            }
            Request::Prefetch { jobs } => self.prefetch(&mut lines, peer, jobs, false)?,
            Request::Pin { jobs } => self.prefetch(&mut lines, peer, jobs, true)?,
            Request::Status { path } => self.status(stream, peer, Path::new(&path))?,
            Request::Evict => self.evict(&mut lines, peer)?,
            Request::UnpinAll => {
                let disk = self.fs.context().fetcher.tiers.disk().context("this mount has no disk tier")?;
                disk.unpin_all().map(|()| Reply::Unpinned)?
            }
            Request::Upgrade { flags } => {
                ensure!(
                    !peer.is_contained(),
                    "a mount cannot be upgraded from a container or another PID namespace; do it where it was made"
                );
                send(stream, &Reply::SendBinary)?;
                let binary = descriptors::receive(stream.as_fd(), &mut [0])?.1.pop().context("no binary came")?;
                self.supervisor.upgrade(stream, binary, flags)?;
                return Ok(None);
            }
        }))
    }

    fn start_trace(&self, file: &Path, max_size: u64, peer: Peer) -> anyhow::Result<()> {
        let inside = || format!("the trace {} would be inside the mount; put it elsewhere", file.display());
        let unusable = || format!("cannot trace to {}", file.display());
        let theirs = crate::source::process_directory(peer.caller.tid);
        let namespace = |process: &Path| process.join("ns/mnt").metadata().map(|link| link.ino()).ok();
        if !peer.is_contained() || theirs.as_deref().and_then(namespace) == namespace("/proc/self".as_ref()) {
            let file = mounts::resolve(file)?;
            ensure!(Mount::containing(&file)?.is_none_or(|mount| Some(mount.device) != self.device_number), inside());
            return trace::start(&file, max_size, self.trace_settings.clone()).with_context(unusable);
        }
        // The path is the container's, and must not lead to any file that the container cannot write itself.
        let root = std::fs::File::open(theirs.with_context(unusable)?.join("root")).with_context(unusable)?;
        let open = |path: &Path, flags: OFlags, mode: u32| {
            let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
            rustix::fs::openat2(&root, path, flags | OFlags::CLOEXEC, Mode::from_raw_mode(mode), confined)
                .with_context(unusable)
        };
        let device = rustix::fs::fstat(open(file.parent().unwrap_or(file), OFlags::PATH, 0)?)?.st_dev;
        ensure!(Some(mounts::device_name(device)) != self.device_number, inside());
        let opened = open(file, OFlags::RDWR | OFlags::CREATE | OFlags::NONBLOCK | OFlags::NOCTTY, 0o600)?;
        let path = PathBuf::from(format!("/proc/self/fd/{}", opened.as_raw_fd()));
        trace::start(&path, max_size, self.trace_settings.clone()).with_context(unusable)
    }

    fn tree_for(&self, stream: &UnixStream, peer: Peer) -> anyhow::Result<Box<dyn Tree + '_>> {
        if peer.is_owner() {
            return Ok(self.fs.tree(User::default()));
        }
        ensure!(
            User::can_stand_for(peer.caller.uid),
            "permission denied: only the owner may do this, unless the mount is root's"
        );
        let user = peer.user(stream);
        Ok(Box::new(Permitted { tree: self.fs.tree(user.clone()), source: &self.fs.context().source, user }))
    }

    fn prefetch(&self, lines: &mut Lines, peer: Peer, jobs: usize, pins: bool) -> anyhow::Result<Reply> {
        let stream = *lines.get_ref();
        let prefetch = &PrefetchHandle::default();
        let tree = self.tree_for(stream, peer)?;
        let progress = || prefetch.progress.lock().clone();
        stream.set_read_timeout((!peer.is_owner()).then_some(PATIENCE_WITH_OTHERS_LISTS))?;
        let paths = paths(lines, &prefetch.is_cancelled);
        let read_ahead = &self.fs.context().read_ahead;
        let work = || read_ahead.prefetch(&*tree, paths, (jobs.clamp(1, MAX_JOBS), pins), prefetch);
        with_progress(stream, &prefetch.is_cancelled, || Reply::Prefetching(progress()), work)?;
        Ok(Reply::Prefetched(progress()))
    }

    fn status(&self, stream: &UnixStream, peer: Peer, path: &Path) -> anyhow::Result<Reply> {
        let tree = self.tree_for(stream, peer)?;
        let survey = Survey::default();
        let work = || survey.status(&*self.fs, &*tree, path);
        for (name, tally) in
            with_progress(stream, &survey.is_cancelled, || Reply::Surveying(survey.findings().total), work)?
        {
            send(stream, &Reply::Directory(name, tally))?;
        }
        Ok(Reply::Surveyed(survey.findings()))
    }

    fn evict(&self, lines: &mut Lines, peer: Peer) -> anyhow::Result<Reply> {
        let stream = *lines.get_ref();
        let survey = Survey::default();
        let tree = self.tree_for(stream, peer)?;
        let work = || survey.evict(&*self.fs, &*tree, paths(lines, &survey.is_cancelled));
        with_progress(stream, &survey.is_cancelled, || Reply::Surveying(survey.findings().total), work)?;
        Ok(Reply::Surveyed(survey.findings()))
    }
}

/// The paths that follow a request. If they break off before their `null`, the request is cancelled.
fn paths(lines: &mut Lines, is_cancelled: &AtomicBool) -> impl Iterator<Item = PathBuf> {
    let next = move || receive::<Option<OsString>>(lines).inspect_err(|_| is_cancelled.store(true, Relaxed)).ok()?;
    std::iter::from_fn(next).fuse().map(PathBuf::from)
}

/// Sends progress while `work` runs, and cancels that if the client goes.
fn with_progress<T>(
    stream: &UnixStream,
    is_cancelled: &AtomicBool,
    progress: impl Fn() -> Reply + Send,
    work: impl FnOnce() -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let result = thread::scope(|scope| {
        let (_running, ended) = crossbeam_channel::bounded::<()>(0);
        thread::Builder::new().name("progress".into()).spawn_scoped(scope, move || {
            while ended.recv_timeout(PROGRESS_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if send(stream, &progress()).is_err() {
                    return is_cancelled.store(true, Relaxed);
                }
            }
        })?;
        work()
    });
    ensure!(!is_cancelled.load(Relaxed), "the daemon gave up waiting for this command; run it again");
    result
}
