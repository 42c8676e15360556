//! A JSON array on disk that is closed after every append, so that it parses at any moment.

use std::fs::{File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

const CLOSER: &[u8] = b"\n]\n";

pub struct ArrayFile {
    file: File,
    /// Where the closer begins.
    end: u64,
}

impl ArrayFile {
    pub fn create(path: &Path) -> io::Result<Self> {
        // Without O_NONBLOCK, a FIFO would hang here instead of being refused.
        let mut options = OpenOptions::new();
        let file =
            options.write(true).create(true).truncate(true).mode(0o600).custom_flags(libc::O_NONBLOCK).open(path)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        file.set_permissions(Permissions::from_mode(0o600))?;
        Ok(Self { file, end: 0 })
    }

    pub fn len(&self) -> u64 {
        self.end + CLOSER.len() as u64
    }

    /// Appends and empties `text`. After a failure the file is as it was before.
    pub fn append(&mut self, text: &mut Vec<u8>) -> io::Result<()> {
        let added = text.len() as u64;
        text.extend_from_slice(CLOSER);
        let written = self.file.write_all_at(text, self.end);
        text.clear();
        if let Err(error) = written {
            self.file.set_len(self.len())?;
            self.file.write_all_at(CLOSER, self.end)?;
            return Err(error);
        }
        self.end += added;
        Ok(())
    }
}
