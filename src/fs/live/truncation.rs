//! Reads past the end of a file that has shrunk without the kernel's knowledge.
//!
//! The kernel fills the rest of a short reply with zeros, and takes the reply's end for the file's new size. But it
//! ignores that size if it has heard anything else of the file meanwhile, another short reply included, and then the
//! zeros can be read. No notification shrinks a file. So before such a reply, we stat the file through the mount.

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, StatxFlags};

use super::Live;
use super::handles::FileHandle;
use super::own_mount::spawn_apart;
use crate::fs::NodeId;

/// A stat may wait for the very read that waits for it.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

impl Live {
    /// Has the kernel ask for the size of a file that `reader` is reading. False if that did not work.
    pub(super) fn make_kernel_learn_size(&self, handle: &FileHandle, reader: u32) -> bool {
        let Ok(path) = self.nodes.read().path(handle.node) else { return false };
        let paths: Arc<[_]> = self.ways_to_mount(&[reader]).into_iter().map(|root| root.join(&path)).collect();
        let note_waiting = |change: i32| {
            if let Some(open) = handle.state.lock().open.as_mut() {
                open.reads_awaiting_size = open.reads_awaiting_size.saturating_add_signed(change);
            }
        };

        note_waiting(1);
        let (sender, sizes) = mpsc::channel();
        // Twice, since the stat that shrinks the file goes on to drop its pages, and so waits for our reply.
        for _ in 0..2 {
            let paths = paths.clone();
            let sender = sender.clone();
            let node = handle.node;
            let stat = move || _ = sender.send(paths.iter().find_map(|path| size_in_kernel(path, node)));
            // SAFETY: it goes by paths alone.
            unsafe { spawn_apart(stat) };
        }
        drop(sender);
        let size = sizes.recv_timeout(LONGEST_WAIT).ok().flatten();
        note_waiting(-1);

        let Some(size) = size else { return false };
        let mut state = handle.state.lock();
        let largest = size.max(state.attrs.size);
        state.pages.note_shrunk(largest);
        true
    }
}

/// `None` if the path does not lead to the node.
fn size_in_kernel(path: &Path, node: NodeId) -> Option<u64> {
    let stat =
        |sync| rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW | sync, StatxFlags::SIZE | StatxFlags::INO).ok();
    // The first gives our reply, even one that the kernel has ignored. The second gives what it has kept.
    stat(AtFlags::STATX_FORCE_SYNC)?;
    stat(AtFlags::STATX_DONT_SYNC).filter(|kept| kept.stx_ino == node.0).map(|kept| kept.stx_size)
}
