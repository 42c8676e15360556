//! The only code that names fuser: mounting, and the adapter between the kernel's requests and a filesystem.

mod adapter;
mod answer;
mod buffers;
mod context;
pub mod device;
mod dispatch;
mod gate;
mod held_replies;
pub mod journal;
mod kernel;
mod lock_wait;
pub mod mounts;
mod negotiated;
mod owners;
mod passthrough;
mod retire;
mod session;
mod threads;
mod words;

pub use adapter::Ioctl;
pub use journal::Journal;
pub use kernel::{Init, is_connected};
pub use negotiated::Negotiated;
pub use owners::sees_one_user;
pub use retire::retire;
pub use session::{Connection, Session};
