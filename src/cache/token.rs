//! A bearer token in a file that may be replaced at any time. No message here ever holds the token.

use std::fs::OpenOptions;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use anyhow::{Context, ensure};
use arc_swap::ArcSwap;

const REREAD_INTERVAL: Duration = Duration::from_secs(1);
const MAX_FILE_SIZE: u64 = 16 * 1024;

pub struct TokenFile(Arc<ArcSwap<String>>);

impl TokenFile {
    /// Reads the file, and starts a thread that reads it again each second. So no request waits for it.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let token = Arc::new(ArcSwap::from_pointee(read(path)?));
        // A daemon leaves its working directory.
        let path = path::absolute(path)?;
        let followed = Arc::downgrade(&token);
        thread::Builder::new().name("token".into()).spawn(move || follow(&path, &followed))?;
        Ok(Self(token))
    }

    /// While the file hangs or is unusable, as it is for a moment when rewritten in place, this is the
    /// last good token.
    pub fn current(&self) -> Arc<String> {
        self.0.load_full()
    }
}

fn follow(path: &Path, token: &Weak<ArcSwap<String>>) {
    loop {
        thread::sleep(REREAD_INTERVAL);
        let Some(token) = token.upgrade() else { return };
        reread(path, &token);
    }
}

fn reread(path: &Path, token: &ArcSwap<String>) {
    match read(path) {
        Ok(new) => token.store(Arc::new(new)),
        Err(error) => log::warn!("{error:#}; keeping the last good token"),
    }
}

fn read(path: &Path) -> anyhow::Result<String> {
    let parse = || {
        let token = String::from_utf8_lossy(&read_trimmed(path)?).trim().to_owned();
        ensure!(!token.is_empty(), "it is empty; write the token into it");
        let fits_a_header = token.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ');
        ensure!(fits_a_header, "it must hold one line of printable ASCII");
        Ok(token)
    };
    parse().with_context(|| format!("cannot use the token file {}", path.display()))
}

/// A small file, without a byte order mark or white space at its ends.
pub(super) fn read_trimmed(path: &Path) -> anyhow::Result<Vec<u8>> {
    // Without O_NONBLOCK, a FIFO would hang here instead of being refused.
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    ensure!(metadata.is_file(), "it is not a regular file");
    ensure!(metadata.len() <= MAX_FILE_SIZE, "it is over 16 KiB; it must hold nothing else");
    let mut bytes = Vec::new();
    file.take(MAX_FILE_SIZE).read_to_end(&mut bytes)?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii().to_vec())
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
        let let_a_second_pass = || reread(file.path(), &token.0);
        fs::write(&file, "second").unwrap();
        let_a_second_pass();
        assert_eq!(&*token.current(), "second");
        fs::write(&file, "").unwrap();
        let_a_second_pass();
        assert_eq!(&*token.current(), "second");
    }
}
