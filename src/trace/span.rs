//! The two ways to time something: a [`Span`] stays on its thread, a [`Task`] may leave it.

use std::cell::Cell;
use std::marker::PhantomData;
use std::path::Path;
use std::sync::Arc;

use crate::clock::monotonic_ns;
use crate::stats::{self, Op, Tier};

/// The `args` of a trace event.
#[derive(Clone, Debug, Default)]
pub struct Args {
    /// Relative to the source.
    pub path: Option<Arc<Path>>,
    /// Which of a run's directories that is: an index into `directories` of `warmfs_settings`.
    pub directory: Option<u16>,
    /// The process that made the request, and its thread.
    pub pid: Option<u32>,
    pub tid: Option<u32>,
    pub errno: Option<i32>,
    pub offset: Option<u64>,
    pub size: Option<u64>,
    pub file_size: Option<u64>,
    pub tier: Option<Tier>,
    pub status: Option<u16>,
}

pub(super) struct Event {
    pub op: Op,
    pub start_ns: u64,
    pub end_ns: u64,
    /// The thread whose track it nests on, or `None` for the writer to find it a free track.
    pub thread: Option<Arc<Thread>>,
    pub args: Args,
    pub stages: Vec<Stage>,
}

pub(super) struct Stage {
    pub op: Op,
    pub start_ns: u64,
    pub end_ns: u64,
}

pub(super) struct Thread {
    pub id: u32,
    pub name: String,
}

thread_local! {
    static THREAD: Arc<Thread> = Arc::new(Thread {
        id: rustix::thread::gettid().as_raw_pid() as u32,
        name: std::thread::current().name().unwrap_or("thread").to_owned(),
    });
    /// The start of the task that this thread is running from beginning to end, if any.
    static INLINE_TASK: Cell<u64> = const { Cell::new(0) };
}

/// Times a scope. Scopes nest, so these go on their thread's own track.
pub struct Span {
    task: Task,
    stays_on_thread: PhantomData<*const ()>,
}

impl Span {
    pub fn start(op: Op) -> Self {
        let mut task = Task::start(op);
        task.scoped = true;
        Self { task, stays_on_thread: PhantomData }
    }

    /// Starts a span about one file.
    pub fn on(op: Op, path: &Path) -> Self {
        let mut span = Self::start(op);
        span.describe(|args| args.path = Some(path.into()));
        span
    }

    /// Runs `fill` only while tracing, so that nothing is built for a trace that nobody records.
    pub fn describe(&mut self, fill: impl FnOnce(&mut Args)) {
        self.task.describe(fill);
    }
}

/// Times work that may move between threads or overlap other work on one. It ends when dropped.
pub struct Task {
    op: Op,
    start_ns: u64,
    traced: bool,
    scoped: bool,
    caller: Option<u32>,
    args: Args,
    stage: Option<(Op, u64)>,
    stages: Vec<Stage>,
}

impl Task {
    pub fn start(op: Op) -> Self {
        let start_ns = monotonic_ns();
        let traced = super::enabled();
        Self {
            op,
            start_ns,
            traced,
            scoped: false,
            caller: None,
            args: Args::default(),
            stage: None,
            stages: Vec::new(),
        }
    }

    /// Starts a task about one file.
    pub fn on(op: Op, path: &Arc<Path>) -> Self {
        let mut task = Self::start(op);
        task.describe(|args| args.path = Some(path.clone()));
        task
    }

    /// Runs `fill` only while tracing.
    pub fn describe(&mut self, fill: impl FnOnce(&mut Args)) {
        if self.traced {
            fill(&mut self.args);
        }
    }

    /// Names the thread that waits for this request.
    pub fn set_caller(&mut self, tid: u32) {
        self.caller = Some(tid);
    }

    /// Begins a child span, which lasts until the next one or the end of the task.
    pub fn stage(&mut self, op: Op) {
        let now = monotonic_ns();
        self.end_stage(now);
        self.stage = Some((op, monotonic_ns()));
    }

    /// If the task ends inside `body`, it is drawn on this thread's track, around the spans that
    /// `body` made. It must then end outside all of them.
    pub fn run_inline(self, body: impl FnOnce(Self)) {
        INLINE_TASK.set(self.start_ns);
        body(self);
        INLINE_TASK.set(0);
    }

    fn end_stage(&mut self, end_ns: u64) {
        if let Some((op, start_ns)) = self.stage.take() {
            stats::record(op, end_ns - start_ns);
            if self.traced {
                self.stages.push(Stage { op, start_ns, end_ns });
            }
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if self.stage.is_some() {
            self.end_stage(monotonic_ns());
        }
        let end_ns = monotonic_ns();
        stats::record(self.op, end_ns - self.start_ns);
        if let Some(tid) = self.caller.filter(|_| self.op == Op::Read) {
            stats::callers::note_wait(tid, end_ns - self.start_ns);
        }
        if self.traced {
            let nests = self.scoped || INLINE_TASK.get() == self.start_ns;
            super::send(Event {
                op: self.op,
                start_ns: self.start_ns,
                end_ns,
                thread: nests.then(|| THREAD.try_with(Arc::clone).ok()).flatten(),
                args: std::mem::take(&mut self.args),
                stages: std::mem::take(&mut self.stages),
            });
        }
    }
}
