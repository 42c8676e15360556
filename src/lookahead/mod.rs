//! The senders of hints that the binary holds: the Python package, and a list for `prefetch --follow`.

mod hint_list;
mod package;
mod zip;

pub use hint_list::{Backlog, HintList};
pub use package::inject;
