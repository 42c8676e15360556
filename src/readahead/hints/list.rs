//! Follows one list of hints: looks each file up, waits until the job has read enough, and fetches it.

use std::ops::Range;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::order::{Access, Begin, Order};
use super::{Hint, ListStatus};
use crate::cache::BLOCK_SIZE;
use crate::fetch::tuning::{HINT_LIST_IDLE, HINT_LOOKUPS, JOB_ENDED, LEAST_COST};
use crate::fetch::{CachedFile, Cancel, Place, Producer};
use crate::readahead::prefetch::walk::{KnownDirectories, Tree, Walk};
use crate::readahead::requester::Requester;
use crate::source::User;
use crate::{clock, runtime};

const MAX_KNOWN_DIRECTORIES: usize = 65_536;

pub struct List {
    pub id: u64,
    /// Its files are looked up and fetched with this user's rights.
    pub user: User,
    requester: Arc<Requester>,
    order: Mutex<Order>,
    changed: Notify,
    directories: Mutex<Arc<KnownDirectories>>,
    is_closed: Cancel,
    /// Each of its lookups and fetches reads this while it lasts.
    work: Arc<RwLock<()>>,
    last_asked_ns: AtomicU64,
    last_read_ns: AtomicU64,
}

/// A hint that has been looked up.
struct Located {
    position: u64,
    place: Place,
    bytes: Range<u64>,
    /// `None` if it is missing, forbidden or still changing.
    file: Option<Arc<CachedFile>>,
    is_here: bool,
}

impl List {
    pub fn new(requester: Arc<Requester>, user: User, id: u64) -> Arc<Self> {
        let now = clock::monotonic_ns();
        Arc::new(Self {
            id,
            user,
            requester,
            order: Mutex::new(Order::new(Instant::now())),
            changed: Notify::new(),
            directories: Mutex::default(),
            is_closed: Cancel::default(),
            work: Arc::default(),
            last_asked_ns: AtomicU64::new(now),
            last_read_ns: AtomicU64::new(now),
        })
    }

    pub fn offer(&self, hints: &[Hint]) -> ListStatus {
        self.last_asked_ns.store(clock::monotonic_ns(), Relaxed);
        let mut order = self.order.lock();
        let taken = hints.iter().take_while(|hint| order.add(hint)).count();
        let (not_fetched, not_read) = order.counts();
        drop(order);
        if taken > 0 {
            self.changed.notify_waiters();
        }
        ListStatus { taken, not_fetched, not_read }
    }

    pub fn since_last_offer(&self) -> Duration {
        clock::since(self.last_asked_ns.load(Relaxed))
    }

    /// If the job has come to one of the hints, whether that was ready.
    pub fn note_access(&self, path: &Path, access: Access) -> Option<bool> {
        let was_ready = self.order.lock().note_access(path, access, Instant::now())?;
        self.last_read_ns.store(clock::monotonic_ns(), Relaxed);
        self.changed.notify_waiters();
        Some(was_ready)
    }

    /// Whether it is being read, and has more to come.
    pub fn is_active(&self) -> bool {
        let is_read = clock::since(self.last_read_ns.load(Relaxed)) < JOB_ENDED;
        is_read && !self.is_closed() && self.order.lock().counts() != (0, 0)
    }

    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        self.changed.notify_waiters();
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// Closes it, and waits for what it has begun.
    pub async fn finish(&self) {
        self.close();
        drop(self.work.write().await);
    }

    fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        let running = self.work.clone().try_read_owned();
        runtime::handle().spawn(async move {
            let _running = running;
            work.await
        })
    }

    /// Returns once the list is closed or abandoned. `room` says how many bytes it may keep in memory.
    pub async fn follow(self: &Arc<Self>, room: impl Fn() -> u64) {
        let hints =
            stream::unfold(self.clone(), async |list| Some((list.wait_for(Order::next_to_look_up).await?, list)));
        // Each on a task of its own, so that lookups go on while this one waits for the job.
        let lookups = hints.map(|(position, hint)| self.spawn(self.clone().look_up(position, hint)));
        let mut lookups = pin!(lookups.buffered(HINT_LOOKUPS));
        while let Some(Ok(mut located)) = lookups.next().await {
            // A stream takes over in a long file, so that the next files' starts are ready too.
            let room = room();
            let longest = (room / 4).next_multiple_of(BLOCK_SIZE);
            located.bytes.end = located.bytes.end.min(located.bytes.start.saturating_add(longest));
            let cost = self.cost(&located);
            let may_begin = |order: &mut Order| match order.begin(located.position, cost, room) {
                Begin::Go => Some(true),
                Begin::Skip => Some(false),
                Begin::Wait => None,
            };
            match self.wait_for(may_begin).await {
                Some(true) => self.fetch(located),
                Some(false) => {}
                None => return,
            }
        }
    }

    async fn look_up(self: Arc<Self>, position: u64, hint: Hint) -> Located {
        let place = self.requester.place(Producer::Hint);
        let directories = self.known_directories();
        let is_closed = self.is_closed.clone();
        let find = move |tree: &dyn Tree| {
            if is_closed.load(Relaxed) {
                return None;
            }
            let (located, file) = Walk::knowing(tree, directories.clone()).settled_file(&hint.path)?;
            tree.expect_open(&located);
            Some(file)
        };
        let file = self.requester.look_up(place, &self.user, find).await;
        let Some(found) = &file else { return Located { position, place, bytes: 0..0, file, is_here: false } };
        self.order.lock().found_at(position, &found.path);
        let bytes = hint.bytes.start.min(found.size)..hint.bytes.end.min(found.size);
        let is_here = self.requester.fetcher.is_known_whole(found.key, found.size);
        Located { position, place, bytes, file, is_here }
    }

    fn known_directories(&self) -> Arc<KnownDirectories> {
        let mut directories = self.directories.lock();
        if directories.count() > MAX_KNOWN_DIRECTORIES {
            *directories = Arc::default();
        }
        directories.clone()
    }

    fn cost(&self, located: &Located) -> u64 {
        match (located.is_here, self.requester.sees_opens()) {
            // The kernel may have it too. We would then never hear of its read, so it must hold nothing back.
            (true, false) => 0,
            (true, true) => LEAST_COST,
            (false, _) => (located.bytes.end - located.bytes.start).max(LEAST_COST),
        }
    }

    fn fetch(self: &Arc<Self>, located: Located) {
        let Located { position, place, bytes, file, is_here } = located;
        let mut order = self.order.lock();
        let Some(file) = file else { return order.discard(position) };
        if is_here || !order.sees_reads() {
            return order.finish(position);
        }
        drop(order);
        let fetched = self.requester.want_range(&file, bytes, place, Some(&self.is_closed));
        let list = self.clone();
        self.spawn(async move {
            fetched.await;
            list.order.lock().finish(position);
        });
    }

    /// Tries `attempt` after each change. `None` once the list is closed or abandoned.
    async fn wait_for<T>(&self, mut attempt: impl FnMut(&mut Order) -> Option<T>) -> Option<T> {
        loop {
            let changed = self.changed.notified();
            let last_used = self.last_asked_ns.load(Relaxed).max(self.last_read_ns.load(Relaxed));
            let time_left = HINT_LIST_IDLE.checked_sub(clock::since(last_used))?;
            if self.is_closed() {
                return None;
            }
            if let Some(result) = attempt(&mut self.order.lock()) {
                return Some(result);
            }
            let _ = timeout(time_left, changed).await;
        }
    }
}
