//! The process that answers the requests of a mount, or of all the mounts of a run.

mod allocator;
mod parent;
mod startup;

use std::fs::File;
use std::io;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use crossbeam_channel::{Receiver, Sender};

use parent::Parent;
use startup::Served;

use super::child::Briefing;
use super::detach;
use super::link::{Link, Order, Report};
use super::settings::Parse;
use super::state::{Origin, State};
use crate::fuse;
use crate::service::within;
use crate::{logging, trace};

/// How long pending writes to the disk and the remote may take after an unmount, a signal, and an upgrade.
pub const DRAIN_AFTER_UNMOUNT: Duration = Duration::from_secs(20);
pub const DRAIN_AFTER_SIGNAL: Duration = Duration::from_secs(5);
const DRAIN_BEFORE_UPGRADE: Duration = Duration::from_secs(2);
const TRIM_INTERVAL: Duration = Duration::from_secs(5);

enum Event {
    Order(Order),
    Unmounted(io::Result<()>),
}

/// Signals come blocked from the keeper and stay so: a scheduler signals every process, and only the keeper counts.
pub fn run((state, briefing, link): (State, Briefing, Link), parse: Parse) -> anyhow::Result<ExitCode> {
    let arenas = allocator::tune();
    let parent = Arc::new(Parent::new(link));
    logging::write_in_background();
    let keeper = parent.clone();
    exit_on_panic(move |last_words| keeper.link.tell(&Report::Failed(last_words)));
    let (events, received) = crossbeam_channel::unbounded();
    let listener = parent.clone();
    let orders = events.clone();
    let listen = move || listener.listen(|order| drop(orders.send(Event::Order(order))));
    thread::Builder::new().name("keeper".into()).spawn(listen)?;
    let worker = Worker::start(state, briefing, parse, &parent, events);
    let Err(error) = worker.and_then(|worker| worker.serve(&received, arenas > 1)) else {
        return Ok(ExitCode::SUCCESS);
    };
    parent.link.tell(&Report::Failed(format!("{error:#}")));
    Ok(ExitCode::FAILURE)
}

/// A panic may leave any state half changed, and its thread's work undone. A successor starts from what is sound.
fn exit_on_panic(report: impl Fn(String) + Send + Sync + 'static) {
    std::panic::set_hook(Box::new(move |panic| {
        report(format!("a bug: {panic}"));
        // SAFETY: it only ends the process. Exit handlers could wait for a lock that this thread holds.
        unsafe { libc::_exit(101) }
    }));
}

struct Worker {
    mounts: Vec<Served>,
    parent: Arc<Parent>,
    /// Whether the mount points are paths that we can reach.
    sees_mounts: bool,
}

impl Worker {
    fn start(
        state: State,
        briefing: Briefing,
        parse: Parse,
        parent: &Arc<Parent>,
        events: Sender<Event>,
    ) -> anyhow::Result<Self> {
        let sees_mounts = state.origin == Origin::Own;
        let mut mounts = startup::join_mounts(state, briefing, parse, parent)?;
        for served in &mut mounts {
            let events = events.clone();
            served.session.start(move |result| drop(events.send(Event::Unmounted(result))))?;
            served.server.start().context("cannot open the control socket")?;
        }
        Ok(Self { mounts, parent: parent.clone(), sees_mounts })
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
                Err(_) if trims => allocator::trim(),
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
        let retired = fuse::retire(&sessions);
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
