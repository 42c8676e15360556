//! The messages between a keeper and its worker. During an upgrade the two are different binaries.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::exec::Fd;
use crate::fuse::Negotiated;
use crate::{descriptors, trace};

const MAX_MESSAGE: usize = 128 << 10;

/// From the keeper.
#[derive(Deserialize, Serialize)]
pub enum Order {
    /// Answers a [`Report::Hold`] or a [`Report::Release`].
    Done {
        call: u64,
        is_ok: bool,
    },
    LeaveTerminal,
    /// Finish what has begun, and exit for a successor.
    Retire,
    /// The mount is about to be taken from its users: save what their mappings hold.
    Sync,
    Stop,
}

/// From the worker.
#[derive(Deserialize, Serialize)]
pub enum Report {
    /// For each mount that is still there.
    Ready(Vec<Option<Negotiated>>),
    /// Its last words.
    Failed(String),
    /// Carries the descriptor.
    Hold {
        call: u64,
        mount: usize,
        id: u64,
    },
    Release {
        call: u64,
        mount: usize,
        id: u64,
    },
    /// Carries the file of a running one.
    Trace(Option<trace::Handover>),
    /// Carries the command's connection and the new binary.
    Upgrade {
        flags: Vec<OsString>,
    },
    CannotRetire(String),
    Synced,
    Unmounted,
}

/// One end of a socket pair that carries whole messages, and descriptors with them.
#[derive(Deserialize, Serialize)]
pub struct Link(Fd);

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Link {
    fn from(socket: OwnedFd) -> Self {
        Self(Fd(socket))
    }
}

impl Link {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self(Fd(one)), Self(Fd(other))))
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self(Fd(self.as_fd().try_clone_to_owned()?)))
    }

    pub fn send_with(&self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
        descriptors::send(self.as_fd(), &serde_json::to_vec(message)?, descriptors)
    }

    /// For a message that nobody needs if the other side has gone.
    pub fn tell(&self, message: &impl Serialize) {
        let _ = self.send_with(message, &[]);
    }

    /// `None` once the other side has gone. A message that is no `T` comes as `None`.
    pub fn receive<T: DeserializeOwned>(&self) -> Option<(Option<T>, Vec<OwnedFd>)> {
        let mut buffer = vec![0; MAX_MESSAGE];
        let (length, descriptors) = match descriptors::receive(self.as_fd(), &mut buffer) {
            // It went without reading all of ours, and the kernel says so before it gives us the rest of its own.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => return self.receive(),
            received => received.ok()?,
        };
        (length > 0).then(|| (serde_json::from_slice(&buffer[..length]).ok(), descriptors))
    }

    /// Whether `receive` would return within `timeout`.
    pub fn is_ready(&self, timeout: std::time::Duration) -> bool {
        poll(&mut [PollFd::new(self, PollFlags::IN)], Timespec::try_from(timeout).ok().as_ref()) == Ok(1)
    }
}
