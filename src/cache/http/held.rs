//! The leases that this mount holds on the server. A task renews each until it is filled or given back.

use std::sync::Arc;
use std::time::Duration;

use reqwest::Method;
use rustc_hash::FxHashMap;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;

use super::client::{Client, Request};
use super::lease::{self, LeaseId, Verb};
use crate::cache::Address;
use crate::sharded::Sharded;

/// A lease survives the loss of two renewals in a row.
const RENEW_INTERVAL: Duration = lease::TERM.checked_div(4).unwrap();
const MAX_REQUESTS: usize = 32;

pub struct HeldLeases {
    client: Arc<Client>,
    held: Sharded<FxHashMap<Address, Held>>,
    slots: Semaphore,
}

struct Held {
    id: LeaseId,
    /// Sending gives the lease back. Dropping only ends its renewals.
    release: oneshot::Sender<()>,
}

/// Dropped before its entry is PUT, it is given back.
pub struct Lease {
    leases: Arc<HeldLeases>,
    address: Address,
    id: LeaseId,
}

impl HeldLeases {
    pub fn new(client: Arc<Client>) -> Arc<Self> {
        Arc::new(Self { client, held: Sharded::default(), slots: Semaphore::new(MAX_REQUESTS) })
    }

    /// Records a lease that the server has granted on the entry `name`.
    pub fn hold(self: &Arc<Self>, address: Address, name: String, id: LeaseId) -> Lease {
        let (release, released) = oneshot::channel();
        // If there is an earlier one, it stays: a PUT must never claim a lease that was granted after its fetch began.
        self.held.lock(&address).entry(address).or_insert(Held { id, release });
        tokio::spawn(self.clone().keep(name, id, released));
        Lease { leases: self.clone(), address, id }
    }

    pub fn id_of(&self, address: &Address) -> Option<LeaseId> {
        self.held.lock(address).get(address).map(|held| held.id)
    }

    /// The server has the entry's body, which ended the lease.
    pub fn filled(&self, address: &Address, id: LeaseId) {
        self.remove(address, id);
    }

    fn remove(&self, address: &Address, id: LeaseId) -> Option<Held> {
        let mut held = self.held.lock(address);
        if held.get(address)?.id == id { held.remove(address) } else { None }
    }

    async fn keep(self: Arc<Self>, name: String, id: LeaseId, mut released: oneshot::Receiver<()>) {
        loop {
            match timeout(RENEW_INTERVAL, &mut released).await {
                Err(_still_held) => self.send(Verb::Renew, &name, id).await,
                Ok(Ok(())) => return self.send(Verb::Release, &name, id).await,
                Ok(Err(_filled)) => return,
            }
        }
    }

    /// A failure costs no more than a lease that lapses.
    async fn send(&self, verb: Verb, name: &str, id: LeaseId) {
        let request = Request { method: Method::HEAD, name, lease: Some(lease::Request { verb, id }), body: None };
        let exchange = async {
            let _slot = self.slots.acquire().await;
            self.client.send(&request).await
        };
        let _ = timeout(lease::TERM, exchange).await;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(held) = self.leases.remove(&self.address, self.id) {
            let _ = held.release.send(());
        }
    }
}
