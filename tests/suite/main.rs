//! Every integration test, in one binary. The tests need root and `/dev/fuse`; `scripts/test` arranges both.

mod support;

mod bench;
mod cache;
mod cluster;
mod faults;
mod harness;
mod hints;
mod keeper;
mod lookahead;
mod operate;
mod posix;
mod profiles;
mod report;
mod run;
mod serve;
mod stats;
mod tracing;
