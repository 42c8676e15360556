//! The kernel's requests, each decoded and passed to [`Fs`]. No decision is made here.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use fuser::{
    BsdFileFlags, CopyFileRangeFlags, FileHandle, Filesystem, INodeNo, InitFlags, IoctlFlags, KernelConfig, LockOwner,
    OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty,
    ReplyEntry, ReplyIoctl, ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId,
    TimeOrNow, WriteFlags,
};
use rustix::fs::{OFlags, SeekFrom, Timespec, Timestamps};

use super::answer::{Answer, Reply, UnchangingDirectory};
use super::dispatch::{Dispatcher, Subject, caller_of};
use super::journal::Effect;
use super::lock_wait::LockWait;
use super::negotiated::Negotiated;
use super::owners::ACL;
use crate::cache::buffers::Buffer;
use crate::fetch::scheduler::{Lane, Scheduler};
use crate::fs::{Caller, DirEntry, Fs, HandleId, Lock, LockRequest, NodeId, Opened, Result, Touched};
use crate::source::{AttrChanges, Errno, LockKind, NewEntry, RangeLock};
use crate::stats::Op;

/// Answers an ioctl, given its number and its input. It runs on a FUSE thread, and must not wait.
pub type Ioctl = Box<dyn Fn(Caller, u32, &[u8]) -> Result<Vec<u8>> + Send + Sync>;

pub struct Adapter {
    fs: Arc<Fs>,
    dispatcher: &'static Dispatcher,
    negotiated: Negotiated,
    ioctl: Ioctl,
    /// Whether the kernel takes ENOSYS to mean that directories need no opening. Before Linux 5.1 it is an error.
    can_skip_opendir: bool,
}

fn id(node: INodeNo) -> NodeId {
    NodeId(node.0)
}

fn open_flags(flags: i32) -> OFlags {
    OFlags::from_bits_retain(flags as u32)
}

fn timespec(time: Option<TimeOrNow>) -> Timespec {
    let exact = |time: SystemTime| match time.duration_since(UNIX_EPOCH) {
        Ok(after) => Timespec::try_from(after).ok(),
        Err(before) => Timespec::default().checked_sub(Timespec::try_from(before.duration()).ok()?),
    };
    match time {
        Some(TimeOrNow::SpecificTime(time)) => exact(time).unwrap_or(Timespec { tv_sec: i64::MIN, tv_nsec: 0 }),
        Some(TimeOrNow::Now) => Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW },
        None => Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_OMIT },
    }
}

impl Adapter {
    pub fn new(dispatcher: &'static Dispatcher, negotiated: Negotiated, ioctl: Ioctl) -> Self {
        Self { fs: dispatcher.context.fs.clone(), dispatcher, negotiated, ioctl, can_skip_opendir: false }
    }

    /// A request about a node that always needs the source.
    fn offload<R: Reply, T: Answer<R>>(
        &self,
        op: Op,
        request: &Request,
        node: INodeNo,
        reply: R,
        work: impl FnOnce(&Arc<Fs>, Caller) -> Result<T> + Send + 'static,
    ) {
        self.dispatcher.begin(op, request, Subject::node(node), reply, |call| call.offload(work));
    }

    /// The same, where doing it twice would not be doing it once.
    fn change<R: Reply, T: Answer<R>>(
        &self,
        op: Op,
        request: &Request,
        node: INodeNo,
        reply: R,
        work: impl FnOnce(&Arc<Fs>, Caller) -> Result<T> + Send + 'static,
    ) {
        self.dispatcher.begin(op, request, Subject::node(node), reply, |call| {
            call.offload_change(Lane::Metadata, Touched { node: id(node), names: Vec::new() }, work)
        });
    }

    /// The same, about a name in a directory.
    fn change_name<R: Reply, T: Answer<R>>(
        &self,
        op: Op,
        request: &Request,
        (parent, name): (INodeNo, &OsStr),
        reply: R,
        work: impl FnOnce(&Arc<Fs>, Caller, &OsStr) -> Result<T> + Send + 'static,
    ) {
        let owned = name.to_owned();
        self.dispatcher.begin(op, request, Subject::name(parent, name), reply, |call| {
            let touched = Touched { node: id(parent), names: vec![(id(parent), owned.clone())] };
            call.offload_change(Lane::Metadata, touched, move |fs, caller| work(fs, caller, &owned))
        });
    }

    fn make(&self, op: Op, request: &Request, (parent, name): (INodeNo, &OsStr), entry: NewEntry, reply: ReplyEntry) {
        self.change_name(op, request, (parent, name), reply, move |fs, caller, name| {
            fs.make(caller, id(parent), name, &entry)
        });
    }

    fn list<R: Reply>(&self, request: &Request, node: INodeNo, handle: FileHandle, offset: u64, bytes: usize, reply: R)
    where
        Vec<DirEntry>: Answer<R>,
    {
        self.dispatcher.begin(Op::Readdir, request, Subject::node(node), reply, |call| {
            let known = self.fs.try_read_directory(call.caller, id(node), offset, bytes);
            call.answer_or(known, move |fs, caller| {
                fs.read_directory(caller, id(node), HandleId(handle.0), offset, bytes)
            });
        });
    }

    fn lock(&self, request: &Request, node: INodeNo, lock: Result<LockRequest>, may_wait: bool, reply: ReplyEmpty) {
        let subject =
            Subject::node(node).with_effect(if may_wait { Effect::LockWait } else { Effect::Repeatable }, 0, 0);
        self.dispatcher.begin(Op::Lock, request, subject, reply, |call| match lock {
            Ok(lock) if may_wait => LockWait::begin(self.fs.clone(), lock, call.defer()),
            _ => call.offload(move |fs, _| fs.lock_now(lock?).and(lock)),
        });
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, kernel: &mut KernelConfig) -> std::io::Result<()> {
        // The variable lets the other way be tried on a new kernel.
        self.can_skip_opendir = kernel.capabilities().contains(InitFlags::FUSE_NO_OPENDIR_SUPPORT)
            && std::env::var_os("WARMFS_ALWAYS_OPENDIR").is_none();
        // The kernel has these, and the values are within fuser's ranges.
        let mut capabilities = self.negotiated.capabilities();
        if !self.fs.lists_attrs() {
            capabilities -= InitFlags::FUSE_DO_READDIRPLUS;
        }
        let _ = kernel.add_capabilities(capabilities);
        let _ = (kernel.set_max_background(1024), kernel.set_max_write(super::buffers::MAX_WRITE));
        if let Some(passthrough) = &self.dispatcher.context.passthrough {
            // 2, so that the cache may be on overlayfs.
            let _ = kernel.set_max_stack_depth(2);
            if !self.negotiated.capabilities().contains(InitFlags::FUSE_PASSTHROUGH) {
                passthrough.give_up("this kernel lacks it");
            }
        }
        Ok(())
    }

    fn ioctl(
        &self,
        request: &Request,
        _: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        command: u32,
        input: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        self.dispatcher.note_id(request);
        // Python asks this of each file that it opens, and the kernel cannot be told to stop asking us.
        if command == libc::TCGETS as u32 {
            return reply.error(fuser::Errno::ENOTTY);
        }
        match (self.ioctl)(caller_of(request), command, input) {
            Ok(output) => reply.ioctl(0, &output),
            Err(errno) => reply.error(fuser::Errno::from_i32(errno.raw_os_error())),
        }
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> std::result::Result<(), fuser::Errno> {
        // The kernel interrupts a request once. EAGAIN has fuser ask again, in case a SIGKILL follows.
        if self.dispatcher.interrupt(request) { Ok(()) } else { Err(fuser::Errno::EAGAIN) }
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.dispatcher.begin(Op::Lookup, request, Subject::name(parent, name), reply, |call| {
            let known = self.fs.try_lookup(call.caller, id(parent), name);
            let name = name.to_owned();
            call.answer_or(known, move |fs, caller| fs.lookup(caller, id(parent), &name));
        });
    }

    fn forget(&self, request: &Request, node: INodeNo, lookups: u64) {
        self.dispatcher.note_id(request);
        self.fs.forget(id(node), lookups);
        if let Some(passthrough) = &self.dispatcher.context.passthrough {
            passthrough.forget(id(node));
        }
    }

    fn getattr(&self, request: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.dispatcher.begin(Op::Stat, request, Subject::node(node), reply, |call| {
            let known = self.fs.try_stat(call.caller, id(node));
            call.answer_or(known, move |fs, caller| fs.stat(caller, id(node)));
        });
    }

    fn setattr(
        &self,
        request: &Request,
        node: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _: Option<SystemTime>,
        handle: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let times =
            atime.or(mtime).map(|_| Timestamps { last_access: timespec(atime), last_modification: timespec(mtime) });
        // Where every file is shown as the user's, a chown can only repeat that, and must not take a team's file away.
        let (uid, gid) = if self.negotiated.maps_owners { (None, None) } else { (uid, gid) };
        let changes = AttrChanges { mode, uid, gid, size, times };
        let handle = handle.map(|handle| HandleId(handle.0));
        self.change(Op::Setattr, request, node, reply, move |fs, caller| {
            fs.set_attrs(caller, id(node), handle, &changes)
        });
    }

    fn readlink(&self, request: &Request, node: INodeNo, reply: ReplyData) {
        self.dispatcher.begin(Op::Readlink, request, Subject::node(node), reply, |call| {
            call.answer_or(self.fs.try_read_link(id(node)), move |fs, caller| fs.read_link(caller, id(node)));
        });
    }

    fn statfs(&self, request: &Request, node: INodeNo, reply: ReplyStatfs) {
        self.offload(Op::Statfs, request, node, reply, |fs, _| fs.context().source.statfs());
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        rdev: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.make(Op::Mknod, request, (parent, name), NewEntry::Special { mode, umask, rdev }, reply);
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.make(Op::Mkdir, request, (parent, name), NewEntry::Directory { mode, umask }, reply);
    }

    fn symlink(&self, request: &Request, parent: INodeNo, name: &OsStr, target: &Path, _: Owner, reply: ReplyEntry) {
        self.make(Op::Symlink, request, (parent, name), NewEntry::Symlink { target: target.into() }, reply);
    }

    fn link(&self, request: &Request, node: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.change_name(Op::Link, request, (parent, name), reply, move |fs, caller, name| {
            fs.link(caller, id(node), id(parent), name)
        });
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.change_name(Op::Unlink, request, (parent, name), reply, move |fs, caller, name| {
            fs.remove(caller, id(parent), name, false)
        });
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.change_name(Op::Rmdir, request, (parent, name), reply, move |fs, caller, name| {
            fs.remove(caller, id(parent), name, true)
        });
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let flags = rustix::fs::RenameFlags::from_bits_retain(flags.bits());
        let from = (id(parent), name.to_owned());
        let to = (id(new_parent), new_name.to_owned());
        let touched = Touched { node: id(parent), names: vec![from.clone(), to.clone()] };
        self.dispatcher.begin(Op::Rename, request, Subject::name(parent, name), reply, |call| {
            call.offload_change(Lane::Metadata, touched, move |fs, caller| {
                fs.rename(caller, (from.0, &from.1), (to.0, &to.1), flags)
            });
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        self.change_name(Op::Create, request, (parent, name), reply, move |fs, caller, name| {
            fs.create(caller, (id(parent), Some(name)), open_flags(flags), (mode, umask))
        });
    }

    fn tmpfile(
        &self,
        request: &Request,
        parent: INodeNo,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        self.change(Op::Create, request, parent, reply, move |fs, caller| {
            fs.create(caller, (id(parent), None), open_flags(flags), (mode, umask))
        });
    }

    fn open(&self, request: &Request, node: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        if !self.negotiated.gets_opens {
            return reply.error(fuser::Errno::ENOSYS);
        }
        self.dispatcher.begin(Op::Open, request, Subject::node(node), reply, |call| {
            if self.fs.config().read_only && open_flags(flags.0).intersects(OFlags::WRONLY | OFlags::RDWR) {
                return call.answer::<Opened>(Err(Errno::ROFS));
            }
            let known = self.fs.try_open(call.caller, id(node), open_flags(flags.0));
            call.answer_or(known, move |fs, caller| fs.open(caller, id(node), open_flags(flags.0)));
        });
    }

    fn read(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.dispatcher.begin(Op::Read, request, Subject::node(node), reply, |mut call| {
            call.describe(|args| args.offset = Some(offset));
            let caller = call.caller;
            let pending = call.defer();
            let done = Box::new(move |result| pending.answer(result));
            self.fs.read(caller, id(node), HandleId(handle.0), (offset, size), done);
        });
    }

    fn write(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        // The pages of a shared mapping go where they belong, whichever handle carries them. Nobody would
        // write them again after an error, so a successor must.
        let is_page = how.contains(WriteFlags::FUSE_WRITE_CACHE);
        let append = open_flags(flags.0).contains(OFlags::APPEND) && !is_page;
        self.dispatcher.begin(Op::Write, request, Subject::node(node), reply, |mut call| {
            call.describe(|args| args.offset = Some(offset));
            // A FUSE source takes so many pages in a call, and the largest write fits only if it begins with one.
            let mut buffer = Buffer::aligned(data.len());
            let start = buffer.0.len();
            buffer.0.extend_from_slice(data);
            let write = move |fs: &Arc<Fs>, _| fs.write(HandleId(handle.0), offset, &buffer.as_ref()[start..], append);
            if is_page {
                call.offload_to(Lane::Write, write);
            } else {
                call.offload_change(Lane::Write, Touched { node: id(node), names: Vec::new() }, write);
            }
        });
    }

    fn flush(&self, request: &Request, node: INodeNo, handle: FileHandle, owner: LockOwner, reply: ReplyEmpty) {
        if !self.fs.needs().sees_changes {
            return reply.error(fuser::Errno::ENOSYS);
        }
        let subject = Subject::node(node).with_effect(Effect::Flush, handle.0, owner.0);
        self.dispatcher.begin(Op::Flush, request, subject, reply, |call| {
            call.offload(move |fs, _| fs.flush(HandleId(handle.0), owner.0))
        });
    }

    fn release(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let subject = Subject::node(node).with_effect(Effect::Release, handle.0, 0);
        self.dispatcher.begin(Op::Release, request, subject, reply, |call| {
            // Counting a close twice would take the backing file from another open. Missing one only keeps it.
            if let Some(passthrough) = self.dispatcher.context.passthrough.as_ref().filter(|_| !call.is_repeated()) {
                passthrough.release(id(node));
            }
            if let Some(descriptors) = self.fs.release(HandleId(handle.0)) {
                Scheduler::global().run(Lane::Metadata, move || drop(descriptors));
            }
            call.answer(Ok(()));
        });
    }

    fn fsync(&self, request: &Request, node: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.offload(Op::Fsync, request, node, reply, move |fs, _| fs.sync(HandleId(handle.0), data_only));
    }

    fn fallocate(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        self.change(Op::Fallocate, request, node, reply, move |fs, _| {
            fs.allocate(HandleId(handle.0), mode as u32, offset, length)
        });
    }

    fn lseek(&self, request: &Request, node: INodeNo, _: FileHandle, offset: i64, whence: i32, reply: ReplyLseek) {
        self.offload(Op::Seek, request, node, reply, move |fs, caller| {
            let offset = u64::try_from(offset).map_err(|_| Errno::NXIO)?;
            fs.seek(
                caller,
                id(node),
                if whence == libc::SEEK_DATA { SeekFrom::Data(offset) } else { SeekFrom::Hole(offset) },
            )
        });
    }

    fn copy_file_range(
        &self,
        request: &Request,
        _: INodeNo,
        from: FileHandle,
        from_offset: u64,
        node: INodeNo,
        to: FileHandle,
        offset: u64,
        length: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        self.change(Op::Copy, request, node, reply, move |fs, _| {
            fs.copy((HandleId(from.0), from_offset), (HandleId(to.0), offset), length)
        });
    }

    fn opendir(&self, request: &Request, node: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let sees_changes = self.fs.needs().sees_changes;
        if !sees_changes && self.can_skip_opendir {
            return reply.error(fuser::Errno::ENOSYS);
        }
        self.dispatcher.begin(Op::Opendir, request, Subject::node(node), reply, |call| {
            if !sees_changes {
                return call.answer(Ok(UnchangingDirectory));
            }
            call.answer_or(self.fs.try_open_directory(id(node)), move |fs, caller| fs.open_directory(caller, id(node)));
        });
    }

    fn readdirplus(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        self.list(request, node, handle, offset, reply.remaining_capacity(), reply);
    }

    fn readdir(&self, request: &Request, node: INodeNo, handle: FileHandle, offset: u64, reply: ReplyDirectory) {
        self.list(request, node, handle, offset, reply.remaining_capacity(), reply);
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.fs.release_directory(HandleId(handle.0));
        reply.ok();
    }

    fn fsyncdir(&self, request: &Request, node: INodeNo, _: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.offload(Op::Fsync, request, node, reply, move |fs, caller| fs.sync_directory(caller, id(node), data_only));
    }

    fn getxattr(&self, request: &Request, node: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        self.dispatcher.begin(Op::Getxattr, request, Subject::node(node), reply, |call| {
            // The mode that we show stands for it, and the kernel would choke on its unmapped ids.
            if self.negotiated.maps_owners && name == ACL {
                return call.answer::<(Vec<u8>, u32)>(Err(Errno::NODATA));
            }
            if let Some(known) = self.fs.try_xattr(id(node), name) {
                return call.answer(known.map(|value| (value, room)));
            }
            let name = name.to_owned();
            call.offload(move |fs, caller| Ok((fs.xattr(caller, id(node), &name)?, room)));
        });
    }

    fn listxattr(&self, request: &Request, node: INodeNo, room: u32, reply: ReplyXattr) {
        self.dispatcher.begin(Op::Listxattr, request, Subject::node(node), reply, |call| {
            let known = self.fs.try_xattr_names(id(node)).map(|names| (names, room));
            call.answer_or(known, move |fs, caller| Ok((fs.xattr_names(caller, id(node))?, room)));
        });
    }

    fn setxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let name = name.to_owned();
        let value = value.to_vec();
        self.change(Op::Setxattr, request, node, reply, move |fs, caller| {
            fs.set_xattr(caller, id(node), &name, Some((&value, flags as u32)))
        });
    }

    fn removexattr(&self, request: &Request, node: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        self.change(Op::Removexattr, request, node, reply, move |fs, caller| {
            fs.set_xattr(caller, id(node), &name, None)
        });
    }

    fn getlk(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        reply: ReplyLock,
    ) {
        self.offload(Op::Lock, request, node, reply, move |fs, _| {
            fs.test_lock(HandleId(handle.0), owner.0, RangeLock { kind: LockKind::from_raw(kind)?, first, last, pid })
        });
    }

    fn setlk(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        may_wait: bool,
        reply: ReplyEmpty,
    ) {
        let lock = LockKind::from_raw(kind).map(|kind| Lock::Range(RangeLock { kind, first, last, pid }));
        self.lock(
            request,
            node,
            lock.map(|lock| LockRequest { handle: HandleId(handle.0), owner: owner.0, lock }),
            may_wait,
            reply,
        );
    }

    fn flock(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        kind: i32,
        _: u32,
        may_wait: bool,
        reply: ReplyEmpty,
    ) {
        let lock = LockKind::from_raw(kind).map(Lock::Whole);
        self.lock(
            request,
            node,
            lock.map(|lock| LockRequest { handle: HandleId(handle.0), owner: owner.0, lock }),
            may_wait,
            reply,
        );
    }
}
