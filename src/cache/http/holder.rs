//! The leases that this mount holds on the server. One thread, which runs only while there are any,
//! renews those that take long and gives back those that will not be filled.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use ureq::http::Method;

use super::client::{Client, Request};
use super::lease::{self, Holder, Verb};

const RENEW_INTERVAL: Duration = lease::MAX_SILENCE.checked_div(4).unwrap();
/// A server takes any request as a sign of life for all our leases. Several go out, since a proxy may
/// have spread them over several servers.
const RENEWALS_AT_A_TIME: usize = 16;
/// The server forgets the rest by itself.
const MAX_WAITING_RELEASES: usize = 4096;

pub struct Leases {
    client: Arc<Client>,
    holder: Holder,
    state: Mutex<State>,
    released: Condvar,
}

#[derive(Default)]
struct State {
    /// By the entry's name: when it was granted or last renewed.
    held: HashMap<Arc<str>, Instant>,
    to_release: Vec<Arc<str>>,
    has_thread: bool,
}

/// Dropped before its entry is PUT, it is given back.
pub struct Lease {
    leases: Arc<Leases>,
    name: Arc<str>,
}

impl Leases {
    pub fn new(client: Arc<Client>) -> Arc<Self> {
        Arc::new(Self { client, holder: rand::random(), state: Mutex::default(), released: Condvar::new() })
    }

    pub fn request(&self, verb: Verb) -> lease::Request {
        lease::Request { verb, holder: self.holder }
    }

    /// Records a lease that the server has granted.
    pub fn hold(self: &Arc<Self>, name: &str) -> Lease {
        let (name, mut state) = (Arc::<str>::from(name), self.state.lock());
        state.to_release.retain(|other| *other != name);
        state.held.insert(name.clone(), Instant::now());
        if !state.has_thread {
            let leases = self.clone();
            state.has_thread =
                thread::Builder::new().name("http leases".into()).spawn(move || leases.maintain()).is_ok();
        }
        Lease { leases: self.clone(), name }
    }

    pub fn holds(&self, name: &str) -> bool {
        self.state.lock().held.contains_key(name)
    }

    /// The server has the entry's body, which ended the lease.
    pub fn filled(&self, name: &str) {
        self.state.lock().held.remove(name);
    }

    fn maintain(&self) {
        let mut state = self.state.lock();
        let mut next_renewal = Instant::now() + RENEW_INTERVAL;
        while !(state.held.is_empty() && state.to_release.is_empty()) {
            self.released.wait_while_until(&mut state, |state| state.to_release.is_empty(), next_renewal);
            if let Some(name) = state.to_release.pop() {
                MutexGuard::unlocked(&mut state, || self.send(Verb::Release, &name));
            }
            if Instant::now() >= next_renewal {
                next_renewal = Instant::now() + RENEW_INTERVAL;
                let due = state.take_due();
                MutexGuard::unlocked(&mut state, || due.iter().for_each(|name| self.send(Verb::Renew, name)));
            }
        }
        state.has_thread = false;
    }

    /// A failure costs no more than a lease that lapses.
    fn send(&self, verb: Verb, name: &str) {
        let lease = Some(self.request(verb));
        let request = Request { method: Method::HEAD, name, lease, body: None, timeout: lease::MAX_SILENCE };
        let _ = self.client.send(&request, |_| Ok(()));
    }
}

impl State {
    /// The leases that have gone longest without a renewal.
    fn take_due(&mut self) -> Vec<Arc<str>> {
        let now = Instant::now();
        let mut due: Vec<_> =
            self.held.iter_mut().filter(|(_, renewed)| now - **renewed >= RENEW_INTERVAL / 2).collect();
        due.sort_by_key(|(_, renewed)| **renewed);
        due.truncate(RENEWALS_AT_A_TIME);
        due.iter_mut().for_each(|(_, renewed)| **renewed = now);
        due.into_iter().map(|(name, _)| name.clone()).collect()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.leases.state.lock();
        if state.held.remove(&self.name).is_some() && state.to_release.len() < MAX_WAITING_RELEASES {
            state.to_release.push(self.name.clone());
            self.leases.released.notify_one();
        }
    }
}
