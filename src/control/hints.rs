//! The ioctl by which any program offers hints. It needs no socket, so it works in a container, and the kernel says
//! who is calling. docs/formats.md has the frame.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Weak};

use bytes::Buf;

use super::permitted::Permitted;
use crate::fs::{Caller, Fs};
use crate::readahead::hints::{Hint, ListStatus};
use crate::readahead::prefetch::walk::{Tree, Trees};
use crate::source::{Errno, User};

pub const FRAME: usize = 8192;
pub const COMMAND: rustix::ioctl::Opcode = rustix::ioctl::opcode::read_write::<[u8; FRAME]>(b'W', 0xf6);
pub const ADD: u32 = 0;
pub const DROP_LIST: u32 = 1;

pub struct Frame {
    list: u64,
    operation: u32,
    hints: Vec<Hint>,
}

impl Frame {
    pub fn parse(mut bytes: &[u8]) -> Option<Self> {
        let list = bytes.try_get_u64_le().ok()?;
        let operation = bytes.try_get_u32_le().ok()?;
        let mut hints = Vec::new();
        for _ in 0..bytes.try_get_u32_le().ok()? {
            let offset = bytes.try_get_u64_le().ok()?;
            let length = bytes.try_get_u64_le().ok()?;
            let path_length = bytes.try_get_u16_le().ok()?;
            let path = Path::new(OsStr::from_bytes(bytes.split_off(..usize::from(path_length))?));
            let end = if length == 0 { u64::MAX } else { offset.saturating_add(length) };
            hints.push(Hint { path: path.into(), bytes: offset..end });
        }
        Some(Self { list, operation, hints })
    }
}

pub fn answer(fs: &Fs, caller: Caller, input: &[u8]) -> Result<Vec<u8>, Errno> {
    let frame = Frame::parse(input).ok_or(Errno::INVAL)?;
    let hints = &fs.context().read_ahead.hints;
    let user = fs.context().user(caller);
    let status = match frame.operation {
        ADD => hints.offer(&user, frame.list, &frame.hints),
        DROP_LIST => {
            hints.drop_list(&user, frame.list);
            ListStatus::default()
        }
        _ => return Err(Errno::INVAL),
    };
    Ok([status.taken, status.not_fetched, status.not_read]
        .iter()
        .flat_map(|count| (*count as u32).to_le_bytes())
        .collect())
}

/// A filesystem's trees, each cut down to what its user may read.
pub struct PermittedTrees(Weak<Fs>);

impl PermittedTrees {
    pub fn of(fs: &Arc<Fs>) -> Box<Self> {
        Box::new(Self(Arc::downgrade(fs)))
    }
}

impl Trees for PermittedTrees {
    fn lend(&self, user: &User, work: &mut dyn FnMut(&dyn Tree)) {
        let Some(fs) = self.0.upgrade() else { return };
        let tree = fs.tree(user.clone());
        if *user == User::default() {
            work(&*tree);
        } else {
            work(&Permitted { tree, source: &fs.context().source, user: user.clone() });
        }
    }

    fn sees_opens(&self) -> bool {
        self.0.upgrade().is_some_and(|fs| fs.needs().sees_changes)
    }
}
