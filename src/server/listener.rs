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

use super::metrics;
use super::socket::{RequestLine, Socket};
use crate::service::{descriptor_limit, raise_descriptor_limit};

const MAX_CONNECTIONS: u32 = 4096;
/// For the process itself, beside a socket and a file for each connection.
const SPARE_DESCRIPTORS: u64 = 32;
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
const LINGER: Duration = Duration::from_secs(5);

pub async fn serve(listener: TcpListener, router: Router, idle_timeout: Duration, stop: impl Future) {
    let limit = connection_limit();
    let slots = Arc::new(Semaphore::new(limit as usize));
    let stopping = CancellationToken::new();
    let accept = async {
        while let Ok(slot) = slots.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let conversation = converse(stream, router.clone(), idle_timeout, stopping.clone());
                    tokio::spawn(async move {
                        conversation.await;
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

async fn converse(mut stream: TcpStream, router: Router, idle_timeout: Duration, stopping: CancellationToken) {
    {
        let mut patient = pin!(TimeoutWriter::new(&mut stream));
        patient.as_mut().set_timeout_pinned(Some(idle_timeout));
        let (line, router) = (RequestLine::default(), TowerToHyperService::new(router));
        let socket = TokioIo::new(Socket::new(patient, line.clone()));
        let service = service_fn(|mut request| {
            let target = line.target(request.uri());
            request.extensions_mut().insert(target);
            let response = router.call(request);
            async { response.await.inspect(|response| metrics::count_response(response.status())) }
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(idle_timeout).half_close(true);
        let mut connection = pin!(http.serve_connection(socket, service));
        match stopping.run_until_cancelled(connection.as_mut()).await {
            Some(Ok(())) => {}
            Some(Err(_)) => return,
            None => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
                return;
            }
        }
    }
    // Closing with unread bytes resets the connection, and a client that is still sending a refused
    // body would never see why.
    let _ = stream.shutdown().await;
    stopping.run_until_cancelled(timeout(LINGER, io::copy(&mut stream, &mut io::sink()))).await;
}
