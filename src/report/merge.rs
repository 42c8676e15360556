//! Puts traces on one timeline. A first pass finds each one's clock; a second copies its events.
//!
//! warmfs and pytorch-pfn-extras count CLOCK_MONOTONIC, torch.profiler the wall clock, and the pair
//! of readings in a warmfs trace links the two. The result counts from its own first event and says
//! when that was in `baseTimeNanoseconds`, as torch.profiler does, so it can be merged again.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::event::{Event, identifier};
use super::output::Output;
use super::reader;
use crate::clock;
use crate::text::required_whole;
use crate::trace::own_output::MERGED_START;

/// 2001 on the wall clock, and 32 years of uptime on the other.
const EARLIEST_WALL_NS: i128 = 1_000_000_000_000_000_000;
const MAX_PROCESSES: usize = 100_000;
const MAX_PID_LENGTH: usize = 256;
/// Above the kernel's largest process and thread id.
const FIRST_SPARE_PID: u32 = 10_000_000;

#[derive(Clone, Copy, Deserialize)]
struct ClockPair {
    #[serde(deserialize_with = "required_whole")]
    monotonic_ns: i64,
    #[serde(deserialize_with = "required_whole")]
    wall_ns: i64,
}

#[derive(Default)]
struct Process {
    pid: u32,
    named: bool,
}

struct Input<'a> {
    path: &'a Path,
    /// By their `pid` as written.
    processes: BTreeMap<String, Process>,
    /// The first start and the last end, on its own clock.
    extent_ns: Option<(i128, i128)>,
    pair: Option<ClockPair>,
    /// What turns its times into the wall clock's, once that is known.
    to_wall_ns: Option<i128>,
}

/// Writes the merged trace, and returns warnings.
pub fn merge(paths: &[PathBuf], destination: &Path) -> anyhow::Result<Vec<String>> {
    let mut output = Output::create(destination, paths)?;
    let mut warnings = Vec::new();
    let mut inputs = paths.iter().map(|path| Input::survey(path, &mut warnings)).collect::<Result<Vec<_>, _>>()?;
    link_clocks(&mut inputs, &mut warnings);
    warn_of_strays(&inputs, &mut warnings);
    separate_processes(&mut inputs);
    if destination.extension().is_some_and(|extension| extension == "gz") {
        let mut compressed = GzEncoder::new(&mut output, Compression::fast());
        write(&inputs, &mut compressed)?;
        compressed.finish()?;
    } else {
        write(&inputs, &mut output)?;
    }
    output.finish()?;
    Ok(warnings)
}

impl ClockPair {
    fn to_wall_ns(self) -> i128 {
        i128::from(self.wall_ns) - i128::from(self.monotonic_ns)
    }
}

impl<'a> Input<'a> {
    fn survey(path: &'a Path, warnings: &mut Vec<String>) -> anyhow::Result<Self> {
        let is_stream = path.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir());
        ensure!(!is_stream, "{} is not a regular file; save it to one, since merging reads it twice", path.display());
        let mut input = Self { path, processes: BTreeMap::new(), extent_ns: None, pair: None, to_wall_ns: None };
        let envelope =
            reader::read(path, |event| input.note(event).with_context(|| format!("cannot merge {}", path.display())))?;
        if envelope.cut_off {
            warnings.push(reader::cut_off_warning(path));
        }
        // torch.profiler wrote plain wall-clock times before it had a base.
        let is_wall = input.extent_ns.is_some_and(|(_, last)| last >= EARLIEST_WALL_NS);
        let own_pair = input.pair.map(ClockPair::to_wall_ns);
        input.to_wall_ns = if is_wall { Some(0) } else { envelope.base_time_ns.map(i128::from).or(own_pair) };
        Ok(input)
    }

    fn note(&mut self, event: &Event) -> anyhow::Result<()> {
        if !self.processes.contains_key(event.process()) {
            ensure!(self.processes.len() < MAX_PROCESSES, "it has more than {MAX_PROCESSES} processes");
            ensure!(event.process().len() <= MAX_PID_LENGTH, "it has a `pid` of more than {MAX_PID_LENGTH} bytes");
            self.processes.insert(event.process().to_owned(), Process::default());
        }
        match (event.is_metadata(), &*event.name, event.ts) {
            (true, "warmfs_clock", _) => self.pair = self.pair.or(event.args()),
            (true, "process_name", _) => self.processes.entry(event.process().to_owned()).or_default().named = true,
            (false, _, Some(start)) => {
                let start = i128::from(start.nanoseconds);
                let end = start + i128::from(event.dur.map_or(0, |duration| duration.nanoseconds));
                let (first, last) = self.extent_ns.unwrap_or((start, end));
                self.extent_ns = Some((first.min(start), last.max(end)));
            }
            _ => {}
        }
        Ok(())
    }

    fn common_extent_ns(&self) -> Option<(i128, i128)> {
        let shift = self.to_wall_ns.unwrap_or(0);
        self.extent_ns.map(|(first, last)| (first + shift, last + shift))
    }
}

/// A monotonic trace without a pair of readings borrows the one taken nearest to its start.
fn link_clocks(inputs: &mut [Input], warnings: &mut Vec<String>) {
    if inputs.iter().all(|input| input.to_wall_ns.is_none()) {
        return;
    }
    let pairs: Vec<ClockPair> = inputs.iter().filter_map(|input| input.pair).collect();
    for input in inputs.iter_mut().filter(|input| input.to_wall_ns.is_none()) {
        let Some((first, _)) = input.extent_ns else { continue };
        let nearest = pairs.iter().copied().min_by_key(|pair| first.abs_diff(pair.monotonic_ns.into()));
        let pair = nearest.unwrap_or_else(|| {
            warnings.push(format!(
                "no warmfs trace links the clock of {} to the wall clock; assuming this machine, since its last boot",
                input.path.display()
            ));
            ClockPair { monotonic_ns: clock::monotonic_ns() as i64, wall_ns: clock::wall_ns() as i64 }
        });
        input.to_wall_ns = Some(pair.to_wall_ns());
    }
}

fn warn_of_strays(inputs: &[Input], warnings: &mut Vec<String>) {
    let extents: Vec<_> = inputs.iter().filter_map(|input| Some((input.path, input.common_extent_ns()?))).collect();
    for (path, (first, last)) in &extents {
        let overlapping = extents.iter().filter(|(_, other)| other.0 <= *last && *first <= other.1).count();
        if overlapping == 1 && extents.len() > 1 {
            warnings.push(format!("{} overlaps no other trace in time; is it from the same run?", path.display()));
        }
    }
}

/// No two inputs share a process: two tracers' spans on one thread need not nest, and Perfetto drops
/// those that do not. The first input to use a pid keeps it.
fn separate_processes(inputs: &mut [Input]) {
    let (mut used, mut spare) = (HashSet::new(), FIRST_SPARE_PID);
    for (written, process) in inputs.iter_mut().flat_map(|input| &mut input.processes) {
        process.pid = written.parse().unwrap_or(spare);
        while !used.insert(process.pid) {
            (process.pid, spare) = (spare, spare + 1);
        }
    }
}

fn write(inputs: &[Input], output: impl Write) -> anyhow::Result<()> {
    let mut output = BufWriter::with_capacity(1 << 20, output);
    let on_wall_clock = inputs.iter().filter(|input| input.to_wall_ns.is_some());
    let base_ns = on_wall_clock.filter_map(Input::common_extent_ns).map(|(first, _)| first).min();
    let base = base_ns.map(|base_ns| format!("\"baseTimeNanoseconds\":{base_ns},")).unwrap_or_default();
    write!(output, "{MERGED_START}\"displayTimeUnit\":\"ms\",{base}\"traceEvents\":[")?;
    let mut separator = "\n";
    for (index, input) in inputs.iter().enumerate() {
        let file_name = input.path.file_name().unwrap_or_default().to_string_lossy();
        for (written, process) in input.processes.iter().filter(|(_, process)| !process.named) {
            let args = json!({"name": format!("{file_name} {}", written.trim_matches('"'))});
            let event = json!({"name": "process_name", "ph": "M", "pid": process.pid, "tid": 0, "args": args});
            write!(output, "{}{event}", std::mem::replace(&mut separator, ",\n"))?;
        }
        let shift_ns = input.to_wall_ns.unwrap_or(0) - base_ns.unwrap_or(0);
        reader::read(input.path, |event| {
            // A trace that is still running may have gained a process since the survey.
            let Some(process) = input.processes.get(event.process()) else { return Ok(()) };
            output.write_all(std::mem::replace(&mut separator, ",\n").as_bytes())?;
            Ok(copy(event, process.pid, shift_ns, index as u64, &mut output)?)
        })?;
    }
    output.write_all(b"\n]}\n")?;
    Ok(output.flush()?)
}

/// Writes the event on one line as it stands, but for its time, process and flow id.
fn copy(event: &Event, pid: u32, shift_ns: i128, input_index: u64, output: &mut impl Write) -> io::Result<()> {
    let time = event.ts.map(|time| {
        let shifted = i128::from(time.nanoseconds) + shift_ns;
        let shifted = if event.is_metadata() { shifted.max(0) } else { shifted };
        let sign = if shifted < 0 { "-" } else { "" };
        (time.raw, format!("{sign}{}.{:03}", shifted.abs() / 1000, shifted.abs() % 1000))
    });
    // Every rank numbers its arrows from one, and they would join up across files.
    let id = event.id.and_then(|raw| {
        let number: u32 = identifier(Some(raw)).parse().ok()?;
        Some((raw, (u64::from(number) + (input_index << 32)).to_string()))
    });
    let mut edits = [time, id, event.pid.map(|raw| (raw, pid.to_string()))];
    let offset = |raw: &RawValue| raw.get().as_ptr().addr() - event.text.as_ptr().addr();
    edits.sort_unstable_by_key(|edit| edit.as_ref().map(|(raw, _)| offset(raw)));
    let mut copied = 0;
    if event.pid.is_none() {
        write!(output, "{{\"pid\":{pid},")?;
        copied = 1;
    }
    for (raw, replacement) in edits.into_iter().flatten() {
        write_unbroken(&event.text[copied..offset(raw)], output)?;
        output.write_all(replacement.as_bytes())?;
        copied = offset(raw) + raw.get().len();
    }
    write_unbroken(&event.text[copied..], output)
}

/// No JSON string holds a line break, so the white space around one is never content.
fn write_unbroken(json: &[u8], output: &mut impl Write) -> io::Result<()> {
    json.split(|&byte| byte == b'\n').try_for_each(|line| output.write_all(line.trim_ascii()))
}
