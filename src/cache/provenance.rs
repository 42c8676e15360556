//! Keeps a mount that seals with the user's own secret from believing what an unsealed remote put on the disk.
//!
//! Such a mount uses the same disk keys as any other, so that the cache stays warm. But a mount with an unsealed remote
//! stores there whatever it is sent. So that one marks the cache directory first, and in a marked directory the sealed
//! mounts mask their keys. While they run with unmasked keys, they hold a shared lock that keeps the mark off.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

/// Marked once it is not empty.
const MARK_FILE: &str = "mount-v1/unsealed";
/// Another process holds the lock for a moment only, if it is merely marking or looking.
const LOCK_ATTEMPTS: u32 = 20;
const LOCK_PAUSE: Duration = Duration::from_millis(10);
/// A cache disk that hangs must not keep a mount from starting.
const DEADLINE: Duration = Duration::from_secs(3);

/// Whether this process has marked its cache directory, or is keeping it unmarked.
static HAS_MARKED: OnceLock<bool> = OnceLock::new();

/// For a cache directory that was deleted in use. Must succeed before the new one is used.
pub fn restore(cache_dir: &Path) -> io::Result<()> {
    match HAS_MARKED.get() {
        Some(true) => mark(cache_dir),
        Some(false) if !keep_unmarked(cache_dir) => {
            Err(io::Error::other("a mount with an unsealed remote has used it"))
        }
        _ => Ok(()),
    }
}

/// True if no unsealed remote has fed this cache directory, and none will while this process lives.
pub fn keep_unmarked(cache_dir: &Path) -> bool {
    let unmarked = with_mark_file(cache_dir, |file| {
        file.try_lock_shared()?;
        Ok((file.metadata()?.len() == 0).then_some(file))
    });
    let Ok(Some(locked)) = unmarked else { return false };
    std::mem::forget(locked);
    HAS_MARKED.get_or_init(|| false);
    true
}

/// Must succeed before anything from an unsealed remote is stored in this cache directory.
pub fn mark(cache_dir: &Path) -> io::Result<()> {
    with_mark_file(cache_dir, |file| {
        for _ in 0..LOCK_ATTEMPTS {
            if file.metadata()?.len() > 0 {
                return Ok(());
            }
            match file.try_lock() {
                // A hole, so that a full disk can take it.
                Ok(()) => return file.set_len(1),
                Err(TryLockError::WouldBlock) => thread::sleep(LOCK_PAUSE),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Err(io::Error::other("a mount with a sealed remote is using it"))
    })?;
    HAS_MARKED.get_or_init(|| true);
    Ok(())
}

fn with_mark_file<T: Send + 'static>(cache_dir: &Path, action: fn(File) -> io::Result<T>) -> io::Result<T> {
    let path = cache_dir.join(MARK_FILE);
    let (sender, outcome) = crossbeam_channel::bounded(1);
    thread::Builder::new().name("cache mark".into()).spawn(move || {
        let file = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
        let _ = sender.send(file.and_then(action));
    })?;
    outcome.recv_timeout(DEADLINE).unwrap_or_else(|_| Err(io::Error::other("the disk does not answer")))
}
