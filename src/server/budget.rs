//! One memory budget for the bodies of all connections.
//!
//! A request takes its share before it reads a chunk, from the network or the disk, and waits if there
//! is none. While any request waits, a connection that sits on a share without moving it is closed.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep_until};

/// A leased body is held twice for a moment: for the disk, and for the GETs that wait for it.
const RECEIVING: usize = 40 << 20;
const SENDING: usize = 80 << 20;
/// Connections whose request line and headers are unusually long.
const LONG_HEADS: usize = 64;
/// A connection is stalled if it has not moved `PROGRESS` bytes in this time.
const STALL: Duration = Duration::from_secs(1);
const PROGRESS: usize = 16 << 10;

/// Each has a part of the budget, so that a flood of PUTs delays no GET.
#[derive(Clone, Copy)]
pub enum Direction {
    Receiving,
    Sending,
}

pub struct Budget {
    receiving: Arc<Semaphore>,
    sending: Arc<Semaphore>,
    long_heads: Arc<Semaphore>,
    /// Has a receiver for each request that waits for a share.
    waiters: watch::Sender<()>,
    /// Told when one begins to wait.
    shortage: watch::Sender<()>,
}

/// Bytes of the budget, until dropped.
pub struct Share(Option<OwnedSemaphorePermit>);

impl Budget {
    pub fn new() -> Arc<Self> {
        let [receiving, sending, long_heads] =
            [RECEIVING, SENDING, LONG_HEADS].map(|size| Arc::new(Semaphore::new(size)));
        Arc::new(Self {
            receiving,
            sending,
            long_heads,
            waiters: watch::Sender::new(()),
            shortage: watch::Sender::new(()),
        })
    }

    async fn until_short(&self) {
        let _ = self.shortage.subscribe().wait_for(|()| self.waiters.receiver_count() > 0).await;
    }
}

impl Share {
    fn shrink_to(&mut self, bytes: usize) {
        if let Some(permit) = &mut self.0 {
            drop(permit.split(permit.num_permits().saturating_sub(bytes)));
        }
    }
}

/// One connection's use of the budget.
pub struct Account {
    budget: Arc<Budget>,
    state: Mutex<State>,
}

struct State {
    /// Chunks in memory that only the client can move on.
    transfers: usize,
    last_progress: Instant,
    moved_since: usize,
}

/// While this lives, memory is waiting for the client.
pub struct Transfer(Arc<Account>);

impl Account {
    pub fn new(budget: Arc<Budget>) -> Arc<Self> {
        Arc::new(Self {
            budget,
            state: Mutex::new(State { transfers: 0, last_progress: Instant::now(), moved_since: 0 }),
        })
    }

    /// Waits for `bytes`, which are a chunk at most.
    pub async fn take(&self, direction: Direction, bytes: usize) -> Share {
        let part = match direction {
            Direction::Receiving => &self.budget.receiving,
            Direction::Sending => &self.budget.sending,
        };
        if let Ok(permit) = part.clone().try_acquire_many_owned(bytes as u32) {
            return Share(Some(permit));
        }
        let _waiting = self.budget.waiters.subscribe();
        self.budget.shortage.send_replace(());
        Share(part.clone().acquire_many_owned(bytes as u32).await.ok())
    }

    pub fn take_long_head(&self) -> Option<Share> {
        self.budget.long_heads.clone().try_acquire_owned().ok().map(|permit| Share(Some(permit)))
    }

    pub fn begin_transfer(self: &Arc<Self>) -> Transfer {
        let mut state = self.state.lock();
        *state = State { transfers: state.transfers + 1, last_progress: Instant::now(), moved_since: 0 };
        Transfer(self.clone())
    }

    /// Makes `chunk` keep as much of `share` as it needs, until the last of it is sent.
    pub fn send(self: &Arc<Self>, chunk: Bytes, mut share: Share) -> Bytes {
        share.shrink_to(chunk.len());
        keeping(chunk, (share, self.begin_transfer()))
    }

    pub fn count_moved(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.moved_since += bytes;
        if state.moved_since >= PROGRESS {
            (state.last_progress, state.moved_since) = (Instant::now(), 0);
        }
    }

    /// Returns when the connection must be closed, for others to have its memory.
    pub async fn until_evicted(&self) {
        loop {
            self.budget.until_short().await;
            let now = Instant::now();
            let left = {
                let state = self.state.lock();
                STALL.checked_sub(if state.transfers > 0 { now - state.last_progress } else { Duration::ZERO })
            };
            let Some(left) = left else { return };
            sleep_until(now + left).await;
        }
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.0.state.lock().transfers -= 1;
    }
}

/// The same bytes, which keep `guard` until their last clone is dropped.
pub fn keeping(bytes: Bytes, guard: impl Send + 'static) -> Bytes {
    struct Owner<T>(Bytes, T);
    impl<T> AsRef<[u8]> for Owner<T> {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    Bytes::from_owner(Owner(bytes, guard))
}
