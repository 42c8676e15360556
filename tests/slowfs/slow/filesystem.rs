//! The FUSE side: each call goes through the gate, and then to the backing directory.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags, KernelConfig,
    LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty,
    ReplyEntry, ReplyOpen, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};

use super::Call;
use super::gate::Gate;

pub struct SlowFilesystem(Arc<Backing>);

type Listing = Vec<(u64, FileType, OsString)>;

struct Backing {
    root: PathBuf,
    root_inode: u64,
    timeout: Duration,
    gate: Arc<Gate>,
    /// Node ids are the backing inode numbers. Each maps to the path by which it was last found.
    paths: Mutex<HashMap<INodeNo, PathBuf>>,
    files: Mutex<HashMap<FileHandle, (INodeNo, Arc<File>)>>,
    listings: Mutex<HashMap<FileHandle, Listing>>,
    next_handle: AtomicU64,
}

/// Passes the gate, evaluates `$work` on `$path`, and gives its value to `$answer` or its error to the kernel.
/// `$bytes` is how much the call sends over the link.
macro_rules! serve {
    ($self:ident, $call:expr $(=> $bytes:expr)?, $path:expr, $reply:ident, |$backing:ident, $at:ident| $work:expr, |$value:pat_param| $answer:expr) => {{
        let ($backing, $at): (_, PathBuf) = ($self.0.clone(), $path);
        $self.0.gate.pass($call, &$at.clone(), 0 $(+ $bytes)?, move |verdict| match verdict.and_then(|()| $work) {
            Ok($value) => $answer,
            Err(error) => $reply.error(error.into()),
        })
    }};
}

impl SlowFilesystem {
    pub fn new(root: PathBuf, timeout: Duration, gate: Arc<Gate>) -> io::Result<Self> {
        Ok(Self(Arc::new(Backing {
            root_inode: root.metadata()?.ino(),
            root,
            timeout,
            gate,
            paths: Mutex::new(HashMap::from([(INodeNo::ROOT, PathBuf::new())])),
            files: Mutex::default(),
            listings: Mutex::default(),
            next_handle: AtomicU64::new(1),
        })))
    }

    fn path(&self, node: INodeNo) -> PathBuf {
        self.0.paths.lock()[&node].clone()
    }
}

impl Backing {
    fn attributes(&self, metadata: &Metadata) -> io::Result<FileAttr> {
        let mut attributes = FileAttr::try_from(metadata).map_err(|_| io::Error::from_raw_os_error(libc::EIO))?;
        attributes.ctime += self.gate.state.lock().clock_lead;
        Ok(FileAttr { ino: self.node(metadata.ino()), ..attributes })
    }

    fn node(&self, inode: u64) -> INodeNo {
        if inode == self.root_inode { INodeNo::ROOT } else { INodeNo(inode + self.gate.state.lock().inode_offset) }
    }

    fn find(&self, path: &Path) -> io::Result<FileAttr> {
        let attributes = self.attributes(&fs::symlink_metadata(self.root.join(path))?)?;
        self.paths.lock().insert(attributes.ino, path.to_owned());
        Ok(attributes)
    }

    /// A node whose name is gone lives on while it is open, and is stale otherwise, as on NFS.
    fn stat(&self, node: INodeNo, path: &Path) -> io::Result<FileAttr> {
        if let Some(attributes) = self.find(path).ok().filter(|attributes| attributes.ino == node) {
            return Ok(attributes);
        }
        let file = self.files.lock().values().find(|(open, _)| *open == node).map(|(_, file)| file.clone());
        self.attributes(&file.ok_or(io::Error::from_raw_os_error(libc::ESTALE))?.metadata()?)
    }

    fn new_handle(&self) -> FileHandle {
        FileHandle(self.next_handle.fetch_add(1, Relaxed))
    }

    fn open(&self, path: &Path, flags: i32, mode: u32) -> io::Result<(FileHandle, FopenFlags)> {
        // As in bindfs and sshfs, the flags of the open decide whether a handle appends.
        let passed_on = libc::O_ACCMODE | libc::O_APPEND | libc::O_CREAT | libc::O_EXCL;
        let flags = OFlags::from_bits_retain((flags & passed_on) as u32);
        let file =
            File::from(rustix::fs::open(self.root.join(path), flags | OFlags::CLOEXEC, Mode::from_raw_mode(mode))?);
        let (handle, node) = (self.new_handle(), self.node(file.metadata()?.ino()));
        self.files.lock().insert(handle, (node, Arc::new(file)));
        let is_writer = flags.intersects(OFlags::WRONLY | OFlags::RDWR);
        // Through the page cache, a refused write would stay readable.
        Ok((handle, if is_writer { FopenFlags::FOPEN_DIRECT_IO } else { FopenFlags::FOPEN_NOFLUSH }))
    }

    fn file(&self, handle: FileHandle) -> io::Result<Arc<File>> {
        self.files.lock().get(&handle).map(|(_, file)| file.clone()).ok_or(io::Error::from_raw_os_error(libc::EBADF))
    }

    fn read(&self, path: PathBuf, handle: FileHandle, offset: u64, size: u32) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(size as usize);
        rustix::io::pread(self.file(handle)?, rustix::buffer::spare_capacity(&mut bytes), offset)?;
        *self.gate.state.lock().bytes_read.entry(path).or_default() += bytes.len() as u64;
        Ok(bytes)
    }

    fn list(&self, node: INodeNo, path: &Path) -> io::Result<FileHandle> {
        let mut listing: Listing = [".", ".."].map(|name| (node.0, FileType::Directory, name.into())).into();
        for entry in fs::read_dir(self.root.join(path))? {
            let entry = entry?;
            // As on filers, ZFS and CephFS.
            if [".snapshot", ".zfs", ".snap"].iter().any(|hidden| entry.file_name() == *hidden) {
                continue;
            }
            listing.extend(
                FileType::from_std(entry.file_type()?).map(|kind| (self.node(entry.ino()).0, kind, entry.file_name())),
            );
        }
        let handle = self.new_handle();
        self.listings.lock().insert(handle, listing);
        Ok(handle)
    }

    fn change(&self, path: &Path, mode: Option<u32>, size: Option<u64>) -> io::Result<()> {
        let path = self.root.join(path);
        mode.map_or(Ok(()), |mode| fs::set_permissions(&path, Permissions::from_mode(mode)))?;
        size.map_or(Ok(()), |size| File::options().write(true).open(&path)?.set_len(size))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(self.root.join(from), self.root.join(to))?;
        for path in self.paths.lock().values_mut() {
            if let Ok(rest) = path.strip_prefix(from) {
                *path = to.iter().chain(rest).collect();
            }
        }
        Ok(())
    }
}

impl Filesystem for SlowFilesystem {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let wanted = InitFlags::FUSE_PARALLEL_DIROPS | InitFlags::FUSE_AUTO_INVAL_DATA;
        config.add_capabilities(wanted).map_err(|missing| io::Error::other(format!("the kernel lacks {missing:?}")))?;
        let _ = config.set_max_background(1024);
        let _ = config.set_max_write(1 << 20);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        serve!(self, Call::Stat, self.path(parent).join(name), reply, |backing, path| backing.find(&path), |found| {
            reply.entry(&backing.timeout, &found, Generation(0))
        });
    }

    fn getattr(&self, _: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        serve!(self, Call::Stat, self.path(node), reply, |backing, path| backing.stat(node, &path), |found| {
            reply.attr(&backing.timeout, &found)
        });
    }

    fn setattr(
        &self,
        _: &Request,
        node: INodeNo,
        mode: Option<u32>,
        _: Option<u32>,
        _: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        serve!(
            self,
            Call::Change,
            self.path(node),
            reply,
            |backing, path| backing.change(&path, mode, size).and_then(|()| backing.stat(node, &path)),
            |changed| reply.attr(&backing.timeout, &changed)
        );
    }

    fn readlink(&self, _: &Request, node: INodeNo, reply: ReplyData) {
        serve!(
            self,
            Call::Readlink,
            self.path(node),
            reply,
            |backing, path| fs::read_link(backing.root.join(path)),
            |target| reply.data(target.as_os_str().as_bytes())
        );
    }

    fn mkdir(&self, _: &Request, parent: INodeNo, name: &OsStr, _: u32, _: u32, _: Owner, reply: ReplyEntry) {
        serve!(
            self,
            Call::Change,
            self.path(parent).join(name),
            reply,
            |backing, path| fs::create_dir(backing.root.join(&path)).and_then(|()| backing.find(&path)),
            |made| reply.entry(&backing.timeout, &made, Generation(0))
        );
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        serve!(
            self,
            Call::Change,
            self.path(parent).join(name),
            reply,
            |backing, path| fs::remove_file(backing.root.join(path)),
            |()| reply.ok()
        );
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        serve!(
            self,
            Call::Change,
            self.path(parent).join(name),
            reply,
            |backing, path| fs::remove_dir(backing.root.join(path)),
            |()| reply.ok()
        );
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if !flags.is_empty() {
            return reply.error(fuser::Errno::EINVAL);
        }
        let to = self.path(new_parent).join(new_name);
        serve!(
            self,
            Call::Change,
            self.path(parent).join(name),
            reply,
            |backing, from| backing.rename(&from, &to),
            |()| reply.ok()
        );
    }

    fn open(&self, _: &Request, node: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        serve!(self, Call::Open, self.path(node), reply, |backing, path| backing.open(&path, flags.0, 0), |(
            handle,
            flags,
        )| {
            reply.opened(handle, flags)
        });
    }

    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        serve!(
            self,
            Call::Change,
            self.path(parent).join(name),
            reply,
            |backing, path| Ok((backing.open(&path, flags | libc::O_CREAT, mode)?, backing.find(&path)?)),
            |((handle, flags), made)| reply.created(&backing.timeout, &made, Generation(0), handle, flags)
        );
    }

    fn read(
        &self,
        _: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let length = self.0.file(handle).and_then(|file| file.metadata()).map_or(0, |metadata| metadata.len());
        serve!(
            self,
            Call::Read => length.saturating_sub(offset).min(size.into()),
            self.path(node),
            reply,
            |backing, path| backing.read(path, handle, offset, size),
            |bytes| reply.data(&bytes)
        );
    }

    fn write(
        &self,
        _: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (length, bytes) = (bytes.len() as u64, bytes.to_vec());
        serve!(
            self,
            Call::Write => length,
            self.path(node),
            reply,
            |backing, _path| backing.file(handle)?.write_at(&bytes, offset),
            |written| reply.written(written as u32)
        );
    }

    fn flush(&self, _: &Request, node: INodeNo, handle: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        serve!(self, Call::Flush, self.path(node), reply, |backing, _path| backing.file(handle), |_| reply.ok());
    }

    fn fsync(&self, _: &Request, node: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        serve!(self, Call::Fsync, self.path(node), reply, |backing, _path| backing.file(handle), |_| reply.ok());
    }

    fn fsyncdir(&self, _: &Request, node: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        serve!(self, Call::Fsync, self.path(node), reply, |backing, path| backing.stat(node, &path), |_| reply.ok());
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.0.files.lock().remove(&handle);
        reply.ok();
    }

    fn opendir(&self, _: &Request, node: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        serve!(self, Call::List, self.path(node), reply, |backing, path| backing.list(node, &path), |handle| reply
            .opened(handle, FopenFlags::empty()));
    }

    fn readdir(&self, _: &Request, _: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        for (index, (inode, kind, name)) in self.0.listings.lock()[&handle].iter().enumerate().skip(offset as usize) {
            if reply.add(INodeNo(*inode), index as u64 + 1, *kind, name) {
                break;
            }
        }
        reply.ok();
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.0.listings.lock().remove(&handle);
        reply.ok();
    }
}
