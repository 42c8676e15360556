//! Mounts with true owners, for a user without root.
//!
//! A FUSE mount that is made in a user namespace can hold only the ids mapped there. So fusermount3 mounts outside, on
//! a private directory. The command's process binds that into its namespace, and the outer mount goes again.

use std::fs::Permissions;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::thread::CapabilitySet;

use super::namespace::kernel_options;
use crate::daemon::settings::Settings;
use crate::fuse::device::Options;
use crate::fuse::mounts::{Mount, WhenBusy};
use crate::fuse::sees_one_user;

/// Dropping it takes the outer mount away.
pub struct Staged {
    directory: PathBuf,
    mount: Option<Mount>,
}

/// Root mounts inside and has true owners anyway. In a user namespace, fusermount3 gains no rights.
pub fn is_useful() -> bool {
    let may_mount =
        rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN));
    !may_mount && !sees_one_user()
}

impl Staged {
    /// Gives the connection and its device number too.
    pub fn mount(settings: &Settings) -> anyhow::Result<(Self, OwnedFd, String)> {
        let mut staged = Self { directory: private_directory()?, mount: None };
        let given = kernel_options(settings, true);
        // No other user exists in the command's namespace.
        let options =
            Options { mountpoint: &staged.directory, given: &given, allow_other: false, ..settings.mount_options() };
        let device = options.mount()?;
        let mount = Mount::at(&staged.directory)?.context("the new mount is missing from /proc/self/mountinfo")?;
        let device_number = mount.device.clone();
        staged.mount = Some(mount);
        Ok((staged, device, device_number))
    }

    pub fn path(&self) -> &Path {
        &self.directory
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if let Some(mount) = &self.mount
            && let Err(error) = mount.unmount(WhenBusy::Detach)
        {
            log::warn!("{error:#}");
        }
        // This also ends the copies in namespaces that were made meanwhile, which would keep the daemon alive.
        let _ = std::fs::remove_dir(&self.directory);
    }
}

/// `$TMPDIR` comes last: it may be on the slow filesystem, or on one where fusermount3 refuses to mount.
fn private_directory() -> anyhow::Result<PathBuf> {
    let make = |parent: PathBuf| {
        let private = Permissions::from_mode(0o700);
        tempfile::Builder::new().prefix("warmfs-run-").permissions(private).tempdir_in(parent.canonicalize().ok()?).ok()
    };
    let made = ["/tmp".into(), "/dev/shm".into(), std::env::temp_dir()].into_iter().find_map(make);
    Ok(made.context("none of /tmp, /dev/shm and $TMPDIR is writable")?.keep())
}
