//! What /proc tells of another process.

use std::path::PathBuf;
use std::sync::LazyLock;

use procfs::process::Process;

/// `None` if /proc is that of another PID namespace, where the number would name a stranger.
pub fn process_directory(id: u32) -> Option<PathBuf> {
    static IS_OURS: LazyLock<bool> = LazyLock::new(|| {
        // It lists our number in each namespace, from that of /proc down to ours.
        status_field("/proc/self".into(), "NSpid").is_none_or(|ids| ids.split_whitespace().count() == 1)
    });
    IS_OURS.then(|| format!("/proc/{id}").into())
}

pub fn process(id: u32) -> Option<Process> {
    Process::new_with_root(process_directory(id)?).ok()
}

/// One field of `/proc/TID/status`. Unlike `stat`, it is readable while the thread waits for us in exec.
pub fn process_status(tid: u32, field: &str) -> Option<String> {
    status_field(process_directory(tid)?, field)
}

fn status_field(directory: PathBuf, field: &str) -> Option<String> {
    let status = std::fs::read(directory.join("status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}
