//! A control connection through the mount itself, for a command that cannot reach the socket.
//!
//! Each side has a socket pair, and the command moves bytes between the two with an ioctl on the mount. The daemon
//! answers each at once, so the command polls. The kernel says who is calling, in the daemon's own namespaces.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use crate::source::Errno;

pub const FRAME: usize = 8192;
const PAYLOAD: usize = FRAME - 64;
pub const COMMAND: rustix::ioctl::Opcode = rustix::ioctl::opcode::read_write::<[u8; FRAME]>(b'W', 0xf5);
/// A command that has not polled for this long has died.
const SILENCE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

#[derive(Deserialize, Serialize)]
enum Call<'a> {
    SocketName,
    Open,
    Exchange { id: u64, bytes: &'a [u8] },
}

#[derive(Deserialize, Serialize)]
enum Answer {
    SocketName(Vec<u8>),
    Opened(u64),
    Exchanged { taken: usize, bytes: Vec<u8> },
    Closed,
}

/// The daemon's ends.
pub struct Tunnels {
    socket_name: Vec<u8>,
    /// By a random id, with the time of the last poll.
    open: Mutex<HashMap<u64, (UnixStream, Instant)>>,
}

impl Tunnels {
    pub fn new(socket_name: Vec<u8>) -> Arc<Self> {
        Arc::new(Self { socket_name, open: Mutex::default() })
    }

    /// `accept` gets a new connection, and says whether it serves it.
    pub fn answer(
        self: &Arc<Self>,
        command: u32,
        input: &[u8],
        accept: impl FnOnce(UnixStream) -> bool,
    ) -> Result<Vec<u8>, Errno> {
        let call = postcard::from_bytes(input).ok().filter(|_| command == COMMAND).ok_or(Errno::NOTTY)?;
        let answer = match call {
            Call::SocketName => Answer::SocketName(self.socket_name.clone()),
            Call::Open => self.open(accept).map_or(Answer::Closed, Answer::Opened),
            Call::Exchange { id, bytes } => self.exchange(id, bytes).unwrap_or(Answer::Closed),
        };
        postcard::to_stdvec(&answer).map_err(|_| Errno::IO)
    }

    fn open(self: &Arc<Self>, accept: impl FnOnce(UnixStream) -> bool) -> Option<u64> {
        let (ours, theirs) = UnixStream::pair().ok()?;
        let id = rand::random();
        ours.set_nonblocking(true).ok()?;
        if !accept(theirs) {
            return None;
        }
        let mut open = self.open.lock();
        if open.is_empty() {
            let tunnels = self.clone();
            thread::Builder::new().name("tunnels".into()).spawn(move || tunnels.close_silent()).ok()?;
        }
        open.insert(id, (ours, Instant::now()));
        Some(id)
    }

    /// Only this removes tunnels, so it runs for just as long as there are any.
    fn close_silent(&self) {
        loop {
            thread::sleep(SILENCE / 5);
            let mut open = self.open.lock();
            open.retain(|_, (_, polled)| polled.elapsed() < SILENCE);
            if open.is_empty() {
                return;
            }
        }
    }

    fn exchange(&self, id: u64, bytes: &[u8]) -> Option<Answer> {
        let mut open = self.open.lock();
        let (stream, polled) = open.get_mut(&id)?;
        *polled = Instant::now();
        Some(Answer::Exchanged { taken: stream.write(bytes).unwrap_or(0), bytes: read_ready(stream)? })
    }
}

/// What has arrived on a socket that does not block. `None` at its end.
fn read_ready(mut stream: &UnixStream) -> Option<Vec<u8>> {
    let mut buffer = [0; PAYLOAD];
    match stream.read(&mut buffer) {
        Ok(length @ 1..) => Some(buffer[..length].to_vec()),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Some(Vec::new()),
        _ => None,
    }
}

/// The command's end: the root of a mount that has answered as warmfs does.
pub struct Entrance {
    root: File,
    pub socket_name: Vec<u8>,
}

fn call(root: &File, call: &Call) -> Option<Answer> {
    let mut frame = [0; FRAME];
    postcard::to_slice(call, &mut frame).ok()?;
    // SAFETY: the command's number gives the size of the frame.
    let result = unsafe { libc::ioctl(root.as_raw_fd(), COMMAND as _, frame.as_mut_ptr()) };
    postcard::from_bytes(&frame).ok().filter(|_| result == 0)
}

impl Entrance {
    pub fn find(mountpoint: &Path) -> Option<Self> {
        let root = File::open(mountpoint).ok()?;
        match call(&root, &Call::SocketName)? {
            Answer::SocketName(socket_name) if !socket_name.is_empty() => Some(Self { root, socket_name }),
            _ => None,
        }
    }

    pub fn connect(self) -> Option<UnixStream> {
        let Answer::Opened(id) = call(&self.root, &Call::Open)? else { return None };
        let (ours, theirs) = UnixStream::pair().ok()?;
        ours.set_nonblocking(true).ok()?;
        thread::Builder::new().name("tunnel".into()).spawn(move || self.pump(id, &ours)).ok()?;
        Some(theirs)
    }

    /// Returns when either side has closed.
    fn pump(&self, id: u64, mut stream: &UnixStream) -> Option<()> {
        let mut outgoing = Vec::new();
        let mut pause = Duration::ZERO;
        loop {
            if outgoing.is_empty() {
                outgoing = read_ready(stream)?;
            }
            let Answer::Exchanged { taken, bytes } = call(&self.root, &Call::Exchange { id, bytes: &outgoing })? else {
                return None;
            };
            outgoing.drain(..taken.min(outgoing.len()));
            let mut incoming = &bytes[..];
            while !incoming.is_empty() {
                match stream.write(incoming) {
                    Ok(length) => incoming = &incoming[length..],
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => thread::sleep(Duration::from_millis(1)),
                    Err(_) => return None,
                }
            }
            let is_idle = taken == 0 && bytes.is_empty();
            pause = if is_idle { (2 * pause).clamp(Duration::from_millis(1), LONGEST_PAUSE) } else { Duration::ZERO };
            let awaited = if outgoing.is_empty() { PollFlags::IN } else { PollFlags::empty() };
            let _ = poll(&mut [PollFd::new(stream, awaited)], Timespec::try_from(pause).ok().as_ref());
        }
    }
}
