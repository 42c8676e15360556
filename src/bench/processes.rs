//! The processes that make up a loader: finding them, and making sure that none outlives the run.

use std::collections::{HashMap, HashSet};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use procfs::process::{Process, all_processes};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid};

use crate::source::namespace_pids;

#[derive(Clone)]
pub enum Processes {
    /// This process alone.
    Own,
    /// Everything below this process, except the children that it had before the loader, such as a shell's `>(tee)`.
    Descendants { earlier: HashSet<Pid> },
}

impl Processes {
    /// Whatever this process starts from now on, and whatever that starts, even once its parent has gone.
    pub fn adopt_descendants() -> anyhow::Result<Self> {
        set_child_subreaper(Some(getpid())).context("cannot become the parent of the loader's orphans")?;
        let earlier = Self::Descendants { earlier: HashSet::new() }.list()?.into_iter().collect();
        Ok(Self::Descendants { earlier })
    }

    /// By their numbers in our PID namespace, which need not be those in /proc.
    pub fn list(&self) -> anyhow::Result<Vec<Pid>> {
        let Self::Descendants { earlier } = self else { return Ok(vec![getpid()]) };
        let own = Process::myself().context("cannot find this process in /proc")?;
        let depth = namespace_pids(own.pid).len().saturating_sub(1);
        let mut children: HashMap<i32, Vec<i32>> = HashMap::new();
        // A process that cannot be read has just ended.
        let processes = all_processes().context("cannot list processes in /proc")?;
        for stat in processes.flatten().filter_map(|process: Process| process.stat().ok()) {
            children.entry(stat.ppid).or_default().push(stat.pid);
        }
        let in_our_namespace = |listed| match depth {
            0 => Pid::from_raw(listed),
            _ => Pid::from_raw(*namespace_pids(listed).get(depth)?),
        };
        let mut found = Vec::new();
        let mut unvisited = children.remove(&own.pid).unwrap_or_default();
        while let Some(listed) = unvisited.pop() {
            if let Some(pid) = in_our_namespace(listed).filter(|pid| !earlier.contains(pid)) {
                found.push(pid);
                unvisited.extend(children.remove(&listed).unwrap_or_default());
            }
        }
        Ok(found)
    }

    /// Sends `signal` to each once, and says whether all were gone within `patience`.
    pub fn end(&self, signal: Signal, patience: Duration) -> anyhow::Result<bool> {
        let deadline = Instant::now() + patience;
        let mut signalled = HashSet::new();
        loop {
            let remaining = self.list()?;
            if remaining.is_empty() || Instant::now() > deadline {
                return Ok(remaining.is_empty());
            }
            // Both calls fail harmlessly: for a process that has just gone, and for one that is not our child yet.
            for pid in remaining {
                if signalled.insert(pid) {
                    let _ = kill_process(pid, signal);
                }
                let _ = waitpid(Some(pid), WaitOptions::NOHANG);
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}
