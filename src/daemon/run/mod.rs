//! `warmfs run`: a command that sees some directories through the cache, at their own paths.
//!
//! The first rank of a job starts a keeper, and makes a namespace with the mounts ([`setup`]). Further ranks enter that
//! namespace ([`job`]). In each rank this process stands in for the command ([`relay`]): it is here so that the summary
//! and the trace are complete, and pending blocks stored, before the shell or the scheduler goes on.

mod directories;
mod inherited;
mod job;
mod namespace;
mod relay;
mod setup;
mod staging;
mod witness;

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::Context;
use nix::sys::signal::{SigSet, Signal};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getpid, waitpid};
use serde::{Deserialize, Serialize};

use directories::Directory;
pub use directories::canonical as canonical_directory;
use job::{Job, Standing};
use namespace::Namespace;
use relay::Relay;
use setup::NewKeeper;

use super::child::wait_for_exit;
use super::detach;
use super::exec::{die_with, fork};
use super::keeper::ranks::{FromRank, Handoff, ToRank};
use super::link::Link;
use super::settings::Parse;
use crate::control::{Connection, RunDetails};
use crate::fuse::device;
use crate::stats::{self, Snapshot};
use crate::{logging, signals, trace};

/// A mount that is still in use this long after the command has ended serves children that it has left.
const STRAGGLER_PATIENCE: Duration = Duration::from_secs(1);
/// Longer than a keeper takes to flush.
const FLUSH_PATIENCE: Duration = Duration::from_secs(30);
/// For the keeper and the worker to answer, and longer than the keeper waits for late ranks.
const ANSWER_PATIENCE: Duration = Duration::from_secs(5);

pub struct Run {
    /// Canonical, as are the writable ones.
    pub directories: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    pub flags: Vec<OsString>,
    pub job: Option<String>,
    pub lookahead: bool,
    pub command: Command,
}

pub struct Outcome {
    status: ExitStatus,
    /// Only the last rank of a job has one.
    pub summary: Option<Summary>,
}

pub struct Summary {
    pub stats: Snapshot,
    pub wall_time: Duration,
    pub flags: stats::Flags,
}

/// From the command's process to us.
#[derive(Deserialize, Serialize)]
enum Progress {
    /// Carries the namespaces, which keep the mounts until we have their stats.
    Entered,
    CannotExecute,
}

/// One rank's tie to the keeper of its job.
struct Rank {
    keeper: Link,
    /// `None` in the first rank, which makes them.
    namespaces: Option<Vec<OwnedFd>>,
    /// The keeper, if it is our child.
    child: Option<Pid>,
}

impl Run {
    pub fn run(mut self, parse: Parse) -> anyhow::Result<Outcome> {
        let inherited_descriptors = detach::open_descriptors();
        drop(device::open()?);
        let directories = directories::plan(&self.directories, &self.writable, &self.flags, parse)?;
        if let Some(path) = &directories[0].settings.trace {
            let is_replaceable = trace::own_output::check_replaceable(path);
            is_replaceable.with_context(|| format!("cannot write the trace {}", path.display()))?;
        }
        let plans: Vec<_> = directories.iter().map(|directory| directory.plan.clone()).collect();
        let job = Job::of_this_process(self.job.as_deref(), &plans)?;
        let standing = job.as_ref().map_or(Ok(Standing::First(None)), Job::join_or_begin)?;

        let users_mask = SigSet::thread_get_mask()?;
        let signals = signals::Queue::new(&SigSet::all())?;
        let details = self.details(job.is_some());
        let rank = match standing {
            Standing::Joined { keeper, namespaces } => Rank { keeper, namespaces: Some(namespaces), child: None },
            Standing::First(listener) => {
                let (keeper, first_rank) = Link::pair()?;
                let (details, job) = (details.clone(), job.as_ref());
                let new = NewKeeper { directories: &directories, details, job, first_rank, listener, parse };
                Rank { keeper, namespaces: None, child: start_keeper(new)? }
            }
        };
        let (progress, theirs) = Link::pair()?;
        let parent = getpid();
        let child = fork(|| {
            die_with(parent)?;
            users_mask.thread_set_mask()?;
            let Some(namespaces) = rank.enter(&directories)? else { return Ok(ExitCode::FAILURE) };
            // New credentials have cleared it.
            die_with(parent)?;
            if self.lookahead {
                crate::lookahead::inject(&mut self.command)?;
            }
            theirs.send_with(&Progress::Entered, &namespaces.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
            let code = execute(&mut self.command);
            theirs.tell(&Progress::CannotExecute);
            Ok(code)
        })?;
        drop(theirs);

        let is_in_pipeline = relay::is_in_pipeline();
        // A pipe must end, and a lock be released, when the command closes it.
        // SAFETY: nothing in this process owns them.
        unsafe { detach::close(&inherited_descriptors) };
        // If this fails, they close when the command has ended.
        let _ = detach::silence_input_and_output();
        let status = Relay::new(child, &signals, is_in_pipeline)?.run()?;
        // So that a flush can be interrupted.
        SigSet::from(Signal::SIGINT).thread_unblock()?;

        let summary = rank.leave(&progress).map(|(stats, wall_time)| Summary {
            stats,
            wall_time,
            flags: directories[0].settings.flags_in_force(Some(&details)),
        });
        Ok(Outcome { status, summary })
    }

    fn details(&self, is_shared: bool) -> RunDetails {
        let program = self.command.get_program().to_string_lossy().into_owned();
        RunDetails { program, job: self.job.clone(), is_shared, lookahead: self.lookahead }
    }
}

/// Gives its pid if it is our child. A shared one is not, since whoever ends a rank may end all its descendants.
fn start_keeper(new: NewKeeper) -> anyhow::Result<Option<Pid>> {
    if new.listener.is_none() {
        return fork(|| new.keep()).map(Some);
    }
    let intermediate = fork(|| {
        if let Some(job) = new.job {
            job.use_launchers_cpus();
        }
        fork(|| new.keep())?;
        Ok(ExitCode::SUCCESS)
    })?;
    waitpid(Some(intermediate), WaitOptions::empty())?;
    Ok(None)
}

/// Returns only if it cannot, with the status that a shell gives then.
fn execute(command: &mut Command) -> ExitCode {
    let restore = || {
        inherited::restore();
        Ok(())
    };
    // SAFETY: this is the only thread.
    let error = unsafe { command.pre_exec(restore) }.exec();
    let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
    logging::complain(anyhow::Error::new(error).context(format!("cannot run {}", command.get_program().display())));
    ExitCode::from(code)
}

impl Rank {
    /// Moves this process into the job's namespaces, and gives them. `None` if the keeper has failed, and said why.
    fn enter(&self, directories: &[Directory]) -> anyhow::Result<Option<Vec<OwnedFd>>> {
        let working_directory = std::env::current_dir().ok();
        let is_cached = |path: &PathBuf| directories.iter().any(|directory| path.starts_with(directory.path()));
        let namespaces = match &self.namespaces {
            None => setup::make_namespace(directories, &self.keeper)?,
            Some(namespaces) => {
                let before = namespace::Place::of("/proc/self/cwd".as_ref())?;
                Namespace::join(namespaces).context("cannot join the first rank of this job")?;
                // One that was removed, or lies below a closed directory, has no path that we can follow.
                if working_directory.as_ref().is_none_or(|path| std::env::set_current_dir(path).is_err()) {
                    rustix::process::fchdir(&before.0).context("cannot enter the working directory again")?;
                }
                Some(namespaces.iter().map(OwnedFd::try_clone).collect::<io::Result<_>>()?)
            }
        };
        // One that was entered before the mount still points below it.
        if let Some(path) = working_directory.filter(|path| namespaces.is_some() && is_cached(path)) {
            std::env::set_current_dir(&path).with_context(|| format!("cannot enter {} again", path.display()))?;
        }
        Ok(namespaces)
    }

    /// The last rank takes the stats and the job's wall time, lets the mounts go, and waits until they have ended.
    fn leave(self, progress: &Link) -> Option<(Snapshot, Duration)> {
        drop(self.namespaces);
        let hear = || progress.is_ready(Duration::ZERO).then(|| progress.receive()).flatten();
        let Some((Some(Progress::Entered), namespaces)) = hear() else {
            drop(self.keeper);
            if let Some(keeper) = self.child {
                await_exit(keeper, 2 * STRAGGLER_PATIENCE);
            }
            return None;
        };
        let has_executed = hear().is_none();

        self.keeper.tell(&FromRank::Leave);
        let answer = self.keeper.is_ready(ANSWER_PATIENCE).then(|| self.keeper.receive()).flatten();
        let Some((Some(ToRank::Last(handoff)), _)) = answer else { return None };
        let stats = if has_executed { final_stats(&handoff) } else { None };
        drop(namespaces);
        let is_ending = self.keeper.is_ready(STRAGGLER_PATIENCE);
        drop(self.keeper);
        if is_ending && let Some(keeper) = Pid::from_raw(handoff.keeper) {
            await_exit(keeper, FLUSH_PATIENCE);
        }
        Some((stats?, handoff.wall_time))
    }
}

fn final_stats(handoff: &Handoff) -> Option<Snapshot> {
    let connection = Connection::to_own_socket(&handoff.control_socket_name)?;
    connection.with_patience(ANSWER_PATIENCE).and_then(Connection::stats).ok()
}

fn await_exit(keeper: Pid, patience: Duration) {
    if wait_for_exit(keeper, patience) {
        // It need not be our child.
        let _ = waitpid(Some(keeper), WaitOptions::NOHANG);
    }
}

impl Outcome {
    /// Dies of the signal that the command died of, or else gives its exit status.
    pub fn exit_likewise(&self) -> ExitCode {
        let Some(signal) = self.status.signal() else { return ExitCode::from(self.status.code().unwrap_or(1) as u8) };
        // The command's core is the one worth having.
        let _ = rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        signals::take_default_action(signal);
        ExitCode::from(128 + signal as u8)
    }
}
