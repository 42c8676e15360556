//! The layout of the cache directory, and the file operations on it.
//!
//! ```text
//! mount-v1/ledger, locks, pins
//! mount-v1/<first digit>/<key>                    a file of one block, or a record
//! mount-v1/<first digit>/<key>.data, <key>.sums   a larger file
//! mount-v1/<first digit>/<key>.<pid>-<n>.tmp      being written, and flocked while its writer lives
//! ```

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use rustc_hash::FxHashMap;
use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags, RenameFlags, Stat, Timespec, Timestamps};
use rustix::io::Errno;

use super::ledger::Ledger;
use super::locks::Locks;
use super::open_files::OpenFiles;
use super::volume::{self, Usage};
use super::watchdog::Watchdog;
use crate::cache::Key;
use crate::clock::wall_ns;
use crate::source::Filesystem;

/// Not a bare "v1", which a user may well have in the directory that they give us.
const VERSION: &str = "mount-v1";
const SHARDS: [&str; 16] = ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9", "a", "b", "c", "d", "e", "f"];
const LEDGER: &str = "ledger";
const LOCKS: &str = "locks";
pub const PINS: &str = "pins";
/// A temporary file is created first and locked next. Until then it is empty.
const LOCKED_WITHIN_NS: u64 = 60_000_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Small,
    Sums,
    Pieces,
    Data,
}

impl Part {
    const ALL: [Part; 4] = [Part::Small, Part::Sums, Part::Pieces, Part::Data];

    fn suffix(self) -> &'static str {
        match self {
            Part::Small => "",
            Part::Sums => ".sums",
            Part::Pieces => ".pieces",
            Part::Data => ".data",
        }
    }
}

pub struct Directory {
    pub root: OwnedFd,
    pub ledger: Ledger,
    pub locks: Arc<Locks>,
    pub open_files: OpenFiles,
    pub watchdog: Arc<Watchdog>,
    /// `O_DIRECT` where the filesystem takes it.
    pub direct: OFlags,
    pub is_local: bool,
}

/// The files of one key, as they were found.
pub struct Entry<'a> {
    directory: &'a Directory,
    key: Key,
    /// In the order of removal: without its checksums, a large file is absent.
    parts: [Option<(Part, Usage)>; 3],
}

pub fn unusable(cache_dir: &Path) -> String {
    format!("cannot use the cache directory {}", cache_dir.display())
}

pub fn path_in(cache_dir: &Path) -> PathBuf {
    cache_dir.join(VERSION)
}

/// Whether `cache_dir` has all the parts that [`Directory::open`] would create.
pub fn is_complete(cache_dir: &Path, watchdog: &Watchdog) -> bool {
    let path = path_in(cache_dir);
    [LEDGER, LOCKS].iter().chain(&SHARDS).inspect(|_| watchdog.note_progress()).all(|name| path.join(name).exists())
}

/// A file's path below the root, built without allocating.
struct Name {
    bytes: [u8; 80],
    length: usize,
}

impl Name {
    fn new(key: Key, suffix: impl std::fmt::Display) -> Self {
        let mut bytes = [0; 80];
        let mut rest = &mut bytes[..];
        // The longest, that of a temporary file, has 70 bytes.
        let _ = write!(rest, "{:x}/{key}{suffix}", key.0[0] >> 4);
        Self { length: 80 - rest.len(), bytes }
    }

    fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.length]).unwrap_or_default()
    }
}

fn open_at(root: &OwnedFd, name: &str, flags: OFlags) -> rustix::io::Result<File> {
    let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NOATIME | OFlags::NONBLOCK;
    fs::openat(root, name, flags, Mode::RUSR | Mode::WUSR).map(File::from)
}

impl Directory {
    /// Creates whatever is missing.
    pub fn open(cache_dir: &Path, watchdog: &Arc<Watchdog>) -> io::Result<Self> {
        let path = path_in(cache_dir);
        volume::create_private_directory(&path)?;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let root = fs::open(&path, flags, Mode::empty())?;
        // Whoever can write entries decides what we serve.
        let stat = fs::fstat(&root)?;
        if stat.st_uid != rustix::process::geteuid().as_raw() {
            return Err(io::Error::other("it belongs to another user; run as them, or give another --cache-dir"));
        }
        if stat.st_mode & 0o777 != 0o700 {
            fs::fchmod(&root, Mode::RWXU)?;
        }
        for shard in SHARDS {
            fs::mkdirat(&root, shard, Mode::RWXU)
                .or_else(|errno| if errno == Errno::EXIST { Ok(()) } else { Err(errno) })?;
            watchdog.note_progress();
        }
        let shared_file = |name| open_at(&root, name, OFlags::RDWR | OFlags::CREATE);
        let (ledger, locks) = (Ledger::join(shared_file(LEDGER)?)?, Locks::new(shared_file(LOCKS)?, watchdog.clone()));
        let direct = if open_at(&root, LEDGER, OFlags::DIRECT).is_ok() { OFlags::DIRECT } else { OFlags::empty() };
        let is_local = Filesystem::of(&root)? == Filesystem::Local;
        Ok(Self { is_local, root, ledger, locks, open_files: OpenFiles::default(), watchdog: watchdog.clone(), direct })
    }

    /// Whether the files that we hold open are still the ones in `cache_dir`.
    pub fn is_intact(&self, cache_dir: &Path) -> bool {
        let path = path_in(cache_dir);
        let is_ours = |name: &str, file: &File| match (fs::stat(path.join(name)), fs::fstat(file)) {
            (Ok(named), Ok(held)) => (named.st_dev, named.st_ino) == (held.st_dev, held.st_ino),
            _ => false,
        };
        is_ours(LEDGER, self.ledger.file())
            && is_ours(LOCKS, self.locks.file())
            && SHARDS.iter().inspect(|_| self.watchdog.note_progress()).all(|shard| self.stat_name(shard).is_ok())
    }

    /// `None` if there is no such file.
    pub fn open_part(&self, key: Key, part: Part, flags: OFlags) -> io::Result<Option<File>> {
        match self.open_name(Name::new(key, part.suffix()).as_str(), flags) {
            Err(Errno::NOENT) => Ok(None),
            opened => Ok(Some(opened?)),
        }
    }

    /// Opens it for writing, and creates it empty if need be.
    pub fn create_part(&self, key: Key, part: Part) -> io::Result<File> {
        Ok(self.open_name(Name::new(key, part.suffix()).as_str(), OFlags::RDWR | OFlags::CREATE)?)
    }

    pub fn stat(&self, key: Key, part: Part) -> rustix::io::Result<Stat> {
        self.stat_name(Name::new(key, part.suffix()).as_str())
    }

    /// Whether the kernel knows that the file is there, without asking the disk. Always false before Linux 5.12.
    pub fn is_known_to_have(&self, key: Key, part: Part) -> bool {
        let (name, flags) = (Name::new(key, part.suffix()), OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC);
        fs::openat2(&self.root, name.as_str(), flags, Mode::empty(), fs::ResolveFlags::CACHED).is_ok()
    }

    /// `None` where the disk would have to be asked. Opening a file on a network or FUSE filesystem always asks.
    pub fn open_without_waiting(&self, key: Key, part: Part) -> Option<File> {
        if !self.is_local {
            return None;
        }
        let name = Name::new(key, part.suffix());
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NOATIME | OFlags::NONBLOCK | OFlags::CLOEXEC;
        fs::openat2(&self.root, name.as_str(), flags, Mode::empty(), fs::ResolveFlags::CACHED).ok().map(File::from)
    }

    pub fn open_name(&self, name: &str, flags: OFlags) -> rustix::io::Result<File> {
        open_at(&self.root, name, flags)
    }

    pub fn stat_name(&self, name: &str) -> rustix::io::Result<Stat> {
        fs::statat(&self.root, name, AtFlags::SYMLINK_NOFOLLOW)
    }

    pub fn entry(&self, key: Key) -> Entry<'_> {
        let find = |part| Some((part, Usage::of(&self.stat(key, part).ok()?)));
        // A key covers the file's size, so it is never both small and large.
        let parts = match find(Part::Small) {
            None => [find(Part::Sums), find(Part::Data), find(Part::Pieces)],
            small => [small, None, None],
        };
        Entry { directory: self, key, parts }
    }

    /// Writes a file under a temporary name and renames it into place.
    pub fn publish(
        &self,
        key: Key,
        part: Part,
        flags: OFlags,
        fill: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<File> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        static PROCESS: LazyLock<u32> = LazyLock::new(std::process::id);
        let temporary = Name::new(key, format_args!(".{}-{}.tmp", *PROCESS, COUNT.fetch_add(1, Relaxed)));
        let (root, temporary, name) = (&self.root, temporary.as_str(), Name::new(key, part.suffix()));
        let file = open_at(root, temporary, flags | OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)?;
        let publish = || {
            // An earlier release's scan may be removing it, which is no fault of the disk: the caller tries again.
            fs::flock(&file, FlockOperation::NonBlockingLockExclusive)
                .map_err(|errno| if errno == Errno::WOULDBLOCK { Errno::NOENT } else { errno })?;
            fill(&file)?;
            self.watchdog.note_progress();
            // It fails if there is a file to replace, which is rare, or if the filesystem lacks the flag.
            if fs::renameat_with(root, temporary, root, name.as_str(), RenameFlags::NOREPLACE).is_err() {
                let replaced = self.stat(key, part).map_or(0, |stat| Usage::of(&stat).bytes);
                fs::renameat(root, temporary, root, name.as_str())?;
                self.ledger.remove(replaced);
            }
            Ok(())
        };
        let published = publish();
        if published.is_err() {
            // Otherwise a scan removes it.
            let _ = fs::unlinkat(root, temporary, AtFlags::empty());
        }
        published.map(|()| file)
    }

    /// Calls `each` for every entry, removes what dead writers left, and returns the allocated bytes.
    pub fn scan(&self, mut each: impl FnMut(Key, Usage)) -> io::Result<u64> {
        let bytes_of = |name: &str| self.stat_name(name).map_or(0, |stat| Usage::of(&stat).bytes);
        let mut total = [".", LEDGER, LOCKS, PINS].iter().chain(&SHARDS).map(|name| bytes_of(name)).sum();
        for shard in SHARDS {
            let mut entries: FxHashMap<Key, Usage> = FxHashMap::default();
            volume::list(self.open_name(shard, OFlags::DIRECTORY)?, |name| {
                self.watchdog.note_progress();
                let Some((key, suffix)) = parse_name(name) else { return };
                if suffix.ends_with(".tmp") {
                    self.remove_if_abandoned(&format!("{shard}/{name}"));
                } else if let Some(part) = Part::ALL.into_iter().find(|part| part.suffix() == suffix)
                    && let Ok(stat) = self.stat(key, part)
                {
                    entries.entry(key).or_default().add(Usage::of(&stat));
                }
            })?;
            for (key, usage) in entries {
                total += usage.bytes;
                each(key, usage);
                self.watchdog.note_progress();
            }
        }
        Ok(total)
    }

    fn remove_if_abandoned(&self, temporary: &str) {
        let awaits_lock =
            |stat: Stat| stat.st_size == 0 && wall_ns().abs_diff(Usage::of(&stat).last_used) < LOCKED_WITHIN_NS;
        if let Ok(file) = open_at(&self.root, temporary, OFlags::RDWR)
            && !fs::fstat(&file).is_ok_and(awaits_lock)
            && fs::flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok()
        {
            // The next scan tries again.
            let _ = fs::unlinkat(&self.root, temporary, AtFlags::empty());
        }
    }
}

impl Entry<'_> {
    fn files(&self) -> impl Iterator<Item = (Name, Usage)> {
        self.parts.iter().flatten().map(|(part, usage)| (Name::new(self.key, part.suffix()), *usage))
    }

    pub fn usage(&self) -> Usage {
        let mut total = Usage::default();
        self.parts.iter().flatten().for_each(|(_, usage)| total.add(*usage));
        total
    }

    /// Dates it to 1970, so that whoever scans the directory evicts it first. False if there is no entry.
    pub fn backdate(&self) -> bool {
        let zero = Timespec { tv_sec: 0, tv_nsec: 0 };
        let times = Timestamps { last_access: zero, last_modification: zero };
        for (name, _) in self.files() {
            // Without it the entry waits its turn.
            let _ = fs::utimensat(&self.directory.root, name.as_str(), &times, AtFlags::SYMLINK_NOFOLLOW);
        }
        self.usage().files > 0
    }

    /// Unlinks it, and returns what that freed. Never punches holes: a passthrough reader would see zeros.
    pub fn remove(self) -> Usage {
        let (directory, mut freed) = (self.directory, Usage::default());
        directory.open_files.close(self.key);
        for (name, usage) in self.files() {
            // Freeing a huge file takes seconds on a sound disk.
            directory.watchdog.allow_extra(usage.bytes >> 30);
            // Of two processes that evict one entry, only the one whose unlink works counts it.
            if fs::unlinkat(&directory.root, name.as_str(), AtFlags::empty()).is_ok() {
                freed.add(usage);
            }
        }
        directory.watchdog.note_progress();
        directory.ledger.remove(freed.bytes);
        freed
    }
}

fn parse_name(name: &str) -> Option<(Key, &str)> {
    let (key, suffix) = name.split_at_checked(32)?;
    Some((Key::from_hex(key)?, suffix))
}
