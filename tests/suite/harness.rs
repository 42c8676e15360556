//! The test support itself: other tests prove nothing if its counts and faults are not real.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;

use crate::support::*;

#[test]
fn slow_source_counts_fails_and_hangs_calls() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 20, 1..=200 * KIB);
    let slow = sandbox.slow_source(SlowOptions::delay_ms(1));
    dataset.read_epoch(slow.path(), 1);
    assert_eq!((slow.count(Call::Open), slow.bytes_read()), (20, dataset.bytes()));

    slow.inject(Call::Read, "d00/f00001", Fault::Errno(libc::EIO));
    assert_eq!(errno(fs::read(slow.path().join("d00/f00001"))), libc::EIO);
    slow.inject(Call::Open, "d00", Fault::Hang);
    thread::scope(|scope| {
        for (name, content) in &dataset.files {
            scope.spawn(|| assert!(fs::read(slow.path().join(&*name)).unwrap() == *content));
        }
        wait_until("every open hangs at once", || slow.hung_calls() == 20);
        slow.heal();
    });
}

#[test]
fn sandbox_leaves_nothing_behind() {
    let sandbox = Sandbox::new();
    let (root, small) = (sandbox.path(""), sandbox.tmpfs("small disk", "size=64k"));
    assert_eq!(errno(fs::write(small.join("file"), [1; MIB])), libc::ENOSPC);
    assert!(is_mounted(&small));
    drop(sandbox);
    assert!(!is_mounted(&small) && !root.exists());
}

#[test]
fn servers_give_back_what_was_put() {
    let sandbox = Sandbox::new();
    let (mut nginx, scripted) = (Nginx::start(&sandbox), ScriptedServer::start(|_| Answer::Store));
    nginx.restart();
    for url in [nginx.url(), scripted.url()] {
        let mut stream = TcpStream::connect(url.trim_start_matches("http://")).unwrap();
        let put = "PUT /a/b HTTP/1.1\r\nHost: x\r\nContent-Length: 5\r\n\r\nhello";
        write!(stream, "{put}GET /a/b HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
        let mut answers = Vec::new();
        while !answers.ends_with(b"hello") {
            let mut byte = [0];
            stream.read_exact(&mut byte).unwrap();
            answers.extend(byte);
        }
    }
    assert_eq!((nginx.count("PUT", 201), scripted.count("PUT")), (1, 1));
}
