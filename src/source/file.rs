//! An open file of the source: its data, attributes and extended attributes.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::buffer::spare_capacity;
use rustix::fs::{self, AtFlags, CWD, FallocateFlags, Gid, Mode, OFlags, SeekFrom, StatxFlags, Uid, XattrFlags};
use rustix::io::retry_on_intr;

use super::append::WriteModes;
use super::root::{Root, is_disconnection};
use super::{ALL_ATTRS, Attrs, Errno, Result, User, open};
use crate::stats::{Op, Tier};
use crate::trace::Span;

/// The kernel's limit for a value, and for a list of names.
pub(super) const XATTR_MAX: usize = 64 << 10;
/// Whoever reads this much at once does their own reading ahead.
const LARGE_READ: usize = 1 << 20;

pub struct SourceFile {
    pub(super) descriptor: OwnedFd,
    /// Where it was when opened; for the trace only.
    pub(super) path: Arc<Path>,
    /// Who opened it. Writes act as them, since those of a shared mapping come from no caller.
    pub(super) user: User,
    pub(super) root: Arc<Root>,
    write_modes: WriteModes,
    is_disconnected: AtomicBool,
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
    pub(super) fn new(descriptor: OwnedFd, flags: OFlags, path: Arc<Path>, user: User, root: Arc<Root>) -> Self {
        let write_modes = WriteModes::new(descriptor.as_fd(), flags, &user);
        Self { descriptor, path, user, root, write_modes, is_disconnected: AtomicBool::new(false) }
    }

    /// The descriptor that carries its locks, for `Source::adopt`.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }

    /// Whether a call has found its mount dead or its handle stale. Opening it again by path may work.
    pub fn is_disconnected(&self) -> bool {
        self.is_disconnected.load(Relaxed)
    }

    pub(super) fn magic_link(&self) -> String {
        open::magic_link(self.descriptor())
    }

    fn timed_with_span<T>(&self, op: Op, call: impl FnOnce(&mut Span) -> Result<T>) -> Result<T> {
        self.root.timed(op, &self.path, None, call).inspect_err(|errno| {
            // libfuse answers ESTALE to all but the reads and writes of a removed file, which is still of use.
            let is_dead = is_disconnection(*errno) && (*errno != Errno::STALE || op == Op::SourceRead);
            self.is_disconnected.fetch_or(is_dead, Relaxed);
        })
    }

    pub(super) fn timed<T>(&self, op: Op, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.timed_with_span(op, |_| call())
    }

    pub(super) fn call<T>(&self, op: Op, user: &User, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.timed(op, || {
            let _acting = user.act()?;
            call()
        })
    }

    fn open_again(&self, flags: OFlags) -> Result<OwnedFd> {
        open::guarded(flags, |flags| open::again(self.descriptor(), flags))
    }

    /// Opens the same file again, with a lock state of its own. Works after an unlink too.
    pub fn reopen(&self, user: &User, flags: OFlags) -> Result<Self> {
        if flags.contains(OFlags::PATH) {
            // Opening a symbolic link again would follow it.
            return self.for_user(user);
        }
        let descriptor = self.call(Op::SourceOpen, user, || self.open_again(flags))?;
        Ok(Self::new(descriptor, flags, self.path.clone(), user.clone(), self.root.clone()))
    }

    /// The same open file, for calls that act as another user.
    pub fn for_user(&self, user: &User) -> Result<Self> {
        let descriptor = rustix::io::fcntl_dupfd_cloexec(&self.descriptor, 0)?;
        Ok(Self::new(descriptor, OFlags::PATH, self.path.clone(), user.clone(), self.root.clone()))
    }

    pub fn stat(&self) -> Result<Attrs> {
        self.stat_with(AtFlags::empty(), ALL_ATTRS)
    }

    /// A stat for the version alone. It leaves out atime, which a read has just made the source's
    /// client forget, so that the client can answer from its own cache.
    pub fn stat_version(&self) -> Result<Attrs> {
        self.stat_with(AtFlags::empty(), ALL_ATTRS - StatxFlags::ATIME)
    }

    /// A stat that the source's client may not answer from its cache.
    pub fn stat_uncached(&self) -> Result<Attrs> {
        self.stat_with(AtFlags::STATX_FORCE_SYNC, ALL_ATTRS)
    }

    fn stat_with(&self, sync: AtFlags, wanted: StatxFlags) -> Result<Attrs> {
        self.timed(Op::SourceStat, || self.root.stat(self.descriptor(), OsStr::new(""), sync, wanted))
    }

    /// Reads `length` bytes, or fewer at the end of the file. Finding the end costs one more system call.
    pub fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        self.timed_with_span(Op::SourceRead, |span| {
            if length >= LARGE_READ {
                // Its client would read on into the next block, which another machine may be fetching. Only advice.
                // Not WILLNEED, with which a client that bypasses the page cache would fetch the block twice.
                let _ = fs::fadvise(&self.descriptor, 0, None, fs::Advice::Random);
            }
            let mut data = Vec::with_capacity(length);
            while data.len() < length {
                let position = offset + data.len() as u64;
                if retry_on_intr(|| rustix::io::pread(&self.descriptor, spare_capacity(&mut data), position))? == 0 {
                    break;
                }
            }
            data.truncate(length);
            span.describe(|args| (args.offset, args.size) = (Some(offset), Some(data.len() as u64)));
            Tier::Source.count_hit(data.len());
            Ok(data)
        })
    }

    /// With `append`, writes at the source's own end of the file, wherever the kernel thinks it is.
    pub fn write(&self, offset: u64, data: &[u8], append: bool) -> Result<usize> {
        self.write_with(append, |file| retry_on_intr(|| rustix::io::pwrite(file, data, offset)))
            .inspect(|written| Tier::Source.count_written(*written))
    }

    pub fn copy_from(&self, from: &Self, mut from_offset: u64, mut offset: u64, length: usize) -> Result<usize> {
        self.write_with(false, |file| {
            fs::copy_file_range(&from.descriptor, Some(&mut from_offset), file, Some(&mut offset), length)
        })
    }

    fn write_with(&self, append: bool, write: impl FnOnce(BorrowedFd) -> Result<usize>) -> Result<usize> {
        self.timed(Op::SourceWrite, || self.write_modes.write(self.descriptor(), &self.user, append, write))
    }

    /// Calls `call` with each descriptor that may have been written through, and returns the first error.
    fn for_each_descriptor(&self, call: impl Fn(BorrowedFd) -> Result<()>) -> Result<()> {
        call(self.descriptor()).and(self.write_modes.second().map_or(Ok(()), call))
    }

    pub fn allocate(&self, mode: u32, offset: u64, length: u64) -> Result<()> {
        let mode = FallocateFlags::from_bits_retain(mode);
        self.call(Op::SourceWrite, &self.user, || fs::fallocate(&self.descriptor, mode, offset, length))
    }

    pub fn sync(&self, data_only: bool) -> Result<()> {
        let sync = |file: BorrowedFd| if data_only { fs::fdatasync(file) } else { fs::fsync(file) };
        self.timed(Op::SourceSync, || self.for_each_descriptor(sync))
    }

    /// Closes a duplicate, which is when network filesystems report the errors of earlier writes.
    pub fn flush(&self) -> Result<()> {
        let flush = |file: BorrowedFd| {
            let duplicate = rustix::io::fcntl_dupfd_cloexec(file, 0)?;
            nix::unistd::close(duplicate).map_err(|errno| Errno::from_raw_os_error(errno as i32))
        };
        self.call(Op::SourceSync, &self.user, || self.for_each_descriptor(flush))
    }

    pub fn seek(&self, to: SeekFrom) -> Result<u64> {
        self.timed(Op::SourceStat, || fs::seek(&self.descriptor, to))
    }

    pub fn read_link(&self) -> Result<OsString> {
        let target = self.timed(Op::SourceReadlink, || fs::readlinkat(&self.descriptor, "", Vec::new()))?;
        Ok(OsString::from_vec(target.into_bytes()))
    }

    /// `is_writable` says that this descriptor may truncate, whatever the file's mode is by now.
    pub fn change(&self, user: &User, changes: &AttrChanges, is_writable: bool) -> Result<()> {
        let link = self.magic_link();
        self.call(Op::SourceChange, user, || {
            if changes.uid.is_some() || changes.gid.is_some() {
                let uid = changes.uid.map(Uid::from_raw);
                let gid = changes.gid.map(Gid::from_raw);
                fs::chownat(&self.descriptor, "", uid, gid, AtFlags::EMPTY_PATH)?;
            }
            if let Some(mode) = changes.mode {
                fs::chmod(&link, Mode::from_raw_mode(mode))?;
            }
            match changes.size {
                Some(size) if is_writable => fs::ftruncate(&self.descriptor, size)?,
                Some(size) => fs::ftruncate(self.open_again(OFlags::WRONLY)?, size)?,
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
