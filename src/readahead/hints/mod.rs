//! Hints: a job says which files it reads next, in order, and a window of them is kept ready ahead of its reads.
//!
//! Hinted bytes wait in memory for their reader whether or not a tier keeps them, and the disk treats them as it would
//! the reader's own. A list that is wrong or abandoned earns nothing, so it costs only the start of its budget.

mod list;
mod order;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use list::List;
use order::Access;

use super::requester::Requester;
use crate::fetch::tuning::JOB_PAUSED;
use crate::source::User;
use crate::stats::read_ahead;
use crate::{clock, runtime};

/// Far more than the loaders of one machine. Each read is looked for in every list.
const MAX_LISTS: usize = 512;
const MAX_LISTS_PER_USER: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct Hint {
    /// Relative to the source.
    pub path: Arc<Path>,
    /// It may end past the file's end.
    pub bytes: Range<u64>,
}

impl Hint {
    #[cfg(test)]
    pub fn whole_file(path: &Path) -> Self {
        Self { path: path.into(), bytes: 0..u64::MAX }
    }

    fn is_whole_file(&self) -> bool {
        self.bytes == (0..u64::MAX)
    }
}

/// The answer to an offer.
#[derive(Default)]
pub struct ListStatus {
    /// The rest must be offered again later.
    pub taken: usize,
    pub not_fetched: usize,
    pub not_read: usize,
}

pub struct Hints {
    requester: Arc<Requester>,
    /// Every read looks at these, so it takes no lock to get them.
    lists: ArcSwap<Vec<Arc<List>>>,
    changing_lists: Mutex<()>,
    /// When a job last came to a hinted file.
    last_hit_ns: AtomicU64,
}

impl Hints {
    pub(super) fn new(requester: Arc<Requester>) -> Arc<Self> {
        let lists = ArcSwap::default();
        Arc::new(Self { requester, lists, changing_lists: Mutex::default(), last_hit_ns: AtomicU64::new(0) })
    }

    /// Adds hints to the end of the user's list with this id, which begins with its first hint. Never waits.
    pub fn offer(self: &Arc<Self>, user: &User, id: u64, hints: &[Hint]) -> ListStatus {
        let list = self.find(user, id).or_else(|| hints.first().and_then(|_| self.begin_list(user, id)));
        let status = list.map(|list| list.offer(hints)).unwrap_or_default();
        read_ahead::count_hints(status.taken as u64);
        status
    }

    pub fn drop_list(&self, user: &User, id: u64) {
        if let Some(list) = self.find(user, id) {
            list.close();
        }
    }

    fn find(&self, user: &User, id: u64) -> Option<Arc<List>> {
        self.lists.load().iter().find(|list| list.id == id && list.user == *user && !list.is_closed()).cloned()
    }

    fn begin_list(self: &Arc<Self>, user: &User, id: u64) -> Option<Arc<List>> {
        let _changing = self.changing_lists.lock();
        let lists = self.lists.load();
        let of_user = lists.iter().filter(|list| list.user == *user).count();
        if lists.len() == MAX_LISTS || of_user == MAX_LISTS_PER_USER {
            // The caller offers again, and by then there is room.
            close_most_neglected(&lists, user);
            return None;
        }
        if let Some(list) = self.find(user, id) {
            return Some(list);
        }
        let list = List::new(self.requester.clone(), user.clone(), id);
        self.lists.store(Arc::new([&lists[..], std::slice::from_ref(&list)].concat()));
        let (hints, followed) = (self.clone(), list.clone());
        runtime::handle().spawn(async move {
            followed.follow(|| hints.room_for_each()).await;
            // It counts against the limits until then, or dropping lists would be a way to queue without end.
            followed.finish().await;
            hints.remove(&followed);
        });
        Some(list)
    }

    fn remove(&self, list: &Arc<List>) {
        let _changing = self.changing_lists.lock();
        let others = self.lists.load().iter().filter(|other| !Arc::ptr_eq(other, list)).cloned().collect();
        self.lists.store(Arc::new(others));
    }

    /// The lists that are being read share the memory.
    fn room_for_each(&self) -> u64 {
        let active = self.lists.load().iter().filter(|list| list.is_active()).count();
        self.requester.staging_room() / active.max(1) as u64
    }

    /// For a filesystem that hears of opens, which also come for files whose reads the kernel answers.
    pub fn note_open(&self, path: impl FnOnce() -> Option<Arc<Path>>) {
        if !self.lists.load().is_empty()
            && let Some(path) = path()
        {
            self.note_access(&path, Access::Open);
        }
    }

    pub(super) fn note_read(&self, path: &Path, bytes: &Range<u64>) {
        self.note_access(path, Access::Read(bytes));
    }

    fn note_access(&self, path: &Path, access: Access) {
        // Every list is told, since several ranks may read one file.
        let was_ready = self.lists.load().iter().filter_map(|list| list.note_access(path, access)).max();
        if let Some(was_ready) = was_ready {
            read_ahead::count_hinted_read(was_ready);
            self.last_hit_ns.store(clock::monotonic_ns(), Relaxed);
        }
    }

    /// Whether a job is reading what it hinted.
    pub(super) fn are_holding(&self) -> bool {
        clock::since(self.last_hit_ns.load(Relaxed)) < JOB_PAUSED
    }
}

/// Closes the user's list that has gone longest without a word from its sender, unless all are being attended to.
fn close_most_neglected(lists: &[Arc<List>], user: &User) {
    let open = lists.iter().filter(|list| list.user == *user && !list.is_closed());
    if let Some(list) = open.max_by_key(|list| list.since_last_offer())
        && list.since_last_offer() > JOB_PAUSED
    {
        list.close();
    }
}
