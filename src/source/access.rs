//! Security policy: when the daemon may do what the source refused a user, and when a user may have cached bytes.
//!
//! Every call to the source acts as its caller. The kernel has checked that caller against modes and ACLs already, but
//! it knows things that a path from the source's root does not carry, such as a descriptor that was handed over. So a
//! refusal may be overruled, but only for one of the [`Reason`]s here. Any other refusal is the verdict of the source's
//! own rules (NFSv4 ACLs, Kerberos, root squashing), and stands.

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use rustix::fs::{Access, AtFlags, CWD, OFlags};

use super::{Attrs, Errno, Result, Source, SourceFile, User};
use crate::clock;
use crate::sharded::Sharded;
use crate::stats::Op;

pub const ACCESS_ACL: &str = "system.posix_acl_access";

/// Set by the kernel when it opens a program, which takes the right to execute and not the right to read.
const FOR_EXEC: OFlags = OFlags::from_bits_retain(0x20);

/// Why the kernel may have let a user come where the source turns them away.
#[derive(Clone, Copy)]
pub enum Reason<'a> {
    /// The call only gathers names and attributes, and the kernel decides who is shown them.
    Metadata,
    /// The user has the file open, and permissions count only when a file is opened.
    AlreadyOpen,
    /// An open with these flags. It counts if it is the kernel's, to run a program.
    Open(OFlags),
    /// A read of this file, which the user has open. It counts if they may run the file but not read it.
    RunsProgram(&'a Attrs),
    /// A call by path, below the directories that this gives. It counts if the mode of one bars the user, who then
    /// cannot have walked here, and so was handed a descriptor or a working directory.
    HandedOver(&'a dyn Fn() -> Vec<Attrs>),
    /// A read on a mount that hears of no opens, and so does not know who opened the file. It counts if the reader's
    /// groups are hidden from us, or if a mode or a POSIX ACL explains the refusal: the kernel would have made it too,
    /// had the reader been the opener. `file` need only be open for its metadata.
    UnseenOpen { attrs: &'a Attrs, file: &'a SourceFile, are_groups_hidden: bool },
}

impl Reason<'_> {
    fn holds_for(self, user: &User) -> bool {
        match self {
            Self::Metadata | Self::AlreadyOpen => true,
            Self::Open(flags) => is_for_running(flags),
            Self::RunsProgram(attrs) => user.may_search(attrs) && !user.may_read(attrs),
            Self::HandedOver(directories) => directories().iter().any(|directory| !user.may_search(directory)),
            Self::UnseenOpen { attrs, file, are_groups_hidden } => {
                are_groups_hidden || !user.may_read(attrs) || file.xattr(&User::default(), ACCESS_ACL.as_ref()).is_ok()
            }
        }
    }
}

/// Calls `call` as `user`. If the source refuses them and `reason` holds, calls it again as the daemon.
pub fn or_as_daemon<T>(user: &User, reason: Reason, call: impl Fn(&User) -> Result<T>) -> Result<T> {
    match call(user) {
        Err(Errno::ACCESS) if !user.is_daemon() && reason.holds_for(user) => call(&User::default()),
        result => result,
    }
}

/// Whether an open with these flags runs a program. Its success does not prove that the user may read the file.
pub fn is_for_running(flags: OFlags) -> bool {
    flags.contains(FOR_EXEC)
}

impl SourceFile {
    /// For a program that the daemon has opened in place of `user`. The source must let them run it.
    pub fn check_may_run(&self, user: &User) -> Result<()> {
        let ask = || rustix::fs::accessat(CWD, self.magic_link(), Access::EXEC_OK, AtFlags::EACCESS);
        match self.call(Op::SourceStat, user, ask) {
            Err(Errno::ACCESS) => Err(Errno::ACCESS),
            // Before Linux 5.8 the question cannot be put, and the kernel's own check stands.
            _ => Ok(()),
        }
    }
}

impl Source {
    /// Like [`Source::open_file`], but for `reason` the daemon may walk the path. The file itself still judges `user`.
    pub fn open_past_directories(
        &self,
        user: &User,
        reason: Reason,
        path: &Arc<Path>,
        flags: OFlags,
    ) -> Result<SourceFile> {
        or_as_daemon(user, reason, |walker| {
            if walker == user {
                self.open_file(user, path, flags)
            } else {
                self.open_file(walker, path, OFlags::PATH)?.reopen(user, flags)
            }
        })
    }
}

/// One that is pushed out only costs another open.
const GRANTS_PER_SHARD: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// Which files the source has lately let which users open. A cache hit skips the source, so on a mount that serves
/// several users, each needs a grant before they get one. `F` names a file, and should change with its ctime.
pub struct Grants<F> {
    /// When the open that proved it began.
    granted: Sharded<LruCache<(User, F), u64>>,
    lifetime: Duration,
}

impl<F: Hash + Eq> Grants<F> {
    pub fn new(lifetime: Duration) -> Self {
        Self { granted: Sharded::new(LruCache::unbounded), lifetime }
    }

    /// Never waits.
    pub fn has(&self, user: &User, file: F) -> bool {
        let key = (user.clone(), file);
        self.granted.lock(&key).get(&key).is_some_and(|began| clock::since(*began) < self.lifetime)
    }

    /// Runs `open`, which must open the file in the source for `user` to read, and remembers a success.
    pub fn ask<T>(&self, user: &User, file: F, open: impl FnOnce() -> Result<T>) -> Result<T> {
        let began = clock::monotonic_ns();
        let opened = open();
        let key = (user.clone(), file);
        let mut granted = self.granted.lock(&key);
        if opened.is_ok() && !self.lifetime.is_zero() {
            granted.put(key, began);
        } else {
            granted.pop(&key);
        }
        if granted.len() > GRANTS_PER_SHARD.get() {
            granted.pop_lru();
        }
        drop(granted);
        opened
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stranger() -> User {
        User::from_bytes(&[1234u32, 1234].map(u32::to_le_bytes).concat()).unwrap()
    }

    fn is_overruled(reason: Reason) -> bool {
        or_as_daemon(&stranger(), reason, |user| if user.is_daemon() { Ok(()) } else { Err(Errno::ACCESS) }).is_ok()
    }

    #[test]
    fn refusal_is_overruled_only_where_the_mode_explains_it() {
        let with_mode = |mode| Attrs { mode, ..Attrs::default() };
        assert!(is_overruled(Reason::Open(FOR_EXEC)));
        assert!(!is_overruled(Reason::Open(OFlags::RDONLY)));
        assert!(is_overruled(Reason::RunsProgram(&with_mode(0o711))));
        assert!(!is_overruled(Reason::RunsProgram(&with_mode(0o755))));
        assert!(!is_overruled(Reason::RunsProgram(&with_mode(0o700))));
        assert!(is_overruled(Reason::HandedOver(&|| vec![with_mode(0o755), with_mode(0o700)])));
        assert!(!is_overruled(Reason::HandedOver(&|| vec![with_mode(0o755), with_mode(0o711)])));
    }

    #[test]
    fn grant_is_for_one_user_and_file_and_ends_with_a_refusal() {
        let grants = Grants::new(Duration::from_secs(600));
        grants.ask(&stranger(), 1, || Ok(())).unwrap();
        assert!(grants.has(&stranger(), 1));
        assert!(!grants.has(&stranger(), 2));
        assert!(!grants.has(&User::default(), 1));
        grants.ask(&stranger(), 1, || Err::<(), _>(Errno::ACCESS)).unwrap_err();
        assert!(!grants.has(&stranger(), 1));
    }
}
