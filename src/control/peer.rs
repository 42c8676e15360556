//! Who has connected, as the kernel tells it.

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use crate::fs::Caller;
use crate::source::{User, process_directory, process_status};

/// The kernel's own limit.
const MAX_GROUPS: usize = 65536;

#[derive(Clone, Copy)]
pub struct Peer {
    pub caller: Caller,
    /// It came through the mount, and not through the socket.
    pub is_tunnelled: bool,
}

impl Peer {
    pub fn is_owner(&self) -> bool {
        self.caller.uid == 0 || self.caller.uid == rustix::process::geteuid().as_raw()
    }

    /// Whether it may be in a container, and so have less reach than its uid has here. One that shares our network
    /// finds the socket.
    pub fn is_contained(&self) -> bool {
        let (theirs, ours) = (self.caller.tid, std::process::id());
        let pid_depth = |process| process_status(process, "NSpid").map(|pids| pids.split_whitespace().count());
        let root = |process| {
            Some(process_directory(process)?.join("root").metadata().ok()?).map(|root| (root.dev(), root.ino()))
        };
        // Only root may look at root's.
        let has_other_root = root(theirs).is_some_and(|theirs| Some(theirs) != root(ours));
        self.is_tunnelled
            || process_directory(theirs).is_none()
            || pid_depth(theirs) != pid_depth(ours)
            || has_other_root
    }

    /// Whom to act as. A socket keeps the groups of the moment of connecting, whatever has become of the process.
    pub fn user(&self, stream: &UnixStream) -> User {
        let Caller { uid, gid, tid } = self.caller;
        if self.is_tunnelled { User::of(uid, gid, tid) } else { User::of(uid, gid, 0).with_groups(groups_of(stream)) }
    }
}

/// None, if the kernel does not tell.
fn groups_of(stream: &UnixStream) -> Vec<u32> {
    let mut groups = vec![0; MAX_GROUPS];
    let mut length = size_of_val(&groups[..]) as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes.
    let result = unsafe {
        libc::getsockopt(
            stream.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERGROUPS,
            groups.as_mut_ptr().cast(),
            &mut length,
        )
    };
    groups.truncate(if result == 0 { length as usize / size_of::<u32>() } else { 0 });
    groups
}
