//! The process that answers a mount's requests.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use super::child::Briefing;
use super::link::{Link, Order, Report};
use super::state::{MountState, Origin};
use super::{Parse, Settings, assemble, detach};
use crate::control::{Handler, Server, Supervisor};
use crate::fs::table::Table;
use crate::fs::{Fs, Handover, Keeper};
use crate::fuse::{self, Connection, Journal, Session, Terms, Users};
use crate::source::Source;
use crate::{logging, stats, trace};

/// How long pending writes to the disk and the remote may take after an unmount, a signal, and an upgrade.
pub const DRAIN_AFTER_UNMOUNT: Duration = Duration::from_secs(20);
pub const DRAIN_AFTER_SIGNAL: Duration = Duration::from_secs(5);
const DRAIN_BEFORE_UPGRADE: Duration = Duration::from_secs(2);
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
        let (call, (done, outcome)) = (self.last_call.fetch_add(1, Relaxed), crossbeam_channel::bounded(1));
        self.calls.lock().insert(call, done);
        self.link.send_with(&report(call), descriptors).inspect_err(|_| drop(self.calls.lock().remove(&call)))?;
        if outcome.recv() == Ok(true) { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EMFILE)) }
    }
}

impl Keeper for Parent {
    fn hold(&self, id: u64, descriptor: BorrowedFd) -> io::Result<()> {
        self.call(|call| Report::Hold { call, id }, &[descriptor])
    }

    fn release(&self, id: u64) {
        // A keeper that has died holds nothing.
        let _ = self.call(|call| Report::Release { call, id }, &[]);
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
pub fn run((state, briefing, link): (MountState, Briefing, Link), parse: Parse) -> anyhow::Result<ExitCode> {
    let arenas = tune_allocator();
    let parent = Arc::new(Parent { link, last_call: AtomicU64::new(0), calls: Mutex::default() });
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
    fs: Arc<Fs>,
    session: Session,
    server: Arc<Server>,
    parent: Arc<Parent>,
    /// Whether the mount point is a path that we can reach.
    sees_mount: bool,
}

impl Worker {
    fn start(
        state: MountState,
        briefing: Briefing,
        parse: Parse,
        parent: &Arc<Parent>,
        events: Sender<Event>,
    ) -> anyhow::Result<Self> {
        let (mut settings, is_new) = (parse(&state.plan)?, state.terms.is_none());
        logging::set_starting(is_new);
        if briefing.is_detached {
            logging::detach();
        }
        settings.open_log().unwrap_or_else(|error| log::warn!("{error:#}"));
        if briefing.is_bare {
            settings = Settings { cache_dir: None, remote: None, token_file: None, secret_file: None, ..settings };
        }
        stats::set_restarts(state.restarts);
        state.device_number.iter().for_each(|number| crate::source::never_enter(number));

        let journal = Journal::open(state.journal.as_fd(), briefing.blames_requests)?;
        let source = Arc::new(Source::from_root(state.source_root.0, settings.source.clone())?);
        let table = Arc::new(Table::open(state.table.0)?);
        let descriptors = state.held.into_iter().map(|(id, descriptor)| (id, descriptor.0)).collect();
        let handover = Handover { table: table.clone(), descriptors, keeper: parent.clone() };
        let fs = assemble::filesystem(&settings, &source, handover, is_new)?;
        if let Some(path) = settings.trace.as_ref().filter(|_| is_new) {
            trace::start(path, settings.trace_max_size, settings.for_trace(&source))
                .with_context(|| format!("cannot write the trace {}", path.display()))?;
        } else if let Some(Err(error)) = state.trace.map(|(handover, file)| trace::resume(handover, file.0.into())) {
            log::warn!("cannot go on with the trace: {error}");
        }
        parent.note_trace();

        let is_foreign = state.origin == Origin::Foreign;
        let terms = state.terms.unwrap_or_else(|| Terms::new(&*fs, &state.init, is_foreign, state.maps_owners));
        let handler = Handler {
            fs: fs.clone(),
            supervisor: parent.clone(),
            description: settings.describe(),
            device_number: state.device_number.clone(),
            trace_settings: settings.for_trace(&source),
            shows_opens: terms.gets_opens,
        };
        let server = Server::new(state.control_socket.0.into(), state.device.0.try_clone()?, handler);
        let users = Users::open(state.users.as_fd())?;
        let connection = Connection { device: state.device.0, init: &state.init, terms, is_new, journal, users, table };
        let ended = move |result| drop(events.send(Event::Unmounted(result)));
        // Before any request or command is heard: the keeper saves and upgrades only a mount that it knows to be ready.
        let joined = || {
            state.device_number.iter().filter(|_| is_new).for_each(|number| fuse::device::widen_read_ahead(number));
            logging::set_starting(false);
            parent.link.tell(&Report::Ready(terms));
        };
        let session = Session::start(&fs, connection, server.tunnels()?, joined, ended)
            .context("cannot join the kernel's connection")?;
        server.start().context("cannot open the control socket")?;
        Ok(Self { fs, session, server, parent: parent.clone(), sees_mount: state.origin == Origin::Own })
    }

    fn serve(&self, events: &Receiver<Event>, trims: bool) -> anyhow::Result<()> {
        let mut patience = DRAIN_AFTER_UNMOUNT;
        loop {
            match events.recv_timeout(TRIM_INTERVAL) {
                Ok(Event::Order(Order::LeaveTerminal)) => detach::leave_terminal(),
                Ok(Event::Order(Order::Retire)) => {
                    self.fs.drain(Instant::now() + DRAIN_BEFORE_UPGRADE);
                    match self.session.retire() {
                        Ok(()) => break patience = trace::HANDOVER_PATIENCE,
                        Err(error) => {
                            self.fs.context().read_ahead.resume();
                            self.parent.link.tell(&Report::CannotRetire(format!("{error:#}")));
                        }
                    }
                }
                Ok(Event::Order(Order::Sync)) => {
                    patience = DRAIN_AFTER_SIGNAL;
                    self.sync()?;
                }
                Ok(Event::Order(Order::Stop)) => break self.wind_down(DRAIN_AFTER_SIGNAL),
                Ok(Event::Unmounted(result)) => {
                    result.context("the connection to the kernel failed")?;
                    self.parent.link.tell(&Report::Unmounted);
                    break self.wind_down(patience);
                }
                Ok(Event::Order(Order::Done { .. })) => {}
                Err(_) if trims => trim_arenas(),
                Err(_) => {}
            }
        }
        if let Err(error) = crate::service::within(patience, trace::stop) {
            log::warn!("cannot finish the trace: {error}");
        }
        // At once: dropping the filesystem could wait for the source, or undo what a successor needs.
        std::process::exit(0)
    }

    fn wind_down(&self, patience: Duration) {
        self.server.close();
        if !self.fs.drain(Instant::now() + patience) {
            log::warn!("some blocks had not reached the disk or the remote after {patience:?}, and are dropped");
        }
    }

    /// On a thread of its own, since a stalled source must not keep us from ending.
    fn sync(&self) -> io::Result<()> {
        let (fs, parent) = (self.fs.clone(), self.parent.clone());
        let is_needed = self.sees_mount && !fs.config().read_only;
        let sync = move || {
            if is_needed {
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
