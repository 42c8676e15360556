//! `warmfs prefetch --follow`: passes a list to the daemon as hints, as fast as its reader makes room.

use std::io;
use std::path::{Component, Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};

use super::{list, without_stray_spaces};
use crate::control::Endpoint;
use crate::fuse::mounts::Mount;
use crate::lookahead::HintList;
use crate::text::printable;

/// Lines that are read before the daemon has room for them.
const LINES_AHEAD: usize = 1024;
const PAUSE: Duration = Duration::from_millis(50);
/// How long lines are waited for, before those that have come are sent.
const GATHERING: Duration = Duration::from_millis(5);

/// Returns when the last file of the list has been fetched, or passed over by its reader, or the run has ended.
pub fn run(directory: &Path, list: &Path) -> anyhow::Result<ExitCode> {
    let (endpoint, top) = Endpoint::first_holding(directory)?;
    let mut hints = HintList::open(&endpoint)?;
    let mut lines = Lines {
        incoming: read_in_background(list)?,
        directory,
        top,
        mount: &endpoint.mount,
        has_ended: false,
        error: None,
        strays: 0,
    };
    let is_interrupted = Arc::new(AtomicBool::new(false));
    let flag = is_interrupted.clone();
    crate::signals::on_signal(&[libc::SIGINT], move |_| flag.store(true, Ordering::Relaxed))?;
    while !is_interrupted.load(Ordering::Relaxed) {
        lines.pass_to(&mut hints);
        let Some(unfetched) = hints.offer()? else { return Ok(ExitCode::SUCCESS) };
        if lines.has_ended && hints.unsent() == 0 && unfetched == 0 {
            if let Some(error) = lines.error {
                return Err(error).with_context(|| format!("cannot read the list {}", list.display()));
            }
            ensure!(lines.strays == 0, "lines of the list that name no file in the mount: {}", lines.strays);
            return Ok(ExitCode::SUCCESS);
        }
        // A daemon takes any number of hints for files that it has already, so it would not slow an endless list.
        thread::sleep(PAUSE);
    }
    hints.withdraw();
    Ok(ExitCode::from(crate::cli::INTERRUPTED))
}

struct Lines<'a> {
    incoming: Receiver<anyhow::Result<PathBuf>>,
    directory: &'a Path,
    /// `directory`, relative to the source.
    top: PathBuf,
    mount: &'a Mount,
    has_ended: bool,
    error: Option<anyhow::Error>,
    /// How many have led out of the mount.
    strays: u64,
}

impl Lines<'_> {
    /// Waits only briefly: a pipe may be silent for long, and the daemon forgets a list that it does not hear of.
    fn pass_to(&mut self, hints: &mut HintList) {
        let deadline = Instant::now() + GATHERING;
        for _ in hints.unsent()..LINES_AHEAD {
            match self.incoming.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(Ok(line)) => self.pass_line(&line, hints),
                Ok(Err(error)) => self.error = Some(error),
                Err(reason) => {
                    self.has_ended = reason == RecvTimeoutError::Disconnected;
                    return;
                }
            }
        }
    }

    fn pass_line(&mut self, line: &Path, hints: &mut HintList) {
        let line = without_stray_spaces(line, self.directory);
        if let Some(path) = relative_to_source(line, &self.top, self.mount) {
            return hints.push(&path);
        }
        if self.strays == 0 {
            log::warn!("{:.200} is not a file in the mount", printable(&line.to_string_lossy()));
        }
        self.strays += 1;
    }
}

/// Opening a named pipe may block too, so that is left to the thread.
fn read_in_background(path: &Path) -> io::Result<Receiver<anyhow::Result<PathBuf>>> {
    let (sender, receiver) = mpsc::sync_channel(LINES_AHEAD);
    let path = path.to_owned();
    thread::Builder::new().name("list".into()).spawn(move || match list::open(&path) {
        Ok(mut lines) => lines.try_for_each(|line| sender.send(line)),
        Err(error) => sender.send(Err(error.into())),
    })?;
    Ok(receiver)
}

/// By its text alone: following links here would cost a call to the source for each line.
fn relative_to_source(line: &Path, top: &Path, mount: &Mount) -> Option<PathBuf> {
    let joined = if line.is_absolute() { mount.relative(line)? } else { top.join(line) };
    let mut path = PathBuf::new();
    for component in joined.components() {
        match component {
            Component::Normal(name) => path.push(name),
            Component::ParentDir if !path.pop() => return None,
            _ => {}
        }
    }
    (1..libc::PATH_MAX as usize).contains(&path.as_os_str().len()).then_some(path)
}
