//! An open file of the source: its data, attributes and extended attributes.

use std::ffi::{OsStr, OsString};
use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;

use rustix::buffer::spare_capacity;
use rustix::fs::{self, AtFlags, CWD, FallocateFlags, Gid, Mode, OFlags, SeekFrom, StatxFlags, Uid, XattrFlags};
use rustix::io::{ReadWriteFlags, retry_on_intr};

use super::{Attrs, Errno, Result, User, failed, stat_at, statx, timed};
use crate::stats::{Op, Tier};
use crate::trace::Span;

/// The kernel's limit for a value, and for a list of names.
const XATTR_MAX: usize = 64 << 10;

pub struct SourceFile {
    pub(super) descriptor: OwnedFd,
    /// Where it was when opened; for the trace only.
    pub(super) path: Arc<Path>,
    /// Who opened it. Writes act as them, since those of a shared mapping come from no caller.
    pub(super) user: User,
    pub(super) root_device: u64,
}

#[derive(Default)]
pub struct AttrChanges {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub times: Option<fs::Timestamps>,
}

impl SourceFile {
    pub(super) fn new(descriptor: OwnedFd, path: Arc<Path>, user: User, root_device: u64) -> Self {
        Self { descriptor, path, user, root_device }
    }

    /// A path to the file itself, for the calls that refuse an `O_PATH` descriptor.
    pub(super) fn magic_link(&self) -> String {
        format!("/proc/self/fd/{}", self.descriptor.as_raw_fd())
    }

    pub(super) fn call<T>(&self, op: Op, user: &User, call: impl FnOnce() -> Result<T>) -> Result<T> {
        timed(op, &self.path, || {
            let _acting = user.act()?;
            call()
        })
    }

    /// Opens the same file again, with a lock state of its own. Works after an unlink too.
    pub fn reopen(&self, user: &User, flags: OFlags) -> Result<Self> {
        let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let descriptor = self.call(Op::SourceOpen, user, || fs::open(self.magic_link(), flags, Mode::empty()))?;
        Ok(Self::new(descriptor, self.path.clone(), user.clone(), self.root_device))
    }

    pub fn stat(&self) -> Result<Attrs> {
        timed(Op::SourceStat, &self.path, || {
            stat_at(&self.descriptor, Path::new(""), AtFlags::empty(), self.root_device)
        })
    }

    /// A stat for the version alone. It leaves out atime, which a read has just made the source's
    /// client forget, so that the client can answer from its own cache.
    pub fn stat_version(&self) -> Result<Attrs> {
        let wanted = (StatxFlags::BASIC_STATS | StatxFlags::BTIME) - StatxFlags::ATIME;
        timed(Op::SourceStat, &self.path, || {
            statx(&self.descriptor, Path::new(""), AtFlags::empty(), wanted, self.root_device)
        })
    }

    /// A stat that the source's client may not answer from its cache.
    pub fn stat_uncached(&self) -> Result<Attrs> {
        let stat = || stat_at(&self.descriptor, Path::new(""), AtFlags::STATX_FORCE_SYNC, self.root_device);
        timed(Op::SourceStat, &self.path, stat)
    }

    /// Reads `length` bytes, or fewer at the end of the file.
    pub fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let mut span = Span::on(Op::SourceRead, &self.path);
        let mut data = Vec::with_capacity(length);
        while data.len() < length {
            let position = offset + data.len() as u64;
            let read = retry_on_intr(|| rustix::io::pread(&self.descriptor, spare_capacity(&mut data), position));
            if read.inspect_err(|errno| failed(&mut span, *errno))? == 0 {
                break;
            }
        }
        data.truncate(length);
        span.describe(|args| (args.offset, args.size) = (Some(offset), Some(data.len() as u64)));
        Tier::Source.count_hit(data.len());
        Ok(data)
    }

    /// With `append`, writes at the source's own end of the file, wherever the kernel thinks it is.
    pub fn write(&self, offset: u64, data: &[u8], append: bool) -> Result<usize> {
        let flags = if append { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        let write = || rustix::io::pwritev2(&self.descriptor, &[IoSlice::new(data)], offset, flags);
        self.call(Op::SourceWrite, &self.user, || retry_on_intr(write))
            .inspect(|written| Tier::Source.count_written(*written))
    }

    pub fn copy_from(&self, from: &Self, mut from_offset: u64, mut offset: u64, length: usize) -> Result<usize> {
        self.call(Op::SourceWrite, &self.user, || {
            fs::copy_file_range(&from.descriptor, Some(&mut from_offset), &self.descriptor, Some(&mut offset), length)
        })
    }

    pub fn allocate(&self, mode: u32, offset: u64, length: u64) -> Result<()> {
        let mode = FallocateFlags::from_bits_retain(mode);
        self.call(Op::SourceWrite, &self.user, || fs::fallocate(&self.descriptor, mode, offset, length))
    }

    pub fn sync(&self, data_only: bool) -> Result<()> {
        let sync = if data_only { fs::fdatasync } else { fs::fsync };
        timed(Op::SourceSync, &self.path, || sync(&self.descriptor))
    }

    /// Closes a duplicate, which is when network filesystems report the errors of earlier writes.
    pub fn flush(&self) -> Result<()> {
        self.call(Op::SourceSync, &self.user, || {
            let duplicate = rustix::io::fcntl_dupfd_cloexec(&self.descriptor, 0)?;
            nix::unistd::close(duplicate).map_err(|errno| Errno::from_raw_os_error(errno as i32))
        })
    }

    pub fn seek(&self, to: SeekFrom) -> Result<u64> {
        timed(Op::SourceStat, &self.path, || fs::seek(&self.descriptor, to))
    }

    pub fn read_link(&self) -> Result<OsString> {
        let target = timed(Op::SourceReadlink, &self.path, || fs::readlinkat(&self.descriptor, "", Vec::new()))?;
        Ok(OsString::from_vec(target.into_bytes()))
    }

    /// `is_writable` says that this descriptor may truncate, whatever the file's mode is by now.
    pub fn change(&self, user: &User, changes: &AttrChanges, is_writable: bool) -> Result<()> {
        let link = self.magic_link();
        self.call(Op::SourceChange, user, || {
            if changes.uid.is_some() || changes.gid.is_some() {
                let (uid, gid) = (changes.uid.map(Uid::from_raw), changes.gid.map(Gid::from_raw));
                fs::chownat(&self.descriptor, "", uid, gid, AtFlags::EMPTY_PATH)?;
            }
            if let Some(mode) = changes.mode {
                fs::chmod(&link, Mode::from_raw_mode(mode))?;
            }
            match changes.size {
                Some(size) if is_writable => fs::ftruncate(&self.descriptor, size)?,
                Some(size) => fs::ftruncate(fs::open(&link, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?, size)?,
                None => {}
            }
            changes.times.as_ref().map_or(Ok(()), |times| fs::utimensat(CWD, &link, times, AtFlags::empty()))
        })
    }

    /// A chown that names nobody, which still sets ctime and clears the set-id bits.
    pub fn chown_to_same(&self, user: &User) -> Result<()> {
        self.call(Op::SourceChange, user, || fs::chownat(&self.descriptor, "", None, None, AtFlags::EMPTY_PATH))
    }

    pub fn xattr(&self, user: &User, name: &OsStr) -> Result<Vec<u8>> {
        let mut value = Vec::with_capacity(XATTR_MAX);
        self.call(Op::SourceXattr, user, || fs::getxattr(self.magic_link(), name, spare_capacity(&mut value)))?;
        Ok(value)
    }

    /// The names, each ended by a NUL.
    pub fn xattr_names(&self, user: &User) -> Result<Vec<u8>> {
        let mut names = Vec::with_capacity(XATTR_MAX);
        self.call(Op::SourceXattr, user, || fs::listxattr(self.magic_link(), spare_capacity(&mut names)))?;
        Ok(names)
    }

    pub fn set_xattr(&self, user: &User, name: &OsStr, value: &[u8], flags: u32) -> Result<()> {
        let flags = XattrFlags::from_bits_retain(flags);
        self.call(Op::SourceChange, user, || fs::setxattr(self.magic_link(), name, value, flags))
    }

    pub fn remove_xattr(&self, user: &User, name: &OsStr) -> Result<()> {
        self.call(Op::SourceChange, user, || fs::removexattr(self.magic_link(), name))
    }
}
