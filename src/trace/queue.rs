//! Events on their way to the writer: a queue for each CPU, under one limit for all.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::span::Event;
use crate::stats::PerCpu;

const CAPACITY: usize = 65_536;
/// A CPU takes room for this many events at once, so that it seldom touches the shared count.
const CHUNK: usize = 128;

#[derive(Default)]
pub struct Queue {
    parts: PerCpu<Mutex<Vec<Event>>>,
    taken: AtomicUsize,
    /// What the writer has left for its next round.
    later: Mutex<Vec<Event>>,
    dropped: PerCpu<AtomicU64>,
}

impl Queue {
    /// Drops the event if the writer is too far behind.
    pub fn push(&self, event: Event) {
        let mut part = self.parts.local().lock();
        let take_chunk = |taken| (taken < CAPACITY).then_some(taken + CHUNK);
        if part.len().is_multiple_of(CHUNK) && self.taken.try_update(Relaxed, Relaxed, take_chunk).is_err() {
            self.dropped.local().fetch_add(1, Relaxed);
        } else {
            part.push(event);
        }
    }

    /// Removes the events that had ended by `until_ns`, in that order. Later ones stay, or a read could
    /// overtake its open, which was queued on a CPU that had been visited already.
    pub fn take(&self, until_ns: u64) -> Vec<Event> {
        let mut later = self.later.lock();
        let mut events = std::mem::take(&mut *later);
        for part in self.parts.iter() {
            // Requests wait for this lock, so it covers only the swap.
            let mut queued = std::mem::take(&mut *part.lock());
            self.taken.fetch_sub(queued.len().next_multiple_of(CHUNK), Relaxed);
            events.append(&mut queued);
        }
        events.sort_by_key(|event| event.end_ns);
        *later = events.split_off(events.partition_point(|event| event.end_ns <= until_ns));
        events
    }

    /// How many were dropped since the last call.
    pub fn take_dropped(&self) -> u64 {
        self.dropped.iter().map(|part| part.swap(0, Relaxed)).sum()
    }
}
