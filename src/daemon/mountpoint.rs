//! Taking a mount point for ourselves, from dead mounts and from other commands that start at once.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::ensure;

use crate::control::Connection;
use crate::fuse::mounts::{Mount, WhenBusy};

/// Any user can take the name of the lock, so the wait for it is bounded.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

/// Clears dead mounts away, and refuses a live one. While the result is held, no other command mounts there.
pub fn claim(mountpoint: &Path) -> anyhow::Result<Option<UnixDatagram>> {
    // A lock on the directory itself would be covered by the first mount.
    let namespace = std::fs::metadata("/proc/self/ns/mnt").map_or(0, |link| link.ino());
    let name = format!("warmfs-mounting/{namespace}/{}", blake3::hash(mountpoint.as_os_str().as_encoded_bytes()));
    let address = SocketAddr::from_abstract_name(name)?;
    let began = Instant::now();
    let lock = loop {
        match UnixDatagram::bind_addr(&address) {
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse && began.elapsed() < LOCK_PATIENCE => {
                std::thread::sleep(Duration::from_millis(2));
            }
            bound => break bound.ok(),
        }
    };
    while let Some(mount) = Mount::at(mountpoint)? {
        let is_dead = !answers(&mount) && mount.is_dead();
        ensure!(is_dead, "{} is already mounted; run `warmfs unmount` on it first", mountpoint.display());
        mount.unmount(WhenBusy::Detach)?;
    }
    Ok(lock)
}

/// The mount itself would hang with its source, and pass on the error of one that has died.
fn answers(mount: &Mount) -> bool {
    let connection = Connection::over_socket(mount).ok().flatten();
    connection.is_some_and(|connection| connection.with_patience(LOCK_PATIENCE).and_then(Connection::stats).is_ok())
}
