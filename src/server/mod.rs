//! The built-in cache server: GET, HEAD and PUT of opaque bodies under opaque keys, kept on disk.
//!
//! `listener` accepts connections and `socket` watches each; `routes` speaks HTTP; `store` keeps the
//! files, in the format of `entry`. `budget` bounds the
//! memory of all bodies in flight, and `leases` lets one mount fetch what many miss.

mod budget;
mod chunks;
pub mod entry;
mod leases;
mod listener;
mod metrics;
mod refusal;
mod routes;
mod socket;
mod store;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::net::TcpSocket;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

pub use store::Limits;

use crate::cache::disk::space::{MAINTENANCE_INTERVAL, Urgency};
use crate::cache::token::TokenFile;
use crate::{service, signals, trace};
use leases::Leases;
use store::Store;

const BACKLOG: u32 = 4096;
const DISK_THREADS: usize = 64;
/// A small store without an index is counted before the first request; a large one does not hold up the start.
const SCAN_WAIT: Duration = Duration::from_millis(500);
const FLUSH_WAIT: Duration = Duration::from_secs(5);
const LEASE_SWEEP_INTERVAL: Duration = Duration::from_secs(5);

pub struct Config {
    pub listen: SocketAddr,
    pub cache_dir: PathBuf,
    pub limits: Limits,
    pub max_body_size: u64,
    pub idle_timeout: Duration,
    pub token: Option<TokenFile>,
    pub trace: Option<PathBuf>,
    pub trace_max_size: u64,
}

/// Serves until SIGINT or SIGTERM.
pub fn run(config: Config) -> anyhow::Result<()> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.thread_name("serve").max_blocking_threads(DISK_THREADS).enable_all().build()?;
    let result = runtime.block_on(serve(config));
    runtime.shutdown_timeout(Duration::from_secs(1));
    trace::stop();
    result
}

async fn serve(config: Config) -> anyhow::Result<()> {
    let Config { listen, cache_dir, limits, max_body_size, idle_timeout, token, .. } = config;
    let stop = Arc::new(Notify::new());
    let signalled = stop.clone();
    signals::on_signal(&[libc::SIGINT, libc::SIGTERM], move |_| signalled.notify_one())?;
    let listener = bind(listen).with_context(|| format!("cannot listen on {listen} (choose another with --listen)"))?;
    let address = listener.local_addr()?;
    let store = Store::open(&cache_dir, limits);
    let store = Arc::new(store.with_context(|| format!("cannot use {} as --cache-dir", cache_dir.display()))?);
    if let Some(path) = &config.trace {
        let settings =
            serde_json::json!({"listen": address, "disk_size": limits.capacity, "eviction": limits.eviction});
        trace::start(path, config.trace_max_size, settings)
            .with_context(|| format!("cannot write the trace {}", path.display()))?;
    }

    tokio::spawn(maintain(store.clone()));
    let counting = store.clone();
    spawn_blocking(move || counting.space.wait_until_counted(SCAN_WAIT)).await?;
    let leases = Arc::new(Leases::new());
    tokio::spawn(forget_old_leases(leases.clone()));

    if token.is_none() && !address.ip().to_canonical().is_loopback() {
        log::warn!("anyone who can reach {address} can read and replace the cached data; give --token-file");
    }
    let max_body_size = max_body_size.min(limits.capacity.unwrap_or(u64::MAX));
    let rules = listener::Rules { idle_timeout, wants_token: token.is_some() };
    let router = routes::Service { store: store.clone(), leases, token, max_body_size, idle_timeout }.into_router();
    log::info!("listening on http://{address}");
    service::notify_systemd(&[sd_notify::NotifyState::Ready]);
    listener::serve(listener, router, rules, stop.notified()).await;
    // Without it the next start scans the store.
    if let Ok(Ok(Err(error))) = tokio::time::timeout(FLUSH_WAIT, spawn_blocking(move || store.space.flush())).await {
        log::warn!("cannot bring the index up to date: {error}");
    }
    Ok(())
}

fn bind(address: SocketAddr) -> std::io::Result<tokio::net::TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Accepted connections inherit it.
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

async fn maintain(store: Arc<Store>) {
    loop {
        let store = store.clone();
        match spawn_blocking(move || store.space.maintain()).await {
            Ok(Ok(Urgency::MoreToDo)) => continue,
            Ok(Err(error)) => log::warn!("cannot look after the cache directory: {error}"),
            _ => {}
        }
        tokio::time::sleep(MAINTENANCE_INTERVAL).await;
    }
}

async fn forget_old_leases(leases: Arc<Leases>) {
    loop {
        tokio::time::sleep(LEASE_SWEEP_INTERVAL).await;
        leases.forget_old(Instant::now());
    }
}
