//! `warmfs mount`.

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use super::cache_dir::CacheDir;
use super::values;
use crate::cache::disk::{Limits, MinFree};
use crate::cache::policy::Eviction;
use crate::daemon::{self, Settings};
use crate::fuse::KernelOption;
use crate::readahead::ReadAheadMode;

/// Show a slow directory at a mount point, through the caches
///
/// Returns once the mount answers, and leaves a daemon running.
#[derive(clap::Args)]
#[command(
    args_override_self = true,
    after_help = "Examples:\n  warmfs mount /nfs/home/project /mnt/project\n  \
                  warmfs mount /nfs/imagenet /mnt/imagenet --immutable --disk-size 500G --remote cache:7480"
)]
pub struct Args {
    /// The slow directory
    source: PathBuf,
    /// Where to show it
    mountpoint: PathBuf,
    /// Stay attached to the terminal
    #[arg(short, long)]
    foreground: bool,
    /// Refuse writes
    #[arg(long)]
    read_only: bool,
    /// Dataset mode, for files that are never edited in place; implies --read-only
    #[arg(long)]
    immutable: bool,
    /// How long a live mount trusts names, attributes, listings and absences
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = values::duration)]
    ttl: Duration,
    /// How long an immutable mount trusts a stored listing
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = values::duration)]
    listing_max_age: Duration,
    /// Use stored listings even where directory times say nothing, as on a bucket mount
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
    /// Any long flag, as in -o immutable,ttl=5s, and the options of mount(8)
    #[arg(short = 'o', value_name = "OPTIONS", value_delimiter = ',', hide_possible_values = true)]
    options: Vec<KernelOption>,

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
    remote: Option<reqwest::Url>,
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

fn url(text: &str) -> Result<reqwest::Url, String> {
    let expected = "expected a URL such as http://cache:7480/prefix";
    let whole = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    let url = reqwest::Url::parse(&whole).map_err(|error| format!("{error}; {expected}"))?;
    // The parser forgives a mistyped scheme or a bare path, by taking a piece of it for the host.
    let is_plain =
        !text.starts_with('/') && !text.contains(":///") && !matches!(url.host_str(), Some("http" | "https"));
    let is_usable =
        is_plain && matches!(url.scheme(), "http" | "https") && url.query().is_none() && url.fragment().is_none();
    if is_usable { Ok(url) } else { Err(format!("{expected}, with http or https, and no query")) }
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        // A token that the environment names for other programs must not stop a mount that needs none.
        let variables =
            ["WARMFS_TOKEN_FILE", "PFIO_HTTP_BEARER_TOKEN_PATH"].into_iter().filter(|_| self.remote.is_some());
        let default_token = variables.filter_map(std::env::var_os).find(|path| !path.is_empty()).map(PathBuf::from);
        let default_secret = std::env::var_os("WARMFS_SECRET_FILE").filter(|path| !path.is_empty()).map(PathBuf::from);
        daemon::run(Settings {
            source: self.source,
            mountpoint: self.mountpoint,
            foreground: self.foreground,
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
            kernel_options: self.options,
            memory_size: self.memory_size,
            cache_dir: (self.disk_size != Some(0)).then(|| self.cache_dir.path()).transpose()?,
            limits: Limits { size: self.disk_size, min_free: self.min_free.unwrap_or(MinFree::Default) },
            eviction: self.eviction,
            max_file_size: self.max_file_size,
            remote: self.remote,
            remote_timeout: self.remote_timeout,
            remote_read_only: self.remote_read_only,
            remote_private: self.remote_private,
            token_file: self.token_file.or(default_token),
            secret_file: self.secret_file.or(default_secret),
            trace: self.trace,
            trace_max_size: self.trace_max_size,
            log_file: self.log_file,
        })
    }
}
