//! What is hard to arrange through a mount. tests/suite has the rest.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use axum::http::{HeaderMap, StatusCode};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use super::lease::{Reply, Verb};
use super::*;
use crate::cache::Block;
use crate::cache::store::Admission;
use crate::cache::store::{Item, Lookup};
use crate::cache::{Address, Key};

const HOUR: Duration = Duration::from_secs(3600);

fn item(key: u8) -> Item {
    let address = Address::record(Key([key; 16]));
    Item { address, source: None, path: Path::new("file").into(), is_public: true, admission: Admission::ALWAYS }
}

fn entry_of(item: &Item) -> Vec<u8> {
    Codec::Plain.encode(&item.address, &Block::from_source(&item.address, b"data".to_vec())).unwrap()
}

async fn client_of(router: axum::Router) -> Arc<Http> {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let service = TowerToHyperService::new(router.clone());
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    });
    Http::new(HttpOptions { url, timeout: HOUR, token: None, seal: None, read_only: false, private: false }).unwrap()
}

#[tokio::test]
async fn gets_that_wait_for_a_lease_hold_up_no_hit() {
    static HELD: AtomicUsize = AtomicUsize::new(0);
    let answer = |request: HeaderMap| async move {
        let mut headers = HeaderMap::new();
        let Some(lease::Request { verb: Verb::Ask { hold, .. }, .. }) = lease::Request::read(&request) else {
            return (StatusCode::OK, headers, entry_of(&item(0)));
        };
        if !hold.is_zero() {
            HELD.fetch_add(1, SeqCst);
            sleep(HOUR).await;
        }
        Reply::Pending { age: Duration::ZERO }.write(&mut headers);
        (StatusCode::NOT_FOUND, headers, Vec::new())
    };
    let http = client_of(axum::Router::new().fallback(answer)).await;
    for _ in 0..MAX_GETS + MAX_WAITS {
        let http = http.clone();
        tokio::spawn(
            async move { http.fetch_with(&item(1), Wanted { patience: Some(HOUR), begun_after: None }).await },
        );
    }
    let hit = async {
        while HELD.load(SeqCst) < MAX_WAITS {
            sleep(Duration::from_millis(10)).await;
        }
        http.fetch(&item(0), false).await.block()
    };
    assert!(timeout(Duration::from_secs(60), hit).await.unwrap().is_some());
}

#[tokio::test]
async fn server_without_leases_never_vouches_for_the_age_of_an_entry() {
    let http = client_of(axum::Router::new().fallback(async || entry_of(&item(0)))).await;
    assert!(http.fetch(&item(0), true).await.block().is_some() && http.knows_leases());
    let wanted = Wanted { patience: Some(HOUR), begun_after: Some(Instant::now()) };
    assert!(matches!(http.fetch_with(&item(0), wanted).await, Lookup::Miss(None)));
    assert!(!http.knows_leases());
}
