//! Starting and stopping the server.

use std::os::unix::net::UnixDatagram;

use rustix::process::Signal;

use super::client::Client;
use crate::support::*;

#[test]
fn signal_ends_the_server_cleanly_with_its_trace_written() {
    for signal in [Signal::INT, Signal::TERM] {
        let sandbox = Sandbox::new();
        let trace = sandbox.path("trace.json");
        let server = Serve::start(&sandbox.cache, &["--trace", trace.to_str().unwrap()]);
        let (mut client, _idle) = (Client::of(&server), Client::of(&server));
        assert_eq!(client.put("/\"key\"", vec![0; 3 * MIB]), 201);
        assert!(client.get("/\"key\"").is_some() && client.get("/other").is_none());
        server.process.signal(signal);
        server.process.finish().expect_code(0);

        let spans = Trace::read(&trace).spans();
        let described =
            |span: &Span| format!("{} {} {} {}", span.name, span.args["path"], span.args["status"], span.args["size"]);
        let mut spans: Vec<_> = spans.iter().map(described).collect();
        spans.sort();
        let expected = [
            r#"serve:get "/\"key\"" 200 3145728"#,
            r#"serve:get "/other" 404 null"#,
            r#"serve:put "/\"key\"" 201 3145728"#,
        ];
        assert_eq!(spans, expected);
    }
}

#[test]
fn stalled_upload_does_not_keep_the_server_from_ending() {
    let sandbox = Sandbox::new();
    let incoming = sandbox.cache.join("server-v1/incoming");
    let server = Serve::start(&sandbox.cache, &["--idle-timeout", "1h"]);
    let mut client = Client::of(&server);
    client.begin("PUT", "/key", &["Content-Length: 9000000"]);
    client.send(vec![1; 2 * MIB]);
    wait_until("the upload begins", || !files_under(&incoming).is_empty());
    server.stop().expect_code(0);
    assert!(files_under(&incoming).is_empty());
}

#[test]
fn systemd_is_told_once_the_server_listens_and_the_cache_goes_to_the_xdg_directory() {
    let sandbox = Sandbox::new();
    let systemd = UnixDatagram::bind(sandbox.path("notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let _server = sandbox
        .warmfs()
        .args(["serve", "--listen", "127.0.0.1:0"])
        .env("NOTIFY_SOCKET", sandbox.path("notify"))
        .start();
    let mut message = [0; 64];
    let length = systemd.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1\n");
    assert!(sandbox.path("xdg-cache/warmfs/server-v1").is_dir());
}

#[test]
fn server_is_on_loopback_unless_told_and_warns_when_open_without_a_token() {
    let sandbox = Sandbox::new();
    let token = sandbox.write("token", "s3cret");
    for (flags, address, warns) in [
        (&[][..], "127.0.0.1:7480", false),
        (&["--listen", "0.0.0.0:7480"], "0.0.0.0:7480", true),
        (&["--listen", "0.0.0.0:7480", "--token-file", token.to_str().unwrap()], "0.0.0.0:7480", false),
    ] {
        // In a network namespace of its own, which has nothing but a loopback device.
        let mut command = program("unshare");
        let server = command.args(["--net", WARMFS, "serve", "--cache-dir"]).arg(&sandbox.cache).args(flags).start();
        wait_until("the server listens", || server.stderr().contains(&format!("listening on http://{address}\n")));
        assert_eq!(server.stderr().contains("warning: anyone who can reach"), warns, "{flags:?}");
        server.signal(Signal::TERM);
        server.finish().expect_code(0);
    }
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let sandbox = Sandbox::new();
    sandbox.write("empty", "");
    let running = Serve::start(&sandbox.cache, &[]);
    let taken = running.address.to_string();
    for (flag, value, code, cause) in [
        ("--listen", "7480", 2, "such as 127.0.0.1:7480"),
        ("--listen", &taken, 1, "Address already in use"),
        ("--cache-dir", "cache", 1, "another `warmfs serve` is using it"),
        ("--cache-dir", "source/empty", 1, "source/empty as --cache-dir"),
        ("--token-file", "missing", 1, "token file missing"),
        ("--token-file", "source/empty", 1, "it is empty"),
        ("--trace", "missing/trace.json", 1, "cannot write the trace"),
        ("--disk-size", "lots", 2, "expected a size"),
        ("--disk-size", "0", 2, "above 0"),
        ("--idle-timeout", "0", 2, "above 0"),
    ] {
        let listen = if flag == "--listen" { &[][..] } else { &["--listen", "127.0.0.1:0"] };
        sandbox.warmfs().args(["serve", flag, value]).args(listen).run().expect_error(code, cause);
    }
}

#[test]
fn clients_beyond_the_descriptor_limit_wait_their_turn() {
    let sandbox = Sandbox::new();
    let mut command = program("prlimit");
    command.args(["--nofile=64", WARMFS, "serve", "--listen", "127.0.0.1:0", "--cache-dir"]).arg(&sandbox.cache);
    let process = command.start();
    let address =
        wait_for("the server listens", || process.stderr().split_once("http://")?.1.strip_suffix('\n')?.parse().ok());
    let server = Serve { address, process };
    let clients: Vec<_> = (0..100).map(|_| Client::of(&server)).collect();
    for mut client in clients {
        assert_eq!(client.put("/key", "body"), 201);
    }
}
