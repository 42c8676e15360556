//! Requests to the remote that failed. No read fails with them, so a job just runs slower.

use serde::Deserialize;

use super::event::Event;
use crate::stats::Op;
use crate::text::whole;

#[derive(Default)]
pub struct RemoteFailures {
    count: u64,
    /// Of the latest; `None` if it got no answer.
    status: Option<u16>,
}

#[derive(Deserialize)]
struct Answer {
    #[serde(default, deserialize_with = "whole")]
    status: Option<u16>,
}

impl RemoteFailures {
    pub fn add(&mut self, name: &str, event: &Event) {
        let is_get = name == Op::HttpGet.name();
        if (is_get || name == Op::HttpPut.name())
            && let Some(Answer { status }) = event.args()
            // A server under `--eviction epoch` answers 507 in its ordinary work.
            && !matches!((is_get, status), (true, Some(200 | 404)) | (false, Some(200..=299 | 507)))
        {
            *self = Self { count: self.count + 1, status };
        }
    }

    pub fn advice(&self) -> Option<String> {
        let cause = match self.status {
            None => "got no answer: check that the server is up, and --remote and --remote-timeout".into(),
            Some(status @ (401 | 403)) => format!("was answered {status}: check --token-file"),
            Some(status) => format!("was answered {status}: see the server's log and the mount's"),
        };
        (self.count > 0).then(|| format!("The remote failed {} of its requests. The last {cause}.", self.count))
    }
}
