//! Exit statuses, signals, and what is left afterwards.

use std::os::unix::process::ExitStatusExt;

use rustix::process::{Signal, kill_process, kill_process_group};

use super::*;

/// Prints the name of each signal as it comes, until SIGUSR2. Unlike a shell's trap, it merges none.
const LISTENER: &str = "
import os, signal
heard = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
print('ready', flush=True)
while (number := signal.sigwait(heard)) != signal.SIGUSR2:
    print(signal.Signals(number).name, flush=True)";

fn listener(node: &Node) -> Process {
    let job = node.shell(ALICE, r#"exec warmfs run source -- python3 -c "$1""#).arg(LISTENER).start();
    await_line(&job, "ready");
    job
}

/// While `warmfs run` is stopped the command takes its own signal, so that a second could not merge with it.
fn hear_directly(job: &Process, name: &str, send: impl FnOnce()) {
    job.signal(Signal::STOP);
    send();
    await_line(job, name);
    job.signal(Signal::CONT);
}

#[test]
fn exit_status_and_fatal_signal_are_the_commands() {
    let node = Node::new();
    for user in [ALICE, ROOT] {
        node.run(user, "source", "exit 42").run().expect_code(42);
        for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGKILL, libc::SIGPIPE, libc::SIGRTMIN() + 2] {
            assert_eq!(node.run(user, "source", &format!("kill -{signal} $$")).run().status.signal(), Some(signal));
        }
        node.shell(user, "warmfs run source -- no-such-program").run().expect_error(127, "no-such-program");
        node.shell(user, "warmfs run source -- ./home").run().expect_error(126, "./home");
    }
    node.expect_nothing_left();
}

#[test]
fn signals_to_run_reach_the_command() {
    let node = Node::new();
    let job = listener(&node);
    for (signal, name) in
        [(Signal::HUP, "SIGHUP"), (Signal::INT, "SIGINT"), (Signal::TERM, "SIGTERM"), (Signal::USR1, "SIGUSR1")]
    {
        job.signal(signal);
        await_line(&job, name);
    }
    job.signal(Signal::USR2);
    assert_eq!(job.finish().expect_code(0).stdout, "ready\nSIGHUP\nSIGINT\nSIGTERM\nSIGUSR1\n");
}

#[test]
fn signals_to_the_group_or_to_every_process_arrive_once() {
    let node = Node::new();
    let job = listener(&node);
    hear_directly(&job, "SIGHUP", || kill_process_group(job.pid(), Signal::HUP).unwrap());
    hear_directly(&job, "SIGTERM", || node.processes().into_iter().for_each(|pid| _ = kill_process(pid, Signal::TERM)));
    // Neither hides a later one to `run` alone. Signals are taken lowest first, so this one follows them.
    job.signal(Signal::WINCH);
    wait_until("the signals are taken", || {
        let status = fs::read_to_string(format!("/proc/{}/status", job.pid())).unwrap();
        status.contains("ShdPnd:\t0000000000000000")
    });
    job.signal(Signal::HUP);
    wait_until("the last signal arrives", || job.stdout().ends_with("SIGHUP\n"));
    job.signal(Signal::USR2);
    assert_eq!(job.finish().expect_code(0).stdout, "ready\nSIGHUP\nSIGTERM\nSIGHUP\n");
}

/// As in a container that is entered without a terminal: the ids of both read as 0.
#[test]
fn signals_arrive_once_where_the_session_and_group_began_outside_the_pid_namespace() {
    let node = Node::new();
    let script = r#"trap '' HUP; exec unshare --pid --fork --mount-proc warmfs run source -- python3 -c "$1""#;
    let job = node.shell(ROOT, script).arg(LISTENER).start();
    await_line(&job, "ready");
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", job.pid())).unwrap();
    let run = Pid::from_raw(children.trim().parse().unwrap()).unwrap();
    kill_process_group(job.pid(), Signal::HUP).unwrap();
    await_line(&job, "SIGHUP");
    kill_process(run, Signal::USR1).unwrap();
    await_line(&job, "SIGUSR1");
    kill_process(run, Signal::USR2).unwrap();
    assert_eq!(job.finish().expect_code(0).stdout, "ready\nSIGHUP\nSIGUSR1\n");
    node.expect_nothing_left();
}

#[test]
fn first_process_of_a_container_reaps_orphans() {
    let node = Node::new();
    let script = "orphan=$(sleep 0.1 >/dev/null & echo $!); while [[ -e /proc/$orphan ]]; do sleep 0.05; done; exit 7";
    let mut job = node.shell(ROOT, r#"unshare --pid --kill-child --mount-proc warmfs run source -- bash -c "$1""#);
    job.arg(script).run().expect_code(7);
}

#[test]
fn terminal_stays_the_commands_and_its_signals_arrive_once() {
    const TYPIST: &str = r"
import os, pty, signal, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execvp('warmfs', ['warmfs', 'run', 'source', '--', 'python3', '-c', 'open(\'/dev/tty\').readline()' + sys.argv[1]])
shown = b''
def expect(text):
    global shown
    while text not in shown:
        shown += os.read(terminal, 999)
os.write(terminal, b'\n')
expect(b'ready')
for key, name in (b'\x03', b'SIGINT'), (b'\x1c', b'SIGQUIT'):
    os.kill(pid, signal.SIGSTOP)
    os.write(terminal, key)
    expect(name)
    os.kill(pid, signal.SIGCONT)
os.kill(pid, signal.SIGUSR1)
expect(b'SIGUSR1')
os.kill(pid, signal.SIGUSR2)
expect(b'waited')
print(shown.count(b'SIGINT'), shown.count(b'SIGQUIT'), os.waitpid(pid, 0)[1])";
    let node = Node::new();
    assert_eq!(node.shell(ALICE, r#"python3 -c "$@""#).args([TYPIST, LISTENER]).succeed(), "1 1 0\n");
}

#[test]
fn last_checkpoint_is_saved_after_sigterm_to_every_process() {
    for user in [ALICE, ROOT] {
        let node = Node::new();
        chown(&node.sandbox.source, Some(user.uid), None).unwrap();
        let script = "trap 'echo told' TERM; echo ready; await save
            mkdir source/run; echo weights >source/run/last; stat -f -c %T source/run; exit 3";
        let job = node.run(user, "source --grace 0s", script).start();
        await_line(&job, "ready");
        for round in 1..=2 {
            node.processes().into_iter().for_each(|pid| _ = kill_process(pid, Signal::TERM));
            wait_until("the job is told", || job.stdout().matches("told").count() >= round);
        }
        node.release("save");
        assert!(job.finish().expect_code(3).stdout.contains("fuse"));
        assert_eq!(node.read("source/run/last"), "weights\n");
        node.expect_nothing_left();
    }
}

#[test]
fn sigkill_leaves_nothing() {
    let node = Node::new();
    node.sandbox.write("file", "text");
    let script = "exec 3<source/file; echo ready; exec sleep 300";
    let as_another = "exec setpriv --reuid 4001 bash -c 'echo ready; exec sleep 300'";
    for (user, script, is_to_group) in [(ALICE, script, false), (ALICE, script, true), (ROOT, as_another, false)] {
        let job = node.run(user, "source mount", script).start();
        await_line(&job, "ready");
        (if is_to_group { kill_process_group } else { kill_process })(job.pid(), Signal::KILL).unwrap();
        node.expect_nothing_left();
        assert_eq!(job.finish().status.signal(), Some(libc::SIGKILL));
    }
    assert_eq!(node.run(ALICE, "source", "cat source/file").succeed(), "text");
}

#[test]
fn children_that_outlive_the_command_keep_the_mount_but_not_its_output() {
    let node = Node::new();
    node.sandbox.write("file", "text");
    node.run(ALICE, "source", "(await go; cat source/file; stat -f -c %T source) &>home/late &").succeed();
    node.release("go");
    node.expect_nothing_left();
    assert!(node.read("home/late").starts_with("textfuse"), "{}", node.read("home/late"));
}

#[test]
fn job_reads_on_after_its_daemon_crashes() {
    let node = Node::new();
    node.sandbox.write("file", "one\ntwo\n");
    let script = r#"exec 3<source/file; head -c 4 <&3; cd source
        kill -KILL "$(warmfs stats . --json | python3 -c 'import json; print(json.load(open(0))["pid"])')"
        cat - file <&3; until warmfs stats . --json | grep '"restarts": 1' >/dev/null; do sleep 0.05; done"#;
    for (user, arguments) in [(ALICE, "source"), (ALICE, "source --immutable"), (ROOT, "source")] {
        let finished = node.run(user, arguments, script).run().expect_error(0, "last restart");
        assert_eq!(finished.stdout, "one\ntwo\none\ntwo\n");
        node.expect_nothing_left();
    }
}
