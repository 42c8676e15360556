//! The `--cache-dir` flag, which mounts, the server and `warmfs cache` share, and its default.

use std::env;
use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{self, Path, PathBuf};

use anyhow::Context;
use rustix::fs::{Access, Mode, OFlags};
use rustix::process::geteuid;

use super::values;
use crate::fuse::mounts::resolve;
use crate::source::Filesystem;

pub const VARIABLE: &str = "WARMFS_CACHE_DIR";
pub const NO_LOCAL_DISK: &str = "none of ~/.cache, $TMPDIR and /var/tmp is a local disk that can take a cache";

const TMPFS_MAGIC: u32 = 0x0102_1994;
const RAMFS_MAGIC: u32 = 0x8584_58f6;

#[derive(Clone, Debug, clap::Args)]
pub struct CacheDir {
    /// Where cached data is kept [default: $WARMFS_CACHE_DIR, else the first local disk of ~/.cache/warmfs, $TMPDIR
    /// and /var/tmp, up to half of its room]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
}

impl CacheDir {
    /// What the flag says.
    pub fn flag(&self) -> Option<&Path> {
        self.cache_dir.as_deref()
    }

    /// What the flag or the environment says.
    pub fn chosen(&self) -> Option<PathBuf> {
        self.cache_dir.clone().or_else(|| values::variable(VARIABLE).map(PathBuf::from))
    }

    /// An absolute path, which need not exist yet.
    pub fn path(&self) -> anyhow::Result<PathBuf> {
        let path = self.chosen().or_else(|| default(&[]));
        let path = path.with_context(|| format!("{NO_LOCAL_DISK}; give --cache-dir"))?;
        path::absolute(&path).with_context(|| format!("cannot use {} as --cache-dir", path.display()))
    }
}

/// The first of the usual places that is on a local disk, and in none of the `mounted` directories.
pub fn default(mounted: &[PathBuf]) -> Option<PathBuf> {
    let mounted: Vec<_> = mounted.iter().filter_map(|directory| resolve(directory).ok()).collect();
    let is_suitable = |path: &Path| {
        let Ok(resolved) = resolve(path) else { return false };
        !mounted.iter().any(|directory| resolved.starts_with(directory)) && is_writable_local_disk(path)
    };
    if let Some(path) = in_home()
        && is_suitable(&path)
        && !belongs_to_another(&path)
    {
        return Some(path);
    }
    let shared_directories = [absolute_variable("TMPDIR"), Some("/var/tmp".into())];
    let name = format!("warmfs-{}", geteuid().as_raw());
    let mut candidates = shared_directories.into_iter().flatten().map(|directory| directory.join(&name));
    candidates.find(|path| is_suitable(path) && make_private(path))
}

fn in_home() -> Option<PathBuf> {
    let base = absolute_variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))?;
    base.is_absolute().then(|| base.join("warmfs"))
}

/// The XDG specification has relative values ignored.
fn absolute_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute())
}

/// Judges a path that does not exist yet by the directory that it would be made in.
fn is_writable_local_disk(path: &Path) -> bool {
    let Some(existing) = path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok()) else { return false };
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let Ok(directory) = rustix::fs::open(existing, flags, Mode::empty()) else { return false };
    let Ok(status) = rustix::fs::fstatfs(&directory) else { return false };
    // A cache in memory would be charged to the job.
    let is_memory = matches!(status.f_type as u32, TMPFS_MAGIC | RAMFS_MAGIC);
    let is_local = Filesystem::of(&directory) == Ok(Filesystem::Local);
    is_local && !is_memory && rustix::fs::access(existing, Access::WRITE_OK | Access::EXEC_OK).is_ok()
}

/// As under a `sudo` that keeps `$HOME`.
fn belongs_to_another(path: &Path) -> bool {
    // Root could make it in anybody's home, so for root the directory that it would be made in counts too.
    let depth = if geteuid().is_root() { usize::MAX } else { 1 };
    let nearest = path.ancestors().take(depth).find_map(|ancestor| ancestor.metadata().ok());
    nearest.is_some_and(|metadata| metadata.uid() != geteuid().as_raw())
}

/// False if it cannot be made, or if somebody else has put something there first.
fn make_private(path: &Path) -> bool {
    let _may_exist = DirBuilder::new().mode(0o700).create(path);
    let Ok(metadata) = path.symlink_metadata() else { return false };
    metadata.is_dir() && metadata.uid() == geteuid().as_raw() && metadata.mode() & 0o022 == 0
}
