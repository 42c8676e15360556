//! Faults that real sources, schedulers and containers bring out.

mod daemon;
mod dataset;
mod disk;
mod live;
mod remote;
mod source;
