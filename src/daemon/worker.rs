//! The process that answers the requests of a mount, or of all the mounts of a run.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use serde_json::json;

use super::assemble::Caches;
use super::child::Briefing;
use super::detach;
use super::link::{Link, Order, Report};
use super::settings::{Parse, Settings};
use super::state::{MountState, Origin, State};
use crate::control::{Handler, Server, Supervisor};
use crate::fs::table::Table;
use crate::fs::{Fs, Handover, Keeper};
use crate::fuse::{self, Connection, Journal, Negotiated, Session};
use crate::service::within;
use crate::source::Source;
use crate::{logging, stats, trace};

/// How long pending writes to the disk and the remote may take after an unmount, a signal, and an upgrade.
pub const DRAIN_AFTER_UNMOUNT: Duration = Duration::from_secs(20);
pub const DRAIN_AFTER_SIGNAL: Duration = Duration::from_secs(5);
const DRAIN_BEFORE_UPGRADE: Duration = Duration::from_secs(2);
/// Every request waits while a successor opens the caches. If they hang, the next one goes without.
const CACHE_PATIENCE: Duration = Duration::from_secs(5);
const TRIM_INTERVAL: Duration = Duration::from_secs(5);

enum Event {
    Order(Order),
    Unmounted(io::Result<()>),
}

/// The keeper, as its worker sees it.
struct Parent {
    link: Link,
    last_call: AtomicU64,
    calls: Mutex<HashMap<u64, Sender<bool>>>,
}

impl Parent {
    fn listen(&self, events: &Sender<Event>) {
        while let Some((order, _)) = self.link.receive() {
            match order {
                Some(Order::Done { call, is_ok }) => drop(self.calls.lock().remove(&call).map(|done| done.send(is_ok))),
                Some(order) => drop(events.send(Event::Order(order))),
                None => {}
            }
        }
        // The keeper has died, and the kernel is about to kill us.
        self.calls.lock().clear();
    }

    fn call(&self, report: impl FnOnce(u64) -> Report, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let call = self.last_call.fetch_add(1, Relaxed);
        let (done, outcome) = crossbeam_channel::bounded(1);
        self.calls.lock().insert(call, done);
        self.link.send_with(&report(call), descriptors).inspect_err(|_| drop(self.calls.lock().remove(&call)))?;
        if outcome.recv() == Ok(true) { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EMFILE)) }
    }
}

/// The keeper, as the filesystem of one mount sees it.
struct KeeperOfMount {
    parent: Arc<Parent>,
    mount: usize,
}

impl Keeper for KeeperOfMount {
    fn hold(&self, id: u64, descriptor: BorrowedFd) -> io::Result<()> {
        self.parent.call(|call| Report::Hold { call, mount: self.mount, id }, &[descriptor])
    }

    fn release(&self, id: u64) {
        // A keeper that has died holds nothing.
        let _ = self.parent.call(|call| Report::Release { call, mount: self.mount, id }, &[]);
    }
}

impl Supervisor for Parent {
    fn note_trace(&self) {
        let (handover, file) = trace::handover().unzip();
        // A keeper that has died needs no note.
        let _ = self.link.send_with(&Report::Trace(handover), file.as_ref().map(AsFd::as_fd).as_slice());
    }

    fn upgrade(&self, client: &UnixStream, binary: OwnedFd, flags: Vec<OsString>) -> io::Result<()> {
        self.link.send_with(&Report::Upgrade { flags }, &[client.as_fd(), binary.as_fd()])
    }
}

/// Signals come blocked from the keeper and stay so: a scheduler signals every process, and only the keeper counts.
pub fn run((state, briefing, link): (State, Briefing, Link), parse: Parse) -> anyhow::Result<ExitCode> {
    let arenas = tune_allocator();
    let parent = Arc::new(Parent { link, last_call: AtomicU64::new(0), calls: Mutex::default() });
    logging::write_in_background();
    let keeper = parent.clone();
    exit_on_panic(move |last_words| keeper.link.tell(&Report::Failed(last_words)));
    let (events, received) = crossbeam_channel::unbounded();
    let (listener, orders) = (parent.clone(), events.clone());
    thread::Builder::new().name("keeper".into()).spawn(move || listener.listen(&orders))?;
    let worker = Worker::start(state, briefing, parse, &parent, events);
    let result = worker.and_then(|worker| worker.serve(&received, arenas > 1));
    Ok(result.map_or_else(
        |error| {
            parent.link.tell(&Report::Failed(format!("{error:#}")));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    ))
}

/// A panic may leave any state half changed, and its thread's work undone. A successor starts from what is sound.
fn exit_on_panic(report: impl Fn(String) + Send + Sync + 'static) {
    std::panic::set_hook(Box::new(move |panic| {
        report(format!("a bug: {panic}"));
        // SAFETY: it only ends the process. Exit handlers could wait for a lock that this thread holds.
        unsafe { libc::_exit(101) }
    }));
}

/// Gives the number of arenas.
fn tune_allocator() -> usize {
    // Each arena reserves 64 MiB of addresses.
    let is_limited = [Resource::Data, Resource::As].into_iter().any(|limit| getrlimit(limit).current.is_some());
    let arenas =
        if is_limited { 1 } else { thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 32)) };
    // Blocks are allocated on one thread and freed on another. With an arena per thread, each would
    // grow to its own peak; and mapping each block anew would cost a page fault per 4 KiB.
    #[cfg(target_env = "gnu")]
    for (parameter, value) in
        [(libc::M_ARENA_MAX, arenas as i32), (libc::M_MMAP_THRESHOLD, 2 << 20), (libc::M_TRIM_THRESHOLD, 16 << 20)]
    {
        // SAFETY: no other thread exists yet.
        unsafe { libc::mallopt(parameter, value) };
    }
    arenas
}

/// What one arena has freed, another cannot use.
fn trim_arenas() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it may be called at any time.
    unsafe {
        libc::malloc_trim(0)
    };
}

struct Worker {
    mounts: Vec<Served>,
    parent: Arc<Parent>,
    /// Whether the mount points are paths that we can reach.
    sees_mounts: bool,
}

struct Served {
    fs: Arc<Fs>,
    session: Session,
    server: Arc<Server>,
}

/// What all mounts of a starting worker share.
struct Startup<'a> {
    origin: Origin,
    briefing: Briefing,
    is_new: bool,
    caches: Caches,
    mountpoints: Vec<PathBuf>,
    trace_settings: serde_json::Value,
    parent: &'a Arc<Parent>,
}

impl Worker {
    fn start(
        state: State,
        briefing: Briefing,
        parse: Parse,
        parent: &Arc<Parent>,
        events: Sender<Event>,
    ) -> anyhow::Result<Self> {
        let is_new = !state.has_served();
        logging::set_starting(is_new);
        if briefing.is_detached {
            logging::detach();
        }
        let read_settings = |mount: &MountState| parse(&mount.plan).map(|settings| limited(settings, briefing));
        let all_settings = state.mounts.iter().map(read_settings).collect::<anyhow::Result<Vec<_>>>()?;
        let settings = &all_settings[0];
        if let Some(path) = &settings.log_file {
            logging::to_path(path);
        }
        stats::set_restarts(state.restarts);
        if let Some(number) = &state.first().device_number {
            crate::source::never_enter(number);
        }
        let caches = if is_new {
            Caches::open(settings, true)?
        } else {
            let settings = read_settings(state.first())?;
            within(CACHE_PATIENCE, move || Caches::open(&settings, false)).context("cannot open the caches")??
        };

        let trace_settings = trace_settings(&all_settings, &state.origin);
        if let Some(path) = settings.trace.as_ref().filter(|_| is_new) {
            start_trace(path, settings, &state.origin, trace_settings.clone())?;
        } else if let Some((handover, file)) = state.trace
            && let Err(error) = trace::resume(handover, file.0.into())
        {
            log::warn!("cannot go on with the trace: {error}");
        }
        parent.note_trace();

        let mountpoints = all_settings.iter().map(|settings| settings.mountpoint.clone()).collect();
        let startup = Startup { origin: state.origin, briefing, is_new, caches, mountpoints, trace_settings, parent };
        let mut mounts = Vec::new();
        let mut all_negotiated = Vec::new();
        for (index, (mount, settings)) in state.mounts.into_iter().zip(&all_settings).enumerate() {
            // Root's command may have unmounted one of its directories.
            if !is_new && !mount.is_connected() {
                all_negotiated.push(None);
                continue;
            }
            let (served, negotiated) = startup.join(index, mount, settings)?;
            mounts.push(served);
            all_negotiated.push(Some(negotiated));
        }
        anyhow::ensure!(!mounts.is_empty(), "the mount has gone");

        // Before any request or command is heard: the keeper saves and upgrades only a mount that it knows to be ready.
        if is_new {
            log::logger().flush();
        }
        logging::set_starting(false);
        parent.link.tell(&Report::Ready(all_negotiated));
        for served in &mut mounts {
            let events = events.clone();
            served.session.start(move |result| drop(events.send(Event::Unmounted(result))))?;
            served.server.start().context("cannot open the control socket")?;
        }
        Ok(Self { mounts, parent: parent.clone(), sees_mounts: startup.origin == Origin::Own })
    }

    fn serve(&self, events: &Receiver<Event>, trims: bool) -> anyhow::Result<()> {
        let mut patience = DRAIN_AFTER_UNMOUNT;
        let mut mounted = self.mounts.len();
        loop {
            match events.recv_timeout(TRIM_INTERVAL) {
                Ok(Event::Order(Order::LeaveTerminal)) => detach::leave_terminal(),
                Ok(Event::Order(Order::Retire)) => match self.retire() {
                    Ok(()) => {
                        patience = trace::HANDOVER_PATIENCE;
                        break;
                    }
                    Err(error) => self.parent.link.tell(&Report::CannotRetire(format!("{error:#}"))),
                },
                Ok(Event::Order(Order::Sync)) => {
                    patience = DRAIN_AFTER_SIGNAL;
                    self.sync()?;
                }
                Ok(Event::Order(Order::Stop)) => {
                    self.wind_down(DRAIN_AFTER_SIGNAL);
                    break;
                }
                Ok(Event::Unmounted(result)) => {
                    result.context("the connection to the kernel failed")?;
                    mounted -= 1;
                    if mounted == 0 {
                        self.parent.link.tell(&Report::Unmounted);
                        self.wind_down(patience);
                        break;
                    }
                }
                Ok(Event::Order(Order::Done { .. })) => {}
                Err(_) if trims => trim_arenas(),
                Err(_) => {}
            }
        }
        if let Err(error) = within(patience, trace::stop) {
            log::warn!("cannot finish the trace: {error}");
        }
        log::logger().flush();
        // At once: dropping the filesystem could wait for the source, or undo what a successor needs.
        std::process::exit(0)
    }

    /// False if time ran out.
    fn drain(&self, patience: Duration) -> bool {
        let deadline = Instant::now() + patience;
        // All stop first, since they fill one queue.
        for mount in &self.mounts {
            mount.fs.context().read_ahead.stop();
        }
        let mut is_drained = true;
        for mount in &self.mounts {
            is_drained &= mount.fs.drain(deadline);
        }
        is_drained
    }

    /// On an error, we serve on.
    fn retire(&self) -> anyhow::Result<()> {
        self.drain(DRAIN_BEFORE_UPGRADE);
        let sessions: Vec<_> = self.mounts.iter().map(|mount| &mount.session).collect();
        let retired = Session::retire_all(&sessions);
        if retired.is_err() {
            for mount in &self.mounts {
                mount.fs.context().read_ahead.resume();
            }
        }
        retired
    }

    fn wind_down(&self, patience: Duration) {
        for mount in &self.mounts {
            mount.server.close();
        }
        if !self.drain(patience) {
            log::warn!("some blocks had not reached the disk or the remote after {patience:?}, and are dropped");
        }
    }

    /// On a thread of its own, since a stalled source must not keep us from ending.
    fn sync(&self) -> io::Result<()> {
        let filesystems = self.mounts.iter().map(|mount| mount.fs.clone());
        let writable: Vec<_> = filesystems.filter(|fs| self.sees_mounts && !fs.config().read_only).collect();
        let parent = self.parent.clone();
        let sync = move || {
            for fs in writable {
                let mountpoint = &fs.config().mountpoint;
                // syncfs starts every write, but on FUSE the kernel waits for them only in fsync.
                let _ = File::open(mountpoint).map(rustix::fs::syncfs);
                for path in fs.paths_open_for_writing() {
                    // A file that cannot be saved must not keep the others from it.
                    let _ = File::open(mountpoint.join(path)).and_then(|file| file.sync_data());
                }
            }
            parent.link.tell(&Report::Synced);
        };
        thread::Builder::new().name("sync".into()).spawn(sync).map(drop)
    }
}

fn limited(settings: Settings, briefing: Briefing) -> Settings {
    if briefing.is_bare {
        Settings { cache_dir: None, remote: None, token_file: None, secret_file: None, own_secret: false, ..settings }
    } else {
        settings
    }
}

fn trace_settings(all: &[Settings], origin: &Origin) -> serde_json::Value {
    let mut described = all[0].for_trace(origin.run());
    if all.len() > 1 {
        let describe = |one: &Settings| json!({"source": one.source.to_string_lossy(), "immutable": one.immutable});
        described["directories"] = all.iter().map(describe).collect();
    }
    described
}

fn start_trace(path: &Path, settings: &Settings, origin: &Origin, described: serde_json::Value) -> anyhow::Result<()> {
    match trace::start(path, settings.trace_max_size, described) {
        // The job's ranks on another machine have the same command line.
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy && origin.run().is_some_and(|run| run.is_shared) => {
            log::warn!("going on without the trace {}: {error}", path.display());
            Ok(())
        }
        started => started.with_context(|| format!("cannot write the trace {}", path.display())),
    }
}

impl Startup<'_> {
    fn join(&self, index: usize, state: MountState, settings: &Settings) -> anyhow::Result<(Served, Negotiated)> {
        let journal = Journal::open(state.journal.as_fd(), self.briefing.blames_requests)?;
        let source = Arc::new(Source::from_root(state.source_root.0, settings.source.clone())?);
        let table = Arc::new(Table::open(state.table.0)?);
        let descriptors = state.held.into_iter().map(|(id, descriptor)| (id, descriptor.0)).collect();
        let keeper = Arc::new(KeeperOfMount { parent: self.parent.clone(), mount: index });
        let handover = Handover { table: table.clone(), descriptors, keeper };
        let fs = self.caches.filesystem(settings, &source, handover, state.is_roots_run)?;

        let is_foreign = self.origin == Origin::Foreign;
        let negotiated =
            state.negotiated.unwrap_or_else(|| Negotiated::new(&*fs, &state.init, is_foreign, state.maps_owners));
        let handler = Handler {
            fs: fs.clone(),
            supervisor: self.parent.clone(),
            description: settings.describe(self.origin.run()),
            device_number: state.device_number.clone(),
            trace_settings: self.trace_settings.clone(),
            shows_opens: negotiated.gets_opens,
        };
        let server = Server::new(state.control_socket.0.into(), state.device.0.try_clone()?, handler);
        let below = self.mountpoints.iter().filter_map(|path| path.strip_prefix(&settings.mountpoint).ok());
        let connection = Connection {
            device: state.device.0,
            init: &state.init,
            negotiated,
            is_new: self.is_new,
            journal,
            table,
            mounts_in_process: self.mountpoints.len(),
            inner_mounts: below.filter(|path| !path.as_os_str().is_empty()).map(Path::to_owned).collect(),
        };
        let session =
            Session::join(&fs, connection, server.tunnels()?).context("cannot join the kernel's connection")?;
        if let Some(number) = state.device_number.filter(|_| self.is_new) {
            fuse::device::widen_read_ahead(&number);
        }
        Ok((Served { fs, session, server }, negotiated))
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    /// It runs itself again, since the hook ends the process.
    #[test]
    fn panic_on_any_thread_ends_the_worker_with_its_cause() {
        if std::env::var_os("IS_WORKER").is_some() {
            super::exit_on_panic(|last_words| eprintln!("reported {last_words}"));
            let _ = std::thread::spawn(|| std::panic::catch_unwind(|| panic!("out of bounds"))).join();
            return;
        }
        let mut worker = Command::new(std::env::current_exe().unwrap());
        let output = worker.args(["panic_on_any_thread", "--nocapture"]).env("IS_WORKER", "1").output().unwrap();
        let last_words = String::from_utf8_lossy(&output.stderr);
        assert!(last_words.starts_with("reported a bug") && last_words.contains("out of bounds"), "{last_words}");
        assert_eq!(output.status.code(), Some(101));
    }
}
