//! The answer to a read, put together from the blocks that it touches.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::{FetchError, FetchedAhead};
use crate::stats::Tier;

pub struct Served {
    pub parts: Vec<Bytes>,
    /// The slowest tier that a part came from.
    pub tier: Tier,
}

/// What a read tells read-ahead of the job that made it.
#[derive(Clone, Copy, Default)]
pub struct Feedback {
    /// The bytes that this read itself had to get from the remote or the source.
    pub missed: u64,
    /// Present if it was the first to use something that was fetched ahead.
    pub ahead: Option<FetchedAhead>,
}

pub type ReadDone = Box<dyn FnOnce(Result<Served, FetchError>, Feedback) + Send>;

/// What a read gets from one block.
pub(super) struct BlockAnswer {
    pub bytes: Bytes,
    pub tier: Tier,
    pub feedback: Feedback,
}

/// Where one block's answer goes.
pub(super) enum Reply {
    Whole(ReadDone),
    PartOf(Arc<Mutex<Parts>>, usize),
}

/// The answers of several blocks, which arrive in any order.
pub(super) struct Parts {
    answers: Vec<Option<BlockAnswer>>,
    /// `None` once the read is answered.
    done: Option<ReadDone>,
}

impl Reply {
    /// One for each block. `done` is called once all have their answer, or one has failed.
    pub fn split(done: ReadDone, blocks: usize) -> Vec<Self> {
        match blocks {
            0 => {
                finish([], done);
                Vec::new()
            }
            1 => vec![Self::Whole(done)],
            _ => {
                let parts = Parts { answers: (0..blocks).map(|_| None).collect(), done: Some(done) };
                let parts = Arc::new(Mutex::new(parts));
                (0..blocks).map(|position| Self::PartOf(parts.clone(), position)).collect()
            }
        }
    }

    pub fn send(self, answer: BlockAnswer) {
        let (parts, position) = match self {
            Self::Whole(done) => return finish([answer], done),
            Self::PartOf(parts, position) => (parts, position),
        };
        let mut parts = parts.lock();
        parts.answers[position] = Some(answer);
        if parts.answers.iter().all(Option::is_some)
            && let Some(done) = parts.done.take()
        {
            let answers = std::mem::take(&mut parts.answers);
            drop(parts);
            finish(answers.into_iter().flatten(), done);
        }
    }

    pub fn fail(self, error: FetchError) {
        let done = match self {
            Self::Whole(done) => Some(done),
            Self::PartOf(parts, _) => parts.lock().done.take(),
        };
        if let Some(done) = done {
            done(Err(error), Feedback::default());
        }
    }
}

fn finish(answers: impl IntoIterator<Item = BlockAnswer>, done: ReadDone) {
    let mut served = Served { parts: Vec::new(), tier: Tier::Memory };
    let mut feedback = Feedback::default();
    for answer in answers {
        served.parts.push(answer.bytes);
        served.tier = served.tier.max(answer.tier);
        feedback.missed += answer.feedback.missed;
        feedback.ahead = feedback.ahead.or(answer.feedback.ahead);
    }
    done(Ok(served), feedback);
}
