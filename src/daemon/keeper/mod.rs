//! The process that holds a mount: it restarts the worker, carries out upgrades, and decides when the mount ends.

mod events;
pub mod ranks;

use std::fmt::Display;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail, ensure};
use nix::sys::signal::Signal;
use rustix::process::Pid;
use sd_notify::NotifyState;
use serde::{Deserialize, Serialize};

use events::Event;
pub use events::Events;
use ranks::Ranks;

use super::child::{Briefing, Child};
use super::detach;
use super::exec::{Fd, Launch, Role, own_binary};
use super::link::{Link, Order, Report};
use super::settings::{Parse, Settings};
use super::state::{Origin, State};
use super::upgrade::{Client, Stage, Upgrade};
use super::worker::{DRAIN_AFTER_SIGNAL, DRAIN_AFTER_UNMOUNT};
use crate::fuse::mounts::{Mount, WhenBusy};
use crate::logging::{self, EVERY_TIME};
use crate::service::{notify_systemd, raise_descriptor_limit, within};

/// The mount ends when so many workers in a row have each died within `QUICK` of starting.
const MAX_QUICK_DEATHS: u32 = 5;
const QUICK: Duration = Duration::from_secs(1);
/// A successor that is not ready by then is taken to hang on a cache.
const START_PATIENCE: Duration = Duration::from_secs(30);
/// How much longer a mount that was told to end waits for one worker to give way to the next.
const CHANGEOVER_PATIENCE: Duration = Duration::from_secs(15);
/// How long the dirty pages of shared mappings may take to reach the source after a signal.
const SYNC_PATIENCE: Duration = Duration::from_secs(3);
/// What a worker may need to exit, beyond its drain.
const EXIT_PATIENCE: Duration = Duration::from_secs(4);
/// For a log file that hangs.
const LOG_PATIENCE: Duration = Duration::from_secs(2);
/// How long the command of a `warmfs run` that was killed has to die, and to close its files.
const ORPHAN_GRACE: Duration = Duration::from_secs(1);

/// The keeper's ties to those who started it.
#[derive(Default, Deserialize, Serialize)]
pub struct Ties {
    /// With `auto_unmount`, the sweeper waits for this to close.
    pub watched: Option<Fd>,
    pub ranks: Option<Ranks>,
    pub is_detached: bool,
}

pub struct Keeper {
    state: State,
    ties: Ties,
    settings: Settings,
    parse: Parse,
    binary: OwnedFd,
    events: Events,
    worker: Child,
    briefing: Briefing,
    quick_deaths: u32,
    upgrade: Option<Upgrade>,
    /// Set once the mount has been told to end.
    ends_by: Option<Instant>,
    waiting_parent: Option<detach::Parent>,
}

enum Ending {
    Unmounted,
    Told,
}

/// Goes on after the keeper has executed a new binary.
pub fn resume(
    (state, ties, link, pid, client): (State, Ties, Link, i32, Client),
    parse: Parse,
) -> anyhow::Result<ExitCode> {
    if ties.is_detached {
        logging::detach();
    }
    let events = Events::new()?;
    logging::write_in_background();
    let settings = parse(&state.first().plan)?;
    let mut worker = Child::new(Pid::from_raw(pid).ok_or_else(|| anyhow!("the worker has no pid"))?, link);
    worker.is_ready = true;
    let keeper = Keeper::with_worker(state, ties, (settings, parse), events, own_binary()?, worker);
    keeper.reopen_log();
    log::info!(target: EVERY_TIME, "upgraded to warmfs {}", env!("CARGO_PKG_VERSION"));
    client.confirm();
    keeper.keep()
}

impl Keeper {
    /// Starts the first worker of a new mount.
    pub fn new(state: State, ties: Ties, parse: Parse, events: Events) -> anyhow::Result<Self> {
        let settings = parse(&state.first().plan)?;
        // Files that callers hold open for writing are ours too.
        raise_descriptor_limit();
        // So that we keep no directory busy. Every path that we still need is absolute.
        let _ = std::env::set_current_dir("/");
        let binary = own_binary()?;
        let worker = Child::spawn(binary.as_fd(), &state, Briefing::default())?;
        logging::write_in_background();
        Ok(Self::with_worker(state, ties, (settings, parse), events, binary, worker))
    }

    fn with_worker(
        state: State,
        ties: Ties,
        (settings, parse): (Settings, Parse),
        events: Events,
        binary: OwnedFd,
        worker: Child,
    ) -> Self {
        set_log_level(&state.origin, &settings);
        std::panic::set_hook(Box::new(|panic| {
            log::error!("a bug: {panic}");
            log::logger().flush();
        }));
        Self {
            state,
            ties,
            settings,
            parse,
            binary,
            events,
            worker,
            briefing: Briefing::default(),
            quick_deaths: 0,
            upgrade: None,
            ends_by: None,
            waiting_parent: None,
        }
    }

    /// Detaches from this command once the mount answers.
    pub fn releasing(self, waiting_parent: Option<detach::Parent>) -> Self {
        Self { waiting_parent, ..self }
    }

    /// Returns when the mount has ended.
    pub fn keep(mut self) -> anyhow::Result<ExitCode> {
        let ending = self.supervise();
        let has_served = self.state.has_served();
        if has_served && self.state.origin.run().is_none() {
            notify_systemd(&[NotifyState::Stopping]);
        }
        self.refuse_upgrade("the mount is ending");
        if let Some(ranks) = &mut self.ties.ranks {
            ranks.hang_up();
        }
        let result = match ending {
            Ok(Ending::Unmounted) => {
                self.await_worker(DRAIN_AFTER_UNMOUNT + EXIT_PATIENCE, |_| false);
                Ok(())
            }
            Ok(Ending::Told) if has_served => self.end_now(),
            // Were it unmounted, a job would go on to save below it, and be told that all is well.
            Err(error) if has_served && !self.settings.refuses_writes() => {
                self.worker.kill();
                Err(anyhow!("{error:#}; calls fail until you mount again or unmount"))
            }
            outcome => {
                self.worker.kill();
                self.await_worker(EXIT_PATIENCE, |_| false);
                let cleared = self.unmount();
                outcome.and(cleared).and_then(|()| Err(anyhow!("interrupted while starting")))
            }
        };
        match result {
            Ok(()) => log::info!("unmounted {}", self.settings.mountpoint.display()),
            Err(error) if has_served => {
                log::error!("{error:#}");
                return Ok(ExitCode::FAILURE);
            }
            Err(error) => return Err(error),
        }
        Ok(ExitCode::SUCCESS)
    }

    fn supervise(&mut self) -> anyhow::Result<Ending> {
        loop {
            let sockets = self.ties.ranks.as_ref().map(Ranks::sockets).unwrap_or_default();
            match self.events.next(&mut self.worker, &mut self.state, &sockets) {
                Event::Report(Report::Unmounted, _) => return Ok(Ending::Unmounted),
                Event::Report(report, descriptors) => self.hear(report, descriptors),
                Event::WorkerDied(_) if !self.state.is_connected() && self.state.has_served() => {
                    return Ok(Ending::Unmounted);
                }
                Event::WorkerDied(status) => self.replace_worker(status)?,
                Event::OtherChildEnded(pid, status) => self.end_trial(pid, status),
                Event::Signal(signal) => self.count_signal(signal),
                Event::Socket => self.hear_ranks(),
                Event::Tick => {
                    self.watch_starts();
                    self.hear_ranks();
                }
            }
            if self.is_time_to_end() {
                return Ok(Ending::Told);
            }
            if self.stage() == Some(Stage::Serving) && self.events.is_idle() && self.worker.status().is_none() {
                self.become_new_binary();
            } else if let Some(upgrade) = self.upgrade.take_if(|upgrade| upgrade.is_keeper_late()) {
                self.stay_old_binary("closing a file hangs");
                upgrade.client.confirm();
            }
        }
    }

    fn is_time_to_end(&self) -> bool {
        let Some(deadline) = self.ends_by else { return false };
        // Ending saves what mappings hold, and that takes a worker which serves.
        let is_changing_over =
            self.stage() == Some(Stage::Retiring) || !self.worker.is_ready && self.state.has_served();
        if is_changing_over && self.state.origin == Origin::Own && !self.settings.refuses_writes() {
            Instant::now() >= deadline + CHANGEOVER_PATIENCE
        } else {
            Instant::now() >= deadline || !self.is_in_place()
        }
    }

    fn hear(&mut self, report: Report, descriptors: Vec<OwnedFd>) {
        match report {
            Report::Ready(negotiated) => {
                self.worker.is_ready = true;
                let is_first = !self.state.has_served();
                for (mount, negotiated) in self.state.mounts.iter_mut().zip(negotiated) {
                    mount.negotiated = negotiated.or(mount.negotiated);
                }
                if is_first {
                    self.announce();
                }
                if let Some(upgrade) = self.upgrade.as_mut().filter(|upgrade| upgrade.stage == Stage::Starting) {
                    upgrade.note_serving();
                }
            }
            Report::Upgrade { flags } => {
                let Ok([connection, binary]) = <[_; 2]>::try_from(descriptors) else { return };
                let client = Client::new(connection);
                match (&self.upgrade, self.ends_by) {
                    (Some(_), _) => client.refuse("another upgrade is under way"),
                    (_, Some(_)) => client.refuse("the mount is ending"),
                    _ => self.upgrade = Upgrade::begin(&self.state, client, binary, flags),
                }
            }
            Report::CannotRetire(reason) => self.refuse_upgrade(&reason),
            _ => {}
        }
    }

    fn announce(&mut self) {
        logging::set_starting(false);
        match &self.ties.ranks {
            Some(ranks) => ranks.announce_serving(),
            None => notify_systemd(&[NotifyState::MainPid(std::process::id()), NotifyState::Ready]),
        }
        if let Some(parent) = self.waiting_parent.take() {
            self.leave_terminal();
            parent.release();
        }
        for mount in &self.state.mounts {
            log::info!("mounted {} on {}", mount.plan.source.display(), mount.plan.mountpoint.display());
        }
    }

    fn leave_terminal(&mut self) {
        self.ties.is_detached = true;
        self.worker.link.tell(&Order::LeaveTerminal);
        detach::leave_terminal();
    }

    fn replace_worker(&mut self, status: ExitStatus) -> anyhow::Result<()> {
        let cause = self.worker.cause_of_death();
        let is_quick = self.worker.age() < QUICK;
        if !self.state.has_served() {
            bail!(self.worker.last_words.take().unwrap_or_else(|| format!("the worker died while starting: {cause}")));
        }
        self.briefing = Briefing { is_detached: self.ties.is_detached, ..Briefing::default() };
        match &mut self.upgrade {
            Some(upgrade) if upgrade.stage == Stage::Retiring => {
                upgrade.swap(&mut self.binary, &mut self.state);
                upgrade.stage = Stage::Starting;
                self.quick_deaths = 0;
            }
            Some(upgrade) if upgrade.stage == Stage::Starting => {
                upgrade.swap(&mut self.binary, &mut self.state);
                self.refuse_upgrade(&cause);
            }
            _ => {
                self.quick_deaths = if is_quick { self.quick_deaths + 1 } else { 0 };
                ensure!(
                    self.quick_deaths < MAX_QUICK_DEATHS,
                    "ending the mount, since its worker died {MAX_QUICK_DEATHS} times in a row as it started: {cause}"
                );
                log::warn!(target: EVERY_TIME, "restarting the worker (pid {}), which died: {cause}", self.worker.pid);
                self.state.restarts += 1;
                self.briefing.blames_requests = is_quick || status.signal() != Some(libc::SIGKILL);
                self.briefing.is_bare = !self.worker.is_ready && self.worker.last_words.is_some();
                if self.briefing.is_bare {
                    log::warn!("going on without the disk and the remote; `warmfs upgrade` brings them back");
                }
            }
        }
        self.spawn_worker()
    }

    /// The shortage that killed the last one may take a moment to pass.
    fn spawn_worker(&mut self) -> anyhow::Result<()> {
        let began = Instant::now();
        loop {
            match (Child::spawn(self.binary.as_fd(), &self.state, self.briefing), &mut self.upgrade) {
                (Ok(worker), _) => {
                    self.worker = worker;
                    break Ok(());
                }
                (Err(error), Some(upgrade)) if upgrade.stage == Stage::Starting => {
                    upgrade.swap(&mut self.binary, &mut self.state);
                    self.refuse_upgrade(&format!("{error:#}"));
                }
                (Err(error), _) if began.elapsed() > START_PATIENCE => break Err(error),
                (Err(_), _) => std::thread::sleep(Duration::from_millis(100)),
            }
        }
    }

    fn watch_starts(&mut self) {
        let is_late = !self.worker.is_ready && self.worker.age() > START_PATIENCE;
        if is_late && self.state.has_served() && !self.briefing.is_bare {
            self.worker.last_words = Some(format!("it was not ready after {START_PATIENCE:?}"));
            self.worker.kill();
        }
        if self.upgrade.as_ref().is_some_and(|upgrade| !upgrade.is_in_time()) {
            self.refuse_upgrade("the new binary hangs on the source or a cache");
        }
    }

    fn stage(&self) -> Option<Stage> {
        self.upgrade.as_ref().map(|upgrade| upgrade.stage)
    }

    fn refuse_upgrade(&mut self, reason: &str) {
        if let Some(upgrade) = self.upgrade.take() {
            upgrade.client.refuse(reason);
        }
    }

    fn end_trial(&mut self, pid: Pid, status: ExitStatus) {
        let Some(upgrade) = self.upgrade.as_mut().filter(|upgrade| upgrade.stage == Stage::Trying(pid)) else { return };
        match upgrade.judge_trial(status) {
            Ok(()) => {
                upgrade.stage = Stage::Retiring;
                self.worker.link.tell(&Order::Retire);
            }
            Err(error) => self.refuse_upgrade(&format!("{error:#}")),
        }
    }

    /// Keeps the pid, the arguments, the worker and any pending signal. A mount that is ending has no need of it.
    fn become_new_binary(&mut self) {
        let Some(Upgrade { client, .. }) = self.upgrade.take() else { return };
        if self.ends_by.is_none() {
            let given = (&self.state, &self.ties, &self.worker.link, self.worker.pid.as_raw_pid(), &client);
            let error = Launch::new(self.binary.as_fd(), Role::Keeper, &given).map_or_else(
                |error| error,
                |mut launch| {
                    let mut arguments = std::env::args_os();
                    launch.command.arg0(arguments.next().unwrap_or_default()).args(arguments);
                    launch.exec()
                },
            );
            self.stay_old_binary(error);
        }
        client.confirm();
    }

    /// Takes over the new flags at least, unless one of them is unknown to this binary.
    fn stay_old_binary(&mut self, cause: impl Display) {
        match (self.parse)(&self.state.first().plan) {
            Ok(settings) => self.settings = settings,
            Err(error) => log::warn!("the keeper goes on with its old --grace and --log-file: {error:#}"),
        }
        self.reopen_log();
        set_log_level(&self.state.origin, &self.settings);
        log::warn!("the worker is upgraded, but its keeper stays the old binary: {cause}");
    }

    fn reopen_log(&self) {
        let Some(path) = self.settings.log_file.clone() else { return };
        let name = path.display().to_string();
        match within(LOG_PATIENCE, move || logging::open(&path)).flatten() {
            Ok(file) => logging::to_file(file),
            Err(error) => log::warn!("cannot use the log file {name}: {error}"),
        }
    }

    fn count_signal(&mut self, signal: Signal) {
        if self.state.origin.run().is_some() || (signal == Signal::SIGHUP && self.ties.is_detached) {
            return;
        }
        let has_grace = signal != Signal::SIGINT && self.ends_by.is_none() && !self.settings.refuses_writes();
        // A grace of centuries would overflow the clock.
        let grace =
            if has_grace { self.settings.grace.min(Duration::from_secs(u32::MAX.into())) } else { Duration::ZERO };
        self.ends_by = self.ends_by.into_iter().chain([Instant::now() + grace]).min();
        if !grace.is_zero() && self.is_in_place() {
            log::info!(
                "serving for {grace:?} more, so that jobs can save; another signal or `warmfs unmount` ends it now"
            );
        }
    }

    fn hear_ranks(&mut self) {
        let Some(ranks) = &mut self.ties.ranks else { return };
        ranks.hear(&self.state.first().control_socket_name);
        if ranks.were_killed() {
            self.ends_by.get_or_insert(Instant::now() + ORPHAN_GRACE);
        } else if !ranks.has_first() && !self.ties.is_detached {
            // Its launcher waits for the end of its output. Other ranks, or children that it has left, keep the mounts.
            self.leave_terminal();
        }
    }

    /// Whether a job could still reach the mount by its path. We cannot know that none will.
    fn is_in_place(&self) -> bool {
        self.state.origin != Origin::Own
            || self.mount_on_top().is_ok_and(|mount| mount.is_some_and(|mount| self.is_ours(&mount)))
    }

    /// `None` once our mount has gone: the next one on its path may have its device number too.
    fn mount_on_top(&self) -> std::io::Result<Option<Mount>> {
        if self.state.origin != Origin::Own {
            return Ok(None);
        }
        Ok(Mount::at(Path::new(&self.state.first().plan.mountpoint))?.filter(|_| self.state.is_connected()))
    }

    fn is_ours(&self, mount: &Mount) -> bool {
        self.state.first().device_number.as_ref() == Some(&mount.device)
    }

    /// Takes the mount away, even from those who are using it.
    fn unmount(&self) -> anyhow::Result<()> {
        let Some(mount) = self.mount_on_top()? else { return Ok(()) };
        ensure!(self.is_ours(&mount), "another mount covers {}", mount.mountpoint.display());
        mount.unmount(WhenBusy::Abort)
    }

    fn end_now(&mut self) -> anyhow::Result<()> {
        if self.mount_on_top()?.is_some_and(|mount| self.is_ours(&mount)) {
            self.worker.link.tell(&Order::Sync);
            self.await_worker(SYNC_PATIENCE, |report| matches!(report, Report::Synced));
        }
        let unmounted = self.unmount();
        self.worker.link.tell(&Order::Stop);
        self.await_worker(DRAIN_AFTER_SIGNAL + EXIT_PATIENCE, |_| false);
        unmounted
    }

    /// Waits for a report that `is_awaited`, or for the worker's end.
    fn await_worker(&mut self, patience: Duration, is_awaited: impl Fn(&Report) -> bool) {
        let deadline = Instant::now() + patience;
        while Instant::now() < deadline {
            match self.events.next(&mut self.worker, &mut self.state, &[]) {
                Event::Report(report, _) if is_awaited(&report) => return,
                Event::WorkerDied(_) => return,
                _ => {}
            }
        }
    }
}

fn set_log_level(origin: &Origin, settings: &Settings) {
    // Standard error is the command's.
    let is_quiet = origin.run().is_some() && settings.log_file.is_none();
    log::set_max_level(if is_quiet { log::LevelFilter::Warn } else { log::LevelFilter::Info });
}
