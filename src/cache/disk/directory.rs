//! The layout of the cache directory, and the file operations on it.
//!
//! ```text
//! mount-v1/ledger, locks
//! mount-v1/<first digit>/<key>                    a file of one block, or a record
//! mount-v1/<first digit>/<key>.data, <key>.sums   a larger file
//! mount-v1/<first digit>/<key>.<pid>-<n>.tmp      being written, and flocked while its writer lives
//! ```

use std::collections::HashMap;
use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::ledger::Ledger;
use super::locks::Locks;
use crate::cache::Key;

/// Not a bare "v1", which a user may well have in the directory that they give us.
const VERSION: &str = "mount-v1";
const SHARDS: [&str; 16] = ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9", "a", "b", "c", "d", "e", "f"];
const LEDGER: &str = "ledger";
const LOCKS: &str = "locks";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Small,
    Sums,
    Data,
}

impl Part {
    /// In the order of removal: without its checksums, a large file is absent.
    const ALL: [Part; 3] = [Part::Small, Part::Sums, Part::Data];

    fn suffix(self) -> &'static str {
        match self {
            Part::Small => "",
            Part::Sums => ".sums",
            Part::Data => ".data",
        }
    }
}

pub struct Directory {
    pub root: OwnedFd,
    pub ledger: Ledger,
    pub locks: Arc<Locks>,
    /// `O_DIRECT` where the filesystem takes it.
    pub direct: OFlags,
}

/// What one key takes on disk.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub bytes: u64,
    pub files: u64,
    /// Wall-clock nanoseconds. A hit sets the modification time, so that other processes see it.
    pub last_used: u64,
}

impl Usage {
    pub fn of(stat: &Stat) -> Self {
        let last_used =
            (stat.st_mtime.max(0) as u64).saturating_mul(1_000_000_000).saturating_add(stat.st_mtime_nsec as _);
        Self { bytes: stat.st_blocks as u64 * 512, files: 1, last_used }
    }

    pub fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.files += other.files;
        self.last_used = self.last_used.max(other.last_used);
    }
}

pub fn unusable(cache_dir: &Path) -> String {
    format!("cannot use the cache directory {}", cache_dir.display())
}

pub fn path_in(cache_dir: &Path) -> PathBuf {
    cache_dir.join(VERSION)
}

/// Whether `cache_dir` has all the parts that [`Directory::open`] would create.
pub fn is_complete(cache_dir: &Path) -> bool {
    let path = path_in(cache_dir);
    [LEDGER, LOCKS].iter().chain(&SHARDS).all(|name| path.join(name).exists())
}

fn name(key: Key, suffix: &str) -> String {
    format!("{:x}/{key}{suffix}", key.0[0] >> 4)
}

fn open_at(root: &OwnedFd, name: &str, flags: OFlags) -> rustix::io::Result<File> {
    let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NOATIME | OFlags::NONBLOCK;
    fs::openat(root, name, flags, Mode::RUSR | Mode::WUSR).map(File::from)
}

impl Directory {
    /// Creates whatever is missing.
    pub fn open(cache_dir: &Path) -> io::Result<Self> {
        let path = path_in(cache_dir);
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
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
        }
        let shared_file = |name| open_at(&root, name, OFlags::RDWR | OFlags::CREATE);
        let (ledger, locks) = (Ledger::join(shared_file(LEDGER)?)?, Locks::new(shared_file(LOCKS)?));
        let direct = if open_at(&root, LEDGER, OFlags::DIRECT).is_ok() { OFlags::DIRECT } else { OFlags::empty() };
        Ok(Self { root, ledger, locks, direct })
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
            && SHARDS.iter().all(|shard| self.stat_name(shard).is_ok())
    }

    /// `None` if there is no such file.
    pub fn open_part(&self, key: Key, part: Part, flags: OFlags) -> io::Result<Option<File>> {
        match open_at(&self.root, &name(key, part.suffix()), flags) {
            Err(Errno::NOENT) => Ok(None),
            opened => Ok(Some(opened?)),
        }
    }

    pub fn stat(&self, key: Key, part: Part) -> rustix::io::Result<Stat> {
        self.stat_name(&name(key, part.suffix()))
    }

    fn stat_name(&self, name: &str) -> rustix::io::Result<Stat> {
        fs::statat(&self.root, name, AtFlags::SYMLINK_NOFOLLOW)
    }

    pub fn usage(&self, key: Key) -> Usage {
        let mut usage = Usage::default();
        Part::ALL.iter().filter_map(|part| self.stat(key, *part).ok()).for_each(|stat| usage.add(Usage::of(&stat)));
        usage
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
        let temporary = name(key, &format!(".{}-{}.tmp", std::process::id(), COUNT.fetch_add(1, Relaxed)));
        let file = open_at(&self.root, &temporary, flags | OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)?;
        let publish = || {
            fs::flock(&file, FlockOperation::NonBlockingLockExclusive)?;
            fill(&file)?;
            let replaced = self.stat(key, part).map_or(0, |stat| Usage::of(&stat).bytes);
            fs::renameat(&self.root, &temporary, &self.root, name(key, part.suffix()))?;
            self.ledger.remove(replaced);
            Ok(())
        };
        let published = publish();
        if published.is_err() {
            // Otherwise a scan removes it.
            let _ = fs::unlinkat(&self.root, &temporary, AtFlags::empty());
        }
        published.map(|()| file)
    }

    /// Unlinks an entry, and returns what that freed. Never punches holes: a passthrough reader would see zeros.
    pub fn remove(&self, key: Key) -> Usage {
        let mut freed = Usage::default();
        for part in Part::ALL {
            // Of two processes that evict one entry, only the one whose unlink works counts it.
            if let Ok(stat) = self.stat(key, part)
                && fs::unlinkat(&self.root, name(key, part.suffix()), AtFlags::empty()).is_ok()
            {
                freed.add(Usage::of(&stat));
            }
        }
        self.ledger.remove(freed.bytes);
        freed
    }

    /// Calls `each` for every entry, removes what dead writers left, and returns the allocated bytes.
    pub fn scan(&self, mut each: impl FnMut(Key, Usage)) -> io::Result<u64> {
        let bytes_of = |name: &str| self.stat_name(name).map_or(0, |stat| Usage::of(&stat).bytes);
        let mut total = [".", LEDGER, LOCKS].iter().chain(&SHARDS).map(|name| bytes_of(name)).sum();
        for shard in SHARDS {
            let mut entries: HashMap<Key, Usage> = HashMap::new();
            for file in fs::Dir::new(open_at(&self.root, shard, OFlags::DIRECTORY)?)? {
                let file = file?;
                let Some((key, suffix)) = parse_name(file.file_name().to_str().unwrap_or_default()) else { continue };
                let name = name(key, suffix);
                if suffix.ends_with(".tmp") {
                    self.remove_if_abandoned(&name);
                } else if Part::ALL.iter().any(|part| part.suffix() == suffix)
                    && let Ok(stat) = self.stat_name(&name)
                {
                    entries.entry(key).or_default().add(Usage::of(&stat));
                }
            }
            for (key, usage) in entries {
                total += usage.bytes;
                each(key, usage);
            }
        }
        Ok(total)
    }

    fn remove_if_abandoned(&self, temporary: &str) {
        if let Ok(file) = open_at(&self.root, temporary, OFlags::RDWR)
            && fs::flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok()
        {
            // The next scan tries again.
            let _ = fs::unlinkat(&self.root, temporary, AtFlags::empty());
        }
    }
}

fn parse_name(name: &str) -> Option<(Key, &str)> {
    let (key, suffix) = name.split_at_checked(32)?;
    Some((Key::from_hex(key)?, suffix))
}
