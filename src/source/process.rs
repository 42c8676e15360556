//! What /proc tells of another process.

use std::fmt::Display;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::LazyLock;

use procfs::process::Process;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// Whether /proc is that of an outer PID namespace, where each of our numbers names a stranger.
pub fn is_proc_foreign() -> bool {
    static IS_FOREIGN: LazyLock<bool> = LazyLock::new(|| namespace_pids("self").len() > 1);
    *IS_FOREIGN
}

/// The numbers of the process that /proc has as `name`: one in each PID namespace, from that of /proc down to its own.
pub fn namespace_pids(name: impl Display) -> Vec<i32> {
    let pids = status_field(format!("/proc/{name}/status").into(), "NSpid").unwrap_or_default();
    pids.split_whitespace().flat_map(str::parse).collect()
}

/// In a foreign /proc only a process can be found, not its other threads, and only from Linux 5.3.
pub fn process_directory(id: u32) -> Option<PathBuf> {
    if !is_proc_foreign() {
        return Some(format!("/proc/{id}").into());
    }
    let process = pidfd_open(Pid::from_raw(id.try_into().ok()?)?, PidfdFlags::empty()).ok()?;
    Some(format!("/proc/{}", status_field(format!("/proc/self/fdinfo/{}", process.as_raw_fd()).into(), "Pid")?).into())
}

pub fn process(id: u32) -> Option<Process> {
    Process::new_with_root(process_directory(id)?).ok()
}

/// One field of `/proc/TID/status`. Unlike `stat`, it is readable while the thread waits for us in exec.
pub fn process_status(tid: u32, field: &str) -> Option<String> {
    status_field(process_directory(tid)?.join("status"), field)
}

/// The name in such a file is any bytes, which procfs refuses.
fn status_field(path: PathBuf, field: &str) -> Option<String> {
    let status = std::fs::read(path).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}
