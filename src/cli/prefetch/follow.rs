//! `warmfs prefetch --follow`: passes a list to the daemon as hints, as fast as its reader makes room.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::Context;

use super::{list, without_stray_spaces};
use crate::control::Connection;
use crate::fuse::mounts::Mount;
use crate::text::printable;

const FRAME: usize = 8192;
const COMMAND: rustix::ioctl::Opcode = rustix::ioctl::opcode::read_write::<[u8; FRAME]>(b'W', 0xf6);
const HEADER: usize = 16;
const ADD: u32 = 0;
const DROP: u32 = 1;
/// Lines that are read before the daemon has room for them.
const LOOKAHEAD_LINES: usize = 1024;
const PAUSE: Duration = Duration::from_millis(20);

/// Returns when the last file of the list has been fetched, or passed over by its reader.
pub fn run(directory: &Path, list: &Path) -> anyhow::Result<ExitCode> {
    let (mount, top) = Connection::locate(directory)?;
    let mut hints = HintList::open(&mount)?;
    let lines = read_in_background(list)?;
    let stop = Arc::new(AtomicBool::new(false));
    let stopper = stop.clone();
    crate::signals::on_signal(&[libc::SIGINT], move |_| stopper.store(true, Ordering::Relaxed))?;
    let mut has_list_ended = false;
    let mut bad_line = None;
    let mut strays = 0u64;
    while !stop.load(Ordering::Relaxed) {
        // A pipe may be silent for long, and the daemon forgets a list that it does not hear of.
        let mut patience = if hints.unsent.is_empty() { PAUSE } else { Duration::ZERO };
        let mut lines_taken = hints.unsent.len();
        while !has_list_ended && lines_taken < LOOKAHEAD_LINES {
            match lines.recv_timeout(std::mem::take(&mut patience)) {
                Ok(Ok(line)) => match relative_to_source(without_stray_spaces(&line, directory), &top, &mount) {
                    Some(path) => hints.push(&path),
                    None => {
                        if strays == 0 {
                            log::warn!("{} is not a file in the mount", printable(&line.to_string_lossy()));
                        }
                        strays += 1;
                    }
                },
                Ok(Err(error)) => bad_line = Some(error),
                Err(RecvTimeoutError::Disconnected) => has_list_ended = true,
                Err(RecvTimeoutError::Timeout) => break,
            }
            lines_taken += 1;
        }
        let unfetched = hints.offer().with_context(|| format!("{} takes no hints", mount.mountpoint.display()))?;
        if has_list_ended && hints.unsent.is_empty() && unfetched == 0 {
            if let Some(error) = bad_line {
                return Err(error.context(format!("cannot read the list {}", list.display())));
            }
            anyhow::ensure!(strays == 0, "lines of the list that name no file in the mount: {strays}");
            return Ok(ExitCode::SUCCESS);
        }
        if has_list_ended || !hints.unsent.is_empty() {
            thread::sleep(PAUSE);
        }
    }
    // It would go by itself in a minute.
    let _ = hints.call(DROP, 0);
    Ok(ExitCode::from(crate::cli::INTERRUPTED))
}

/// Opening a named pipe may block too, so that is left to the thread.
fn read_in_background(path: &Path) -> io::Result<Receiver<anyhow::Result<PathBuf>>> {
    let (sender, receiver) = mpsc::sync_channel(LOOKAHEAD_LINES);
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

struct HintList {
    mount_point: File,
    id: u64,
    /// Encoded records.
    unsent: VecDeque<Vec<u8>>,
}

impl HintList {
    fn open(mount: &Mount) -> anyhow::Result<Self> {
        let mount_point =
            File::open(&mount.mountpoint).with_context(|| format!("cannot open {}", mount.mountpoint.display()))?;
        Ok(Self { mount_point, id: rand::random(), unsent: VecDeque::new() })
    }

    fn push(&mut self, path: &Path) {
        let path = path.as_os_str().as_bytes();
        // An offset and a length of 0 are the whole file.
        self.unsent.push_back([&[0; 16], &(path.len() as u16).to_le_bytes()[..], path].concat());
    }

    /// Sends until the daemon's list is full, and tells how many of its hints are not fetched yet.
    fn offer(&mut self) -> io::Result<u32> {
        loop {
            let mut size = HEADER;
            let fitting = self.unsent.iter().take_while(|record| {
                size += record.len();
                size <= FRAME
            });
            let count = fitting.count();
            let (taken, unfetched) = match self.call(ADD, count) {
                // The daemon's worker was replaced while it held the request.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EINTR | libc::ESTALE)) => continue,
                reply => reply?,
            };
            self.unsent.drain(..count.min(taken as usize));
            if (taken as usize) < count || self.unsent.is_empty() {
                return Ok(unfetched);
            }
        }
    }

    /// Sends the first `count` records. Gives the number taken, and the number that are not fetched yet.
    fn call(&self, operation: u32, count: usize) -> io::Result<(u32, u32)> {
        let mut frame = Vec::with_capacity(FRAME);
        frame.extend(self.id.to_le_bytes());
        frame.extend(operation.to_le_bytes());
        frame.extend((count as u32).to_le_bytes());
        frame.extend(self.unsent.iter().take(count).flatten());
        frame.resize(FRAME, 0);
        // SAFETY: the command's number gives the size of the frame.
        if unsafe { libc::ioctl(self.mount_point.as_raw_fd(), COMMAND as _, frame.as_mut_ptr()) } == -1 {
            return Err(io::Error::last_os_error());
        }
        let (words, _) = frame.as_chunks();
        Ok((u32::from_le_bytes(words[0]), u32::from_le_bytes(words[1])))
    }
}
