//! Finding warmfs mounts without touching them, and unmounting them.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use crate::source::mountinfo::{self, MountTable};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mount {
    pub mountpoint: PathBuf,
    /// What a bind mount shows of the filesystem, relative to its root.
    pub root: PathBuf,
    /// `MAJOR:MINOR`.
    pub device: String,
    pub source: PathBuf,
    pub owner: u32,
    pub is_named_warmfs: bool,
    pub allows_others: bool,
    pub is_read_only: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenBusy {
    Fail,
    /// Those who have files open keep them.
    Detach,
    /// Their requests fail from now on, where we have the right to see to that.
    Abort,
}

/// The canonical form of a path whose end may be missing, dead, or closed to us.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let canonical = |ancestor: &Path| Some(ancestor.canonicalize().ok()?.join(path.strip_prefix(ancestor).ok()?));
    Ok(path.ancestors().find_map(canonical).unwrap_or_else(|| path.clone()).components().collect())
}

/// `MAJOR:MINOR` of an `st_dev`.
pub fn device_name(device: u64) -> String {
    format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device))
}

impl Mount {
    /// Those that are named warmfs, and the FUSE mounts that have no name.
    pub fn all() -> io::Result<Vec<Self>> {
        Ok(MountTable::open()?.read()?.into_iter().filter_map(Self::from_table).collect())
    }

    /// The mount that holds a canonical path, if it is among [`all`](Self::all).
    pub fn any_containing(path: &Path) -> io::Result<Option<Self>> {
        let holding = MountTable::open()?.read()?.into_iter().filter(|mount| path.starts_with(&mount.mountpoint));
        // Of several on one path, the last is on top.
        Ok(holding.max_by_key(|mount| mount.mountpoint.as_os_str().len()).and_then(Self::from_table))
    }

    /// The warmfs mount that holds a canonical path.
    pub fn containing(path: &Path) -> io::Result<Option<Self>> {
        Ok(Self::any_containing(path)?.filter(|mount| mount.is_named_warmfs))
    }

    pub fn at(mountpoint: &Path) -> io::Result<Option<Self>> {
        Ok(Self::containing(mountpoint)?.filter(|mount| mount.mountpoint == mountpoint))
    }

    /// Whether its device number still stands for this source at this place.
    pub fn is_current(&self) -> io::Result<bool> {
        let is_same =
            |now: &Self| (&now.device, &now.mountpoint, &now.source) == (&self.device, &self.mountpoint, &self.source);
        Ok(Self::all()?.iter().any(is_same))
    }

    fn from_table(mount: mountinfo::Mount) -> Option<Self> {
        if !["fuse.warmfs", "fuse"].contains(&mount.kind.as_str()) {
            return None;
        }
        let options: Vec<_> = mount.options.split(',').collect();
        Some(Self {
            mountpoint: mount.mountpoint,
            root: mount.root.strip_prefix("/").ok()?.to_owned(),
            device: mount.device_name,
            source: mount.source.into(),
            owner: options.iter().find_map(|option| option.strip_prefix("user_id="))?.parse().ok()?,
            is_named_warmfs: mount.kind != "fuse",
            allows_others: options.contains(&"allow_other"),
            is_read_only: options.contains(&"ro"),
        })
    }

    /// A canonical path in this mount, relative to the source.
    pub fn relative(&self, path: &Path) -> Option<PathBuf> {
        Some(self.root.iter().chain(path.strip_prefix(&self.mountpoint).ok()?).collect())
    }

    /// Whether its daemon has died. A stat would not tell: the kernel may have the answer cached.
    pub fn is_dead(&self) -> bool {
        matches!(rustix::fs::statfs(&self.mountpoint), Err(Errno::NOTCONN | Errno::CONNABORTED))
    }

    pub fn unmount(&self, when_busy: WhenBusy) -> anyhow::Result<()> {
        const BUSY: &str = "it is busy; close the files and leave the directories in it, or use --lazy";
        let flags = match when_busy {
            WhenBusy::Fail => UnmountFlags::empty(),
            WhenBusy::Detach => UnmountFlags::DETACH,
            WhenBusy::Abort => UnmountFlags::DETACH | UnmountFlags::FORCE,
        };
        let unmount = || match rustix::mount::unmount(&self.mountpoint, flags | UnmountFlags::NOFOLLOW) {
            Err(Errno::BUSY) => bail!(BUSY),
            Err(Errno::PERM) => {
                let flag = if when_busy == WhenBusy::Fail { "-u" } else { "-uz" };
                let mut command = super::device::fusermount();
                let output = command.args([flag, "--"]).arg(&self.mountpoint).env("LC_ALL", "C").output();
                let output = output.context("cannot run fusermount3; install fuse3")?;
                let complaint = String::from_utf8_lossy(&output.stderr);
                anyhow::ensure!(!complaint.trim().ends_with("busy"), BUSY);
                anyhow::ensure!(output.status.success(), "{}", complaint.trim());
                Ok(())
            }
            result => Ok(result?),
        };
        unmount().with_context(|| format!("cannot unmount {}", self.mountpoint.display()))
    }
}
