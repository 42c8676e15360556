//! Seeded files, and questions about files.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

/// `scripts/test-full-size` sets this, to run the large cases at their full size.
pub fn is_full_size() -> bool {
    std::env::var_os("WARMFS_FULL_SIZE").is_some_and(|value| value == "1")
}

pub fn sized(usual: usize, full: usize) -> usize {
    if is_full_size() { full } else { usual }
}

pub fn seeded_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// Files named `d00/f00000` and so on, a hundred to a directory.
pub struct Dataset {
    pub files: Vec<(PathBuf, Vec<u8>)>,
}

impl Dataset {
    pub fn create(root: &Path, seed: u64, count: usize, sizes: RangeInclusive<usize>) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let file = |index: usize| {
            let name = PathBuf::from(format!("d{:02}/f{index:05}", index / 100));
            let content = seeded_bytes(random.random(), random.random_range(sizes.clone()));
            fs::create_dir_all(root.join(&name).parent().unwrap()).unwrap();
            fs::write(root.join(&name), &content).unwrap();
            (name, content)
        };
        Self { files: (0..count).map(file).collect() }
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|(_, content)| content.len() as u64).sum()
    }

    /// Reads every file below `root` once, in an order given by `seed`, and checks its bytes.
    #[track_caller]
    pub fn read_epoch(&self, root: &Path, seed: u64) {
        let mut order: Vec<_> = self.files.iter().collect();
        order.shuffle(&mut StdRng::seed_from_u64(seed));
        for (name, content) in order {
            match fs::read(root.join(name)) {
                Ok(bytes) => assert!(bytes == *content, "wrong bytes in {name:?}"),
                Err(error) => panic!("reading {name:?}: {error}"),
            }
        }
    }

    pub fn drop_pages(&self, root: &Path) {
        self.files.iter().for_each(|(name, _)| drop_pages(&root.join(name)));
    }
}

/// Waits until everything at and below `root` is old enough to be cached.
pub fn settle(root: &Path) {
    let changed = |path: &Path| {
        let metadata = fs::symlink_metadata(path).unwrap();
        UNIX_EPOCH + Duration::new(metadata.ctime() as u64, metadata.ctime_nsec() as u32)
    };
    let newest = walk(root).iter().map(|path| changed(path)).max().unwrap();
    std::thread::sleep((newest + Duration::from_millis(2100)).duration_since(SystemTime::now()).unwrap_or_default());
}

/// Drops one file from the kernel's page cache, so that the next read reaches its filesystem.
pub fn drop_pages(path: &Path) {
    rustix::fs::fadvise(File::open(path).unwrap(), 0, None, rustix::fs::Advice::DontNeed).unwrap();
}

/// `root` and everything below it, sorted. What vanishes meanwhile is left out.
fn walk(root: &Path) -> Vec<PathBuf> {
    let mut paths = vec![root.to_owned()];
    if fs::symlink_metadata(root).is_ok_and(|metadata| metadata.is_dir()) {
        paths.extend(fs::read_dir(root).into_iter().flatten().flatten().flat_map(|entry| walk(&entry.path())));
    }
    paths.sort();
    paths
}

/// The regular files below `root`, sorted.
pub fn files_under(root: &Path) -> Vec<PathBuf> {
    walk(root).into_iter().filter(|path| fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_file())).collect()
}

/// What `du` would say.
pub fn allocated_bytes(root: &Path) -> u64 {
    walk(root).iter().filter_map(|path| fs::symlink_metadata(path).ok()).map(|metadata| metadata.blocks() * 512).sum()
}

#[track_caller]
pub fn names_in(directory: &Path) -> Vec<OsString> {
    let mut names: Vec<_> = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    names
}

/// The errno of a failure, or 0.
pub fn errno<T>(result: Result<T, impl Into<io::Error>>) -> i32 {
    result.map_or_else(|error| error.into().raw_os_error().expect("an error of the system"), |_| 0)
}

/// For what holds only while the kernel keeps its pages or the daemon is on time. A busy machine may reclaim pages or
/// stall a thread at any moment. No attempt may gain from those before it.
#[track_caller]
pub fn assert_in_four_attempts(what: &str, mut attempt: impl FnMut() -> bool) {
    assert!((0..4).any(|_| attempt()), "not once in four attempts: {what}");
}
