//! One worker's time on a connection to the kernel: joining it, and taking over what another left.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::thread;

use fuser::{INodeNo, Notifier, SessionACL};

use super::adapter::{Adapter, Ioctl};
use super::context::Context;
use super::dispatch::Dispatcher;
use super::journal::{Effect, Journal};
use super::kernel::{self, Init};
use super::negotiated::Negotiated;
use super::owners::Owners;
use super::passthrough::Passthrough;
use super::threads;
use crate::fetch::scheduler::{Lane, Scheduler};
use crate::fs::table::Table;
use crate::fs::{Fs, HandleId, Kernel, NodeId};
use crate::source::Errno;

/// How far from the highest id that was noted a request can be that was read but not yet recorded.
const UNRECORDED_BEHIND: u64 = 1 << 17;
const UNRECORDED_AHEAD: u64 = 1 << 13;

/// What a worker is given of the connection.
pub struct Connection<'a> {
    pub device: OwnedFd,
    pub init: &'a Init,
    pub negotiated: Negotiated,
    /// Whether the kernel still waits for the answer to its INIT.
    pub is_new: bool,
    pub journal: Journal,
    pub table: Arc<Table>,
    /// Its place among the mounts of this process, which share their threads.
    pub index: usize,
    pub mounts_in_process: usize,
    /// The run's other directories that are mounted below this one, relative to its root.
    pub inner_mounts: Vec<PathBuf>,
}

/// A connection whose requests are being answered.
pub struct Session {
    pub(super) dispatcher: &'static Dispatcher,
    device: Arc<OwnedFd>,
    /// The number of the descriptor that fuser reads and writes.
    channel: i32,
    /// Until its threads are started.
    unstarted: Option<fuser::Session<Adapter>>,
}

/// Makes the descriptor `number` another name for `file`.
fn redirect(number: i32, file: BorrowedFd) -> io::Result<()> {
    // SAFETY: the number stays open and stays its owner's.
    if unsafe { libc::dup3(file.as_raw_fd(), number, libc::O_CLOEXEC) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

impl Session {
    /// Reads no request yet. No other worker may be running.
    pub fn join(fs: &Arc<Fs>, connection: Connection, ioctl: Ioctl) -> io::Result<Self> {
        let Connection { device, init, negotiated, is_new, journal, table, index, mounts_in_process, inner_mounts } =
            connection;
        let device = Arc::new(device);
        let read_only = fs.config().read_only;
        let passthrough = fs.config().passthrough.then(|| Passthrough::new(table, device.clone()));
        let owners = negotiated.maps_owners.then(Owners::of_this_process);
        let directory = (mounts_in_process > 1).then_some(index as u16);
        let context = Context { fs: fs.clone(), passthrough, owners, directory };
        let dispatcher = Dispatcher::new(context, journal, init.can_resend());

        // fuser needs an INIT, so it gets the kernel's through a socket, which then becomes the device.
        let (ours, theirs) = UnixDatagram::pair()?;
        let channel = theirs.as_raw_fd();
        ours.send(&init.0)?;
        super::buffers::prepare(read_only);
        let mut config = fuser::Config::default();
        let thread_count = threads::count(mounts_in_process);
        config.n_threads = Some(thread_count);
        crate::fetch::set_request_threads(thread_count);
        // The kernel keeps other users out, unless the mount lets them in.
        let adapter = Adapter::new(dispatcher, negotiated, ioctl);
        let session = fuser::Session::from_fd(adapter, theirs.into(), SessionACL::All, config)?;
        redirect(channel, device.as_fd())?;

        let this = Self { dispatcher, device, channel, unstarted: None };
        if is_new {
            this.end_diversion(&ours)?;
        } else if dispatcher.can_resend {
            kernel::resend(this.device.as_fd())?;
        } else {
            this.answer_lost();
        }
        let caches = KernelCaches { notifier: session.notifier(), fs: Arc::downgrade(fs), inner_mounts };
        fs.context().kernel.attach(Box::new(caches));
        Ok(Self { unstarted: Some(session), ..this })
    }

    /// Answers requests on other threads, and calls `ended` once the mount is gone.
    pub fn start(&mut self, ended: impl FnOnce(io::Result<()>) + Send + 'static) -> io::Result<()> {
        let Some(session) = self.unstarted.take() else { return Ok(()) };
        thread::Builder::new().name("session".into()).spawn(move || ended(session.run())).map(drop)
    }

    /// Has fuser read and write a silent socket in place of the device. Gives the socket's other end.
    pub(super) fn divert(&self) -> io::Result<UnixDatagram> {
        let (ours, theirs) = UnixDatagram::pair()?;
        redirect(self.channel, theirs.as_fd())?;
        Ok(ours)
    }

    /// Gives fuser the device, and passes on what it has written to the socket.
    pub(super) fn end_diversion(&self, socket: &UnixDatagram) -> io::Result<()> {
        redirect(self.channel, self.device.as_fd())?;
        let mut buffer = vec![0; 64 << 10];
        socket.set_nonblocking(true)?;
        while let Ok(length) = socket.recv(&mut buffer) {
            let message = buffer[..length].to_vec();
            if kernel::is_notification(&message) {
                // It may wait for a request that nobody is reading.
                let device = self.device.clone();
                Scheduler::global().run(Lane::Notify, move || _ = rustix::io::write(device, &message));
            } else {
                rustix::io::write(&self.device, &message)?;
            }
        }
        Ok(())
    }

    /// On ESTALE the kernel walks a path again and reads a page again, so most callers notice nothing.
    fn answer_lost(&self) {
        let Dispatcher { journal, context, .. } = self.dispatcher;
        let device = self.device.as_fd();
        let highest = journal.highest_id();
        let mut flushes = Vec::new();
        journal.take_lost(|id, lost| {
            let (handle, owner) = (HandleId(lost.summary.detail), lost.summary.lock_owner);
            match lost.effect {
                Effect::Repeatable => kernel::answer(device, id, Err(Errno::STALE)),
                Effect::Change => kernel::answer(device, id, Err(Errno::IO)),
                Effect::LockWait => kernel::answer(device, id, Err(Errno::NOLCK)),
                // Nobody would ask for these again, and locks would stay.
                Effect::Flush => flushes.push((id, handle, owner)),
                Effect::Release => {
                    let descriptors = context.fs.release(handle);
                    Scheduler::global().run(Lane::Metadata, move || drop(descriptors));
                    kernel::answer(device, id, Ok(()));
                }
            }
        });
        // A request that was read and not recorded has had no effect.
        for id in ids_around(highest).filter(|id| flushes.iter().all(|flush| flush.0 != *id)) {
            kernel::answer(device, id, Err(Errno::STALE));
        }
        for (id, handle, owner) in flushes {
            let device = self.device.clone();
            let flush = move || kernel::answer(device.as_fd(), id, context.fs.flush(handle, owner));
            Scheduler::global().run(Lane::Metadata, flush);
        }
    }
}

struct KernelCaches {
    notifier: Notifier,
    fs: Weak<Fs>,
    inner_mounts: Vec<PathBuf>,
}

impl KernelCaches {
    fn leads_to_inner_mount(&self, parent: NodeId, name: &OsStr) -> bool {
        if !self.inner_mounts.iter().any(|mount| mount.iter().any(|component| component == name)) {
            return false;
        }
        let path = self.fs.upgrade().and_then(|fs| fs.path_of(parent, Some(name)));
        path.is_none_or(|path| self.inner_mounts.iter().any(|mount| mount.starts_with(&path)))
    }
}

/// A notification fails only if the kernel has forgotten the node or the mount, which is just as good.
impl Kernel for KernelCaches {
    fn expire_attrs(&self, node: NodeId) {
        let _ = self.notifier.inval_inode(INodeNo(node.0), -1, 0);
    }

    fn drop_pages(&self, node: NodeId) {
        let _ = self.notifier.inval_inode(INodeNo(node.0), 0, 0);
    }

    fn expire_name(&self, parent: NodeId, name: &OsStr) {
        // Before Linux 6.2 a name can only be dropped.
        if self.notifier.expire_entry(INodeNo(parent.0), name).is_err() {
            self.forget_name(parent, name);
        }
    }

    fn forget_name(&self, parent: NodeId, name: &OsStr) {
        // The kernel detaches whatever is mounted at or below a name that it forgets.
        if !self.leads_to_inner_mount(parent, name) {
            let _ = self.notifier.inval_entry(INodeNo(parent.0), name);
        }
    }
}

/// Every id that an unrecorded request may have. Ids are even.
fn ids_around(highest: u64) -> impl Iterator<Item = u64> {
    (highest.saturating_sub(UNRECORDED_BEHIND).max(2)..highest.saturating_add(UNRECORDED_AHEAD)).step_by(2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_to_sweep_surround_the_highest_whatever_the_journal_says() {
        for highest in [2, 1 << 40, u64::MAX - 1] {
            assert!(ids_around(highest).any(|id| id == highest));
        }
    }
}
