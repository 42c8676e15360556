//! Turns the paths given to prefetch into files, following the links that stay inside the mount.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::OFlags;

use crate::fs::Result;
use crate::fs::live::Fs;
use crate::source::{Attrs, Errno, Kind, User};

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// A path without links in it, and what is there.
#[derive(Clone)]
pub struct Located {
    pub path: Arc<Path>,
    pub attrs: Attrs,
    /// Whether the mode bits let others search every directory above it.
    pub is_reachable: bool,
}

impl Located {
    pub fn child(&self, name: &OsStr, attrs: Attrs) -> Self {
        Self {
            path: self.path.join(name).into(),
            attrs,
            is_reachable: self.is_reachable && self.attrs.others_may_search(),
        }
    }
}

pub struct Resolver<'a> {
    fs: &'a Fs,
    /// Every directory passed so far, so that a list of files costs one stat per file.
    directories: Mutex<HashMap<Arc<Path>, Located>>,
}

impl<'a> Resolver<'a> {
    pub fn new(fs: &'a Fs) -> Self {
        Self { fs, directories: Mutex::default() }
    }

    pub fn directories(&self) -> Vec<Arc<Path>> {
        self.directories.lock().keys().cloned().collect()
    }

    /// EXDEV if the path leads out of the mount. It may name the file in the source, as a job's list often does.
    pub fn resolve(&self, path: &Path) -> Result<Located> {
        let roots = [&self.fs.config.mountpoint, self.fs.source.path()];
        let path = roots.iter().find_map(|root| path.strip_prefix(root).ok()).unwrap_or(path);
        let (mut at, mut rest, mut links) = (self.root()?, path.to_owned(), 0);
        loop {
            if rest.has_root() {
                (at, rest) =
                    (self.root()?, rest.strip_prefix(&self.fs.config.mountpoint).map_err(|_| Errno::XDEV)?.to_owned());
            }
            let mut components = rest.components();
            let Some(component) = components.next() else { return Ok(at) };
            let mut after = components.as_path().to_owned();
            match component {
                _ if !at.attrs.is_dir() => return Err(Errno::NOTDIR),
                Component::ParentDir => {
                    at = self
                        .directories
                        .lock()
                        .get(at.path.parent().ok_or(Errno::XDEV)?)
                        .cloned()
                        .ok_or(Errno::NOENT)?
                }
                Component::Normal(name) => match self.step(&at, name)? {
                    (_, Some(_)) if links == MAX_LINKS => return Err(Errno::LOOP),
                    (_, Some(target)) => (after, links) = (target.join(after), links + 1),
                    (child, None) => at = child,
                },
                _ => {}
            }
            rest = after;
        }
    }

    fn root(&self) -> Result<Located> {
        let known = self.directories.lock().get(Path::new("")).cloned();
        known.map_or_else(
            || self.enter(Located { path: Path::new("").into(), attrs: Attrs::default(), is_reachable: true }),
            Ok,
        )
    }

    /// Stats a directory, whose attributes in its parent's listing may be old, and remembers it.
    pub fn enter(&self, mut directory: Located) -> Result<Located> {
        let (fs, user) = (self.fs, User::default());
        directory.attrs = if fs.config.immutable {
            fs.listings.directory(&user, &directory.path)?.attrs
        } else {
            fs.source.stat(&user, &directory.path)?
        };
        self.directories.lock().insert(directory.path.clone(), directory.clone());
        Ok(directory)
    }

    /// What is under a name, and its target if it is a link.
    fn step(&self, parent: &Located, name: &OsStr) -> Result<(Located, Option<PathBuf>)> {
        let (fs, user, path): (_, _, Arc<Path>) = (self.fs, User::default(), parent.path.join(name).into());
        if let Some(known) = self.directories.lock().get(&path) {
            return Ok((known.clone(), None));
        }
        let listing = fs.config.immutable.then(|| fs.listings.load(&user, &parent.path)).transpose()?;
        let listed = listing.as_ref().map(|listing| listing.find(name).ok_or(Errno::NOENT)).transpose()?;
        let (attrs, target) = if let Some(entry) = listed.filter(|entry| !entry.is_name_only()) {
            (entry.attrs, OsStr::from_bytes(entry.target).to_owned())
        } else {
            let attrs = fs.source.stat(&user, &path)?;
            let is_link = attrs.kind() == Kind::Symlink;
            (
                attrs,
                if is_link {
                    fs.source.open_file(&user, &path, OFlags::PATH)?.read_link()?
                } else {
                    Default::default()
                },
            )
        };
        let child = parent.child(name, attrs);
        Ok((
            if attrs.is_dir() { self.enter(child)? } else { child },
            (attrs.kind() == Kind::Symlink).then(|| target.into()),
        ))
    }
}
