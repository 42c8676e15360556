//! Where a job's credit goes next: the rest of a file, its directory, then the smallest tree that holds its misses.
//!
//! Each file and directory is begun at a random place, so that machines that share a remote cover different parts.

use std::collections::{HashSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::Arc;

use lru::LruCache;
use rustc_hash::FxHashSet;

use super::credit::Credit;
use crate::cache::{BLOCK_SIZE, Key};
use crate::fetch::CachedFile;
use crate::source::{Kind, User};

const MAX_PLACES: usize = 65_536;
const MAX_FINISHED: usize = 262_144;
/// How far down the places one choice looks.
const SEARCH_DEPTH: usize = 512;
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

/// One thing to do, which has been paid for.
pub enum Guess {
    Block { file: Arc<CachedFile>, index: u64 },
    Open(Arc<Path>),
    Entry(Arc<dyn Folder>, usize),
}

/// Once round a range, from some place in it.
struct Lap {
    next: u64,
    left: u64,
    length: u64,
}

impl Lap {
    fn new(length: u64, start: u64) -> Self {
        Self { next: start, left: length, length }
    }

    fn anywhere(length: u64) -> Self {
        Self::new(length, rand::random_range(0..length.max(1)))
    }

    fn peek(&self) -> Option<u64> {
        (self.left > 0).then_some(self.next)
    }

    fn advance(&mut self) {
        (self.next, self.left) = ((self.next + 1) % self.length, self.left - 1);
    }
}

/// What is left of a file.
struct Blocks(Arc<CachedFile>, Lap);

impl Blocks {
    fn is_empty(&self) -> bool {
        self.1.peek().is_none()
    }

    /// Pays for the next one.
    fn take(&mut self, credit: &mut Credit, admit: impl FnOnce(&CachedFile, u64) -> bool) -> Option<Guess> {
        let (file, index) = (&self.0, self.1.peek()?);
        let bytes = file.address(index).length() as u64;
        (credit.has(0, bytes) && admit(file, bytes)).then(|| {
            credit.spend(0, bytes);
            self.1.advance();
            Guess::Block { file: file.clone(), index }
        })
    }
}

enum Place {
    File(Blocks),
    Unopened,
    Opening,
    Directory(Arc<dyn Folder>, Lap),
}

pub struct Frontier {
    /// The nearest first.
    places: LruCache<Arc<Path>, Place>,
    /// Files that were found in directories. No more are looked for until these are fetched.
    siblings: VecDeque<Blocks>,
    finished: HashSet<Arc<Path>>,
    /// Without a disk, no tier may have kept these.
    read: FxHashSet<Key>,
    /// The smallest tree that holds the misses.
    top: Option<Arc<Path>>,
    /// What the job's files are like. A dataset's archive, or a module's source beside its bytecode, is not.
    extensions: HashSet<Option<OsString>>,
    largest: u64,
}

impl Default for Frontier {
    fn default() -> Self {
        let (siblings, finished, read, top, extensions) = Default::default();
        Self { places: LruCache::unbounded(), siblings, finished, read, top, extensions, largest: BLOCK_SIZE }
    }
}

impl Frontier {
    /// Brings the file's directory to the front, and behind it those above, up to the top.
    pub fn note_missed_file(&mut self, file: &CachedFile) {
        let directory = file.path.parent().unwrap_or(Path::new(""));
        if self.extensions.len() <= MAX_EXTENSIONS {
            self.extensions.insert(file.path.extension().map(OsStr::to_owned));
        }
        self.largest = self.largest.max(file.size);
        let top = self
            .top
            .as_deref()
            .map_or(Some(directory), |top| directory.ancestors().find(|above| top.starts_with(above)));
        let top = top.unwrap_or(Path::new(""));
        let nearest_last: Vec<_> = directory.ancestors().take_while(|above| above.starts_with(top)).collect();
        nearest_last.iter().rev().for_each(|above| self.bring_forward(above, || Place::Unopened));
        self.top = Some(top.into());
    }

    pub fn note_read(&mut self, file: &CachedFile) {
        if self.read.len() == MAX_FINISHED {
            self.read.clear();
        }
        self.read.insert(file.key);
    }

    pub fn note_missed_block(&mut self, file: &Arc<CachedFile>) {
        self.bring_forward(&file.path, || Place::File(Blocks(file.clone(), Lap::anywhere(file.blocks()))));
    }

    fn bring_forward(&mut self, path: &Path, new: impl FnOnce() -> Place) {
        if self.places.get(path).is_none() && !self.finished.contains(path) {
            self.places.put(path.into(), new());
        }
        if self.places.len() > MAX_PLACES {
            self.places.pop_lru();
        }
    }

    pub fn opened(&mut self, path: Arc<Path>, folder: Option<Arc<dyn Folder>>) {
        match (self.places.peek_mut(&path), folder) {
            (Some(place), Some(folder)) => {
                let entries = Lap::anywhere(folder.count() as u64);
                *place = Place::Directory(folder, entries);
            }
            _ => self.finish(path),
        }
    }

    /// False if the file is unlike those of the job, or one of them.
    pub fn add_sibling(&mut self, file: Arc<CachedFile>) -> bool {
        let is_alike = (1..=self.largest.saturating_mul(4)).contains(&file.size) && !self.read.contains(&file.key);
        if is_alike {
            self.siblings.push_back(Blocks(file.clone(), Lap::new(file.blocks(), 0)));
        }
        is_alike
    }

    fn finish(&mut self, path: Arc<Path>) {
        self.places.pop(&path);
        if self.finished.len() == MAX_FINISHED {
            self.finished.clear();
        }
        self.finished.insert(path);
    }

    /// The nearest guess, if there is credit for it and `admit` takes its block.
    pub fn next(
        &mut self,
        credit: &mut Credit,
        mut admit: impl FnMut(&CachedFile, u64, bool) -> bool,
    ) -> Option<Guess> {
        if let Some(guess) =
            self.siblings.front_mut().and_then(|file| file.take(credit, |file, bytes| admit(file, bytes, true)))
        {
            self.siblings.pop_front_if(|file| file.is_empty());
            return Some(guess);
        }
        loop {
            let may_go_on = credit.has(1, 1) && self.siblings.is_empty();
            let is_ready = |(_, place): &(&Arc<Path>, &mut Place)| match place {
                Place::File(_) => true,
                Place::Opening => false,
                Place::Unopened | Place::Directory(..) => may_go_on,
            };
            let (path, place) = self.places.iter_mut().take(SEARCH_DEPTH).find(is_ready)?;
            let path = path.clone();
            match place {
                Place::File(blocks) if blocks.is_empty() => self.finish(path),
                Place::File(blocks) => return blocks.take(credit, |file, bytes| admit(file, bytes, false)),
                Place::Unopened | Place::Opening => {
                    *place = Place::Opening;
                    credit.spend(1, 0);
                    return Some(Guess::Open(path));
                }
                Place::Directory(folder, entries) => {
                    let Some(index) = entries.peek().map(|index| index as usize) else {
                        self.finish(path);
                        continue;
                    };
                    entries.advance();
                    let folder = folder.clone();
                    match folder.name(index) {
                        Some((name, Kind::Directory)) => self.bring_forward(&path.join(name), || Place::Unopened),
                        Some((name, Kind::RegularFile | Kind::Unknown)) if self.is_wanted(name) => {
                            credit.spend(1, 0);
                            return Some(Guess::Entry(folder, index));
                        }
                        _ => {}
                    }
                }
            }
        }
    }

    fn is_wanted(&self, name: &OsStr) -> bool {
        let extension = Path::new(name).extension();
        self.extensions.len() > MAX_EXTENSIONS || self.extensions.iter().any(|known| known.as_deref() == extension)
    }
}
