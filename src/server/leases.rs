//! Leases: the first mount to miss a key fetches it, and the others wait for its PUT. No I/O and no clock.
//!
//! A lease lasts while it is renewed. How long to wait for one is the waiter's business.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use bytes::Bytes;
use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use tokio::sync::watch;

use super::entry::Key;
use super::metrics;
use crate::cache::block::checksum;
use crate::cache::http::lease::{LeaseId, TERM};

const STRIPES: usize = 256;
const MAX_LEASES: usize = 32_768;
const MAX_DATED_ENTRIES: usize = 131_072;
/// A lapsed lease is kept for a while, since a holder that was only stalled may still fill it.
const FORGET_AFTER: Duration = Duration::from_secs(30);

pub struct Leases {
    table: Mutex<HashMap<Key, Lease>>,
    /// Finished PUTs, by a hash of the key. Written under the lock of `table`.
    puts: [AtomicU32; STRIPES],
    /// The entries whose age a mount may ask for.
    dated: Mutex<LruCache<Key, Dated>>,
}

struct Lease {
    id: LeaseId,
    granted: Instant,
    expires: Instant,
    /// Whether the time of the grant is to be remembered with the entry.
    is_dated: bool,
    /// The body, from its arrival until it is on disk. Dropping this wakes the waiters too.
    body: watch::Sender<Option<Bytes>>,
}

struct Dated {
    granted: Instant,
    /// Of the body that filled the lease. Any other PUT may have replaced it since.
    checksum: u64,
}

/// Taken before looking at the disk, to tell whether a PUT has finished since.
#[derive(Clone, Copy, PartialEq)]
pub struct Mark(u32);

pub enum Decision {
    Granted,
    /// Ask again when the lease `expires`, unless the body has come or its sender is gone by then.
    Wait {
        body: watch::Receiver<Option<Bytes>>,
        granted: Instant,
        expires: Instant,
    },
    /// The entry may have been stored since the mark.
    LookAgain,
    /// There are too many leases already.
    Refused,
}

/// A PUT whose body is whole. Dropping it, whether the body was stored or not, ends the key's lease.
pub struct Arrival<'a> {
    leases: &'a Leases,
    key: Key,
}

impl Lease {
    fn is_filled(&self) -> bool {
        self.body.borrow().is_some()
    }
}

impl Leases {
    pub fn new() -> Self {
        Self {
            table: Mutex::default(),
            puts: [const { AtomicU32::new(0) }; STRIPES],
            dated: Mutex::new(LruCache::unbounded()),
        }
    }

    pub fn mark(&self, key: Key) -> Mark {
        Mark(self.puts_of(key).load(SeqCst))
    }

    /// For a key that had no usable entry after `mark` was taken.
    pub fn ask(&self, key: Key, mark: Mark, id: LeaseId, is_dated: bool, now: Instant) -> Decision {
        let mut table = self.table.lock();
        let is_full = table.len() >= MAX_LEASES;
        let expires = now + TERM;
        let Some(lease) = table.get_mut(&key) else {
            if self.mark(key) != mark {
                return Decision::LookAgain;
            }
            if is_full {
                return Decision::Refused;
            }
            table.insert(key, Lease { id, granted: now, expires, is_dated, body: watch::Sender::new(None) });
            metrics::LEASES.count();
            return Decision::Granted;
        };
        // The holder asks again if the answer was lost. A filled lease needs no holder, and ends with its PUT.
        if lease.id == id || lease.is_filled() {
            lease.expires = expires;
        } else if now >= lease.expires {
            metrics::TAKEOVERS.count();
            *lease = Lease { id, granted: now, expires, is_dated, body: lease.body.clone() };
        }
        if lease.id == id && !lease.is_filled() {
            return Decision::Granted;
        }
        Decision::Wait { body: lease.body.subscribe(), granted: lease.granted, expires: lease.expires }
    }

    pub fn renew(&self, key: Key, id: LeaseId, now: Instant) {
        if let Some(lease) = self.table.lock().get_mut(&key)
            && lease.id == id
        {
            lease.expires = now + TERM;
        }
    }

    pub fn release(&self, key: Key, id: LeaseId) {
        let mut table = self.table.lock();
        if table.get(&key).is_some_and(|lease| lease.id == id && !lease.is_filled()) {
            table.remove(&key);
        }
    }

    pub fn arrive(&self, key: Key) -> Arrival<'_> {
        Arrival { leases: self, key }
    }

    /// When the lease was granted that this very body filled, if that was a dated one.
    pub fn granted_for(&self, key: Key, body: &[u8]) -> Option<Instant> {
        let Dated { granted, checksum: expected } = *self.dated.lock().get(&key)?;
        (checksum(&[body]) == expected).then_some(granted)
    }

    pub fn forget_old(&self, now: Instant) {
        self.table.lock().retain(|_, lease| now < lease.expires + FORGET_AFTER);
    }

    fn puts_of(&self, key: Key) -> &AtomicU32 {
        &self.puts[FxBuildHasher.hash_one(key) as usize % STRIPES]
    }

    fn date(&self, key: Key, granted: Instant, body: &[u8]) {
        let entry = Dated { granted, checksum: checksum(&[body]) };
        let mut dated = self.dated.lock();
        dated.put(key, entry);
        if dated.len() > MAX_DATED_ENTRIES {
            dated.pop_lru();
        }
    }
}

impl Arrival<'_> {
    /// Answers the GETs that wait, before the disk has its say: a full store may yet refuse the body.
    /// `filled` is the lease that the PUT names.
    pub fn share(&self, filled: Option<LeaseId>, copy: impl FnOnce() -> Bytes) {
        let table = self.leases.table.lock();
        let Some(lease) = table.get(&self.key) else { return };
        let sender = lease.body.clone();
        let granted = (lease.is_dated && filled == Some(lease.id)).then_some(lease.granted);
        drop(table);
        let body = copy();
        if let Some(granted) = granted {
            self.leases.date(self.key, granted, &body);
        }
        sender.send_replace(Some(body));
    }
}

impl Drop for Arrival<'_> {
    fn drop(&mut self) {
        let mut table = self.leases.table.lock();
        table.remove(&self.key);
        self.leases.puts_of(self.key).fetch_add(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: LeaseId = 1;
    const B: LeaseId = 2;
    const C: LeaseId = 3;

    /// Blocks are numbers, and times are milliseconds.
    struct Cluster {
        leases: Leases,
        start: Instant,
    }

    fn key(block: u32) -> Key {
        Key::of(&block.to_le_bytes())
    }

    impl Cluster {
        fn new() -> Self {
            Self { leases: Leases::new(), start: Instant::now() }
        }

        fn at(&self, time: u64) -> Instant {
            self.start + Duration::from_millis(time)
        }

        fn ask(&self, time: u64, id: LeaseId, block: u32) -> Decision {
            self.leases.ask(key(block), self.leases.mark(key(block)), id, true, self.at(time))
        }

        fn is_granted(&self, time: u64, id: LeaseId, block: u32) -> bool {
            matches!(self.ask(time, id, block), Decision::Granted)
        }

        fn put(&self, id: LeaseId, block: u32, body: &'static str) {
            self.leases.arrive(key(block)).share(Some(id), || body.into());
        }
    }

    #[test]
    fn waiter_gets_the_body_even_if_it_is_not_stored() {
        let cluster = Cluster::new();
        assert!(cluster.is_granted(0, A, 0));
        let Decision::Wait { body, .. } = cluster.ask(1, B, 0) else { panic!("not held") };
        cluster.put(A, 0, "body");
        assert_eq!(body.borrow().as_deref(), Some(&b"body"[..]));
        assert!(cluster.is_granted(3, C, 0));
    }

    #[test]
    fn miss_that_a_put_has_overtaken_gets_no_lease() {
        let cluster = Cluster::new();
        let mark = cluster.leases.mark(key(0));
        cluster.put(A, 0, "body");
        assert!(matches!(cluster.leases.ask(key(0), mark, B, false, cluster.at(2)), Decision::LookAgain));
    }

    #[test]
    fn only_the_holder_can_give_a_lease_back() {
        let cluster = Cluster::new();
        assert!(cluster.is_granted(0, A, 0));
        cluster.leases.release(key(0), C);
        let Decision::Wait { body, .. } = cluster.ask(1, B, 0) else { panic!("not held") };
        cluster.leases.release(key(0), A);
        assert!(body.has_changed().is_err() && cluster.is_granted(2, B, 0));
    }

    #[test]
    fn lease_lasts_while_its_holder_renews_it() {
        let cluster = Cluster::new();
        assert!(cluster.is_granted(0, A, 0));
        for time in (900..=90_000).step_by(900) {
            assert!(!cluster.is_granted(time, B, 0));
            cluster.leases.renew(key(0), A, cluster.at(time));
            cluster.leases.forget_old(cluster.at(time));
        }
        cluster.leases.renew(key(0), C, cluster.at(90_900));
        assert!(cluster.is_granted(91_000, B, 0));
    }

    #[test]
    fn only_the_body_that_filled_a_lease_has_its_age() {
        let cluster = Cluster::new();
        assert!(cluster.is_granted(5, A, 0));
        cluster.put(A, 0, "body");
        assert_eq!(cluster.leases.granted_for(key(0), b"body"), Some(cluster.at(5)));
        assert_eq!(cluster.leases.granted_for(key(0), b"replaced"), None);

        assert!(cluster.is_granted(0, A, 1) && cluster.is_granted(2000, B, 1));
        cluster.put(A, 1, "late");
        assert_eq!(cluster.leases.granted_for(key(1), b"late"), None);
    }

    #[test]
    fn table_is_bounded_and_empties_itself() {
        let cluster = Cluster::new();
        let granted = (0..40_000).filter(|block| cluster.is_granted(0, A, *block)).count();
        assert!((1000..40_000).contains(&granted));
        cluster.leases.forget_old(cluster.at(31_000));
        assert!(cluster.leases.table.lock().is_empty() && cluster.is_granted(31_000, B, 50_000));
    }
}
