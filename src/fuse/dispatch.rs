//! Runs a request: on the FUSE thread if that can answer it, otherwise in a lane of the scheduler.
//!
//! Once we hold a request, not even SIGKILL frees its caller; only our reply does. So the reply to a
//! request that waits is kept where an interrupt can get at it, and each request is in the journal.

use std::ffi::OsStr;
use std::hash::BuildHasher;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use fuser::{INodeNo, Request, RequestId};
use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::answer::{Answer, Reply};
use super::context::Context;
use super::gate::{Gate, Position};
use super::journal::{self, Effect, Journal, Summary};
use crate::fetch::scheduler::{Lane, Scheduler};
use crate::fs::{Caller, Fs, NodeId, Result};
use crate::sharded::Sharded;
use crate::source::{Errno, is_proc_foreign, process_status};
use crate::stats::Op;
use crate::trace::{Args, Task};

/// How long a killed caller waits for its lock request. If that ends first, the kernel releases the lock itself.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
/// How long a request goes on after a signal to a caller of another PID namespace, which may have been harmless.
const UNSEEN_PATIENCE: Duration = Duration::from_secs(3);

pub struct Dispatcher {
    pub context: Context,
    pub journal: Journal,
    pub gate: Gate,
    pub can_resend: bool,
    waiting: Sharded<FxHashMap<u64, Arc<dyn Interruptible>>>,
    /// The process of each thread, for the trace.
    processes: Sharded<LruCache<u32, u32>>,
}

/// What a request is about.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    node: INodeNo,
    name: Option<&'a OsStr>,
    effect: Effect,
    handle: u64,
    lock_owner: u64,
}

impl<'a> Subject<'a> {
    pub fn node(node: INodeNo) -> Self {
        Self { node, name: None, effect: Effect::Repeatable, handle: 0, lock_owner: 0 }
    }

    pub fn name(parent: INodeNo, name: &'a OsStr) -> Self {
        Self { name: Some(name), ..Self::node(parent) }
    }

    /// With what a successor needs in order to finish the request.
    pub fn with_effect(self, effect: Effect, handle: u64, lock_owner: u64) -> Self {
        Self { effect, handle, lock_owner, ..self }
    }
}

/// One request, until it is answered.
pub struct Call<R> {
    dispatcher: &'static Dispatcher,
    id: u64,
    op: Op,
    pub caller: Caller,
    owed: Owed<R>,
}

/// Dropped, it answers EIO, and only then leaves the journal.
struct Owed<R> {
    task: Task,
    reply: R,
    entry: journal::Entry<'static>,
}

/// A request that has left the FUSE thread.
pub struct Ticket<R: Reply> {
    dispatcher: &'static Dispatcher,
    id: u64,
    waiting: Arc<Waiting<R>>,
}

struct Waiting<R> {
    op: Op,
    tid: u32,
    is_interrupted: AtomicBool,
    first_interrupt: OnceLock<Instant>,
    owed: Mutex<Option<Owed<R>>>,
}

trait Interruptible: Send + Sync {
    /// False if the request goes on.
    fn interrupt(&self) -> bool;
}

pub fn caller_of(request: &Request) -> Caller {
    // Only an idmapped mount leaves these out, and we do not offer one.
    let (uid, gid) = (request.uid().unwrap_or(u32::MAX - 1), request.gid().unwrap_or(u32::MAX - 1));
    // 0 is the kernel's number for a caller whom we cannot see.
    Caller { uid, gid, tid: if is_proc_foreign() { 0 } else { request.pid() } }
}

impl Dispatcher {
    /// It lasts as long as the process, so that no request has to count a reference to it.
    pub fn new(context: Context, journal: Journal, can_resend: bool) -> &'static Self {
        let processes = Sharded::new(|| LruCache::new(NonZeroUsize::MIN.saturating_add(63)));
        let (gate, waiting) = Default::default();
        Box::leak(Box::new(Self { context, journal, gate, can_resend, waiting, processes }))
    }

    /// Where the kernel cannot resend, a successor must know which ids may be waiting.
    pub fn note_id(&self, request: &Request) {
        if !self.can_resend {
            self.journal.note_id(request.request_id().0);
        }
    }

    /// Records and times a request, and has `handle` answer it.
    pub fn begin<R: Reply>(
        &'static self,
        op: Op,
        request: &Request,
        subject: Subject,
        reply: R,
        handle: impl FnOnce(Call<R>),
    ) {
        let (id, node) = (request.request_id().0, NodeId(subject.node.0));
        let detail = subject.name.map_or(subject.handle, |name| FxBuildHasher.hash_one(name));
        let summary = Summary { op: op as u8, node: node.0, detail, lock_owner: subject.lock_owner };
        self.note_id(request);
        let Some(entry) = self.journal.enter(id, summary, subject.effect) else { return reply.fail(Errno::NOMEM) };
        self.gate.wait_while(Position::Shut);
        let caller = caller_of(request);
        let path = || self.context.fs.path_of(node, subject.name);
        let mut task = Task::start(op);
        task.set_caller(caller.tid);
        task.describe(|args| (args.path, args.pid) = (path(), Some(self.process_of(caller.tid))));
        task.run_inline(|task| {
            let owed = Owed { task, reply, entry };
            if self.journal.is_poisonous(&summary) {
                log::error!("refusing {} of node {}: the daemon died each time that it tried", op.name(), node.0);
                return owed.fail(Errno::IO);
            }
            if owed.entry.earlier == Some(Effect::Change) {
                return owed.fail(Errno::IO);
            }
            handle(Call { dispatcher: self, id, op, caller, owed });
        });
        self.gate.wait_while(Position::Closing);
    }

    /// The thread's process, or the thread itself if that has gone.
    fn process_of(&self, tid: u32) -> u32 {
        let look_up = || process_status(tid, "Tgid").and_then(|pid| pid.parse().ok()).unwrap_or(tid);
        *self.processes.lock(&tid).get_or_insert(tid, look_up)
    }

    /// False if the request goes on, and should be looked at again.
    pub fn interrupt(&self, id: RequestId) -> bool {
        let waiting = self.waiting.lock(&id.0).get(&id.0).cloned();
        waiting.is_some_and(|waiting| waiting.interrupt())
    }
}

impl<R: Reply> Owed<R> {
    fn finish<T: Answer<R>>(mut self, context: &Context, result: Result<T>) {
        match result {
            Ok(answer) => {
                self.task.describe(|args| answer.describe(args));
                // Before the reply, so that whoever has been answered finds the request counted.
                drop(self.task);
                answer.send(self.reply, context);
            }
            // To the kernel, ENOSYS would mean that we lack the operation for good.
            Err(Errno::NOSYS) if !T::PASSES_ENOSYS => self.fail(Errno::NOTSUP),
            Err(errno) => self.fail(errno),
        }
    }

    fn fail(mut self, errno: Errno) {
        self.task.describe(|args| args.errno = Some(errno.raw_os_error()));
        drop(self.task);
        self.reply.fail(errno);
    }
}

impl<R: Reply> Call<R> {
    pub fn describe(&mut self, fill: impl FnOnce(&mut Args)) {
        self.owed.task.describe(fill);
    }

    /// Whether an earlier worker died while it had this request.
    pub fn is_repeated(&self) -> bool {
        self.owed.entry.earlier.is_some()
    }

    pub fn answer<T: Answer<R>>(self, result: Result<T>) {
        self.owed.finish(&self.dispatcher.context, result);
    }

    /// Answers from `known` if there is something, and otherwise from `work`.
    pub fn answer_or<T: Answer<R>>(
        self,
        known: Option<T>,
        work: impl FnOnce(&Arc<Fs>, Caller) -> Result<T> + Send + 'static,
    ) {
        match known {
            Some(answer) if answer.waits_to_send(&self.dispatcher.context) => {
                let ticket = self.ticket();
                Scheduler::global().run(Lane::Metadata, move || ticket.answer(Ok(answer)));
            }
            Some(answer) => self.answer(Ok(answer)),
            None => self.offload(work),
        }
    }

    /// For work that may be done again.
    pub fn offload<T: Answer<R>>(self, work: impl FnOnce(&Arc<Fs>, Caller) -> Result<T> + Send + 'static) {
        self.offload_to(Lane::Metadata, Effect::Repeatable, work);
    }

    pub fn offload_to<T: Answer<R>>(
        self,
        lane: Lane,
        effect: Effect,
        work: impl FnOnce(&Arc<Fs>, Caller) -> Result<T> + Send + 'static,
    ) {
        // Someone else may have made the mount, without `ro`.
        if effect == Effect::Change && self.dispatcher.context.fs.config().read_only {
            return self.owed.fail(Errno::ROFS);
        }
        let (caller, ticket) = (self.caller, self.ticket());
        Scheduler::global().run(lane, move || {
            if ticket.start(effect) {
                let result = work(&ticket.dispatcher.context.fs, caller);
                ticket.answer(result);
            }
        });
    }

    pub fn ticket(self) -> Ticket<R> {
        let (is_interrupted, first_interrupt) = Default::default();
        let (op, tid, owed) = (self.op, self.caller.tid, Mutex::new(Some(self.owed)));
        let waiting = Arc::new(Waiting { op, tid, is_interrupted, first_interrupt, owed });
        self.dispatcher.waiting.lock(&self.id).insert(self.id, waiting.clone());
        Ticket { dispatcher: self.dispatcher, id: self.id, waiting }
    }
}

impl<R: Reply> Ticket<R> {
    /// False for a request that was abandoned in the queue.
    fn start(&self, effect: Effect) -> bool {
        loop {
            if effect == Effect::Change {
                // A worker that exits at the shut gate must leave no change marked as begun.
                self.dispatcher.gate.wait_while(Position::Shut);
            }
            let owed = self.waiting.owed.lock();
            let Some(Owed { entry, .. }) = owed.as_ref().filter(|_| effect == Effect::Change) else {
                return owed.is_some();
            };
            // In this order, so that whoever shuts the gate either sees the change or holds it back.
            entry.set_effect(Effect::Change);
            if !self.dispatcher.gate.is(Position::Shut) {
                return true;
            }
            entry.set_effect(Effect::Repeatable);
        }
    }

    pub fn answer<T: Answer<R>>(self, result: Result<T>) {
        let taken = self.waiting.owed.lock().take();
        match (taken, result) {
            (Some(owed), result) => owed.finish(&self.dispatcher.context, result),
            (None, Ok(answer)) => answer.abandon(&self.dispatcher.context),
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
        let _last_reference = self.dispatcher.waiting.lock(&self.id).remove(&self.id);
    }
}

impl<R: Reply> Interruptible for Waiting<R> {
    fn interrupt(&self) -> bool {
        self.is_interrupted.store(true, Relaxed);
        let waited = self.first_interrupt.get_or_init(Instant::now).elapsed();
        // Harmless signals send interrupts too, and programs do not expect EINTR from a file. Whatever
        // signal ends a process shows as a pending SIGKILL in each of its threads.
        let pending = process_status(self.tid, "SigPnd").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
        let gives_up = match pending {
            Some(mask) => mask & (1 << (libc::SIGKILL - 1)) != 0 && (self.op != Op::Lock || waited >= LOCK_PATIENCE),
            None => waited >= UNSEEN_PATIENCE,
        };
        if gives_up && let Some(owed) = self.owed.lock().take() {
            // A caller that lives would take EINTR as its cue to make the change again.
            let errno = if owed.entry.effect() == Effect::Change { Errno::IO } else { Errno::INTR };
            owed.fail(errno);
        }
        gives_up
    }
}
