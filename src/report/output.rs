//! A result file that is private, replaces only earlier output, and appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use tempfile::TempPath;

use crate::signals::on_signal;
use crate::trace::own_output::check_replaceable;

pub struct Output {
    file: File,
    path: PathBuf,
    /// What is being written and what it will replace. `None` for a pipe or device, which is written directly.
    rename: Option<(TempPath, PathBuf)>,
}

impl Output {
    /// Fails now if the result could not be kept later.
    pub fn create(path: &Path, inputs: &[PathBuf]) -> anyhow::Result<Self> {
        Self::open(path, inputs).with_context(|| cannot_write(path))
    }

    fn open(path: &Path, inputs: &[PathBuf]) -> anyhow::Result<Self> {
        let mut destination = std::path::absolute(path)?;
        if let Ok(existing) = fs::metadata(path) {
            let is_same = |input: fs::Metadata| (input.dev(), input.ino()) == (existing.dev(), existing.ino());
            anyhow::ensure!(!inputs.iter().flat_map(fs::metadata).any(is_same), "it is an input; choose another name");
            if !existing.is_file() {
                return Ok(Self { file: File::options().write(true).open(path)?, path: path.to_owned(), rename: None });
            }
            check_replaceable(path)?;
            destination = fs::canonicalize(path)?;
        }
        let directory = destination.parent().unwrap_or(&destination);
        fs::metadata(directory)?;
        let leftover: Arc<Mutex<Option<PathBuf>>> = Arc::default();
        // Locked until the file has a name, so that no signal can come between.
        let mut name = leftover.lock();
        let to_remove = leftover.clone();
        on_signal(&[libc::SIGINT, libc::SIGTERM], move |signal| {
            if let Some(path) = to_remove.lock().take() {
                let _ = fs::remove_file(path);
            }
            std::process::exit(128 + signal);
        })?;
        let (file, temporary) = tempfile::Builder::new().prefix(".warmfs-").tempfile_in(directory)?.into_parts();
        *name = Some(temporary.to_path_buf());
        Ok(Self { file, path: path.to_owned(), rename: Some((temporary, destination)) })
    }

    pub fn finish(self) -> anyhow::Result<()> {
        let Some((temporary, destination)) = self.rename else { return Ok(()) };
        let context = || cannot_write(&self.path);
        // A network filesystem may report a full disk only now.
        self.file.sync_all().with_context(context)?;
        // Reading a long trace leaves time for another program to take the name.
        check_replaceable(&destination).with_context(context)?;
        temporary.persist(destination).map_err(|failed| failed.error).with_context(context)
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", cannot_write(&self.path)));
        self.file.write(bytes).map_err(named)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
