//! The name of a mount's socket, and finding it by that.
//!
//! The name holds the mount's device number, which the kernel gives to the next mount as soon as this one has gone.
//! So the socket of a daemon that is still ending can bear it too. Such a daemon answers nothing.

use std::collections::BTreeSet;
use std::io::{self, BufReader};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType, socket_with};

use super::{Reply, Request, peer_of, receive, send};
use crate::fuse::mounts::Mount;

/// For any of several sockets to answer or hang up. `unmount` must get on even if every daemon is stopped.
const PATIENCE: Duration = Duration::from_secs(5);

/// A random suffix follows, so that nobody can take the name first.
fn prefix(device: &str) -> String {
    format!("warmfs/{device}/")
}

pub fn new_name(device_number: Option<&str>, label: &str) -> String {
    format!("{}{label}{:016x}", prefix(device_number.unwrap_or("unknown")), rand::random::<u64>())
}

/// The keeper has it, so that a command waits while there is no worker.
pub fn listen(name: &str) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

/// For good and for every process that has it.
pub fn close(listener: impl AsFd) {
    // If this fails, the socket goes with the keeper.
    let _ = rustix::net::shutdown(listener, Shutdown::Both);
}

/// `None` unless root or the mount's owner listens there.
pub(super) fn connect(name: &[u8], owner: u32) -> Option<UnixStream> {
    // A socket whose queue is full would keep us waiting before we know whose it is.
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let stream = UnixStream::from(socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?);
    rustix::net::connect(&stream, &SocketAddrUnix::new_abstract_name(name).ok()?).ok()?;
    stream.set_nonblocking(false).ok()?;
    [0, owner].contains(&peer_of(&stream).ok()?.uid).then_some(stream)
}

/// Those of all mounts in this network namespace. Each connection is listed under the name too.
pub(super) fn all_names() -> BTreeSet<String> {
    let sockets = std::fs::read("/proc/net/unix").unwrap_or_default();
    let sockets = String::from_utf8_lossy(&sockets);
    let names = sockets.lines().filter_map(|line| Some(line.rsplit_once(" @")?.1));
    names.filter(|name| name.starts_with("warmfs/")).map(String::from).collect()
}

pub(super) fn find(mount: &Mount) -> Option<UnixStream> {
    let prefix = prefix(&mount.device);
    let all_names = all_names();
    let names = all_names.iter().filter(|name| name.starts_with(&prefix)).map(String::as_bytes);
    let mut reached: Vec<_> = names.filter_map(|name| Some((name, connect(name, mount.owner)?))).collect();
    match reached.len() {
        0 | 1 => Some(reached.pop()?.1),
        _ => connect(still_serving(reached)?, mount.owner),
    }
}

/// The first to answer, or else one that has not hung up.
fn still_serving(mut reached: Vec<(&[u8], UnixStream)>) -> Option<&[u8]> {
    reached.retain(|(_, stream)| stream.set_read_timeout(Some(PATIENCE)).and(send(stream, &Request::Stats)).is_ok());
    while reached.len() > 1 {
        let mut awaited: Vec<_> = reached.iter().map(|(_, stream)| PollFd::new(stream, PollFlags::IN)).collect();
        retry_on_intr(|| poll(&mut awaited, Timespec::try_from(PATIENCE).ok().as_ref())).ok()?;
        let Some(index) = awaited.iter().position(|socket| !socket.revents().is_empty()) else { break };
        let (name, stream) = reached.swap_remove(index);
        if receive::<Reply>(&mut BufReader::new(stream)).is_ok() {
            return Some(name);
        }
    }
    Some(reached.pop()?.0)
}
