//! The HTTP tier: `GET` and `PUT` of one entry per block, on the calling thread.

mod client;
mod failure;
mod holder;
mod host;
pub mod lease;
mod seal;
mod socket;

use std::path::Path;
use std::sync::{Arc, Once, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ureq::http::{Method, StatusCode};
pub use url::Url;

pub use self::failure::Failure;
pub use self::seal::Seal;
pub use super::key::Secret;

use self::client::{Client, Request, ignore_body, read_body};
use self::holder::Leases;
use self::lease::{Reply, Verb};
use super::block::{Unchecked, entry_size};
use super::breaker::{Breaker, Verdict};
use super::store::{Item, Leasing, Lookup, PutError, PutErrorKind, Store};
use super::token::TokenFile;
use super::{Address, Block};
use crate::stats::{Op, Tier};
use crate::trace::Task;

pub struct HttpOptions {
    pub url: Url,
    pub timeout: Duration,
    pub token: Option<TokenFile>,
    pub seal: Option<Seal>,
    pub read_only: bool,
    /// Whether files that others may not read can be PUT with neither a token nor a seal.
    pub private: bool,
}

pub struct Http {
    this: Weak<Self>,
    client: Arc<Client>,
    leases: Arc<Leases>,
    seal: Option<Seal>,
    timeout: Duration,
    is_read_only: bool,
    accepts_private: bool,
    reads: Breaker,
    /// Apart from `reads`, since a server that refuses PUTs may answer GETs well.
    writes: Breaker,
    suspect: Mutex<Suspect>,
}

/// The entry whose GET last ran out of time.
#[derive(Default)]
struct Suspect {
    address: Option<Address>,
    probes: u32,
}

impl Suspect {
    /// A server may well answer misses while it stalls on hits, so most probes ask for the entry that
    /// stalled. Not all, or one entry that always does would keep the tier off for good.
    fn next_probe(&mut self, wanted: Address) -> Address {
        self.probes = (self.probes + 1) % 4;
        self.address.filter(|_| self.probes != 0).unwrap_or(wanted)
    }
}

enum Answer {
    Entry(Vec<u8>),
    Missing(Option<Reply>),
}

impl Http {
    pub fn new(options: HttpOptions) -> anyhow::Result<Arc<Self>> {
        let HttpOptions { url, timeout, token, seal, read_only, private } = options;
        let accepts_private = private || token.is_some() || seal.is_some();
        let client = Arc::new(Client::new(url, token)?);
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            leases: Leases::new(client.clone()),
            client,
            seal,
            timeout,
            is_read_only: read_only,
            accepts_private,
            reads: Breaker::default(),
            writes: Breaker::default(),
            suspect: Mutex::default(),
        }))
    }

    /// Whether an entry may be PUT. `is_public` says that the mode bits let others read its content.
    pub fn accepts(&self, is_public: bool) -> bool {
        let trusted = is_public || self.accepts_private;
        if !trusted && !self.is_read_only {
            static ONCE: Once = Once::new();
            ONCE.call_once(|| {
                log::warn!(
                    "files that others may not read are not sent to the remote; \
                     --secret-file, --token-file or --remote-private allows it"
                );
            });
        }
        trusted && !self.is_read_only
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
    pub fn check(&self, limit: Duration) -> Result<(), String> {
        let limit = limit.min(self.timeout);
        let describe = |failure: Failure| match failure.is_timeout() {
            true => format!("no answer within {}", humantime::format_duration(limit)),
            false => failure.to_string(),
        };
        self.client.check(limit).map_err(describe).inspect_err(|cause| Tier::Http.note_error(cause))
    }

    fn look_up(&self, address: &Address, path: &Arc<Path>, wants_lease: bool) -> Lookup {
        match self.reads.verdict() {
            Verdict::Use => return self.get_and_count(address, path, wants_lease),
            Verdict::Bypass => {}
            // In the background, so that no reader pays for it. If no thread starts, the next probe tries.
            Verdict::Probe => {
                let (http, path, address) =
                    (self.this.upgrade(), path.clone(), self.suspect.lock().next_probe(*address));
                let probe = move || drop(http.map(|http| http.get_and_count(&address, &path, false)));
                let _ = thread::Builder::new().name("http probe".into()).spawn(probe);
            }
        }
        Lookup::Miss(None)
    }

    fn get_and_count(&self, address: &Address, path: &Arc<Path>, wants_lease: bool) -> Lookup {
        let name = self.name(address);
        let answer = match wants_lease {
            true => self.get_or_lease(&name, address, path),
            false => self.send_get(&name, address, path, None),
        };
        if matches!(answer, Ok(_) | Err(Failure::TooLong)) && self.reads.succeeded() {
            log::info!("the remote answers again");
            Tier::Http.set_bypassed(false);
            self.writes.reset();
        }
        let block = match answer {
            Ok(Answer::Missing(reply)) => {
                Tier::Http.count_miss();
                return Lookup::Miss((reply == Some(Reply::Granted)).then(|| Box::new(self.leases.hold(&name)) as _));
            }
            Ok(Answer::Entry(entry)) => self.decode(address, entry),
            Err(Failure::TooLong) => None,
            Err(failure) => {
                self.suspect.lock().address = failure.is_timeout().then_some(*address);
                self.reads.failed();
                Tier::Http.set_bypassed(self.reads.is_tripped());
                Tier::Http.count_error();
                Tier::Http.note_error(&format!("a GET failed: {failure}"));
                log::warn!("a GET from the remote failed: {failure}; using the source meanwhile");
                return Lookup::Miss(None);
            }
        };
        let Some(block) = block else {
            Tier::Http.count_miss();
            Tier::Http.count_error();
            let what = if self.seal.is_some() { "damaged or forged" } else { "damaged" };
            Tier::Http.note_error(&format!("an entry was {what}"));
            let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
            log::warn!("the remote holds a {what} entry for {}; fetching it again", path.display());
            return Lookup::Miss(None);
        };
        Tier::Http.count_hit(block.data().len());
        Lookup::Hit(block)
    }

    /// Asks again for as long as the server says that another mount is still fetching the block.
    fn get_or_lease(&self, name: &str, address: &Address, path: &Arc<Path>) -> Result<Answer, Failure> {
        let (began, hold) = (Instant::now(), lease::MAX_HOLD.min(self.timeout / 2));
        loop {
            let asked = Instant::now();
            let answer = self.send_get(name, address, path, Some(self.leases.request(Verb::Ask { hold })))?;
            // A server that says so without holding the request would have us spin.
            let was_held = matches!(answer, Answer::Missing(Some(Reply::Pending))) && asked.elapsed() >= hold / 2;
            if !was_held || began.elapsed() > lease::MAX_TERM {
                return Ok(answer);
            }
        }
    }

    fn send_get(
        &self,
        name: &str,
        address: &Address,
        path: &Arc<Path>,
        lease: Option<lease::Request>,
    ) -> Result<Answer, Failure> {
        let mut task = Task::on(Op::HttpGet, path);
        task.stage(Op::HttpGetRequest);
        self.client.send(&Request { method: Method::GET, name, lease, body: None, timeout: self.timeout }, |response| {
            let status = response.status();
            task.describe(|args| args.status = Some(status.as_u16()));
            if status != StatusCode::OK {
                let reply = lease.and_then(|_| Reply::parse(response.headers().get(lease::HEADER)?.as_bytes()));
                ignore_body(response)?;
                return if status == StatusCode::NOT_FOUND {
                    Ok(Answer::Missing(reply))
                } else {
                    Err(Failure::Status(status))
                };
            }
            task.stage(Op::HttpGetBody);
            let entry = read_body(response, address.length() + self.overhead())?;
            task.describe(|args| args.size = Some(entry.len().saturating_sub(self.overhead()) as u64));
            Ok(Answer::Entry(entry))
        })
    }

    fn put_and_count(&self, address: &Address, block: &Block, path: &Arc<Path>) -> Result<(), Failure> {
        if self.writes.verdict() == Verdict::Bypass {
            Tier::Http.count_dropped();
            return Err(Failure::Bypassed);
        }
        let name = self.name(address);
        let result = self.send_put(&name, address, block, path);
        // A full server is healthy. It admits what is offered again and again, so the offers must go on.
        if matches!(result, Ok(()) | Err(Failure::Status(StatusCode::INSUFFICIENT_STORAGE))) {
            self.writes.succeeded();
            self.leases.filled(&name);
            if result.is_ok() { Tier::Http.count_written(block.data().len()) } else { Tier::Http.count_dropped() }
        } else {
            self.writes.failed();
            Tier::Http.count_error();
        }
        result.inspect_err(|failure| {
            Tier::Http.note_error(&format!("a PUT failed: {}", failure.of_put()));
            log::warn!("a PUT to the remote failed: {}", failure.of_put());
        })
    }

    fn send_put(&self, name: &str, address: &Address, block: &Block, path: &Arc<Path>) -> Result<(), Failure> {
        let mut task = Task::on(Op::HttpPut, path);
        let entry = self.encode(address, block).ok_or(Failure::TooLong)?;
        let lease = self.leases.holds(name).then(|| self.leases.request(Verb::Fill));
        task.stage(Op::HttpPutRequest);
        self.client.send(
            &Request { method: Method::PUT, name, lease, body: Some(&entry), timeout: self.timeout },
            |response| {
                let status = response.status();
                task.describe(|args| {
                    (args.status, args.size) = (Some(status.as_u16()), Some(block.data().len() as u64))
                });
                ignore_body(response)?;
                if status.is_success() { Ok(()) } else { Err(Failure::Status(status)) }
            },
        )
    }

    fn name(&self, address: &Address) -> String {
        self.seal
            .as_ref()
            .map_or_else(|| format!("{}{:08x}", address.entry_key(), address.index), |seal| seal.name(address))
    }

    /// How much longer an entry is than its block.
    fn overhead(&self) -> usize {
        if self.seal.is_some() { seal::OVERHEAD } else { entry_size(0, 1) }
    }

    fn encode(&self, address: &Address, block: &Block) -> Option<Vec<u8>> {
        if let Some(seal) = &self.seal {
            return seal.seal(address, block);
        }
        let mut entry = Vec::with_capacity(entry_size(block.data().len(), 1));
        block.encode(1, &mut entry);
        Some(entry)
    }

    fn decode(&self, address: &Address, entry: Vec<u8>) -> Option<Block> {
        match &self.seal {
            Some(seal) => seal.open(address, entry),
            None => Unchecked { buffer: entry, start: 0 }.decode(address, 1),
        }
    }
}

impl Store for Http {
    fn tier(&self) -> Tier {
        Tier::Http
    }

    fn get(&self, item: &Item, leasing: Leasing) -> Lookup {
        // Others would wait in vain for a mount whose PUTs fail.
        let may_put = !self.is_read_only && (item.is_public || self.accepts_private) && self.writes.is_healthy();
        self.look_up(&item.address, &item.path, leasing != Leasing::No && may_put)
    }

    fn put(&self, item: &Item, block: &Block) -> Result<(), PutError> {
        if !self.accepts(item.is_public) {
            return Err(PutError { kind: PutErrorKind::Refused, message: "this mount may not send it".into() });
        }
        self.put_and_count(&item.address, block, &item.path)
            .map_err(|failure| PutError { kind: failure.put_error_kind(), message: failure.of_put() })
    }

    fn would_keep(&self, item: &Item) -> bool {
        self.accepts(item.is_public) && !self.writes.is_paused()
    }
}
