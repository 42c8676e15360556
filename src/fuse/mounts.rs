//! Finding warmfs mounts without touching them, and unmounting them.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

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

/// Gives `pick` the fields of each line of the mount table.
fn with_table<T>(pick: impl FnOnce(&mut dyn Iterator<Item = Vec<&[u8]>>) -> T) -> io::Result<T> {
    // Read as bytes, since any mount on the machine may have a name that is not UTF-8.
    let table = std::fs::read("/proc/self/mountinfo")?;
    let lines = table.split(|byte| *byte == b'\n').map(|line| line.split(|byte| *byte == b' ').collect::<Vec<_>>());
    Ok(pick(&mut lines.filter(|fields| fields.len() > 9)))
}

impl Mount {
    /// Those that are named warmfs, and the FUSE mounts that have no name.
    pub fn all() -> io::Result<Vec<Self>> {
        with_table(|lines| lines.filter_map(|fields| Self::parse(&fields)).collect())
    }

    /// The mount that holds a canonical path, if it is among [`all`](Self::all).
    pub fn any_containing(path: &Path) -> io::Result<Option<Self>> {
        with_table(|lines| {
            let holding = lines.filter(|fields| path.starts_with(unescape(fields[4])));
            holding.max_by_key(|fields| fields[4].len()).and_then(|fields| Self::parse(&fields))
        })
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

    fn parse(fields: &[&[u8]]) -> Option<Self> {
        let [.., kind @ (b"fuse.warmfs" | b"fuse"), source, options] = fields else { return None };
        let options: Vec<_> = str::from_utf8(options).ok()?.split(',').collect();
        Some(Self {
            mountpoint: unescape(fields[4]),
            root: unescape(fields[3]).strip_prefix("/").ok()?.to_owned(),
            device: str::from_utf8(fields[2]).ok()?.to_owned(),
            source: unescape(source),
            owner: options.iter().find_map(|option| option.strip_prefix("user_id="))?.parse().ok()?,
            is_named_warmfs: *kind != b"fuse",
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

/// The kernel writes a space, a tab, a newline and a backslash as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|byte| *byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(<[u8]>::split_first_chunk::<3>) {
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | (digit & 7)));
        path.extend_from_slice(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn escaped_mount_points_get_their_bytes_back() {
        assert_eq!(super::unescape(br"/a\040b\134c\012"), std::path::Path::new("/a b\\c\n"));
    }
}
