//! The HTTP tier with a server that does not behave.

use std::time::Duration;

use super::*;

const FILES: usize = 60;

fn remote_only(url: &str) -> [&str; 5] {
    ["--memory-size=0", "--disk-size=0", "--remote-timeout=1s", "--remote", url]
}

fn is_bypassed_and_used_again(fault: impl Fn(&HttpRequest) -> Answer + Send + Sync + 'static) {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[KIB; FILES]);
    let server = ScriptedServer::start(fault);
    let mount = sandbox.mount(&remote_only(&server.url()));
    assert_eq!(epoch(&mount, &data, 0), data.bytes());
    assert!((3..12).contains(&server.count("GET")), "{} GETs", server.count("GET"));
    assert!(mount.stats().tier("http", "errors") >= 3);
    server.set_script(|_| Answer::Store);
    wait_until_cached(&mount, &data);
    assert_short(&mount.unmount());
}

#[test]
fn silent_server_costs_a_few_timeouts() {
    is_bypassed_and_used_again(|_| Answer::Silent);
}

#[test]
fn dripping_server_costs_a_few_timeouts() {
    is_bypassed_and_used_again(|_| Answer::Drip(Duration::from_millis(300)));
}

#[test]
fn unavailable_server_is_asked_a_few_times() {
    is_bypassed_and_used_again(|_| Answer::Status(503));
}

#[test]
fn error_pages_that_stall_cost_a_few_timeouts() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[KIB; FILES]);
    let page = format!("limit_rate 1k; return 404 '{}';", "x".repeat(3500));
    let nginx = Nginx::with_config(&sandbox, &format!("server {{ listen @ADDRESS@; location / {{ {page} }} }}"));
    let mount = sandbox.mount(&remote_only(&nginx.url()));
    data.read_epoch(&mount.path, 0);
    assert!((3..12).contains(&mount.stats().count("cache.http:get")));
}

#[test]
fn server_that_refuses_connections_is_used_once_it_is_up() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[KIB; FILES]);
    let mut nginx = Nginx::start(&sandbox);
    let mount = sandbox.mount(&remote_only(&nginx.url()));
    wait_until_cached(&mount, &data);
    nginx.stop();
    assert!(epoch(&mount, &data, 0) > data.bytes() / 2);
    assert!(mount.stats().tier("http", "errors") < FILES as u64 / 2);
    assert!(mount.log().contains("--remote"), "{}", mount.log());
    nginx.restart();
    wait_until_cached(&mount, &data);
    assert_short(&mount.unmount());
}

#[test]
fn entries_that_fail_for_good_do_not_keep_the_rest_from_use() {
    let sandbox = Sandbox::new();
    let mut bad = files_of(&sandbox, &[KIB; 8]);
    let good = Dataset { files: bad.files.split_off(3) };
    let server = ScriptedServer::start(|_| Answer::Store);
    let url = server.url();
    mounted_epoch(&sandbox, &good, &["--disk-size=0", "--remote-timeout=30s", "--remote", &url]);
    for fault in [Answer::Status(500), Answer::Silent] {
        let stored = server.stored();
        server
            .set_script(move |request| if stored.contains_key(&request.path) { Answer::Store } else { fault.clone() });
        let mount = sandbox.mount(&remote_only(&url));
        epoch(&mount, &bad, 0);
        wait_until_cached(&mount, &good);
    }
}

#[test]
fn bad_answers_are_never_served_and_their_entries_are_put_again() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[5000, 5000, 2 * MIB]);
    let server = ScriptedServer::start(|_| Answer::Store);
    let flags = ["--disk-size=0", "--remote-plain", "--remote", &server.url()];
    mounted_epoch(&sandbox, &data, &flags);
    let stored = server.stored();
    /// From the entry that was asked for, and another of the same length.
    type Fault = fn(&[u8], &[u8]) -> Answer;
    let faults: [Fault; 10] = [
        |own, _| Answer::Body(200, own[..own.len() / 2].to_vec()),
        |own, _| Answer::Body(200, [own, b"\n"].concat()),
        |own, _| Answer::Body(200, [&[!own[0]], &own[1..]].concat()),
        |_, other| Answer::Body(200, other.to_vec()),
        |_, _| Answer::Body(200, b"<html>Please log in</html>".to_vec()),
        |_, _| Answer::Status(200),
        |_, _| Answer::Endless,
        |_, _| Answer::Raw(b"HTTP/1.1 200 OK\r\nContent-Length: 5024\r\n\r\ncut".to_vec()),
        |_, _| Answer::Raw(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000000000\r\n\r\n".to_vec()),
        |_, _| Answer::Raw(b"not HTTP at all\r\n\r\n".to_vec()),
    ];
    for (index, fault) in faults.into_iter().enumerate() {
        let (entries, puts) = (stored.clone(), server.count("PUT"));
        server.set_script(move |request| {
            let own = &entries[&request.path];
            let other = entries.values().find(|other| other.len() == own.len() && *other != own).unwrap();
            if request.method == "GET" { fault(own, other) } else { Answer::Store }
        });
        let mount = sandbox.mount(&flags);
        assert_eq!(epoch(&mount, &data, 0), data.bytes(), "fault {index}");
        assert!(mount.stats().tier("http", "errors") >= 3, "fault {index}");
        assert_short(&mount.unmount());
        assert_eq!(server.count("PUT") - puts, stored.len(), "fault {index}");
        assert!(server.stored() == stored);
    }
}

#[test]
fn refused_puts_get_one_line_and_gets_go_on() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[KIB; 20]);
    let server = ScriptedServer::start(|_| Answer::Store);
    let flags = ["--disk-size=0", "--remote", &server.url()];
    let half = Dataset { files: data.files[..10].to_vec() };
    mounted_epoch(&sandbox, &half, &flags);
    for (status, advice) in
        [(401, "--token-file"), (403, "--token-file"), (409, "directories"), (413, "2 MiB"), (507, "full")]
    {
        server.set_script(move |request| if request.method == "PUT" { Answer::Status(status) } else { Answer::Store });
        let mount = sandbox.mount(&flags);
        assert_eq!(epoch(&mount, &data, 0), data.bytes() - half.bytes());
        let log = mount.unmount();
        let warnings: Vec<_> = log.lines().filter(|line| line.contains("warning")).collect();
        assert!(matches!(warnings[..], [line] if line.contains(&status.to_string()) && line.contains(advice)), "{log}");
    }
}

#[test]
fn token_is_trimmed_follows_its_file_and_is_never_shown() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[KIB; 5]);
    let demanding = |token: &'static str| {
        move |request: &HttpRequest| match request.headers.get("authorization") {
            Some(given) if *given == format!("Bearer {token}") => Answer::Store,
            given => Answer::Body(401, format!("{given:?} is wrong").into_bytes()),
        }
    };
    let (server, token) = (ScriptedServer::start(demanding("s3cret-one")), sandbox.path("token"));
    fs::write(&token, "s3cret-one\n").unwrap();
    let mount = sandbox.mount(&[&remote_only(&server.url())[..], &["--token-file=token", "--trace=trace"]].concat());
    wait_until_cached(&mount, &data);
    server.set_script(demanding("s3cret-two"));
    assert!(epoch(&mount, &data, 0) > 0);
    fs::write(sandbox.path("next"), "s3cret-two\r\n").unwrap();
    fs::rename(sandbox.path("next"), &token).unwrap();
    wait_until_cached(&mount, &data);
    let shown =
        [format!("{:?}", mount.stats()), mount.unmount(), fs::read_to_string(sandbox.path("trace")).unwrap()].concat();
    assert!(shown.contains("401") && shown.contains("cache.http:get") && !shown.contains("s3cret"));
}

#[test]
fn stalled_server_holds_up_no_disk_hit() {
    let sandbox = Sandbox::new();
    let mut warm = files_of(&sandbox, &[KIB; 40]);
    let cold = warm.files.split_off(8);
    mounted_epoch(&sandbox, &warm, &[]);
    let server = ScriptedServer::start(|_| Answer::Silent);
    let mount = sandbox.mount(&["--remote", &server.url(), "--remote-timeout=1h"]);
    let readers: Vec<_> = cold.iter().map(|(name, _)| program("cksum").arg(mount.join(name)).start()).collect();
    wait_until("every cold reader waits for the server", || server.count("GET") >= readers.len());
    assert_eq!(epoch(&mount, &warm, 0), 0);
    drop(mount);
}
