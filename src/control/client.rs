//! The command's end of the control socket.

use std::ffi::OsString;
use std::io::{BufReader, BufWriter, Write};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use rustix::net::sockopt::socket_peercred;
use rustix::process::{PidfdFlags, geteuid, pidfd_open};

use super::{Reply, Request, receive, send, socket_prefix};
use crate::fuse::mounts::{self, Mount};
use crate::stats::Snapshot;

pub struct Connection {
    stream: BufReader<UnixStream>,
    pub mount: Mount,
}

/// The counters of the mount that holds `path`, or `None` if that is no warmfs mount.
pub fn stats_at(path: &Path) -> anyhow::Result<Option<Snapshot>> {
    Mount::containing(&mounts::resolve(path)?)?.map(|mount| Connection::open(mount)?.stats()).transpose()
}

impl Connection {
    /// Connects to the mount that holds `path`, and gives the path relative to its source.
    pub fn for_path(path: &Path) -> anyhow::Result<(Self, PathBuf)> {
        let (mount, relative) = Self::locate(path)?;
        Ok((Self::open(mount)?, relative))
    }

    pub fn locate(path: &Path) -> anyhow::Result<(Mount, PathBuf)> {
        let resolved = mounts::resolve(path).with_context(|| format!("cannot use the path '{}'", path.display()))?;
        let located = Mount::containing(&resolved)?.and_then(|mount| Some((mount.relative(&resolved)?, mount)));
        let (relative, mount) = located.with_context(|| format!("{} is not in a warmfs mount", path.display()))?;
        Ok((mount, relative))
    }

    pub fn open(mount: Mount) -> anyhow::Result<Self> {
        let place = mount.mountpoint.display();
        ensure!(
            geteuid().is_root() || geteuid().as_raw() == mount.owner,
            "permission denied: only root and the owner of {place} may query or control it"
        );
        let sockets = std::fs::read("/proc/net/unix")?;
        let (sockets, prefix) = (String::from_utf8_lossy(&sockets), socket_prefix(&mount.device));
        let connect = |name: &str| {
            let stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()?;
            let peer = socket_peercred(&stream).ok()?.uid;
            (peer.is_root() || peer.as_raw() == mount.owner).then_some(stream)
        };
        let mut names =
            sockets.lines().filter_map(|line| Some(line.rsplit_once(" @")?.1)).filter(|name| name.starts_with(&prefix));
        let stream = names.find_map(connect).with_context(|| {
            format!(
                "the daemon of {place} does not answer: it has died (mount again), or is in another network namespace"
            )
        })?;
        Ok(Self { stream: BufReader::new(stream), mount })
    }

    /// A descriptor that becomes readable when the daemon has gone.
    pub fn daemon(&self) -> anyhow::Result<OwnedFd> {
        Ok(pidfd_open(socket_peercred(self.stream.get_ref())?.pid, PidfdFlags::empty())?)
    }

    pub fn request(&mut self, request: &Request) -> anyhow::Result<Reply> {
        self.send(request)?;
        self.reply()
    }

    pub fn send(&self, request: &Request) -> anyhow::Result<()> {
        send(self.stream.get_ref(), request).context("the mount's daemon hung up")
    }

    pub fn reply(&mut self) -> anyhow::Result<Reply> {
        match receive(&mut self.stream).context("the mount's daemon hung up")? {
            Reply::Failed(message) => bail!(message),
            reply => Ok(reply),
        }
    }

    pub fn stats(mut self) -> anyhow::Result<Snapshot> {
        match self.request(&Request::Stats)? {
            Reply::Stats(snapshot) => Ok(snapshot),
            _ => bail!("the mount's daemon sent no stats"),
        }
    }

    /// Sends a prefetch its paths from another thread, since the daemon takes them only as it gets on.
    pub fn send_paths(&self, paths: Vec<PathBuf>) -> anyhow::Result<()> {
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
