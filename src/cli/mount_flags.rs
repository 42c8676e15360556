//! The flags that `mount`, `run` and `upgrade` share.
//!
//! They reach a mount's processes as a command line, which each reads for itself, whatever its release.

use std::any::TypeId;
use std::ffi::{OsStr, OsString};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, FromArgMatches};

use super::cache_dir::CacheDir;
use super::values;
use crate::cache::disk::{Limits, MinFree};
use crate::cache::http::Url;
use crate::cache::policy::Eviction;
use crate::daemon::{Plan, Settings};
use crate::fuse::device::KernelOption;
use crate::readahead::ReadAheadMode;

#[derive(Args)]
pub struct Flags {
    /// Refuse writes
    #[arg(long)]
    read_only: bool,
    /// Dataset mode: each file is checked once, so nothing is older than the mount; implies --read-only
    #[arg(long)]
    immutable: bool,
    /// How long a live mount may miss changes made elsewhere; 0 gives the source's own answer
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = values::duration)]
    ttl: Duration,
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
    /// How long a writable mount goes on after SIGTERM, while a process that has used it lives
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
    /// Cap on the disk tier's allocated bytes; 0 turns it off [default: no cap]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    disk_size: Option<u64>,
    /// Space that the disk tier leaves free, as a size or a percentage [default: 5%, at most 10GiB]
    #[arg(long, value_name = "SIZE", value_parser = values::min_free)]
    min_free: Option<MinFree>,
    /// Size of the memory tier; 0 turns it off
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = values::size)]
    memory_size: u64,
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

    /// The shared HTTP(S) tier; http:// is assumed without a scheme
    #[arg(long, value_name = "URL", value_parser = url, help_heading = "Shared cache")]
    remote: Option<Url>,
    /// Deadline for a whole request, body included
    #[arg(long, value_name = "DURATION", default_value = "3s", value_parser = timeout, help_heading = "Shared cache")]
    remote_timeout: Duration,
    /// Never PUT
    #[arg(long, help_heading = "Shared cache")]
    remote_read_only: bool,
    /// Without a token, also PUT files that others may not read
    #[arg(long, help_heading = "Shared cache")]
    remote_private: bool,
    /// Bearer token, re-read each second [default: $WARMFS_TOKEN_FILE, else $PFIO_HTTP_BEARER_TOKEN_PATH]
    #[arg(long, value_name = "FILE", help_heading = "Shared cache")]
    token_file: Option<PathBuf>,

    /// Seal what goes to the remote with this secret, and believe nothing else [default: $WARMFS_SECRET_FILE]
    #[arg(long, value_name = "FILE", help_heading = "Shared cache")]
    secret_file: Option<PathBuf>,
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

fn timeout(text: &str) -> Result<Duration, String> {
    Some(values::duration(text)?)
        .filter(|timeout| !timeout.is_zero())
        .ok_or_else(|| "no request can finish in no time".into())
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
    Ok([flag.as_ref(), absolute.as_os_str()].join(OsStr::new("=")))
}

/// Reads a plan in any of a mount's processes. The environment has had its say by then.
pub fn parse(plan: &Plan) -> anyhow::Result<Settings> {
    Flags::from_arg_matches(&command().try_get_matches_from(&plan.flags)?)?.into_settings(plan)
}

impl Flags {
    /// The flags that the user gave, and those that the environment stands for, free of the working directory.
    pub fn given(&self, matches: &ArgMatches) -> anyhow::Result<Vec<OsString>> {
        let mut given = Vec::new();
        // A token that the environment names for other programs must not stop a mount that needs none. A secret counts
        // without a remote too, since the disk's keys derive from it.
        let variables = [
            ("--token-file", &["WARMFS_TOKEN_FILE", "PFIO_HTTP_BEARER_TOKEN_PATH"][..]),
            ("--secret-file", &["WARMFS_SECRET_FILE"]),
        ];
        for (flag, names) in variables.into_iter().filter(|(flag, _)| self.remote.is_some() || *flag == "--secret-file")
        {
            let path = names.iter().filter_map(std::env::var_os).find(|path| !path.is_empty());
            given.extend(path.map(|path| with_path(flag, &path)).transpose()?);
        }
        Ok([given, Self::typed(matches)?].concat())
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
                    [flag.as_ref(), value].join(OsStr::new("="))
                });
            }
        }
        Ok(given)
    }

    fn into_settings(self, plan: &Plan) -> anyhow::Result<Settings> {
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
            memory_size: self.memory_size,
            cache_dir: (self.disk_size != Some(0)).then(|| self.cache_dir.path()).transpose()?,
            limits: Limits { size: self.disk_size, min_free: self.min_free.unwrap_or(MinFree::Default) },
            eviction: self.eviction,
            max_file_size: self.max_file_size,
            remote: self.remote,
            remote_timeout: self.remote_timeout,
            remote_read_only: self.remote_read_only,
            remote_private: self.remote_private,
            token_file: self.token_file,
            secret_file: self.secret_file,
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
