//! The files of a cache's entries, a mount's or the server's. They are the truth, and the index only describes them.
//!
//! ```text
//! <first digit>/<key>                                   a file of one block, a record, or a server's body
//! <first digit>/<key>.data, <key>.sums, <key>.pieces    a larger file
//! <first digit>/<key>.<pid>-<n>.tmp                     being written, and flocked while its writer lives
//! ```

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{self, AtFlags, Dir, FlockOperation, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use super::deadline::note_progress;
use super::volume::Usage;
use crate::cache::Key;
use crate::cache::block::checksum;
use crate::clock::wall_ns;

pub const SHARDS: [&str; 16] = ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9", "a", "b", "c", "d", "e", "f"];
/// A temporary file is created first and locked next. Until then it is empty.
const LOCKED_WITHIN_NS: u64 = 60_000_000_000;
const OPEN_FLAGS: OFlags = OFlags::CLOEXEC.union(OFlags::NOFOLLOW).union(OFlags::NOATIME).union(OFlags::NONBLOCK);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Small,
    Sums,
    Data,
    Pieces,
}

impl Part {
    /// In the order of removal: without its checksums, a large file is absent.
    const OF_LARGE: [Part; 3] = [Part::Sums, Part::Data, Part::Pieces];

    fn suffix(self) -> &'static str {
        match self {
            Part::Small => "",
            Part::Sums => ".sums",
            Part::Data => ".data",
            Part::Pieces => ".pieces",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Small,
    /// It may grow without a change to its directory.
    Large,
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

/// The device and inode number, which no other file can get while this one is open.
pub fn identity(stat: &Stat) -> (u64, u64) {
    (stat.st_dev, stat.st_ino)
}

/// A digest that changes when the file or directory does.
pub fn fingerprint(stat: &Stat) -> u64 {
    let fields = [stat.st_size as u64, stat.st_ctime as u64, stat.st_ctime_nsec as _];
    checksum(&[fields.map(u64::to_le_bytes).as_flattened()])
}

pub struct Files {
    pub root: OwnedFd,
}

/// The files of one key, as they were found.
pub struct Entry<'a> {
    files: &'a Files,
    key: Key,
    parts: Vec<(Part, Usage)>,
}

/// The directories that hold the entries, taken together.
pub struct Shards {
    pub bytes: u64,
    /// Changes when a file is added or removed.
    pub fingerprint: u64,
}

impl Files {
    pub fn open(root: &Path) -> io::Result<Self> {
        Ok(Self { root: fs::open(root, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())? })
    }

    pub fn create_shards(&self) -> io::Result<()> {
        for shard in SHARDS {
            match fs::mkdirat(&self.root, shard, Mode::RWXU) {
                Ok(()) | Err(Errno::EXIST) => note_progress(),
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    pub fn shards(&self) -> Shards {
        let mut shards = Shards { bytes: 0, fingerprint: 0 };
        for shard in SHARDS {
            shards.fingerprint = shards.fingerprint.rotate_left(1);
            if let Ok(stat) = self.stat_name(shard) {
                shards.bytes += Usage::of(&stat).bytes;
                shards.fingerprint ^= fingerprint(&stat);
            }
            note_progress();
        }
        shards
    }

    pub fn open_name(&self, name: &str, flags: OFlags) -> rustix::io::Result<File> {
        fs::openat(&self.root, name, flags | OPEN_FLAGS, Mode::RUSR | Mode::WUSR).map(File::from)
    }

    pub fn stat_name(&self, name: &str) -> rustix::io::Result<Stat> {
        fs::statat(&self.root, name, AtFlags::SYMLINK_NOFOLLOW)
    }

    /// It is no error if there is no such file.
    pub fn remove_name(&self, name: &str) -> io::Result<()> {
        match fs::unlinkat(&self.root, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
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

    /// Opens it if the kernel can find it without asking the disk, which it never can before Linux 5.12.
    pub fn open_if_known(&self, key: Key, part: Part, flags: OFlags) -> Option<File> {
        let name = Name::new(key, part.suffix());
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fs::openat2(&self.root, name.as_str(), flags, Mode::empty(), ResolveFlags::CACHED).ok().map(File::from)
    }

    pub fn stat(&self, key: Key, part: Part) -> rustix::io::Result<Stat> {
        self.stat_name(Name::new(key, part.suffix()).as_str())
    }

    pub fn entry(&self, key: Key) -> Entry<'_> {
        note_progress();
        // A key covers the file's size, so it is never both small and large.
        let parts = match self.stat(key, Part::Small) {
            Ok(stat) => vec![(Part::Small, Usage::of_dense(&stat))],
            Err(_) => {
                let find = |part| Some((part, Usage::of(&self.stat(key, part).ok()?)));
                Part::OF_LARGE.into_iter().filter_map(find).collect()
            }
        };
        Entry { files: self, key, parts }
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
        let name = Name::new(key, part.suffix());
        let file = self.open_name(temporary.as_str(), flags | OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)?;
        let fill_and_rename = || {
            // A scan may be removing it, which is no fault of the disk: the caller tries again.
            fs::flock(&file, FlockOperation::NonBlockingLockExclusive)
                .map_err(|errno| if errno == Errno::WOULDBLOCK { Errno::NOENT } else { errno })?;
            fill(&file)?;
            Ok(fs::renameat(&self.root, temporary.as_str(), &self.root, name.as_str())?)
        };
        let published = fill_and_rename();
        if published.is_err() {
            // Otherwise a scan removes it.
            let _ = self.remove_name(temporary.as_str());
        }
        published.map(|()| file)
    }

    /// The keys in one of the [`SHARDS`]. Removes what dead writers left there.
    pub fn list(&self, shard: &str) -> io::Result<BTreeMap<Key, Kind>> {
        let mut keys = BTreeMap::new();
        let directory = match self.open_name(shard, OFlags::DIRECTORY) {
            Err(Errno::NOENT) => return Ok(keys),
            opened => opened?,
        };
        for file in Dir::new(directory)? {
            note_progress();
            let file = file?;
            let Ok(name) = file.file_name().to_str() else { continue };
            let Some((key, suffix)) = parse_name(name).filter(|_| name.starts_with(shard)) else { continue };
            if suffix.is_empty() {
                keys.insert(key, Kind::Small);
            } else if Part::OF_LARGE.iter().any(|part| part.suffix() == suffix) {
                keys.insert(key, Kind::Large);
            } else if suffix.ends_with(".tmp") {
                self.remove_if_abandoned(&format!("{shard}/{name}"));
            }
        }
        Ok(keys)
    }

    fn remove_if_abandoned(&self, temporary: &str) {
        let awaits_lock =
            |stat: Stat| stat.st_size == 0 && wall_ns().abs_diff(Usage::of(&stat).modified) < LOCKED_WITHIN_NS;
        if let Ok(file) = self.open_name(temporary, OFlags::RDWR)
            && !fs::fstat(&file).is_ok_and(awaits_lock)
            && fs::flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok()
        {
            // The next scan tries again.
            let _ = self.remove_name(temporary);
        }
    }
}

impl Entry<'_> {
    pub fn exists(&self) -> bool {
        !self.parts.is_empty()
    }

    pub fn usage(&self) -> Usage {
        let mut total = Usage::default();
        for (_, usage) in &self.parts {
            total.add(*usage);
        }
        total
    }

    /// Unlinks it, and returns what that freed. Never punches holes: a passthrough reader would see zeros.
    pub fn remove(self) -> io::Result<Usage> {
        for (part, _) in &self.parts {
            self.files.remove_name(Name::new(self.key, part.suffix()).as_str())?;
        }
        Ok(self.usage())
    }
}

fn parse_name(name: &str) -> Option<(Key, &str)> {
    let (key, suffix) = name.split_at_checked(32)?;
    Some((Key::from_hex(key)?, suffix))
}
