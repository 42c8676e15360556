//! `warmfs serve`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use super::cache_dir::CacheDir;
use super::values;
use crate::cache::disk::MinFree;
use crate::cache::policy::Eviction;
use crate::cache::token::TokenFile;
use crate::server::{self, Config, Limits};

/// Run a cache server that mounts share with --remote
///
/// It stores the body of a PUT under the request's path and returns it to GET and HEAD. Prometheus
/// metrics are at /metrics. It runs until SIGINT or SIGTERM.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  warmfs serve --listen 0.0.0.0:7480 --disk-size 2T --token-file /etc/warmfs/token")]
pub struct Args {
    /// The address and port to listen on; port 0 takes a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7480", value_parser = address)]
    listen: SocketAddr,
    #[command(flatten)]
    cache_dir: CacheDir,
    /// The most disk space to use [default: $WARMFS_DISK_SIZE, else no cap]
    #[arg(long, value_name = "SIZE", value_parser = values::positive_size)]
    disk_size: Option<u64>,
    /// Space to leave free on the disk: a size or a percentage [default: 5% of it, at most 10GiB]
    #[arg(long, value_name = "SIZE", value_parser = values::min_free)]
    min_free: Option<MinFree>,
    /// What makes room when the store is full; a PUT that `epoch` turns away is answered 507
    #[arg(long, value_name = "POLICY", default_value = "lru")]
    eviction: Eviction,
    /// The largest body to accept; a larger one is answered 413
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = values::positive_size)]
    max_body_size: u64,
    /// How long a client may stay silent, or leave a response unread
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = values::positive_duration)]
    idle_timeout: Duration,
    /// Answer 401 without the bearer token in this file, which is re-read each second
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Record a Chrome trace of the requests
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The size at which the trace ends
    #[arg(long, value_name = "SIZE", default_value = crate::trace::DEFAULT_MAX_SIZE, value_parser = values::trace_size)]
    trace_max_size: u64,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let default_min_free = if self.cache_dir.chosen().is_some() { MinFree::Default } else { MinFree::HalfOfRoom };
        server::run(Config {
            listen: self.listen,
            cache_dir: self.cache_dir.path()?,
            limits: Limits {
                capacity: self.disk_size.or_else(|| values::parse_variable("WARMFS_DISK_SIZE", values::positive_size)),
                min_free: self.min_free.unwrap_or(default_min_free),
                eviction: self.eviction,
            },
            max_body_size: self.max_body_size,
            idle_timeout: self.idle_timeout,
            token: self.token_file.as_deref().map(TokenFile::open).transpose()?,
            trace: self.trace,
            trace_max_size: self.trace_max_size,
        })?;
        Ok(ExitCode::SUCCESS)
    }
}

fn address(text: &str) -> Result<SocketAddr, String> {
    // IPv4 first, which is what clients given the same name are surest to try.
    let found = text.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| "expected an address of this machine and a port, such as 127.0.0.1:7480 or [::]:7480".into())
}
