//! The line that ends every flush. It holds all that another process needs to go on from there.

use serde::{Deserialize, Serialize};

use crate::stats::read_ahead;

pub const NAME: &str = "warmfs_checkpoint";

/// Totals are those of the whole trace, over every process that has written to it.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Checkpoint {
    /// Of the first process. Its successors use it too, so that viewers show one timeline.
    pub pid: u32,
    pub began_ns: u64,
    /// Quiet time included, which no span shows.
    pub recorded_ns: u64,
    pub spans: u64,
    pub dropped: u64,
    pub tracks: u32,
    pub read_ahead: read_ahead::Totals,
    pub bytes_without_room: u64,
    pub pytorch_waited: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended_early: Option<String>,
}

impl Checkpoint {
    /// The last whole one in the end of a trace, and the offset just past its event.
    pub fn last_in(tail: &[u8]) -> Option<(Self, usize)> {
        #[derive(Deserialize)]
        struct Line {
            name: String,
            args: Checkpoint,
        }
        // JSON escapes the newlines in a string, so no file name can pass for a line.
        (1..tail.len()).rev().filter(|&start| tail[start - 1] == b'\n').find_map(|start| {
            let mut values = serde_json::Deserializer::from_slice(&tail[start..]).into_iter::<Line>();
            let line = values.next()?.ok().filter(|line| line.name == NAME)?;
            Some((line.args, start + values.byte_offset()))
        })
    }
}
