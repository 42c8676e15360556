//! Finding warmfs mounts without touching them, and unmounting them.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub mountpoint: PathBuf,
    /// What a bind mount shows of the filesystem, relative to its root.
    pub root: PathBuf,
    /// `MAJOR:MINOR`.
    pub device: String,
    pub owner: u32,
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

impl Mount {
    /// The warmfs mount that holds a canonical path.
    pub fn containing(path: &Path) -> io::Result<Option<Self>> {
        // Read as bytes, since any mount on the machine may have a name that is not UTF-8.
        let table = std::fs::read("/proc/self/mountinfo")?;
        let lines = table.split(|byte| *byte == b'\n').map(|line| line.split(|byte| *byte == b' ').collect::<Vec<_>>());
        let holding = lines.filter(|fields| fields.len() > 9 && path.starts_with(unescape(fields[4])));
        Ok(holding.max_by_key(|fields| fields[4].len()).and_then(|fields| Self::parse(&fields)))
    }

    pub fn at(mountpoint: &Path) -> io::Result<Option<Self>> {
        Ok(Self::containing(mountpoint)?.filter(|mount| mount.mountpoint == mountpoint))
    }

    fn parse(fields: &[&[u8]]) -> Option<Self> {
        let [.., b"fuse.warmfs", _, options] = fields else { return None };
        let owner = str::from_utf8(options)
            .ok()?
            .split(',')
            .find_map(|option| option.strip_prefix("user_id="))?
            .parse()
            .ok()?;
        let root = unescape(fields[3]).strip_prefix("/").ok()?.to_owned();
        Some(Self { mountpoint: unescape(fields[4]), root, device: str::from_utf8(fields[2]).ok()?.to_owned(), owner })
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
                let mut command = Command::new("fusermount3");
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
