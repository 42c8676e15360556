//! A request's body, cut into the chunks that are stored.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use bytes::Bytes;
use futures_util::StreamExt;

use super::budget::Account;
use super::entry::{CHECKSUM_SIZE, CHUNK_SIZE};
use super::refusal::Refusal;

pub struct Chunks {
    frames: BodyDataStream,
    announced: Option<u64>,
    max_size: u64,
    idle_timeout: Duration,
    received: u64,
    pending: Bytes,
    has_ended: bool,
}

impl Chunks {
    pub fn new(body: Body, max_size: u64, idle_timeout: Duration) -> Self {
        let (announced, frames) = (body.size_hint().exact(), body.into_data_stream());
        Self { frames, announced, max_size, idle_timeout, received: 0, pending: Bytes::new(), has_ended: false }
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// The most that a chunk of this body can hold.
    pub fn chunk_size(&self) -> usize {
        self.announced.unwrap_or(u64::MAX).min(CHUNK_SIZE as u64) as usize
    }

    pub fn check_size(&self) -> Result<(), Refusal> {
        let size = self.announced.unwrap_or(self.received);
        if size > self.max_size { Err(Refusal::TooLarge(self.max_size)) } else { Ok(()) }
    }

    /// A full chunk with more to follow, or else the last, after which the body has ended.
    pub async fn next(&mut self, account: &Arc<Account>) -> Result<Vec<u8>, Refusal> {
        let _transfer = account.begin_transfer();
        let mut chunk = Vec::with_capacity(self.chunk_size() + CHECKSUM_SIZE);
        loop {
            self.check_size()?;
            chunk.extend_from_slice(&self.pending.split_to(self.pending.len().min(CHUNK_SIZE - chunk.len())));
            if !self.pending.is_empty() {
                return Ok(chunk);
            }
            let frame = tokio::time::timeout(self.idle_timeout, self.frames.next()).await;
            let Some(frame) = frame.map_err(|_| Refusal::Stalled)? else {
                self.has_ended = true;
                return Ok(chunk);
            };
            self.pending = frame.map_err(|_| Refusal::Partial)?;
            self.received += self.pending.len() as u64;
        }
    }
}
