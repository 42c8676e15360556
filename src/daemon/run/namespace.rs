//! The namespaces in which the command of `warmfs run` sees its directories through the cache.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use rustix::fs::{Mode, OFlags, StatVfsMountFlags};
use rustix::io::Errno;
use rustix::mount::MountPropagationFlags;
use rustix::process::{getegid, geteuid};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::daemon::settings::Settings;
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
    pub fn create() -> anyhow::Result<Self> {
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

    /// What another process needs in order to [`join`](Self::join): the namespaces in turn, and the root directory.
    pub fn files(&self) -> anyhow::Result<Vec<OwnedFd>> {
        let mut files = Vec::new();
        if self.is_unprivileged {
            files.push(File::open("/proc/self/ns/user")?.into());
        }
        files.push(File::open("/proc/self/ns/mnt")?.into());
        files.push(Place::of("/".as_ref())?.0);
        Ok(files)
    }

    /// Moves this process, which must have one thread, into the namespaces of another. It ends up in `/`.
    pub fn join(files: &[OwnedFd]) -> anyhow::Result<()> {
        let [namespaces @ .., root] = files else { bail!("its namespaces did not arrive") };
        for namespace in namespaces {
            move_into_link_name_space(namespace.as_fd(), None)?;
        }
        // The kernel has put us at the namespace's root, and so out of any chroot.
        rustix::process::fchdir(root)?;
        Ok(rustix::process::chroot(".")?)
    }

    /// Mounts over the directory, and gives the connection and its device number.
    pub fn mount(&self, settings: &Settings) -> anyhow::Result<(OwnedFd, String)> {
        let given = kernel_options(settings, self.is_unprivileged);
        // Root's command may go on as another user.
        let allow_other = settings.allow_other || !self.is_unprivileged;
        // Opened here, since the kernel wants the device and the mount in one user namespace.
        let device = device::open()?;
        let mounted = Options { given: &given, allow_other, ..settings.mount_options() }.mount_directly(&device);
        self.explain(mounted, &settings.mountpoint)?;
        let mount = Mount::at(&settings.mountpoint)?.context("the new mount is missing from /proc/self/mountinfo")?;
        Ok((device, mount.device))
    }

    pub fn bind(&self, mount: &Place, target: &Path) -> anyhow::Result<()> {
        self.explain(rustix::mount::mount_bind(mount.path(), target), target)
    }

    pub fn move_mount(&self, mount: &Place, target: &Path) -> anyhow::Result<()> {
        self.explain(rustix::mount::mount_move(mount.path(), target), target)
    }

    fn explain(&self, mounted: rustix::io::Result<()>, target: &Path) -> anyhow::Result<()> {
        match mounted {
            Err(Errno::PERM | Errno::ACCESS) if self.is_unprivileged => mounted.context(CLOSED),
            _ => mounted.map_err(Into::into),
        }
        .with_context(|| format!("cannot mount on {}", target.display()))
    }
}

/// The command may run from the mount just what it may run from the source.
pub fn kernel_options(settings: &Settings, is_unprivileged: bool) -> Vec<KernelOption> {
    let source = rustix::fs::statvfs(&settings.source).map_or(StatVfsMountFlags::empty(), |status| status.f_flag);
    let inherited = [
        (source.contains(StatVfsMountFlags::NOEXEC), KernelOption::NoExec),
        (!source.contains(StatVfsMountFlags::NOSUID) && !is_unprivileged, KernelOption::Suid),
        (!source.contains(StatVfsMountFlags::NODEV) && !is_unprivileged, KernelOption::Dev),
    ];
    let inherited = inherited.into_iter().filter_map(|(is_set, option)| is_set.then_some(option));
    inherited.chain(settings.kernel_options.iter().copied()).collect()
}

/// A directory that stays within reach when a mount covers its path. Taking one asks its filesystem nothing.
pub struct Place(pub OwnedFd);

impl Place {
    pub fn of(path: &Path) -> anyhow::Result<Self> {
        let opened = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        opened.map(Self).with_context(|| format!("cannot use the directory {}", path.display()))
    }

    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}
