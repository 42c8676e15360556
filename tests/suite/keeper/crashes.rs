//! What is left after the worker dies at a chosen moment.

use std::fs;

use rustix::process::Signal;

use super::*;

#[test]
fn what_a_job_holds_is_as_it_was_and_the_log_says_why() {
    let sandbox = Sandbox::new();
    (0..3000).for_each(|index| _ = sandbox.write(format!("a/b/{index:060}"), ""));
    sandbox.write("a/data", seeded_bytes(1, 3 * MIB));
    fs::copy("/bin/bash", sandbox.source.join("bash")).unwrap();
    let holder = r#"
source = os.path.abspath('source/a')
expected, names = open(source + '/data', 'rb').read(), sorted(os.listdir(source + '/b'))
os.chdir('mount/a/b')
file, stream = open('../data', 'rb', 0), os.scandir()
mapping, seen = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), [next(stream).name]
inodes = lambda: [os.stat(name).st_ino for name in ('.', '../data', seen[0], file.fileno())]
before = inodes()
meet(sys.argv[1])
assert mapping[:] == expected and file.read() == expected and inodes() == before
assert sorted(seen + [entry.name for entry in stream]) == names"#;
    for flag in ["--ttl=1h", "--immutable"] {
        let mount = sandbox.mount(&[flag]);
        let text = format!("/usr/bin/python3 \"$@\" {flag}; printf '%(%Y)T' 0");
        let mut command = program(mount.join("bash"));
        command.args(["-ec", &text, "bash"]).args(script(&sandbox, holder).get_args());
        let mut job = command.env("TZ", "UTC").current_dir(sandbox.path("")).start();
        meet(&sandbox, &mut job, flag, || {
            kill_worker(&mount);
            end_worker(&mount, Signal::USR2);
            drop_pages(&mount.join("bash"));
        });
        assert!(job.finish().expect_code(0).stdout.ends_with("1970"));
        let stats = mount.stats().0;
        assert!(stats["restarts"] == 2 && stats["version"] == env!("CARGO_PKG_VERSION"), "{stats}");
        let log = mount.unmount();
        assert!(log.contains("SIGKILL") && log.contains("SIGUSR2"), "{log}");
    }
}

#[test]
fn directory_stream_neither_loses_nor_doubles_a_name_while_others_go() {
    let sandbox = Sandbox::new();
    let mut names: Vec<_> = (0..2000).map(|index| std::ffi::OsString::from(format!("{index:060}"))).collect();
    names.iter().for_each(|name| _ = sandbox.write(name, ""));
    let mount = sandbox.mount(&[]);
    for (index, entry) in fs::read_dir(&mount.path).unwrap().map(Result::unwrap).enumerate() {
        fs::remove_file(entry.path()).unwrap();
        names.remove(names.binary_search(&entry.file_name()).unwrap());
        if index % 900 == 100 {
            kill_worker(&mount);
        }
    }
    assert_eq!((names.len(), names_in(&sandbox.source).len()), (0, 0));
}

#[test]
fn locks_are_held_throughout_and_waiters_get_their_turn() {
    let sandbox = Sandbox::new();
    let (path, mount) = (sandbox.write("file", ""), sandbox.mount(&[]));
    for kind in ["flock", "lockf"] {
        let taker = |name: &str| {
            let text = format!("file = open('mount/file', 'r+'); fcntl.{kind}(file, fcntl.LOCK_EX); meet('{name}')");
            script(&sandbox, &text).start()
        };
        let (first, second) = (format!("first-{kind}"), format!("second-{kind}"));
        let (mut holder, mut waiter) = (taker(&first), None);
        meet(&sandbox, &mut holder, &first, || {
            let waiter = waiter.insert(taker(&second));
            let call = || fs::read_to_string(format!("/proc/{}/syscall", waiter.pid())).unwrap();
            let is_locking = |call: String| {
                [format!("{} ", libc::SYS_flock), format!("{} 0x3 0x7 ", libc::SYS_fcntl)]
                    .iter()
                    .any(|start| call.starts_with(start))
            };
            wait_until("it waits for the lock", || is_locking(call()));
            // With the keeper stopped, no worker exists.
            mount.signal(Signal::STOP);
            kill_process(mount.find_worker().unwrap(), Signal::KILL).unwrap();
            wait_until("the worker has died", || mount.find_worker().is_none());
            assert!(is_locked(&path));
            mount.signal(Signal::CONT);
            upgrade(&mount, &[]).expect_code(0);
            assert!(is_locked(&path) && waiter.stdout().is_empty());
        });
        meet(&sandbox, waiter.as_mut().unwrap(), &second, || assert!(is_locked(&path)));
        wait_until("the lock goes with its holder", || !is_locked(&path));
    }
}

#[test]
fn files_that_lost_their_name_stay_open() {
    let sandbox = Sandbox::new();
    let names = ["unlinked", "replaced", "moved", "outside", "outside-replaced"];
    names.iter().for_each(|name| _ = sandbox.write(name, name));
    let mount = sandbox.mount(&["--ttl=0", "--memory-size=0", "--disk-size=0"]);
    let text = r#"
files = {name: os.open('mount/' + name, os.O_RDONLY) for name in sys.argv[1:]}
nameless = os.open('mount', os.O_TMPFILE | os.O_RDWR); os.write(nameless, b'one')
os.unlink('mount/unlinked'); os.rename('mount/moved', 'mount/replaced')
meet('open')
assert {name: os.read(file, 99).decode() for name, file in files.items()} == {name: name for name in files}
os.write(nameless, b' two'); assert os.pread(nameless, 99, 0) == b'one two'"#;
    let mut job = script(&sandbox, text).args(names).start();
    meet(&sandbox, &mut job, "open", || {
        // A reader's file reaches the keeper within seconds.
        let is_held = |name: &str| {
            let mut held = fs::read_dir(format!("/proc/{}/fd", mount.pid())).unwrap().flatten();
            held.any(|entry| fs::read_link(entry.path()).is_ok_and(|path| path == sandbox.source.join(name)))
        };
        wait_until("the keeper holds them", || names[3..].iter().all(|name| is_held(name)));
        // The worker records each before it hands over the next.
        sandbox.write("later", "later");
        let _later = File::open(mount.join("later")).unwrap();
        wait_until("the keeper holds a later one", || is_held("later"));
        shell("rm outside; echo new >new; mv new outside-replaced").current_dir(&sandbox.source).succeed();
        kill_worker(&mount);
        kill_worker(&mount);
    });
    job.finish().expect_code(0);
}

#[test]
fn change_in_flight_fails_and_read_in_flight_does_not() {
    let sandbox = Sandbox::new();
    let (log, _) = (sandbox.write("log", ""), sandbox.write("file", "x"));
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &[]);
    slow.inject(Call::Write, "log", Fault::Hang);
    slow.inject(Call::Read, "file", Fault::Hang);
    let writer = shell("echo once >>log").current_dir(&mount.path).start();
    let reader = program("cat").arg(mount.join("file")).start();
    wait_until("both hang", || slow.hung_calls() == 2);
    kill_worker(&mount);
    wait_until("the write fails", || writer.stderr().contains("Input/output error"));
    slow.heal();
    assert_eq!(reader.finish().expect_code(0).stdout, "x");
    assert_eq!(fs::read(log).unwrap(), b"once\n");
}

#[test]
fn what_is_open_or_entered_follows_a_rename_that_was_in_flight() {
    let sandbox = Sandbox::new();
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &["--ttl=0"]);
    let _ = (sandbox.write("old/open", "x"), sandbox.write("old/closed", "y"));
    let text = "os.chdir('mount/old'); file = open('open'); meet('inside')
assert (file.read(), open('closed').read(), sorted(os.listdir())) == ('x', 'y', ['closed', 'open'])";
    let mut job = script(&sandbox, text).start();
    meet(&sandbox, &mut job, "inside", || {
        slow.inject(Call::Change, "", Fault::Hang);
        let mover = script(&sandbox, "os.rename('mount/old', 'mount/new')").start();
        wait_until("the rename hangs", || slow.hung_calls() == 1);
        kill_worker(&mount);
        mover.finish().expect_error(1, "Input/output error");
        kill_worker(&mount);
        slow.heal();
    });
    job.finish().expect_code(0);
    assert_eq!(names_in(&mount.path), ["new"]);
}

#[test]
fn five_quick_deaths_end_the_mount_and_uncover_no_directory_that_a_job_would_save_in() {
    let sandbox = Sandbox::new();
    for is_writable in [false, true] {
        let flag = if is_writable { "--ttl=0" } else { "--read-only" };
        let daemon = sandbox.warmfs().args(["mount", "-f", "source", "mount", flag]).start();
        wait_until("it mounts", || daemon.stderr().contains("mounted"));
        let (mount, mut deaths) = (Mount::adopt(&sandbox.mountpoint), 0);
        while mount.is_running() && deaths < 50 {
            end_worker(&mount, Signal::KILL);
            deaths += 1;
        }
        daemon.finish().expect_error(1, "died 5 times in a row");
        assert!(deaths >= 5);
        assert_eq!(is_mounted(&mount.path), is_writable);
        if is_writable {
            assert_eq!(errno(fs::write(mount.join("checkpoint"), "x")), libc::ENOTCONN);
            warmfs().arg("unmount").arg(&mount.path).succeed();
        }
        assert!(names_in(&mount.path).is_empty());
    }
}

#[test]
fn request_that_kills_every_worker_is_refused_for_a_while_and_the_mount_goes_on() {
    let sandbox = Sandbox::new();
    let _ = (sandbox.write("poison", "p"), sandbox.write("file", "x"));
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &[]);
    slow.inject(Call::Open, "poison", Fault::Hang);
    let reader = program("cat").arg(mount.join("poison")).start();
    for tries in 1..=4 {
        wait_until("the worker is at it", || slow.hung_calls() == tries);
        end_worker(&mount, Signal::USR2);
    }
    reader.finish().expect_error(1, "Input/output error");
    assert_eq!(mount.read("file"), b"x");
    slow.heal();
    wait_until("it may be tried again", || fs::read(mount.join("poison")).is_ok_and(|bytes| bytes == b"p"));
}

#[test]
fn trace_goes_on_through_a_kill_and_an_upgrade() {
    let sandbox = Sandbox::new();
    let names = ["first", "second", "third"];
    names.iter().for_each(|name| _ = sandbox.write(name, name));
    let (mount, trace) = (sandbox.mount(&["--immutable"]), sandbox.path("trace.json"));
    let has_read = |name: &str| Trace::read(&trace).named("fs:read").iter().any(|span| span.args["path"] == name);
    warmfs().args(["trace", "start"]).args([&mount.path, &trace]).succeed();
    mount.read("first");
    wait_until("the read is in the file", || has_read("first"));
    kill_worker(&mount);
    mount.read("second");
    upgrade(&mount, &[]).expect_code(0);
    mount.read("third");
    warmfs().args(["trace", "stop"]).arg(&mount.path).succeed();
    assert_eq!(names.map(has_read), [true; 3]);
    assert_eq!(warmfs().args(["report", "--json"]).arg(&trace).run().json()["operations"]["fs:read"]["count"], 3);

    let stopped = fs::read(&trace).unwrap();
    kill_worker(&mount);
    mount.unmount();
    assert!(fs::read(&trace).unwrap() == stopped);
}

#[test]
fn trace_whose_file_hangs_holds_up_neither_an_upgrade_nor_a_restart() {
    for is_upgrade in [true, false] {
        let sandbox = Sandbox::new();
        sandbox.write("data/file", "text");
        let slow = sandbox.slow_source(SlowOptions::default());
        let mount = sandbox.mount_source(&sandbox.source.join("data"), &["--immutable", "--trace=slow/trace"]);
        slow.inject(Call::Write, "trace", Fault::Hang);
        mount.read("file");
        wait_until("the writer hangs", || slow.hung_calls() > 0);
        if is_upgrade {
            let upgrading = upgrade_past_its_trial(&sandbox, &mount);
            // The keeper's close of it hangs too.
            slow.inject(Call::Flush, "trace", Fault::Hang);
            upgrading.finish().expect_code(0);
            let log = fs::read_to_string(sandbox.path("new-log")).unwrap();
            assert!(log.contains("stays the old binary") && !log.contains("upgraded to warmfs"), "{log}");
        } else {
            end_worker(&mount, Signal::KILL);
        }
        assert_eq!(shell(r#"ls "$1""#).arg(&mount.path).succeed(), "file\n");
        slow.heal();
        mount.unmount();
    }
}

#[test]
fn mount_goes_on_when_its_binary_and_its_token_have_gone() {
    let sandbox = Sandbox::new();
    let (_, remote) = (sandbox.write("file", "x"), ScriptedServer::start(|_| Answer::Store));
    let script = r#"cp "$1" copy; echo secret >token
        ./copy mount source mount --cache-dir=cache --log-file=log --remote="$2" --token-file=token; rm copy token"#;
    let mut command = shell(script);
    let mount = Mount::start(command.args([WARMFS, &remote.url()]).current_dir(sandbox.path("")), &sandbox.mountpoint);
    end_worker(&mount, Signal::KILL);
    assert_eq!(mount.read("file"), b"x");
    mount.unmount();
}

#[test]
fn worker_dies_with_its_keeper() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&["--allow-other"]);
    User::NOBODY.program("ls").arg(&mount.path).succeed();
    let worker = mount.find_worker().unwrap();
    mount.crash();
    wait_until("it ends", || fs::read(format!("/proc/{worker}/cmdline")).unwrap_or_default().is_empty());
}

#[test]
fn kernel_needs_no_page_fault_to_hand_a_write_to_a_worker_that_is_being_killed() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&[]);
    kill_worker(&mount);
    let worker = mount.find_worker().unwrap();
    let buffer_of = |thread: fs::DirEntry| {
        let call = fs::read_to_string(thread.path().join("syscall")).ok()?;
        let arguments = call.split(' ').skip(1).take(3).map(|word| u64::from_str_radix(word.get(2..)?, 16).ok());
        let [_, address, length] = arguments.collect::<Option<Vec<_>>>()?[..] else { return None };
        (call.starts_with(&format!("{} ", libc::SYS_read)) && length >= 16 * MIB as u64).then_some(address)
    };
    let buffers = wait_for("the threads wait for requests", || {
        let threads = fs::read_dir(format!("/proc/{worker}/task")).unwrap().flatten();
        Some(Vec::from_iter(threads.filter_map(buffer_of))).filter(|buffers| buffers.len() >= 8)
    });
    let (pagemap, page) = (File::open(format!("/proc/{worker}/pagemap")).unwrap(), 4096);
    for address in buffers.into_iter().flat_map(|start| (start..start + MIB as u64 + 80).step_by(page)) {
        let mut entry = [0; 8];
        std::os::unix::fs::FileExt::read_exact_at(&pagemap, &mut entry, address / page as u64 * 8).unwrap();
        assert!(u64::from_ne_bytes(entry) >> 63 == 1, "{address:#x} is not in memory");
    }
}

#[test]
fn job_that_opens_all_it_can_leaves_descriptors_for_a_restart_and_an_upgrade() {
    let sandbox = Sandbox::new();
    let mut command = shell(r#"ulimit -n 1024; "$1" mount source mount --cache-dir=cache --log-file=log"#);
    let mount = Mount::start(command.arg(WARMFS).current_dir(sandbox.path("")), &sandbox.mountpoint);
    let mount = mount.logging_to(sandbox.path("log"));
    let text = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048)); files = []
try:
    while True: files.append(os.open(f'mount/{len(files)}', os.O_CREAT | os.O_WRONLY))
except OSError as error: assert error.errno == errno.EMFILE and len(files) > 900, (error, len(files))
meet('full')
for file in files: os.write(file, b'saved'); os.close(file)";
    let mut job = script(&sandbox, text).start();
    meet(&sandbox, &mut job, "full", || {
        kill_worker(&mount);
        upgrade(&mount, &[]).expect_code(0);
    });
    job.finish().expect_code(0);
    assert_eq!(fs::read(sandbox.source.join("900")).unwrap(), b"saved");
    assert!(!mount.log().contains("without the disk"), "{}", mount.log());
}

#[test]
fn log_that_hangs_holds_up_neither_a_request_nor_a_restart() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    let logs =
        SlowSource::mount(&sandbox.directory("logs"), &sandbox.directory("slow"), SlowOptions::default()).unwrap();
    let mut command = sandbox.warmfs();
    let mount = Mount::start(command.args(["mount", "source", "mount", "--log-file=slow/log"]), &sandbox.mountpoint);
    for call in [Call::Open, Call::Write, Call::Flush] {
        logs.inject(call, "log", Fault::Hang);
    }
    // Each death is a warning.
    for _ in 0..2 {
        kill_worker(&mount);
        assert_eq!(program("cat").arg(mount.join("file")).succeed(), "x");
    }
    wait_until("the log hangs", || logs.hung_calls() > 0);
    logs.heal();
    wait_until("the log catches up", || {
        fs::read_to_string(sandbox.path("logs/log")).unwrap().matches("restarting the worker").count() == 2
    });
}

#[test]
fn successor_goes_without_a_secret_file_that_hangs() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    fs::write(sandbox.directory("secrets").join("secret"), "s".repeat(32)).unwrap();
    program("chmod").arg("600").arg(sandbox.path("secrets/secret")).succeed();
    let slow = SlowSource::mount(&sandbox.path("secrets"), &sandbox.directory("slow"), SlowOptions::default()).unwrap();
    let mount = sandbox.mount(&["--secret-file=slow/secret"]);
    slow.inject(Call::Open, "secret", Fault::Hang);
    end_worker(&mount, Signal::KILL);
    assert_eq!(program("cat").arg(mount.join("file")).succeed(), "x");
    wait_until("the log says why", || mount.log().contains("cannot open the caches"));
}
