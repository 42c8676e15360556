//! Live mounts that share their source with other machines, and what holds for both kinds of mount.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use rustix::fs::{FlockOperation, flock};
use rustix::process::Signal;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::support::*;

const KINDS: [&[&str]; 2] = [&["--ttl", "1h"], &["--immutable"]];
const MINUTE: SlowOptions = SlowOptions { delay: Duration::ZERO, attr_timeout: Duration::from_secs(60) };

fn machine(sandbox: &Sandbox, source: &Path, number: usize) -> Mount {
    let [mountpoint, cache] = ["mount", "cache"].map(|name| sandbox.directory(format!("{name}-{number}")));
    sandbox.mount_with(source, &mountpoint, &cache, &[])
}

#[test]
fn machines_that_append_to_one_log_lose_no_line() {
    let sandbox = Sandbox::new();
    let behind = sandbox.write("log", "");
    let clients =
        ["one", "two"].map(|name| SlowSource::mount(&sandbox.source, &sandbox.directory(name), MINUTE).unwrap());
    let mounts = [0, 1].map(|number| machine(&sandbox, clients[number].path(), number));
    let open =
        |mount: &Mount, is_readable| File::options().read(is_readable).append(true).open(mount.join("log")).unwrap();
    let (mut logs, mut expected) = ([open(&mounts[0], true), open(&mounts[1], false)], String::new());
    for step in 0..40 {
        let line = format!("step {step}\n");
        logs[step % 2].write_all(line.as_bytes()).unwrap();
        expected += &line;
    }
    assert_eq!(fs::read_to_string(behind).unwrap(), expected);
    // The kernel has put each line into its pages at what it took for the end.
    let read = mounts[0].read("log");
    assert!(!read.is_empty() && expected.as_bytes().starts_with(&read), "{}", String::from_utf8_lossy(&read));
}

#[test]
fn change_that_the_sources_client_hides_leaves_no_pages_of_the_old_version() {
    for flags in KINDS {
        let sandbox = Sandbox::new();
        let behind = sandbox.write("shard", vec![b'1'; 48 * MIB]);
        settle(&sandbox.source);
        let slow = sandbox.slow_source(MINUTE);
        let mount = sandbox.mount_source(slow.path(), flags);
        let (file, mut byte) = (File::open(mount.join("shard")).unwrap(), [0]);
        file.read_exact_at(&mut byte, 20 * MIB as u64).unwrap();
        wait_until("the first block has had its check", || mount.stats().tier("disk", "bytes_written") > 0);

        File::options().write(true).open(behind).unwrap().write_all(&vec![b'2'; 48 * MIB]).unwrap();
        let is_old = |offset: usize| {
            let mut byte = [0];
            file.read_exact_at(&mut byte, offset as u64).is_ok() && byte == *b"1"
        };
        assert!(!is_old(40 * MIB));
        wait_until("the old pages are gone", || !is_old(20 * MIB));
        wait_until("a new open reads the new version", || {
            let read = File::open(mount.join("shard")).and_then(|file| file.read_exact_at(&mut byte, 20 * MIB as u64));
            read.is_ok() && byte == *b"2"
        });
    }
}

#[test]
fn replacement_with_the_same_size_and_mtime_is_never_mixed_with_the_open_file() {
    for flags in [&["--ttl", "0"][..], &["--immutable"]] {
        let sandbox = Sandbox::new();
        sandbox.write("shard", vec![b'1'; 48 * MIB]);
        sandbox.write("next", vec![b'2'; 48 * MIB]);
        // It has no birth times, and no inode numbers in its versions.
        let slow = sandbox.slow_source(SlowOptions::default());
        let mount = sandbox.mount_source(slow.path(), flags);
        let byte_at = |file: &File, mebibyte: usize| {
            let mut byte = [0];
            file.read_exact_at(&mut byte, (mebibyte * MIB) as u64).map(|()| byte[0])
        };
        let begun = File::open(mount.join("shard")).unwrap();
        assert_eq!(byte_at(&begun, 20).unwrap(), b'1');
        shell("touch -r shard next; mv next shard").current_dir(&sandbox.source).succeed();
        for mebibyte in [30, 40] {
            let read = byte_at(&begun, mebibyte).map_err(|error| error.raw_os_error());
            assert!([Ok(b'1'), Err(Some(libc::ESTALE))].contains(&read), "{flags:?}: {read:?}");
            settle(&sandbox.source);
        }
        let new = wait_for("the name leads to the new file", || {
            File::open(mount.join("shard")).ok().filter(|file| byte_at(file, 0).is_ok_and(|byte| byte == b'2'))
        });
        assert_eq!([20, 30, 40].map(|mebibyte| byte_at(&new, mebibyte).unwrap()), *b"222", "{flags:?}");
    }
}

#[test]
fn checkpoints_reach_a_source_that_is_mounted_again() {
    let sandbox = Sandbox::new();
    sandbox.write("run/old", "old");
    let slow = sandbox.slow_source(MINUTE);
    let mount = sandbox.mount_source(slow.path(), &[]);
    let log = File::create(mount.join("run/log")).unwrap();
    drop(slow);
    assert_eq!(errno(log.write_all_at(b"lost", 0)), libc::ENOTCONN);
    let _slow = sandbox.slow_source(MINUTE);
    shell("echo new >next; mv next old; echo line >>log; mkdir more").current_dir(mount.join("run")).succeed();
    assert_eq!(shell("cat old log; ls -d */").current_dir(sandbox.source.join("run")).succeed(), "new\nline\nmore/\n");
}

#[test]
fn name_that_several_machines_create_and_remove_is_never_stale() {
    type Step = (&'static str, fn(&Path) -> io::Result<()>);
    const STEPS: [Step; 12] = [
        ("write", |root| fs::write(root.join("file"), "text")),
        ("append", |root| File::options().create(true).append(true).open(root.join("file"))?.write_all(b"more")),
        ("create", |root| File::create_new(root.join("file")).map(drop)),
        ("open", |root| File::open(root.join("file")).map(drop)),
        ("chmod", |root| Ok(rustix::fs::chmod(root.join("file"), 0o640.into())?)),
        ("stat", |root| fs::metadata(root.join("file")).map(drop)),
        ("unlink", |root| fs::remove_file(root.join("file"))),
        ("mkdir", |root| fs::create_dir(root.join("lock"))),
        ("write below", |root| fs::write(root.join("lock/owner"), "me")),
        ("list", |root| File::open(root.join("lock")).map(drop)),
        ("unlink below", |root| fs::remove_file(root.join("lock/owner"))),
        ("rmdir", |root| fs::remove_dir(root.join("lock"))),
    ];
    let sandbox = Sandbox::new();
    let mounts = [0, 1, 2].map(|number| machine(&sandbox, &sandbox.source, number));
    let work = |mount: &Mount| {
        let mut successes = [0; STEPS.len()];
        for (index, (name, step)) in STEPS.iter().enumerate().cycle().take(200 * STEPS.len()) {
            let errno = errno(step(&mount.path));
            let is_the_sources = [0, libc::ENOENT, libc::EEXIST, libc::ENOTEMPTY].contains(&errno);
            assert!(is_the_sources && (errno == 0 || index > 1), "{name}: errno {errno}");
            successes[index] += usize::from(errno == 0);
        }
        successes
    };
    let successes = thread::scope(|scope| {
        mounts.each_ref().map(|mount| scope.spawn(move || work(mount))).map(|worker| worker.join().unwrap())
    });
    assert!(successes.iter().all(|counts| counts[6] > 0 && counts[7] > 0), "{successes:?}");
}

#[test]
fn git_sees_no_change_in_what_was_committed_in_the_source() {
    let sandbox = Sandbox::new();
    let commit = "mkdir d; for name in {,d/}{1..25}; do echo $name >$name; done; touch -d yesterday {,d/}{1..25}
        git init -q; git add .; git -c user.name=test -c user.email=test@example.com commit -qm files";
    shell(commit).current_dir(&sandbox.source).succeed();
    for flags in KINDS {
        let mount = sandbox.mount(flags);
        assert_eq!(shell("git ls-files | wc -l; git diff-index HEAD").current_dir(&mount.path).succeed(), "50\n");
        mount.unmount();
    }
}

#[test]
fn inode_numbers_survive_a_remount_though_the_sources_do_not() {
    let (sandbox, mut names) = (Sandbox::new(), ["a", "b", "d/a"]);
    names.iter().for_each(|name| drop(sandbox.write(name, "")));
    let numbers = [0, 1, 2, 3].map(|round| {
        let slow = sandbox.slow_source(SlowOptions::default());
        slow.set_inode_offset((round as u64) << 40);
        let mount = sandbox.mount_source(slow.path(), KINDS[round / 2]);
        names.reverse();
        let mut numbers = names.map(|name| (fs::metadata(mount.join(name)).unwrap().ino(), name));
        numbers.sort();
        mount.unmount();
        numbers
    });
    assert!(numbers.iter().all(|each| *each == numbers[0] && each.is_sorted_by(|a, b| a.0 < b.0)), "{numbers:?}");
}

#[test]
fn source_without_flock_answers_enosys_every_time() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "");
    let (refusal, architecture) =
        (SeccompAction::Errno(libc::ENOSYS as u32), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new([(libc::SYS_flock, vec![])].into(), SeccompAction::Allow, refusal, architecture);
    let (filter, lockless): (BpfProgram, _) = (filter.unwrap().try_into().unwrap(), sandbox.directory("lockless"));
    let mut bindfs = program("bindfs");
    bindfs.args(["-f", "--multithreaded", "--enable-lock-forwarding"]).args([&sandbox.source, &lockless]);
    // SAFETY: applying a compiled filter makes two system calls and allocates nothing.
    unsafe { bindfs.pre_exec(move || seccompiler::apply_filter(&filter).map_err(|_| io::Error::last_os_error())) };
    let _bindfs = bindfs.start();
    wait_until("bindfs has mounted", || is_mounted(&lockless));
    let mount = sandbox.mount_source(&lockless, &[]);
    for root in [&lockless, &mount.path] {
        let file = File::open(root.join("file")).unwrap();
        for operation in [FlockOperation::NonBlockingLockExclusive, FlockOperation::LockShared] {
            assert_eq!(errno(flock(&file, operation)), libc::ENOSYS, "{root:?}");
        }
    }
}

#[test]
fn lock_that_arrives_after_its_process_was_killed_is_released() {
    for (mode, take) in
        [("r", "flock(file, fcntl.LOCK_EX"), ("r", "lockf(file, fcntl.LOCK_SH"), ("r+", "lockf(file, fcntl.LOCK_EX")]
    {
        for waiting in [")", " | fcntl.LOCK_NB)"] {
            let sandbox = Sandbox::new();
            sandbox.write("file", "");
            let slow = sandbox.slow_source(SlowOptions::default());
            let mount = sandbox.mount_source(slow.path(), &[]);
            let python = |script: &str, root: &Path| {
                let mut command = program("/usr/bin/python3");
                command.args(["-uc", &format!("import fcntl, signal, sys\n{script}")]).arg(root.join("file"));
                command
            };
            let script = format!(
                "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]); file = open(sys.argv[1], '{mode}')\n\
                 print('open'); signal.sigwait([signal.SIGUSR1]); fcntl.{take}{waiting}"
            );
            let victim = python(&script, &mount.path).start();
            wait_until("it has opened the file", || !victim.stdout().is_empty());
            // The daemon opens the file anew for each owner of locks.
            slow.inject(Call::Open, "file", Fault::Hang);
            victim.signal(Signal::USR1);
            wait_until("its request is at the source", || slow.hung_calls() > 0);
            victim.signal(Signal::KILL);
            victim.finish();
            slow.heal();
            wait_until("the daemon has asked for the lock", || mount.stats().count("source:lock") > 0);
            let both =
                "file = open(sys.argv[1], 'r+'); fcntl.flock(file, fcntl.LOCK_EX); fcntl.lockf(file, fcntl.LOCK_EX)";
            python(both, slow.path()).succeed();
        }
    }
}

/// The bytes of the process's data that it touches during `work`.
fn memory_touched(pid: u64, work: impl FnOnce()) -> usize {
    fs::write(format!("/proc/{pid}/clear_refs"), "1").unwrap();
    work();
    let sum = r#"/^[0-9a-f]+-/ { data = $2 ~ /w/ } data && /^Referenced:/ { sum += $2 } END { print sum }"#;
    program("awk").arg(sum).arg(format!("/proc/{pid}/smaps")).succeed().trim().parse::<usize>().unwrap() * KIB
}

#[test]
fn refresh_of_a_few_files_does_not_go_through_all_the_others() {
    let sandbox = Sandbox::new();
    // The daemon inherits this. One huge page would count as 2 MiB touched.
    rustix::thread::disable_transparent_huge_pages(true).unwrap();
    let source = sandbox.tmpfs("source", "size=64m,nr_inodes=0");
    shell("mkdir few; touch few/{1..3}; for d in {1..30}; do mkdir $d; touch $d/{1..1000}; done")
        .current_dir(source)
        .succeed();
    settle(&sandbox.source);
    for flags in KINDS {
        let mount = sandbox.mount(flags);
        let pid = mount.stats().0["pid"].as_u64().unwrap_or(mount.pid().as_raw_pid() as u64);
        let refresh = || drop(sandbox.warmfs().arg("refresh").arg(mount.join("few")).succeed());
        assert_eq!(names_in(&mount.join("few")).len(), 3);
        let alone = (0..4).map(|_| memory_touched(pid, refresh)).min().unwrap();
        assert_eq!(shell("find $1 -empty | wc -l").arg(&mount.path).succeed(), "30003\n");
        // Listings are still being stored at first.
        wait_until("a refresh touches little more than before", || memory_touched(pid, refresh) < alone + MIB);
        mount.unmount();
    }
}
