//! The kernel gives a mount's device number to the next mount at once, while the first daemon may still be ending.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use rustix::mount::UnmountFlags;
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

/// A daemon whose mount has gone, and whose worker is stopped, so that it has not noticed.
struct Predecessor {
    mount: Mount,
    worker: Pid,
    socket: SocketAddr,
}

fn has_stopped(process: Pid) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten();
    threads.all(|thread| fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") T ")))
}

/// Leaves a new mount of `source` on the same path, with the same device number.
fn replace_mount(sandbox: &Sandbox) -> Predecessor {
    let path = &sandbox.mountpoint;
    let device = || program("findmnt").args(["-no", "MAJ:MIN"]).arg(path).succeed().trim().to_owned();
    // Another test may take the number, or free a lower one.
    wait_for("two mounts in a row get one device number", || {
        let mount = sandbox.mount_source(&sandbox.directory("empty"), &[]);
        let (number, worker) = (device(), mount.find_worker().unwrap());
        let sockets = program("grep").args(["-ao", &format!("warmfs/{number}/.*"), "/proc/net/unix"]).succeed();
        let [name] = sockets.lines().collect::<Vec<_>>()[..] else { return None };
        kill_process(worker, Signal::STOP).unwrap();
        wait_until("the worker has stopped", || has_stopped(worker));
        rustix::mount::unmount(path, UnmountFlags::DETACH).unwrap();
        sandbox.warmfs().arg("mount").args([&sandbox.source, path]).succeed();
        if device() != number {
            warmfs().arg("unmount").arg(path).succeed();
            return None;
        }
        Some(Predecessor { mount, worker, socket: SocketAddr::from_abstract_name(name).unwrap() })
    })
}

#[test]
fn commands_reach_the_new_mount_and_the_old_daemon_answers_none() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "content");
    // Which socket is listed first is chance.
    for _ in 0..6 {
        let old = replace_mount(&sandbox);
        let prefetched = warmfs().arg("prefetch").arg(&sandbox.mountpoint).succeed();
        assert!(prefetched.starts_with("1 file,"), "{prefetched}");
        warmfs().arg("unmount").arg(&sandbox.mountpoint).succeed();

        let (mut stream, mut answer) = (UnixStream::connect_addr(&old.socket).unwrap(), String::new());
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(b"\"Stats\"\n").unwrap();
        kill_process(old.worker, Signal::CONT).unwrap();
        let ending = stream.read_to_string(&mut answer).map_err(|error| error.kind());
        assert_eq!((ending, &*answer), (Err(ErrorKind::ConnectionReset), ""));
        wait_until("the old daemon ends", || !old.mount.is_running());
    }
}

#[test]
fn old_keeper_that_is_told_to_end_leaves_the_new_mount_alone() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "content");
    let old = replace_mount(&sandbox);
    old.mount.signal(Signal::TERM);
    wait_until("the old keeper ends", || !old.mount.is_running());
    assert_eq!(fs::read_to_string(old.mount.join("file")).unwrap(), "content");
    assert!(!old.mount.log().contains("covers"), "{}", old.mount.log());
    warmfs().arg("unmount").arg(&sandbox.mountpoint).succeed();
}
