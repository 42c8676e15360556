//! What the daemon does for each request, and who may ask for it.

use std::ffi::OsString;
use std::io::BufReader;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyhow::{Context, ensure};
use crossbeam_channel::RecvTimeoutError;
use rustix::fs::{Mode, OFlags, ResolveFlags};

use super::{Description, Reply, Request, receive, send};
use crate::fs::{Caller, Fs};
use crate::fuse::mounts::{self, Mount};
use crate::readahead::PrefetchHandle;
use crate::stats::Snapshot;
use crate::{descriptors, trace};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Who has connected, as the kernel tells it.
#[derive(Clone, Copy)]
pub struct Peer {
    pub caller: Caller,
    /// It came through the mount, and may be in a container whose root is not ours.
    pub is_tunnelled: bool,
}

impl Peer {
    pub fn is_owner(&self) -> bool {
        self.caller.uid == 0 || self.caller.uid == rustix::process::geteuid().as_raw()
    }
}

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
        if let Some(reply) = self.answer(stream, peer).unwrap_or_else(|error| Some(Reply::Failed(format!("{error:#}"))))
        {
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
            Request::Prefetch { jobs } => {
                let paths = std::iter::from_fn(|| receive::<Option<OsString>>(&mut lines).ok()?.map(PathBuf::from));
                self.prefetch(stream, paths.fuse(), jobs)?
            }
            Request::Upgrade { flags } => {
                ensure!(!peer.is_tunnelled, "a mount cannot be upgraded from a container; do it where it was made");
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
        let namespace =
            |process: &str| std::fs::metadata(format!("/proc/{process}/ns/mnt")).map(|link| link.ino()).ok();
        if !peer.is_tunnelled || namespace(&peer.caller.tid.to_string()) == namespace("self") {
            let file = mounts::resolve(file)?;
            ensure!(Mount::containing(&file)?.is_none_or(|mount| Some(mount.device) != self.device_number), inside());
            return trace::start(&file, max_size, self.trace_settings.clone()).with_context(unusable);
        }
        // The path is the container's, and must not lead to any file that the container cannot write itself.
        let root = std::fs::File::open(format!("/proc/{}/root", peer.caller.tid)).with_context(unusable)?;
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

    fn prefetch(
        &self,
        stream: &UnixStream,
        mut paths: impl Iterator<Item = PathBuf>,
        jobs: usize,
    ) -> anyhow::Result<Reply> {
        let prefetch = &PrefetchHandle::default();
        let progress = || prefetch.progress.lock().clone();
        thread::scope(|scope| {
            let (_running, ended) = crossbeam_channel::bounded::<()>(0);
            thread::Builder::new().name("progress".into()).spawn_scoped(scope, move || {
                while ended.recv_timeout(PROGRESS_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    if send(stream, &Reply::Prefetching(progress())).is_err() {
                        return prefetch.is_cancelled.store(true, Relaxed);
                    }
                }
            })?;
            self.fs.context().read_ahead.prefetch(&*self.fs.tree(Default::default()), &mut paths, jobs.max(1), prefetch)
        })?;
        Ok(Reply::Prefetched(progress()))
    }
}
