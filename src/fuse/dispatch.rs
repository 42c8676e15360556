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
use super::held_replies::HeldReplies;
use super::journal::{self, Effect, Journal, Summary};
use crate::fetch::scheduler::{Lane, Scheduler};
use crate::fs::{Caller, Fs, NodeId, Result, Touched};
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
    pub lock_replies: HeldReplies,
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
    unanswered: Unanswered<R>,
}

/// Dropped, it answers EIO, and only then leaves the journal.
struct Unanswered<R> {
    task: Task,
    reply: R,
    entry: journal::Entry<'static>,
}

/// A request that has left the FUSE thread.
pub struct PendingCall<R: Reply> {
    dispatcher: &'static Dispatcher,
    id: u64,
    waiting: Arc<Waiting<R>>,
}

struct Waiting<R> {
    op: Op,
    caller: Caller,
    /// Only for a change.
    touched: Option<Touched>,
    is_interrupted: AtomicBool,
    first_interrupt: OnceLock<Instant>,
    unanswered: Mutex<Option<Unanswered<R>>>,
    /// From `Fs::lose_reply`. It is dropped with the rest, once the work has ended.
    lost_reply: Mutex<Option<Box<dyn Send>>>,
}

trait Interruptible: Send + Sync {
    /// False if the request goes on.
    fn interrupt(&self, fs: &Fs) -> bool;
}

pub fn caller_of(request: &Request) -> Caller {
    // Only an idmapped mount leaves these out, and we do not offer one.
    let uid = request.uid().unwrap_or(u32::MAX - 1);
    let gid = request.gid().unwrap_or(u32::MAX - 1);
    // 0 is the kernel's number for a caller whom we cannot see.
    Caller { uid, gid, tid: if is_proc_foreign() { 0 } else { request.pid() } }
}

impl Dispatcher {
    /// It lasts as long as the process, so that no request has to count a reference to it.
    pub fn new(context: Context, journal: Journal, can_resend: bool) -> &'static Self {
        let processes = Sharded::new(|| LruCache::new(NonZeroUsize::MIN.saturating_add(63)));
        let gate = Gate::default();
        let lock_replies = HeldReplies::default();
        let waiting = Sharded::default();
        Box::leak(Box::new(Self { context, journal, gate, lock_replies, can_resend, waiting, processes }))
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
        let id = request.request_id().0;
        let node = NodeId(subject.node.0);
        let detail = subject.name.map_or(subject.handle, |name| FxBuildHasher.hash_one(name));
        let summary = Summary { op: op as u8, node: node.0, detail, lock_owner: subject.lock_owner };
        self.note_id(request);
        let Some(entry) = self.journal.enter(id, summary, subject.effect) else { return reply.fail(Errno::NOMEM) };
        self.gate.wait_while(Position::Shut);
        let caller = caller_of(request);
        let path = || self.context.fs.path_of(node, subject.name);
        let mut task = Task::start(op);
        task.set_caller(caller.tid);
        task.describe(|args| {
            args.path = path();
            args.directory = self.context.directory;
            args.pid = Some(self.process_of(caller.tid));
        });
        task.run_inline(|task| {
            let unanswered = Unanswered { task, reply, entry };
            if self.journal.is_poisonous(&summary) {
                log::error!("refusing {} of node {}: the daemon died each time that it tried", op.name(), node.0);
                return unanswered.fail(Errno::IO);
            }
            handle(Call { dispatcher: self, id, op, caller, unanswered });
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
        waiting.is_some_and(|waiting| waiting.interrupt(&*self.context.fs))
    }
}

impl<R: Reply> Unanswered<R> {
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
        self.unanswered.task.describe(fill);
    }

    /// Whether an earlier worker died while it had this request.
    pub fn is_repeated(&self) -> bool {
        self.unanswered.entry.earlier.is_some()
    }

    pub fn answer<T: Answer<R>>(self, result: Result<T>) {
        self.unanswered.finish(&self.dispatcher.context, result);
    }

    /// Answers from `known` if there is something, and otherwise from `work`.
    pub fn answer_or<T: Answer<R>>(
        self,
        known: Option<T>,
        work: impl FnOnce(&Arc<Fs>, Caller) -> Result<T> + Send + 'static,
    ) {
        match known {
            Some(answer) if answer.waits_to_send(&self.dispatcher.context) => {
                let pending = self.defer();
                Scheduler::global().run(Lane::Metadata, move || pending.answer(Ok(answer)));
            }
            Some(answer) => self.answer(Ok(answer)),
            None => self.offload(work),
        }
    }

    /// For work that may be done again.
    pub fn offload<T: Answer<R>>(self, work: impl FnOnce(&Arc<Fs>, Caller) -> Result<T> + Send + 'static) {
        self.offload_to(Lane::Metadata, work);
    }

    pub fn offload_to<T: Answer<R>>(
        self,
        lane: Lane,
        work: impl FnOnce(&Arc<Fs>, Caller) -> Result<T> + Send + 'static,
    ) {
        self.defer().run(lane, Effect::Repeatable, work);
    }

    /// For work that must not be done twice.
    pub fn offload_change<T: Answer<R>>(
        self,
        lane: Lane,
        touched: Touched,
        work: impl FnOnce(&Arc<Fs>, Caller) -> Result<T> + Send + 'static,
    ) {
        let fs = &self.dispatcher.context.fs;
        // Someone else may have made the mount, without `ro`.
        if fs.config().read_only {
            return self.unanswered.fail(Errno::ROFS);
        }
        if self.unanswered.entry.earlier == Some(Effect::Change) {
            fs.inherit_change(touched);
            return self.unanswered.fail(Errno::IO);
        }
        self.defer_about(Some(touched)).run(lane, Effect::Change, work);
    }

    /// For a request that another thread will answer.
    pub fn defer(self) -> PendingCall<R> {
        self.defer_about(None)
    }

    fn defer_about(self, touched: Option<Touched>) -> PendingCall<R> {
        let waiting = Arc::new(Waiting {
            op: self.op,
            caller: self.caller,
            touched,
            is_interrupted: AtomicBool::new(false),
            first_interrupt: OnceLock::new(),
            unanswered: Mutex::new(Some(self.unanswered)),
            lost_reply: Mutex::new(None),
        });
        self.dispatcher.waiting.lock(&self.id).insert(self.id, waiting.clone());
        PendingCall { dispatcher: self.dispatcher, id: self.id, waiting }
    }
}

impl<R: Reply> PendingCall<R> {
    fn run<T: Answer<R>>(
        self,
        lane: Lane,
        effect: Effect,
        work: impl FnOnce(&Arc<Fs>, Caller) -> Result<T> + Send + 'static,
    ) {
        Scheduler::global().run(lane, move || {
            if self.start(effect) {
                let result = work(&self.dispatcher.context.fs, self.waiting.caller);
                self.answer(result);
            }
        });
    }

    /// False for a request that was abandoned in the queue.
    fn start(&self, effect: Effect) -> bool {
        loop {
            if effect == Effect::Change {
                // A worker that exits at the shut gate must leave no change marked as begun.
                self.dispatcher.gate.wait_while(Position::Shut);
            }
            let unanswered = self.waiting.unanswered.lock();
            let Some(Unanswered { entry, .. }) = unanswered.as_ref().filter(|_| effect == Effect::Change) else {
                return unanswered.is_some();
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
        if self.waiting.op == Op::Lock {
            self.dispatcher.lock_replies.send_or_hold(self.id, move || self.send(result));
        } else {
            self.send(result);
        }
    }

    fn send<T: Answer<R>>(self, result: Result<T>) {
        let taken = self.waiting.unanswered.lock().take();
        match (taken, result) {
            (Some(unanswered), result) => unanswered.finish(&self.dispatcher.context, result),
            (None, Ok(answer)) => answer.abandon(&self.dispatcher.context),
            (None, Err(_)) => {}
        }
    }

    /// The lock that this request waits for may belong to a caller whose reply is being held.
    pub fn let_lock_holders_go_on(&self) {
        self.dispatcher.lock_replies.flush();
    }

    /// Set by any signal to the caller.
    pub fn interrupted(&self) -> &AtomicBool {
        &self.waiting.is_interrupted
    }
}

impl<R: Reply> Drop for PendingCall<R> {
    fn drop(&mut self) {
        let _last_reference = self.dispatcher.waiting.lock(&self.id).remove(&self.id);
    }
}

impl<R: Reply> Interruptible for Waiting<R> {
    fn interrupt(&self, fs: &Fs) -> bool {
        self.is_interrupted.store(true, Relaxed);
        let waited = self.first_interrupt.get_or_init(Instant::now).elapsed();
        // Harmless signals send interrupts too, and programs do not expect EINTR from a file. Whatever
        // signal ends a process shows as a pending SIGKILL in each of its threads.
        let signals = process_status(self.caller.tid, "SigPnd").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
        let gives_up = match signals {
            Some(mask) => mask & (1 << (libc::SIGKILL - 1)) != 0 && (self.op != Op::Lock || waited >= LOCK_PATIENCE),
            None => waited >= UNSEEN_PATIENCE,
        };
        if gives_up && let Some(unanswered) = self.unanswered.lock().take() {
            let has_begun_change = unanswered.entry.effect() == Effect::Change;
            if has_begun_change && let Some(touched) = &self.touched {
                *self.lost_reply.lock() = fs.lose_reply(touched.clone());
            }
            // On EINTR the kernel forgets the names of a rename or a removal at once. But a caller that lives would
            // take it as its cue to make the change again.
            let may_live = signals.is_none();
            unanswered.fail(if has_begun_change && may_live { Errno::IO } else { Errno::INTR });
        }
        gives_up
    }
}
