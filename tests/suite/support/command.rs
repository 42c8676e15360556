//! Running programs with a time limit.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::sandbox;
use super::wait::{PATIENCE, poll};

pub const WARMFS: &str = env!("CARGO_BIN_EXE_warmfs");

const USER_SETTINGS: [&str; 8] = [
    "WARMFS_CACHE_DIR",
    "WARMFS_DISK_SIZE",
    "WARMFS_REMOTE",
    "WARMFS_SECRET_FILE",
    "WARMFS_TOKEN_FILE",
    "PFIO_HTTP_BEARER_TOKEN_PATH",
    "NOTIFY_SOCKET",
    "TMPDIR",
];

/// The binary under test.
pub fn warmfs() -> Command {
    program(WARMFS)
}

/// In a process of its own: another test's child could hold our descriptor, and keep the copy from running.
pub fn copy_binary(to: &Path) {
    program("cp").arg(WARMFS).arg(to).succeed();
}

/// Any program, without the settings, the cache or the secret of whoever runs the tests.
pub fn program(name: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(name);
    for variable in USER_SETTINGS {
        command.env_remove(variable);
    }
    let home = sandbox::home();
    command.env("XDG_CACHE_HOME", home.join("xdg-cache")).env("XDG_CONFIG_HOME", home.join("xdg-config"));
    command.env("LC_ALL", "C.UTF-8");
    command
}

/// A bash script that stops at its first error. Further arguments become `$1`, `$2` and so on.
pub fn shell(script: &str) -> Command {
    let mut command = program("bash");
    command.args(["-euo", "pipefail", "-c", script, "bash"]);
    command
}

/// Someone other than root. The ids need no entry in the user database.
#[derive(Clone, Copy, Debug)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: &'static [u32],
}

impl User {
    pub const NOBODY: User = User { uid: 65534, gid: 65534, groups: &[] };

    pub fn program(self, name: impl AsRef<OsStr>) -> Command {
        let groups: Vec<_> = self.groups.iter().chain([&self.gid]).map(u32::to_string).collect();
        let mut command = program("setpriv");
        let home = sandbox::home().join(format!("homes/{}", self.uid));
        command.env("XDG_CACHE_HOME", home.join("xdg-cache")).env("XDG_CONFIG_HOME", home.join("xdg-config"));
        command.args([format!("--reuid={}", self.uid), format!("--regid={}", self.gid)]);
        command.arg(format!("--groups={}", groups.join(","))).arg(name).current_dir("/");
        command
    }

    pub fn shell(self, script: &str) -> Command {
        let mut command = self.program("bash");
        command.args(shell(script).get_args());
        command
    }
}

pub trait Run {
    /// Starts the program in the background, with empty input.
    fn start(&mut self) -> Process;
    fn start_with_input(&mut self, input: &[u8]) -> Process;

    /// Runs the program to its end, whatever its exit status.
    #[track_caller]
    fn run(&mut self) -> Finished {
        self.start().finish()
    }

    /// Runs the program, which must succeed, and gives its standard output.
    #[track_caller]
    fn succeed(&mut self) -> String {
        self.run().expect_code(0).stdout
    }
}

impl Run for Command {
    #[track_caller]
    fn start(&mut self) -> Process {
        Process::spawn(self.stdin(Stdio::null()))
    }

    #[track_caller]
    fn start_with_input(&mut self, input: &[u8]) -> Process {
        let mut file: File = tempfile::tempfile().unwrap();
        file.write_all(input).unwrap();
        file.rewind().unwrap();
        Process::spawn(self.stdin(file))
    }
}

/// A running program. Dropping it kills its process group.
pub struct Process {
    child: Child,
    description: String,
    stdout: Capture,
    stderr: Capture,
}

impl Process {
    #[track_caller]
    fn spawn(command: &mut Command) -> Self {
        let description = format!("{:?} {:?}", command.get_program(), command.get_args().collect::<Vec<_>>());
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        // Another test's child may briefly hold a descriptor through which we wrote this program.
        let is_busy = |error: &io::Error| error.raw_os_error() == Some(libc::ETXTBSY);
        let spawned = poll(PATIENCE, || Some(command.spawn()).filter(|result| !result.as_ref().is_err_and(is_busy)));
        let mut child = match spawned.expect("the program stayed open for writing") {
            Ok(child) => child,
            Err(error) => panic!("cannot start {description}: {error}; scripts/setup installs what the tests need"),
        };
        let (stdout, stderr) = (Capture::of(child.stdout.take().unwrap()), Capture::of(child.stderr.take().unwrap()));
        Self { child, description, stdout, stderr }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// What it has printed so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    #[track_caller]
    pub fn finish(self) -> Finished {
        self.finish_within(PATIENCE)
    }

    /// Waits, as `$(…)` does, for the exit and for the end of the output.
    #[track_caller]
    pub fn finish_within(mut self, limit: Duration) -> Finished {
        let is_drained = || self.stdout.reader.is_finished() && self.stderr.reader.is_finished();
        let Some(status) = poll(limit, || self.child.try_wait().unwrap().filter(|_| is_drained())) else {
            panic!("{} did not finish in {limit:?}\n{}{}", self.description, self.stdout(), self.stderr());
        };
        Finished { description: self.description.clone(), status, stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_running() {
            let _ = kill_process_group(self.pid(), Signal::KILL);
            // A process inside a FUSE request outlives SIGKILL until the mount goes.
            poll(Duration::from_secs(2), || self.child.try_wait().unwrap());
        }
    }
}

struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn of(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let sink = bytes.clone();
        let reader = thread::spawn(move || {
            let mut chunk = [0; 8192];
            while let Ok(length @ 1..) = pipe.read(&mut chunk) {
                sink.lock().extend_from_slice(&chunk[..length]);
            }
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock()).into_owned()
    }
}

#[derive(Debug)]
pub struct Finished {
    description: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn expect_code(self, code: i32) -> Self {
        assert_eq!(self.status.code(), Some(code), "{}\n{}{}", self.description, self.stdout, self.stderr);
        self
    }

    /// The program exited with `code`, and its standard error holds `cause`.
    #[track_caller]
    pub fn expect_error(self, code: i32, cause: &str) -> Self {
        assert!(self.stderr.contains(cause), "{} did not say {cause:?}:\n{}", self.description, self.stderr);
        self.expect_code(code)
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.expect_code(0).stdout).expect("standard output is JSON")
    }
}

/// The living processes whose environment has this value: those that descend from a command which was given it.
pub fn processes_with(variable: &str, value: &Path) -> Vec<Pid> {
    let mark = format!("{variable}={}\0", value.display());
    let marked = |entry: std::fs::DirEntry| {
        String::from_utf8_lossy(&std::fs::read(entry.path().join("environ")).ok()?).contains(&mark).then_some(())?;
        Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)
    };
    std::fs::read_dir("/proc").unwrap().flatten().filter_map(marked).collect()
}
