//! The counter event that gives read-ahead's totals since the trace began.

use serde::{Deserialize, Serialize};

use crate::stats::read_ahead::Totals;
use crate::text::required_whole;

pub const NAME: &str = "read-ahead bytes";

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct ReadAheadSample {
    #[serde(deserialize_with = "required_whole")]
    fetched: u64,
    #[serde(deserialize_with = "required_whole")]
    used: u64,
    #[serde(deserialize_with = "required_whole")]
    hinted_files: u64,
    #[serde(deserialize_with = "required_whole")]
    hinted_ready: u64,
    #[serde(deserialize_with = "required_whole")]
    hinted_late: u64,
}

impl From<Totals> for ReadAheadSample {
    fn from(totals: Totals) -> Self {
        let Totals { bytes_fetched: fetched, bytes_used: used, hinted_files, hinted_ready, hinted_late } = totals;
        Self { fetched, used, hinted_files, hinted_ready, hinted_late }
    }
}

impl From<ReadAheadSample> for Totals {
    fn from(sample: ReadAheadSample) -> Self {
        let ReadAheadSample { fetched, used, hinted_files, hinted_ready, hinted_late } = sample;
        Self { bytes_fetched: fetched, bytes_used: used, hinted_files, hinted_ready, hinted_late }
    }
}
