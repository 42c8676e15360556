//! A JSON array on disk that is closed after every append, so that it parses at any moment.

use std::fs::{File, OpenOptions, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use super::own_output;

const CLOSER: &[u8] = b"\n]\n";
/// Given back on a full disk, for the lines that say why the trace ends.
const ROOM_FOR_THE_END: u64 = 2048;

pub struct ArrayFile {
    file: Arc<File>,
    /// Where the closer begins.
    end: u64,
}

impl ArrayFile {
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        // Without O_NONBLOCK, a FIFO would hang here instead of being refused.
        options.read(true).write(true).create(true).truncate(false).mode(0o600).custom_flags(libc::O_NONBLOCK);
        let array = Self::lock(Arc::new(options.open(path)?))?;
        own_output::check_open_file(&array.file)?;
        array.file.set_permissions(Permissions::from_mode(0o600))?;
        array.file.set_len(0)?;
        Ok(array)
    }

    fn lock(file: Arc<File>) -> io::Result<Self> {
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        // Where locks do not work, the trace still should.
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(io::Error::new(
                io::ErrorKind::ResourceBusy,
                "another process is tracing to it; choose another name",
            ));
        }
        Ok(Self { file, end: 0 })
    }

    /// Opens an array whose last append may be torn. `find_end` is shown up to `window` bytes of its
    /// end, and says how many of them to keep.
    pub fn reopen<T>(
        file: Arc<File>,
        window: u64,
        find_end: impl FnOnce(&[u8]) -> Option<(T, usize)>,
    ) -> io::Result<(Self, T)> {
        let changed = || io::Error::other("it is no longer the trace that was being written");
        let mut array = Self::lock(file)?;
        let metadata = array.file.metadata()?;
        let start = metadata.len().saturating_sub(window);
        let mut tail = vec![0; (metadata.len() - start) as usize];
        array.file.read_exact_at(&mut tail, start)?;
        let (found, kept) = find_end(&tail).ok_or_else(changed)?;
        array.end = start + kept as u64;
        array.close()?;
        Ok((array, found))
    }

    pub fn file(&self) -> Arc<File> {
        self.file.clone()
    }

    pub fn len(&self) -> u64 {
        self.end + CLOSER.len() as u64
    }

    /// Moves lines, each of which begins with `,\n`, from `text` to the file. When the disk fills, those
    /// that fitted are kept, and the others stay in `text`.
    pub fn append(&mut self, text: &mut Vec<u8>) -> io::Result<()> {
        let length = text.len();
        text.extend_from_slice(CLOSER);
        let written = self.file.write_all_at(text, self.end);
        text.truncate(length);
        let kept = if written.is_ok() { length } else { self.whole_lines_written(text) };
        text.drain(..kept);
        self.end += kept as u64;
        if written.is_err() {
            self.close()?;
        }
        written
    }

    fn close(&self) -> io::Result<()> {
        self.file.set_len(self.len())?;
        self.file.write_all_at(CLOSER, self.end)
    }

    fn whole_lines_written(&self, text: &[u8]) -> usize {
        let size = self.file.metadata().map_or(0, |metadata| metadata.len());
        let usable = (size.saturating_sub(self.end + ROOM_FOR_THE_END) as usize).min(text.len());
        text[..usable].windows(2).rposition(|pair| pair == b",\n").unwrap_or(0)
    }
}

impl Drop for ArrayFile {
    fn drop(&mut self) {
        // Closing would not do it, while the keeper has its copy.
        let _ = self.file.unlock();
    }
}
