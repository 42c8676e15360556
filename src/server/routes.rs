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
use crate::cache::http::lease::{self, LeaseId, Reply, Verb};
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

/// What a GET asks for.
struct Wanted {
    key: Key,
    asked: Instant,
    /// The entry's lease must have been granted at most this long before `asked`.
    max_age: Option<Duration>,
}

struct Found {
    /// The body's first chunk.
    first: Bytes,
    rest: Option<Download>,
    /// Of the lease that it filled, if the request limits that.
    age: Option<Duration>,
}

impl Service {
    pub fn into_router(self) -> Router {
        let entries = routing::get(get).put(put);
        Router::new().route("/metrics", routing::get(get_metrics)).fallback(entries).with_state(Arc::new(self))
    }

    fn authorize(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let Some(token) = &self.token else { return Ok(()) };
        let authorization = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let (scheme, offered) = authorization.and_then(|value| value.split_once(' ')).unwrap_or_default();
        let is_right: bool = offered.trim().as_bytes().ct_eq(token.current().as_bytes()).into();
        if scheme.eq_ignore_ascii_case("bearer") && is_right { Ok(()) } else { Err(Refusal::Unauthorized) }
    }

    /// What an authorized request says about a lease.
    fn admit(&self, headers: &HeaderMap) -> Result<Option<lease::Request>, Refusal> {
        self.authorize(headers)?;
        Ok(lease::Request::read(headers))
    }

    async fn find(&self, key: Key, account: &Arc<Account>) -> Result<Found, Refusal> {
        let share = first_share(account, Direction::Sending, CHUNK_SIZE).await?;
        if let Some(whole) = self.store.get_without_waiting(key) {
            return Ok(Found { first: account.send(whole, share), rest: None, age: None });
        }
        let store = self.store.clone();
        let account = account.clone();
        let found =
            on_disk(move || Ok(store.get(key)?.map(|(download, first)| (download, account.send(first, share)))));
        let (download, first) = found.await?.ok_or(Refusal::Missing)?;
        Ok(Found { first, rest: (!download.is_finished()).then_some(download), age: None })
    }

    /// Takes an entry that is too old for `wanted` as missing.
    async fn find_recent(&self, wanted: &Wanted, account: &Arc<Account>) -> Result<Found, Refusal> {
        let found = self.find(wanted.key, account).await?;
        // Only bodies of one chunk are dated, and a longer one may begin alike.
        if wanted.max_age.is_some() && found.rest.is_some() {
            return Err(Refusal::Missing);
        }
        Ok(Found { age: self.age_of(wanted, &found.first)?, ..found })
    }

    /// The age of the lease that `body` filled, if `wanted` limits it.
    fn age_of(&self, wanted: &Wanted, body: &[u8]) -> Result<Option<Duration>, Refusal> {
        let Some(max_age) = wanted.max_age else { return Ok(None) };
        let granted = self.leases.granted_for(wanted.key, body).ok_or(Refusal::Missing)?;
        let age = wanted.asked.saturating_duration_since(granted);
        if age <= max_age { Ok(Some(age)) } else { Err(Refusal::Missing) }
    }

    /// On a miss, grants the lease `id`, or waits up to `hold` for whoever is fetching the entry.
    async fn find_or_lease(
        &self,
        wanted: &Wanted,
        account: &Arc<Account>,
        id: LeaseId,
        hold: Duration,
    ) -> Result<Found, Refusal> {
        let deadline = wanted.asked + hold;
        let mut was_held = false;
        loop {
            let mark = self.leases.mark(wanted.key);
            match self.find_recent(wanted, account).await {
                Err(Refusal::Missing) => {}
                found => return found,
            }
            let decision = self.leases.ask(wanted.key, mark, id, wanted.max_age.is_some(), Instant::now());
            let (mut body, granted, expires) = match decision {
                Decision::Granted => return Err(Refusal::Leased(Reply::Granted)),
                Decision::Refused => return Err(Refusal::Missing),
                Decision::LookAgain => continue,
                Decision::Wait { body, granted, expires } => (body, granted, expires),
            };
            if !hold.is_zero() && !was_held {
                was_held = true;
                metrics::HELD.count();
            }
            let is_usable = |body: &Option<Bytes>| body.as_ref().is_some_and(|body| self.age_of(wanted, body).is_ok());
            if Instant::now() < deadline {
                let _ = timeout_at(expires.min(deadline).into(), body.wait_for(is_usable)).await;
            }
            let arrived = body.borrow().clone();
            if let Some(whole) = arrived
                && let Ok(age) = self.age_of(wanted, &whole)
            {
                let share = first_share(account, Direction::Sending, whole.len()).await?;
                return Ok(Found { first: account.send(whole, share), rest: None, age });
            }
            if Instant::now() >= deadline {
                return Err(Refusal::Leased(Reply::Pending { age: granted.elapsed() }));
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
        let filled = self.admit(headers)?.map(|request| request.id);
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
        let arrival = self.leases.arrive(key);
        let share = Arc::new(share);
        if chunk.len() as u64 == body.received() {
            arrival.share(filled, || keeping(Bytes::copy_from_slice(&chunk), share.clone()));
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
    let (request, _) = request.into_parts();
    let key = Key::of(&target.0);
    let asked = Instant::now();
    let lease = match service.admit(&request.headers) {
        Ok(Some(lease::Request { verb: Verb::Renew, id })) => {
            service.leases.renew(key, id, asked);
            return StatusCode::NO_CONTENT.into_response();
        }
        Ok(Some(lease::Request { verb: Verb::Release, id })) => {
            service.leases.release(key, id);
            return StatusCode::NO_CONTENT.into_response();
        }
        Ok(lease) => lease,
        Err(refusal) => return refusal.answer(start(Op::ServeGet, &target)),
    };
    let mut task = start(Op::ServeGet, &target);
    let found = match lease {
        Some(lease::Request { verb: Verb::Ask { hold, max_age }, id }) => {
            service.find_or_lease(&Wanted { key, asked, max_age }, &account, id, hold).await
        }
        Some(lease::Request { verb: Verb::Check { max_age }, .. }) => {
            service.find_recent(&Wanted { key, asked, max_age: Some(max_age) }, &account).await
        }
        _ => service.find(key, &account).await,
    };
    let Found { first, rest, age } = match found {
        Ok(found) => found,
        Err(refusal) => return refusal.answer(task),
    };
    let length = rest.as_ref().map_or(first.len() as u64, Download::length);
    let sent = if request.method == Method::HEAD { 0 } else { length };
    Tier::Disk.count_hit(sent as usize);
    describe_success(&mut task, StatusCode::OK, sent);
    let mut headers = HeaderMap::from_iter([
        (header::CONTENT_LENGTH, HeaderValue::from(length)),
        (header::CONTENT_TYPE, HeaderValue::from_static("application/octet-stream")),
        (header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
    ]);
    if let Some(age) = age {
        lease::write_age(age, &mut headers);
    }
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
            describe_success(&mut task, StatusCode::CREATED, body.received());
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

fn describe_success(task: &mut Task, status: StatusCode, size: u64) {
    task.describe(|args| {
        args.status = Some(status.as_u16());
        args.size = Some(size);
    });
}

async fn on_disk<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
