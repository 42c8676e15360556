//! What schedulers, containers, limits and mount(8) do to the daemon.

use std::fs::{self, File};
use std::os::unix::fs::symlink;

use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{Signal, kill_process};

use crate::keeper::kill_worker;
use crate::support::*;

const GRACE_BEGINS: &str = "so that jobs can save";

/// Has read from the mount, holds nothing there, and saves a checkpoint on SIGTERM.
fn job(mount: &Mount) -> Process {
    let text = "import os, signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [15])
open(sys.argv[1] + '/file').read(); print('ready', flush=True); signal.sigwait([15])
os.makedirs(sys.argv[1] + '/run'); open(sys.argv[1] + '/run/checkpoint', 'w').write('saved')";
    let job = program("/usr/bin/python3").args(["-c", text]).arg(&mount.path).start();
    wait_until("the job has read", || job.stdout().contains("ready"));
    job
}

#[track_caller]
fn await_end(mount: &Mount) {
    wait_until("the daemon exits", || !mount.is_running());
    assert!(!is_mounted(&mount.path));
}

#[test]
fn checkpoint_that_is_saved_after_sigterm_reaches_the_source() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    let mount = sandbox.mount(&["--grace=1h"]);
    let job = job(&mount);
    kill_worker(&mount);
    kill_process(mount.find_worker().unwrap(), Signal::TERM).unwrap();
    mount.signal(Signal::TERM);
    wait_until("the grace begins", || mount.log().contains(GRACE_BEGINS));
    kill_worker(&mount);
    job.signal(Signal::TERM);
    job.finish().expect_code(0);
    mount.unmount();
    assert_eq!(fs::read(sandbox.source.join("run/checkpoint")).unwrap(), b"saved");
    assert!(names_in(&sandbox.mountpoint).is_empty());
}

#[test]
fn grace_ends_on_time_or_with_a_second_signal_or_when_the_mount_is_detached() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    type End = fn(&Mount);
    let ends: [(&str, End); 3] = [
        ("300ms", |_| {}),
        ("1h", |mount| mount.signal(Signal::TERM)),
        ("1h", |mount| drop(warmfs().args(["unmount", "--lazy"]).arg(&mount.path).succeed())),
    ];
    for (grace, end) in ends {
        let mount = sandbox.mount(&["--grace", grace]);
        let _users = (job(&mount), File::open(mount.join("file")).unwrap());
        mount.signal(Signal::TERM);
        wait_until("the grace begins", || mount.log().contains(GRACE_BEGINS));
        end(&mount);
        await_end(&mount);
    }
}

#[test]
fn there_is_no_grace_where_no_write_can_be_lost_nor_after_sigint() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    for (flag, signal) in [("--read-only", Signal::TERM), ("--immutable", Signal::TERM), ("--ttl=1s", Signal::INT)] {
        let mount = sandbox.mount(&["--grace=1h", flag]);
        let _job = job(&mount);
        mount.signal(signal);
        await_end(&mount);
    }
}

#[test]
fn grace_covers_a_job_that_has_not_used_the_mount_yet() {
    let sandbox = Sandbox::new();
    for signal in [Signal::TERM, Signal::HUP] {
        let daemon = sandbox.warmfs().args(["mount", "-f", "source", "mount", "--grace=1h"]).start();
        wait_until("it mounts", || daemon.stderr().contains("mounted"));
        let mount = Mount::adopt(&sandbox.mountpoint);
        daemon.signal(signal);
        wait_until("it has heard", || daemon.stderr().contains(GRACE_BEGINS) || !mount.is_running());
        let name = format!("checkpoint-{}", signal.as_raw());
        fs::write(mount.join(&name), "saved").unwrap();
        assert_eq!(fs::read(sandbox.source.join(name)).unwrap(), b"saved");
        mount.unmount();
        daemon.finish().expect_code(0);
    }
}

#[test]
fn mounting_over_entries_warns_unless_they_are_the_source() {
    let sandbox = Sandbox::new();
    let warnings = |source: &str| {
        let finished = sandbox.warmfs().args(["mount", source, "mount", "--log-file=log"]).run().expect_code(0);
        Mount::adopt(&sandbox.mountpoint).unmount();
        finished.stderr
    };
    assert_eq!(warnings("source"), "");
    fs::write(sandbox.mountpoint.join("checkpoint"), "x").unwrap();
    let text = warnings("source");
    assert!(text.contains("hides") && text.contains("checkpoint"), "{text}");
    assert_eq!(warnings("mount"), "");
}

#[test]
fn killed_caller_of_another_pid_namespace_ends_while_the_source_stalls() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    let slow = sandbox.slow_source(SlowOptions::default());
    mount_change(sandbox.tmpfs("shared", "size=1m"), MountPropagationFlags::SHARED).unwrap();
    let mountpoint = sandbox.directory("shared/mount");
    for (call, flag) in [(Call::Open, "--ttl=1s"), (Call::List, "--immutable")] {
        let mut command = program("unshare");
        command.args(["--pid", "--kill-child", "--mount-proc", "--propagation=unchanged", WARMFS, "mount", "-f"]);
        let daemon = command.args([slow.path(), &mountpoint]).args([flag, "--disk-size=0"]).start();
        wait_until("it mounts", || daemon.stderr().contains("mounted"));
        slow.inject(call, "", Fault::Hang);
        let [mut killed, spared] = [(); 2].map(|()| program("grep").args(["-rh", "x"]).arg(&mountpoint).start());
        let is_waiting = |reader: &Process| {
            fs::read_to_string(format!("/proc/{}/stack", reader.pid())).is_ok_and(|stack| stack.contains("fuse"))
        };
        wait_until("they hang", || slow.hung_calls() > 0 && is_waiting(&killed) && is_waiting(&spared));
        killed.signal(Signal::KILL);
        wait_until("the reader ends", || !killed.is_running());
        slow.heal();
        assert_eq!(spared.finish().expect_code(0).stdout, "x\n");
        warmfs().arg("unmount").arg(&mountpoint).succeed();
        daemon.finish().expect_code(0);
    }
}

#[test]
fn of_many_mounts_at_once_one_is_made() {
    let sandbox = Sandbox::new();
    for _ in 0..3 {
        let commands = [(); 8].map(|()| sandbox.warmfs().args(["mount", "source", "mount", "--log-file=log"]).start());
        let refused = commands.into_iter().map(Process::finish).filter(|finished| !finished.status.success());
        let refused: Vec<_> = refused.map(|finished| finished.expect_error(1, "already mounted")).collect();
        assert_eq!(refused.len(), 7);
        // The second round and the third begin over a dead one.
        Mount::adopt(&sandbox.mountpoint).crash();
    }
    warmfs().arg("unmount").arg(&sandbox.mountpoint).succeed();
    assert!(!is_mounted(&sandbox.mountpoint));
}

#[test]
fn mount_whose_source_has_died_is_not_taken_for_a_dead_one() {
    let sandbox = Sandbox::new();
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &[]);
    drop(slow);
    sandbox.warmfs().args(["mount", "source", "mount", "--log-file=log"]).run().expect_error(1, "already mounted");
    mount.unmount();
}

#[test]
fn many_readers_are_served_under_a_memory_limit() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 64, 0..=2 * MIB);
    let slow = sandbox.slow_source(SlowOptions::delay_ms(2));
    settle(&sandbox.source);
    for (limit, flag) in [("-d 262144", "--ttl=1s"), ("-d 262144", "--immutable"), ("-v 524288", "--immutable")] {
        let text = format!(
            r#"rm -r cache; ulimit {limit}; "$1" mount slow mount --cache-dir=cache --log-file=log --memory-size=32M {flag}"#
        );
        let mount = Mount::start(shell(&text).arg(WARMFS).current_dir(sandbox.path("")), &sandbox.mountpoint);
        let mount = mount.logging_to(sandbox.path("log"));
        std::thread::scope(|scope| {
            for files in dataset.files.chunks(2) {
                scope.spawn(|| files.iter().for_each(|(name, content)| assert!(mount.read(name) == *content)));
            }
        });
        assert_eq!(mount.stats().0["restarts"], 0);
        mount.unmount();
    }
    assert!(slow.peak_concurrency() > 1);
}

#[test]
fn options_of_mount_8_take_effect() {
    let sandbox = Sandbox::new();
    symlink("file", sandbox.write("file", "x").with_file_name("link")).unwrap();
    let helper = |options: &str| {
        let mut command = sandbox.warmfs();
        command.args(["source", "mount", "-o", &format!("log-file=log,{options}")]);
        command
    };
    let mount =
        Mount::start(&mut helper(r#"nosymfollow,context="system_u:object_r:nfs_t:s0:c1,c2""#), &sandbox.mountpoint);
    assert_eq!(errno(fs::read(mount.join("link"))), libc::ELOOP);
    helper("remount,ro").succeed();
    assert_eq!((mount.read("link"), errno(File::create(mount.join("new")))), (b"x".into(), libc::EROFS));
    helper("remount,rw").succeed();
    fs::write(mount.join("new"), "x").unwrap();
    mount.unmount();
    helper("remount").run().expect_error(1, "not a warmfs mount point");

    let mount = Mount::start(&mut helper("immutable"), &sandbox.mountpoint);
    helper("remount,rw").run().expect_error(1, "cannot become writable");
    mount.unmount();
}

#[test]
fn auto_unmount_clears_the_mount_of_a_killed_keeper() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    for flag in ["--ttl=1h", "--immutable"] {
        let mount = sandbox.mount(&["-o", "auto_unmount", flag]);
        kill_worker(&mount);
        warmfs().arg("upgrade").arg(&mount.path).succeed();
        assert_eq!(mount.read("file"), b"x");
        mount.crash();
        wait_until("it is cleared away", || !is_mounted(&sandbox.mountpoint));
    }
}

#[test]
fn stranger_in_the_proc_of_another_pid_namespace_is_not_taken_for_the_caller() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "text");
    let slow = sandbox.slow_source(SlowOptions::default());
    sandbox.write("stalled/file", "");
    slow.inject(Call::List, "stalled", Fault::Hang);
    // The reader gets the number that this process has outside.
    let script = r#""$1" mount slow mount --immutable --cache-dir=cache
        echo $(($2 - 1)) >/proc/sys/kernel/ns_last_pid; ls mount/stalled &
        until [[ -e kill ]]; do sleep 0.05; done; kill -KILL $!; wait $! || echo released
        until [[ -e healed ]]; do sleep 0.05; done; "$1" upgrade mount >&2; cat mount/file; "$1" unmount mount"#;
    let mut command = program("unshare");
    command.args(["--pid", "--kill-child", "bash", "-ec", script, "bash", WARMFS, &std::process::id().to_string()]);
    let job = command.current_dir(sandbox.path("")).start();
    wait_until("the read hangs", || slow.hung_calls() > 0);
    fs::write(sandbox.path("kill"), "").unwrap();
    wait_until("the reader is released", || job.stdout() == "released\n");
    slow.heal();
    fs::write(sandbox.path("healed"), "").unwrap();
    assert_eq!(job.finish().expect_code(0).stdout, "released\ntext");
}
