//! Storing an entry.

use reqwest::{Method, StatusCode};
use tokio::time::timeout;

use super::client::{Request, ignore_body};
use super::failure::Failure;
use super::lease::{self, LeaseId, Verb};
use super::{Http, warn_of_private_files};
use crate::cache::Block;
use crate::cache::breaker::Verdict;
use crate::cache::store::{Item, PutError, PutErrorKind};
use crate::stats::{Op, Tier};
use crate::trace::Task;

impl Http {
    /// One attempt. It fills this mount's lease on the entry, if there is one.
    ///
    /// An entry that turns out to be private stays here, which is no failure.
    pub async fn store(&self, item: &Item, block: &Block) -> Result<(), PutError> {
        if !self.accepts(item.is_public) {
            return Err(PutError { kind: PutErrorKind::Refused, message: "this mount may not send it".into() });
        }
        let _slot = self.put_slots.acquire().await;
        if !self.accepts_private {
            let is_public = timeout(self.timeout, self.privacy.is_public(item)).await;
            let message = "the source is too slow to say who may read it";
            if !is_public.map_err(|_| PutError { kind: PutErrorKind::TimedOut, message: message.into() })? {
                warn_of_private_files();
                return Ok(());
            }
        }
        if self.writes.verdict() == Verdict::Bypass {
            Tier::Http.count_dropped();
            return Err(Failure::Bypassed.into());
        }
        let lease_id = self.leases.id_of(&item.address);
        let result = timeout(self.timeout, self.send_put(item, block, lease_id)).await;
        let result = result.unwrap_or(Err(Failure::TimedOut));

        // A full server is healthy. It admits what is offered again and again, so the offers must go on.
        let is_full = matches!(result, Err(Failure::Status(StatusCode::INSUFFICIENT_STORAGE)));
        if result.is_ok() || is_full {
            self.writes.succeeded();
            if let Some(id) = lease_id {
                self.leases.filled(&item.address, id);
            }
        } else {
            self.writes.failed();
        }
        let Err(failure) = result else {
            Tier::Http.count_written(block.data().len());
            return Ok(());
        };
        if is_full {
            Tier::Http.count_dropped();
        } else {
            Tier::Http.count_error();
        }
        let error = PutError::from(failure);
        Tier::Http.note_error(&format!("a PUT failed: {error}"));
        log::warn!("a PUT to the remote failed: {error}");
        Err(error)
    }

    async fn send_put(&self, item: &Item, block: &Block, lease_id: Option<LeaseId>) -> Result<(), Failure> {
        let mut task = Task::on(Op::HttpPut, &item.path);
        let entry = self.codec.encode(&item.address, block).ok_or(Failure::TooLong)?;
        let name = self.codec.name(&item.address);
        let lease = lease_id.map(|id| lease::Request { verb: Verb::Fill, id });
        task.stage(Op::HttpPutRequest);
        let request = Request { method: Method::PUT, name: &name, lease, body: Some(entry.into()) };
        let response = self.client.send(&request).await?;
        let status = response.status();
        task.describe(|args| {
            args.status = Some(status.as_u16());
            args.size = Some(block.data().len() as u64);
        });
        ignore_body(response).await;
        if status.is_success() { Ok(()) } else { Err(Failure::Status(status)) }
    }
}
