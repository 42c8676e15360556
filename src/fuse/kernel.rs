//! The messages that we exchange with the kernel without fuser, which knows nothing of successors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use fuser::InitFlags;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

const NOTIFY_RESEND: i32 = 7;

/// The kernel's first request. It is sent once, and each worker's fuser wants it.
#[derive(Clone, Deserialize, Serialize)]
pub struct Init(pub(super) Vec<u8>);

impl Init {
    pub fn read(device: BorrowedFd) -> io::Result<Self> {
        const OPCODE: u32 = 26;
        let mut buffer = vec![0; 64 << 10];
        let length = rustix::io::retry_on_intr(|| rustix::io::read(device, &mut buffer))?;
        let init = Self(buffer[..length].to_vec());
        if init.field(4) == OPCODE { Ok(init) } else { Err(io::Error::other("another daemon has served it before")) }
    }

    fn field(&self, offset: usize) -> u32 {
        self.0.get(offset..).and_then(|rest| rest.first_chunk()).map_or(0, |bytes| u32::from_ne_bytes(*bytes))
    }

    pub(super) fn capabilities(&self) -> InitFlags {
        InitFlags::from_bits_retain(u64::from(self.field(56)) << 32 | u64::from(self.field(52)))
    }

    /// Linux 6.9 can. The variable lets the other way be tried on such a kernel.
    pub(super) fn can_resend(&self) -> bool {
        self.capabilities().contains(InitFlags::FUSE_HAS_RESEND) && std::env::var_os("WARMFS_NO_RESEND").is_none()
    }
}

fn write_header(device: BorrowedFd, code: i32, id: u64) -> rustix::io::Result<()> {
    let mut header = [0; 16];
    header[..4].copy_from_slice(&16u32.to_ne_bytes());
    header[4..8].copy_from_slice(&code.to_ne_bytes());
    header[8..].copy_from_slice(&id.to_ne_bytes());
    rustix::io::write(device, &header).map(drop)
}

/// Has the kernel queue again every request that was read and not answered.
pub(super) fn resend(device: BorrowedFd) -> io::Result<()> {
    Ok(write_header(device, NOTIFY_RESEND, 0)?)
}

/// Does nothing if no such request is waiting.
pub(super) fn answer(device: BorrowedFd, id: u64, result: Result<(), Errno>) {
    let _ = write_header(device, result.err().map_or(0, |errno| -errno.raw_os_error()), id);
}

/// Whether a message to the kernel answers no request.
pub(super) fn is_notification(message: &[u8]) -> bool {
    message.get(8..16) == Some(&[0; 8])
}

/// Whether the mount is still there, if only for those who have files open.
pub fn is_connected(device: impl AsFd) -> bool {
    poll(&mut [PollFd::new(&device, PollFlags::empty())], Some(&Timespec::default())) != Ok(1)
}
