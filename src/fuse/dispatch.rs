//! Runs a request: on the FUSE thread if that can answer it, otherwise on a pool.
//!
//! Once we hold a request, not even SIGKILL frees its caller; only our reply does. So the reply to a
//! request that waits is kept where an interrupt can get at it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fuser::{INodeNo, Request, RequestId};
use lru::LruCache;
use parking_lot::Mutex;

use super::answer::{Answer, Reply};
use super::passthrough::Passthrough;
use crate::fs::{Caller, Fs, NodeId, Result};
use crate::source::{Errno, process_status};
use crate::stats::Op;
use crate::trace::{Args, Task};
use crate::workers::Pool;

pub struct Shared {
    pub fs: Arc<Fs>,
    pub passthrough: Option<Passthrough>,
    /// These may wait for reads and writes to finish, and so must not share their threads.
    pub metadata: Pool,
    pub writes: Pool,
    pub lock_waits: Pool,
    waiting: Mutex<HashMap<u64, Arc<dyn Interruptible>>>,
    /// The process of each thread, for the trace.
    processes: Mutex<LruCache<u32, u32>>,
}

/// One request, until it is answered.
pub struct Call<'a, R> {
    shared: &'a Arc<Shared>,
    id: u64,
    pub caller: Caller,
    task: Task,
    reply: R,
}

/// A request that has left the FUSE thread. Dropped unanswered, it answers EIO.
pub struct Ticket<R: Reply> {
    shared: Arc<Shared>,
    id: u64,
    waiting: Arc<Waiting<R>>,
}

struct Waiting<R> {
    tid: u32,
    is_interrupted: AtomicBool,
    reply: Mutex<Option<(Task, R)>>,
}

trait Interruptible: Send + Sync {
    /// False if the request goes on.
    fn interrupt(&self) -> bool;
}

impl Shared {
    pub fn new(fs: Arc<Fs>) -> Arc<Self> {
        Arc::new(Self {
            passthrough: fs.config().passthrough.then(Passthrough::default),
            fs,
            metadata: Pool::new("metadata", 256),
            writes: Pool::new("write", 64),
            lock_waits: Pool::new("lock wait", 4096),
            waiting: Mutex::default(),
            processes: Mutex::new(LruCache::new(NonZeroUsize::MIN.saturating_add(4095))),
        })
    }

    /// Times a request about `node`, or about `name` in it, and has `handle` answer it.
    pub fn begin<'a, R: Reply>(
        self: &'a Arc<Self>,
        op: Op,
        request: &Request,
        (node, name): (INodeNo, Option<&OsStr>),
        reply: R,
        handle: impl FnOnce(Call<'a, R>),
    ) {
        // Only an idmapped mount leaves these out, and we do not offer one.
        let (uid, gid) = (request.uid().unwrap_or(u32::MAX - 1), request.gid().unwrap_or(u32::MAX - 1));
        let caller = Caller { uid, gid, tid: request.pid() };
        let mut task = Task::start(op);
        task.describe(|args| {
            (args.path, args.pid) = (self.fs.path_of(NodeId(node.0), name), Some(self.process_of(caller.tid)))
        });
        task.run_inline(|task| {
            let call = Call { shared: self, id: request.request_id().0, caller, task, reply };
            // A panic would silently end this FUSE thread. The dropped reply answers EIO.
            let _ = catch_unwind(AssertUnwindSafe(|| handle(call)));
        });
    }

    fn process_of(&self, tid: u32) -> u32 {
        *self
            .processes
            .lock()
            .get_or_insert(tid, || process_status(tid, "Tgid").and_then(|pid| pid.parse().ok()).unwrap_or(tid))
    }

    /// False if the request goes on, and should be looked at again.
    pub fn interrupt(&self, id: RequestId) -> bool {
        let waiting = self.waiting.lock().get(&id.0).cloned();
        waiting.is_some_and(|waiting| waiting.interrupt())
    }
}

fn finish<R: Reply, T: Answer<R>>(shared: &Shared, mut task: Task, reply: R, result: Result<T>) {
    match result {
        Ok(answer) => {
            task.describe(|args| answer.describe(args));
            // Before the reply, so that whoever has been answered finds the request counted.
            drop(task);
            answer.send(reply, shared);
        }
        Err(errno) => fail(task, reply, errno),
    }
}

fn fail(mut task: Task, reply: impl Reply, errno: Errno) {
    task.describe(|args| args.errno = Some(errno.raw_os_error()));
    drop(task);
    reply.fail(errno);
}

impl<R: Reply> Call<'_, R> {
    pub fn describe(&mut self, fill: impl FnOnce(&mut Args)) {
        self.task.describe(fill);
    }

    pub fn answer<T: Answer<R>>(self, result: Result<T>) {
        finish(self.shared, self.task, self.reply, result);
    }

    /// Answers from `known` if there is something, and otherwise from `work` on a pool.
    pub fn answer_or<T: Answer<R>>(
        self,
        known: Option<T>,
        work: impl FnOnce(&Arc<Fs>, Caller) -> Result<T> + Send + 'static,
    ) {
        match known {
            Some(answer) => self.answer(Ok(answer)),
            None => self.offload(work),
        }
    }

    pub fn offload<T: Answer<R>>(self, work: impl FnOnce(&Arc<Fs>, Caller) -> Result<T> + Send + 'static) {
        let pool = &self.shared.metadata;
        self.offload_to(pool, work);
    }

    pub fn offload_to<T: Answer<R>>(
        self,
        pool: &Pool,
        work: impl FnOnce(&Arc<Fs>, Caller) -> Result<T> + Send + 'static,
    ) {
        let (caller, ticket) = (self.caller, self.ticket());
        pool.run(move || {
            // Nobody waits for a request that was abandoned in the queue.
            if ticket.waiting.reply.lock().is_some() {
                let result = work(&ticket.shared.fs, caller);
                ticket.answer(result);
            }
        });
    }

    pub fn ticket(self) -> Ticket<R> {
        let reply = Mutex::new(Some((self.task, self.reply)));
        let waiting = Arc::new(Waiting { tid: self.caller.tid, is_interrupted: AtomicBool::new(false), reply });
        self.shared.waiting.lock().insert(self.id, waiting.clone());
        Ticket { shared: self.shared.clone(), id: self.id, waiting }
    }
}

impl<R: Reply> Ticket<R> {
    pub fn answer<T: Answer<R>>(self, result: Result<T>) {
        let taken = self.waiting.reply.lock().take();
        match (taken, result) {
            (Some((task, reply)), result) => finish(&self.shared, task, reply, result),
            (None, Ok(answer)) => answer.abandon(&self.shared),
            (None, Err(_)) => {}
        }
    }

    /// Set by any signal to the caller.
    pub fn interrupted(&self) -> &AtomicBool {
        &self.waiting.is_interrupted
    }
}

impl<R: Reply> Drop for Ticket<R> {
    fn drop(&mut self) {
        self.shared.waiting.lock().remove(&self.id);
    }
}

impl<R: Reply> Interruptible for Waiting<R> {
    fn interrupt(&self) -> bool {
        self.is_interrupted.store(true, Relaxed);
        // Harmless signals send interrupts too, and programs do not expect EINTR from a file. Whatever
        // signal ends a process shows as a pending SIGKILL in each of its threads.
        let pending = process_status(self.tid, "SigPnd").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
        let is_dying = pending.is_some_and(|mask| mask & (1 << (libc::SIGKILL - 1)) != 0);
        if is_dying && let Some((task, reply)) = self.reply.lock().take() {
            fail(task, reply, Errno::INTR);
        }
        is_dying
    }
}
