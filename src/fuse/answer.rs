//! How each result of [`Fs`](crate::fs::Fs) becomes the kernel's kind of reply.

use std::io::IoSlice;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{
    FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr,
};
use rustix::fs::StatVfs;

use super::dispatch::Shared;
use crate::fetch::Served;
use crate::fs::{DirEntry, Entry, HandleId, NodeId, Opened, Stat};
use crate::source::{Attrs, Errno, Kind, RangeLock, Timestamp};
use crate::trace::Args;

/// Node ids are never reused, so one generation does.
const GENERATION: Generation = Generation(0);

pub trait Reply: Send + 'static {
    fn fail(self, errno: Errno);
}

macro_rules! replies {
    ($($reply:ty),*) => {$(
        impl Reply for $reply {
            fn fail(self, errno: Errno) {
                // To the kernel, ENOSYS would mean that we lack the operation for good.
                let errno = if errno == Errno::NOSYS { Errno::NOTSUP } else { errno };
                self.error(fuser::Errno::from_i32(errno.raw_os_error()));
            }
        }
    )*};
}

replies!(ReplyAttr, ReplyCreate, ReplyData, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry);
replies!(ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr);

/// A result that can be sent as a reply of kind `R`.
pub trait Answer<R>: Sized + Send + 'static {
    fn send(self, reply: R, shared: &Shared);

    fn describe(&self, _args: &mut Args) {}

    /// Undoes what the kernel will never hear of, since its caller has died.
    fn abandon(self, _shared: &Shared) {}
}

fn time(time: Timestamp) -> SystemTime {
    let seconds = Duration::from_secs(time.seconds.unsigned_abs());
    let whole = if time.seconds < 0 { UNIX_EPOCH.checked_sub(seconds) } else { UNIX_EPOCH.checked_add(seconds) };
    whole.and_then(|whole| whole.checked_add(Duration::from_nanos(time.nanoseconds.into()))).unwrap_or(UNIX_EPOCH)
}

fn file_attr(node: NodeId, attrs: &Attrs, shared: &Shared) -> FileAttr {
    FileAttr {
        ino: INodeNo(node.0),
        size: attrs.size,
        blocks: attrs.blocks,
        atime: time(attrs.atime),
        mtime: time(attrs.mtime),
        ctime: time(attrs.ctime),
        crtime: UNIX_EPOCH,
        kind: match attrs.kind() {
            Kind::Directory => FileType::Directory,
            Kind::Symlink => FileType::Symlink,
            Kind::Fifo => FileType::NamedPipe,
            Kind::Socket => FileType::Socket,
            Kind::CharacterDevice => FileType::CharDevice,
            Kind::BlockDevice => FileType::BlockDevice,
            Kind::RegularFile | Kind::Unknown => FileType::RegularFile,
        },
        perm: (attrs.mode & 0o7777) as u16,
        nlink: attrs.links,
        uid: attrs.uid,
        gid: attrs.gid,
        rdev: attrs.rdev,
        // Programs size their buffers by it, and each write is a request.
        blksize: if shared.fs.config().read_only { 4096 } else { 128 << 10 },
        flags: 0,
    }
}

impl Answer<ReplyEmpty> for () {
    fn send(self, reply: ReplyEmpty, _: &Shared) {
        reply.ok();
    }
}

impl Answer<ReplyAttr> for Stat {
    fn send(self, reply: ReplyAttr, shared: &Shared) {
        reply.attr(&self.ttl, &file_attr(self.node, &self.attrs, shared));
    }
}

impl Entry {
    /// Node 0 tells the kernel to remember that the name is missing.
    fn stat_or_absence(&self) -> Stat {
        self.stat.unwrap_or(Stat { node: NodeId(0), attrs: Attrs::default(), ttl: Duration::ZERO })
    }

    fn give_back(&self, shared: &Shared) {
        self.stat.iter().for_each(|stat| shared.fs.forget(stat.node, 1));
    }
}

impl Answer<ReplyEntry> for Entry {
    fn send(self, reply: ReplyEntry, shared: &Shared) {
        let stat = self.stat_or_absence();
        reply.entry_with_ttls(&stat.ttl, &self.ttl, &file_attr(stat.node, &stat.attrs, shared), GENERATION);
    }

    fn describe(&self, args: &mut Args) {
        args.errno = self.stat.is_none().then_some(libc::ENOENT);
    }

    fn abandon(self, shared: &Shared) {
        self.give_back(shared);
    }
}

impl Answer<ReplyDirectoryPlus> for Vec<DirEntry> {
    fn send(self, mut reply: ReplyDirectoryPlus, shared: &Shared) {
        for DirEntry { name, kind, next_offset, dot, entry } in self {
            // The kernel lists an entry that names the root, but makes no inode of it.
            let bare = || Stat {
                node: dot.unwrap_or(NodeId::ROOT),
                attrs: Attrs { mode: kind.as_raw_mode(), ..Attrs::default() },
                ttl: Duration::ZERO,
            };
            let stat = entry.and_then(|entry| entry.stat).unwrap_or_else(bare);
            let (attr, ttl) =
                (file_attr(stat.node, &stat.attrs, shared), entry.map_or(Duration::ZERO, |entry| entry.ttl));
            // They were counted to fit.
            let _ = reply.add_with_ttls(attr.ino, next_offset, name, &stat.ttl, &ttl, &attr, GENERATION);
        }
        reply.ok();
    }

    fn abandon(self, shared: &Shared) {
        self.iter().filter_map(|listed| listed.entry).for_each(|entry| entry.give_back(shared));
    }
}

impl Opened {
    fn flags(&self) -> FopenFlags {
        let mut flags = FopenFlags::empty();
        flags.set(FopenFlags::FOPEN_KEEP_CACHE, self.keep_pages);
        flags.set(FopenFlags::FOPEN_NOFLUSH, !self.needs_flush);
        flags.set(FopenFlags::FOPEN_DIRECT_IO, self.is_write_only);
        flags
    }
}

impl Answer<ReplyOpen> for Opened {
    fn send(self, reply: ReplyOpen, shared: &Shared) {
        let (handle, flags) = (FileHandle(self.handle.0), self.flags());
        match shared.passthrough.as_ref().and_then(|passthrough| passthrough.open(self.node, self.backing, &reply)) {
            Some(backing) => reply.opened_passthrough(handle, FopenFlags::FOPEN_NOFLUSH, &backing),
            None => reply.opened(handle, flags),
        }
    }

    fn describe(&self, args: &mut Args) {
        args.size = Some(self.size);
    }

    fn abandon(self, shared: &Shared) {
        shared.fs.release(self.handle);
    }
}

/// An open directory.
impl Answer<ReplyOpen> for HandleId {
    fn send(self, reply: ReplyOpen, _: &Shared) {
        reply.opened(FileHandle(self.0), FopenFlags::empty());
    }

    fn abandon(self, shared: &Shared) {
        shared.fs.release_directory(self);
    }
}

impl Answer<ReplyCreate> for (Entry, Opened) {
    fn send(self, reply: ReplyCreate, shared: &Shared) {
        let ((entry, opened), stat) = (&self, self.0.stat_or_absence());
        let attr = file_attr(stat.node, &stat.attrs, shared);
        reply.created_with_ttls(&stat.ttl, &entry.ttl, &attr, GENERATION, FileHandle(opened.handle.0), opened.flags());
    }

    fn abandon(self, shared: &Shared) {
        shared.fs.release(self.1.handle);
        self.0.give_back(shared);
    }
}

/// The bytes, and the size of their file.
impl Answer<ReplyData> for (Served, u64) {
    fn send(self, reply: ReplyData, _: &Shared) {
        reply.data_vectored(&self.0.parts.iter().map(|part| IoSlice::new(part)).collect::<Vec<_>>());
    }

    fn describe(&self, args: &mut Args) {
        args.size = Some(self.0.parts.iter().map(|part| part.len() as u64).sum());
        (args.tier, args.file_size) = (Some(self.0.tier), Some(self.1));
    }
}

impl Answer<ReplyData> for Vec<u8> {
    fn send(self, reply: ReplyData, _: &Shared) {
        reply.data(&self);
    }
}

impl Answer<ReplyWrite> for usize {
    fn send(self, reply: ReplyWrite, _: &Shared) {
        reply.written(self as u32);
    }

    fn describe(&self, args: &mut Args) {
        args.size = Some(*self as u64);
    }
}

/// The bytes, and the size of the caller's buffer. With none, the caller asks only for the length.
impl Answer<ReplyXattr> for (Vec<u8>, u32) {
    fn send(self, reply: ReplyXattr, _: &Shared) {
        match self {
            (value, 0) => reply.size(value.len() as u32),
            (value, room) if value.len() <= room as usize => reply.data(&value),
            _ => reply.fail(Errno::RANGE),
        }
    }
}

impl Answer<ReplyLseek> for u64 {
    fn send(self, reply: ReplyLseek, _: &Shared) {
        reply.offset(self as i64);
    }
}

impl Answer<ReplyLock> for RangeLock {
    fn send(self, reply: ReplyLock, _: &Shared) {
        reply.locked(self.first, self.last, self.kind as i32, self.pid);
    }
}

impl Answer<ReplyStatfs> for StatVfs {
    fn send(self, reply: ReplyStatfs, _: &Shared) {
        let (block, name, fragment) = (self.f_bsize as u32, self.f_namemax as u32, self.f_frsize as u32);
        reply.statfs(self.f_blocks, self.f_bfree, self.f_bavail, self.f_files, self.f_ffree, block, name, fragment);
    }
}
