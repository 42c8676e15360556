//! `warmfs serve`, as its clients and its operator see it.

mod client;
mod lifecycle;
mod pfio;
mod protocol;
mod storage;
