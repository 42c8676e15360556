//! Reading an entry, and waiting for the machine that is fetching it.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use reqwest::{Method, StatusCode};
use tokio::time::timeout;

use super::Http;
use super::client::{Request, ignore_body, read_body};
use super::failure::Failure;
use super::lease::{self, LeaseId, Reply, Verb};
use crate::cache::breaker::Verdict;
use crate::cache::store::{Item, Lookup};
use crate::stats::{Op, Tier};
use crate::trace::Task;

/// Another machine that takes longer than this over one block is likely stuck.
const USUAL_PATIENCE: Duration = Duration::from_secs(3);
/// Two machines' clocks may differ in rate by one part in this many.
const CLOCK_DRIFT: u32 = 1000;

/// What a caller asks for beyond the entry itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wanted {
    /// On a miss, take the lease, or wait for its holder until the lease is this old. `None` does neither.
    pub patience: Option<Duration>,
    /// Only an entry that was PUT under a lease granted after this is a hit. A server without leases has none.
    pub begun_after: Option<Instant>,
}

enum Answer {
    Entry(Vec<u8>),
    Missing(Option<Reply>),
}

impl Http {
    /// With `wants_lease`, a miss may bring the lease: other machines then wait for this one to [`Http::store`] it.
    pub async fn fetch(&self, item: &Item, wants_lease: bool) -> Lookup {
        let patience = wants_lease.then(|| USUAL_PATIENCE.min(self.timeout));
        self.fetch_with(item, Wanted { patience, begun_after: None }).await
    }

    pub async fn fetch_with(&self, item: &Item, wanted: Wanted) -> Lookup {
        match self.reads.verdict() {
            Verdict::Use => {}
            Verdict::Bypass => return Lookup::Miss(None),
            Verdict::Probe => {
                self.start_probe(item.clone());
                return Lookup::Miss(None);
            }
        }
        let patience = wanted.patience.filter(|_| self.may_take_lease(item));
        let get = Get::new(self, item, Wanted { patience, ..wanted });
        match get.run().await {
            Err(Failure::Bypassed) => Lookup::Miss(None),
            answer => get.finish(answer),
        }
    }

    /// False once the server has answered without a word on leases, until it grants one.
    pub fn knows_leases(&self) -> bool {
        self.knows_leases.load(Relaxed)
    }

    /// Others would wait in vain for a mount that cannot PUT, and a mount need not wait for itself.
    fn may_take_lease(&self, item: &Item) -> bool {
        self.may_send(item.is_public) && self.writes.is_healthy() && self.leases.id_of(&item.address).is_none()
    }

    /// In the background, so that no reader pays for it.
    fn start_probe(&self, item: Item) {
        let Some(http) = self.this.upgrade() else { return };
        tokio::spawn(async move {
            let get = Get::new(&http, &item, Wanted::default());
            let answer = get.send(Duration::ZERO).await;
            get.finish(answer);
        });
    }

    fn count_answer(&self) {
        if self.reads.succeeded() {
            log::info!("the remote answers again");
            Tier::Http.set_bypassed(false);
            self.writes.reset();
        }
    }

    fn count_failure(&self, failure: &Failure) {
        self.reads.failed();
        Tier::Http.set_bypassed(self.reads.is_tripped());
        Tier::Http.count_error();
        Tier::Http.note_error(&format!("a GET failed: {failure}"));
        log::warn!("a GET from the remote failed: {failure}; using the source meanwhile");
    }

    fn count_bad_entry(&self, path: &Path) {
        let fault = self.codec.fault();
        Tier::Http.count_error();
        Tier::Http.note_error(&format!("an entry was {fault}"));
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        log::warn!("the remote holds a {fault} entry for {}; fetching it again", path.display());
    }
}

/// One look-up, which takes several requests while another machine has the lease.
struct Get<'a> {
    http: &'a Http,
    item: &'a Item,
    name: String,
    wanted: Wanted,
    lease_id: LeaseId,
}

impl<'a> Get<'a> {
    fn new(http: &'a Http, item: &'a Item, wanted: Wanted) -> Self {
        Self { http, item, name: http.codec.name(&item.address), wanted, lease_id: rand::random() }
    }

    async fn run(&self) -> Result<Answer, Failure> {
        let slot = self.http.get_slots.acquire().await;
        // The requests ahead of this one may have found the server dead.
        if self.http.reads.is_tripped() {
            return Err(Failure::Bypassed);
        }
        // The server may not hold this request, or waiters could take every slot from the hits.
        let answer = self.send(Duration::ZERO).await?;
        drop(slot);
        match (&answer, self.wanted.patience) {
            (Answer::Missing(Some(Reply::Pending { age })), Some(patience)) => {
                self.wait_for_holder(patience.saturating_sub(*age)).await
            }
            _ => Ok(answer),
        }
    }

    /// Asks again, in requests that the server holds, until the entry or its lease comes or `limit` has passed.
    async fn wait_for_holder(&self, limit: Duration) -> Result<Answer, Failure> {
        let began = Instant::now();
        let Ok(_slot) = timeout(limit, self.http.wait_slots.acquire()).await else {
            return Ok(Answer::Missing(None));
        };
        while let Some(left) = limit.checked_sub(began.elapsed()) {
            let hold = left.min(lease::MAX_HOLD).min(self.http.timeout / 2);
            let asked = Instant::now();
            let answer = self.send(hold).await?;
            let is_pending = matches!(answer, Answer::Missing(Some(Reply::Pending { .. })));
            // A server that says so without holding the request would have us spin.
            let was_held = asked.elapsed() >= hold / 2;
            if !(is_pending && was_held) {
                return Ok(answer);
            }
        }
        Ok(Answer::Missing(None))
    }

    /// One request, within the deadline.
    async fn send(&self, hold: Duration) -> Result<Answer, Failure> {
        timeout(self.http.timeout, self.exchange(hold)).await.unwrap_or(Err(Failure::TimedOut))
    }

    async fn exchange(&self, hold: Duration) -> Result<Answer, Failure> {
        let mut task = Task::on(Op::HttpGet, &self.item.path);
        task.stage(Op::HttpGetRequest);
        // The server counts back from the request's arrival, so time on the way only makes it stricter.
        let max_age = self.wanted.begun_after.map(|start| start.elapsed()).map(|age| age - age / CLOCK_DRIFT);
        let verb = match self.wanted.patience {
            Some(_) => Some(Verb::Ask { hold, max_age }),
            None => max_age.map(|max_age| Verb::Check { max_age }),
        };
        let lease = verb.map(|verb| lease::Request { verb, id: self.lease_id });
        let request = Request { method: Method::GET, name: &self.name, lease, body: None };
        let response = self.http.client.send(&request).await?;
        let status = response.status();
        task.describe(|args| args.status = Some(status.as_u16()));

        let age = lease::read_age(response.headers());
        let is_recent = max_age.is_none_or(|max_age| age.is_some_and(|age| age <= max_age));
        if status == StatusCode::OK && is_recent {
            task.stage(Op::HttpGetBody);
            let overhead = self.http.codec.overhead();
            let entry = read_body(response, self.item.address.length() + overhead).await?;
            task.describe(|args| args.size = Some(entry.len().saturating_sub(overhead) as u64));
            return Ok(Answer::Entry(entry));
        }
        let reply = Reply::read(response.headers());
        ignore_body(response).await;
        if !matches!(status, StatusCode::OK | StatusCode::NOT_FOUND) {
            return Err(Failure::Status(status));
        }
        if self.wanted.patience.is_none() {
            return Ok(Answer::Missing(None));
        }
        self.http.knows_leases.store(reply.is_some(), Relaxed);
        Ok(Answer::Missing(reply))
    }

    /// Checks the answer, and counts it.
    fn finish(self, answer: Result<Answer, Failure>) -> Lookup {
        let Self { http, item, name, lease_id, wanted } = self;
        // Dated entries hold no data, and miss at each start. Counting them would only blur the hit rate.
        let is_counted = wanted.begun_after.is_none();
        let block = match answer {
            Ok(Answer::Entry(entry)) => http.codec.decode(&item.address, entry),
            Err(Failure::TooLong) => None,
            Ok(Answer::Missing(reply)) => {
                http.count_answer();
                if is_counted {
                    Tier::Http.count_miss();
                }
                if reply == Some(Reply::Granted) {
                    return Lookup::Miss(Some(Box::new(http.leases.hold(item.address, name, lease_id))));
                }
                return Lookup::Miss(None);
            }
            Err(failure) => {
                http.count_failure(&failure);
                return Lookup::Miss(None);
            }
        };
        http.count_answer();
        let Some(block) = block else {
            Tier::Http.count_miss();
            http.count_bad_entry(&item.path);
            return Lookup::Miss(None);
        };
        if is_counted {
            Tier::Http.count_hit(block.data().len());
        }
        Lookup::Hit(block)
    }
}
