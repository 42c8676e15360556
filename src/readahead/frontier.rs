//! Which file to guess next: one in the directory of the latest miss, then in the smallest tree that holds all the misses.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::Arc;

use lru::LruCache;
use rustc_hash::FxHashSet;

use super::rotation::{self, Rotation};
use crate::cache::{BLOCK_SIZE, Key};
use crate::fetch::CachedFile;
use crate::fetch::tuning::{FREE_MISSES, UNLIKE_SIZE};
use crate::source::{Kind, User};

const MAX_DIRECTORIES: usize = 65_536;
const MAX_REMEMBERED: usize = 262_144;
/// With more kinds of name than this, an extension says nothing.
const MAX_EXTENSIONS: usize = 16;

/// The directories of a filesystem whose files can be found without a reader.
pub trait Siblings: Send + Sync {
    /// `None` if the user may not list it. May wait for the source.
    fn open(&self, user: &User, directory: &Arc<Path>) -> Option<Arc<dyn Folder>>;
}

pub trait Folder: Send + Sync {
    fn count(&self) -> usize;
    fn name(&self, index: usize) -> Option<(&OsStr, Kind)>;
    /// Whether `file` has its answer without asking the source.
    fn is_listed(&self) -> bool;
    /// `None` unless it is a settled file that the user may read.
    fn file(&self, user: &User, index: usize) -> Option<Arc<CachedFile>>;
}

/// One thing to do.
pub enum Guess {
    Open(Arc<Path>),
    Entry(Arc<dyn Folder>, usize),
}

/// What a name says of how its file is used.
#[derive(PartialEq, Eq)]
enum Role {
    Data,
    /// An import that needs one module of a package needs many of its others, but says nothing of other packages.
    Bytecode,
    /// A module's source is not read beside its bytecode, and a library is large and mostly unused.
    OtherCode,
}

fn role(name: &OsStr) -> Role {
    let name = name.as_encoded_bytes();
    if name.ends_with(b".pyc") {
        return Role::Bytecode;
    }
    let is_library = name.ends_with(b".so") || name.windows(4).any(|part| part == b".so.");
    if is_library || name.ends_with(b".py") { Role::OtherCode } else { Role::Data }
}

enum Directory {
    Unopened,
    Opening,
    Open(Arc<dyn Folder>, Rotation),
}

pub struct Frontier {
    /// The nearest first.
    directories: LruCache<Arc<Path>, Directory>,
    finished: HashSet<Arc<Path>>,
    /// Without a disk, no tier may have kept these.
    files_read: FxHashSet<Key>,
    data_misses: usize,
    bytecode_misses: usize,
    /// The smallest tree that holds the misses of data.
    top: Option<Arc<Path>>,
    /// What the job's data is like. A dataset's archive, or a note beside it, is not.
    extensions: HashSet<Option<OsString>>,
    largest: u64,
}

impl Default for Frontier {
    fn default() -> Self {
        Self {
            directories: LruCache::unbounded(),
            finished: HashSet::new(),
            files_read: FxHashSet::default(),
            data_misses: 0,
            bytecode_misses: 0,
            top: None,
            extensions: HashSet::new(),
            largest: BLOCK_SIZE,
        }
    }
}

impl Frontier {
    /// True for the job's first read of the file.
    pub fn note_read(&mut self, file: &CachedFile) -> bool {
        if self.files_read.len() == MAX_REMEMBERED {
            self.files_read.clear();
        }
        self.files_read.insert(file.key)
    }

    /// Brings the file's directory to the front, and for data those above it, up to the top.
    pub fn note_miss(&mut self, file: &CachedFile) {
        let directory = file.path.parent().unwrap_or(Path::new(""));
        match role(file.path.file_name().unwrap_or_default()) {
            Role::OtherCode => {}
            Role::Bytecode => {
                self.bytecode_misses += 1;
                self.bring_forward(directory);
            }
            Role::Data => {
                self.data_misses += 1;
                self.largest = self.largest.max(file.size);
                if self.extensions.len() <= MAX_EXTENSIONS {
                    self.extensions.insert(file.path.extension().map(OsStr::to_owned));
                }
                self.widen_top(directory);
            }
        }
    }

    fn widen_top(&mut self, directory: &Path) {
        let old_top = self.top.as_deref().unwrap_or(directory);
        let top = directory.ancestors().find(|above| old_top.starts_with(above)).unwrap_or(Path::new(""));
        self.top = Some(top.into());
        if self.reads_data() {
            let nearest_first: Vec<_> = directory.ancestors().take_while(|above| above.starts_with(top)).collect();
            for above in nearest_first.into_iter().rev() {
                self.bring_forward(above);
            }
        }
    }

    fn reads_data(&self) -> bool {
        self.data_misses > FREE_MISSES
    }

    fn imports_modules(&self) -> bool {
        self.bytecode_misses > FREE_MISSES
    }

    /// Whether the job has missed too many files for that to be chance.
    pub fn is_worth_guessing(&self) -> bool {
        self.reads_data() || self.imports_modules()
    }

    fn bring_forward(&mut self, path: &Path) {
        if self.directories.get(path).is_none() && !self.finished.contains(path) {
            self.directories.put(path.into(), Directory::Unopened);
        }
        if self.directories.len() > MAX_DIRECTORIES {
            self.directories.pop_lru();
        }
    }

    pub fn opened(&mut self, path: Arc<Path>, folder: Option<Arc<dyn Folder>>) {
        match (self.directories.peek_mut(&path), folder) {
            (Some(directory), Some(folder)) => {
                let entries = rotation::from_anywhere(folder.count() as u64);
                *directory = Directory::Open(folder, entries);
            }
            _ => self.finish(path),
        }
    }

    /// False if the file is unlike those of the job, or one of them.
    pub fn is_likely(&self, file: &CachedFile) -> bool {
        (1..=self.largest.saturating_mul(UNLIKE_SIZE)).contains(&file.size) && !self.files_read.contains(&file.key)
    }

    fn finish(&mut self, path: Arc<Path>) {
        self.directories.pop(&path);
        if self.finished.len() == MAX_REMEMBERED {
            self.finished.clear();
        }
        self.finished.insert(path);
    }

    /// The nearest guess.
    pub fn next(&mut self) -> Option<Guess> {
        loop {
            let mut directories = self.directories.iter_mut();
            let (path, directory) = directories.find(|(_, directory)| !matches!(directory, Directory::Opening))?;
            let path = path.clone();
            let Directory::Open(folder, entries) = directory else {
                *directory = Directory::Opening;
                return Some(Guess::Open(path));
            };
            let Some(index) = entries.next().map(|index| index as usize) else {
                self.finish(path);
                continue;
            };
            let folder = folder.clone();
            match folder.name(index) {
                Some((name, Kind::Directory)) if self.reads_data() => self.bring_forward(&path.join(name)),
                Some((name, Kind::RegularFile | Kind::Unknown)) if self.is_wanted(name) => {
                    return Some(Guess::Entry(folder, index));
                }
                _ => {}
            }
        }
    }

    fn is_wanted(&self, name: &OsStr) -> bool {
        let extension = Path::new(name).extension();
        let is_known = || self.extensions.iter().any(|known| known.as_deref() == extension);
        match role(name) {
            Role::OtherCode => false,
            Role::Bytecode => self.imports_modules(),
            Role::Data => self.reads_data() && (self.extensions.len() > MAX_EXTENSIONS || is_known()),
        }
    }
}
