//! Leases, as they look on the wire.

use std::fs;
use std::time::{Duration, Instant};

use super::client::{Client, Response, metric};
use crate::support::*;

fn ask(server: &Serve, holder: u32, hold_ms: u32) -> Client {
    let mut client = Client::of(server);
    client.begin("GET", "/key", &[&format!("Warmfs-Lease: ask {holder:x} {hold_ms}")]);
    client
}

fn outcome(response: &Response) -> (u16, Option<&str>) {
    (response.status, response.header("warmfs-lease"))
}

#[track_caller]
fn take_lease(server: &Serve, holder: u32) {
    assert_eq!(outcome(&ask(server, holder, 1500).response()), (404, Some("granted")));
}

fn wait_until_held(server: &Serve, count: u64) {
    wait_until("the GETs are held", || metric(server, "warmfs_server_held_total") == count);
}

#[test]
fn held_gets_need_no_thread_and_get_the_body_whether_or_not_it_is_stored() {
    let _turn = take_precedence();
    for (flags, status) in [(&[][..], 201), (&["--min-free=100%"], 507)] {
        let sandbox = Sandbox::new();
        let server = Serve::start(&sandbox.cache, flags);
        let (mut waiters, mut holder): (Vec<_>, _) =
            ((0..100).map(|_| Client::of(&server)).collect(), Client::of(&server));
        take_lease(&server, 1000);
        for (id, waiter) in waiters.iter_mut().enumerate() {
            waiter.begin("GET", "/key", &[&format!("Warmfs-Lease: ask {id:x} 1500")]);
        }
        wait_until_held(&server, 100);
        assert_eq!(holder.put("/key", "body"), status);
        assert!(waiters.iter_mut().all(|waiter| waiter.response().body == b"body"));
        let threads = fs::read_dir(format!("/proc/{}/task", server.process.pid().as_raw_nonzero())).unwrap().count();
        assert!(threads < 70 + std::thread::available_parallelism().unwrap().get());
        assert_eq!(holder.get("/key").is_some(), status == 201);
    }
}

#[test]
fn hold_is_as_short_as_asked_and_other_clients_are_never_held() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    take_lease(&server, 1);
    for header in ["Accept: */*", "Warmfs-Lease: ask", "Warmfs-Lease: ask x 1", "Warmfs-Lease: later 2"] {
        assert_eq!(outcome(&Client::of(&server).request("GET", "/key", &[header], b"")), (404, None));
    }
    assert_eq!(metric(&server, "warmfs_server_held_total"), 0);
    take_lease(&server, 1);
    assert_eq!(outcome(&ask(&server, 2, 10).response()), (404, Some("pending")));
}

#[test]
fn lease_passes_on_when_given_back_or_when_its_holder_is_silent() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    take_lease(&server, 1);
    let mut second = ask(&server, 2, 1500);
    wait_until_held(&server, 1);
    let (mut first, released) = (Client::of(&server), Instant::now());
    first.begin("HEAD", "/key", &["Warmfs-Lease: release 1"]);
    assert_eq!(first.head().status, 204);
    assert_eq!(outcome(&second.response()), (404, Some("granted")));
    assert_eq!(metric(&server, "warmfs_server_lease_takeovers_total"), 0);
    take_lease(&server, 3);
    assert!(released.elapsed() >= Duration::from_secs(1));
    assert_eq!(metric(&server, "warmfs_server_lease_takeovers_total"), 1);
}

#[test]
fn request_without_the_token_takes_no_lease() {
    let sandbox = Sandbox::new();
    let token = sandbox.write("token", "s3cret");
    let server = Serve::start(&sandbox.cache, &["--token-file", token.to_str().unwrap()]);
    assert_eq!(outcome(&ask(&server, 1, 0).response()), (401, None));
    let headers = ["Authorization: Bearer s3cret", "Warmfs-Lease: ask 2 0"];
    assert_eq!(outcome(&Client::of(&server).request("GET", "/key", &headers, b"")), (404, Some("granted")));
}

#[test]
fn entry_is_recent_only_if_it_filled_a_lease_that_is_young_enough() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    let send = |method: &str, lease: &str, body: &[u8]| {
        Client::of(&server).request(method, "/key", &[&format!("Warmfs-Lease: {lease}")], body)
    };
    assert_eq!(Client::of(&server).put("/key", "undated"), 201);
    assert_eq!(outcome(&send("GET", "check 1 600000", b"")), (404, None));
    let began = Instant::now();
    assert_eq!(outcome(&send("GET", "ask 1 0 600000", b"")), (404, Some("granted")));
    assert_eq!(send("PUT", "fill 1", b"dated").status, 201);

    let hit = send("GET", "ask 2 0 600000", b"");
    let age: u128 = hit.header("warmfs-lease-age").unwrap().parse().unwrap();
    assert!(hit.body == b"dated" && (1..=began.elapsed().as_millis() + 1).contains(&age));
    assert_eq!(send("GET", "check 2 600000", b"").body, b"dated");

    assert_eq!(outcome(&send("GET", "ask 2 0 0", b"")), (404, Some("granted")));
    assert_eq!(send("PUT", "fill 1", b"late").status, 201);
    assert_eq!(outcome(&send("GET", "check 3 600000", b"")), (404, None));
}
