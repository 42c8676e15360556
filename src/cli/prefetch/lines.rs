//! From a line of a list to the path that it means.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub struct LineResolver {
    /// What relative lines start from.
    directory: PathBuf,
    /// The mount point, and the source.
    roots: [PathBuf; 2],
    /// The start of the latest line that came in through a link, and where it leads. Most lists have only one.
    latest_link: Option<(PathBuf, PathBuf)>,
}

impl LineResolver {
    pub fn new(directory: &Path, roots: [&Path; 2]) -> Self {
        Self { directory: directory.into(), roots: roots.map(PathBuf::from), latest_link: None }
    }

    /// Follows links as far as one of the roots. Inside, each would cost a call to the source, so the daemon does it.
    pub fn resolve(&mut self, line: &Path) -> PathBuf {
        let line = self.without_stray_spaces(line);
        if line.is_relative() || self.is_inside(line) {
            return line.into();
        }
        if let Some(path) = self.through_latest_link(line) {
            return path;
        }
        self.latest_link = self.way_in(line);
        self.through_latest_link(line).unwrap_or_else(|| line.into())
    }

    /// Spaces around a line are part of the name only if there is such a file.
    fn without_stray_spaces<'a>(&self, line: &'a Path) -> &'a Path {
        let trimmed = OsStr::from_bytes(line.as_os_str().as_bytes().trim_ascii());
        if trimmed == line.as_os_str() || self.directory.join(line).symlink_metadata().is_ok() {
            line
        } else {
            Path::new(trimmed)
        }
    }

    fn is_inside(&self, path: &Path) -> bool {
        self.roots.iter().any(|root| path.starts_with(root))
    }

    fn through_latest_link(&self, line: &Path) -> Option<PathBuf> {
        let (link, target) = self.latest_link.as_ref()?;
        Some(target.iter().chain(line.strip_prefix(link).ok()?).collect())
    }

    /// The shortest start of `line` that leads inside, and where to.
    fn way_in(&self, line: &Path) -> Option<(PathBuf, PathBuf)> {
        let mut start = PathBuf::new();
        for name in line {
            start.push(name);
            let target = start.canonicalize().ok()?;
            if self.is_inside(&target) {
                return Some((start, target));
            }
        }
        None
    }
}
