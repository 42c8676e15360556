//! Handing a mount to another binary, in steps of which each can fail and leave the old one serving.
//!
//! The new binary first opens the caches with the new flags, beside the running worker. Then that worker retires,
//! and the new binary starts one. Once that is ready, the keeper executes the new binary too.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use super::assemble::Caches;
use super::child;
use super::exec::{Fd, Launch, Role};
use super::settings::{Parse, Plan};
use super::state::{Origin, State};
use crate::control::{self, Reply};
use crate::descriptors::memory_file;
use crate::fs::Handover;
use crate::fs::table::Table;
use crate::logging;
use crate::source::Source;

const TRIAL_PATIENCE: Duration = Duration::from_secs(30);
const KEEPER_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Deserialize, Serialize)]
pub struct Trial {
    origin: Origin,
    mounts: Vec<TrialMount>,
}

#[derive(Deserialize, Serialize)]
struct TrialMount {
    old: Plan,
    new: Plan,
    source_root: Fd,
    table: Fd,
}

impl Trial {
    fn new(state: &State, plans: &[Plan]) -> std::io::Result<Self> {
        let mut mounts = Vec::new();
        for (mount, new) in state.mounts.iter().zip(plans) {
            mounts.push(TrialMount {
                old: mount.plan.clone(),
                new: new.clone(),
                source_root: Fd(mount.source_root.0.try_clone()?),
                table: Fd(mount.table.0.try_clone()?),
            });
        }
        Ok(Self { origin: state.origin.clone(), mounts })
    }
}

/// What the new binary does to find out whether it can take over. It must leave the mount's state alone.
pub fn try_out(trial: Trial, parse: Parse) -> anyhow::Result<ExitCode> {
    logging::set_starting(true);
    let mut caches = None;
    for mount in trial.mounts {
        let settings = parse(&mount.new)?;
        settings.check_upgrade_from(&parse(&mount.old)?)?;
        if trial.origin == Origin::Own {
            settings.check_own_files()?;
        }
        settings.open_log()?;
        Table::check(&mount.table.0)?;
        let source = Arc::new(Source::from_root(mount.source_root.0, settings.source.clone())?);
        let caches = match &caches {
            Some(caches) => caches,
            None => &*caches.insert(Caches::open(&settings, true)?),
        };
        // Dropping it could wait for the source.
        std::mem::forget(caches.filesystem(&settings, &source, Handover::without_keeper()?, false)?);
    }
    // At once, without waiting for the threads that it has started.
    std::process::exit(0)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Trying(Pid),
    Retiring,
    Starting,
    /// The new worker serves, and the keeper is still the old binary.
    Serving,
}

/// The command that waits for the outcome.
#[derive(Deserialize, Serialize)]
pub struct Client {
    connection: Fd,
    warnings: String,
}

impl Client {
    pub fn new(connection: OwnedFd) -> Self {
        Self { connection: Fd(connection), warnings: String::new() }
    }

    pub fn confirm(self) {
        // A command that has gone needs no answer.
        let _ = control::send(UnixStream::from(self.connection.0), &Reply::Upgraded { warnings: self.warnings });
    }

    pub fn refuse(self, reason: &str) {
        let message = format!("cannot upgrade, so the mount goes on as it was: {reason}");
        log::warn!(target: logging::EVERY_TIME, "{message}");
        let _ = control::send(UnixStream::from(self.connection.0), &Reply::Failed(message));
    }
}

pub struct Upgrade {
    pub stage: Stage,
    pub client: Client,
    /// Whichever binary and plans are not in use: first the new ones, then the old.
    other: (OwnedFd, Vec<Plan>),
    trial_output: File,
    began: Instant,
}

impl Upgrade {
    /// Starts the trial, or tells the client why not.
    pub fn begin(state: &State, client: Client, binary: OwnedFd, flags: Vec<OsString>) -> Option<Self> {
        let mut plans: Vec<_> = state.mounts.iter().map(|mount| mount.plan.clone()).collect();
        for plan in &mut plans {
            // So that a mount which is upgraded for years keeps a short command line.
            plan.flags.retain(|flag| !flags.contains(flag));
            plan.flags.extend(flags.iter().cloned());
        }
        let start = || -> std::io::Result<_> {
            let trial = Trial::new(state, &plans)?;
            let output = memory_file("warmfs-trial")?;
            let mut launch = Launch::new(binary.as_fd(), Role::Trial, &trial)?;
            launch.leave_open(state.held().chain(state.trace.as_ref().map(|(_, file)| file)));
            launch.command.arg0("warmfs").arg("trial of an upgrade").stderr(output.try_clone()?);
            Ok((launch.spawn()?, output))
        };
        match start().context("the new binary cannot be started") {
            Ok((pid, trial_output)) => Some(Self {
                stage: Stage::Trying(pid),
                client,
                other: (binary, plans),
                trial_output,
                began: Instant::now(),
            }),
            Err(error) => {
                client.refuse(&format!("{error:#}"));
                None
            }
        }
    }

    pub fn note_serving(&mut self) {
        self.stage = Stage::Serving;
        self.began = Instant::now();
    }

    /// Whether the keeper has waited long enough for its own turn.
    pub fn is_keeper_late(&self) -> bool {
        self.stage == Stage::Serving && self.began.elapsed() > KEEPER_PATIENCE
    }

    /// Ends a trial that hangs. False if it did.
    pub fn is_in_time(&self) -> bool {
        match self.stage {
            Stage::Trying(pid) if self.began.elapsed() > TRIAL_PATIENCE => kill_process(pid, Signal::KILL).is_err(),
            _ => true,
        }
    }

    pub fn judge_trial(&mut self, status: ExitStatus) -> anyhow::Result<()> {
        let mut output = Vec::new();
        self.trial_output.rewind()?;
        (&self.trial_output).take(16 << 10).read_to_end(&mut output)?;
        let output = String::from_utf8_lossy(&output).into_owned();
        let last_words = output.lines().last().filter(|_| status.code().is_some());
        let reason =
            last_words.map_or_else(|| child::describe(status), |line| line.trim_start_matches("warmfs: ").into());
        ensure!(status.success(), reason);
        self.client.warnings = output;
        Ok(())
    }

    /// Puts the new binary and plans in use, or the old ones back.
    pub fn swap(&mut self, binary: &mut OwnedFd, state: &mut State) {
        std::mem::swap(binary, &mut self.other.0);
        for (mount, plan) in state.mounts.iter_mut().zip(&mut self.other.1) {
            std::mem::swap(&mut mount.plan, plan);
        }
    }
}
