//! What a mount is asked to be, and the checks that need the filesystem.

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cache::disk::Limits;
use crate::cache::policy::Eviction;
use crate::control::{Description, RunDetails};
use crate::fuse::device::{self, KernelOption};
use crate::fuse::mounts::resolve;
use crate::logging;
use crate::readahead::ReadAheadMode;
use crate::source::Source;
use crate::stats;

/// What a mount was asked to be, in the form that passes between its processes: its command line.
#[derive(Clone, Deserialize, Serialize)]
pub struct Plan {
    pub source: OsString,
    pub mountpoint: OsString,
    /// Their paths are absolute. Of two with one name, the later counts.
    pub flags: Vec<OsString>,
}

/// The command line's way to read a plan.
pub type Parse = fn(&Plan) -> anyhow::Result<Settings>;

pub struct Settings {
    pub source: PathBuf,
    pub mountpoint: PathBuf,
    pub read_only: bool,
    pub immutable: bool,
    pub allow_other: bool,
    pub passthrough: bool,
    pub ttl: Option<Duration>,
    pub listing_max_age: Duration,
    pub trust_listings: bool,
    pub read_ahead: ReadAheadMode,
    pub background_rate: Option<NonZeroU64>,
    pub namespace: Option<OsString>,
    pub grace: Duration,
    pub kernel_options: Vec<KernelOption>,
    pub security_labels: Vec<String>,

    pub memory_size: u64,
    /// `None` turns the disk tier off.
    pub cache_dir: Option<PathBuf>,
    pub limits: Limits,
    pub eviction: Eviction,
    pub max_file_size: Option<u64>,

    pub remote: Option<crate::cache::http::Url>,
    pub remote_timeout: Duration,
    pub remote_read_only: bool,
    pub remote_private: bool,
    pub token_file: Option<PathBuf>,

    pub secret_file: Option<PathBuf>,
    /// Whether `secret_file` is the user's own, which is made on first use.
    pub own_secret: bool,
    pub trace: Option<PathBuf>,
    pub trace_max_size: u64,
    pub log_file: Option<PathBuf>,
}

impl Settings {
    /// Refuses a mount point on which the daemon would wait for itself.
    pub(super) fn check_mountpoint(&self, source: &Source) -> anyhow::Result<()> {
        let unusable = format!("cannot use the mount point {}", self.mountpoint.display());
        ensure!(self.mountpoint.metadata().context(unusable.clone())?.is_dir(), "{unusable}: it is not a directory");
        if self.mountpoint.starts_with(source.path()) && self.mountpoint != source.path() {
            bail!("{unusable}: it is inside the source {}; choose one outside it", source.path().display());
        }
        self.check_own_files()
    }

    pub(super) fn check_own_files(&self) -> anyhow::Result<()> {
        let own_files = [
            ("cache directory", &self.cache_dir),
            ("trace", &self.trace),
            ("log file", &self.log_file),
            ("token file", &self.token_file),
            ("secret file", &self.secret_file),
        ];
        for (what, path) in own_files.iter().filter_map(|(what, path)| Some((what, path.as_ref()?))) {
            let resolved = resolve(path).with_context(|| format!("cannot use the {what} '{}'", path.display()))?;
            ensure!(
                !resolved.starts_with(&self.mountpoint),
                "the {what} {} is inside the mount; put it elsewhere",
                path.display()
            );
        }
        Ok(())
    }

    /// Refuses to change what the kernel, or the state that workers hand on, depends on.
    pub(super) fn check_upgrade_from(&self, old: &Self) -> anyhow::Result<()> {
        let changes = [
            ("--immutable", self.immutable != old.immutable),
            ("--read-only", self.refuses_writes() != old.refuses_writes()),
            ("--allow-other", self.allow_other != old.allow_other),
            ("--passthrough", self.passthrough != old.passthrough),
            ("--namespace", self.namespace != old.namespace),
            ("-o", !self.kernel_options.iter().all(|option| old.kernel_options.contains(option))),
            ("-o", !self.security_labels.iter().all(|label| old.security_labels.contains(label))),
        ];
        if let Some((flag, _)) = changes.iter().find(|(_, is_changed)| *is_changed) {
            bail!("{flag} cannot change while mounted; unmount, and mount again");
        }
        ensure!(self.trace == old.trace, "--trace cannot change while mounted; use `warmfs trace start`");
        Ok(())
    }

    pub(super) fn refuses_writes(&self) -> bool {
        self.read_only || self.immutable
    }

    pub(super) fn open_source(&self) -> anyhow::Result<Source> {
        Source::open(&self.source).with_context(|| format!("cannot use the source {}", self.source.display()))
    }

    pub(super) fn open_log(&self) -> anyhow::Result<()> {
        if let Some(path) = &self.log_file {
            let file = logging::open(path).with_context(|| format!("cannot use the log file {}", path.display()))?;
            logging::to_file(file);
        }
        Ok(())
    }

    pub(super) fn mount_options(&self) -> device::Options<'_> {
        device::Options {
            source: &self.source,
            mountpoint: &self.mountpoint,
            read_only: self.refuses_writes(),
            allow_other: self.allow_other,
            given: &self.kernel_options,
            labels: &self.security_labels,
        }
    }

    pub(super) fn describe(&self, run: Option<&RunDetails>) -> Description {
        let without_password = |mut url: crate::cache::http::Url| {
            let _ = url.set_username("");
            let _ = url.set_password(None);
            url.to_string()
        };
        Description {
            source: self.source.clone().into(),
            immutable: self.immutable,
            read_only: self.refuses_writes(),
            cache_dir: self.cache_dir.clone().map(Into::into),
            remote: self.remote.clone().map(without_password),
            namespace: self.namespace.clone(),
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            run: run.cloned(),
        }
    }

    pub(super) fn flags_in_force(&self, run: Option<&RunDetails>) -> stats::Flags {
        serde_json::from_value(self.for_trace(run)).unwrap_or_default()
    }

    /// What `warmfs report` needs to know of the mount.
    pub(super) fn for_trace(&self, run: Option<&RunDetails>) -> serde_json::Value {
        json!({
            "source": self.source.to_string_lossy(),
            "mountpoint": self.mountpoint.to_string_lossy(),
            "immutable": self.immutable,
            "trust_listings": self.trust_listings,
            "lookahead": run.is_some_and(|run| run.lookahead),
            "ttl_s": self.ttl.unwrap_or_default().as_secs_f64(),
            "memory_size": self.memory_size,
            "disk_size": self.limits.size,
            "eviction": self.eviction,
            "remote": self.remote.is_some(),
            "read_ahead": self.read_ahead,
        })
    }
}
