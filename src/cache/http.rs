//! The HTTP tier: `GET` and `PUT` of one entry per block, on a small private runtime.

use std::error::Error;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
pub use reqwest::Url;
use reqwest::{Client, Method, Response, StatusCode};
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;

use super::block::{Unchecked, entry_size};
use super::breaker::{Breaker, Verdict};
use super::store::{Item, Leasing, Lookup, PutError, PutErrorKind, Store};
use super::token::TokenFile;
use super::{Address, Block};
use crate::stats::{Op, Tier};
use crate::trace::Task;

const MAX_GETS_AT_ONCE: usize = 128;
/// The most that we read of an error page, to keep its connection.
const MAX_IGNORED_BODY: usize = 16 << 10;

pub struct HttpOptions {
    pub url: Url,
    pub timeout: Duration,
    pub token: Option<TokenFile>,
    pub read_only: bool,
    /// Whether files that others may not read can be PUT without a token.
    pub private: bool,
}

pub struct Http {
    this: Weak<Self>,
    options: HttpOptions,
    client: Client,
    runtime: Runtime,
    get_slots: Semaphore,
    reads: Breaker,
    /// Apart from `reads`, since a server that refuses PUTs may answer GETs well.
    writes: Breaker,
    suspect: parking_lot::Mutex<Suspect>,
}

/// The entry whose GET last ran out of time.
#[derive(Default)]
struct Suspect {
    address: Option<Address>,
    probes: u32,
}

impl Suspect {
    /// A server may well answer misses while it stalls on hits, so most probes ask for the entry that
    /// stalled. Not all, or one entry that always does would keep the tier off for good.
    fn next_probe(&mut self, wanted: Address) -> Address {
        self.probes = (self.probes + 1) % 4;
        self.address.filter(|_| self.probes != 0).unwrap_or(wanted)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{}", describe(.0))]
    Request(reqwest::Error),
    #[error("the server answered {}{}", .0, advice(*.0))]
    Status(StatusCode),
    #[error("the server's answer is longer than the entry")]
    TooLong,
    #[error("the server is being bypassed after repeated failures")]
    Bypassed,
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        // The URL may hold a password.
        Self::Request(error.without_url())
    }
}

impl Failure {
    fn is_timeout(&self) -> bool {
        matches!(self, Self::Request(error) if error.is_timeout())
    }

    pub fn kind(&self) -> PutErrorKind {
        match self {
            Self::Bypassed => PutErrorKind::Bypassed,
            _ if self.is_timeout() => PutErrorKind::TimedOut,
            Self::Status(status) if !matches!(status.as_u16(), 408 | 429 | 500 | 502..=504) => PutErrorKind::Refused,
            _ => PutErrorKind::Transient,
        }
    }
}

impl Store for Http {
    fn tier(&self) -> Tier {
        Tier::Http
    }

    fn get(&self, item: &Item, _: Leasing) -> Lookup {
        let block = self.this.upgrade().and_then(|this| Http::get(&this, &item.address, &item.path));
        block.map_or(Lookup::Miss(None), Lookup::Hit)
    }

    fn put(&self, item: &Item, block: &Block) -> Result<(), PutError> {
        if !self.accepts(item.is_public) {
            return Err(PutError { kind: PutErrorKind::Refused, message: "this mount may not send it".into() });
        }
        Http::put(self, &item.address, block, &item.path)
            .map_err(|failure| PutError { kind: failure.kind(), message: failure.to_string() })
    }

    fn would_keep(&self, item: &Item) -> bool {
        self.accepts(item.is_public) && !self.writes.is_paused()
    }
}

fn describe(error: &reqwest::Error) -> String {
    if error.is_timeout() {
        return "no answer within --remote-timeout".into();
    }
    let causes = std::iter::successors(Some(error as &dyn Error), |error| (*error).source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    if error.is_connect() { format!("cannot connect to the server that --remote names: {cause}") } else { cause }
}

fn advice(status: StatusCode) -> &'static str {
    match status.as_u16() {
        401 | 403 => "; check --token-file, or use --remote-read-only",
        405 => "; enable PUT on it, or use --remote-read-only",
        409 => "; let it create directories (nginx: create_full_put_path on)",
        301..=308 => "; redirects are not followed, so give --remote the final URL",
        413 => "; let it take bodies of 2 MiB",
        507 => "; it is full",
        _ => "",
    }
}

impl Http {
    pub fn new(options: HttpOptions) -> anyhow::Result<Arc<Self>> {
        // An error means that it is installed already.
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds in a fraction of the time")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut client = Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .timeout(options.timeout)
            .pool_idle_timeout(Duration::from_secs(20))
            .pool_max_idle_per_host(MAX_GETS_AT_ONCE)
            .user_agent(concat!("warmfs/", env!("CARGO_PKG_VERSION")));
        if options.url.scheme() == "http" {
            // Loading the system's certificates is slow, and fails where there are none.
            client = client.tls_certs_only([]);
        }
        let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(4));
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let client = client.build().context("cannot set up the HTTP client")?;
        let runtime = runtime.worker_threads(threads).thread_name("http").enable_all().build()?;
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            client,
            runtime,
            options,
            get_slots: Semaphore::new(MAX_GETS_AT_ONCE),
            reads: Breaker::default(),
            writes: Breaker::default(),
            suspect: parking_lot::Mutex::default(),
        }))
    }

    /// Whether an entry may be PUT. `is_public` says that the mode bits let others read its content.
    pub fn accepts(&self, is_public: bool) -> bool {
        let trusted = is_public || self.options.private || self.options.token.is_some();
        if !trusted && !self.options.read_only {
            static ONCE: std::sync::Once = std::sync::Once::new();
            ONCE.call_once(|| {
                log::warn!("files that others may not read are not sent to the remote; --token-file or --remote-private allows it");
            });
        }
        trusted && !self.options.read_only
    }

    pub fn is_read_only(&self) -> bool {
        self.options.read_only
    }

    /// Ends any bypass, for a user's command that deserves the server's answer of now.
    pub fn try_again(&self) {
        self.reads.reset();
        self.writes.reset();
    }

    /// Calls `done` with the block, on a thread of the runtime, which it must not block.
    pub fn get_then(
        self: &Arc<Self>,
        address: Address,
        path: Arc<Path>,
        done: impl FnOnce(Option<Block>) + Send + 'static,
    ) {
        let http = self.clone();
        self.runtime.spawn(async move { done(http.get_unless_bypassed(&address, &path).await) });
    }

    /// Blocks until the server has answered.
    pub fn get(self: &Arc<Self>, address: &Address, path: &Arc<Path>) -> Option<Block> {
        self.runtime.block_on(self.get_unless_bypassed(address, path))
    }

    /// Blocks until the server has answered.
    pub fn put(&self, address: &Address, block: &Block, path: &Arc<Path>) -> Result<(), Failure> {
        if self.writes.verdict() == Verdict::Bypass {
            Tier::Http.count_dropped();
            return Err(Failure::Bypassed);
        }
        let result = self.runtime.block_on(self.send_put(address, block, path));
        match &result {
            Ok(()) => {
                self.writes.succeeded();
                Tier::Http.count_written(block.data().len());
            }
            Err(failure) => {
                self.writes.failed();
                Tier::Http.count_error();
                log::warn!("a PUT to the remote failed: {failure}");
            }
        }
        result
    }

    async fn get_unless_bypassed(self: &Arc<Self>, address: &Address, path: &Arc<Path>) -> Option<Block> {
        let _slot = match self.get_slots.try_acquire() {
            Ok(slot) => slot,
            Err(_) => {
                let _waiting = Task::on(Op::FetchQueue, path);
                self.get_slots.acquire().await.ok()?
            }
        };
        match self.reads.verdict() {
            Verdict::Use => return self.get_and_count(address, path).await,
            Verdict::Bypass => {}
            // In the background, so that no reader pays for it.
            Verdict::Probe => {
                let (http, path) = (self.clone(), path.clone());
                let address = self.suspect.lock().next_probe(*address);
                self.runtime.spawn(async move { http.get_and_count(&address, &path).await });
            }
        }
        None
    }

    async fn get_and_count(&self, address: &Address, path: &Arc<Path>) -> Option<Block> {
        let answer = self.send_get(address, path).await;
        if matches!(answer, Ok(_) | Err(Failure::TooLong)) && self.reads.succeeded() {
            log::info!("the remote answers again");
            self.writes.reset();
        }
        let block = match answer {
            Ok(None) => {
                Tier::Http.count_miss();
                return None;
            }
            Ok(Some(buffer)) => Unchecked { buffer, start: 0 }.decode(address, 1),
            Err(Failure::TooLong) => None,
            Err(failure) => {
                self.suspect.lock().address = failure.is_timeout().then_some(*address);
                self.reads.failed();
                Tier::Http.count_error();
                log::warn!("a GET from the remote failed: {failure}; using the source meanwhile");
                return None;
            }
        };
        match &block {
            Some(block) => Tier::Http.count_hit(block.data().len()),
            None => {
                Tier::Http.count_error();
                log::warn!("the remote holds a damaged entry for {}; fetching it again", path.display());
            }
        }
        block
    }

    async fn send_get(&self, address: &Address, path: &Arc<Path>) -> Result<Option<Vec<u8>>, Failure> {
        let mut task = Task::on(Op::HttpGet, path);
        task.stage(Op::HttpGetRequest);
        let response = self.send(Method::GET, address, None).await?;
        let status = response.status();
        task.describe(|args| args.status = Some(status.as_u16()));
        if status != StatusCode::OK {
            ignore_body(response).await?;
            return if status == StatusCode::NOT_FOUND { Ok(None) } else { Err(Failure::Status(status)) };
        }
        task.stage(Op::HttpGetBody);
        let body = read_body(response, entry_size(address.length(), 1)).await?;
        task.describe(|args| args.size = Some(body.len().saturating_sub(entry_size(0, 1)) as u64));
        Ok(Some(body))
    }

    async fn send_put(&self, address: &Address, block: &Block, path: &Arc<Path>) -> Result<(), Failure> {
        let mut task = Task::on(Op::HttpPut, path);
        let mut body = Vec::with_capacity(entry_size(block.data().len(), 1));
        block.encode(1, &mut body);
        task.stage(Op::HttpPutRequest);
        let response = self.send(Method::PUT, address, Some(body.into())).await?;
        let status = response.status();
        task.describe(|args| (args.status, args.size) = (Some(status.as_u16()), Some(block.data().len() as u64)));
        ignore_body(response).await?;
        if status.is_success() { Ok(()) } else { Err(Failure::Status(status)) }
    }

    async fn send(&self, method: Method, address: &Address, body: Option<Bytes>) -> reqwest::Result<Response> {
        let name = format!("{}{:08x}", address.key, address.index);
        let url = format!("{}/v1/{}/{name}", self.options.url.as_str().trim_end_matches('/'), &name[..2]);
        let request = |timeout: Duration| {
            let mut request = self.client.request(method.clone(), &url).timeout(timeout);
            if let Some(token) = &self.options.token {
                request = request.bearer_auth(token.current());
            }
            body.iter().fold(request, |request, body| request.body(body.clone())).send()
        };
        let began = std::time::Instant::now();
        match request(self.options.timeout).await {
            // A server may close a pooled connection just as we use it.
            Err(error) if !error.is_timeout() && !error.is_connect() => {
                request(self.options.timeout.saturating_sub(began.elapsed())).await
            }
            answer => answer,
        }
    }
}

/// The status has said it all, unless the body stalls: that would cost every request its whole deadline.
async fn ignore_body(response: Response) -> Result<(), Failure> {
    read_body(response, MAX_IGNORED_BODY).await.err().filter(Failure::is_timeout).map_or(Ok(()), Err)
}

/// Never holds more than `limit` bytes, whatever the server says or sends.
async fn read_body(mut response: Response, limit: usize) -> Result<Vec<u8>, Failure> {
    let announced = response.content_length().unwrap_or(limit as u64);
    if announced > limit as u64 {
        return Err(Failure::TooLong);
    }
    let mut body = Vec::with_capacity(announced as usize);
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > limit {
            return Err(Failure::TooLong);
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}
