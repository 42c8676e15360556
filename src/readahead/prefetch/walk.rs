//! Turns paths into the files at and below them, following the links that stay inside the mount.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fmt::Display;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::cache::store::PutError;
use crate::fetch::CachedFile;
use crate::fetch::scheduler::{Lane, Priority, Scheduler};
use crate::source::{Attrs, Errno, Kind, Result, User};

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// A filesystem as one user sees it. Paths are relative to the source and have no links in them.
///
/// Trees are layers over the source's own, and each leaves to the one below what it does not change.
pub trait Tree: Send + Sync {
    /// The lowest tree answers every call itself, so this is never asked of it.
    fn below(&self) -> &dyn Tree;

    /// The mount point, and the source.
    fn roots(&self) -> [&Path; 2] {
        self.below().roots()
    }

    /// A directory's own attributes, since those in its parent's listing may be old.
    fn stat_directory(&self, path: &Path) -> Result<Attrs> {
        self.below().stat_directory(path)
    }

    /// What is under a name, and its target if it is a link.
    fn child(&self, parent: &Path, name: &OsStr) -> Result<(Attrs, Option<PathBuf>)> {
        self.below().child(parent, name)
    }

    fn children(&self, path: &Arc<Path>, each: &mut dyn FnMut(&OsStr, Result<Attrs>)) -> Result<()> {
        self.below().children(path, each)
    }

    /// An error says why the file cannot be cached.
    fn file(&self, located: &Located) -> std::result::Result<Arc<CachedFile>, String> {
        self.below().file(located)
    }

    fn is_settled(&self, attrs: &Attrs, seen_for: Duration) -> bool {
        self.below().is_settled(attrs, seen_for)
    }

    /// For a file that turned out to differ: its attributes, if only those have changed. Otherwise what to say.
    fn recheck(&self, located: &Located) -> std::result::Result<Attrs, &'static str> {
        self.below().recheck(located)
    }

    /// The job has said that it will open this file soon, and its attributes have just been read.
    fn expect_open(&self, located: &Located) {
        self.below().expect_open(located);
    }

    /// Returns once whatever is stored of a directory is in every tier.
    fn publish(&self, directory: &Path) -> std::result::Result<(), PutError> {
        self.below().publish(directory)
    }
}

impl dyn Tree + '_ {
    /// A message about a path, which names it as the user does.
    pub fn describe(&self, path: &Path, reason: &dyn Display) -> String {
        let in_mount: PathBuf = self.roots()[0].join(path).components().collect();
        format!("{}: {reason}", in_mount.display())
    }
}

/// Lends out a filesystem's trees, to work that outlives the request which began it.
pub trait Trees: Send + Sync {
    /// Does nothing once the filesystem has gone.
    fn lend(&self, user: &User, work: &mut dyn FnMut(&dyn Tree));
    /// Whether the filesystem hears of every open. One that does not hears nothing of files that the kernel has.
    fn sees_opens(&self) -> bool;
}

/// What to say of a [`Found::Outside`].
pub fn leads_out(tree: &dyn Tree, target: &Path) -> String {
    let common =
        tree.roots()[1].ancestors().find(|above| target.starts_with(above)).filter(|above| above.parent().is_some());
    let way_out = common.map_or_else(String::new, |common| format!("; mount {} to cache it too", common.display()));
    format!("it leads out of the mount, to {}{way_out}", target.display())
}

/// A path without links in it, and what is there.
#[derive(Clone)]
pub struct Located {
    pub path: Arc<Path>,
    pub attrs: Attrs,
    /// Whether the mode bits let others search every directory above it.
    pub is_reachable: bool,
}

impl Located {
    fn child(&self, name: &OsStr, attrs: Attrs) -> Self {
        let is_reachable = self.is_reachable && self.attrs.others_may_search();
        Self { path: self.path.join(name).into(), attrs, is_reachable }
    }
}

pub enum Found<'a> {
    /// `named` is the path that led to it.
    File {
        file: Located,
        named: &'a Path,
    },
    Failure(&'a Path, Errno),
    /// A path that leads out of the mount, to this place. `is_given` unless it is a link that the walk met.
    Outside {
        path: &'a Path,
        target: PathBuf,
        is_given: bool,
    },
}

enum Stop {
    Failed(Errno),
    Outside(PathBuf),
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

/// The directories that have been passed, so that a list of files costs one stat per file.
#[derive(Default)]
pub struct KnownDirectories(Mutex<HashMap<Arc<Path>, Located>>);

impl KnownDirectories {
    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    fn get(&self, path: &Path) -> Option<Located> {
        self.0.lock().get(path).cloned()
    }
}

pub struct Walk<'a> {
    tree: &'a dyn Tree,
    directories: Arc<KnownDirectories>,
}

fn in_parallel<T: Sync, R: Send>(items: &[T], call: impl Fn(&T) -> R + Sync) -> Vec<R> {
    Scheduler::global().map(Lane::Source, Priority::Background, items, call)
}

impl<'a> Walk<'a> {
    pub fn new(tree: &'a dyn Tree) -> Self {
        Self::knowing(tree, Arc::default())
    }

    pub fn knowing(tree: &'a dyn Tree, directories: Arc<KnownDirectories>) -> Self {
        Self { tree, directories }
    }

    pub fn directories(&self) -> Vec<Arc<Path>> {
        self.directories.0.lock().keys().cloned().collect()
    }

    /// The file that a path leads to, if that is one that can be cached as it is.
    pub fn settled_file(&self, path: &Path) -> Option<(Located, Arc<CachedFile>)> {
        let located = self.resolve(path).ok().filter(|located| located.attrs.kind() == Kind::RegularFile)?;
        let file = self.tree.file(&located).ok()?;
        self.tree.is_settled(&located.attrs, Duration::ZERO).then_some((located, file))
    }

    /// Calls `visit`, from several threads, until all is found or `goes_on` says no.
    pub fn run(
        &self,
        mut paths: impl Iterator<Item = PathBuf>,
        goes_on: impl Fn() -> bool,
        visit: &(dyn Fn(Found) + Sync),
    ) {
        let mut directories = Vec::new();
        while goes_on() {
            if !directories.is_empty() {
                let batch = directories.split_off(directories.len().saturating_sub(16));
                directories.extend(in_parallel(&batch, |directory| self.walk_directory(directory, visit)).concat());
                continue;
            }
            let batch: Vec<PathBuf> = paths.by_ref().take(512).collect();
            for (path, located) in batch.iter().zip(in_parallel(&batch, |path| self.resolve(path))) {
                match located {
                    Ok(located) if located.attrs.is_dir() => directories.push(located),
                    Ok(file) if file.attrs.kind() == Kind::RegularFile => visit(Found::File { file, named: path }),
                    Ok(_) => {}
                    Err(Stop::Outside(target)) => visit(Found::Outside { path, target, is_given: true }),
                    Err(Stop::Failed(errno)) => visit(Found::Failure(path, errno)),
                }
            }
            if batch.is_empty() {
                return;
            }
        }
    }

    /// Visits the directory's files, and returns its subdirectories. Links to directories are not followed.
    fn walk_directory(&self, directory: &Located, visit: &(dyn Fn(Found) + Sync)) -> Vec<Located> {
        let (mut directories, mut unresolved) = (Vec::new(), Vec::new());
        let listed = self.enter(directory.clone()).and_then(|directory| {
            self.tree.children(
                &directory.path,
                &mut |name, attrs| match attrs.map(|attrs| directory.child(name, attrs)) {
                    Ok(child) if child.attrs.is_dir() => directories.push(child),
                    Ok(file) if file.attrs.kind() == Kind::RegularFile => {
                        visit(Found::File { named: &file.path.clone(), file })
                    }
                    Ok(child) if child.attrs.kind() != Kind::Symlink => {}
                    _ => unresolved.push(directory.path.join(name)),
                },
            )
        });
        if let Err(errno) = listed {
            visit(Found::Failure(&directory.path, errno));
        }
        for (path, located) in unresolved.iter().zip(in_parallel(&unresolved, |path| self.resolve(path))) {
            match located {
                Ok(file) if file.attrs.kind() == Kind::RegularFile => visit(Found::File { file, named: path }),
                Err(Stop::Outside(target)) => visit(Found::Outside { path, target, is_given: false }),
                // A link to nothing has nothing to fetch.
                Ok(_) | Err(Stop::Failed(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)) => {}
                Err(Stop::Failed(errno)) => visit(Found::Failure(path, errno)),
            }
        }
        directories
    }

    /// The path may name the file in the source, as a job's list often does.
    fn resolve(&self, path: &Path) -> std::result::Result<Located, Stop> {
        let roots @ [mountpoint, source] = self.tree.roots();
        let path = roots.iter().find_map(|root| path.strip_prefix(root).ok()).unwrap_or(path);
        let (mut at, mut rest, mut links) = (self.root()?, path.to_owned(), 0);
        loop {
            if rest.has_root() {
                let inside = rest.strip_prefix(mountpoint).map_err(|_| Stop::Outside(rest.clone()))?;
                (at, rest) = (self.root()?, inside.to_owned());
            }
            let mut components = rest.components();
            let Some(component) = components.next() else { return Ok(at) };
            let mut after = components.as_path().to_owned();
            match component {
                _ if !at.attrs.is_dir() => return Err(Errno::NOTDIR.into()),
                Component::ParentDir => {
                    let parent = at.path.parent().ok_or_else(|| Stop::Outside(without_dots(&source.join(&rest))))?;
                    at = self.directories.get(parent).ok_or(Errno::NOENT)?;
                }
                Component::Normal(name) => match self.step(&at, name)? {
                    (_, Some(_)) if links == MAX_LINKS => return Err(Errno::LOOP.into()),
                    (_, Some(target)) => (after, links) = (target.join(after), links + 1),
                    (child, None) => at = child,
                },
                _ => {}
            }
            rest = after;
        }
    }

    fn root(&self) -> Result<Located> {
        let known = self.directories.get(Path::new(""));
        let root = || Located { path: Path::new("").into(), attrs: Attrs::default(), is_reachable: true };
        known.map_or_else(|| self.enter(root()), Ok)
    }

    fn enter(&self, directory: Located) -> Result<Located> {
        let directory = Located { attrs: self.tree.stat_directory(&directory.path)?, ..directory };
        self.directories.0.lock().insert(directory.path.clone(), directory.clone());
        Ok(directory)
    }

    fn step(&self, parent: &Located, name: &OsStr) -> Result<(Located, Option<PathBuf>)> {
        if let Some(known) = self.directories.get(&parent.path.join(name)) {
            return Ok((known, None));
        }
        let (attrs, target) = self.tree.child(&parent.path, name)?;
        let child = parent.child(name, attrs);
        Ok((if attrs.is_dir() { self.enter(child)? } else { child }, target))
    }
}

fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir { _ = plain.pop() } else { plain.push(component) }
    }
    plain
}
