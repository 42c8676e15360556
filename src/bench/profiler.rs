//! The built-in profilers: figures from /proc, summed over the loader's processes.

use std::collections::BTreeMap;

use anyhow::Context;
use procfs::ProcResult;
use procfs::process::Process;
use serde_json::Number;

use super::processes::Processes;

trait Profiler: Send {
    /// One process's share, in bytes.
    fn read(&self, process: &Process) -> ProcResult<u64>;

    /// The figure to report, given the sum of the shares.
    fn figure(&mut self, sum: u64) -> u64 {
        sum
    }
}

pub struct ProfilerKind {
    pub name: &'static str,
    create: fn() -> Box<dyn Profiler>,
}

pub static PROFILERS: [ProfilerKind; 4] = [
    ProfilerKind { name: "memory_uss", create: || Box::new(Memory(&["Private_Clean", "Private_Dirty"])) },
    ProfilerKind { name: "memory_pss", create: || Box::new(Memory(&["Pss"])) },
    ProfilerKind { name: "memory_swap", create: || Box::new(Memory(&["Swap"])) },
    ProfilerKind { name: "io_read_chars", create: || Box::new(ReadCharacters { reported: 0 }) },
];

/// The sum of these fields of `smaps_rollup`.
struct Memory(&'static [&'static str]);

impl Profiler for Memory {
    fn read(&self, process: &Process) -> ProcResult<u64> {
        let rollup = process.smaps_rollup()?.memory_map_rollup;
        Ok(rollup.iter().flat_map(|map| self.0.iter().filter_map(|field| map.extension.map.get(*field))).sum())
    }
}

/// Bytes that read calls returned since the last sample.
struct ReadCharacters {
    reported: u64,
}

impl Profiler for ReadCharacters {
    fn read(&self, process: &Process) -> ProcResult<u64> {
        Ok(process.io()?.rchar)
    }

    fn figure(&mut self, sum: u64) -> u64 {
        // The kernel moves a worker's count to the parent that reaps it. In between, the sum can dip.
        let fresh = sum.saturating_sub(self.reported);
        self.reported += fresh;
        fresh
    }
}

/// The profilers chosen for one run.
pub struct Profilers {
    chosen: BTreeMap<&'static str, Box<dyn Profiler>>,
    processes: Processes,
}

impl Profilers {
    pub fn new(kinds: &[&'static ProfilerKind], processes: Processes) -> Self {
        Self { chosen: kinds.iter().map(|kind| (kind.name, (kind.create)())).collect(), processes }
    }

    pub fn sample(&mut self) -> anyhow::Result<BTreeMap<String, Number>> {
        let mut figures = BTreeMap::new();
        if self.chosen.is_empty() {
            return Ok(figures);
        }
        let pids = self.processes.list()?;
        for (name, profiler) in &mut self.chosen {
            // Workers end at any moment, so only a reading that fails for every process is a fault.
            let shares =
                pids.iter().filter_map(|pid| profiler.read(&crate::source::process(pid.as_raw_pid() as u32)?).ok());
            let sum = shares.reduce(u64::saturating_add);
            let sum = sum.with_context(|| format!("/proc does not give {name} for the loader; leave it out"))?;
            figures.insert(name.to_string(), profiler.figure(sum).into());
        }
        Ok(figures)
    }
}
