//! The filesystems that are mounted below a dataset. While one is away, its bare mount point would show absences,
//! which the kernel keeps for ever.

use std::path::Path;
use std::sync::Arc;

use parking_lot::RwLock;
use rustc_hash::FxHashSet;

use crate::fs::Result;
use crate::source::{Errno, Source};

/// By path, since a filesystem comes back under any device number.
#[derive(Default)]
pub struct MountPoints(RwLock<FxHashSet<Arc<Path>>>);

impl MountPoints {
    pub fn note(&self, source: &Source, directory: &Arc<Path>) {
        if directory.parent().is_some() && source.is_mount_point(directory) {
            self.0.write().insert(directory.clone());
        }
    }

    pub fn is_away(&self, source: &Source, path: &Path) -> bool {
        let noted = self.0.read();
        !noted.is_empty() && path.ancestors().any(|above| noted.contains(above) && source.is_unmounted(above))
    }

    /// Makes a call about `path`, and believes it only if its filesystem was there before and after.
    pub fn guard<T>(&self, source: &Source, path: &Path, call: impl Fn() -> Result<T>) -> Result<T> {
        let was_away = self.is_away(source, path);
        // Made in any case, since it may wake an automounter.
        let result = call();
        match (was_away, self.is_away(source, path)) {
            (_, true) => Err(Errno::NOTCONN),
            (true, false) => call(),
            (false, false) => result,
        }
    }

    pub fn forget_below(&self, top: &Path) {
        self.0.write().retain(|path| !path.starts_with(top));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use rustix::mount::{UnmountFlags, mount_bind, unmount};

    use super::*;

    #[test]
    fn a_call_that_a_remount_overtakes_is_made_again() {
        let root = tempfile::tempdir().unwrap();
        let (name, below) = (Arc::<Path>::from(Path::new("below")), root.path().join("below"));
        std::fs::create_dir(&below).unwrap();
        let (source, mount_points) = (Source::open(root.path()).unwrap(), MountPoints::default());
        mount_bind(&below, &below).unwrap();
        mount_points.note(&source, &name);
        unmount(&below, UnmountFlags::DETACH).unwrap();
        let is_back = Cell::new(false);
        let result = mount_points.guard(&source, &name, || match is_back.replace(true) {
            false => mount_bind(&below, &below).and(Err(Errno::NOENT)),
            true => Ok(()),
        });
        unmount(&below, UnmountFlags::DETACH).unwrap();
        assert_eq!(result, Ok(()));
    }
}
