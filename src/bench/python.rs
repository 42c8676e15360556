//! The user's own loader: runs driver.py under their interpreter, and relays what it tells to the recorder.
//!
//! The driver's standard input is a socket, on which it sends one JSON event a line. Its standard output is our
//! standard error. It stays in our process group, so that Ctrl-Z and a closing terminal reach it too.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, ExitStatus};
use std::thread;
use std::time::Duration;

use anyhow::{Context, anyhow};
use crossbeam_channel::Receiver;
use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use serde_json::{Number, json};

use super::mounts::Mounts;
use super::processes::Processes;
use super::recorder::Batch;
use super::spec::Spec;
use super::{Ending, Plan, SharedRecorder};

const DRIVER: &str = include_str!("driver.py");

/// How long a loader gets for each stage of ending: by itself, after SIGTERM, and after SIGKILL.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct PythonLoader {
    pub interpreter: OsString,
    /// `MODULE:FUNCTION`, as are the profilers.
    pub function: String,
    pub profilers: Vec<String>,
}

/// An exception in the user's code. It displays as one line; `text` is the whole of it.
#[derive(Debug, thiserror::Error)]
#[error("{summary}")]
pub struct Traceback {
    summary: String,
    pub text: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Event {
    /// The driver waits for a byte after this, an epoch, and a step with a `profile`: it must hold still to be measured.
    Built {
        build_ns: u64,
        length: Option<u64>,
    },
    EpochBegan(u64),
    IteratorReady(u64),
    Step {
        time_ns: u64,
        spec: Option<Spec>,
        profile: Option<BTreeMap<String, Number>>,
    },
    EpochEnded(u64),
    Finished(()),
    Interrupted(()),
    Failed {
        summary: String,
        traceback: String,
    },
}

/// The running interpreter.
pub struct Driver {
    pid: Pid,
    processes: Processes,
    /// Disconnects once the interpreter has ended.
    ended: Receiver<()>,
}

pub struct Events {
    socket: UnixStream,
    status: Receiver<ExitStatus>,
}

impl PythonLoader {
    pub(super) fn start(&self, plan: &Plan) -> anyhow::Result<(Driver, Events)> {
        let settings = json!({
            "function": self.function,
            "profilers": self.profilers,
            "is_profiled": !(self.profilers.is_empty() && plan.profilers.is_empty()),
            "epochs": plan.epochs,
            "steps_per_epoch": plan.steps_per_epoch,
            "sampling_frequency": plan.sampling_frequency,
        });
        let processes = Processes::adopt_descendants()?;
        let (socket, their_socket) = UnixStream::pair()?;
        let closer = socket.try_clone()?;
        let mut child = Command::new(&self.interpreter)
            .args(["-u", "-c", DRIVER, &settings.to_string()])
            .stdin(OwnedFd::from(their_socket))
            .stdout(io::stderr())
            .spawn()
            .with_context(|| format!("cannot run {}; name a Python with --interpreter", self.interpreter.display()))?;
        let pid = Pid::from_child(&child);
        let (status_sender, status) = crossbeam_channel::bounded(1);
        let (ended_sender, ended) = crossbeam_channel::bounded(0);
        thread::Builder::new().name("reaper".into()).spawn(move || {
            let _ = child.wait().map(|status| status_sender.send(status));
            // Forked workers hold the socket too, so the interpreter's death alone would not end the events.
            let _ = closer.shutdown(Shutdown::Read);
            drop(ended_sender);
        })?;
        Ok((Driver { pid, processes, ended }, Events { socket, status }))
    }
}

impl Driver {
    pub fn processes(&self) -> Processes {
        self.processes.clone()
    }

    /// Lets the interpreter clean up, as a DataLoader must to free shared memory, then ends all that is left.
    pub fn stop(self, should_interrupt: bool) {
        if should_interrupt && self.ended.try_recv().is_err_and(|error| error.is_empty()) {
            let _ = kill_process(self.pid, Signal::INT);
        }
        let _ = self.ended.recv_timeout(PATIENCE);
        let are_gone_after = |signal| self.processes.end(signal, PATIENCE).unwrap_or(false);
        if !are_gone_after(Signal::TERM) && !are_gone_after(Signal::KILL) {
            log::warn!("some of the loader's processes outlived SIGKILL; they may be waiting for a stalled filesystem");
        }
    }
}

impl Events {
    pub fn relay(self, shared: &SharedRecorder) -> anyhow::Result<Ending> {
        // A driver that cannot be answered has died, which the next read tells.
        let resume = || drop((&self.socket).write_all(b"."));
        let mut mounts = Mounts::default();
        for line in BufReader::new(&self.socket).lines().map_while(Result::ok) {
            let event = serde_json::from_str(&line).context("cannot understand the Python driver")?;
            let mut recorder = shared.lock();
            match event {
                Event::Built { build_ns, length } => {
                    recorder.built(build_ns, length)?;
                    drop(recorder);
                    mounts = Mounts::watch();
                    resume();
                }
                Event::EpochBegan(time_ns) => recorder.begin_epoch(time_ns),
                Event::IteratorReady(time_ns) => recorder.iterator_ready(time_ns),
                Event::Step { time_ns, spec, profile } => {
                    let is_waiting = profile.is_some();
                    recorder.step(time_ns, Batch::Python { new_spec: spec, profile: profile.unwrap_or_default() })?;
                    if is_waiting {
                        resume();
                    }
                }
                Event::EpochEnded(time_ns) => {
                    recorder.end_epoch(time_ns)?;
                    drop(recorder);
                    mounts.count_hits(shared);
                    resume();
                }
                Event::Finished(()) => return Ok(Ending::Finished),
                Event::Interrupted(()) => return Ok(Ending::Interrupted),
                Event::Failed { summary, traceback } => return Err(Traceback { summary, text: traceback }.into()),
            }
        }
        let progress = shared.lock().progress();
        let status = self.status.recv_timeout(PATIENCE).map_or("it closed our socket".into(), |it| it.to_string());
        Err(match progress.epoch {
            0 => anyhow!("the interpreter ended before the first epoch ({status}); --interpreter must be Python 3.8+"),
            epoch => anyhow!("the interpreter died in epoch {epoch}, step {} ({status})", progress.epoch_steps + 1),
        })
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        // Nobody listens any more: the driver's next event fails, and it exits.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
