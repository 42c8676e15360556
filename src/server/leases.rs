//! Leases: the first mount to miss a key fetches it, and the others wait for its PUT. No I/O and no clock.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use tokio::sync::watch;

use super::entry::Key;
use super::holders::{Holders, PATIENCE};
use super::metrics;
use crate::cache::http::lease::{Holder, MAX_TERM};

const STRIPES: usize = 256;

pub struct Leases {
    table: Mutex<Table>,
    /// Finished PUTs, by a hash of the key. Written under the lock of `table`.
    puts: [AtomicU32; STRIPES],
}

#[derive(Default)]
struct Table {
    leases: HashMap<Key, Lease>,
    holders: Holders,
}

struct Lease {
    holder: Holder,
    granted: Instant,
    /// Grows each time a holder is too slow: the entry itself may be what takes long.
    min_term: Duration,
    /// The body, from its arrival until it is on disk. Dropping this wakes the waiters too.
    body: watch::Sender<Option<Bytes>>,
}

/// Taken before looking at the disk, to tell whether a PUT has finished since.
#[derive(Clone, Copy)]
pub struct Mark(u32);

pub enum Decision {
    Granted,
    /// Ask again at `until`, unless the body has come or its sender is gone by then.
    Wait {
        body: watch::Receiver<Option<Bytes>>,
        until: Instant,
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

impl Leases {
    pub fn new() -> Self {
        Self { table: Mutex::default(), puts: [const { AtomicU32::new(0) }; STRIPES] }
    }

    pub fn mark(&self, key: Key) -> Mark {
        Mark(self.puts_of(key).load(SeqCst))
    }

    /// Any request shows that its sender is alive.
    pub fn seen(&self, holder: Holder, now: Instant) {
        self.table.lock().holders.seen(holder, now);
    }

    /// For a key that was not on disk after `mark` was taken.
    pub fn ask(&self, key: Key, mark: Mark, asker: Holder, now: Instant) -> Decision {
        let Table { leases, holders } = &mut *self.table.lock();
        let Some(lease) = leases.get_mut(&key) else {
            if self.mark(key).0 != mark.0 {
                return Decision::LookAgain;
            }
            if !holders.begin_fetch(asker, key, now) {
                return Decision::Refused;
            }
            leases.insert(
                key,
                Lease { holder: asker, granted: now, min_term: Duration::ZERO, body: watch::Sender::new(None) },
            );
            metrics::LEASES.count();
            return Decision::Granted;
        };
        if lease.body.borrow().is_some() {
            return Decision::Wait { body: lease.body.subscribe(), until: now + MAX_TERM };
        }
        let terms =
            holders.terms(lease.holder, asker, now).filter(|terms| lease.holder != asker && now < terms.silent_at);
        if let Some(terms) = terms {
            let term = if terms.lag.is_some() { lease.min_term } else { lease.min_term.max(terms.term) };
            let (due, age) = (lease.granted + term.min(MAX_TERM), now.saturating_duration_since(lease.granted));
            if now < due {
                return Decision::Wait { body: lease.body.subscribe(), until: due.min(terms.silent_at) };
            }
            let took = age.max(terms.lag.unwrap_or_default());
            holders.lapsed(lease.holder, took);
            lease.min_term = took * PATIENCE;
        }
        if !holders.begin_fetch(asker, key, now) {
            return Decision::Refused;
        }
        if lease.holder != asker {
            metrics::TAKEOVERS.count();
        }
        (lease.holder, lease.granted) = (asker, now);
        Decision::Granted
    }

    pub fn release(&self, key: Key, holder: Holder) {
        let Table { leases, holders } = &mut *self.table.lock();
        holders.end_fetch(holder, key);
        if leases.get(&key).is_some_and(|lease| lease.holder == holder && lease.body.borrow().is_none()) {
            leases.remove(&key);
        }
    }

    /// `filler` is who sent the PUT, if it had asked for the lease.
    pub fn arrive(&self, key: Key, filler: Option<Holder>, size: u64, now: Instant) -> Arrival<'_> {
        if let Some(holder) = filler {
            self.table.lock().holders.delivered(holder, key, size, now);
        }
        Arrival { leases: self, key }
    }

    pub fn forget_old(&self, now: Instant) {
        let Table { leases, holders } = &mut *self.table.lock();
        holders.forget_old(now);
        leases.retain(|_, lease| now < lease.granted + MAX_TERM);
    }

    fn puts_of(&self, key: Key) -> &AtomicU32 {
        &self.puts[FxBuildHasher.hash_one(key) as usize % STRIPES]
    }
}

impl Arrival<'_> {
    /// Answers the GETs that wait, before the disk has its say: a full store may yet refuse the body.
    pub fn share(&self, copy: impl FnOnce() -> Bytes) {
        let sender = self.leases.table.lock().leases.get(&self.key).map(|lease| lease.body.clone());
        if let Some(sender) = sender {
            sender.send_replace(Some(copy()));
        }
    }
}

impl Drop for Arrival<'_> {
    fn drop(&mut self) {
        let mut table = self.leases.table.lock();
        table.leases.remove(&self.key);
        self.leases.puts_of(self.key).fetch_add(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: Holder = 1;
    const B: Holder = 2;
    const C: Holder = 3;

    /// Blocks are numbers, and times are milliseconds.
    struct Cluster {
        leases: Leases,
        start: Instant,
        dead: Vec<Holder>,
    }

    fn key(block: u32) -> Key {
        Key::of(&block.to_le_bytes())
    }

    impl Cluster {
        fn new() -> Self {
            Self { leases: Leases::new(), start: Instant::now(), dead: Vec::new() }
        }

        fn at(&self, time: u64) -> Instant {
            let now = self.start + Duration::from_millis(time);
            [A, B, C]
                .into_iter()
                .filter(|holder| !self.dead.contains(holder))
                .for_each(|holder| self.leases.seen(holder, now));
            now
        }

        fn ask(&self, time: u64, asker: Holder, block: u32) -> Decision {
            self.leases.ask(key(block), self.leases.mark(key(block)), asker, self.at(time))
        }

        fn is_granted(&self, time: u64, asker: Holder, block: u32) -> bool {
            matches!(self.ask(time, asker, block), Decision::Granted)
        }

        fn put(&self, time: u64, holder: Holder, block: u32) {
            self.leases.arrive(key(block), Some(holder), 100, self.at(time));
        }

        fn fetch(&self, from: u64, to: u64, holder: Holder, block: u32) {
            assert!(self.is_granted(from, holder, block));
            self.put(to, holder, block);
        }
    }

    #[test]
    fn waiter_gets_the_body_even_if_it_is_not_stored() {
        let cluster = Cluster::new();
        assert!(cluster.is_granted(0, A, 0));
        let Decision::Wait { body, .. } = cluster.ask(1, B, 0) else { panic!("not held") };
        cluster.leases.arrive(key(0), Some(A), 100, cluster.at(2)).share(|| "body".into());
        assert_eq!(body.borrow().as_deref(), Some(&b"body"[..]));
        assert!(cluster.is_granted(3, C, 0));
    }

    #[test]
    fn miss_that_a_put_has_overtaken_gets_no_lease() {
        let cluster = Cluster::new();
        let mark = cluster.leases.mark(key(0));
        cluster.fetch(0, 1, A, 0);
        assert!(matches!(cluster.leases.ask(key(0), mark, B, cluster.at(2)), Decision::LookAgain));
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
    fn dead_holder_loses_all_its_leases_after_a_second_however_patient_the_waiter() {
        let mut cluster = Cluster::new();
        cluster.fetch(0, 5000, B, 9);
        assert!(cluster.is_granted(5000, A, 0) && cluster.is_granted(5100, A, 1));
        cluster.dead.push(A);
        assert!(!cluster.is_granted(6000, B, 0));
        assert!(cluster.is_granted(6100, B, 0) && cluster.is_granted(6100, B, 1));
    }

    #[test]
    fn slow_holder_is_waited_for_once_and_again_when_it_has_recovered() {
        let cluster = Cluster::new();
        cluster.fetch(0, 5, A, 8);
        cluster.fetch(0, 5, B, 9);
        assert!(cluster.is_granted(10, A, 0) && !cluster.is_granted(1000, B, 0));
        cluster.fetch(1010, 1015, B, 0);
        cluster.put(2000, A, 0);
        assert!(cluster.is_granted(2000, A, 1));
        cluster.fetch(2001, 2005, B, 1);
        cluster.put(2010, A, 1);
        assert!(cluster.is_granted(2010, A, 2) && !cluster.is_granted(2011, B, 2));
    }

    #[test]
    fn holder_that_is_slow_within_its_term_is_passed_over_too() {
        let cluster = Cluster::new();
        cluster.fetch(0, 5, B, 9);
        cluster.fetch(0, 700, A, 0);
        assert!(cluster.is_granted(700, A, 1) && cluster.is_granted(701, B, 1));
    }

    #[test]
    fn source_that_is_slow_for_all_costs_one_second_fetch() {
        let cluster = Cluster::new();
        assert!(cluster.is_granted(0, A, 0) && cluster.is_granted(1000, B, 0));
        assert!(!cluster.is_granted(2900, C, 0));
        cluster.put(3000, A, 0);
        assert!(cluster.is_granted(3000, A, 1));
        assert!(!cluster.is_granted(3001, C, 1) && !cluster.is_granted(3001, B, 1));
        cluster.put(4000, B, 0);
        assert!(!cluster.is_granted(5900, C, 1) && !cluster.is_granted(5900, B, 1));
    }

    #[test]
    fn quick_listing_of_one_mount_makes_no_other_impatient() {
        const LISTER: Holder = 4;
        let cluster = Cluster::new();
        cluster.fetch(0, 2, LISTER, 9);
        assert!(cluster.is_granted(10, A, 0) && cluster.is_granted(1010, B, 0));
        cluster.put(3000, A, 0);
        assert!(cluster.is_granted(3000, A, 1) && !cluster.is_granted(5000, C, 1));
    }

    #[test]
    fn holder_of_blocks_is_not_measured_against_a_listing() {
        let cluster = Cluster::new();
        // Its one block is too long ago to be among its times.
        assert!(cluster.is_granted(0, B, 8));
        cluster.leases.arrive(key(8), Some(B), 1 << 20, cluster.at(0));
        (9..20).for_each(|listing| cluster.fetch(0, 2, B, listing));
        assert!(cluster.is_granted(10, A, 0) && cluster.is_granted(10, A, 1));
        cluster.leases.arrive(key(0), Some(A), 1 << 20, cluster.at(500));
        assert!(!cluster.is_granted(510, B, 1) && !cluster.is_granted(510, C, 1));
    }

    #[test]
    fn table_is_bounded_and_empties_itself() {
        let cluster = Cluster::new();
        let granted = (0..40_000).filter(|block| cluster.is_granted(0, A, *block)).count();
        assert!((1000..40_000).contains(&granted));
        cluster.leases.forget_old(cluster.at(31_000));
        assert!(cluster.leases.table.lock().leases.is_empty() && cluster.is_granted(31_000, B, 50_000));
    }
}
