//! Faults that real sources, schedulers and containers bring out.

mod access;
mod daemon;
mod dataset;
mod disk;
mod live;
mod remote;
mod source;
