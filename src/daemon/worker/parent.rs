//! The keeper, as its worker sees it.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam_channel::Sender;
use parking_lot::Mutex;

use crate::control::Supervisor;
use crate::daemon::link::{Link, Order, Report};
use crate::fs::Keeper;
use crate::trace;

pub struct Parent {
    pub link: Link,
    last_call: AtomicU64,
    calls: Mutex<HashMap<u64, Sender<bool>>>,
}

impl Parent {
    pub fn new(link: Link) -> Self {
        Self { link, last_call: AtomicU64::new(0), calls: Mutex::default() }
    }

    /// Returns when the keeper has died.
    pub fn listen(&self, obey: impl Fn(Order)) {
        while let Some((order, _)) = self.link.receive() {
            match order {
                Some(Order::Done { call, is_ok }) => {
                    if let Some(done) = self.calls.lock().remove(&call) {
                        let _ = done.send(is_ok);
                    }
                }
                Some(order) => obey(order),
                None => {}
            }
        }
        // The kernel is about to kill us.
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
pub struct KeeperOfMount {
    pub parent: Arc<Parent>,
    pub mount: usize,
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
