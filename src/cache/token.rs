//! A bearer token in a file that may be replaced at any time. No message here ever holds the token.

use std::fs::OpenOptions;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use parking_lot::Mutex;

const REREAD_INTERVAL: Duration = Duration::from_secs(1);
const MAX_FILE_SIZE: u64 = 16 * 1024;

pub struct TokenFile {
    path: PathBuf,
    /// The last good token, and when the file was last looked at.
    latest: Mutex<(Arc<str>, Instant)>,
}

impl TokenFile {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let token = read(path)?;
        // A daemon leaves its working directory.
        Ok(Self { path: path::absolute(path)?, latest: Mutex::new((token, Instant::now())) })
    }

    /// The token as of at most a second ago. While the file is unusable, as it is for a moment
    /// when rewritten in place, this is the last good one.
    pub fn current(&self) -> Arc<str> {
        {
            let (token, checked) = &mut *self.latest.lock();
            if checked.elapsed() < REREAD_INTERVAL {
                return token.clone();
            }
            *checked = Instant::now();
        }
        // Outside the lock, so that a slow filesystem holds up one caller only.
        let reread = read(&self.path);
        let (token, _) = &mut *self.latest.lock();
        match reread {
            Ok(new) => *token = new,
            Err(error) => log::warn!("{error:#}; keeping the last good token"),
        }
        token.clone()
    }
}

fn read(path: &Path) -> anyhow::Result<Arc<str>> {
    let parse = || {
        // Without O_NONBLOCK, a FIFO would hang here instead of being refused.
        let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let metadata = file.metadata()?;
        ensure!(metadata.is_file(), "it is not a regular file");
        ensure!(metadata.len() <= MAX_FILE_SIZE, "it is over 16 KiB; it must hold the token alone");
        let mut text = String::new();
        file.take(MAX_FILE_SIZE).read_to_string(&mut text)?;
        let token = text.trim_start_matches('\u{feff}').trim();
        ensure!(!token.is_empty(), "it is empty; write the token into it");
        let fits_a_header = token.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ');
        ensure!(fits_a_header, "it must hold one line of printable ASCII");
        Ok(token.into())
    };
    parse().with_context(|| format!("cannot use the token file {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn open(content: &[u8]) -> anyhow::Result<(tempfile::NamedTempFile, TokenFile)> {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, content)?;
        let token = TokenFile::open(file.path())?;
        Ok((file, token))
    }

    #[test]
    fn token_reads_the_same_however_it_was_saved() {
        for content in ["s3cret", "s3cret\n", "\u{feff}s3cret\r\n", "\n  s3cret \n\n"] {
            assert_eq!(&*open(content.as_bytes()).unwrap().1.current(), "s3cret", "{content:?}");
        }
    }

    #[test]
    fn unusable_file_is_refused_without_showing_its_content() {
        let huge = "s3cret".repeat(10_000);
        for content in [b"".as_slice(), b" \n", b"s3cret\nmore", b"s3cret\0", b"s3cret\xff", huge.as_bytes()] {
            let message = format!("{:#}", open(content).err().expect("refused"));
            assert!(message.contains("token file") && !message.contains("s3cret"), "{message}");
        }
        let directory = tempfile::tempdir().unwrap();
        assert!(TokenFile::open(directory.path()).is_err());
        assert!(TokenFile::open(&directory.path().join("missing")).is_err());
    }

    #[test]
    fn replaced_token_is_used_after_a_second_and_a_broken_one_never() {
        let (file, token) = open(b"first").unwrap();
        let let_a_second_pass = || token.latest.lock().1 -= REREAD_INTERVAL;
        fs::write(&file, "second").unwrap();
        let_a_second_pass();
        assert_eq!(&*token.current(), "second");
        fs::write(&file, "").unwrap();
        let_a_second_pass();
        assert_eq!(&*token.current(), "second");
    }
}
