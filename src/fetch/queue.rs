//! The one queue of what is wanted. Producers wait in it for a turn, the best first, and the window of the backend in
//! use says how many turns run at once. A waiting reader needs no turn.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;

use super::tuning::{MIN_WINDOW, SOURCE_IN_USE_FOR};
use super::window::Window;
use crate::stats::Tier;

/// Who wants something fetched. The best come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Producer {
    /// Needs it now.
    Reader,
    /// Knows the order of the job's reads.
    Hint,
    /// Knows what the last job of this kind read.
    Profile,
    /// Knows the next bytes of a file.
    Stream,
    /// Expects that all of a file, a model or a dataset will be read.
    Guess,
    /// Is to store it all.
    Prefetch,
}

/// A place in the queue. The steps of one want share it, so that its fetch does not line up anew behind its lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub producer: Producer,
    number: u64,
}

impl Place {
    pub const READER: Self = Self { producer: Producer::Reader, number: 0 };
}

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    places_given: AtomicU64,
    /// Since the last fetch was noted.
    someone_waited: AtomicBool,
    /// Of the window in use, so that producers can ask without the lock.
    window_size: AtomicUsize,
    base_latency_ns: AtomicU64,
}

#[derive(Default)]
struct State {
    /// The second number keeps those of one place in their order of arrival.
    waiting: BTreeMap<(Place, u64), oneshot::Sender<Turn>>,
    arrivals: u64,
    running: usize,
    source: Window,
    remote: Window,
    fetches_since_source: u32,
}

/// Dropping it lets the next one go.
pub struct Turn(Arc<Queue>);

impl State {
    /// Nobody knows beforehand where a fetch will end, so the source's window rules while the source is in use at all.
    fn window(&mut self) -> &mut Window {
        if self.fetches_since_source < SOURCE_IN_USE_FOR { &mut self.source } else { &mut self.remote }
    }
}

impl Queue {
    /// Behind all that this producer has wanted so far.
    pub fn place(&self, producer: Producer) -> Place {
        Place { producer, number: self.places_given.fetch_add(1, Relaxed) }
    }

    pub async fn turn(self: &Arc<Self>, place: Place) -> Turn {
        let (sender, turn) = oneshot::channel();
        {
            let mut state = self.state.lock();
            state.arrivals += 1;
            let arrival = state.arrivals;
            state.waiting.insert((place, arrival), sender);
            self.give_turns(state);
        }
        turn.await.expect("the queue drops only senders whose receiver has gone")
    }

    /// A reader, or a user who runs `prefetch`, has had to wait for the remote or the source.
    pub fn note_wait(&self) {
        if !self.someone_waited.load(Relaxed) {
            self.someone_waited.store(true, Relaxed);
        }
    }

    pub fn note_fetch(&self, tier: Tier, bytes: usize, took: Duration) {
        // One measurement less does no harm, and no reader's miss should wait for this lock.
        let Some(mut state) = self.state.try_lock() else { return };
        let someone_waited = self.someone_waited.swap(false, Relaxed);
        if tier == Tier::Source {
            state.fetches_since_source = 0;
            state.source.note_fetch(bytes, took, someone_waited);
        } else {
            state.fetches_since_source = state.fetches_since_source.saturating_add(1);
            state.remote.note_fetch(bytes, took, someone_waited);
        }
        let window = state.window();
        self.window_size.store(window.size(), Relaxed);
        self.base_latency_ns.store(window.base_latency().unwrap_or_default().as_nanos() as u64, Relaxed);
    }

    pub fn window_size(&self) -> usize {
        self.window_size.load(Relaxed).max(MIN_WINDOW)
    }

    /// False while the backend in use is short of bandwidth, when only what is sure to be read is worth its time.
    pub fn has_time_to_spare(&self) -> bool {
        self.window_size() > MIN_WINDOW
    }

    /// What a miss costs when the backend in use is not busy.
    pub fn base_latency(&self) -> Duration {
        Duration::from_nanos(self.base_latency_ns.load(Relaxed))
    }

    fn give_turns(self: &Arc<Self>, mut state: MutexGuard<State>) {
        let mut admitted = Vec::new();
        while state.running < state.window().size()
            && let Some((_, sender)) = state.waiting.pop_first()
        {
            if !sender.is_closed() {
                state.running += 1;
                admitted.push(sender);
            }
        }
        if !state.waiting.is_empty() {
            state.window().note_full();
        }
        // A turn that nobody takes any more is dropped here, and that needs the lock.
        drop(state);
        for sender in admitted {
            let _ = sender.send(Turn(self.clone()));
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.running -= 1;
        self.0.give_turns(state);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::fetch::tuning::FIRST_WINDOW;

    #[test]
    fn turns_go_to_the_best_producer_and_then_in_order_but_not_to_one_who_has_left() {
        let queue = Arc::new(Queue::default());
        let take = |_| queue.turn(queue.place(Producer::Prefetch)).now_or_never().expect("the window has room");
        let mut running: Vec<Turn> = (0..FIRST_WINDOW).map(take).collect();
        let places = [Producer::Guess, Producer::Hint, Producer::Hint, Producer::Stream].map(|of| queue.place(of));
        let mut waiting: Vec<_> = [2, 0, 3, 1].map(|index| (index, Box::pin(queue.turn(places[index])))).into();
        assert!(waiting.iter_mut().all(|(_, turn)| turn.now_or_never().is_none()));
        waiting.retain(|(index, _)| *index != 3);

        let mut order = Vec::new();
        for _ in 0..3 {
            running.remove(0);
            waiting.retain_mut(|(index, turn)| {
                let Some(turn) = turn.now_or_never() else { return true };
                running.push(turn);
                order.push(*index);
                false
            });
            assert_eq!(running.len(), FIRST_WINDOW);
        }
        assert_eq!(order, [1, 2, 0]);
    }
}
