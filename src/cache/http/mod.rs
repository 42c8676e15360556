//! The HTTP tier: `GET` and `PUT` of one entry per block.
//!
//! Each request has one deadline, `--remote-timeout`, which starts once it has a slot. Its outcome feeds a breaker,
//! and a server that keeps failing is bypassed until a probe finds it well. The futures need a tokio runtime.

mod client;
mod codec;
mod failure;
mod get;
mod held;
pub mod lease;
pub mod own_secret;
mod privacy;
mod put;
mod seal;
#[cfg(test)]
mod tests;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use tokio::sync::Semaphore;
pub use url::Url;

pub use self::get::Wanted;
pub use self::seal::Seal;
pub use super::key::Secret;

use self::client::Client;
use self::codec::Codec;
use self::held::HeldLeases;
use self::privacy::Privacy;
use super::breaker::Breaker;
use super::token::TokenFile;
use crate::source::Source;
use crate::stats::Tier;

// Each request in flight takes a connection. Together they stay well within a limit of 1,024 descriptors.
const MAX_GETS: usize = 128;
const MAX_WAITS: usize = 128;
const MAX_PUTS: usize = 64;

pub struct HttpOptions {
    pub url: Url,
    pub timeout: Duration,
    pub token: Option<TokenFile>,
    pub seal: Option<Seal>,
    pub read_only: bool,
    /// Whether files that others may not read can be PUT without a seal.
    pub private: bool,
}

pub struct Http {
    this: Weak<Self>,
    client: Arc<Client>,
    codec: Codec,
    leases: Arc<HeldLeases>,
    knows_leases: AtomicBool,
    timeout: Duration,
    is_read_only: bool,
    accepts_private: bool,
    privacy: Privacy,
    get_slots: Semaphore,
    /// For GETs that the server holds while another machine fetches the entry.
    wait_slots: Semaphore,
    /// Apart from the GETs', since a GET may be held for a machine that waits for our PUT.
    put_slots: Semaphore,
    reads: Breaker,
    /// Apart from `reads`, since a server that refuses PUTs may answer GETs well.
    writes: Breaker,
}

impl Http {
    pub fn new(options: HttpOptions) -> anyhow::Result<Arc<Self>> {
        let HttpOptions { url, timeout, token, seal, read_only, private } = options;
        let accepts_private = private || seal.is_some();
        let client = Arc::new(Client::new(url, token)?);
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            leases: HeldLeases::new(client.clone()),
            client,
            codec: seal.map_or(Codec::Plain, Codec::Sealed),
            knows_leases: AtomicBool::new(true),
            timeout,
            is_read_only: read_only,
            accepts_private,
            privacy: Privacy::new(),
            get_slots: Semaphore::new(MAX_GETS),
            wait_slots: Semaphore::new(MAX_WAITS),
            put_slots: Semaphore::new(MAX_PUTS),
            reads: Breaker::default(),
            writes: Breaker::default(),
        }))
    }

    /// Unless it [accepts private](Http::accepts_private) files, only what is public in such a source is PUT.
    pub fn add_source(&self, source: Arc<Source>) {
        self.privacy.add_source(source);
    }

    /// Whether an entry may be offered to [`Http::store`]. `is_public` says that the mode bits let others read it.
    pub fn accepts(&self, is_public: bool) -> bool {
        let may_send = self.may_send(is_public);
        if !may_send && !self.is_read_only {
            warn_of_private_files();
        }
        may_send
    }

    /// Whether what others may not read is PUT too.
    pub fn accepts_private(&self) -> bool {
        self.accepts_private
    }

    fn may_send(&self, is_public: bool) -> bool {
        !self.is_read_only && (is_public || self.accepts_private)
    }

    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// Ends any bypass, for a user's command that deserves the server's answer of now.
    pub fn try_again(&self) {
        self.reads.reset();
        Tier::Http.set_bypassed(false);
        self.writes.reset();
    }

    /// Says what is wrong if the server is not there within `limit`, or does not let us in.
    pub async fn check(&self, limit: Duration) -> Result<(), String> {
        let limit = limit.min(self.timeout);
        let cause = match tokio::time::timeout(limit, self.client.check()).await {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(failure)) => failure.to_string(),
            Err(_) => format!("no answer within {}", humantime::format_duration(limit)),
        };
        Tier::Http.note_error(&cause);
        Err(cause)
    }
}

fn warn_of_private_files() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        log::warn!(
            "files that others may not read are not sent to the remote; \
             leave out --remote-plain to send them sealed, or give --remote-private"
        );
    });
}
