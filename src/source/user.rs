//! Using the source as the caller, so that the source gives its own verdict and picks the owner.

use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;
use rustix::fs::Mode;
use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{
    CapabilitySet, UnshareFlags, capabilities, set_thread_groups, set_thread_res_gid, set_thread_res_uid,
    unshare_unsafe,
};

use super::{Attrs, Result, process_status};
use crate::sharded::Sharded;

/// Whose credentials a call uses. The default is the daemon's own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct User(Option<Arc<Credentials>>);

#[derive(Debug, PartialEq, Eq, Hash)]
struct Credentials {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

static DAEMON: LazyLock<Credentials> =
    LazyLock::new(|| Credentials { uid: geteuid(), gid: getegid(), groups: getgroups().unwrap_or_default() });

/// Root in a container may lack any of them.
fn daemon_has(wanted: CapabilitySet) -> bool {
    static EFFECTIVE: LazyLock<CapabilitySet> =
        LazyLock::new(|| capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective));
    DAEMON.uid.is_root() && EFFECTIVE.contains(wanted)
}

fn daemon_can_act_as_others() -> bool {
    daemon_has(CapabilitySet::SETUID | CapabilitySet::SETGID)
}

/// Whether no mode or ACL binds the daemon. In a user namespace, capabilities do not reach the files of unmapped owners.
pub fn daemon_overrides_permissions() -> bool {
    static MAPS_EVERYONE: LazyLock<bool> = LazyLock::new(|| match std::fs::read_to_string("/proc/self/uid_map") {
        Ok(map) => map.split_whitespace().eq(["0", "0", "4294967295"]),
        // A kernel without user namespaces.
        Err(_) => true,
    });
    daemon_has(CapabilitySet::DAC_OVERRIDE) && *MAPS_EVERYONE
}

/// Puts the daemon's credentials back. No thread may be started while one exists: it would inherit them.
pub(super) struct Acting(PhantomData<*const ()>);

impl User {
    /// The user behind a request from thread `tid`. Only root can act as another.
    pub fn of(uid: u32, gid: u32, tid: u32) -> Self {
        if !daemon_can_act_as_others() || (uid, gid) == (DAEMON.uid.as_raw(), DAEMON.gid.as_raw()) {
            return Self(None);
        }
        // A request names no supplementary groups. A caller that we cannot see gets none.
        let groups = process_status(tid, "Groups").unwrap_or_default();
        let groups = groups.split_whitespace().filter_map(|group| group.parse().ok()).map(Gid::from_raw).collect();
        Self(Some(Arc::new(Credentials { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid), groups })))
    }

    /// The same, as that thread was up to a second ago. For reads, which are too many to look into /proc for each.
    pub fn recently_of(uid: u32, gid: u32, tid: u32) -> Self {
        const LIFETIME: Duration = Duration::from_secs(1);
        const THREADS_PER_SHARD: NonZeroUsize = NonZeroUsize::new(64).unwrap();
        type Seen = LruCache<(u32, u32, u32), (User, Instant)>;
        static SEEN: LazyLock<Sharded<Seen>> = LazyLock::new(|| Sharded::new(|| LruCache::new(THREADS_PER_SHARD)));

        let caller = (uid, gid, tid);
        if let Some((user, _)) = SEEN.lock(&caller).get(&caller).filter(|(_, seen)| seen.elapsed() < LIFETIME) {
            return user.clone();
        }
        let user = Self::of(uid, gid, tid);
        SEEN.lock(&caller).put(caller, (user.clone(), Instant::now()));
        user
    }

    pub fn is_daemon(&self) -> bool {
        self.0.is_none()
    }

    /// The same user, in these groups as well. The daemon's own user stays as it is.
    pub fn with_groups(&self, more: impl IntoIterator<Item = u32>) -> Self {
        let Some(Credentials { uid, gid, groups }) = self.0.as_deref() else { return Self(None) };
        let all: BTreeSet<u32> = groups.iter().map(|group| group.as_raw()).chain(more).collect();
        // -1 is no group, and the kernel would refuse the whole list for it.
        let groups = all.range(..u32::MAX).copied().map(Gid::from_raw).collect();
        Self(Some(Arc::new(Credentials { uid: *uid, gid: *gid, groups })))
    }

    /// Whether what `uid` creates would belong to `uid`.
    pub fn can_stand_for(uid: u32) -> bool {
        daemon_can_act_as_others() || DAEMON.uid.as_raw() == uid
    }

    pub fn owns(&self, attrs: &Attrs) -> bool {
        self.0.as_deref().unwrap_or(&DAEMON).uid.as_raw() == attrs.uid
    }

    /// Whether the mode bits let this user read the file, or list and search the directory. An ACL may say otherwise.
    pub fn may_read(&self, attrs: &Attrs) -> bool {
        self.has_bits(attrs, if attrs.is_dir() { 0o5 } else { 0o4 })
    }

    /// The same for searching the directory, or running the file.
    pub fn may_search(&self, attrs: &Attrs) -> bool {
        self.has_bits(attrs, 0o1)
    }

    fn has_bits(&self, attrs: &Attrs, needed: u32) -> bool {
        let Credentials { uid, gid, groups } = self.0.as_deref().unwrap_or(&DAEMON);
        let is_member = || groups.iter().chain([gid]).any(|group| group.as_raw() == attrs.gid);
        let shift = if uid.as_raw() == attrs.uid {
            6
        } else if is_member() {
            3
        } else {
            0
        };
        (uid.is_root() && daemon_has(CapabilitySet::DAC_OVERRIDE)) || (attrs.mode >> shift) & needed == needed
    }

    /// For `from_bytes` in another process: the uid, the gid and the groups, in four bytes each. The daemon's own
    /// user is empty. Groups that do not fit in `limit` are left out, which a file that is open does not notice.
    pub fn to_bytes(&self, limit: usize) -> Vec<u8> {
        let Some(Credentials { uid, gid, groups }) = self.0.as_deref() else { return Vec::new() };
        let groups = groups.iter().take((limit / 4).saturating_sub(2)).map(|group| group.as_raw());
        [uid.as_raw(), gid.as_raw()].into_iter().chain(groups).flat_map(u32::to_le_bytes).collect()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (ids, []) = bytes.as_chunks() else { return None };
        let ids: Vec<u32> = ids.iter().copied().map(u32::from_le_bytes).collect();
        match ids[..] {
            [] => Some(Self::default()),
            // To the kernel, -1 means "leave as it is".
            [uid, gid, ref groups @ ..] if !ids.contains(&u32::MAX) => {
                let groups = groups.iter().copied().map(Gid::from_raw).collect();
                Some(Self(Some(Arc::new(Credentials { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid), groups }))))
            }
            _ => None,
        }
    }

    pub(super) fn act(&self) -> Result<Option<Acting>> {
        let Some(credentials) = &self.0 else { return Ok(None) };
        let acting = Acting(PhantomData);
        set_thread_groups(&credentials.groups)?;
        set_thread_res_gid(None, credentials.gid, None)?;
        // The effective id, and not just the filesystem id, so that root's right to exceed quotas goes too.
        set_thread_res_uid(None, credentials.uid, None)?;
        Ok(Some(acting))
    }
}

impl Drop for Acting {
    fn drop(&mut self) {
        let restored = set_thread_res_uid(None, DAEMON.uid, None)
            .and_then(|()| set_thread_res_gid(None, DAEMON.gid, None))
            .and_then(|()| set_thread_groups(&DAEMON.groups));
        if let Err(errno) = restored {
            log::error!("cannot take the daemon's credentials back: {errno}");
        }
    }
}

/// Runs `create` under the caller's umask. The source must apply it, since a default ACL overrides it.
pub(super) fn with_umask<T>(umask: u32, create: impl FnOnce() -> Result<T>) -> Result<T> {
    static SHARED_UMASK: Mutex<()> = Mutex::new(());
    // Each time, since a thread that this one has started since shares its umask again.
    // SAFETY: only `FILES` makes unsharing unsafe, by hiding descriptors from other threads.
    let unshared = unsafe { unshare_unsafe(UnshareFlags::FS) };
    // A container's seccomp filter may refuse that, and then creations take turns with the process's umask.
    let _turn = unshared.is_err().then(|| SHARED_UMASK.lock());
    let before = rustix::process::umask(Mode::from_raw_mode(umask));
    let created = create();
    rustix::process::umask(before);
    created
}
