//! The filesystems that are mounted below a dataset. While one is away, its bare mount point would show absences,
//! which the kernel keeps for ever.

use std::path::Path;
use std::sync::Arc;

use parking_lot::RwLock;
use rustc_hash::FxHashSet;

use crate::fs::Result;
use crate::source::{Attrs, Errno, Source};

/// By path, since a filesystem comes back under any device number.
#[derive(Default)]
pub struct MountPoints(RwLock<FxHashSet<Arc<Path>>>);

impl MountPoints {
    pub fn note(&self, source: &Source, directory: &Arc<Path>, attrs: &Attrs) {
        if attrs.device != 0 && source.is_mount_point(directory) {
            self.0.write().insert(directory.clone());
        }
    }

    /// Refuses a path whose filesystem is away. It goes after a call to the source, which wakes an automounter.
    pub fn check(&self, source: &Source, path: &Path) -> Result<()> {
        let noted = self.0.read();
        let is_away = |above: &Path| noted.contains(above) && !source.is_mount_point(above);
        if !noted.is_empty() && path.ancestors().any(is_away) { Err(Errno::NOTCONN) } else { Ok(()) }
    }

    pub fn forget_below(&self, top: &Path) {
        self.0.write().retain(|path| !path.starts_with(top));
    }
}
