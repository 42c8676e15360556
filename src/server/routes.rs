//! What each request is answered. A body of one chunk costs at most one visit to a disk thread;
//! longer ones stream.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{Extension, Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Router, routing};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use subtle::ConstantTimeEq;
use tokio::time::{timeout, timeout_at};

use super::budget::{Account, Direction, Share, keeping};
use super::chunks::Chunks;
use super::entry::{CHUNK_SIZE, Key};
use super::leases::{Decision, Leases};
use super::metrics;
use super::refusal::Refusal;
use super::socket::Target;
use super::store::{Download, Store, Upload};
use crate::cache::http::lease::{self, Holder, Reply, Verb};
use crate::cache::token::TokenFile;
use crate::stats::{Op, Tier};
use crate::trace::Task;

/// How long a new request waits for memory. Its client is about to give up by then.
const MAX_QUEUE_TIME: Duration = Duration::from_millis(1900);

pub struct Service {
    pub store: Arc<Store>,
    pub leases: Arc<Leases>,
    pub token: Option<TokenFile>,
    pub max_body_size: u64,
    pub idle_timeout: Duration,
}

/// The first chunk of a body, and the rest if there is more.
type Found = (Bytes, Option<Download>);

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

    /// What an authorized request says about a lease.
    fn admit(&self, headers: &HeaderMap) -> Result<Option<lease::Request>, Refusal> {
        self.authorize(headers)?;
        let request = headers.get(lease::HEADER).and_then(|value| lease::Request::parse(value.as_bytes()));
        Ok(request.inspect(|request| self.leases.seen(request.holder, Instant::now())))
    }

    async fn find(&self, key: Key, account: &Arc<Account>) -> Result<Found, Refusal> {
        let share = first_share(account, Direction::Sending, CHUNK_SIZE).await?;
        if let Some(whole) = self.store.get_without_waiting(key) {
            return Ok((account.send(whole, share), None));
        }
        let (store, account) = (self.store.clone(), account.clone());
        let found =
            on_disk(move || Ok(store.get(key)?.map(|(download, first)| (download, account.send(first, share)))));
        let (download, first) = found.await?.ok_or(Refusal::Missing)?;
        Ok((first, (!download.is_finished()).then_some(download)))
    }

    /// On a miss, makes `asker` the one to fetch the entry, or waits up to `hold` for whoever is.
    async fn find_or_lease(
        &self,
        key: Key,
        account: &Arc<Account>,
        asker: Holder,
        hold: Duration,
    ) -> Result<Found, Refusal> {
        let (deadline, mut was_held) = (Instant::now() + hold, false);
        loop {
            let mark = self.leases.mark(key);
            match self.find(key, account).await {
                Err(Refusal::Missing) => {}
                found => return found,
            }
            match self.leases.ask(key, mark, asker, Instant::now()) {
                Decision::Granted => return Err(Refusal::Leased(Reply::Granted)),
                Decision::Refused => return Err(Refusal::Missing),
                Decision::LookAgain => {}
                Decision::Wait { mut body, until } => {
                    if !std::mem::replace(&mut was_held, true) {
                        metrics::HELD.count();
                    }
                    let _ = timeout_at(until.min(deadline).into(), body.wait_for(Option::is_some)).await;
                    let arrived = body.borrow().clone();
                    if let Some(whole) = arrived {
                        let share = first_share(account, Direction::Sending, whole.len()).await?;
                        return Ok((account.send(whole, share), None));
                    }
                }
            }
            if Instant::now() >= deadline {
                return Err(Refusal::Leased(Reply::Pending));
            }
        }
    }

    async fn receive(
        &self,
        key: Key,
        headers: &HeaderMap,
        body: &mut Chunks,
        account: &Arc<Account>,
    ) -> Result<(), Refusal> {
        let filler = self.admit(headers)?.map(|request| request.holder);
        if headers.contains_key(header::CONTENT_RANGE) {
            return Err(Refusal::Partial);
        }
        body.check_size()?;
        let mut upload = Upload::new(self.store.clone(), key);
        let mut share = first_share(account, Direction::Receiving, body.chunk_size()).await?;
        let mut chunk = body.next(account).await?;
        while !body.has_ended() {
            upload = on_disk(move || upload.append(chunk).map(|()| (upload, share))).await?.0;
            share = account.take(Direction::Receiving, body.chunk_size()).await;
            chunk = body.next(account).await?;
        }
        let (arrival, share) = (self.leases.arrive(key, filler, body.received(), Instant::now()), Arc::new(share));
        if chunk.len() as u64 == body.received() {
            arrival.share(|| keeping(Bytes::copy_from_slice(&chunk), share.clone()));
        }
        Ok(on_disk(move || upload.commit(chunk).map(|()| drop(share))).await?)
    }
}

async fn first_share(account: &Account, direction: Direction, bytes: usize) -> Result<Share, Refusal> {
    timeout(MAX_QUEUE_TIME, account.take(direction, bytes)).await.map_err(|_| Refusal::Busy)
}

async fn get_metrics(State(service): State<Arc<Service>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], metrics::prometheus(service.store.entries()))
}

/// Also HEAD, whose body the router drops.
async fn get(
    State(service): State<Arc<Service>>,
    Extension(target): Extension<Target>,
    Extension(account): Extension<Arc<Account>>,
    request: Request,
) -> Response {
    let ((request, _), key) = (request.into_parts(), Key::of(&target.0));
    let lease = match service.admit(&request.headers) {
        Ok(Some(lease::Request { verb: Verb::Renew, .. })) => return StatusCode::NO_CONTENT.into_response(),
        Ok(Some(lease::Request { verb: Verb::Release, holder })) => {
            service.leases.release(key, holder);
            return StatusCode::NO_CONTENT.into_response();
        }
        Ok(lease) => lease,
        Err(refusal) => return refusal.answer(start(Op::ServeGet, &target)),
    };
    let mut task = start(Op::ServeGet, &target);
    let found = match lease {
        Some(lease::Request { verb: Verb::Ask { hold }, holder }) => {
            service.find_or_lease(key, &account, holder, hold).await
        }
        _ => service.find(key, &account).await,
    };
    let (first, rest) = match found {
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
    let rest = stream::try_unfold((download, task, account), |(mut download, task, account)| async {
        if download.is_finished() {
            return Ok(None);
        }
        let share = account.take(Direction::Sending, CHUNK_SIZE).await;
        on_disk(move || Ok(Some((account.send(download.next_chunk()?, share), (download, task, account))))).await
    });
    (headers, Body::from_stream(stream::iter([Ok(first)]).chain(rest))).into_response()
}

async fn put(
    State(service): State<Arc<Service>>,
    Extension(target): Extension<Target>,
    Extension(account): Extension<Arc<Account>>,
    request: Request,
) -> Response {
    let mut task = start(Op::ServePut, &target);
    let (request, body) = request.into_parts();
    let mut body = Chunks::new(body, service.max_body_size, service.idle_timeout);
    match service.receive(Key::of(&target.0), &request.headers, &mut body, &account).await {
        Ok(()) => {
            Tier::Disk.count_written(body.received() as usize);
            task.describe(|args| {
                (args.status, args.size) = (Some(StatusCode::CREATED.as_u16()), Some(body.received()))
            });
            // For a replacement too: pfio takes nothing else for success.
            StatusCode::CREATED.into_response()
        }
        Err(refusal) => {
            Tier::Disk.count_dropped();
            let mut response = refusal.answer(task);
            if !body.has_ended() {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            response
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
