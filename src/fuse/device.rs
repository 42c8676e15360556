//! The ways to get the descriptor of a new mount: from the kernel, from fusermount3, or from whoever started us.

use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use rustix::fs::{Access, OFlags};
use rustix::io::{Errno, FdFlags};
use rustix::mount::MountFlags;
use rustix::process::{getgid, getuid};

use crate::descriptors;

/// An option of mount(8) that the kernel acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum KernelOption {
    Dev,
    NoDev,
    Suid,
    NoSuid,
    Exec,
    NoExec,
    Atime,
    NoAtime,
    Sync,
    Async,
    DirSync,
    SymFollow,
    NoSymFollow,
    Remount,
    #[value(name = "auto_unmount")]
    AutoUnmount,
}

pub struct Options<'a> {
    pub source: &'a Path,
    pub mountpoint: &'a Path,
    pub read_only: bool,
    pub allow_other: bool,
    pub given: &'a [KernelOption],
    /// SELinux's, such as `context=system_u:object_r:nfs_t:s0`.
    pub labels: &'a [String],
}

impl Options<'_> {
    fn flags(&self) -> Vec<(MountFlags, &'static str)> {
        use KernelOption::*;
        let last_of = |pair: [KernelOption; 2]| self.given.iter().rfind(|given| pair.contains(given)) == Some(&pair[0]);
        let flags = [
            (self.read_only, MountFlags::RDONLY, "ro"),
            (last_of([Dev, NoDev]), MountFlags::empty(), "dev"),
            (!last_of([Dev, NoDev]), MountFlags::NODEV, "nodev"),
            (last_of([Suid, NoSuid]), MountFlags::empty(), "suid"),
            (!last_of([Suid, NoSuid]), MountFlags::NOSUID, "nosuid"),
            (last_of([NoExec, Exec]), MountFlags::NOEXEC, "noexec"),
            (last_of([NoAtime, Atime]), MountFlags::NOATIME, "noatime"),
            (last_of([Sync, Async]), MountFlags::SYNCHRONOUS, "sync"),
            (self.given.contains(&DirSync), MountFlags::DIRSYNC, "dirsync"),
            (last_of([NoSymFollow, SymFollow]), MountFlags::NOSYMFOLLOW, "nosymfollow"),
        ];
        flags.into_iter().filter_map(|(is_set, flag, name)| is_set.then_some((flag, name))).collect()
    }

    fn mount_flags(&self) -> MountFlags {
        self.flags().into_iter().map(|(flag, _)| flag).collect()
    }

    fn filesystem_options(&self) -> String {
        // A cache hit skips the source's permission checks, so the kernel must make them.
        let mut options = "subtype=warmfs,default_permissions".to_owned();
        options += if self.allow_other { ",allow_other" } else { "" };
        // As mount(8) does, since a kernel without SELinux would refuse them.
        let has_selinux = Path::new("/sys/fs/selinux/enforce").exists();
        for (name, label) in self.labels.iter().filter(|_| has_selinux).filter_map(|label| label.split_once('=')) {
            options += &format!(",{name}=\"{label}\"");
        }
        options
    }

    /// Mounts by our own right if we have it, and otherwise through fusermount3.
    pub fn mount(&self) -> anyhow::Result<OwnedFd> {
        let mount = || {
            let device = open()?;
            match self.mount_directly(&device) {
                Err(Errno::PERM) => self.mount_with_helper(),
                result => Ok(result.map(|()| device)?),
            }
        };
        mount().with_context(|| format!("cannot mount on {}", self.mountpoint.display()))
    }

    pub fn mount_directly(&self, device: &OwnedFd) -> rustix::io::Result<()> {
        let (descriptor, uid, gid) = (device.as_raw_fd(), getuid().as_raw(), getgid().as_raw());
        let data = format!("fd={descriptor},rootmode=40000,user_id={uid},group_id={gid},{}", self.filesystem_options());
        let data = CString::new(data).map_err(|_| Errno::INVAL)?;
        rustix::mount::mount(self.source, self.mountpoint, "fuse", self.mount_flags(), data.as_c_str())
    }

    fn mount_with_helper(&self) -> anyhow::Result<OwnedFd> {
        ensure!(
            rustix::fs::access(self.mountpoint, Access::WRITE_OK) != Err(Errno::ACCESS),
            "you may not write to the mount point; choose a directory of your own, or use `warmfs run`"
        );
        let names = self.flags().into_iter().map(|(_, name)| name);
        let options = format!("{},{},fsname=", self.filesystem_options(), names.collect::<Vec<_>>().join(","));
        let mut options = options.into_bytes();
        for byte in self.source.as_os_str().as_bytes() {
            if b",\\".contains(byte) {
                options.push(b'\\');
            }
            options.push(*byte);
        }
        let (ours, theirs) = UnixStream::pair()?;
        rustix::io::fcntl_setfd(&theirs, FdFlags::empty())?;
        let mut command = fusermount();
        command.arg("-o").arg(OsString::from_vec(options)).arg("--").arg(self.mountpoint);
        let helper = command.env("_FUSE_COMMFD", theirs.as_raw_fd().to_string()).stdin(Stdio::null()).output();
        let helper = helper.context("cannot run fusermount3; install fuse3, or use `warmfs run`")?;
        drop(theirs);
        let device = descriptors::receive(ours.as_fd(), &mut [0])?.1.pop();
        device.with_context(|| String::from_utf8_lossy(&helper.stderr).trim().to_owned())
    }

    /// Changes the options that are the kernel's.
    pub fn remount(&self) -> io::Result<()> {
        Ok(rustix::mount::mount_remount(self.mountpoint, self.mount_flags(), "")?)
    }
}

/// Only a set-user-id one is of use, and a conda environment may put another first on `PATH`.
pub fn fusermount() -> Command {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates = std::env::split_paths(&path).map(|directory| directory.join("fusermount3"));
    let privileged = candidates.find(|path| path.metadata().is_ok_and(|file| file.mode() & libc::S_ISUID != 0));
    Command::new(privileged.unwrap_or("fusermount3".into()))
}

pub fn open() -> anyhow::Result<OwnedFd> {
    let opened = File::options().read(true).write(true).open("/dev/fuse").map_err(|error| {
        let way_out = match error.kind() {
            io::ErrorKind::PermissionDenied => "is closed to this user; ask an administrator for `chmod 666 /dev/fuse`",
            _ => "cannot be opened; run `modprobe fuse`, or give the container the device (--device /dev/fuse)",
        };
        anyhow::Error::new(error).context(format!("/dev/fuse {way_out}"))
    });
    Ok(opened?.into())
}

/// The N of a mount point `/dev/fd/N`.
pub fn number_in(mountpoint: &Path) -> Option<RawFd> {
    let name = mountpoint.strip_prefix("/dev/fd").ok().map(Path::as_os_str).and_then(OsStr::to_str)?;
    name.parse().ok().filter(|number| *number >= 0)
}

/// Takes a descriptor that we were started with and that someone else has mounted. Call it before opening any.
pub fn adopt(number: RawFd) -> anyhow::Result<OwnedFd> {
    let unusable = || format!("cannot use /dev/fd/{number} as the mount point");
    // SAFETY: the kernel checks the number.
    let copy = unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) };
    ensure!(copy >= 0, "{}: no such descriptor is open", unusable());
    // SAFETY: it was made just now.
    let device = unsafe { File::from_raw_fd(copy) };
    let metadata = device.metadata()?;
    let is_fuse = metadata.file_type().is_char_device() && metadata.rdev() == rustix::fs::makedev(10, 229);
    ensure!(is_fuse, "{}: it is not a descriptor of /dev/fuse", unusable());
    ensure!(super::kernel::is_connected(&device), "{}: nothing is mounted with it", unusable());
    rustix::fs::fcntl_setfl(&device, rustix::fs::fcntl_getfl(&device)? - OFlags::NONBLOCK)?;
    if number > 2 {
        // SAFETY: nothing else in this process owns it.
        drop(unsafe { OwnedFd::from_raw_fd(number) });
    }
    Ok(device.into())
}

/// The `MAJOR:MINOR` of a descriptor's mount. Linux tells since 6.16.
pub fn device_number(device: &OwnedFd) -> Option<String> {
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", device.as_raw_fd())).ok()?;
    let number: u32 = info.lines().find_map(|line| line.strip_prefix("fuse_connection:"))?.trim().parse().ok()?;
    Some(format!("{}:{}", number >> 20, number & 0xf_ffff))
}
