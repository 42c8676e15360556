//! Finding the caller's runs from outside them. Their mounts are in no table that we can see, so their sockets tell.
//!
//! The name of a run's socket is `warmfs/DEVICE/run/UID/DIRECTORY/BEGAN/RANDOM`. Anyone can list these names, so the
//! directory is a hash; and anyone can take one, so a command checks who answers.

use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::process::geteuid;

use super::socket;
use crate::fuse::mounts::Mount;

/// One directory of a run.
pub struct RunSocket {
    pub name: String,
    pub device: String,
    directory_hash: String,
    began: u64,
}

fn hash(directory: &Path) -> String {
    blake3::hash(directory.as_os_str().as_encoded_bytes()).to_hex()[..24].to_owned()
}

/// What goes between the device and the random end of the name.
pub fn label(directory: &Path) -> String {
    let began = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
    format!("run/{}/{}/{began}/", geteuid().as_raw(), hash(directory))
}

impl RunSocket {
    /// `None` unless it is the name of a run of this user.
    pub fn parse(name: &str) -> Option<Self> {
        let ["warmfs", device, "run", uid, directory_hash, began, _] = name.split('/').collect::<Vec<_>>()[..] else {
            return None;
        };
        if uid.parse() != Ok(geteuid().as_raw()) {
            return None;
        }
        let began = began.parse().ok()?;
        Some(Self { name: name.into(), device: device.into(), directory_hash: directory_hash.into(), began })
    }

    pub fn serves(&self, directory: &Path) -> bool {
        self.directory_hash == hash(directory)
    }

    /// Whether it still listens, and is this user's.
    pub fn is_ours(&self) -> bool {
        socket::connect(self.name.as_bytes(), geteuid().as_raw()).is_some()
    }
}

/// The latest first.
pub fn all() -> Vec<RunSocket> {
    let mut runs: Vec<_> = socket::all_names().iter().filter_map(|name| RunSocket::parse(name)).collect();
    runs.sort_by_key(|run| std::cmp::Reverse(run.began));
    runs
}

/// Whether this mount is a run's.
pub fn has_mount(mount: &Mount) -> bool {
    all().iter().any(|run| run.device == mount.device)
}
