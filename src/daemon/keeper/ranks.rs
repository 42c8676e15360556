//! The `warmfs run` processes that share this keeper's mounts: who joins, and who is the last to leave.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, SystemTime};

use rustix::net::{SocketFlags, accept_with};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use crate::daemon::exec::Fd;
use crate::daemon::link::Link;
use crate::descriptors::peer_of;

/// A rank sends its first message as it connects. One that misses this tries again.
const JOIN_PATIENCE: Duration = Duration::from_secs(1);
/// A launcher starts its ranks within this time. Waiting for them gives even the shortest job one summary and trace.
const LAUNCH_TIME: Duration = Duration::from_secs(2);

#[derive(Deserialize, Serialize)]
pub enum FromRank {
    /// With what tells this rank from the job's others, if it has a launcher.
    Join(Option<String>),
    /// From the first rank, once every mount is in its place. Carries the namespaces.
    Namespaces,
    /// The command has ended. A link that closes without this was killed.
    Leave,
}

#[derive(Deserialize, Serialize)]
pub enum ToRank {
    /// To the first rank.
    Serving,
    /// Carries the namespaces.
    Joined,
    OthersRemain,
    Last(Handoff),
}

/// What the last rank needs for the summary.
#[derive(Deserialize, Serialize)]
pub struct Handoff {
    pub control_socket_name: String,
    pub keeper: i32,
    pub wall_time: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
enum Phase {
    Running,
    Leaving,
    /// It is the last, and is waiting for the mounts to end.
    Closing,
}

#[derive(Deserialize, Serialize)]
struct Member {
    link: Link,
    phase: Phase,
    /// The keeper has its standard error.
    is_first: bool,
}

#[derive(Deserialize, Serialize)]
pub struct Ranks {
    members: Vec<Member>,
    /// Where further ranks connect. Those that come as the job ends wait there until it has, and then start anew.
    listener: Option<Fd>,
    /// Empty while nobody can join. They keep the mounts alive.
    namespaces: Vec<Fd>,
    seen: Vec<String>,
    expected: usize,
    began: SystemTime,
    was_killed: bool,
}

impl Ranks {
    /// `listener` must not block. `expected` is how many ranks the launcher starts here, as far as it tells.
    pub fn new(first: Link, rank: Option<String>, listener: Option<OwnedFd>, expected: usize) -> Self {
        Self {
            members: vec![Member { link: first, phase: Phase::Running, is_first: true }],
            listener: listener.map(Fd),
            namespaces: Vec::new(),
            seen: Vec::from_iter(rank),
            expected,
            began: SystemTime::now(),
            was_killed: false,
        }
    }

    /// When one of these can be read, call [`hear`](Self::hear).
    pub fn sockets(&self) -> Vec<BorrowedFd<'_>> {
        let listener = self.open_listener();
        self.members.iter().map(|member| member.link.as_fd()).chain(listener).collect()
    }

    pub fn announce_serving(&self) {
        for member in &self.members {
            member.link.tell(&ToRank::Serving);
        }
    }

    pub fn has_first(&self) -> bool {
        self.members.iter().any(|member| member.is_first)
    }

    /// Whether all have gone, and the last without a word.
    pub fn were_killed(&self) -> bool {
        self.members.is_empty() && self.was_killed
    }

    /// The last rank takes this to mean that the keeper is ending, and worth waiting for.
    pub fn hang_up(&mut self) {
        self.members.clear();
    }

    pub fn hear(&mut self, control_socket_name: &str) {
        for member in std::mem::take(&mut self.members) {
            let member = self.hear_member(member);
            self.members.extend(member);
        }
        while let Some(Ok(socket)) = self.open_listener().map(|listener| accept_with(listener, SocketFlags::CLOEXEC)) {
            self.admit(Link::from(socket));
        }
        self.answer_leavers(control_socket_name);
        if self.members.is_empty() {
            self.listener = None;
            self.namespaces.clear();
        }
    }

    fn open_listener(&self) -> Option<BorrowedFd<'_>> {
        self.listener.as_ref().filter(|_| !self.namespaces.is_empty()).map(Fd::as_fd)
    }

    /// `None` if it has gone.
    fn hear_member(&mut self, mut member: Member) -> Option<Member> {
        while member.link.is_ready(Duration::ZERO) {
            match member.link.receive() {
                Some((Some(FromRank::Namespaces), files)) => self.namespaces = files.into_iter().map(Fd).collect(),
                Some((Some(FromRank::Leave), _)) => member.phase = Phase::Leaving,
                Some(_) => {}
                None => {
                    self.was_killed = member.phase == Phase::Running;
                    return None;
                }
            }
        }
        Some(member)
    }

    fn admit(&mut self, link: Link) {
        let is_our_user = peer_of(link.as_fd()).is_ok_and(|peer| peer.uid == geteuid().as_raw());
        if !is_our_user || !link.is_ready(JOIN_PATIENCE) {
            return;
        }
        let Some((Some(FromRank::Join(rank)), _)) = link.receive() else { return };
        if rank.as_ref().is_some_and(|rank| self.seen.contains(rank)) {
            // A rank's next command is another job, which must not get our view. It takes the socket's name over.
            self.listener = None;
            return;
        }
        let namespaces: Vec<_> = self.namespaces.iter().map(Fd::as_fd).collect();
        if link.send_with(&ToRank::Joined, &namespaces).is_ok() {
            self.seen.extend(rank);
            self.members.push(Member { link, phase: Phase::Running, is_first: false });
        }
    }

    fn answer_leavers(&mut self, control_socket_name: &str) {
        while self.members.len() > 1
            && let Some(index) = self.members.iter().position(|member| member.phase == Phase::Leaving)
        {
            self.members.remove(index).link.tell(&ToRank::OthersRemain);
        }
        let wall_time = self.began.elapsed().unwrap_or(LAUNCH_TIME);
        let expects_more = self.open_listener().is_some() && self.seen.len() < self.expected && wall_time < LAUNCH_TIME;
        if let [last @ Member { phase: Phase::Leaving, .. }] = &mut self.members[..]
            && !expects_more
        {
            let keeper = std::process::id() as i32;
            last.link.tell(&ToRank::Last(Handoff {
                control_socket_name: control_socket_name.into(),
                keeper,
                wall_time,
            }));
            last.phase = Phase::Closing;
            self.namespaces.clear();
        }
    }
}
