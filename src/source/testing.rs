//! A source that a unit test scripts: a real directory, whose calls can be counted, failed and held up.
//!
//! Calls go by their `Op` and their path in the source, which is "" for the root. `open_dir` is an `Op::SourceStat`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tempfile::TempDir;

use super::{Attrs, Description, Errno, Result, Source};
pub use crate::stats::Op;

const DEADLINE: Duration = Duration::from_secs(30);

pub struct TestSource {
    source: Arc<Source>,
    _directory: TempDir,
}

impl TestSource {
    /// Empty, open to all, and described as local. Its files count as settled at once.
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        rustix::fs::chmod(directory.path(), 0o755.into()).unwrap();
        let test = Self { source: Arc::new(Source::open(directory.path()).unwrap()), _directory: directory };
        test.set_settled_at_once(true);
        test.describe(Description::LOCAL);
        test
    }

    pub fn source(&self) -> Arc<Source> {
        self.source.clone()
    }

    pub fn path(&self) -> &Path {
        self.source.path()
    }

    /// Writes a file in place, behind the source's back, and makes the directories above it.
    pub fn write(&self, path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
        let path = self.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }

    pub fn describe(&self, description: Description) {
        let filesystems = &self.source.root.filesystems;
        filesystems.set_root(filesystems.known().root_device, description);
    }

    pub fn hide_birth_times(&self) {
        self.script().hides_birth_times.store(true, SeqCst);
    }

    pub fn set_settled_at_once(&self, at_once: bool) {
        self.script().settles_at_once.store(at_once, SeqCst);
    }

    /// How many such calls have begun, the failed and the paused included.
    pub fn count(&self, op: Op) -> usize {
        self.script().state.lock().counts.iter().filter(|(call, _)| call.0 == op.name()).map(|(_, count)| count).sum()
    }

    pub fn count_on(&self, op: Op, path: impl AsRef<Path>) -> usize {
        self.script().state.lock().counts.get(&call(op, path)).copied().unwrap_or(0)
    }

    /// Fails every such call until `heal`.
    pub fn fail(&self, op: Op, path: impl AsRef<Path>, errno: Errno) {
        self.script().state.lock().failures.insert(call(op, path), errno);
    }

    pub fn heal(&self) {
        self.script().state.lock().failures.clear();
    }

    /// Stops the next such call before it reaches the directory. Later ones pass.
    pub fn pause(&self, op: Op, path: impl AsRef<Path>) -> Gate {
        self.gate(call(op, path), Moment::Before, 1)
    }

    /// Stops the next such call once it has its answer. Later ones pass.
    pub fn pause_after(&self, op: Op, path: impl AsRef<Path>) -> Gate {
        self.gate(call(op, path), Moment::After, 1)
    }

    /// Stops every such call before it reaches the directory.
    pub fn pause_all(&self, op: Op, path: impl AsRef<Path>) -> Gate {
        self.gate(call(op, path), Moment::Before, usize::MAX)
    }

    fn gate(&self, call: Call, moment: Moment, room: usize) -> Gate {
        let stop = Arc::new(Stop { call, moment, room, state: Mutex::default(), changed: Condvar::new() });
        self.script().state.lock().stops.push(Arc::downgrade(&stop));
        Gate(stop)
    }

    fn script(&self) -> &Script {
        &self.source.root.script
    }
}

/// Dropping it lets the stopped calls go on.
#[must_use]
pub struct Gate(Arc<Stop>);

impl Gate {
    pub fn wait_until_reached(&self) {
        let mut state = self.0.state.lock();
        self.0.changed.wait_while_for(&mut state, |state| state.stopped == 0, DEADLINE);
        assert!(state.stopped > 0, "no call reached the gate at {:?}", self.0.call);
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.state.lock().is_open = true;
        self.0.changed.notify_all();
    }
}

type Call = (&'static str, PathBuf);

fn call(op: Op, path: impl AsRef<Path>) -> Call {
    (op.name(), path.as_ref().to_owned())
}

#[derive(Clone, Copy, PartialEq)]
enum Moment {
    Before,
    After,
}

struct Stop {
    call: Call,
    moment: Moment,
    /// How many calls it stops.
    room: usize,
    state: Mutex<StopState>,
    changed: Condvar,
}

#[derive(Default)]
struct StopState {
    stopped: usize,
    is_open: bool,
}

impl Stop {
    /// Waits for the gate to open. False if it had no room for this call.
    fn hold(&self) -> bool {
        let mut state = self.state.lock();
        if state.is_open || state.stopped == self.room {
            return false;
        }
        state.stopped += 1;
        self.changed.notify_all();
        self.changed.wait_while(&mut state, |state| !state.is_open);
        true
    }
}

#[derive(Default)]
pub(super) struct Script {
    state: Mutex<ScriptState>,
    settles_at_once: AtomicBool,
    hides_birth_times: AtomicBool,
}

#[derive(Default)]
struct ScriptState {
    counts: HashMap<Call, usize>,
    failures: HashMap<Call, Errno>,
    stops: Vec<Weak<Stop>>,
}

impl Script {
    pub fn run<T>(&self, op: Op, path: &Path, real: impl FnOnce() -> Result<T>) -> Result<T> {
        let call = call(op, path);
        *self.state.lock().counts.entry(call.clone()).or_default() += 1;
        self.stop(&call, Moment::Before);
        let failure = self.state.lock().failures.get(&call).copied();
        let result = failure.map_or_else(real, Err);
        self.stop(&call, Moment::After);
        result
    }

    fn stop(&self, call: &Call, moment: Moment) {
        let stops: Vec<_> = self.state.lock().stops.iter().filter_map(Weak::upgrade).collect();
        let _ = stops.iter().any(|stop| stop.call == *call && stop.moment == moment && stop.hold());
    }

    pub fn settles_at_once(&self) -> bool {
        self.settles_at_once.load(SeqCst)
    }

    pub fn adjust(&self, attrs: Attrs) -> Attrs {
        if self.hides_birth_times.load(SeqCst) { Attrs { birth: 0, ..attrs } } else { attrs }
    }
}
