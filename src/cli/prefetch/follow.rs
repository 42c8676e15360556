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

use super::lines::LineResolver;
use super::page_cache::PageCacheProbe;
use super::{list, warn_of_empty};
use crate::control::Endpoint;
use crate::fuse::mounts::Mount;
use crate::lookahead::HintList;
use crate::text::printable;

/// Lines that are read before the daemon has room for them.
const LINES_AHEAD: usize = 1024;
const PAUSE: Duration = Duration::from_millis(50);
/// How long lines are waited for, before those that have come are sent.
const GATHERING: Duration = Duration::from_millis(5);

/// Returns when the last file of the list has been fetched, passed over or found in the page cache, or the run has ended.
pub fn run(directory: &Path, list: &Path) -> anyhow::Result<ExitCode> {
    let (endpoint, top) = Endpoint::first_holding(directory)?;
    let metadata = directory.metadata().with_context(|| format!("cannot use the path '{}'", directory.display()))?;
    ensure!(metadata.is_dir(), "{} is not a directory; give the one that the lines start from", directory.display());
    let mut hints = HintList::open(&endpoint)?;
    // A live mount hears of every open.
    let mut probe = endpoint.describe()?.immutable.then(PageCacheProbe::new);
    let mount = &endpoint.mount;
    let mut lines = Lines {
        incoming: read_in_background(list)?,
        resolver: LineResolver::new(directory, [&mount.mountpoint, &mount.source]),
        top,
        mount,
        has_ended: false,
        error: None,
        strays: 0,
        first: None,
        has_named_a_file: false,
    };
    let is_interrupted = Arc::new(AtomicBool::new(false));
    let flag = is_interrupted.clone();
    crate::signals::on_signal(&[libc::SIGINT], move |_| flag.store(true, Ordering::Relaxed))?;
    while !is_interrupted.load(Ordering::Relaxed) {
        for path in lines.take(LINES_AHEAD.saturating_sub(hints.unsent())) {
            hints.push(&path);
            if let Some(probe) = &mut probe {
                probe.note_hint(path);
            }
        }
        let Some(backlog) = hints.offer()? else { return Ok(ExitCode::SUCCESS) };
        if lines.has_ended && hints.unsent() == 0 && backlog.not_fetched == 0 {
            return lines.finish(list).map(|()| ExitCode::SUCCESS);
        }
        if let Some(probe) = &mut probe {
            probe.pass_cached_files(&mut hints, backlog);
        }
        // A daemon takes any number of hints for files that it has already, so it would not slow an endless list.
        thread::sleep(PAUSE);
    }
    hints.withdraw();
    Ok(ExitCode::from(crate::cli::INTERRUPTED))
}

struct Lines<'a> {
    incoming: Receiver<anyhow::Result<PathBuf>>,
    resolver: LineResolver,
    /// What the lines start from, relative to the source.
    top: PathBuf,
    mount: &'a Mount,
    has_ended: bool,
    error: Option<anyhow::Error>,
    /// How many have led out of the mount.
    strays: u64,
    /// The first path that was hinted, as the user would find it.
    first: Option<PathBuf>,
    has_named_a_file: bool,
}

impl Lines<'_> {
    /// Waits only briefly: a pipe may be silent for long, and the daemon forgets a list that it does not hear of.
    fn take(&mut self, most: usize) -> Vec<PathBuf> {
        let deadline = Instant::now() + GATHERING;
        let mut paths = Vec::new();
        for _ in 0..most {
            match self.incoming.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(Ok(line)) => paths.extend(self.path_of(&line)),
                Ok(Err(error)) => self.error = Some(error),
                Err(reason) => {
                    self.has_ended = reason == RecvTimeoutError::Disconnected;
                    break;
                }
            }
        }
        paths
    }

    fn path_of(&mut self, line: &Path) -> Option<PathBuf> {
        let line = self.resolver.resolve(line);
        let Some(path) = relative_to_source(&line, &self.top, self.mount) else {
            if self.strays == 0 {
                log::warn!("{:.200} is not a file in the mount", printable(&line.to_string_lossy()));
            }
            self.strays += 1;
            return None;
        };
        // The daemon passes over missing files in silence, so we look until one is there.
        if !self.has_named_a_file {
            let in_mount = self.mount.mountpoint.join(path.strip_prefix(&self.mount.root).unwrap_or(&path));
            self.has_named_a_file = in_mount.is_file();
            self.first.get_or_insert(in_mount);
        }
        Some(path)
    }

    /// Fails if something was wrong with the list.
    fn finish(self, list: &Path) -> anyhow::Result<()> {
        if let Some(error) = self.error {
            return Err(error).with_context(|| format!("cannot read the list {}", list.display()));
        }
        ensure!(self.strays == 0, "lines of the list that name no file in the mount: {}", self.strays);
        match self.first {
            Some(first) => ensure!(
                self.has_named_a_file,
                "no line of the list names a file; the first means '{:.200}'",
                printable(&first.to_string_lossy())
            ),
            None => warn_of_empty(list),
        }
        Ok(())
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
    let in_source = || Some(line.strip_prefix(&mount.source).ok()?.to_owned());
    let joined = if line.is_absolute() { mount.relative(line).or_else(in_source)? } else { top.join(line) };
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
