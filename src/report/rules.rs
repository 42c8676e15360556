//! The rules that both a report and the closing lines of `warmfs run` go by.

use super::sections::percent;
use crate::stats::{Op, read_ahead};
use crate::text::size;

/// A worker that waits for less of its time than this has little to gain.
pub const HEALTHY_SHARE: f64 = 0.1;
/// Less than this is no burden on a source.
pub const NEGLIGIBLE_BYTES: u64 = 1 << 20;

/// Whether a request is about names and attributes, for which a live mount asks the source again after `--ttl`.
pub fn is_lookup(name: &str) -> bool {
    [Op::Lookup, Op::Stat, Op::Open, Op::Opendir, Op::Readdir, Op::Readlink, Op::Getxattr, Op::Listxattr]
        .iter()
        .any(|op| op.name() == name)
}

/// For a live mount, given the share of the waiting that went to lookups.
pub fn lookup_advice(share: f64) -> Option<String> {
    (share >= 0.5).then(|| {
        format!(
            "Checking names took {} of the waiting. Use --immutable if no file is edited in place, or raise --ttl.",
            percent(share)
        )
    })
}

/// `crosses_files` says whether the mount reads ahead into files that nobody has read from.
pub fn read_ahead_advice(totals: read_ahead::Totals, crosses_files: bool) -> Option<String> {
    let unused = totals.bytes_unused();
    let remedy = if crosses_files {
        "use --read-ahead sequential, or spare the source with --background-rate"
    } else {
        "use --read-ahead off"
    };
    (unused >= NEGLIGIBLE_BYTES && unused > totals.bytes_used).then(|| {
        format!(
            "Of the {} read ahead, {} went unused. Unless the job comes to it later, {remedy}.",
            size(totals.bytes_fetched),
            size(unused)
        )
    })
}
