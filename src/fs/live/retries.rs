//! The kernel's second try. On ESTALE it looks the path up anew and repeats the call, but only once.
//!
//! No request says that it is a second try. So whatever a thread looks up soon after an ESTALE is opened and held,
//! and the kernel may not keep its name meanwhile. Any call by name that comes to a held file has then just looked it
//! up, and may go on with it even if it has lost the name since.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::node::FileId;
use crate::fs::{Caller, NodeId};
use crate::source::SourceFile;

/// How long after an ESTALE the same thread's requests count as the second try.
pub const RETRY_WINDOW: Duration = Duration::from_secs(1);
const MAX_NOTES: usize = 256;

/// All callers in another PID namespace have the thread id 0, so that id may have many notes.
#[derive(Default)]
pub struct Retries {
    told: Notes<NodeId>,
    found: Notes<(FileId, Arc<SourceFile>)>,
}

struct Note<T> {
    tid: u32,
    made: Instant,
    about: T,
}

/// The oldest first. Closing a file may wait for the source, so none is dropped under the lock.
struct Notes<T> {
    list: Mutex<VecDeque<Note<T>>>,
    /// Nearly always there are none, and then no request takes the lock.
    any: AtomicBool,
}

impl<T> Default for Notes<T> {
    fn default() -> Self {
        Self { list: Mutex::default(), any: AtomicBool::new(false) }
    }
}

impl<T> Notes<T> {
    fn is_empty(&self) -> bool {
        !self.any.load(SeqCst)
    }

    fn push(&self, caller: Caller, about: T) {
        let mut notes = self.list.lock();
        notes.push_back(Note { tid: caller.tid, made: Instant::now(), about });
        self.any.store(true, SeqCst);
        let displaced = (notes.len() > MAX_NOTES).then(|| notes.pop_front());
        drop(notes);
        drop(displaced);
    }

    fn latest<R>(&self, look: impl Fn(&Note<T>) -> Option<R>) -> Option<R> {
        if self.is_empty() { None } else { self.list.lock().iter().rev().find_map(look) }
    }

    fn remove(&self, which: impl Fn(&Note<T>) -> bool) {
        if self.is_empty() {
            return;
        }
        let mut notes = self.list.lock();
        let (removed, left): (VecDeque<_>, _) = std::mem::take(&mut *notes).into_iter().partition(which);
        *notes = left;
        self.any.store(!notes.is_empty(), SeqCst);
        drop(notes);
        drop(removed);
    }
}

impl Retries {
    /// Notes that the caller is being told ESTALE about a node.
    pub fn expect(&self, caller: Caller, stale: NodeId) {
        self.told.remove(|note| note.tid == caller.tid && (caller.tid != 0 || note.about == stale));
        self.told.push(caller, stale);
    }

    fn was_told(&self, caller: Caller, which: impl Fn(NodeId) -> bool) -> bool {
        let is_it = |note: &Note<_>| note.tid == caller.tid && note.made.elapsed() < RETRY_WINDOW && which(note.about);
        self.told.latest(|note| is_it(note).then_some(())).is_some()
    }

    pub fn is_retrying(&self, caller: Caller) -> bool {
        self.was_told(caller, |_| true)
    }

    /// Whether the caller is back for the very node that was stale, as one who names it by a descriptor is.
    pub fn is_retrying_on(&self, caller: Caller, node: NodeId) -> bool {
        self.was_told(caller, |stale| stale == node)
    }

    /// Keeps what a lookup of the second try found.
    pub fn hold(&self, caller: Caller, id: FileId, file: SourceFile) {
        self.found.push(caller, (id, Arc::new(file)));
        let newest = self.found.latest(|note| (note.tid == caller.tid && note.about.0 == id).then_some(note.made));
        self.found.remove(|note| note.tid == caller.tid && note.about.0 == id && Some(note.made) < newest);
    }

    pub fn held(&self, id: FileId) -> Option<Arc<SourceFile>> {
        self.found.latest(|note| (note.about.0 == id).then(|| note.about.1.clone()))
    }

    pub fn holds_nothing(&self) -> bool {
        self.found.is_empty()
    }

    /// For a caller whose second try is surely over.
    pub fn end(&self, caller: Caller) {
        if caller.tid != 0 {
            self.told.remove(|note| note.tid == caller.tid);
            self.found.remove(|note| note.tid == caller.tid);
        }
    }

    /// For a file that is about to be removed, which NFS would keep under a hidden name while we have it open.
    /// Another caller's second try may still need it, and has no third.
    pub fn let_go(&self, remover: Caller, id: FileId) {
        let is_over = |note: &Note<_>| (note.tid == remover.tid && note.tid != 0) || note.made.elapsed() > RETRY_WINDOW;
        self.found.remove(|note| note.about.0 == id && is_over(note));
    }

    pub fn end_older_than(&self, age: Duration) {
        self.told.remove(|note| note.made.elapsed() > age.max(RETRY_WINDOW));
        self.found.remove(|note| note.made.elapsed() > age);
    }
}
