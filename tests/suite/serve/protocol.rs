//! What the server answers.

use std::{fs, thread};

use super::client::{Client, metric};
use crate::support::*;

#[test]
fn body_of_any_size_comes_back_from_get_and_its_length_from_head() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    let mut client = Client::of(&server);
    assert_eq!(client.get("/key"), None);
    for length in [0, 1, 110_000, 1280 * KIB - 1, 1280 * KIB, 1280 * KIB + 1, 2560 * KIB, 9 * MIB, 5] {
        let body = seeded_bytes(length as u64, length);
        assert_eq!(client.put("/key", &body), 201);
        client.begin("HEAD", "/key", &[]);
        let head = client.head();
        assert_eq!((head.status, head.stated_length()), (200, length));
        assert!(client.get("/key") == Some(body), "{length}");
    }
}

#[test]
fn body_of_unstated_length_is_stored_after_100_continue() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    let (mut client, body) = (Client::of(&server), seeded_bytes(1, 3 * MIB));
    client.begin("PUT", "/key", &["Transfer-Encoding: chunked", "Expect: 100-continue"]);
    assert_eq!(client.head().status, 100);
    for part in body.chunks(700_001).chain([&[][..]]) {
        client.send([format!("{:x}\r\n", part.len()).as_bytes(), part, b"\r\n"].concat());
    }
    assert_eq!(client.response().status, 201);
    assert!(client.get("/key") == Some(body));
}

#[test]
fn every_target_is_a_key_of_its_own_and_never_a_file_path() {
    let sandbox = Sandbox::new();
    let outside = sandbox.write("outside", "not the server's");
    let server = Serve::start(&sandbox.cache, &[]);
    let mut client = Client::of(&server);
    let long = format!("/{}", "x".repeat(8000));
    let targets = [
        "/",
        "/a",
        "/A",
        "/%41",
        "/a/",
        "/a/b",
        "/a//b",
        "/a/./b",
        "/a/../a",
        "/a%2Fb",
        "/a?",
        "/a?b",
        "/a#",
        "/a#1",
        "/a#2",
        "/a?b#1",
        "/%00",
        "/%zz",
        "/é",
        "/{a}",
        "/lock",
        "/metrics/",
        "/p/file://data/a.bin",
        "/../source/outside",
        "/../../source/outside",
        outside.to_str().unwrap(),
        &long,
    ];
    for target in targets {
        assert_eq!(client.get(target), None, "{target}");
        assert_eq!(client.put(target, target), 201, "{target}");
    }
    for target in targets {
        assert_eq!(client.get(target), Some(target.into()));
    }
    assert_eq!(fs::read(&outside).unwrap(), b"not the server's");
    assert_eq!(names_in(&sandbox.cache), ["server-v1"]);
}

#[test]
fn pipelined_requests_each_get_their_own_body() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    let mut client = Client::of(&server);
    client.send(
        "PUT /a HTTP/1.1\r\nContent-Length: 1\r\n\r\nAPUT /b HTTP/1.1\r\nContent-Length: 1\r\n\r\nB\
         GET /a HTTP/1.1\r\n\r\nGET /b HTTP/1.1\r\n\r\n",
    );
    assert_eq!([(); 4].map(|()| client.response().body), ["", "", "A", "B"].map(Vec::from));
}

#[test]
fn reader_never_sees_a_mixture_of_two_puts() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    let bodies = [seeded_bytes(1, 3 * MIB), seeded_bytes(2, 2 * MIB)];
    assert_eq!(Client::of(&server).put("/key", &bodies[0]), 201);
    thread::scope(|scope| {
        for body in &bodies {
            let mut writer = Client::of(&server);
            scope.spawn(move || (0..15).for_each(|_| assert_eq!(writer.put("/key", body), 201)));
        }
        let mut reader = Client::of(&server);
        (0..30).for_each(|_| assert!(bodies.contains(&reader.get("/key").unwrap())));
    });
}

#[test]
fn abandoned_put_leaves_the_old_body_and_no_file() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    let incoming = sandbox.cache.join("server-v1/incoming");
    let mut client = Client::of(&server);
    assert_eq!(client.put("/key", "old"), 201);
    for framing in ["Content-Length: 9000000\r\n\r\n", "Transfer-Encoding: chunked\r\n\r\n900000\r\n"] {
        let mut quitter = Client::of(&server);
        quitter.send(format!("PUT /key HTTP/1.1\r\n{framing}"));
        quitter.send(vec![1; 3 * MIB]);
        wait_until("the body streams to disk", || !files_under(&incoming).is_empty());
        assert_eq!(client.get("/key"), Some("old".into()));
        drop(quitter);
        wait_until("the upload is removed", || files_under(&incoming).is_empty());
        assert_eq!(client.get("/key"), Some("old".into()));
    }
}

#[test]
fn other_methods_and_partial_puts_change_nothing() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    assert_eq!(Client::of(&server).put("/key", "whole"), 201);
    for (method, target, headers, status) in [
        ("DELETE", "/key", &[][..], 405),
        ("POST", "/key", &[], 405),
        ("PUT", "/metrics", &[], 405),
        ("PUT", "/key", &["Content-Range: bytes 0-0/5"], 400),
    ] {
        assert_eq!(Client::of(&server).request(method, target, headers, b"x").status, status, "{method} {target}");
    }
    assert_eq!(Client::of(&server).get("/key"), Some("whole".into()));
}

#[test]
fn token_guards_reads_and_writes_can_be_replaced_and_is_never_recorded() {
    let sandbox = Sandbox::new();
    let (token, trace) = (sandbox.write("token", "s3cret\n"), sandbox.path("trace.json"));
    let server =
        Serve::start(&sandbox.cache, &["--token-file", token.to_str().unwrap(), "--trace", trace.to_str().unwrap()]);
    let ask = |method, header: &str, body: &[u8]| Client::of(&server).request(method, "/key", &[header], body);
    assert_eq!(ask("PUT", "Authorization: Bearer s3cret", b"kept").status, 201);
    for wrong in ["Accept: */*", "Authorization: Bearer", "Authorization: Bearer s3cre", "Authorization: Basic s3cret"]
    {
        assert_eq!(ask("GET", wrong, b"").header("www-authenticate"), Some("bearer"));
        // Larger than the socket's buffers: the answer must reach a client that sends everything first.
        assert_eq!(ask("PUT", wrong, &vec![0; 16 * MIB]).status, 401);
    }
    assert_eq!(ask("GET", "authorization: bearer s3cret", b"").body, b"kept");
    assert_eq!(metric(&server, "warmfs_server_responses_total{code=\"401\"}"), 8);

    fs::write(&token, "s3cret2").unwrap();
    wait_until("the new token works", || ask("GET", "Authorization: Bearer s3cret2", b"").status == 200);
    assert_eq!(ask("GET", "Authorization: Bearer s3cret", b"").status, 401);
    let recorded = server.stop().stderr + &fs::read_to_string(trace).unwrap();
    assert!(!recorded.contains("s3cret"));
}

#[test]
fn body_over_the_limit_is_413_whether_announced_or_not() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &["--max-body-size", "2MiB"]);
    assert_eq!(Client::of(&server).put("/fits", vec![0; 2 * MIB]), 201);
    assert_eq!(Client::of(&server).put("/key", vec![0; 2 * MIB + 1]), 413);
    let mut client = Client::of(&server);
    client.begin("PUT", "/key", &["Transfer-Encoding: chunked"]);
    client.send([b"900000\r\n".to_vec(), vec![0; 3 * MIB]].concat());
    let response = client.response();
    assert_eq!((response.status, response.header("connection")), (413, Some("close")));
    assert!(String::from_utf8(response.body).unwrap().contains("2.0 MiB"));
    assert_eq!(Client::of(&server).get("/key"), None);
}

#[test]
fn default_limit_is_4_gib_and_is_applied_before_the_body_is_sent() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    for (length, status) in [(4_u64 << 30, 100), ((4 << 30) + 1, 413)] {
        let mut client = Client::of(&server);
        client.begin("PUT", "/key", &[&format!("Content-Length: {length}"), "Expect: 100-continue"]);
        assert_eq!(client.head().status, status);
    }
}

#[test]
fn client_that_stalls_at_any_point_is_let_go() {
    let sandbox = Sandbox::new();
    let filling = Serve::start(&sandbox.cache, &[]);
    assert_eq!(Client::of(&filling).put("/large", vec![1; 48 * MIB]), 201);
    filling.stop().expect_code(0);
    let server = Serve::start(&sandbox.cache, &["--idle-timeout", "1s"]);
    let [mut silent, mut in_headers, mut in_body, mut afterwards, mut not_reading] = [
        "",
        "GET /key HTTP/1.1\r\nHo",
        "PUT /key HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf",
        "GET /key HTTP/1.1\r\n\r\n",
        "GET /large HTTP/1.1\r\n\r\n",
    ]
    .map(|sent| {
        let mut client = Client::of(&server);
        client.send(sent);
        client
    });
    assert_eq!((in_body.response().status, afterwards.response().status), (408, 404));
    [&mut silent, &mut in_headers, &mut in_body, &mut afterwards].into_iter().for_each(Client::expect_end);
    let ended_gets = "warmfs_operation_duration_seconds_count{operation=\"serve:get\"}";
    wait_until("the unread response is given up", || metric(&server, ended_gets) == 2);
    assert!(not_reading.response().body.len() < 48 * MIB);
}

#[test]
fn metrics_count_what_happened() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    let mut client = Client::of(&server);
    assert_eq!([client.put("/a", "1"), client.put("/a", "12345"), client.put("/b", "")], [201; 3]);
    assert_eq!([client.get("/a"), client.get("/a"), client.get("/c")].map(|body| body.is_some()), [true, true, false]);
    for (name, value) in [("hits", 2), ("misses", 1), ("errors", 0), ("read_bytes", 10), ("written_bytes", 6)] {
        assert_eq!(metric(&server, &format!("warmfs_tier_{name}_total{{tier=\"disk\"}}")), value, "{name}");
    }
    assert_eq!(metric(&server, "warmfs_server_entries"), 2);
    assert_eq!(metric(&server, "warmfs_server_responses_total{code=\"201\"}"), 3);
}
