//! `warmfs upgrade`.

use std::fs;
use std::os::unix::fs::FileExt;

use super::*;

fn binary_of(pid: Pid) -> std::path::PathBuf {
    fs::read_link(format!("/proc/{pid}/exe")).unwrap()
}

#[test]
fn both_processes_become_the_binary_that_was_called_and_the_keeper_keeps_its_pid() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    let daemon = sandbox.warmfs().args(["mount", "-f", "source", "mount", "--grace=0"]).start();
    wait_until("it mounts", || daemon.stderr().contains("mounted"));
    let (mount, new) = (Mount::adopt(&sandbox.mountpoint), sandbox.path("new"));
    copy_binary(&new);
    program(&new).arg("upgrade").arg(&mount.path).succeed();
    kill_worker(&mount);
    assert_eq!([daemon.pid(), mount.find_worker().unwrap()].map(binary_of), [new.clone(), new]);
    assert_eq!(mount.read("file"), b"x");
    daemon.signal(Signal::TERM);
    assert!(daemon.finish().expect_code(0).stderr.contains("upgraded") && !is_mounted(&mount.path));
}

#[test]
fn flags_change_the_caches_the_remote_and_the_token_and_outlast_a_crash() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 40, 200 * KIB..=200 * KIB);
    let token = sandbox.path("token");
    fs::write(&token, "secret").unwrap();
    let (token, stored) = (token.to_str().unwrap(), sandbox.path("server"));
    let server = Serve::start(&stored, &["--token-file", token]);
    settle(&sandbox.source);
    // An upgrade gives pending writes 2 s, which a busy disk may take.
    sandbox.tmpfs("cache", "size=200m");
    let mount = sandbox.mount(&["--immutable", "--memory-size=0"]);
    dataset.read_epoch(&mount.path, 1);

    upgrade(&mount, &["--memory-size=1M"]).expect_code(0);
    dataset.drop_pages(&mount.path);
    dataset.read_epoch(&mount.path, 2);
    assert_eq!(mount.stats().tier("source", "bytes_read"), 0, "the disk tier was not kept");

    upgrade(&mount, &["--disk-size=2MiB", "--remote", &server.url(), "--token-file", token]).expect_code(0);
    wait_until("the cache shrinks", || allocated_bytes(&sandbox.cache) <= 3 * MIB as u64);
    kill_worker(&mount);
    dataset.drop_pages(&mount.path);
    dataset.read_epoch(&mount.path, 3);
    mount.unmount();
    assert!(allocated_bytes(&stored) > dataset.bytes() / 2 && allocated_bytes(&sandbox.cache) <= 3 * MIB as u64);
}

#[test]
fn mount_over_its_own_source_is_kept_and_upgraded() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount_with(&sandbox.source, &sandbox.source, &sandbox.cache, &["--ttl=0"]);
    fs::write(mount.join("file"), "x").unwrap();
    kill_worker(&mount);
    upgrade(&mount, &[]).expect_code(0);
    fs::rename(mount.join("file"), mount.join("moved")).unwrap();
    mount.unmount();
    assert_eq!(fs::read(sandbox.source.join("moved")).unwrap(), b"x");
}

#[test]
fn upgrade_survives_kills_and_rivals_and_yields_to_sigterm() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    let mount = sandbox.mount(&["--ttl=0", "--grace=0"]);
    let start = || [(); 3].map(|()| warmfs().arg("upgrade").arg(&mount.path).start());
    for is_killed in [false, true, true] {
        let commands = start();
        if is_killed {
            // It may have retired this very moment.
            let _ = kill_process(wait_for("there is a worker", || mount.find_worker()), Signal::KILL);
        }
        let codes = commands.map(|command| command.finish().status.code());
        assert!(codes.iter().all(|code| matches!(code, Some(0 | 1))) && (is_killed || codes.contains(&Some(0))));
        assert_eq!(mount.read("file"), b"x");
        upgrade(&mount, &[]).expect_code(0);
    }
    let commands = start();
    mount.signal(Signal::TERM);
    commands.into_iter().for_each(|command| drop(command.finish()));
    wait_until("the daemon exits", || !mount.is_running());
    assert!(!is_mounted(&mount.path));
}

#[test]
fn refused_upgrade_says_why_and_leaves_the_worker_alone() {
    let sandbox = Sandbox::new();
    let (mount, server) = (sandbox.mount(&[]), ScriptedServer::start(|_| Answer::Store));
    let (worker, inside) = (mount.find_worker(), format!("--cache-dir={}", mount.join("cache").display()));
    let (remote, missing) = (format!("--remote={}", server.url()), sandbox.path("missing").display().to_string());
    for (flags, code, cause) in [
        (&["--immutable"][..], 1, "--immutable cannot change"),
        (&["-o", "noexec"], 1, "-o cannot change"),
        (&["--cache-dir=/dev/null/cache"], 1, "/dev/null/cache"),
        (&[&inside], 1, "inside the mount"),
        (&[&remote, "--token-file", &missing], 1, &missing),
        (&["--disk-size=lots"], 2, "lots"),
    ] {
        upgrade(&mount, flags).expect_error(code, cause);
        assert_eq!(mount.find_worker(), worker);
    }
    warmfs().arg("upgrade").arg(&sandbox.source).run().expect_error(1, "not in a warmfs mount");
    upgrade(&mount, &[]).expect_code(0);
    fs::write(mount.join("file"), "x").unwrap();
}

#[test]
fn another_user_cannot_upgrade_a_mount_that_lets_them_in() {
    let sandbox = Sandbox::new();
    let (mount, copy) = (sandbox.mount(&["--allow-other"]), sandbox.path("copy"));
    copy_binary(&copy);
    User::NOBODY.program(copy).arg("upgrade").arg(&mount.path).run().expect_error(1, "permission denied");
    assert_eq!(binary_of(mount.find_worker().unwrap()), fs::canonicalize(WARMFS).unwrap());
}

#[test]
fn old_binary_goes_on_if_the_new_one_fails_after_its_trial_and_a_slow_write_is_awaited() {
    let sandbox = Sandbox::new();
    let (log, server) = (sandbox.write("log", ""), ScriptedServer::start(|_| Answer::Store));
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &[]);
    slow.inject(Call::Write, "log", Fault::Hang);
    let writer = shell("echo once >>log").current_dir(&mount.path).start();
    wait_until("the write hangs", || slow.hung_calls() == 1);

    copy_binary(&sandbox.path("new"));
    fs::write(sandbox.path("token"), "secret").unwrap();
    let mut command = program(sandbox.path("new"));
    command.args(["upgrade", "mount", "--token-file=token", "--cache-dir=other", "--remote", &server.url()]);
    let upgrading = command.current_dir(sandbox.path("")).start();
    wait_until("the trial is over", || sandbox.path("other").exists() && mount.children().len() == 1);
    fs::remove_file(sandbox.path("token")).unwrap();
    slow.heal();

    upgrading.finish().expect_error(1, "token");
    writer.finish().expect_code(0);
    assert_eq!((mount.read("log"), fs::read(log).unwrap()), (b"once\n".into(), b"once\n".into()));
    let old = fs::canonicalize(WARMFS).unwrap();
    assert_eq!([mount.pid(), mount.find_worker().unwrap()].map(binary_of), [old.clone(), old]);
}

#[test]
fn signal_during_an_upgrade_still_saves_what_mappings_hold() {
    let sandbox = Sandbox::new();
    let (mapped, _) = (sandbox.write("mapped", "old"), sandbox.write("log", ""));
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &[]);
    let text = "view = mmap.mmap(os.open('mount/mapped', os.O_RDWR), 3); view[:] = b'new'; meet('dirty')";
    let mut holder = script(&sandbox, text).start();
    meet(&sandbox, &mut holder, "dirty", || {
        slow.inject(Call::Write, "log", Fault::Hang);
        let _writer = shell("echo once >>log").current_dir(&mount.path).start();
        wait_until("the write hangs", || slow.hung_calls() == 1);
        let _upgrading = upgrade_past_its_trial(&sandbox, &mount);
        mount.signal(Signal::INT);
        std::thread::sleep(std::time::Duration::from_millis(300));
        slow.heal();
        wait_until("the daemon exits", || !mount.is_running());
        assert_eq!(fs::read(&mapped).unwrap(), b"new");
    });
}

#[test]
fn keeper_answers_while_the_source_hangs_on_closing_a_file_that_it_holds() {
    let sandbox = Sandbox::new();
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &[]);
    let mut holder = script(&sandbox, "file = open('mount/log', 'w'); meet('open')").start();
    meet(&sandbox, &mut holder, "open", || {
        slow.inject(Call::Flush, "log", Fault::Hang);
        let first = warmfs().arg("upgrade").arg(&mount.path).start();
        wait_until("the trial hangs", || slow.hung_calls() == 1);
        upgrade(&mount, &[]).expect_error(1, "another upgrade");
        slow.heal();
        first.finish().expect_code(0);
    });
}

#[test]
fn mount_goes_on_reading_ahead_after_its_worker_could_not_retire() {
    let sandbox = Sandbox::new();
    File::create(sandbox.source.join("big")).unwrap().set_len(128 * MIB as u64).unwrap();
    sandbox.write("log", "");
    settle(&sandbox.source);
    let slow = sandbox.slow_source(SlowOptions::delay_ms(10));
    let mount = sandbox.mount_source(slow.path(), &[]);
    slow.inject(Call::Write, "log", Fault::Hang);
    let _writer = shell("echo once >>log").current_dir(&mount.path).start();
    wait_until("the write hangs", || slow.hung_calls() == 1);
    upgrade(&mount, &[]).expect_error(1, "waiting for the source");
    slow.heal();
    let big = File::open(mount.join("big")).unwrap();
    // So that all reading ahead is ours, and none the kernel's.
    rustix::fs::fadvise(&big, 0, None, rustix::fs::Advice::Random).unwrap();
    for read in 0..32 {
        big.read_exact_at(&mut [0; 128 * KIB], read * 128 * KIB as u64).unwrap();
    }
    wait_until("it reads ahead", || mount.stats().tier("source", "bytes_read") > 8 * MIB as u64);
}

#[test]
fn environment_of_the_command_changes_no_setting() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&[]);
    warmfs().arg("upgrade").arg(&mount.path).env("WARMFS_SECRET_FILE", sandbox.path("missing")).succeed();
}

#[test]
fn worker_starts_while_the_source_answers_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    let inner =
        sandbox.mount_with(&sandbox.source, &sandbox.directory("inner"), &sandbox.path("other"), &["--read-only"]);
    let mount = sandbox.mount_with(&inner.path, &sandbox.directory("outer"), &sandbox.cache, &["--immutable"]);
    let stopped = inner.find_worker().unwrap();
    kill_process(stopped, Signal::STOP).unwrap();
    kill_worker(&mount);
    kill_process(stopped, Signal::CONT).unwrap();
    assert_eq!(mount.read("file"), b"x");
}

#[test]
fn state_of_another_layout_is_refused_with_the_way_out() {
    for layout in ["1", "3", ""] {
        let mut trial = shell(r#"WARMFS_TRIAL_STATE=5 "$1" 5< <(printf '%s\n{}' "$2")"#);
        trial.args([WARMFS, layout]).run().expect_error(1, "unmount, and mount again");
    }
}

#[test]
fn streams_of_locks_hold_up_no_upgrade_where_the_kernel_cannot_resend() {
    let sandbox = Sandbox::new();
    let warmfs = |arguments: &[&str]| {
        let mut command = sandbox.warmfs();
        command.args(arguments).env("WARMFS_NO_RESEND", "1");
        command
    };
    let _mount = Mount::start(&mut warmfs(&["mount", "source", "mount", "--cache-dir=cache"]), &sandbox.mountpoint);
    let locker = r#"
import concurrent.futures
def lock_until_told(name):
    with open(f'mount/{name}', 'w') as file:
        while not os.path.exists('met-locking'):
            for _ in range(20): fcntl.flock(file, fcntl.LOCK_EX)
lockers = concurrent.futures.ProcessPoolExecutor(16).map(lock_until_told, range(16))
while len(os.listdir('source')) < 16: time.sleep(0.005)
print('locking')
list(lockers)"#;
    let mut job = script(&sandbox, locker).start();
    meet(&sandbox, &mut job, "locking", || {
        for _ in 0..8 {
            warmfs(&["upgrade", "mount"]).succeed();
        }
    });
    job.finish().expect_code(0);
}
