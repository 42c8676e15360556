//! A mount's cache directory, as one process holds it open.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self, FileType, Mode, OFlags};

use super::files::{Files, Part, identity};
use super::health::Health;
use super::locks::Locks;
use super::open_files::OpenFiles;
use super::recent::RecentKeys;
use super::volume;
use crate::cache::Key;
use crate::source::Filesystem;

/// Not a bare "v1", which a user may well have in the directory that they give us.
const VERSION: &str = "mount-v1";
const LOCKS: &str = "locks";

pub struct Directory {
    pub files: Files,
    pub locks: Arc<Locks>,
    pub health: Arc<Health>,
    pub open_files: OpenFiles,
    /// Blocks that were found damaged. Their room is taken already, so even a full cache takes them again.
    pub repairs: RecentKeys,
    /// `O_DIRECT` where the filesystem takes it.
    pub direct: OFlags,
    pub is_local: bool,
    locks_identity: (u64, u64),
}

/// What has become of a directory since it was opened.
#[derive(PartialEq, Eq)]
pub enum Fate {
    Unchanged,
    Deleted,
    /// Deleted, and made anew by another process.
    Replaced,
}

pub fn unusable(cache_dir: &Path) -> String {
    format!("cannot use the cache directory {}", cache_dir.display())
}

pub fn path_in(cache_dir: &Path) -> PathBuf {
    cache_dir.join(VERSION)
}

impl Directory {
    /// Creates whatever is missing.
    pub fn open(cache_dir: &Path, health: &Arc<Health>) -> io::Result<Self> {
        let path = path_in(cache_dir);
        volume::create_private_directory(&path)?;
        let files = Files::open(&path)?;
        let stat = fs::fstat(&files.root)?;
        // Whoever can write entries decides what we serve.
        let named = fs::lstat(&path)?;
        if FileType::from_raw_mode(named.st_mode) != FileType::Directory || identity(&named) != identity(&stat) {
            return Err(io::Error::other(format!(
                "{VERSION} in it is a link; remove that, or give another --cache-dir"
            )));
        }
        if stat.st_uid != rustix::process::geteuid().as_raw() {
            return Err(io::Error::other("it belongs to another user; run as them, or give another --cache-dir"));
        }
        if stat.st_mode & 0o777 != 0o700 {
            fs::fchmod(&files.root, Mode::RWXU)?;
        }
        files.create_shards()?;
        let locks = files.open_name(LOCKS, OFlags::RDWR | OFlags::CREATE)?;
        let takes_direct = files.open_name(LOCKS, OFlags::DIRECT).is_ok();
        Ok(Self {
            locks_identity: identity(&fs::fstat(&locks)?),
            locks: Locks::new(locks, health.clone()),
            health: health.clone(),
            open_files: OpenFiles::default(),
            repairs: RecentKeys::default(),
            direct: if takes_direct { OFlags::DIRECT } else { OFlags::empty() },
            is_local: Filesystem::of(&files.root)? == Filesystem::Local,
            files,
        })
    }

    pub fn fate(&self, cache_dir: &Path) -> Fate {
        match fs::stat(path_in(cache_dir).join(LOCKS)) {
            Ok(named) if identity(&named) == self.locks_identity => Fate::Unchanged,
            Ok(_) => Fate::Replaced,
            Err(_) => Fate::Deleted,
        }
    }

    /// Whether the kernel knows that the file is there, without asking the disk.
    pub fn is_known_to_have(&self, key: Key, part: Part) -> bool {
        self.files.open_if_known(key, part, OFlags::PATH).is_some()
    }

    /// `None` where the disk would have to be asked. Opening a file on a network or FUSE filesystem always asks.
    pub fn open_without_waiting(&self, key: Key, part: Part) -> Option<File> {
        if !self.is_local {
            return None;
        }
        self.files.open_if_known(key, part, OFlags::RDONLY | OFlags::NOATIME | OFlags::NONBLOCK)
    }

    pub fn remove_entry(&self, key: Key) -> io::Result<volume::Usage> {
        self.open_files.close(key);
        self.files.entry(key).remove()
    }
}
