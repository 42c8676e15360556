//! What the process limit and the cgroup leave for the daemon. It shares both with the job, which comes first.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit, getuid};

/// The daemon takes one part in this many of the tasks that could still be started.
const SHARE: u64 = 2;
/// With fewer, one stalled backend would stop the others.
const FEWEST_THREADS: u64 = 16;
/// More than any backend can use.
const MOST_THREADS: u64 = 4096;

/// How many threads the whole daemon may have.
pub fn max_threads() -> usize {
    static MAX_THREADS: LazyLock<u64> = LazyLock::new(|| {
        let rooms = [room_under_process_limit(), Cgroups::own().room_for_tasks()];
        let room = rooms.into_iter().flatten().min().unwrap_or(u64::MAX);
        (room / SHARE).clamp(FEWEST_THREADS, MOST_THREADS)
    });
    *MAX_THREADS as usize
}

/// The bytes that the daemon and its job may use together, if a cgroup limits them.
pub fn memory_limit() -> Option<u64> {
    Cgroups::own().memory_limit()
}

/// The lower of `ulimit -d` and `-v`, which count what is mapped, touched or not.
pub fn address_space_limit() -> Option<u64> {
    [Resource::Data, Resource::As].into_iter().filter_map(|limit| getrlimit(limit).current).min()
}

/// `ulimit -u` counts every thread of the user on this machine.
fn room_under_process_limit() -> Option<u64> {
    let limit = getrlimit(Resource::Nproc).current?;
    // Counting costs a call for each process, and would hardly change the outcome.
    if limit > 2 * SHARE * MOST_THREADS {
        return None;
    }
    Some(limit.saturating_sub(threads_of_this_user()))
}

fn threads_of_this_user() -> u64 {
    let mut threads = 0;
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let is_process = entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit);
        if is_process
            && let Ok(tasks) = entry.path().join("task").metadata()
            && tasks.uid() == getuid().as_raw()
        {
            // A directory has two links, and one for each directory in it.
            threads += tasks.nlink().saturating_sub(2);
        }
    }
    threads
}

/// The cgroups of a process, of either version.
struct Cgroups {
    /// As /proc/PID/cgroup has it: `ID:CONTROLLERS:PATH` in each line.
    membership: String,
    mounted_at: PathBuf,
}

impl Cgroups {
    fn own() -> Self {
        let membership = std::fs::read("/proc/self/cgroup").unwrap_or_default();
        Self { membership: String::from_utf8_lossy(&membership).into_owned(), mounted_at: "/sys/fs/cgroup".into() }
    }

    /// The cgroup and all above it, since a limit on any of them holds. A container has only the top one.
    fn directories(&self, controller: &str) -> Vec<PathBuf> {
        let mut directories = Vec::new();
        for line in self.membership.lines() {
            let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
            if controllers.is_empty() || controllers.split(',').any(|name| name == controller) {
                let hierarchy = self.mounted_at.join(controllers);
                let path = Path::new(path.trim_start_matches('/'));
                directories.extend(path.ancestors().map(|ancestor| hierarchy.join(ancestor)));
            }
        }
        directories
    }

    fn room_for_tasks(&self) -> Option<u64> {
        let room = |directory: &PathBuf| {
            let limit = read_number(directory, "pids.max")?;
            Some(limit.saturating_sub(read_number(directory, "pids.current").unwrap_or(0)))
        };
        self.directories("pids").iter().filter_map(room).min()
    }

    fn memory_limit(&self) -> Option<u64> {
        // Version 1 spells "no limit" as a number near 2^63.
        const UNLIMITED: u64 = 1 << 62;
        let files = ["memory.max", "memory.high", "memory.limit_in_bytes"];
        let directories = self.directories("memory");
        let limits = directories.iter().flat_map(|directory| files.map(|file| read_number(directory, file)));
        limits.flatten().filter(|limit| *limit < UNLIMITED).min()
    }
}

/// `None` if there is no such file, or it says `max`.
fn read_number(directory: &Path, file: &str) -> Option<u64> {
    std::fs::read_to_string(directory.join(file)).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The room for tasks, and the memory limit.
    fn limits(membership: &str, files: &[(&str, &str)]) -> (Option<u64>, Option<u64>) {
        let top = tempfile::tempdir().unwrap();
        for (name, text) in files {
            std::fs::create_dir_all(top.path().join(name).parent().unwrap()).unwrap();
            std::fs::write(top.path().join(name), format!("{text}\n")).unwrap();
        }
        let cgroups = Cgroups { membership: membership.into(), mounted_at: top.path().into() };
        (cgroups.room_for_tasks(), cgroups.memory_limit())
    }

    #[test]
    fn tightest_limit_of_a_cgroup_and_those_above_it_holds() {
        let files = [
            ("job/pids.max", "100"),
            ("job/pids.current", "70"),
            ("job/memory.max", "4096"),
            ("job/step/pids.max", "50"),
            ("job/step/memory.max", "max"),
            ("other/memory.max", "1"),
        ];
        assert_eq!(limits("0::/job/step\n", &files), (Some(30), Some(4096)));
    }

    #[test]
    fn version_1_is_read_even_where_a_container_has_only_its_own_cgroup() {
        let membership = "8:pids:/docker/a\n4:memory:/docker/a\n0::/\n";
        let limited = [("pids/pids.max", "64"), ("memory/memory.limit_in_bytes", "8192")];
        assert_eq!(limits(membership, &limited), (Some(64), Some(8192)));
        let unlimited = [("pids/pids.max", "max"), ("memory/memory.limit_in_bytes", "9223372036854771712")];
        assert_eq!(limits(membership, &unlimited), (None, None));
    }
}
