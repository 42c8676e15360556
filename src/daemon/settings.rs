//! What a mount is asked to be, and the checks that need the filesystem.

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde_json::json;

use crate::cache::disk::Limits;
use crate::cache::policy::Eviction;
use crate::fuse::KernelOption;
use crate::fuse::mounts::{Mount, WhenBusy, resolve};
use crate::readahead::ReadAheadMode;
use crate::source::Source;

pub struct Settings {
    pub source: PathBuf,
    pub mountpoint: PathBuf,
    pub foreground: bool,
    pub read_only: bool,
    pub immutable: bool,
    pub allow_other: bool,
    pub passthrough: bool,
    pub ttl: Duration,
    pub listing_max_age: Duration,
    pub trust_listings: bool,
    pub read_ahead: ReadAheadMode,
    pub background_rate: Option<NonZeroU64>,
    pub namespace: Option<OsString>,
    pub kernel_options: Vec<KernelOption>,

    pub memory_size: u64,
    /// `None` turns the disk tier off.
    pub cache_dir: Option<PathBuf>,
    pub limits: Limits,
    pub eviction: Eviction,
    pub max_file_size: Option<u64>,

    pub remote: Option<reqwest::Url>,
    pub remote_timeout: Duration,
    pub remote_read_only: bool,
    pub remote_private: bool,
    pub token_file: Option<PathBuf>,

    pub secret_file: Option<PathBuf>,
    pub trace: Option<PathBuf>,
    pub trace_max_size: u64,
    pub log_file: Option<PathBuf>,
}

impl Settings {
    /// Clears a dead mount away, refuses what would have the daemon wait for itself, and opens the source.
    pub(super) fn check(&mut self) -> anyhow::Result<Source> {
        let unusable = format!("cannot use the mount point {}", self.mountpoint.display());
        self.mountpoint = resolve(&self.mountpoint).context(unusable.clone())?;
        while let Some(mount) = Mount::at(&self.mountpoint)? {
            ensure!(
                mount.is_dead(),
                "{} is already mounted; run `warmfs unmount` on it first",
                self.mountpoint.display()
            );
            mount.unmount(WhenBusy::Detach)?;
        }
        let source =
            Source::open(&self.source).with_context(|| format!("cannot use the source {}", self.source.display()))?;
        ensure!(self.mountpoint.metadata().context(unusable.clone())?.is_dir(), "{unusable}: it is not a directory");
        if self.mountpoint.starts_with(source.path()) && self.mountpoint != source.path() {
            bail!("{unusable}: it is inside the source {}; choose one outside it", source.path().display());
        }
        let own_files = [
            ("cache directory", &self.cache_dir),
            ("trace", &self.trace),
            ("log file", &self.log_file),
            ("token file", &self.token_file),
        ];
        for (what, path) in own_files.iter().filter_map(|(what, path)| Some((what, path.as_ref()?))) {
            let resolved = resolve(path).with_context(|| format!("cannot use the {what} '{}'", path.display()))?;
            ensure!(
                !resolved.starts_with(&self.mountpoint),
                "the {what} {} is inside the mount; put it elsewhere",
                path.display()
            );
        }
        Ok(source)
    }

    /// What `warmfs report` needs to know of the mount.
    pub(super) fn for_trace(&self, source: &Source) -> serde_json::Value {
        json!({
            "source": source.path().to_string_lossy(),
            "mountpoint": self.mountpoint.to_string_lossy(),
            "immutable": self.immutable,
            "ttl_s": self.ttl.as_secs_f64(),
            "memory_size": self.memory_size,
            "disk_size": self.limits.size,
            "eviction": self.eviction,
            "remote": self.remote.is_some(),
            "read_ahead": self.read_ahead,
        })
    }
}
