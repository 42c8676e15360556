//! The daemon's end of the control socket: a thread for each connection.

use std::ffi::OsString;
use std::io::{self, BufReader};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyhow::{Context, ensure};
use crossbeam_channel::RecvTimeoutError;
use rustix::net::sockopt::socket_peercred;

use super::{Reply, Request, receive, send, socket_prefix};
use crate::fs::Fs;
use crate::fuse::mounts::{self, Mount};
use crate::readahead::PrefetchHandle;
use crate::stats::Snapshot;
use crate::trace;
use crate::workers::Pool;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Stops listening when dropped, since the next mount may get this one's device number.
pub struct Server(UnixListener);

struct Handler {
    fs: Arc<Fs>,
    mount: Mount,
    trace_settings: serde_json::Value,
    shows_opens: bool,
}

impl Server {
    pub fn start(fs: Arc<Fs>, mount: Mount, trace_settings: serde_json::Value) -> io::Result<Self> {
        let name = format!("{}{:016x}", socket_prefix(&mount.device), rand::random::<u64>());
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
        let server = Self(listener.try_clone()?);
        let handler = Arc::new(Handler { shows_opens: crate::fuse::gets_opens(&*fs), fs, mount, trace_settings });
        let connections = Pool::new("control", 64);
        thread::Builder::new().name("control".into()).spawn(move || {
            for stream in listener.incoming() {
                match stream {
                    Ok(stream) if handler.admits(&stream) => {
                        let handler = handler.clone();
                        connections.run(move || handler.serve(&stream));
                    }
                    Ok(_) => {}
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                    // Out of descriptors, for now.
                    Err(_) => thread::sleep(PROGRESS_INTERVAL),
                }
            }
        })?;
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // If this fails, the socket goes with the process.
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both);
    }
}

impl Handler {
    fn admits(&self, stream: &UnixStream) -> bool {
        socket_peercred(stream).is_ok_and(|peer| peer.uid.is_root() || peer.uid == rustix::process::geteuid())
    }

    fn serve(&self, stream: &UnixStream) {
        let reply = self.answer(stream).unwrap_or_else(|error| Reply::Failed(format!("{error:#}")));
        // A client that has gone needs no answer.
        let _ = send(stream, &reply);
    }

    fn answer(&self, stream: &UnixStream) -> anyhow::Result<Reply> {
        let mut lines = BufReader::new(stream);
        Ok(match receive(&mut lines).context("the daemon does not know this request; remount to upgrade it")? {
            Request::Stats => Reply::Stats(Snapshot::take()),
            Request::TraceStart { file, max_size } => {
                let file = mounts::resolve(Path::new(&file))?;
                let is_inside = Mount::containing(&file)?.is_some_and(|mount| mount.device == self.mount.device);
                ensure!(!is_inside, "the trace {} would be inside the mount; put it elsewhere", file.display());
                trace::start(&file, max_size, self.trace_settings.clone())
                    .with_context(|| format!("cannot trace to {}", file.display()))?;
                Reply::TraceStarted { shows_opens: self.shows_opens }
            }
            Request::TraceStop => Reply::TraceStopped(trace::stop().context("this mount is not tracing")?),
            Request::Refresh { path } => {
                let is_plain = Path::new(&path).components().all(|component| matches!(component, Component::Normal(_)));
                ensure!(is_plain, "{} does not exist", path.display());
                self.fs.refresh(Path::new(&path)).map(|()| Reply::Refreshed)?
            }
            Request::Prefetch { jobs } => {
                let paths = std::iter::from_fn(|| receive::<Option<OsString>>(&mut lines).ok()?.map(PathBuf::from));
                self.prefetch(stream, paths.fuse(), jobs)?
            }
        })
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
            self.fs.prefetch(&mut paths, jobs.max(1), prefetch)
        })?;
        Ok(Reply::Prefetched(progress()))
    }
}
