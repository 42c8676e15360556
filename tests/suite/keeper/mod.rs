//! A mount outlives the process that answers its requests. docs/lifecycle.md states what these hold.

mod crashes;
mod storms;
mod successors;
mod timeouts;
mod upgrades;

use std::fs::File;
use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

/// Returns once a successor has been started, or the mount has ended.
#[track_caller]
pub fn end_worker(mount: &Mount, signal: Signal) {
    let worker = wait_for("there is a worker", || mount.find_worker());
    kill_process(worker, signal).unwrap();
    wait_until("it has a successor", || !mount.is_running() || mount.find_worker().is_some_and(|new| new != worker));
}

/// Returns once a successor answers.
#[track_caller]
pub fn kill_worker(mount: &Mount) {
    end_worker(mount, Signal::KILL);
    assert_eq!(mount.stats().0["pid"], mount.find_worker().unwrap().as_raw_pid());
}

fn upgrade(mount: &Mount, flags: &[&str]) -> Finished {
    warmfs().arg("upgrade").arg(&mount.path).args(flags).run()
}

/// Returns once the old worker has been told to retire.
fn upgrade_past_its_trial(sandbox: &Sandbox, mount: &Mount) -> Process {
    let flags = ["--cache-dir=other", "--log-file=new-log"];
    let old = mount.find_worker();
    let upgrading = sandbox.warmfs().arg("upgrade").arg(&mount.path).args(flags).start();
    wait_until("the trial is over", || {
        sandbox.path("other").exists() && (mount.children().len() == 1 || mount.find_worker() != old)
    });
    upgrading
}

/// A script that pauses at each `meet(NAME)`, until the test calls [`meet`].
fn script(sandbox: &Sandbox, text: &str) -> Command {
    let prelude = format!(
        "import errno, fcntl, mmap, os, sys, time\ndef meet(name):\n    print(name)\n    \
         while not os.path.exists({:?} + name): time.sleep(0.005)",
        sandbox.path("met-")
    );
    let mut command = program("/usr/bin/python3");
    command.args(["-u", "-c", &format!("{prelude}\n{text}")]).current_dir(sandbox.path(""));
    command
}

#[track_caller]
fn meet(sandbox: &Sandbox, script: &mut Process, name: &str, meanwhile: impl FnOnce()) {
    wait_until(name, || script.stdout().contains(name) || !script.is_running());
    assert!(script.is_running(), "{}", script.stderr());
    meanwhile();
    File::create(sandbox.path(format!("met-{name}"))).unwrap();
}

/// Whether anyone holds a lock of either kind.
fn is_locked(path: &Path) -> bool {
    let probe = "import fcntl, sys\nfor lock in fcntl.flock, fcntl.lockf: lock(open(sys.argv[1], 'r+'), 6)";
    let finished = program("/usr/bin/python3").args(["-c", probe]).arg(path).run();
    !finished.status.success() && finished.expect_error(1, "BlockingIOError").stdout.is_empty()
}
