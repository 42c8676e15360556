//! The command's end of the control socket.

use std::ffi::OsString;
use std::io::{self, BufReader, BufWriter, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rustix::process::{Pid, geteuid};

use super::tunnel::Entrance;
use super::{Description, Reply, Request, peer_of, receive, send, socket};
use crate::descriptors;
use crate::fuse::mounts::{self, Mount};
use crate::stats::Snapshot;

pub struct Connection {
    stream: BufReader<UnixStream>,
    pub mount: Mount,
}

/// The counters of the mount that holds `path`, or `None` if that is no warmfs mount.
pub fn stats_at(path: &Path) -> anyhow::Result<Option<Snapshot>> {
    holding(&mounts::resolve(path)?)?.map(|mount| Connection::open(mount)?.stats()).transpose()
}

/// A mount that someone else made for us, as `/dev/fd/N`, need not bear our name, so it is asked.
pub fn is_warmfs(mount: &Mount) -> bool {
    mount.is_named_warmfs || Entrance::find(&mount.mountpoint).is_some()
}

fn holding(path: &Path) -> io::Result<Option<Mount>> {
    Ok(Mount::any_containing(path)?.filter(is_warmfs))
}

impl Connection {
    /// Connects to the mount that holds `path`, and gives the path relative to its source.
    pub fn for_path(path: &Path) -> anyhow::Result<(Self, PathBuf)> {
        let (mount, relative) = Self::locate(path)?;
        Ok((Self::open(mount)?, relative))
    }

    pub fn locate(path: &Path) -> anyhow::Result<(Mount, PathBuf)> {
        let resolved = mounts::resolve(path).with_context(|| format!("cannot use the path '{}'", path.display()))?;
        let located = holding(&resolved)?.and_then(|mount| Some((mount.relative(&resolved)?, mount)));
        let (relative, mount) = located.with_context(|| match path.is_symlink() {
            true => format!("{} leads to {}, which is not in a warmfs mount", path.display(), resolved.display()),
            false => format!("{} is not in a warmfs mount", path.display()),
        })?;
        Ok((mount, relative))
    }

    /// The same for several paths, by mount.
    pub fn locate_all(paths: &[PathBuf]) -> anyhow::Result<Vec<(Mount, Vec<PathBuf>)>> {
        let mut by_mount: Vec<(Mount, Vec<PathBuf>)> = Vec::new();
        for path in paths {
            let (mount, relative) = Self::locate(path)?;
            match by_mount.iter_mut().find(|(known, _)| known.device == mount.device) {
                Some((_, paths)) => paths.push(relative),
                None => by_mount.push((mount, vec![relative])),
            }
        }
        Ok(by_mount)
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
        let stream = socket::connect(&entrance.socket_name, mount).or_else(|| entrance.connect())?;
        Some(Self::new(stream, mount))
    }

    fn new(stream: UnixStream, mount: &Mount) -> Self {
        Self { stream: BufReader::new(stream), mount: mount.clone() }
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
        send(self.stream.get_ref(), request).context(self.hang_up())
    }

    fn hang_up(&self) -> &'static str {
        match geteuid().is_root() || geteuid().as_raw() == self.mount.owner {
            true => "the mount's daemon hung up",
            false => "the mount's daemon hung up; one of the first release answers only root and its owner",
        }
    }

    pub fn reply(&mut self) -> anyhow::Result<Reply> {
        match receive(&mut self.stream).context(self.hang_up())? {
            // The first release's words for a request that it does not know.
            Reply::Failed(message) if message.contains("remount to upgrade") => bail!(
                "the daemon of {} is from before `warmfs upgrade`, and too old for this command; unmount it and mount it again",
                self.mount.mountpoint.display()
            ),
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
                Err(error) if has_hung_up(&error) => self = Self::open(self.mount)?,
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

    /// Fails for a daemon from before this request.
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
