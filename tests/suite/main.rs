//! Every integration test, in one binary. The tests need root and `/dev/fuse`; `scripts/test` arranges both.

mod support;

mod bench;
mod cache;
mod cluster;
mod faults;
mod harness;
mod keeper;
mod operate;
mod posix;
mod report;
mod run;
mod serve;
mod stats;
mod tracing;
