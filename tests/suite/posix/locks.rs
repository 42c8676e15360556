//! `flock` and `fcntl` locks are taken on the source.

use std::fs;
use std::path::Path;

use rustix::process::Signal;

use super::{LONG_TTL, python};
use crate::support::*;

const KINDS: [&str; 2] = ["flock", "lockf"];

/// Starts a process that waits for a lock and then holds it. `arguments` follow the descriptor in Python's call.
fn request(path: &Path, kind: &str, arguments: &str) -> Process {
    let script = format!(
        "from fcntl import *\nfile = open(sys.argv[1], 'r+')\nprint('asking')\n{kind}(file, {arguments})\nprint('held')\nsignal.pause()"
    );
    python(&script).arg(path).start()
}

fn granted(mut process: Process) -> Process {
    wait_until("the lock is granted", || {
        assert!(process.is_running(), "{}", process.stderr());
        process.stdout().contains("held")
    });
    process
}

fn is_free(path: &Path, kind: &str, arguments: &str) -> bool {
    let script = format!(
        "from fcntl import *\ntry: {kind}(open(sys.argv[1], 'r+'), LOCK_NB | {arguments})\nexcept BlockingIOError: print('taken')"
    );
    python(&script).arg(path).succeed().is_empty()
}

fn wait_until_blocked(process: &Process) {
    let status = format!("/proc/{}/status", process.pid());
    wait_until("it blocks", || {
        process.stdout().contains("asking") && !fs::read_to_string(&status).unwrap().contains("(running)")
    });
    assert!(!process.stdout().contains("held"));
}

#[test]
fn locks_exclude_the_source_this_mount_and_other_mounts() {
    let sandbox = Sandbox::new();
    let outside = sandbox.write("file", "");
    let mounts =
        [sandbox.mount(&[]), sandbox.mount_with(&sandbox.source, &sandbox.directory("other"), &sandbox.cache, &[])];
    let paths = [mounts[0].join("file"), outside, mounts[1].join("file")];
    for kind in KINDS {
        for holder in &paths[..2] {
            let held = granted(request(holder, kind, "LOCK_EX"));
            assert!(paths.iter().all(|path| !is_free(path, kind, "LOCK_SH")), "{kind} on {holder:?}");
            drop(held);
            wait_until("the holder's death frees the lock", || is_free(&paths[1], kind, "LOCK_EX"));
        }
        let _shared = granted(request(&paths[0], kind, "LOCK_SH"));
        assert!(paths.iter().all(|path| is_free(path, kind, "LOCK_SH") && !is_free(path, kind, "LOCK_EX")));
    }
}

#[test]
fn record_locks_keep_their_ranges_and_owners() {
    let sandbox = Sandbox::new();
    let outside = sandbox.write("file", "");
    let mount = sandbox.mount(&[]);
    let script = "import struct
def holder(path, start):
    read, write = os.pipe()
    if os.fork() == 0:
        query = struct.pack('hhqqi', fcntl.F_WRLCK, 0, start, 1, 0)
        os.write(write, fcntl.fcntl(os.open(path, os.O_RDWR), fcntl.F_GETLK, query))
        os._exit(0)
    os.wait()
    kind, _, first, length, _ = struct.unpack('hhqqi', os.read(read, 99))
    return None if kind == fcntl.F_UNLCK else (kind, first, length)
def expect(start, lock):
    assert [holder(path, start) for path in sys.argv[1:]] == [lock, lock], start
reader, writer = os.open(sys.argv[1], os.O_RDONLY), os.open(sys.argv[1], os.O_RDWR)
fcntl.lockf(reader, fcntl.LOCK_SH, 10, 0)
fcntl.lockf(writer, fcntl.LOCK_EX | fcntl.LOCK_NB, 0, 5)
fcntl.lockf(writer, fcntl.LOCK_UN, 10, 20)
expect(0, (fcntl.F_RDLCK, 0, 5))
expect(5, (fcntl.F_WRLCK, 5, 15))
expect(25, None)
expect(1 << 40, (fcntl.F_WRLCK, 30, 0))
os.close(os.open(sys.argv[1], os.O_RDONLY))
expect(5, None)";
    python(script).args([mount.join("file"), outside]).succeed();
}

#[test]
fn open_file_description_lock_ends_with_its_last_descriptor() {
    let sandbox = Sandbox::new();
    let outside = sandbox.write("file", "");
    let mount = sandbox.mount(&[]);
    let script = "import struct
file = os.open(sys.argv[1], os.O_RDWR)
fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack('hhqqi', fcntl.F_WRLCK, 0, 0, 0, 0))
os.close(os.dup(file))
os.close(os.open(sys.argv[1], os.O_RDWR))
print('held')
signal.pause()";
    let holder = granted(python(script).arg(mount.join("file")).start());
    assert!(!is_free(&outside, "lockf", "LOCK_EX"));
    drop(holder);
    wait_until("the lock ends", || is_free(&outside, "lockf", "LOCK_EX"));
}

#[test]
fn blocked_locks_hold_up_nothing_and_are_traced() {
    let sandbox = Sandbox::new();
    let (outside, trace) = (sandbox.write("file", "text"), sandbox.path("trace.json"));
    let mount = sandbox.mount(&["--trace", trace.to_str().unwrap()]);
    let holder = granted(request(&outside, "flock", "LOCK_EX"));
    let script = "import threading
def take(): fcntl.flock(open(sys.argv[1]), fcntl.LOCK_SH)
threads = [threading.Thread(target=take) for _ in range(300)]
for thread in threads: thread.start()
print('asking')
for thread in threads: thread.join()
print('held')";
    let waiters = python(script).arg(mount.join("file")).start();
    wait_until_blocked(&waiters);
    fs::write(mount.join("other"), mount.read("file")).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(200));
    drop(holder);
    waiters.finish().expect_code(0);
    mount.unmount();
    assert!(Trace::read(&trace).named("fs:lock").iter().any(|span| span.dur >= 200_000.0));
}

#[test]
fn more_waiters_than_the_daemon_has_threads_hold_up_neither_the_unlock_nor_another_lock() {
    let sandbox = Sandbox::new();
    for name in ["wanted", "free"] {
        sandbox.write(name, "");
    }
    let mount = sandbox.mount(&[]);
    let script = "import threading
threading.stack_size(1 << 18)
def take(name):
    with open(name) as file: fcntl.flock(file, fcntl.LOCK_SH)
def is_blocked(thread): return open(f'/proc/self/task/{thread.native_id}/syscall').read().split()[0] == sys.argv[2]
os.chdir(sys.argv[1])
held = open('wanted')
fcntl.flock(held, fcntl.LOCK_EX)
threads = [threading.Thread(target=take, args=['wanted']) for _ in range(400)]
for thread in threads: thread.start()
while not all(map(is_blocked, threads)): pass
take('free')
fcntl.flock(held, fcntl.LOCK_UN)
for thread in threads: thread.join()";
    python(script).arg(&mount.path).arg(libc::SYS_flock.to_string()).succeed();
}

#[test]
fn blocked_lock_is_interrupted_by_a_signal_and_leaves_no_lock() {
    let sandbox = Sandbox::new();
    let outside = sandbox.write("file", "");
    let mount = sandbox.mount(&[]);
    for kind in KINDS {
        let holder = granted(request(&outside, kind, "LOCK_EX"));
        for signal in [Signal::INT, Signal::KILL] {
            let waiter = request(&mount.join("file"), kind, "LOCK_EX");
            wait_until_blocked(&waiter);
            waiter.signal(signal);
            assert!(!waiter.finish().stdout.contains("held"));
        }
        let patient = request(&mount.join("file"), kind, "LOCK_EX");
        wait_until_blocked(&patient);
        drop(holder);
        drop(granted(patient));
        wait_until("no lock is left", || is_free(&outside, kind, "LOCK_EX"));
    }
}

#[test]
fn taking_a_lock_shows_what_its_last_holder_wrote() {
    let sandbox = Sandbox::new();
    let paths = KINDS.map(|kind| sandbox.write(kind, "0"));
    settle(&sandbox.source);
    let mounts = ["one", "two"]
        .map(|name| sandbox.mount_with(&sandbox.source, &sandbox.directory(name), &sandbox.cache, &LONG_TTL));
    let count = "file, lock = os.open(sys.argv[1], os.O_RDWR), getattr(fcntl, os.path.basename(sys.argv[1]))
for _ in range(100):
    os.pread(file, 99, 0)
    lock(file, fcntl.LOCK_EX)
    os.pwrite(file, b'%d' % (int(os.pread(file, 99, 0)) + 1), 0)
    lock(file, fcntl.LOCK_UN)
    time.sleep(0.002)";
    for (kind, outside) in KINDS.into_iter().zip(paths) {
        let counters =
            [&mounts[0].join(kind), &mounts[1].join(kind), &outside].map(|path| python(count).arg(path).start());
        counters.into_iter().for_each(|counter| drop(counter.finish().expect_code(0)));
        assert_eq!(fs::read(outside).unwrap(), b"300", "{kind}");
    }
}
