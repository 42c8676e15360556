//! Reading traces back: where the time went, and several traces on one timeline.

mod event;
mod files;
mod reader;
mod window;

pub use files::files_read;
