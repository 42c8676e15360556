//! The command's end of the control socket.

use std::ffi::OsString;
use std::io::{self, BufReader, BufWriter, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rustix::process::{Pid, geteuid};

use super::endpoint::{self, Endpoint};
use super::handler::Handler;
use super::peer::Peer;
use super::tunnel::Entrance;
use super::{Description, Reply, Request, peer_of, receive, send, socket};
use crate::descriptors;
use crate::fuse::mounts::{self, Mount};
use crate::stats::Snapshot;

const HUNG_UP: &str = "the mount's daemon hung up";

pub struct Connection {
    stream: BufReader<UnixStream>,
    pub endpoint: Endpoint,
}

/// The counters of the mount that holds `path`, or `None` if that is no warmfs mount.
pub fn stats_at(path: &Path) -> anyhow::Result<Option<Snapshot>> {
    endpoint::mount_holding(&mounts::resolve(path)?)?.map(|mount| Connection::open(mount)?.stats()).transpose()
}

impl Connection {
    /// Connects to the mount or the run that holds `path`, and gives the path relative to its source.
    pub fn for_path(path: &Path) -> anyhow::Result<(Self, PathBuf)> {
        let (endpoint, relative) = Endpoint::first_holding(path)?;
        Ok((Self::to(endpoint)?, relative))
    }

    pub fn to(endpoint: Endpoint) -> anyhow::Result<Self> {
        let Some(name) = &endpoint.run_socket else { return Self::open(endpoint.mount) };
        let stream = socket::connect(name.as_bytes(), endpoint.mount.owner);
        let stream = stream.with_context(|| format!("the run on {} has ended", endpoint.mount.mountpoint.display()))?;
        Ok(Self { stream: BufReader::new(stream), endpoint })
    }

    /// To a run of our own user.
    pub fn to_own_socket(name: &str) -> Option<Self> {
        Self::to(Endpoint::of_run(name, Path::new(""))?).ok()
    }

    /// To a thread of this process, for one request.
    pub fn in_process(handler: Arc<Handler>) -> anyhow::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let peer = Peer { caller: peer_of(&theirs)?, is_tunnelled: false };
        std::thread::Builder::new().name("control".into()).spawn(move || handler.serve(&theirs, peer))?;
        Ok(Self::new(ours, &Mount::default()))
    }

    pub fn open(mount: Mount) -> anyhow::Result<Self> {
        let connection = Self::over_socket(&mount)?.or_else(|| Self::through_mount(&mount));
        let place = mount.mountpoint.display();
        ensure!(mount.is_current()?, "{place} has been unmounted meanwhile");
        connection.with_context(|| {
            format!(
                "the daemon of {place} does not answer: it has died (mount again), or is in another network namespace"
            )
        })
    }

    /// Never touches the mount. `None` if no socket of it is in reach.
    pub fn over_socket(mount: &Mount) -> anyhow::Result<Option<Self>> {
        ensure!(
            geteuid().is_root() || geteuid().as_raw() == mount.owner || mount.allows_others,
            "permission denied: only root and the owner of {} may query or control it",
            mount.mountpoint.display()
        );
        Ok(socket::find(mount).map(|stream| Self::new(stream, mount)))
    }

    fn through_mount(mount: &Mount) -> Option<Self> {
        let entrance = Entrance::find(&mount.mountpoint)?;
        let stream = socket::connect(&entrance.socket_name, mount.owner).or_else(|| entrance.connect())?;
        Some(Self::new(stream, mount))
    }

    fn new(stream: UnixStream, mount: &Mount) -> Self {
        Self { stream: BufReader::new(stream), endpoint: Endpoint::from(mount.clone()) }
    }

    /// The process that opened the socket, if we can see it: the keeper.
    pub fn daemon(&self) -> Option<Pid> {
        Pid::from_raw(peer_of(self.stream.get_ref()).ok()?.tid as i32)
    }

    /// Limits the wait for each reply.
    pub fn with_patience(self, patience: Duration) -> anyhow::Result<Self> {
        self.stream.get_ref().set_read_timeout(Some(patience))?;
        Ok(self)
    }

    pub fn request(&mut self, request: &Request) -> anyhow::Result<Reply> {
        self.send(request)?;
        self.reply()
    }

    pub fn send(&self, request: &Request) -> anyhow::Result<()> {
        send(self.stream.get_ref(), request).context(HUNG_UP)
    }

    pub fn reply(&mut self) -> anyhow::Result<Reply> {
        match receive(&mut self.stream).context(HUNG_UP)? {
            Reply::Failed(message) => bail!(message),
            reply => Ok(reply),
        }
    }

    /// For a request that changes nothing: asks the next worker if this one goes before it has answered.
    fn query(mut self, request: &Request) -> anyhow::Result<Reply> {
        let has_hung_up = |error: &anyhow::Error| {
            let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
            matches!(kind, Some(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe))
        };
        for _ in 0..3 {
            match self.request(request) {
                Err(error) if has_hung_up(&error) => self = Self::to(self.endpoint)?,
                result => return result,
            }
        }
        self.request(request)
    }

    pub fn stats(self) -> anyhow::Result<Snapshot> {
        match self.query(&Request::Stats)? {
            Reply::Stats(snapshot) => Ok(snapshot),
            _ => bail!("the mount's daemon sent no stats"),
        }
    }

    pub fn describe(self) -> anyhow::Result<Description> {
        match self.query(&Request::Describe)? {
            Reply::Described(description) => Ok(description),
            _ => bail!("the mount's daemon did not describe itself"),
        }
    }

    /// Hands the mount over to `binary`, and gives what that warned of.
    pub fn upgrade(mut self, binary: BorrowedFd, flags: Vec<OsString>) -> anyhow::Result<String> {
        self.request(&Request::Upgrade { flags })?;
        descriptors::send(self.stream.get_ref().as_fd(), &[0], &[binary])?;
        match self.reply()? {
            Reply::Upgraded { warnings } => Ok(warnings),
            _ => bail!("the mount's daemon did not say how the upgrade went"),
        }
    }

    /// Sends a request its paths from another thread, since the daemon takes them only as it gets on.
    pub fn send_paths(&self, paths: impl IntoIterator<Item = PathBuf> + Send + 'static) -> anyhow::Result<()> {
        let mut stream = BufWriter::new(self.stream.get_ref().try_clone()?);
        // A daemon that hangs up shows in the replies.
        std::thread::Builder::new().spawn(move || {
            paths
                .into_iter()
                .map(|path| Some(OsString::from(path)))
                .chain([None])
                .try_for_each(|path| send(&mut stream, &path))?;
            stream.flush()
        })?;
        Ok(())
    }
}
