//! `warmfs run`: a keeper for each directory, and a command that alone sees their mounts.
//!
//! The command's process makes a namespace, mounts there, and passes each connection out to its keeper. The keepers
//! stay outside, where they see the real source and its real owners, and end when the namespace does. This process
//! stands in for the command: it passes signals on, and exits as the command did.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal};
use nix::unistd::ForkResult;
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getpid, waitpid};
use serde::{Deserialize, Serialize};

use super::exec::die_with;
use super::keeper::{Events, Keeper, Ties};
use super::link::Link;
use super::namespace::Namespace;
use super::state::{Attachment, MountState, Origin};
use super::{Parse, Plan, Settings, detach, relay};
use crate::control::Connection;
use crate::fuse::mounts::Mount;
use crate::fuse::{device, sees_one_user};
use crate::logging;
use crate::service::wait_for_exit;
use crate::stats::Snapshot;

/// A mount that is still in use this long after the command has ended serves children that it has left.
const STRAGGLER_PATIENCE: Duration = Duration::from_secs(1);
/// Longer than a keeper takes to flush.
const FLUSH_PATIENCE: Duration = Duration::from_secs(30);
const STATS_PATIENCE: Duration = Duration::from_secs(3);

pub struct Outcome {
    status: ExitStatus,
    pub wall_time: Duration,
    /// Empty if the command did not start.
    pub mounts: Vec<Used>,
}

pub struct Used {
    pub directory: PathBuf,
    pub is_immutable: bool,
    pub stats: Snapshot,
}

/// From the command's process to a keeper, with the connection.
#[derive(Deserialize, Serialize)]
struct Mounted {
    device_number: String,
    is_unprivileged: bool,
}

/// From the command's process to us.
#[derive(Deserialize, Serialize)]
enum Progress {
    /// Carries the namespace, which keeps the mounts until we have their stats.
    Mounted {
        device_numbers: Vec<String>,
    },
    CannotExecute,
}

struct Directory {
    settings: Settings,
    keeper: Pid,
    lifeline: Link,
}

pub fn run(directories: &[PathBuf], flags: &[OsString], command: &[OsString], parse: Parse) -> anyhow::Result<Outcome> {
    let began = Instant::now();
    drop(device::open()?);
    let plans = plans(directories, flags)?;
    // Stopping and continuing work on the whole process group, and faults are our own.
    let mut passed_on = SigSet::all();
    [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGCONT]
        .into_iter()
        .for_each(|stop| passed_on.remove(stop));
    let users_mask = passed_on.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    // SAFETY: it installs no handler. Were the signal ignored, children would leave no status.
    unsafe { signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;

    let mut directories = Vec::new();
    for plan in plans {
        let (settings, (lifeline, theirs)) = (parse(&plan)?, Link::pair()?);
        directories.push(Directory { settings, keeper: fork(|| keep(plan, theirs, parse))?, lifeline });
    }
    let (progress, theirs) = Link::pair()?;
    let parent = getpid();
    let child = fork(|| {
        users_mask.thread_set_mask()?;
        become_command(&directories, &theirs, command, parent)
    })?;
    drop(theirs);
    let status = relay::pass_signals_on(child, &passed_on)?;
    let wall_time = began.elapsed();
    // So that a flush can be interrupted.
    SigSet::from(Signal::SIGINT).thread_unblock()?;
    Ok(Outcome { status, wall_time, mounts: finish(directories, progress) })
}

/// Outer directories come first, or they would cover the inner ones.
fn plans(directories: &[PathBuf], flags: &[OsString]) -> anyhow::Result<Vec<Plan>> {
    let mut paths = std::collections::BTreeSet::new();
    for directory in directories {
        let unusable = format!("cannot use the directory {}", directory.display());
        let path = directory.canonicalize().context(unusable.clone())?;
        ensure!(path.is_dir(), "{unusable}: it is not a directory");
        ensure!(
            path.parent().is_some(),
            "{unusable}: a mount on the root would not be seen; name the slow directories"
        );
        paths.insert(path.into_os_string());
    }
    Ok(paths.into_iter().map(|path| Plan { source: path.clone(), mountpoint: path, flags: flags.to_vec() }).collect())
}

/// Runs `body` in a child, which dies with us until it says otherwise.
fn fork(body: impl FnOnce() -> anyhow::Result<ExitCode>) -> anyhow::Result<Pid> {
    let parent = getpid();
    // SAFETY: this is the only thread.
    match unsafe { nix::unistd::fork() }.context("cannot start a process")? {
        ForkResult::Parent { child } => Pid::from_raw(child.as_raw()).context("a child has no pid"),
        ForkResult::Child => {
            let outcome = die_with(parent).map_err(Into::into).and_then(|()| body()).unwrap_or_else(logging::complain);
            std::process::exit((0..=u8::MAX).find(|code| ExitCode::from(*code) == outcome).map_or(1, i32::from))
        }
    }
}

/// Signals stay blocked in the keeper and its workers: whatever a scheduler sends, the command needs them to the end.
fn keep(mut plan: Plan, lifeline: Link, parse: Parse) -> anyhow::Result<ExitCode> {
    // SAFETY: this process exits without returning to those who own the others.
    unsafe { detach::close_inherited(Some(lifeline.as_fd().as_raw_fd())) };
    detach::silence_input_and_output()?;
    rustix::process::setsid()?;
    logging::set_starting(true);
    let source = parse(&plan)?.open_source()?;
    let Some((Some(Mounted { device_number, is_unprivileged }), mut descriptors)) = lifeline.receive() else {
        return Ok(ExitCode::FAILURE);
    };
    plan.flags.extend((!is_unprivileged).then(|| "--allow-other".into()));
    let device = descriptors.pop().context("the mount's connection did not arrive")?;
    parse(&plan)?.open_log()?;
    let (device_number, maps_owners) = (Some(device_number), is_unprivileged || sees_one_user());
    let state = MountState::new(plan, source, Attachment { origin: Origin::Run, device, device_number, maps_owners })?;
    // From here on the lifeline tells.
    rustix::process::set_parent_process_death_signal(None)?;
    Keeper::new(state, Ties { lifeline: Some(lifeline), ..Ties::default() }, parse, Events::new()?)?.keep()
}

fn become_command(
    directories: &[Directory],
    progress: &Link,
    command: &[OsString],
    parent: Pid,
) -> anyhow::Result<ExitCode> {
    let working_directory = std::env::current_dir();
    let namespace = Namespace::enter()?;
    // New credentials have cleared it.
    die_with(parent)?;
    let mut device_numbers = Vec::new();
    for Directory { settings, lifeline, .. } in directories {
        let (device, mount) = namespace.cover(settings)?;
        let mounted = Mounted { device_number: mount.device.clone(), is_unprivileged: namespace.is_unprivileged };
        if lifeline.send_with(&mounted, &[device.as_fd()]).is_err() || lifeline.receive::<()>().is_none() {
            // The keeper says why.
            return Ok(ExitCode::FAILURE);
        }
        device_numbers.push(mount.device);
    }
    // One that was entered before the mount still points below it.
    if let Ok(path) = working_directory
        && directories.iter().any(|directory| path.starts_with(&directory.settings.mountpoint))
    {
        std::env::set_current_dir(&path).with_context(|| format!("cannot enter {} again", path.display()))?;
    }
    progress.send_with(&Progress::Mounted { device_numbers }, &[File::open("/proc/self/ns/mnt")?.as_fd()])?;
    let (program, arguments) = command.split_first().context("no command was given")?;
    let error = Command::new(program).args(arguments).exec();
    progress.tell(&Progress::CannotExecute);
    // As a shell does.
    let code = if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 };
    logging::complain(anyhow::Error::new(error).context(format!("cannot run {}", program.display())));
    Ok(ExitCode::from(code))
}

/// Takes the stats, lets the namespace go, and waits for the keepers that end with it.
fn finish(directories: Vec<Directory>, progress: Link) -> Vec<Used> {
    let hear = || progress.is_ready(Duration::ZERO).then(|| progress.receive()).flatten();
    let (mounted, failure) = (hear(), hear());
    let has_mounted = mounted.is_some();
    let mut used = Vec::new();
    if let (Some((Some(Progress::Mounted { device_numbers }), _)), None) = (&mounted, failure) {
        for (Directory { settings, .. }, device) in directories.iter().zip(device_numbers) {
            let mount =
                Mount { device: device.clone(), owner: rustix::process::geteuid().as_raw(), ..Mount::default() };
            let connection = Connection::over_socket(&mount).ok().flatten();
            let stats = connection.and_then(|connection| connection.with_patience(STATS_PATIENCE).ok()?.stats().ok());
            used.extend(stats.map(|stats| Used {
                directory: settings.source.clone(),
                is_immutable: settings.immutable,
                stats,
            }));
        }
    }
    if has_mounted {
        directories.iter().for_each(|directory| directory.lifeline.tell(&()));
    }
    drop(mounted);
    let deadline = Instant::now() + STRAGGLER_PATIENCE;
    for Directory { keeper, lifeline, .. } in directories {
        let is_ending = has_mounted && lifeline.is_ready(deadline.saturating_duration_since(Instant::now()));
        drop(lifeline);
        if (is_ending || !has_mounted)
            && wait_for_exit(keeper, if is_ending { FLUSH_PATIENCE } else { 2 * STRAGGLER_PATIENCE })
        {
            let _ = waitpid(Some(keeper), WaitOptions::NOHANG);
        }
    }
    used
}

impl Outcome {
    /// Dies of the signal that the command died of, or else gives its exit status.
    pub fn exit_likewise(&self) -> ExitCode {
        let Some(number) = self.status.signal() else { return ExitCode::from(self.status.code().unwrap_or(1) as u8) };
        // The command's core is the one worth having.
        let _ = rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        let mut fatal = *SigSet::empty().as_ref();
        // SAFETY: it installs no handler, and the set is initialised. Real-time signals have no name in nix.
        unsafe {
            libc::signal(number, libc::SIG_DFL);
            libc::sigaddset(&mut fatal, number);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &fatal, std::ptr::null_mut());
            libc::raise(number);
        }
        ExitCode::from(128 + number as u8)
    }
}
