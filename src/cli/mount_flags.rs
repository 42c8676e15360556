//! The flags that `mount`, `run` and `upgrade` share.
//!
//! They reach a mount's processes as a command line, which each reads for itself.

use std::any::TypeId;
use std::ffi::{OsStr, OsString};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, FromArgMatches};

use super::cache_dir::{self, CacheDir};
use super::values;
use crate::cache::disk::{Limits, MinFree};
use crate::cache::http::{Url, own_secret};
use crate::cache::policy::Eviction;
use crate::control::Description;
use crate::daemon::{Plan, Settings};
use crate::fuse::device::KernelOption;
use crate::fuse::mounts::resolve;
use crate::readahead::ReadAheadMode;

const USUAL_MEMORY_SIZE: u64 = 256 << 20;
/// The memory tier takes at most one part in this many of a cgroup's limit, since the job needs the rest.
const CGROUP_SHARE: u64 = 8;

#[derive(Args)]
pub struct Flags {
    /// Refuse writes
    #[arg(long)]
    read_only: bool,
    /// Dataset mode: each file is checked once, so nothing is older than the mount; implies --read-only
    #[arg(long)]
    immutable: bool,
    /// How long a live mount may miss changes made elsewhere [default: the source's own answer]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    ttl: Option<Duration>,
    /// How long an immutable mount trusts a stored listing
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = values::duration)]
    listing_max_age: Duration,
    /// With --immutable, check only directories: a file edited in place may be stale for --listing-max-age
    #[arg(long)]
    trust_listings: bool,
    /// What is fetched before it is asked for
    #[arg(long, value_name = "MODE", default_value = "auto")]
    read_ahead: ReadAheadMode,
    /// Bytes a second that read-ahead across files and prefetch may take from the source [default: no cap]
    #[arg(long, value_name = "SIZE", value_parser = rate)]
    background_rate: Option<NonZeroU64>,
    /// Let other users in, under the source's permissions
    #[arg(long)]
    allow_other: bool,
    /// How long a writable mount goes on after SIGTERM, so that the job can save
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = values::duration)]
    grace: Duration,
    /// Any long flag, as in -o immutable,ttl=5s, and the options of mount(8)
    #[arg(short = 'o', value_name = "OPTIONS", value_delimiter = ',', hide_possible_values = true)]
    options: Vec<KernelOption>,
    /// What -o context=LABEL and its like become
    #[arg(long, hide = true)]
    security_label: Vec<String>,

    #[command(flatten, next_help_heading = "Local caches")]
    cache_dir: CacheDir,
    /// Where the cache is without --cache-dir; empty if there is no place for one
    #[arg(long, hide = true)]
    default_cache_dir: Option<OsString>,
    /// Cap on the disk tier's allocated bytes; 0 turns it off [default: $WARMFS_DISK_SIZE, else no cap]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    disk_size: Option<u64>,
    /// Space that the disk tier leaves free, as a size or a percentage [default: 5%, at most 10GiB]
    #[arg(long, value_name = "SIZE", value_parser = values::min_free)]
    min_free: Option<MinFree>,
    /// Size of the memory tier; 0 turns it off [default: 256MiB, at most an eighth of the cgroup's limit]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    memory_size: Option<u64>,
    /// What makes room when the disk tier is full
    #[arg(long, value_name = "POLICY", default_value = "epoch")]
    eviction: Eviction,
    /// Larger files bypass the disk and HTTP tiers [default: no cap]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    max_file_size: Option<u64>,
    /// Mounts with one namespace share entries [default: the source's canonical path]
    #[arg(long, value_name = "NAME")]
    namespace: Option<OsString>,
    /// Let the kernel read fully cached large files itself; needs root and Linux 6.9
    #[arg(long, requires = "immutable")]
    passthrough: bool,

    /// The shared HTTP(S) tier; http:// is assumed without a scheme [default: $WARMFS_REMOTE]
    #[arg(long, value_name = "URL", value_parser = url, help_heading = "Shared cache")]
    remote: Option<Url>,
    /// Deadline for a whole request, body included
    #[arg(long, value_name = "DURATION", default_value = "3s", value_parser = values::positive_duration, help_heading = "Shared cache")]
    remote_timeout: Duration,
    /// Never PUT
    #[arg(long, help_heading = "Shared cache")]
    remote_read_only: bool,
    /// Do not seal entries: whoever can reach the remote can read and forge them
    #[arg(long, overrides_with = "secret_file", help_heading = "Shared cache")]
    remote_plain: bool,
    /// With --remote-plain, also PUT files that others may not read
    #[arg(long, help_heading = "Shared cache")]
    remote_private: bool,
    /// Bearer token, re-read each second [default: $WARMFS_TOKEN_FILE, else $PFIO_HTTP_BEARER_TOKEN_PATH]
    #[arg(long, value_name = "FILE", help_heading = "Shared cache")]
    token_file: Option<PathBuf>,
    /// What pfio's variable becomes: a token that gets us in, but is no sign that the server may see private files
    #[arg(long, hide = true)]
    pfio_token_file: Option<PathBuf>,
    /// Seal what goes to the remote with this secret, and believe nothing else [default: $WARMFS_SECRET_FILE, else
    /// without a token ~/.config/warmfs/secret, made on first use]
    #[arg(long, value_name = "FILE", overrides_with = "remote_plain", help_heading = "Shared cache")]
    secret_file: Option<PathBuf>,
    /// Where the user's own secret is, whether or not it is needed yet
    #[arg(long, hide = true)]
    own_secret_file: Option<PathBuf>,

    /// Record a Chrome trace
    #[arg(long, value_name = "FILE", help_heading = "Tracing and logs")]
    trace: Option<PathBuf>,
    /// End the trace when it reaches this size
    #[arg(long, value_name = "SIZE", default_value = crate::trace::DEFAULT_MAX_SIZE, value_parser = values::trace_size, help_heading = "Tracing and logs")]
    trace_max_size: u64,
    /// Append the log to this file [default: standard error; syslog once detached]
    #[arg(long, value_name = "FILE", help_heading = "Tracing and logs")]
    log_file: Option<PathBuf>,
}

fn rate(text: &str) -> Result<NonZeroU64, String> {
    NonZeroU64::new(values::size(text.trim().trim_end_matches("/s"))?)
        .ok_or_else(|| "expected more than 0; --read-ahead turns read-ahead off".into())
}

fn url(text: &str) -> Result<Url, String> {
    let expected = "expected a URL such as http://cache:7480/prefix";
    let whole = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    let url = Url::parse(&whole).map_err(|error| format!("{error}; {expected}"))?;
    // The parser forgives a mistyped scheme or a bare path, by taking a piece of it for the host.
    let is_plain =
        !text.starts_with('/') && !text.contains(":///") && !matches!(url.host_str(), Some("http" | "https"));
    let is_usable =
        is_plain && matches!(url.scheme(), "http" | "https") && url.query().is_none() && url.fragment().is_none();
    if is_usable { Ok(url) } else { Err(format!("{expected}, with http or https, and no query")) }
}

fn command() -> clap::Command {
    Flags::augment_args(clap::Command::new("warmfs").no_binary_name(true).args_override_self(true))
}

fn with_path(flag: &str, path: &OsStr) -> anyhow::Result<OsString> {
    let absolute = std::path::absolute(path).with_context(|| format!("cannot use '{}' as {flag}", path.display()))?;
    Ok(with_value(flag, absolute.as_os_str()))
}

fn with_value(flag: &str, value: &OsStr) -> OsString {
    [flag.as_ref(), value].join(OsStr::new("="))
}

fn read_flags(flags: &[OsString]) -> anyhow::Result<Flags> {
    Ok(Flags::from_arg_matches(&command().try_get_matches_from(flags)?)?)
}

/// The paths that the command takes beside these flags: what it mounts, and where.
fn mounted_directories(matches: &ArgMatches) -> Vec<PathBuf> {
    let flags = command();
    let mut directories = Vec::new();
    for id in matches.ids() {
        let is_flag = flags.get_arguments().any(|flag| flag.get_id() == id);
        if !is_flag && let Ok(Some(paths)) = matches.try_get_many::<PathBuf>(id.as_str()) {
            directories.extend(paths.cloned());
        }
    }
    directories
}

fn default_memory_size() -> u64 {
    crate::limits::memory_limit().map_or(USUAL_MEMORY_SIZE, |limit| USUAL_MEMORY_SIZE.min(limit / CGROUP_SHARE))
}

/// Reads a plan in any of a mount's processes. The environment has had its say by then.
pub fn parse(plan: &Plan) -> anyhow::Result<Settings> {
    read_flags(&plan.flags)?.into_settings(plan)
}

impl Flags {
    /// The flags that the user gave, and those that the environment stands for, free of the working directory.
    ///
    /// The defaults that depend on the machine's state are settled here too, once for all of a mount's processes.
    pub fn given(&self, matches: &ArgMatches) -> anyhow::Result<Vec<OsString>> {
        let mut given = self.in_environment()?;
        given.extend(Self::typed(matches)?);
        let flags = read_flags(&given)?;

        if flags.cache_dir.flag().is_none() && flags.disk_size != Some(0) {
            let default = cache_dir::default(&mounted_directories(matches));
            if default.is_none() {
                log::warn!("going on without a disk cache: {}; give --cache-dir", cache_dir::NO_LOCAL_DISK);
            }
            given.push(with_value("--default-cache-dir", default.unwrap_or_default().as_os_str()));
        }
        if let Some(path) = own_secret::path() {
            // Made here, so that the user sees the line about it. If this fails, the daemon says what follows.
            if flags.uses_own_secret() {
                let _ = own_secret::create_if_missing(&path);
            }
            given.push(with_value("--own-secret-file", path.as_os_str()));
        }
        Ok(given)
    }

    /// These flags, with what the environment adds to them.
    pub fn with_environment(&self, matches: &ArgMatches) -> anyhow::Result<Self> {
        read_flags(&[self.in_environment()?, Self::typed(matches)?].concat())
    }

    /// Whether they name a cache directory, a remote or a namespace that is not this daemon's.
    pub fn name_another_cache(&self, daemon: &Description) -> bool {
        let its_directory = daemon.cache_dir.as_ref().and_then(|directory| resolve(Path::new(directory)).ok());
        let directory = self.cache_dir.flag().filter(|_| self.disk_size != Some(0));
        let directory_differs = directory.is_some_and(|directory| resolve(directory).ok() != its_directory);

        let place = |url: &Url| (url.origin(), url.path().trim_end_matches('/').to_owned());
        let its_remote = daemon.remote.as_ref().and_then(|remote| Url::parse(remote).ok());
        let remote_differs = self.remote.as_ref().is_some_and(|url| Some(place(url)) != its_remote.as_ref().map(place));

        let namespace_differs = self.namespace.is_some() && self.namespace != daemon.namespace;
        directory_differs || remote_differs || namespace_differs
    }

    /// The flags that variables stand for. A variable is not even checked if its flag was typed.
    fn in_environment(&self) -> anyhow::Result<Vec<OsString>> {
        let mut flags = Vec::new();
        if self.disk_size.is_none()
            && let Some(size) = values::parse_variable("WARMFS_DISK_SIZE", values::size)
        {
            flags.push(format!("--disk-size={size}").into());
        }
        // A secret counts without a remote too, since the disk's keys derive from it.
        let mut paths = vec![("--cache-dir", cache_dir::VARIABLE), ("--secret-file", "WARMFS_SECRET_FILE")];
        if let Some(remote) = self.remote.clone().or_else(|| values::parse_variable("WARMFS_REMOTE", url)) {
            flags.push(format!("--remote={remote}").into());
            // A token that the environment names for other programs must not stop a mount that needs none.
            paths.push(("--token-file", "WARMFS_TOKEN_FILE"));
            paths.push(("--pfio-token-file", "PFIO_HTTP_BEARER_TOKEN_PATH"));
        }
        for (flag, name) in paths {
            if let Some(path) = values::variable(name) {
                flags.push(with_path(flag, &path)?);
            }
        }
        Ok(flags)
    }

    /// Only those on the command line.
    pub fn typed(matches: &ArgMatches) -> anyhow::Result<Vec<OsString>> {
        let mut given = Vec::new();
        for argument in command().get_arguments() {
            let id = argument.get_id().as_str();
            if matches.value_source(id) != Some(ValueSource::CommandLine) {
                continue;
            }
            let flag = argument.get_long().map_or("-o".into(), |long| format!("--{long}"));
            for value in matches.get_raw(id).into_iter().flatten() {
                given.push(if !argument.get_action().takes_values() {
                    flag.clone().into()
                } else if argument.get_value_parser().type_id() == TypeId::of::<PathBuf>() {
                    with_path(&flag, value)?
                } else {
                    with_value(&flag, value)
                });
            }
        }
        Ok(given)
    }

    fn uses_own_secret(&self) -> bool {
        self.remote.is_some() && !self.remote_plain && self.token_file.is_none() && self.secret_file.is_none()
    }

    /// `None` turns the disk tier off.
    fn disk_directory(&self, plan: &Plan) -> Option<PathBuf> {
        if self.disk_size == Some(0) {
            return None;
        }
        match (self.cache_dir.flag(), &self.default_cache_dir) {
            (Some(chosen), _) => Some(chosen.to_owned()),
            (None, Some(default)) => (!default.is_empty()).then(|| default.into()),
            // An upgrade has turned the tier on.
            (None, None) => cache_dir::default(&[plan.source.clone().into(), plan.mountpoint.clone().into()]),
        }
    }

    fn into_settings(self, plan: &Plan) -> anyhow::Result<Settings> {
        let own_secret = self.uses_own_secret();
        let cache_dir = self.disk_directory(plan);
        let default_min_free = if self.cache_dir.flag().is_some() { MinFree::Default } else { MinFree::HalfOfRoom };
        Ok(Settings {
            source: plan.source.clone().into(),
            mountpoint: plan.mountpoint.clone().into(),
            read_only: self.read_only,
            immutable: self.immutable,
            allow_other: self.allow_other,
            passthrough: self.passthrough,
            ttl: self.ttl,
            listing_max_age: self.listing_max_age,
            trust_listings: self.trust_listings,
            read_ahead: self.read_ahead,
            background_rate: self.background_rate,
            namespace: self.namespace,
            grace: self.grace,
            kernel_options: self.options,
            security_labels: self.security_label,
            memory_size: self.memory_size.unwrap_or_else(default_memory_size),
            cache_dir,
            limits: Limits { size: self.disk_size, min_free: self.min_free.unwrap_or(default_min_free) },
            eviction: self.eviction,
            max_file_size: self.max_file_size,
            remote: self.remote,
            remote_timeout: self.remote_timeout,
            remote_read_only: self.remote_read_only,
            remote_private: self.remote_private || self.token_file.is_some(),
            token_file: self.token_file.or(self.pfio_token_file),
            secret_file: if own_secret { self.own_secret_file } else { self.secret_file },
            own_secret,
            trace: self.trace,
            trace_max_size: self.trace_max_size,
            log_file: self.log_file,
        })
    }
}

/// An fstab line or a wrapper may add one behind the user's back, and the cache would silently be cold.
pub fn warn_of_two_cache_dirs(arguments: &[OsString]) {
    let flags = arguments.iter().map(|argument| argument.to_string_lossy()).take_while(|argument| argument != "--");
    if flags.filter(|flag| flag == "--cache-dir" || flag.starts_with("--cache-dir=")).count() > 1 {
        log::warn!("--cache-dir is given more than once, and only the last counts");
    }
}
