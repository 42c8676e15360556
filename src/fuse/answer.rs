//! How each result of [`Fs`](crate::fs::Fs) becomes the kernel's kind of reply.

use std::io::IoSlice;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{
    FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr,
};
use rustix::fs::StatVfs;

use super::context::Context;
use crate::fetch::Served;
use crate::fs::{DirEntry, Entry, HandleId, LockRequest, NodeId, Opened, Stat};
use crate::source::{Attrs, Errno, Kind, RangeLock, Timestamp};
use crate::trace::Args;

/// A node id is reused only once the kernel has forgotten it, so one generation does.
const GENERATION: Generation = Generation(0);

pub trait Reply: Send + 'static {
    fn fail(self, errno: Errno);
}

macro_rules! replies {
    ($($reply:ty),*) => {$(
        impl Reply for $reply {
            fn fail(self, errno: Errno) {
                self.error(fuser::Errno::from_i32(errno.raw_os_error()));
            }
        }
    )*};
}

replies!(ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry);
replies!(ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr);

/// A result that can be sent as a reply of kind `R`.
pub trait Answer<R>: Sized + Send + 'static {
    /// True for locks, which the kernel goes on sending after ENOSYS, and whose callers tell it from EOPNOTSUPP.
    const PASSES_ENOSYS: bool = false;

    fn send(self, reply: R, context: &Context);

    /// Whether `send` would wait for the source.
    fn waits_to_send(&self, _: &Context) -> bool {
        false
    }

    fn describe(&self, _args: &mut Args) {}

    /// Undoes what the kernel will never hear of, since its caller has died.
    fn abandon(self, _context: &Context) {}
}

fn time(time: Timestamp) -> SystemTime {
    let seconds = Duration::from_secs(time.seconds.unsigned_abs());
    let whole = if time.seconds < 0 { UNIX_EPOCH.checked_sub(seconds) } else { UNIX_EPOCH.checked_add(seconds) };
    whole.and_then(|whole| whole.checked_add(Duration::from_nanos(time.nanoseconds.into()))).unwrap_or(UNIX_EPOCH)
}

fn file_type(kind: Kind) -> FileType {
    match kind {
        Kind::Directory => FileType::Directory,
        Kind::Symlink => FileType::Symlink,
        Kind::Fifo => FileType::NamedPipe,
        Kind::Socket => FileType::Socket,
        Kind::CharacterDevice => FileType::CharDevice,
        Kind::BlockDevice => FileType::BlockDevice,
        Kind::RegularFile | Kind::Unknown => FileType::RegularFile,
    }
}

fn file_attr(stat: &Stat, context: &Context) -> FileAttr {
    let attrs = context.shown(stat);
    FileAttr {
        ino: INodeNo(stat.node.0),
        size: attrs.size,
        blocks: attrs.blocks,
        atime: time(attrs.atime),
        mtime: time(attrs.mtime),
        ctime: time(attrs.ctime),
        crtime: UNIX_EPOCH,
        kind: file_type(attrs.kind()),
        perm: (attrs.mode & 0o7777) as u16,
        nlink: attrs.links,
        uid: attrs.uid,
        gid: attrs.gid,
        rdev: attrs.rdev,
        // Programs size their buffers by it, and each write is a request.
        blksize: if context.fs.config().read_only { 4096 } else { 128 << 10 },
        flags: 0,
    }
}

impl Answer<ReplyEmpty> for () {
    fn send(self, reply: ReplyEmpty, _: &Context) {
        reply.ok();
    }
}

impl Answer<ReplyAttr> for Stat {
    fn send(self, reply: ReplyAttr, context: &Context) {
        reply.attr(&self.ttl, &file_attr(&self, context));
    }

    fn waits_to_send(&self, context: &Context) -> bool {
        context.waits_to_show(self)
    }
}

impl Entry {
    /// Node 0 tells the kernel to remember that the name is missing.
    fn stat_or_absence(&self) -> Stat {
        self.stat.unwrap_or(Stat { node: NodeId(0), attrs: Attrs::default(), ttl: Duration::ZERO })
    }

    fn give_back(&self, context: &Context) {
        if let Some(stat) = self.stat {
            context.fs.forget(stat.node, 1);
        }
    }
}

impl Answer<ReplyEntry> for Entry {
    fn send(self, reply: ReplyEntry, context: &Context) {
        let stat = self.stat_or_absence();
        reply.entry_with_ttls(&stat.ttl, &self.ttl, &file_attr(&stat, context), GENERATION);
    }

    fn waits_to_send(&self, context: &Context) -> bool {
        self.stat.is_some_and(|stat| context.waits_to_show(&stat))
    }

    fn describe(&self, args: &mut Args) {
        args.errno = self.stat.is_none().then_some(libc::ENOENT);
    }

    fn abandon(self, context: &Context) {
        self.give_back(context);
    }
}

impl Answer<ReplyDirectoryPlus> for Vec<DirEntry> {
    fn send(self, mut reply: ReplyDirectoryPlus, context: &Context) {
        for DirEntry { name, kind, next_offset, number, entry } in self {
            // The kernel lists an entry that names the root, but makes no inode of it.
            let bare = || Stat {
                node: number.unwrap_or(NodeId::ROOT),
                attrs: Attrs { mode: kind.as_raw_mode(), ..Attrs::default() },
                ttl: Duration::ZERO,
            };
            let stat = entry.and_then(|entry| entry.stat).unwrap_or_else(bare);
            let attr = file_attr(&stat, context);
            let ttl = entry.map_or(Duration::ZERO, |entry| entry.ttl);
            // They were counted to fit.
            let _ = reply.add_with_ttls(attr.ino, next_offset, name, &stat.ttl, &ttl, &attr, GENERATION);
        }
        reply.ok();
    }

    fn waits_to_send(&self, context: &Context) -> bool {
        context.owners.is_some()
            && self.iter().filter_map(|listed| listed.entry).any(|entry| entry.waits_to_send(context))
    }

    fn abandon(self, context: &Context) {
        for entry in self.iter().filter_map(|listed| listed.entry) {
            entry.give_back(context);
        }
    }
}

impl Answer<ReplyDirectory> for Vec<DirEntry> {
    fn send(self, mut reply: ReplyDirectory, _: &Context) {
        for DirEntry { name, kind, next_offset, number, .. } in self {
            // They were counted to fit.
            let _ = reply.add(INodeNo(number.unwrap_or(NodeId::ROOT).0), next_offset, file_type(kind), name);
        }
        reply.ok();
    }
}

impl Opened {
    fn flags(&self) -> FopenFlags {
        let mut flags = FopenFlags::empty();
        flags.set(FopenFlags::FOPEN_KEEP_CACHE, self.keep_pages);
        flags.set(FopenFlags::FOPEN_NOFLUSH, !self.needs_flush);
        flags.set(FopenFlags::FOPEN_DIRECT_IO, self.bypasses_pages);
        flags
    }
}

impl Answer<ReplyOpen> for Opened {
    fn send(self, reply: ReplyOpen, context: &Context) {
        let handle = FileHandle(self.handle.0);
        let flags = self.flags();
        match context.passthrough.as_ref().and_then(|passthrough| passthrough.open(self.node, self.backing)) {
            Some(id) => {
                // SAFETY: the id is registered, and stays so until the last open of the node is released.
                let backing = unsafe { reply.wrap_backing(id) };
                reply.opened_passthrough(handle, FopenFlags::FOPEN_NOFLUSH, &backing);
                backing.into_raw();
            }
            None => reply.opened(handle, flags),
        }
    }

    fn describe(&self, args: &mut Args) {
        args.size = Some(self.size);
    }

    fn abandon(self, context: &Context) {
        context.fs.release(self.handle);
    }
}

/// An open directory.
impl Answer<ReplyOpen> for HandleId {
    fn send(self, reply: ReplyOpen, _: &Context) {
        reply.opened(FileHandle(self.0), FopenFlags::empty());
    }

    fn abandon(self, context: &Context) {
        context.fs.release_directory(self);
    }
}

/// An open directory that needs no handle, and whose listing the kernel may keep.
pub struct UnchangingDirectory;

impl Answer<ReplyOpen> for UnchangingDirectory {
    fn send(self, reply: ReplyOpen, _: &Context) {
        reply.opened(FileHandle(HandleId::NONE.0), FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_CACHE_DIR);
    }
}

impl Answer<ReplyCreate> for (Entry, Opened) {
    fn send(self, reply: ReplyCreate, context: &Context) {
        let ((entry, opened), stat) = (&self, self.0.stat_or_absence());
        let attr = file_attr(&stat, context);
        reply.created_with_ttls(&stat.ttl, &entry.ttl, &attr, GENERATION, FileHandle(opened.handle.0), opened.flags());
    }

    fn abandon(self, context: &Context) {
        context.fs.release(self.1.handle);
        self.0.give_back(context);
    }
}

/// The bytes, and the size of their file.
impl Answer<ReplyData> for (Served, u64) {
    fn send(self, reply: ReplyData, _: &Context) {
        reply.data_vectored(&self.0.parts.iter().map(|part| IoSlice::new(part)).collect::<Vec<_>>());
    }

    fn describe(&self, args: &mut Args) {
        args.size = Some(self.0.parts.iter().map(|part| part.len() as u64).sum());
        (args.tier, args.file_size) = (Some(self.0.tier), Some(self.1));
    }
}

impl Answer<ReplyData> for Vec<u8> {
    fn send(self, reply: ReplyData, _: &Context) {
        reply.data(&self);
    }
}

impl Answer<ReplyWrite> for usize {
    fn send(self, reply: ReplyWrite, _: &Context) {
        reply.written(self as u32);
    }

    fn describe(&self, args: &mut Args) {
        args.size = Some(*self as u64);
    }
}

/// The bytes, and the size of the caller's buffer. With none, the caller asks only for the length.
impl Answer<ReplyXattr> for (Vec<u8>, u32) {
    fn send(self, reply: ReplyXattr, _: &Context) {
        match self {
            (value, 0) => reply.size(value.len() as u32),
            (value, room) if value.len() <= room as usize => reply.data(&value),
            _ => reply.fail(Errno::RANGE),
        }
    }
}

impl Answer<ReplyLseek> for u64 {
    fn send(self, reply: ReplyLseek, _: &Context) {
        reply.offset(self as i64);
    }
}

/// A lock that was taken or dropped.
impl Answer<ReplyEmpty> for LockRequest {
    const PASSES_ENOSYS: bool = true;

    fn send(self, reply: ReplyEmpty, _: &Context) {
        reply.ok();
    }

    fn abandon(self, context: &Context) {
        context.fs.abandon_lock(self);
    }
}

impl Answer<ReplyLock> for RangeLock {
    const PASSES_ENOSYS: bool = true;

    fn send(self, reply: ReplyLock, _: &Context) {
        reply.locked(self.first, self.last, self.kind as i32, self.pid);
    }
}

impl Answer<ReplyStatfs> for StatVfs {
    fn send(self, reply: ReplyStatfs, _: &Context) {
        let block = self.f_bsize as u32;
        let name = self.f_namemax as u32;
        let fragment = self.f_frsize as u32;
        reply.statfs(self.f_blocks, self.f_bfree, self.f_bavail, self.f_files, self.f_ffree, block, name, fragment);
    }
}
