//! `warmfs run`, and mounts that are made for a container or bound into one.

mod access;
mod containers;
mod directories;
mod jobs;
mod launchers;
mod lifetime;
mod ranks;
mod transparency;
mod watching;

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::process::Pid;

use crate::support::*;

const ROOT: User = User { uid: 0, gid: 0, groups: &[] };
const ALICE: User = User { uid: 4001, gid: 4001, groups: &[4100] };
/// Has no name, so fusermount3 refuses him.
const BOB: User = User { uid: 4003, gid: 4003, groups: &[4100] };

/// A cluster's node: `/dev/fuse` is open to all, `warmfs` is on `PATH`, and Alice owns only `home`.
struct Node {
    sandbox: Sandbox,
}

impl Node {
    fn new() -> Self {
        let sandbox = Sandbox::new();
        let device = sandbox.tmpfs("devices", "size=1m").join("fuse");
        mknodat(CWD, &device, FileType::CharacterDevice, Mode::empty(), makedev(10, 229)).unwrap();
        fs::set_permissions(&device, Permissions::from_mode(0o666)).unwrap();
        rustix::mount::mount_bind(&device, "/dev/fuse").unwrap();
        // The checkout may be closed to other users.
        let binary = sandbox.directory("bin").join("warmfs");
        fs::hard_link(WARMFS, &binary).unwrap_or_else(|_| copy_binary(&binary));
        chown(sandbox.directory("home"), Some(ALICE.uid), Some(ALICE.gid)).unwrap();
        chown(sandbox.directory("home/cache-4003"), Some(BOB.uid), Some(BOB.gid)).unwrap();
        let users = fs::read_to_string("/etc/passwd").unwrap();
        let alice = format!("alice:x:4001:4001::{}:/bin/bash\n", sandbox.path("home").display());
        fs::write(sandbox.path("passwd"), alice + &users).unwrap();
        rustix::mount::mount_bind(sandbox.path("passwd"), "/etc/passwd").unwrap();
        Self { sandbox }
    }

    /// In the sandbox, which is `$TOP`. Scripts may call `await NAME`, which returns after [`Node::release`].
    fn shell(&self, user: User, script: &str) -> Command {
        let (mut command, top) = (user.shell(script), self.sandbox.path("."));
        let top = top.canonicalize().unwrap();
        command.env("PATH", format!("{}/bin:/usr/bin:/bin:/usr/sbin", top.display())).env("TOP", &top);
        command.env("XDG_CACHE_HOME", top.join(format!("home/cache-{}", user.uid))).current_dir(top);
        command.env("BASH_FUNC_await%%", r#"() { until [[ -e $TOP/$1 || ! -e $TOP ]]; do sleep 0.05 || :; done; }"#);
        command
    }

    /// `warmfs run ARGUMENTS -- bash -c SCRIPT`.
    fn run(&self, user: User, arguments: &str, script: &str) -> Command {
        let mut command = self.shell(user, &format!(r#"exec warmfs run {arguments} -- bash -euo pipefail -c "$1""#));
        command.arg(script);
        command
    }

    /// Puts a script of this directory in `bin`.
    fn install(&self, name: &str) {
        fs::copy(format!("{}/tests/suite/run/{name}", env!("CARGO_MANIFEST_DIR")), self.sandbox.path("bin").join(name))
            .unwrap();
    }

    fn release(&self, name: &str) {
        fs::write(self.sandbox.path(name), "").unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.sandbox.path(name)).unwrap()
    }

    /// The living processes that descend from this node's commands.
    fn processes(&self) -> Vec<Pid> {
        processes_with("TOP", &self.sandbox.path(".").canonicalize().unwrap())
    }

    #[track_caller]
    fn expect_nothing_left(&self) {
        wait_until("every process of the run ends", || self.processes().is_empty());
        assert!(!is_mounted(&self.sandbox.source));
        let mounts = fs::read_to_string("/proc/thread-self/mounts").unwrap();
        assert!(!mounts.contains("warmfs-run-"), "{mounts}");
    }
}

#[track_caller]
fn await_line(job: &Process, line: &str) {
    wait_until(line, || {
        let stderr = job.stderr();
        assert!(!stderr.contains("error") && !stderr.contains("bash:"), "{stderr}");
        job.stdout().lines().any(|printed| printed == line)
    });
}

/// The stats that a script printed as its last output.
#[track_caller]
fn stats_in(output: &str) -> Stats {
    Stats(serde_json::from_str(&output[output.find('{').expect("stats were printed")..]).unwrap())
}

impl Drop for Node {
    /// The test's next node could not mount over a file that has been deleted.
    fn drop(&mut self) {
        let _ = rustix::mount::unmount("/etc/passwd", rustix::mount::UnmountFlags::DETACH);
    }
}
