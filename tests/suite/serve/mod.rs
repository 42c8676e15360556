//! `warmfs serve`, as its clients and its operator see it.

mod client;
mod leases;
mod lifecycle;
mod pfio;
mod protocol;
mod storage;
