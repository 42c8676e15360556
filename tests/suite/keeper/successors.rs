//! The kernel gives a mount's device number to the next mount at once, while the first daemon may still be ending.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::mount::UnmountFlags;

use super::*;

/// A daemon whose mount has gone. Its keeper and worker are stopped, so they have not noticed.
struct Predecessor {
    mount: Mount,
    worker: Pid,
    socket: SocketAddr,
}

fn stop(process: Pid) {
    kill_process(process, Signal::STOP).unwrap();
    wait_until("it has stopped", || {
        let mut threads = fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten();
        threads.all(|thread| fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") T ")))
    });
}

fn device_number(sandbox: &Sandbox) -> String {
    program("findmnt").args(["-no", "MAJ:MIN"]).arg(&sandbox.mountpoint).succeed().trim().to_owned()
}

/// Mounts an empty directory and calls `meanwhile`. Then mounts `source` on that path, with the same device number.
fn replace_mount<T>(sandbox: &Sandbox, meanwhile: impl Fn() -> T) -> (Predecessor, T) {
    sandbox.write("file", "content");
    // Another test may take the number, or free a lower one.
    wait_for("two mounts in a row get one device number", || {
        let mount = sandbox.mount_source(&sandbox.directory("empty"), &[]);
        let (number, worker) = (device_number(sandbox), mount.find_worker().unwrap());
        let sockets = program("grep").args(["-ao", &format!("warmfs/{number}/.*"), "/proc/net/unix"]).succeed();
        let [name] = sockets.lines().collect::<Vec<_>>()[..] else { return None };
        let result = meanwhile();
        [mount.pid(), worker].into_iter().for_each(stop);
        rustix::mount::unmount(&mount.path, UnmountFlags::DETACH).unwrap();
        sandbox.warmfs().args(["mount", "source", "mount"]).succeed();
        if device_number(sandbox) != number {
            sandbox.warmfs().args(["unmount", "mount"]).succeed();
            return None;
        }
        Some((Predecessor { mount, worker, socket: SocketAddr::from_abstract_name(name).unwrap() }, result))
    })
}

#[track_caller]
fn expect_prefetch_of_one_file(sandbox: &Sandbox) {
    let summary = sandbox.warmfs().args(["prefetch", "mount"]).succeed();
    assert!(summary.starts_with("1 file,"), "{summary}");
}

#[test]
fn commands_reach_the_new_mount_and_the_old_worker_answers_none() {
    let sandbox = Sandbox::new();
    // Which socket comes first is chance.
    for _ in 0..6 {
        let (old, ()) = replace_mount(&sandbox, || ());
        expect_prefetch_of_one_file(&sandbox);
        sandbox.warmfs().args(["unmount", "mount"]).succeed();

        let (mut stream, mut answer) = (UnixStream::connect_addr(&old.socket).unwrap(), String::new());
        stream.write_all(b"\"Stats\"\n").unwrap();
        kill_process(old.worker, Signal::CONT).unwrap();
        wait_until("the old worker closes the socket", || UnixStream::connect_addr(&old.socket).is_err());
        old.mount.signal(Signal::CONT);
        wait_until("the old daemon ends", || !old.mount.is_running());
        let ending = stream.read_to_string(&mut answer).map_err(|error| error.kind());
        assert_eq!((ending, &*answer), (Err(ErrorKind::ConnectionReset), ""));
    }
}

#[test]
fn old_keeper_closes_its_socket_and_leaves_the_new_mount_alone_when_it_is_told_to_end() {
    let sandbox = Sandbox::new();
    let (old, ()) = replace_mount(&sandbox, || ());
    old.mount.signal(Signal::CONT);
    wait_until("the socket is closed", || UnixStream::connect_addr(&old.socket).is_err());
    old.mount.signal(Signal::TERM);
    wait_until("the old keeper ends", || !old.mount.is_running());
    assert!(!old.mount.log().contains("covers"), "{}", old.mount.log());
    expect_prefetch_of_one_file(&sandbox);
    sandbox.warmfs().args(["unmount", "mount"]).succeed();
}

#[test]
fn command_that_meant_the_old_mount_does_not_act_on_the_new_one() {
    let sandbox = Sandbox::new();
    let list = sandbox.path("list");
    program("mkfifo").arg(&list).succeed();
    // It opens its list once it has looked the mount up.
    let (_old, (prefetch, mut writer)) = replace_mount(&sandbox, || {
        let prefetch = sandbox.warmfs().args(["prefetch", "mount", "--files-from=list"]).start();
        let open = || File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&list).ok();
        (prefetch, wait_for("it opens its list", open))
    });
    writer.write_all(b"file\n").unwrap();
    drop(writer);
    prefetch.finish().expect_error(1, "has been unmounted meanwhile");
    sandbox.warmfs().args(["unmount", "mount"]).succeed();
}

#[test]
fn socket_whose_queue_is_full_holds_up_no_command() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "content");
    let _mount = sandbox.mount(&[]);
    let name = SocketAddr::from_abstract_name(format!("warmfs/{}/0", device_number(&sandbox))).unwrap();
    let listener = UnixListener::bind_addr(&name).unwrap();
    rustix::net::listen(&listener, 0).unwrap();
    let _queued = UnixStream::connect_addr(&name).unwrap();
    expect_prefetch_of_one_file(&sandbox);
}
