//! Faults around the remote: a token file that hangs, a server short of memory or room, and one that is of no use.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::*;

/// A filesystem that can be made to hang, which holds `token` and `secret`.
fn side_files(sandbox: &Sandbox) -> (SlowSource, [String; 2]) {
    let backing = sandbox.directory("side-backing");
    fs::write(backing.join("token"), "token\n").unwrap();
    fs::write(backing.join("secret"), "s".repeat(32)).unwrap();
    let side = SlowSource::mount(&backing, &sandbox.directory("side"), SlowOptions::default()).unwrap();
    let paths = ["token", "secret"].map(|name| side.path().join(name).to_str().unwrap().to_owned());
    (side, paths)
}

fn dataset(sandbox: &Sandbox, count: usize, size: usize) -> Dataset {
    let data = Dataset::create(&sandbox.source, 1, count, size..=size);
    settle(&sandbox.source);
    data
}

fn status_of(server: &Serve, request: &[u8]) -> u16 {
    let (mut stream, mut line) = (server.connect(), [0; 12]);
    stream.write_all(request).unwrap();
    stream.read_exact(&mut line).unwrap();
    str::from_utf8(&line[9..]).unwrap().parse().unwrap()
}

fn peak_memory(server: &Serve) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", server.process.pid().as_raw_nonzero())).unwrap();
    status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<usize>().unwrap() * KIB
}

/// Opens `count` connections and sends as much of `request` on each as the server and the kernel take.
fn flood(server: &Serve, count: usize, request: &[u8]) -> Vec<TcpStream> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
    let mut clients: Vec<_> = (0..count).map(|_| (server.connect(), 0)).collect();
    clients.iter().for_each(|(stream, _)| stream.set_nonblocking(true).unwrap());
    wait_until("the server has read each request or hung up", || {
        for (stream, sent) in clients.iter_mut().filter(|(_, sent)| *sent < request.len()) {
            *sent += match stream.write(&request[*sent..]) {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => 0,
                written => written.unwrap_or(request.len()),
            };
        }
        clients.iter().all(|(_, sent)| *sent >= request.len())
    });
    clients.into_iter().map(|(stream, _)| stream).collect()
}

#[test]
fn no_read_waits_for_the_token_or_secret_file_of_the_mount_or_the_server() {
    let sandbox = Sandbox::new();
    let data = dataset(&sandbox, 20, KIB);
    let (side, [token, secret]) = side_files(&sandbox);
    let server = Serve::start(&sandbox.path("server"), &["--token-file", &token]);
    let flags = ["--remote", &server.url(), "--remote-timeout=1h", "--token-file", &token, "--secret-file", &secret];
    let mount = sandbox.mount(&flags);
    side.inject(Call::Open, "", Fault::Hang);
    wait_until("both are stuck on the token file", || side.hung_calls() == 2);
    for (name, _) in &data.files {
        program("cmp").arg(mount.join(name)).arg(sandbox.source.join(name)).succeed();
    }
    wait_until("the blocks are stored", || mount.stats().tier("http", "bytes_written") == data.bytes());
    assert_eq!(side.hung_calls(), 2);
    side.heal();
}

#[test]
fn a_thousand_stalled_puts_take_bounded_memory_and_others_are_still_served() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    let put = [format!("PUT /key HTTP/1.1\r\nContent-Length: {MIB}\r\n\r\n").into_bytes(), vec![7; MIB]].concat();
    let _stalled = flood(&server, 1000, &put[..put.len() - 1]);
    wait_until("a whole PUT is stored", || status_of(&server, &put) == 201);
    assert_eq!(status_of(&server, b"GET /key HTTP/1.1\r\n\r\n"), 200);
    assert!(peak_memory(&server) < 256 * MIB, "{} MiB", peak_memory(&server) / MIB);
}

#[test]
fn unread_responses_take_bounded_memory_and_others_are_still_served() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    // More than a socket's buffers hold.
    let put = [format!("PUT /key HTTP/1.1\r\nContent-Length: {}\r\n\r\n", 16 * MIB).into_bytes(), vec![7; 16 * MIB]];
    assert_eq!(status_of(&server, &put.concat()), 201);
    let _stalled = flood(&server, 300, b"GET /key HTTP/1.1\r\n\r\n");
    wait_until("the server sheds them", || server.process.stderr().contains("closed a stalled connection"));
    wait_until("a GET is answered", || status_of(&server, b"GET /other HTTP/1.1\r\n\r\n") == 404);
    assert!(peak_memory(&server) < 256 * MIB, "{} MiB", peak_memory(&server) / MIB);
}

#[test]
fn endless_request_heads_take_bounded_memory_and_a_long_one_is_still_served() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    let long = format!("GET /{} HTTP/1.1\r\n\r\n", "x".repeat(60_000));
    assert_eq!(status_of(&server, long.as_bytes()), 404);
    let before = peak_memory(&server);
    let _stalled = flood(&server, 1000, &vec![b'X'; 120 * KIB]);
    assert_eq!(status_of(&server, b"GET /key HTTP/1.1\r\n\r\n"), 404);
    assert!(peak_memory(&server) - before < 64 * MIB, "{} MiB", peak_memory(&server) / MIB);
}

#[test]
fn new_dataset_moves_into_a_full_server_although_it_answers_507() {
    let sandbox = Sandbox::new();
    let mut old = dataset(&sandbox, 80, 40 * KIB);
    let new = Dataset { files: old.files.split_off(60) };
    let server = Serve::start(&sandbox.path("server"), &["--disk-size=2MiB", "--eviction=epoch"]);
    let hits_of_fresh_mount = |data: &Dataset| {
        let mount = sandbox.mount(&["--disk-size=0", "--remote", &server.url(), "--remote-timeout=30s"]);
        data.read_epoch(&mount.path, 0);
        let stats = mount.stats();
        assert_eq!(stats.tier("http", "errors"), 0);
        (stats.tier("http", "hits"), mount.unmount())
    };
    assert!(hits_of_fresh_mount(&old).1.contains("507"));
    assert_eq!([(); 3].map(|()| hits_of_fresh_mount(&new).0), [0, 0, 20]);
}

#[test]
fn stats_give_the_last_error_and_the_bypass_and_a_refused_get_suggests_only_the_token() {
    let sandbox = Sandbox::new();
    let data = dataset(&sandbox, 10, KIB);
    let server =
        ScriptedServer::start(|request| if request.method == "GET" { Answer::Status(401) } else { Answer::Store });
    let mount = sandbox.mount(&["--disk-size=0", "--memory-size=0", "--remote", &server.url()]);
    data.read_epoch(&mount.path, 0);
    let tier = || warmfs().args(["stats", "--json"]).arg(&mount.path).run().json()["tiers"]["http"].clone();
    assert!(tier()["bypassed"] == true && tier()["last_error"].to_string().contains("401"), "{}", tier());
    assert!(mount.log().contains("--token-file") && !mount.log().contains("--remote-read-only"), "{}", mount.log());
    server.set_script(|_| Answer::Store);
    wait_until("the bypass ends", || {
        data.drop_pages(&mount.path);
        data.read_epoch(&mount.path, 0);
        tier()["bypassed"] == false
    });
}

#[test]
fn password_in_the_url_is_sent_and_never_shown() {
    let sandbox = Sandbox::new();
    let data = dataset(&sandbox, 1, KIB);
    let server = ScriptedServer::start(|_| Answer::Raw(b"not HTTP\r\n\r\n".to_vec()));
    let url = server.url().replace("127.0.0.1", "user:s3cret%21@localhost");
    let mount = sandbox.mount(&["--remote", &url, "--trace=trace"]);
    data.read_epoch(&mount.path, 0);
    let shown =
        [format!("{:?}", mount.stats()), mount.unmount(), fs::read_to_string(sandbox.path("trace")).unwrap()].concat();
    assert!(shown.contains("GET from the remote failed") && !shown.contains("s3cret"), "{shown}");
    assert!(server.requests().iter().all(|request| request.headers["authorization"] == "Basic dXNlcjpzM2NyZXQh"));
}
