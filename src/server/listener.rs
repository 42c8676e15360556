//! Accepts a bounded number of connections, times out those that stall, and winds them down at the end.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{self, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_io_timeout::TimeoutWriter;
use tokio_util::sync::CancellationToken;

use super::budget::{Account, Budget};
use super::metrics;
use super::socket::{RequestLine, Socket};
use crate::service::{descriptor_limit, raise_descriptor_limit};

const MAX_CONNECTIONS: u32 = 4096;
/// For the process itself, beside a socket and a file for each connection.
const SPARE_DESCRIPTORS: u64 = 32;
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
const LINGER: Duration = Duration::from_secs(5);
/// Room for the longest target that hyper accepts, and headers.
const MAX_HEAD: usize = 128 << 10;
const UNAUTHORIZED: &[u8] = b"HTTP/1.1 401 Unauthorized\r\nWWW-Authenticate: Bearer\r\nContent-Length: 0\r\n\r\n";

#[derive(Clone, Copy)]
pub struct Rules {
    pub idle_timeout: Duration,
    pub wants_token: bool,
}

pub async fn serve(listener: TcpListener, router: Router, rules: Rules, stop: impl Future) {
    let limit = connection_limit();
    let budget = Budget::new();
    let slots = Arc::new(Semaphore::new(limit as usize));
    let stopping = CancellationToken::new();
    let accept = async {
        while let Ok(slot) = slots.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let connection =
                        serve_connection(stream, router.clone(), rules, Account::new(budget.clone()), stopping.clone());
                    tokio::spawn(async move {
                        connection.await;
                        drop(slot);
                    });
                }
                Err(error) => {
                    log::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            }
            if slots.available_permits() == 0 {
                log::warn!("{limit} connections are open, which is the limit; more must wait");
            }
        }
    };
    tokio::select! {
        () = accept => {}
        _ = stop => {}
    }
    drop(listener);
    stopping.cancel();
    let _ = timeout(SHUTDOWN_GRACE, slots.acquire_many(limit)).await;
}

/// Raises the limit on descriptors as far as allowed, and returns how many connections fit in it.
fn connection_limit() -> u32 {
    raise_descriptor_limit();
    (descriptor_limit().saturating_sub(SPARE_DESCRIPTORS) / 2).clamp(1, MAX_CONNECTIONS.into()) as u32
}

async fn serve_connection(
    mut stream: TcpStream,
    router: Router,
    rules: Rules,
    account: Arc<Account>,
    stopping: CancellationToken,
) {
    let Rules { idle_timeout, wants_token } = rules;
    let line = RequestLine::default();
    {
        let mut writer = pin!(TimeoutWriter::new(&mut stream));
        writer.as_mut().set_timeout_pinned(Some(idle_timeout));
        let router = TowerToHyperService::new(router);
        let socket = TokioIo::new(Socket::new(writer, line.clone(), account.clone()));
        let service = service_fn(|mut request| {
            let target = line.begin_request(request.uri());
            request.extensions_mut().insert(target);
            request.extensions_mut().insert(account.clone());
            let response = router.call(request);
            async {
                let response = response.await;
                line.end_request();
                response.inspect(|response| metrics::count_response(response.status()))
            }
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(idle_timeout).half_close(true).max_buf_size(MAX_HEAD);
        let mut connection = pin!(http.serve_connection(socket, service));
        let ended = tokio::select! {
            biased;
            ended = stopping.run_until_cancelled(connection.as_mut()) => ended,
            () = account.until_evicted() => return log::warn!("closed a stalled connection, to give its memory to others"),
        };
        match ended {
            Some(Ok(())) => {}
            Some(Err(_)) => return,
            None => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
                return;
            }
        }
    }
    // A mount without a token checks the server by connecting and sending nothing.
    if wants_token && line.is_unused() {
        let _ = stream.write_all(UNAUTHORIZED).await;
    }
    // Closing with unread bytes resets the connection, and a client that is still sending a refused
    // body would never see why.
    let _ = stream.shutdown().await;
    stopping.run_until_cancelled(timeout(LINGER, io::copy(&mut stream, &mut io::sink()))).await;
}
