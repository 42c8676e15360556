//! A command's end of a list of hints. docs/formats.md has the layout of the ioctl.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::{Mode, OFlags, ResolveFlags};

use crate::control::Endpoint;
use crate::control::hints::{ADD, COMMAND, DROP_LIST, FRAME};
use crate::fuse::mounts::{Mount, device_name};

/// The list's id, the operation and the count.
const HEADER: usize = 16;

/// The hints in the daemon's list.
#[derive(Clone, Copy)]
pub struct Backlog {
    pub not_fetched: usize,
    pub not_read: usize,
}

impl Backlog {
    pub fn total(self) -> usize {
        self.not_fetched + self.not_read
    }
}

pub struct HintList {
    mount: Mount,
    mount_point: File,
    /// For a run that we are not in: the root directory, in /proc, of a process that is.
    insiders_root: Option<PathBuf>,
    id: u64,
    /// Encoded records.
    unsent: VecDeque<Vec<u8>>,
}

impl HintList {
    pub fn open(endpoint: &Endpoint) -> anyhow::Result<Self> {
        let mount = endpoint.mount.clone();
        let (insiders_root, mount_point) = if endpoint.run_socket.is_some() {
            let (root, mount_point) = open_in_run(&mount)?;
            (Some(root), mount_point)
        } else {
            let opened = File::open(&mount.mountpoint);
            (None, opened.with_context(|| format!("cannot open {}", mount.mountpoint.display()))?)
        };
        Ok(Self { mount, mount_point, insiders_root, id: rand::random(), unsent: VecDeque::new() })
    }

    pub fn unsent(&self) -> usize {
        self.unsent.len()
    }

    /// `path` is relative to the source, and shorter than `PATH_MAX`.
    pub fn push(&mut self, path: &Path) {
        let path = path.as_os_str().as_bytes();
        // An offset and a length of 0 are the whole file.
        self.unsent.push_back([&[0; 16], &(path.len() as u16).to_le_bytes()[..], path].concat());
    }

    /// Sends until the daemon's list is full. `None` if the run that it was for has ended.
    pub fn offer(&mut self) -> anyhow::Result<Option<Backlog>> {
        // Our descriptor would keep the mount, and so its daemon, after the run's last process.
        if self.insiders_root.as_ref().is_some_and(|root| root.read_link().is_err()) {
            let Ok((root, _)) = open_in_run(&self.mount) else { return Ok(None) };
            self.insiders_root = Some(root);
        }
        loop {
            let count = self.records_in_next_frame();
            let (taken, backlog) = match self.call(ADD, count) {
                // The daemon's worker was replaced while it held the request.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EINTR | libc::ESTALE)) => continue,
                reply => reply.with_context(|| format!("{} takes no hints", self.mount.mountpoint.display()))?,
            };
            self.unsent.drain(..count.min(taken));
            if taken < count || self.unsent.is_empty() {
                return Ok(Some(backlog));
            }
        }
    }

    pub fn poll(&self) -> io::Result<Backlog> {
        Ok(self.call(ADD, 0)?.1)
    }

    /// Through the mount, as the job would. Headers and footers are often read alone. `path` is relative to the source.
    pub fn read_middle_byte(&self, path: &Path) -> io::Result<usize> {
        let path = path.strip_prefix(&self.mount.root).map_err(io::Error::other)?;
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let within_mount = ResolveFlags::BENEATH | ResolveFlags::NO_XDEV;
        let file = File::from(rustix::fs::openat2(&self.mount_point, path, flags, Mode::empty(), within_mount)?);
        file.read_at(&mut [0], file.metadata()?.len() / 2)
    }

    /// Drops the hints that have been sent. Later ones begin a new list.
    pub fn withdraw(&self) {
        // If this fails, the list goes by itself in a minute.
        let _ = self.call(DROP_LIST, 0);
    }

    fn records_in_next_frame(&self) -> usize {
        let mut size = HEADER;
        let fitting = self.unsent.iter().take_while(|record| {
            size += record.len();
            size <= FRAME
        });
        fitting.count()
    }

    /// Sends the first `count` records. Gives the number taken.
    fn call(&self, operation: u32, count: usize) -> io::Result<(usize, Backlog)> {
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
        let [taken, not_fetched, not_read] = [0, 1, 2].map(|index| u32::from_le_bytes(words[index]) as usize);
        Ok((taken, Backlog { not_fetched, not_read }))
    }
}

/// The ioctl needs the mount itself, which only the run's own processes see.
fn open_in_run(mount: &Mount) -> anyhow::Result<(PathBuf, File)> {
    let device_field = format!(" {} ", mount.device);
    let through = |process: PathBuf| {
        // Asked first, since for any other process the open would go to the slow source.
        let table = fs::read(process.join("mountinfo")).ok()?;
        if !String::from_utf8_lossy(&table).contains(&device_field) {
            return None;
        }
        let root = process.join("root");
        let directory = File::open(root.join(mount.mountpoint.strip_prefix("/").ok()?)).ok()?;
        (device_name(directory.metadata().ok()?.dev()) == mount.device).then_some((root, directory))
    };
    let found = fs::read_dir("/proc")?.flatten().find_map(|entry| through(entry.path()));
    found.with_context(|| format!("no process of the run on {} is in reach", mount.mountpoint.display()))
}
