//! What each request is answered. A body of one chunk costs at most one visit to a disk thread;
//! longer ones stream.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::{Extension, Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Router, routing};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use subtle::ConstantTimeEq;

use super::entry::{CHECKSUM_SIZE, CHUNK_SIZE, Key};
use super::metrics;
use super::socket::Target;
use super::store::{Download, Store, Upload};
use crate::cache::token::TokenFile;
use crate::stats::{Op, Tier};
use crate::text;
use crate::trace::Task;

pub struct Service {
    pub store: Arc<Store>,
    pub token: Option<TokenFile>,
    pub max_body_size: u64,
    pub idle_timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("nothing is stored under this key")]
    Missing,
    #[error("send the server's token as `Authorization: Bearer TOKEN`")]
    Unauthorized,
    #[error("a body may be at most {}; raise the server's --max-body-size or --disk-size", text::size(*.0))]
    TooLarge(u64),
    #[error("a PUT must hold the whole body")]
    Partial,
    #[error("the body stopped arriving")]
    Stalled,
    #[error("the server's disk: {}", .0.kind())]
    Disk(#[from] io::Error),
}

impl Refusal {
    fn status(&self) -> StatusCode {
        match self {
            Self::Missing => StatusCode::NOT_FOUND,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Partial => StatusCode::BAD_REQUEST,
            Self::Stalled => StatusCode::REQUEST_TIMEOUT,
            Self::Disk(error) => match error.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => StatusCode::INSUFFICIENT_STORAGE,
                _ => StatusCode::INTERNAL_SERVER_ERROR,
            },
        }
    }

    /// Accounts for the refusal, and ends its task.
    fn answer(self, mut task: Task) -> Response {
        let status = self.status();
        task.describe(|args| args.status = Some(status.as_u16()));
        let mut response = (status, format!("{self}\n")).into_response();
        match self {
            Self::Missing => Tier::Disk.count_miss(),
            Self::Unauthorized => {
                log::warn!("refused a request without the right token");
                response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            Self::Disk(error) if status == StatusCode::INSUFFICIENT_STORAGE => log::warn!("refused a PUT: {error}"),
            Self::Disk(error) => {
                log::warn!("cannot use the cache directory: {error}");
                Tier::Disk.count_error();
            }
            Self::TooLarge(_) | Self::Partial | Self::Stalled => {}
        }
        response
    }
}

impl Service {
    pub fn into_router(self) -> Router {
        let entries = routing::get(get).put(put);
        Router::new().route("/metrics", routing::get(get_metrics)).fallback(entries).with_state(Arc::new(self))
    }

    fn authorize(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let Some(token) = &self.token else { return Ok(()) };
        let offered = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let (_, offered) = offered.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).unwrap_or_default();
        if offered.trim().as_bytes().ct_eq(token.current().as_bytes()).into() {
            Ok(())
        } else {
            Err(Refusal::Unauthorized)
        }
    }

    /// The first chunk of a body, and the rest if there is more.
    async fn find(&self, key: Key, headers: &HeaderMap) -> Result<(Bytes, Option<Download>), Refusal> {
        self.authorize(headers)?;
        if let Some(whole) = self.store.get_without_waiting(key) {
            return Ok((whole, None));
        }
        let store = self.store.clone();
        let (download, first) = on_disk(move || store.get(key)).await?.ok_or(Refusal::Missing)?;
        Ok((first, (!download.is_finished()).then_some(download)))
    }

    async fn receive(&self, key: Key, headers: &HeaderMap, body: &mut Chunks) -> Result<(), Refusal> {
        self.authorize(headers)?;
        if headers.contains_key(header::CONTENT_RANGE) {
            return Err(Refusal::Partial);
        }
        let mut upload = Upload::new(self.store.clone(), key);
        loop {
            let chunk = body.next(self).await?;
            if body.ended {
                return Ok(on_disk(move || upload.commit(chunk)).await?);
            }
            upload = on_disk(move || upload.append(chunk).map(|()| upload)).await?;
        }
    }
}

async fn get_metrics(State(service): State<Arc<Service>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], metrics::prometheus(service.store.entries()))
}

/// Also HEAD, whose body the router drops.
async fn get(State(service): State<Arc<Service>>, Extension(target): Extension<Target>, request: Request) -> Response {
    let (request, _) = request.into_parts();
    let mut task = start(Op::ServeGet, &target);
    let (first, rest) = match service.find(Key::of(&target.0), &request.headers).await {
        Ok(found) => found,
        Err(refusal) => return refusal.answer(task),
    };
    let length = rest.as_ref().map_or(first.len() as u64, Download::length);
    let sent = if request.method == Method::HEAD { 0 } else { length };
    Tier::Disk.count_hit(sent as usize);
    task.describe(|args| (args.status, args.size) = (Some(StatusCode::OK.as_u16()), Some(sent)));
    let headers = [
        (header::CONTENT_LENGTH, HeaderValue::from(length)),
        (header::CONTENT_TYPE, HeaderValue::from_static("application/octet-stream")),
        (header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
    ];
    let Some(download) = rest else { return (headers, first).into_response() };
    // Damage further on breaks the connection, so the client sees a body short of its stated length.
    let rest = stream::try_unfold((download, task), |(mut download, task)| async {
        if download.is_finished() {
            return Ok(None);
        }
        on_disk(move || Ok(Some((download.next_chunk()?, (download, task))))).await
    });
    (headers, Body::from_stream(stream::iter([Ok(first)]).chain(rest))).into_response()
}

async fn put(State(service): State<Arc<Service>>, Extension(target): Extension<Target>, request: Request) -> Response {
    let mut task = start(Op::ServePut, &target);
    let (request, body) = request.into_parts();
    let mut body = Chunks::new(body);
    match service.receive(Key::of(&target.0), &request.headers, &mut body).await {
        Ok(()) => {
            Tier::Disk.count_written(body.received as usize);
            task.describe(|args| (args.status, args.size) = (Some(StatusCode::CREATED.as_u16()), Some(body.received)));
            // For a replacement too: pfio takes nothing else for success.
            StatusCode::CREATED.into_response()
        }
        Err(refusal) => {
            Tier::Disk.count_dropped();
            let mut response = refusal.answer(task);
            if !body.ended {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            response
        }
    }
}

/// A request's body, cut into the chunks that are stored.
struct Chunks {
    frames: BodyDataStream,
    /// 0 if the client did not say.
    announced: u64,
    received: u64,
    pending: Bytes,
    ended: bool,
}

impl Chunks {
    fn new(body: Body) -> Self {
        let announced = body.size_hint().lower();
        Self { frames: body.into_data_stream(), announced, received: 0, pending: Bytes::new(), ended: false }
    }

    /// A full chunk with more to follow, or else the last, after which `ended` is set.
    async fn next(&mut self, service: &Service) -> Result<Vec<u8>, Refusal> {
        let mut chunk = Vec::with_capacity(self.announced.min(CHUNK_SIZE as u64) as usize + CHECKSUM_SIZE);
        loop {
            if self.announced.max(self.received) > service.max_body_size {
                return Err(Refusal::TooLarge(service.max_body_size));
            }
            chunk.extend_from_slice(&self.pending.split_to(self.pending.len().min(CHUNK_SIZE - chunk.len())));
            if !self.pending.is_empty() {
                return Ok(chunk);
            }
            let frame = tokio::time::timeout(service.idle_timeout, self.frames.next()).await;
            let Some(frame) = frame.map_err(|_| Refusal::Stalled)? else {
                self.ended = true;
                return Ok(chunk);
            };
            self.pending = frame.map_err(|_| Refusal::Partial)?;
            self.received += self.pending.len() as u64;
        }
    }
}

fn start(op: Op, target: &Target) -> Task {
    let mut task = Task::start(op);
    task.describe(|args| args.path = Some(Path::new(OsStr::from_bytes(&target.0)).into()));
    task
}

async fn on_disk<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
