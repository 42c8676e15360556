//! The mount namespace in which the command of `warmfs run` sees its directories through the cache.

use std::os::fd::OwnedFd;

use anyhow::Context;
use rustix::fs::StatVfsMountFlags;
use rustix::io::Errno;
use rustix::mount::MountPropagationFlags;
use rustix::process::{getegid, geteuid};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::Settings;
use crate::fuse::device::{self, KernelOption, Options};
use crate::fuse::mounts::Mount;

const CLOSED: &str = "user namespaces are closed to this user; ask an administrator to allow them (the sysctls \
                      user.max_user_namespaces, kernel.unprivileged_userns_clone and \
                      kernel.apparmor_restrict_unprivileged_userns, or the container's seccomp profile), \
                      or use `warmfs mount`";

pub struct Namespace {
    /// Whether it came with a user namespace, in which only our own ids are mapped.
    pub is_unprivileged: bool,
}

impl Namespace {
    /// Moves this process, which must have one thread, into a new one. Mounts made outside still arrive in it.
    pub fn enter() -> anyhow::Result<Self> {
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        // SAFETY: the descriptor table, which is what makes `unshare` unsafe, stays shared.
        let unshare = |flags| unsafe { unshare_unsafe(UnshareFlags::NEWNS | flags) };
        let is_unprivileged = match unshare(UnshareFlags::empty()) {
            Err(Errno::PERM) => true,
            result => result.map(|()| false).context("cannot make a mount namespace")?,
        };
        if is_unprivileged {
            unshare(UnshareFlags::NEWUSER).context(CLOSED)?;
            let maps = [
                ("setgroups", "deny".into()),
                ("uid_map", format!("{uid} {uid} 1")),
                ("gid_map", format!("{gid} {gid} 1")),
            ];
            for (name, text) in maps {
                std::fs::write(format!("/proc/self/{name}"), text).context(CLOSED)?;
            }
        }
        let changed = rustix::mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC);
        changed.context(if is_unprivileged { CLOSED } else { "cannot keep the command's mounts to itself" })?;
        Ok(Self { is_unprivileged })
    }

    /// Mounts over the directory, and gives the connection and its device number.
    pub fn cover(&self, settings: &Settings) -> anyhow::Result<(OwnedFd, Mount)> {
        // The command may run from it just what it may run from the source.
        let source = rustix::fs::statvfs(&settings.source).map_or(StatVfsMountFlags::empty(), |status| status.f_flag);
        let inherited = [
            (source.contains(StatVfsMountFlags::NOEXEC), KernelOption::NoExec),
            (!source.contains(StatVfsMountFlags::NOSUID) && !self.is_unprivileged, KernelOption::Suid),
            (!source.contains(StatVfsMountFlags::NODEV) && !self.is_unprivileged, KernelOption::Dev),
        ];
        let inherited = inherited.into_iter().filter_map(|(is_set, option)| is_set.then_some(option));
        let given: Vec<_> = inherited.chain(settings.kernel_options.iter().copied()).collect();
        // Root's command may go on as another user.
        let allow_other = settings.allow_other || !self.is_unprivileged;
        // Opened here, since the kernel wants the device and the mount in one user namespace.
        let device = device::open()?;
        let mounted = Options { given: &given, allow_other, ..settings.mount_options() }.mount_directly(&device);
        match mounted {
            Err(Errno::PERM | Errno::ACCESS) if self.is_unprivileged => mounted.context(CLOSED),
            _ => mounted.map_err(Into::into),
        }
        .with_context(|| format!("cannot mount on {}", settings.mountpoint.display()))?;
        Ok((device, Mount::at(&settings.mountpoint)?.context("the new mount is missing from /proc/self/mountinfo")?))
    }
}
